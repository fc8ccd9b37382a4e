"""Losses that are fused with their output head."""
