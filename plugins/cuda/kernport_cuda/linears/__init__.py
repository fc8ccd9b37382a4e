"""Hopper's GEMMs for linears and gated_mlp."""
