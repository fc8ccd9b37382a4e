"""The formulas of arithmetic, rounding and clamping. They get float32, int32 or int64.

Triton 3.2 tells functions apart by their bare names, so none has the name of one that it calls.
"""

import triton
import triton.language as tl

from kernport.kernels import elementary
from kernport.kernels.elementary.powers import rough_power


@triton.jit
def add(a: tl.tensor, b: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return a + alpha * b


@triton.jit
def sub(a: tl.tensor, b: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return a - alpha * b


@triton.jit
def mul(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def _divisor(b: tl.tensor) -> tl.tensor:
    """An integer division by zero may trap, and the lanes past a tensor's end hold zeros."""
    return tl.where(b == 0, 1, b)


@triton.jit
def _signs_differ(rest: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (rest != 0) & ((rest < 0) != (b < 0))


@triton.jit
def c_remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype.is_floating():
        return elementary.fmod(a, b)
    else:
        return a % _divisor(b)


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = c_remainder(a, b)
    return tl.where(_signs_differ(rest, b), rest + b, rest)


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """From the exact remainder, as in Python: the rounded quotient may be an integer that is too large."""
    rest = c_remainder(a, b)
    if a.dtype.is_floating():
        quotient = elementary.rint((a - rest) / b) - _signs_differ(rest, b).to(a.dtype)
        return tl.where(
            b == 0, a / b, tl.where(quotient == 0, elementary.copysign(quotient, a / b), quotient)
        )
    else:
        return a // _divisor(b) - _signs_differ(rest, b).to(a.dtype)


@triton.jit
def div(a: tl.tensor, b: tl.tensor, ROUNDING: tl.constexpr) -> tl.tensor:
    """Triton's `/` may be 2 ulp off, so that x / x is not always 1."""
    if ROUNDING is None:
        return tl.div_rn(a, b)
    elif ROUNDING == "floor":
        return floor_divide(a, b)
    elif a.dtype.is_floating():
        return elementary.trunc(tl.div_rn(a, b))
    else:
        return a // _divisor(b)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(x.shape, 1, x.dtype), x)


@triton.jit
def _integer_power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """By squaring. A negative power truncates to 0, but of 1 and -1."""
    power, square, bits = tl.full(base.shape, 1, base.dtype), base, exponent
    BITS: tl.constexpr = base.dtype.primitive_bitwidth
    for _ in range(BITS - 1):
        power = tl.where((bits & 1) != 0, power * square, power)
        square, bits = square * square, bits >> 1
    return tl.where((exponent < 0) & (base != 1) & (base != -1), 0, power)


@triton.jit
def pow(x: tl.tensor, exponent: tl.tensor, SHORTCUT: tl.constexpr) -> tl.tensor:
    if SHORTCUT == "x":
        return x
    elif SHORTCUT == "x^2":
        return x * x
    elif SHORTCUT == "x^3":
        return x * x * x
    elif SHORTCUT == "x^1/2":
        return tl.sqrt_rn(x)
    elif SHORTCUT == "x^-1/2":
        return elementary.rsqrt(x)
    elif SHORTCUT == "x^-1":
        return reciprocal(x)
    elif SHORTCUT == "x^-2":
        return reciprocal(x * x)
    elif SHORTCUT == "half precision":
        return rough_power(x, exponent)
    elif x.dtype.is_floating():
        return elementary.power(x, exponent)
    else:
        return _integer_power(x, exponent)


@triton.jit
def addcmul(a: tl.tensor, b: tl.tensor, c: tl.tensor, value: tl.tensor) -> tl.tensor:
    return a + value * b * c


@triton.jit
def addcdiv(a: tl.tensor, b: tl.tensor, c: tl.tensor, value: tl.tensor) -> tl.tensor:
    return a + value * tl.div_rn(b, c)


@triton.jit
def lerp(start: tl.tensor, end: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """From the nearer end, so that weights of 0 and 1 are exact."""
    return tl.where(tl.abs(weight) < 0.5, start + weight * (end - start), end - (1 - weight) * (end - start))


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def fmax(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """NaN loses. What a plain `tl.maximum` does with it differs between versions."""
    return maximum(tl.where(a != a, b, a), tl.where(b != b, a, b))


@triton.jit
def fmin(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return minimum(tl.where(a != a, b, a), tl.where(b != b, a, b))


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    if low is not None:
        x = maximum(x, low)
    if high is not None:
        x = minimum(x, high)
    return x


@triton.jit
def abs(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def neg(x: tl.tensor) -> tl.tensor:
    """Triton's `-x` is `0 - x`, which has no -0."""
    return x * -1


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@triton.jit
def ceil(x: tl.tensor) -> tl.tensor:
    """Not `tl.ceil`, which flushes a subnormal to zero on GPUs."""
    whole = toward_zero(x)
    return tl.where(whole < x, whole + 1, whole)


@triton.jit
def floor(x: tl.tensor) -> tl.tensor:
    whole = toward_zero(x)
    return tl.where(whole > x, whole - 1, whole)


@triton.jit
def round(x: tl.tensor) -> tl.tensor:
    return elementary.rint(x) if x.dtype.is_floating() else x


@triton.jit
def toward_zero(x: tl.tensor) -> tl.tensor:
    return elementary.trunc(x) if x.dtype.is_floating() else x
