"""pow, rsqrt and hypot."""

import triton
import triton.language as tl

from kernport.kernels.elementary.exact import (
    LARGEST,
    clamp,
    from_bits,
    high_half,
    negated_where,
    rint,
    to_bits,
)
from kernport.kernels.elementary.exponentials import exp2, expm1_near_zero
from kernport.kernels.elementary.logarithms import LN2, exponent_and_fraction, rough_log2

# 2 / ln 2 in two parts, of which the first has 12 bits.
_SLOPE_HIGH = tl.constexpr(2.884765625)
_SLOPE_LOW = tl.constexpr(0.000624456777926774)


@triton.jit
def _log2_in_two_parts(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of a positive, finite x, to about 30 bits. The first part has 12.

    With x = 2^e (1 + f), it is e + 2 atanh(s) / ln 2, where s = f / (2 + f).
    """
    e, f = exponent_and_fraction(x)
    inverse = 1.0 / (2.0 + f)
    s_high, f_high = high_half(f * inverse), high_half(f)
    s_low = (((f - 2.0 * s_high) - s_high * f_high) - s_high * (f - f_high)) * inverse
    s = s_high + s_low
    z = s * s
    series = 0.9617967 + z * (0.5770789 + z * (0.4119213 + z * 0.3366307))  # |s| <= 0.172, 1.1e-11
    head, tail = _SLOPE_HIGH * s_high, _SLOPE_HIGH * s_low + s * (_SLOPE_LOW + z * series)
    high = high_half(e + (head + tail))
    return high, ((e - high) + head) + tail


@triton.jit
def _with_special_cases(result: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """x^y from |x|^y."""
    result = tl.where((tl.abs(x) == 1.0) | (y == 0.0), 1.0, result)
    is_odd = y - 2.0 * tl.floor(0.5 * y) == 1.0
    is_whole = tl.floor(y) == y
    result = tl.where(is_whole & is_odd, negated_where(result, to_bits(x)), result)
    return tl.where(is_whole | (x >= 0.0) | (x < -LARGEST), result, float("nan"))


@triton.jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """2^(y log2 |x|). The exponent is in two parts, since its rounding alone would cost up to 64 ulp."""
    size = tl.abs(x)
    log_high, log_low = _log2_in_two_parts(size)
    log = tl.where(size == 0.0, -float("inf"), tl.where(size < float("inf"), log_high + log_low, size))
    rough, y_high = y * log, high_half(y)
    k = rint(clamp(rough, -160.0, 160.0))
    rest = (y_high * log_high - k) + ((y - y_high) * log_high + y * log_low)
    rest = tl.where(tl.abs(rough) > 160.0, 0.0, rest)
    first = k.to(tl.int32) >> 1  # 2^k is in two factors, which are both normal numbers
    result = (1.0 + expm1_near_zero(rest * LN2)) * from_bits((first + 127) << 23)
    result *= from_bits((k.to(tl.int32) - first + 127) << 23)
    return _with_special_cases(tl.where(y == 1.0, size, result), x, y)


@triton.jit
def rough_power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """For a result that is then rounded to fp16 or bf16. The error is under a hundredth of their ulp."""
    return _with_special_cases(exp2(y * rough_log2(tl.abs(x))), x, y)


@triton.jit
def rsqrt(x: tl.tensor) -> tl.tensor:
    """Scales an argument that a GPU would flush to zero."""
    factor = tl.where(tl.abs(x) < 1e-30, 4096.0, 1.0)
    return tl.rsqrt(x * factor * factor) * factor


@triton.jit
def hypot(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Scales by 2^90 or 2^-90 where a square could underflow or overflow."""
    x, y = tl.abs(x), tl.abs(y)
    shift = tl.where(x + y > 1e18, -90 << 23, tl.where(x + y < 1e-18, 90 << 23, 0))
    a, b = x * from_bits(0x3F800000 + shift), y * from_bits(0x3F800000 + shift)
    length = tl.sqrt_rn(a * a + b * b) * from_bits(0x3F800000 - shift)
    return tl.where((x == float("inf")) | (y == float("inf")), float("inf"), length)
