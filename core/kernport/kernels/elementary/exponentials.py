"""exp, expm1 and the hyperbolic functions."""

import triton
import triton.language as tl

from kernport.kernels.elementary.exact import ROUNDER, at_most, clamp, copysign, from_bits, to_bits

_LOG2_E = tl.constexpr(1.4426950408889634)
# ln 2 in two parts (Cody and Waite). The first has 15 bits, so its multiples are exact.
_LN2_HIGH = tl.constexpr(0.693145751953125)
_LN2_LOW = tl.constexpr(1.4286068202862268e-06)


@triton.jit
def split_exponent(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`rest`, within ln 2 of zero, and a power of two, `scale`, with exp(x) = exp(rest) * scale * scale.

    Unlike its square, `scale` is always a normal number. So only the last product overflows or underflows.
    It takes |x| <= 110.
    """
    biased = x * (0.5 * _LOG2_E) + (ROUNDER + 127.0)
    k = biased - (ROUNDER + 127.0)
    return (x - k * (2.0 * _LN2_HIGH)) - k * (2.0 * _LN2_LOW), from_bits(to_bits(biased) << 23)


@triton.jit
def quick_inverse(x: tl.tensor) -> tl.tensor:
    """1 / x from 1e-19 to 1e19, and 0 above: two instructions, where `/` takes about six."""
    return tl.rsqrt(x * x)


@triton.jit
def exp_near_zero(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * _LOG2_E)


@triton.jit
def expm1_near_zero(x: tl.tensor) -> tl.tensor:
    # |x| <= 0.35, 1.5e-8
    series = 0.49999997 + x * (0.16666542 + x * (0.041667424 + x * (0.0083668735 + x * 0.0013872529)))
    return x + x * x * series


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    rest, scale = split_exponent(clamp(x, -110.0, 110.0))
    return exp_near_zero(rest) * scale * scale


@triton.jit
def exp2(x: tl.tensor) -> tl.tensor:
    """Halves an argument whose result a GPU would flush to zero."""
    power = tl.exp2(tl.where(x < -126.0, 0.5 * x, x))
    return tl.where(x < -126.0, power * power, power)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    """2^k expm1(rest) + (2^k - 1), at half size since k reaches 128."""
    bounded = clamp(x, -20.0, 89.0)
    biased = bounded * _LOG2_E + (ROUNDER + 126.0)
    k = biased - (ROUNDER + 126.0)
    half_scale = from_bits(to_bits(biased) << 23)
    half = half_scale * expm1_near_zero((bounded - k * _LN2_HIGH) - k * _LN2_LOW) + (half_scale - 0.5)
    return tl.where(tl.abs(x) < 1e-8, x, 2.0 * half)


@triton.jit
def _half_exp(size: tl.tensor) -> tl.tensor:
    rest, scale = split_exponent(at_most(size, 110.0))
    return exp_near_zero(rest) * (0.5 * scale) * scale


@triton.jit
def sinh(x: tl.tensor) -> tl.tensor:
    size, z = tl.abs(x), x * x
    half = _half_exp(size)
    series = 0.16666716 + z * (0.008330274 + z * 0.00020372833)  # |x| <= 1, 2.4e-8
    return copysign(tl.where(size < 1.0, size + size * z * series, half - 0.25 * quick_inverse(half)), x)


@triton.jit
def cosh(x: tl.tensor) -> tl.tensor:
    half = _half_exp(tl.abs(x))
    return half + 0.25 / half


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """1 - 2 / (exp(2 |x|) + 1), which damps the error of exp, and a polynomial where that would cancel."""
    size, z = tl.abs(x), x * x
    # |x| <= 0.6, 2.8e-9
    series = -0.333333 + z * (0.13331936 + z * (-0.053784717 + z * (0.020798625 - z * 0.0058979667)))
    far = 1.0 - 2.0 * quick_inverse(tl.exp2(size * (2.0 * _LOG2_E)) + 1.0)
    return copysign(tl.where(size < 0.6, size + size * (z * series), far), x)
