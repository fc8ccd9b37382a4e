"""The windows along one dim: which pixels an output reads, and which outputs read a pixel.

A window spans `extent` pixels, and the next starts `stride` later. Adaptive windows have None for both: they
share the `size` pixels evenly among the `count` outputs, and may overlap by one.
"""

import triton
import triton.language as tl

from kernport.kernels.tiles import known_multiple


@triton.jit
def _bounds(
    output: tl.tensor, size: tl.tensor, count: tl.tensor, extent: tl.tensor, stride: tl.tensor,
    padding: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    if extent is None:
        return output * size // count, ((output + 1) * size + (count - 1)) // count
    else:
        return output * stride - padding, output * stride - padding + extent


@triton.jit
def pixels_of(
    output: tl.tensor, size: tl.tensor, count: tl.tensor, extent: tl.tensor, stride: tl.tensor,
    padding: tl.tensor, dilation: tl.tensor, CELL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The first pixel that `CELL` windows from `output` on read, and the taps from there to their last.

    A lone window starts past the padding. A cell does not, so that all cells have the same pattern.
    """
    start, _ = _bounds(output, size, count, extent, stride, padding)
    _, end = _bounds(output + (CELL - 1), size, count, extent, stride, padding)
    if CELL == 1:
        start += (tl.maximum(-start, 0) + (dilation - 1)) // dilation * dilation
    return start, ((tl.minimum(end, size) - start + (dilation - 1)) // dilation).to(tl.int32)


@triton.jit
def outputs_of(
    pixel: tl.tensor, size: tl.tensor, count: tl.tensor, extent: tl.tensor, stride: tl.tensor,
    padding: tl.tensor, STRIDE: tl.constexpr, CELL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The first output that spans any of `CELL` pixels from `pixel` on, and how many do.

    `STRIDE` is the stride, for a cheap division, or 0. As in `pixels_of`, a cell's first may be negative.
    """
    if extent is None:
        first, end = _bounds(pixel, count, size, None, None, 0)
    else:
        period = STRIDE if STRIDE else stride
        if CELL == 1:
            first = tl.maximum(pixel + (padding - extent + period), 0) // period
        else:
            first = pixel // period - (extent - 1 - padding - pixel % period + period) // period + 1
        end = (pixel + (CELL - 1 + padding)) // period + 1
    return first, (tl.minimum(end, count) - first).to(tl.int32)


@triton.jit
def count_pixels(
    output: tl.tensor, size: tl.tensor, count: tl.tensor, extent: tl.tensor, stride: tl.tensor,
    padding: tl.tensor, COUNTS_PAD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """This dim's factor in an average's divisor. It is at least 1, even for an output out of bounds."""
    start, end = _bounds(output, size, count, extent, stride, padding)
    margin = padding if COUNTS_PAD else 0
    return tl.maximum(tl.minimum(end, size + margin) - tl.maximum(start, -margin), 1)


@triton.jit
def load_tap(
    corners: tl.tensor, step: tl.tensor, mask: tl.tensor, in_window: tl.tensor, other: tl.constexpr,
    RUN: tl.constexpr, ANY_MASKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The elements `step` past the windows' corners, and `other` outside a window.

    Without `ANY_MASKS`, those lanes read the corner instead, which must be in bounds.
    """
    if ANY_MASKS:
        return tl.load(corners + known_multiple(step, RUN), mask & in_window, other)
    else:
        values = tl.load(corners + tl.where(in_window, step, 0), mask)
        return tl.where(in_window, values, tl.full([1, 1], other, values.dtype))
