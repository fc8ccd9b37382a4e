"""Addressing for dense images, which are either planar (NCHW) or have their channels last.

Pixels are numbered through the whole batch, so that a tile is full however small an image is.
"""

import triton
import triton.language as tl

from kernport.kernels.tiles import known_multiple

__all__ = ["carry", "unravel"]

_SIGN = tl.constexpr(-(2**31))
_AXIS = ("size", "count", "taps", "stride", "origin", "reach", "period", "inverse")
SIZES = ["n_tiles", "n_images", *(f"{axis}_{name}" for axis in ("row", "col") for name in _AXIS)]
"""No launch is specialized on these. What the compiler must know of them, it is told."""


@triton.jit
def along(values: tl.tensor, LAST: tl.constexpr) -> tl.tensor:
    """As the last axis of a tile, or as the first."""
    if LAST:
        return values[None, :]
    else:
        return values[:, None]


@triton.jit
def block_of(block: tl.tensor, BLOCK: tl.constexpr, LAST: tl.constexpr) -> tl.tensor:
    return along(block * BLOCK + tl.arange(0, BLOCK), LAST)


@triton.jit
def plane_of(rows: tl.tensor, cols: tl.tensor, VECTOR: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    return known_multiple(tl.cast(rows, INDEX) * cols, VECTOR)


@triton.jit
def unravel(number: tl.tensor, n_middle: tl.tensor, n_low: tl.tensor) -> tuple[tl.tensor, ...]:
    """Its high, middle and low digit, of which the last two count so far: a pixel's image, row and column."""
    upper = number // n_low
    high = upper // n_middle
    return high, upper - high * n_middle, number - upper * n_low


@triton.jit
def carry(
    high: tl.tensor, middle: tl.tensor, low: tl.tensor, n_middle: tl.tensor, n_low: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The digits of a sum, from the sums of two `unravel`ed numbers' digits. It needs no division."""
    is_over = low >= n_low
    middle, low = tl.where(is_over, middle + 1, middle), tl.where(is_over, low - n_low, low)
    is_over = middle >= n_middle
    return tl.where(is_over, high + 1, high), tl.where(is_over, middle - n_middle, middle), low


@triton.jit
def place_offsets(
    images: tl.tensor, places: tl.tensor, plane: tl.tensor, depth: tl.tensor, PLANAR: tl.constexpr
) -> tl.tensor:
    """Of the first channel, at places within a plane. `depth` counts the channels of all groups."""
    if PLANAR:
        return images * depth * plane + places
    else:
        return (images * plane + places) * depth


@triton.jit
def pixel_offsets(pixels: tl.tensor, plane: tl.tensor, depth: tl.tensor, PLANAR: tl.constexpr) -> tl.tensor:
    if PLANAR:
        return place_offsets(pixels // plane, pixels % plane, plane, depth, True)
    else:
        return pixels * depth


@triton.jit
def channel_offsets(channels: tl.tensor, plane: tl.tensor, PLANAR: tl.constexpr) -> tl.tensor:
    if PLANAR:
        return channels * plane
    else:
        return channels


@triton.jit
def within(positions: tl.tensor, size: tl.tensor) -> tl.tensor:
    """An unsigned comparison, for compilers with no such type too. Two signed ones bloat a product's loop."""
    return (positions.to(tl.int32) ^ _SIGN) < (size ^ _SIGN)


@triton.jit
def load_where(ptr: tl.tensor, offsets: tl.tensor, mask: tl.tensor, ANY_MASKS: tl.constexpr) -> tl.tensor:
    """Zeros elsewhere, on a device that honours no such mask too."""
    if ANY_MASKS:
        return tl.load(ptr + offsets, mask, 0.0)
    else:
        values = tl.load(ptr + tl.where(mask, offsets, 0))
        return tl.where(mask, values, tl.zeros_like(values))


@triton.jit
def axis_phase(
    phase: tl.tensor, count: tl.tensor, taps: tl.tensor, stride: tl.tensor, origin: tl.tensor,
    reach: tl.tensor, period: tl.tensor, inverse: tl.tensor, PHASED: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The results, taps, first tap, stride and origin of one phase of a `Stencil`."""
    if PHASED:
        common = stride // period
        shifted = (phase + origin) // common
        first = shifted % period * inverse % period
        taps = tl.where((phase + origin) % common == 0, tl.cdiv(taps - first, period), 0)
        return tl.cdiv(count - phase, stride), taps, first, 1, (shifted + first * reach) // period
    else:
        return count, taps, 0, stride, origin
