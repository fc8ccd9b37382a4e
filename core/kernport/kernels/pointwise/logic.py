"""The formulas of comparisons, logical and bitwise ops, and `where`."""

import triton
import triton.language as tl

from kernport.kernels import elementary

_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def where(condition: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(condition, a, b)


@triton.jit
def eq(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a == b


@triton.jit
def ne(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a != b


@triton.jit
def lt(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a < b


@triton.jit
def le(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a <= b


@triton.jit
def gt(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a > b


@triton.jit
def ge(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a >= b


@triton.jit
def isnan(x: tl.tensor) -> tl.tensor:
    return x != x


@triton.jit
def isinf(x: tl.tensor) -> tl.tensor:
    return tl.abs(x.to(tl.float32)) == _INFINITY


@triton.jit
def has_sign_bit(x: tl.tensor) -> tl.tensor:
    return elementary.signbit(x.to(tl.float32))


@triton.jit
def logical_and(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a != 0) & (b != 0)


@triton.jit
def logical_or(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a != 0) | (b != 0)


@triton.jit
def logical_xor(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a != 0) ^ (b != 0)


@triton.jit
def logical_not(x: tl.tensor) -> tl.tensor:
    return x == 0


@triton.jit
def bitwise_and(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a & b


@triton.jit
def bitwise_or(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@triton.jit
def bitwise_xor(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a ^ b


@triton.jit
def bitwise_not(x: tl.tensor, IS_BOOL: tl.constexpr) -> tl.tensor:
    return x ^ (1 if IS_BOOL else -1)


@triton.jit
def _shifts_out(count: tl.tensor) -> tl.tensor:
    """Triton leaves such a shift undefined. In PyTorch it leaves no bit."""
    return (count < 0) | (count >= count.dtype.primitive_bitwidth)


@triton.jit
def bitwise_left_shift(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.where(_shifts_out(count), 0, x << count)


@triton.jit
def bitwise_right_shift(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    BITS: tl.constexpr = count.dtype.primitive_bitwidth
    return x >> tl.where(_shifts_out(count), BITS - 1, count)
