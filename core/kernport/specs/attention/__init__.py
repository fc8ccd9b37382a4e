"""Attention, whose memory is linear in the lengths."""
