"""Integer helpers for heuristics. Triton has some of these, but heuristics must run without it."""

import math

from kernport.symbolic.numbers import guarded

gcd = guarded(math.gcd)
"""For a vector width. `math.gcd` would tie a plan template to the very sizes that it was traced with."""


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def next_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def clamp_to_power_of_two(value: int, low: int, high: int) -> int:
    """The largest power of two up to `value`, kept between `low` and `high`."""
    return 1 << (max(low, min(value, high)).bit_length() - 1)


def padded_width(width: int) -> int:
    """The row stride of a GEMM operand: the fastest kernels need aligned rows."""
    return width + -width % 64
