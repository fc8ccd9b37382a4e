"""Pointwise ops: one engine, and a few lines for each op."""
