"""Attention, whose memory is linear in the lengths."""

from kernport.ops.attention.spec import scaled_dot_product_attention

__all__ = ["scaled_dot_product_attention"]
