"""log1p, log10 and the inverse hyperbolic functions."""

import triton
import triton.language as tl

from kernport.kernels.elementary.exact import copysign, from_bits, to_bits

LN2 = tl.constexpr(0.6931471805599453)
_HUGE = tl.constexpr(1e9)  # from here on, sqrt(x^2 + 1) and sqrt(x^2 - 1) are x


@triton.jit
def _exponent_field(x: tl.tensor) -> tl.tensor:
    """e * 2^23, for the e that puts the positive, normal x / 2^e between sqrt(1/2) and sqrt(2)."""
    return (to_bits(x) - 0x3F3504F3) & -0x800000


@triton.jit
def exponent_and_fraction(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """e and f with x = 2^e (1 + f) and 1 + f between sqrt(1/2) and sqrt(2), for a positive, finite x."""
    tiny = x < 1e-30
    x = tl.where(tiny, x * 16777216.0, x)
    field = _exponent_field(x)
    return (field >> 23).to(tl.float32) - tl.where(tiny, 24.0, 0.0), from_bits(to_bits(x) - field) - 1.0


@triton.jit
def _log1p_near_zero(f: tl.tensor) -> tl.tensor:
    # sqrt(1/2) <= 1 + f <= sqrt(2), 3.0e-8
    series = 0.19962156 + f * (-0.16570026 + f * (0.14916778 + f * (-0.14309928 + f * 0.087405816)))
    series = -0.4999999 + f * (0.33333948 + f * (-0.25001785 + f * series))
    return f + f * (f * series)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """e ln 2 + log1p(f), with f = x / 2^e + (1 / 2^e - 1), which avoids the rounding of 1 + x."""
    rough = 1.0 + x
    field = _exponent_field(rough)
    # 4 / 2^e is a normal number for every e.
    f = from_bits(to_bits(x) - field) + (0.25 * from_bits(0x40800000 - field) - 1.0)
    result = field.to(tl.float32) * (LN2 / 8388608.0) + _log1p_near_zero(f)
    special = tl.where(rough < 0.0, float("nan"), tl.where(rough == 0.0, -float("inf"), x))
    return tl.where((rough > 0.0) & (rough < float("inf")) & (x != 0.0), result, special)


@triton.jit
def log10(x: tl.tensor) -> tl.tensor:
    """log10(2) is in two parts, so that a power of ten gives an integer."""
    e, f = exponent_and_fraction(x)
    result = e * 0.301025390625 + (e * 4.605038981195214e-06 + _log1p_near_zero(f) * 0.4342944819032518)
    special = tl.where(x < 0.0, float("nan"), tl.where(x == 0.0, -float("inf"), x))
    return tl.where((x > 0.0) & (x < float("inf")), result, special)


@triton.jit
def _log1p_or_log_of_twice(argument: tl.tensor, x: tl.tensor) -> tl.tensor:
    """log1p(argument), but log(2 x) where x is so large that `argument` may have overflowed."""
    return log1p(tl.where(x > _HUGE, x, argument)) + tl.where(x > _HUGE, LN2, 0.0)


@triton.jit
def asinh(x: tl.tensor) -> tl.tensor:
    size, z = tl.abs(x), x * x
    return copysign(_log1p_or_log_of_twice(size + z / (1.0 + tl.sqrt_rn(1.0 + z)), size), x)


@triton.jit
def acosh(x: tl.tensor) -> tl.tensor:
    excess = tl.where(x < 1.0, float("nan"), x - 1.0)
    return _log1p_or_log_of_twice(excess + tl.sqrt_rn(excess * (x + 1.0)), x)


@triton.jit
def atanh(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    return copysign(0.5 * log1p(2.0 * size / (1.0 - size)), x)
