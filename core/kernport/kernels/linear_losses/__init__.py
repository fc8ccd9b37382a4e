"""Fused linear losses: the library's GEMMs around Triton kernels for one chunk of the logits at a time."""
