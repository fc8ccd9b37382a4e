"""Functions with no rounding error: signs, and rounding to integers."""

import triton
import triton.language as tl

# Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
ROUNDER = tl.constexpr(12582912.0)
# LLVM makes six instructions of two comparisons, with zero and with infinity.
LARGEST = tl.constexpr(3.4028234663852886e38)
TINY = tl.constexpr(1e-30)


@triton.jit
def to_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def high_half(x: tl.tensor) -> tl.tensor:
    """The leading 12 bits of `x`. The product of two such numbers is exact."""
    return from_bits(to_bits(x) & -4096)


@triton.jit
def normalized(x: tl.tensor) -> tl.tensor:
    """Times 2^24 below `TINY`, so that a subnormal number has its leading bit."""
    return tl.where(x < TINY, x * 2.0**24, x)


@triton.jit
def at_most(x: tl.tensor, high: tl.constexpr) -> tl.tensor:
    """Keeps NaN."""
    return tl.minimum(x, high, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def clamp(x: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    """Keeps NaN."""
    return at_most(tl.maximum(x, low, propagate_nan=tl.PropagateNan.ALL), high)


@triton.jit
def signbit(x: tl.tensor) -> tl.tensor:
    return to_bits(x) < 0


@triton.jit
def copysign(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return from_bits((to_bits(x) & 0x7FFFFFFF) | (to_bits(y) & -0x80000000))


@triton.jit
def negated_where(x: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """Where `bits` is negative. One instruction, where `copysign` from a widened half type takes four."""
    return from_bits(to_bits(x) ^ (bits & -0x80000000))


@triton.jit
def trunc(x: tl.tensor) -> tl.tensor:
    return copysign(tl.floor(tl.abs(x)), x)


@triton.jit
def rint(x: tl.tensor) -> tl.tensor:
    """Ties go to even: from 2^23 up, float32 holds only integers, so the addition rounds."""
    size = tl.abs(x)
    return copysign(tl.where(size < 8388608.0, (size + 8388608.0) - 8388608.0, size), x)


@triton.jit
def anywhere(condition: tl.tensor) -> tl.tensor:
    """In the tile, so that a program can branch around a rare case."""
    return tl.max(condition.to(tl.int32) + tl.zeros([1], tl.int32)) > 0  # a scalar has no dim to reduce
