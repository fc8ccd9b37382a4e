"""Attention, in memory linear in the sequence lengths."""
