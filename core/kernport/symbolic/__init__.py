"""Symbolic sizes: planning runs once on numbers that record their arithmetic, and leaves a guarded function.

That function redoes only the arithmetic, so it plans a call with other sizes in microseconds.
"""
