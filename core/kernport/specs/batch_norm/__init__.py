"""Batch, instance and weight norm: the norms with per-channel statistics and a per-channel scale."""
