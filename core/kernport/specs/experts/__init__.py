"""Grouped matmul, and mixtures of experts."""
