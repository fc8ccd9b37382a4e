"""Functions with no rounding error: signs, rounding to integers, and the remainder."""

import triton
import triton.language as tl

# Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
ROUNDER = tl.constexpr(12582912.0)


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
def clamp(x: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    """Keeps NaN."""
    x = tl.maximum(x, low, propagate_nan=tl.PropagateNan.ALL)
    return tl.minimum(x, high, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def signbit(x: tl.tensor) -> tl.tensor:
    return to_bits(x) < 0


@triton.jit
def copysign(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return from_bits((to_bits(x) & 0x7FFFFFFF) | (to_bits(y) & -0x80000000))


@triton.jit
def trunc(x: tl.tensor) -> tl.tensor:
    return copysign(tl.floor(tl.abs(x)), x)


@triton.jit
def rint(x: tl.tensor) -> tl.tensor:
    """Ties go to even: from 2^23 up, float32 holds only integers, so the addition rounds."""
    size = tl.abs(x)
    return copysign(tl.where(size < 8388608.0, (size + 8388608.0) - 8388608.0, size), x)


@triton.jit
def _significand_and_exponent(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Integers with |x| = significand * 2^(exponent - 150)."""
    bits = to_bits(x) & 0x7FFFFFFF
    exponent = tl.maximum(bits >> 23, 1)
    return bits - ((exponent - 1) << 23), exponent


@triton.jit
def _multiply_modulo(a: tl.tensor, b: tl.tensor, modulus: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    """The rough quotient leaves under 2^30, so the products may wrap. The result may be negative."""
    quotient = (a.to(tl.float32) * b.to(tl.float32) * inverse).to(tl.int32)
    return (a * b - quotient * modulus) % modulus


@triton.jit
def fmod(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """With x = a 2^(e + d) and y = m 2^e, it is (a 2^d mod m) 2^e. For large d, squaring gives 2^d mod m."""
    significand, x_exponent = _significand_and_exponent(x)
    modulus, y_exponent = _significand_and_exponent(y)
    modulus = tl.maximum(modulus, 1)
    inverse = 1.0 / modulus.to(tl.float32)
    shift = tl.maximum(x_exponent - y_exponent, 0)
    quotient = significand.to(tl.float32) * inverse * from_bits((tl.minimum(shift, 64) + 127) << 23)
    if tl.max(quotient) < 1048576.0:  # then it is off by at most one, and the products may wrap
        rest = (significand << shift) - quotient.to(tl.int32) * modulus
        rest = tl.where(rest >= modulus, rest - modulus, rest)
    else:
        rest = from_bits(((shift >> 4) + 127) << 23).to(tl.int32) % modulus
        for step in tl.static_range(4):
            rest = _multiply_modulo(rest, rest << ((shift >> (3 - step)) & 1), modulus, inverse)
        rest = _multiply_modulo(rest, significand, modulus, inverse)
    rest = tl.where(rest < 0, rest + modulus, rest)
    result = copysign(rest.to(tl.float32) * 1.1920928955078125e-07 * from_bits(y_exponent << 23), x)
    result = tl.where(tl.abs(x) < tl.abs(y), x, result)
    return tl.where((tl.abs(x) < float("inf")) & (tl.abs(y) > 0.0), result, float("nan"))
