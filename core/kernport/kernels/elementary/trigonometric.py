"""The inverse trigonometric functions."""

import triton
import triton.language as tl

from kernport.kernels.elementary.exact import TINY, copysign, negated_where, signbit, to_bits

_PI = tl.constexpr(3.141592653589793)


@triton.jit
def _folded_asin(size: tl.tensor) -> tl.tensor:
    """asin(size) up to 1/2. Beyond that it is half of acos(size), which is asin(sqrt((1 - size) / 2))."""
    z = tl.where(size > 0.5, 0.5 - 0.5 * size, size * size)
    inverse = tl.rsqrt(z + TINY)  # with a step of Newton's method, it costs half of `tl.sqrt_rn`
    root = z * inverse
    sine = tl.where(size > 0.5, root + (z - root * root) * (0.5 * inverse), size)
    # sine <= 0.5, 4.9e-9
    series = 0.16666752 + z * (0.074953094 + z * (0.04546915 + z * (0.024184778 + z * 0.042158306)))
    return sine + sine * (z * series)


@triton.jit
def asin(x: tl.tensor) -> tl.tensor:
    angle = _folded_asin(tl.abs(x))
    return negated_where(tl.where(tl.abs(x) > 0.5, 0.5 * _PI - 2.0 * angle, angle), to_bits(x))


@triton.jit
def acos(x: tl.tensor) -> tl.tensor:
    angle = negated_where(_folded_asin(tl.abs(x)), to_bits(x))
    return tl.where(tl.abs(x) > 0.5, 2.0 * angle + tl.where(x < 0.0, _PI, 0.0), 0.5 * _PI - angle)


@triton.jit
def _first_quadrant(ratio: tl.tensor, steep: tl.tensor) -> tl.tensor:
    """The angle whose tangent, or where `steep` whose cotangent, is `ratio`."""
    z = ratio * ratio
    # ratio <= 1, 1.7e-8
    series = 0.10665893 + z * (-0.075519934 + z * (0.043209426 + z * (-0.01636652 + z * 0.0029203598)))
    series = -0.33333153 + z * (0.19993769 + z * (-0.14211024 + z * series))
    angle = ratio + ratio * (z * series)
    return tl.where(steep, 0.5 * _PI - angle, angle)


@triton.jit
def atan(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    return negated_where(_first_quadrant(tl.where(size > 1.0, 1.0 / size, size), size > 1.0), to_bits(x))


@triton.jit
def atan2(y: tl.tensor, x: tl.tensor) -> tl.tensor:
    rise, run = tl.abs(y), tl.abs(x)
    steep = rise > run
    ratio = tl.where(steep, run, rise) / tl.where(steep, rise, run)
    ratio = tl.where(rise == run, tl.where(run == 0.0, 0.0, 1.0), ratio)  # two zeros, two infinities
    angle = _first_quadrant(ratio, steep)
    return copysign(tl.where(signbit(x), _PI - angle, angle), y)
