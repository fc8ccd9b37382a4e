"""Losses that are fused with their output head."""

from kernport.ops.linear_losses.class_losses import linear_cross_entropy
from kernport.ops.linear_losses.divergences import linear_jsd

__all__ = ["linear_cross_entropy", "linear_jsd"]
