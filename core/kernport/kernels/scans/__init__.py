"""Prefix sums and products along one dim of [groups, rows, width]."""
