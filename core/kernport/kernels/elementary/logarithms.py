"""log1p, log10, a rough log2, and the inverse hyperbolic functions."""

import triton
import triton.language as tl

from kernport.kernels.elementary.exact import LARGEST, TINY, from_bits, negated_where, normalized, to_bits
from kernport.kernels.elementary.exponentials import quick_inverse

LN2 = tl.constexpr(0.6931471805599453)
_HUGE = tl.constexpr(1e9)  # from here on, sqrt(x^2 + 1) and sqrt(x^2 - 1) are x


@triton.jit
def _exponent_field(x: tl.tensor) -> tl.tensor:
    """e * 2^23, for the e that puts the positive, normal x / 2^e between sqrt(1/2) and sqrt(2)."""
    return (to_bits(x) - 0x3F3504F3) & -0x800000


@triton.jit
def exponent_and_fraction(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """e and f with x = 2^e (1 + f) and 1 + f between sqrt(1/2) and sqrt(2), for a positive, finite x."""
    normal = normalized(x)
    field = _exponent_field(normal)
    e = field.to(tl.float32) * 2.0**-23 + tl.where(x < TINY, -24.0, 0.0)
    return e, from_bits(to_bits(normal) - field) - 1.0


@triton.jit
def _log1p_near_zero(f: tl.tensor) -> tl.tensor:
    # sqrt(1/2) <= 1 + f <= sqrt(2), 3.0e-8
    series = 0.19962156 + f * (-0.16570026 + f * (0.14916778 + f * (-0.14309928 + f * 0.087405816)))
    series = -0.4999999 + f * (0.33333948 + f * (-0.25001785 + f * series))
    return f + f * (f * series)


@triton.jit
def log_of_normal(x: tl.tensor) -> tl.tensor:
    field = _exponent_field(x)
    return field.to(tl.float32) * (LN2 / 8388608.0) + _log1p_near_zero(from_bits(to_bits(x) - field) - 1.0)


@triton.jit
def log1p_of_finite(x: tl.tensor) -> tl.tensor:
    """e ln 2 + log1p(f), with f = x / 2^e + (1 / 2^e - 1), which avoids the rounding of 1 + x > 0."""
    field = _exponent_field(1.0 + x)
    # 4 / 2^e is a normal number for every e.
    f = from_bits(to_bits(x) - field) + (0.25 * from_bits(0x40800000 - field) - 1.0)
    return field.to(tl.float32) * (LN2 / 8388608.0) + _log1p_near_zero(f)


@triton.jit
def _or_special(log: tl.tensor, x: tl.tensor) -> tl.tensor:
    """`log` for a positive, finite x. Otherwise rsqrt gives the NaN or infinity in one instruction."""
    return tl.where((x > 0.0) & (x <= LARGEST), log, x - tl.abs(tl.rsqrt(x)))


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    return negated_where(tl.abs(_or_special(log1p_of_finite(x), 1.0 + x)), to_bits(x))


@triton.jit
def log10(x: tl.tensor) -> tl.tensor:
    """log10(2) is in two parts, so that a power of ten gives an integer."""
    e, f = exponent_and_fraction(x)
    result = e * 0.301025390625 + (e * 4.605038981195214e-06 + _log1p_near_zero(f) * 0.4342944819032518)
    return _or_special(result, normalized(x))


@triton.jit
def rough_log2(x: tl.tensor) -> tl.tensor:
    """Of x >= 0, to a few ulp."""
    e, f = exponent_and_fraction(x)
    return _or_special(e + _log1p_near_zero(f) * (1.0 / LN2), normalized(x))


@triton.jit
def _log1p_or_log_of_twice(argument: tl.tensor, x: tl.tensor) -> tl.tensor:
    """log1p(argument), but log(2 x) where x is so large that `argument` may have overflowed."""
    log = log1p_of_finite(tl.where(x > _HUGE, x, argument))
    return tl.where(x < float("inf"), tl.where(x > _HUGE, log + LN2, log), x)


@triton.jit
def asinh(x: tl.tensor) -> tl.tensor:
    size, z = tl.abs(x), x * x
    argument = size + z * quick_inverse(1.0 + tl.sqrt(1.0 + z))
    return negated_where(_log1p_or_log_of_twice(argument, size), to_bits(x))


@triton.jit
def acosh(x: tl.tensor) -> tl.tensor:
    x = tl.where(x < 1.0, float("nan"), x)
    return _log1p_or_log_of_twice((x - 1.0) + tl.sqrt((x - 1.0) * (x + 1.0)), x)


@triton.jit
def atanh(x: tl.tensor) -> tl.tensor:
    """Half of log1p(2 x / (1 - x)). With 2 x taken out of that quotient, its error counts for less."""
    size = tl.abs(x)
    inside = 0.5 * log1p_of_finite(2.0 * (size + x * x * quick_inverse(1.0 - size)))
    return negated_where(tl.where(size < 1.0, inside, tl.rsqrt(1.0 - size)), to_bits(x))
