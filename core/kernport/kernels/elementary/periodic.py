"""sin, cos and tan. Triton's own keep an array on the stack for huge arguments, which slows every call."""

import triton
import triton.language as tl

from kernport.kernels.elementary.exact import ROUNDER, anywhere, high_half, negated_where, to_bits

# pi / 2 in four parts (Cody and Waite). All but the last have 12 bits, and so exact multiples up to `_FAR`.
_PART_1 = tl.constexpr(1.57080078125)
_PART_2 = tl.constexpr(-4.453584551811218e-06)
_PART_3 = tl.constexpr(-8.706138032721356e-10)
_PART_4 = tl.constexpr(6.223372171896613e-14)
_FAR = tl.constexpr(6400.0)
_TWO_OVER_PI = tl.constexpr(0xA2F9836E_4E441529_FC2757D1_F534DDC0_DB629599_3C439041_FE5163AB)  # times 2^224


@triton.jit
def _bits_of_two_over_pi(shift: tl.tensor) -> tl.tensor:
    """The low 32 bits of `_TWO_OVER_PI >> shift`, as int64."""
    low, high = tl.zeros(shift.shape, tl.int32), tl.zeros(shift.shape, tl.int32)
    for index in tl.static_range(7):
        word = (((_TWO_OVER_PI >> (32 * index)) + 0x80000000) & 0xFFFFFFFF) - 0x80000000
        low, high = tl.where(shift >> 5 == index, word, low), tl.where(shift >> 5 == index - 1, word, high)
    low_bits = tl.full(shift.shape, 0xFFFFFFFF, tl.int64)
    return (((high.to(tl.int64) << 32) | (low.to(tl.int64) & low_bits)) >> (shift & 31)) & low_bits


@triton.jit
def _reduce_far(size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Payne and Hanek: of 2 / pi, only 96 bits bear on size * 2 / pi modulo 4, which fills an int64."""
    significand = ((to_bits(size) & 0x7FFFFF) | 0x800000).to(tl.int64)
    shift = 280 - (to_bits(size) >> 23)
    turns = (significand * _bits_of_two_over_pi(shift)) >> 32
    turns += significand * _bits_of_two_over_pi(shift + 32)
    turns += (significand * _bits_of_two_over_pi(shift + 64)) << 32
    fraction = (turns << 2) >> 2
    high = high_half(fraction.to(tl.float32))
    low = (fraction - high.to(tl.int64)).to(tl.float32)
    rest = (high * _PART_1 + (high * (_PART_2 + _PART_3) + low * (_PART_1 + _PART_2))) * 2.0**-62
    return tl.where(size < float("inf"), rest, float("nan")), ((turns - fraction) >> 62).to(tl.int32)


@triton.jit
def _reduce_near(size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    biased = size * 0.6366197723675814 + ROUNDER
    k = biased - ROUNDER
    return (((size - k * _PART_1) - k * _PART_2) - k * _PART_3) - k * _PART_4, to_bits(biased)


@triton.jit
def _reduce(size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """size = rest + k pi / 2, with |rest| <= pi / 4. It gives `rest`, and an integer that ends as k does."""
    if anywhere(size > _FAR):
        far_rest, far_quadrant = _reduce_far(size)
        rest, quadrant = _reduce_near(size)
        rest, quadrant = tl.where(size > _FAR, far_rest, rest), tl.where(size > _FAR, far_quadrant, quadrant)
    else:
        rest, quadrant = _reduce_near(size)
    return rest, quadrant


@triton.jit
def _sine(rest: tl.tensor, quadrant: tl.tensor) -> tl.tensor:
    z = rest * rest
    # |rest| <= 0.787, 4.2e-9 and 1.2e-10
    odd = rest + rest * z * (-0.16666654 + z * (0.008332106 - z * 0.00019507842))
    even = 1.0 + z * (-0.5 + z * (0.041666646 + z * (-0.0013887307 + z * 2.4431893e-05)))
    return negated_where(tl.where(quadrant & 1 == 0, odd, even), quadrant << 30)


@triton.jit
def sin(x: tl.tensor) -> tl.tensor:
    rest, quadrant = _reduce(tl.abs(x))
    return negated_where(_sine(rest, quadrant), to_bits(x))


@triton.jit
def cos(x: tl.tensor) -> tl.tensor:
    rest, quadrant = _reduce(tl.abs(x))
    return _sine(rest, quadrant + 1)


@triton.jit
def tan(x: tl.tensor) -> tl.tensor:
    rest, quadrant = _reduce(tl.abs(x))
    z = rest * rest
    # |rest| <= 0.787, 1.8e-8
    series = 0.053395662 + z * (0.024486233 + z * (0.0030291998 + z * 0.00943959))
    tangent = rest + rest * z * (0.3333315 + z * (0.13338988 + z * series))
    return negated_where(tl.where(quadrant & 1 == 0, tangent, -1.0 / tangent), to_bits(x))
