"""Losses that are fused with their output head: matrix products around kernels for a part of the logits."""
