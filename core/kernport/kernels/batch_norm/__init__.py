"""Batch, instance and weight norm. One Triton function serves all three, forward and backward."""
