"""The exact remainder, by long division in float32."""

import triton
import triton.language as tl

from kernport.kernels.elementary.exact import (
    ROUNDER,
    anywhere,
    from_bits,
    high_half,
    normalized,
    signbit,
    to_bits,
)


@triton.jit
def _inverse_from_below(b: tl.tensor) -> tl.tensor:
    return (1.0 - 2.0**-18) / b


@triton.jit
def _divide_near(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The remainder for a quotient under 2^22, in two digits of 11 bits.

    A digit times half of `b` is exact. So is each difference, which is no larger than what it is taken from:
    a digit that might round either way rounds toward zero.
    """
    inverse, high = _inverse_from_below(b), high_half(b)
    for place in tl.static_range(1, -1, -1):
        digit = (a * inverse + ROUNDER * 2048**place) - ROUNDER * 2048**place
        a = (a - digit * high) - digit * (b - high)
    return tl.where(a < 0.0, a + b, a)


@triton.jit
def _divide_far(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Each step divides by b 2^k, and takes at least 20 of the 277 bits off. A loop holds few registers."""
    a = tl.where((a < float("inf")) & (b > 0.0), a, float("nan"))
    significand = to_bits(normalized(b)) & 0x7FFFFF
    for _ in range(14):  # Ascend's compiler refuses a `while` here
        if anywhere(a >= b):
            shift = tl.where(a < 1.0, 60 << 23, -60 << 23)  # away from both ends of the range
            scale, unscale = from_bits(0x3F800000 + shift), from_bits(0x3F800000 - shift)
            multiple = from_bits((to_bits(a * scale) & 0x7F800000) - (20 << 23) + significand)
            a = tl.where(a >= b, _divide_near(a * scale, tl.maximum(b * scale, multiple)) * unscale, a)
    return a


@triton.jit
def fmod(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    a, b = tl.broadcast(tl.abs(x), tl.abs(y))
    # The sum also catches a zero over a subnormal number.
    if anywhere(((a + b) * _inverse_from_below(b) > 2.0**22) | (b > 1e30)):
        rest = _divide_far(a, b)
    else:
        rest = _divide_near(a, b)
    # With a `copysign` here, Ascend's compiler pads every tile to eight times its size.
    return tl.where(signbit(x), rest * -1.0, rest)
