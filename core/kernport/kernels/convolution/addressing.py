"""Addressing for dense images, which are either NCHW or channels-last (NHWC).

Pixels are numbered across the whole batch, so that a tile is full however small an image is.
"""

import triton
import triton.language as tl

from kernport.kernels.tiles import known_multiple

_SIGN = tl.constexpr(-(2**31))
_AXIS = ("in_size", "out_size", "taps", "stride", "origin", "dilation", "period", "inverse")
SIZES = ["n_tiles", "n_images", *(f"{axis}_{name}" for axis in ("row", "col") for name in _AXIS)]
"""No kernel is specialized on these. Where their alignment matters, `known_multiple` states it."""


@triton.jit
def along(values: tl.tensor, LAST: tl.constexpr) -> tl.tensor:
    """Lays a vector along a tile's last axis, or along its first."""
    if LAST:
        return values[None, :]
    else:
        return values[:, None]


@triton.jit
def block_of(block: tl.tensor, BLOCK: tl.constexpr, LAST: tl.constexpr) -> tl.tensor:
    return along(block * BLOCK + tl.arange(0, BLOCK), LAST)


@triton.jit
def count_pixels(rows: tl.tensor, cols: tl.tensor, VECTOR: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    return known_multiple(tl.cast(rows, INDEX) * cols, VECTOR)


@triton.jit
def unravel(number: tl.tensor, n_middle: tl.tensor, n_low: tl.tensor) -> tuple[tl.tensor, ...]:
    """Splits a flat index into three mixed-radix digits, such as a pixel's image, row and column."""
    upper = number // n_low
    high = upper // n_middle
    return high, upper - high * n_middle, number - upper * n_low


@triton.jit
def carry(
    high: tl.tensor, middle: tl.tensor, low: tl.tensor, n_middle: tl.tensor, n_low: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Propagates the carries after adding two `unravel`ed indices digit by digit. It needs no division."""
    is_over = low >= n_low
    middle, low = tl.where(is_over, middle + 1, middle), tl.where(is_over, low - n_low, low)
    is_over = middle >= n_middle
    return tl.where(is_over, high + 1, high), tl.where(is_over, middle - n_middle, middle), low


@triton.jit
def spatial_offsets(
    images: tl.tensor, positions: tl.tensor, hw: tl.tensor, all_channels: tl.tensor, NCHW: tl.constexpr
) -> tl.tensor:
    """The offsets of channel 0 at these positions in an image. `all_channels` counts those of all groups."""
    if NCHW:
        return images * all_channels * hw + positions
    else:
        return (images * hw + positions) * all_channels


@triton.jit
def pixel_offsets(pixels: tl.tensor, hw: tl.tensor, all_channels: tl.tensor, NCHW: tl.constexpr) -> tl.tensor:
    if NCHW:
        return spatial_offsets(pixels // hw, pixels % hw, hw, all_channels, True)
    else:
        return pixels * all_channels


@triton.jit
def channel_offsets(channels: tl.tensor, hw: tl.tensor, NCHW: tl.constexpr) -> tl.tensor:
    if NCHW:
        return channels * hw
    else:
        return channels


@triton.jit
def in_range(positions: tl.tensor, size: tl.tensor) -> tl.tensor:
    """`0 <= positions < size` as one unsigned comparison, even for compilers without unsigned types. Two
    signed comparisons would bloat the main loop.
    """
    return (positions.to(tl.int32) ^ _SIGN) < (size ^ _SIGN)


@triton.jit
def masked_load(ptr: tl.tensor, offsets: tl.tensor, mask: tl.tensor, ANY_MASKS: tl.constexpr) -> tl.tensor:
    """Loads zeros where masked, even on a device that does not honour arbitrary masks."""
    if ANY_MASKS:
        return tl.load(ptr + offsets, mask, 0.0)
    else:
        values = tl.load(ptr + tl.where(mask, offsets, 0))
        return tl.where(mask, values, tl.zeros_like(values))


@triton.jit
def axis_phase(
    phase: tl.tensor, out_size: tl.tensor, taps: tl.tensor, stride: tl.tensor, origin: tl.tensor,
    dilation: tl.tensor, period: tl.tensor, inverse: tl.tensor, PHASED: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The output size, tap count, first tap, stride and origin of one phase of an `Axis`."""
    if PHASED:
        common = stride // period
        shifted = (phase + origin) // common
        first = shifted % period * inverse % period
        taps = tl.where((phase + origin) % common == 0, tl.cdiv(taps - first, period), 0)
        return tl.cdiv(out_size - phase, stride), taps, first, 1, (shifted + first * dilation) // period
    else:
        return out_size, taps, 0, stride, origin
