"""Peephole rewrites of a forward that cannot be traced whole. All its other code runs as it is."""
