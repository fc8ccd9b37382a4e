"""Implicit GEMM: a convolution as a matmul whose im2col operand is gathered from the image as it is loaded.

`rsc` is the flat index over filter rows, filter columns and channels, with the channel innermost. It is the
GEMM's K in fprop and dgrad, and its N in wgrad. A block of it may span taps, so that neither 3 nor 24
channels leave it partly empty.
"""

import triton
import triton.language as tl

from kernport.kernels.convolution.addressing import (
    SIZES,
    axis_phase,
    block_of,
    carry,
    channel_offsets,
    count_pixels,
    in_range,
    masked_load,
    pixel_offsets,
    spatial_offsets,
    unravel,
)
from kernport.kernels.dots import dot
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile

_SIZES = [*SIZES, "n_groups", "channels", "filters"]


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, TF32: tl.constexpr, ROUNDED: tl.constexpr) -> tl.tensor:
    """Operands that packing has rounded to TF32 need not pass through registers."""
    if ROUNDED:
        return tl.dot(a, b, acc, input_precision="tf32")
    else:
        return dot(a, b, acc, TF32)


@triton.jit(do_not_specialize=[*_SIZES, "bias_stride", "group_stride", "filter_stride", "tap_stride"])
def igemm_fprop(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, n_images: tl.tensor, n_groups: tl.tensor, channels: tl.tensor, filters: tl.tensor,
    bias_stride: tl.tensor, group_stride: tl.tensor, filter_stride: tl.tensor, tap_stride: tl.tensor,
    row_in_size: tl.tensor, row_out_size: tl.tensor, row_taps: tl.tensor, row_stride: tl.tensor,
    row_origin: tl.tensor, row_dilation: tl.tensor, row_period: tl.tensor, row_inverse: tl.tensor,
    col_in_size: tl.tensor, col_out_size: tl.tensor, col_taps: tl.tensor, col_stride: tl.tensor,
    col_origin: tl.tensor, col_dilation: tl.tensor, col_period: tl.tensor, col_inverse: tl.tensor,
    POINTWISE: tl.constexpr, PHASED: tl.constexpr, X_NCHW: tl.constexpr, Y_NCHW: tl.constexpr,
    CHANNEL_VECTOR: tl.constexpr, FILTER_VECTOR: tl.constexpr, HW_VECTOR: tl.constexpr,
    BLOCK_FILTERS: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_RSC: tl.constexpr,
    TF32: tl.constexpr, ROUNDED: tl.constexpr, ANY_MASKS: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Fprop and dgrad. The accumulator has the output's layout. Only a `POINTWISE` launch reads NCHW."""
    channels, filters = known_multiple(channels, CHANNEL_VECTOR), known_multiple(filters, FILTER_VECTOR)
    hw, all_channels = count_pixels(row_out_size, col_out_size, HW_VECTOR, INDEX), n_groups * channels
    filter_blocks = tl.cdiv(filters, BLOCK_FILTERS)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        # Neighbouring programs share their pixels, so the image comes from memory only once.
        block, group, filter_block = unravel(pick_tile(trip, n_tiles, False, INDEX), n_groups, filter_blocks)
        row_phase, col_phase = 0, 0
        if PHASED:
            block, row_phase, col_phase = unravel(block, row_stride, col_stride)
        n_rows, n_row_taps, first_row_tap, row_step, top = axis_phase(
            row_phase, row_out_size, row_taps, row_stride, row_origin, row_dilation, row_period, row_inverse,
            PHASED,
        )  # fmt: skip
        n_cols, n_col_taps, first_col_tap, col_step, left = axis_phase(
            col_phase, col_out_size, col_taps, col_stride, col_origin, col_dilation, col_period, col_inverse,
            PHASED,
        )  # fmt: skip
        n_pixels = n_images * count_pixels(n_rows, n_cols, HW_VECTOR, INDEX)
        n_rsc = n_row_taps * n_col_taps * channels
        n_rows, n_cols = tl.maximum(n_rows, 1), tl.maximum(n_cols, 1)
        pixels = block_of(block, BLOCK_PIXELS, Y_NCHW)
        offs_f = block_of(filter_block, BLOCK_FILTERS, not Y_NCHW)
        weight_offs = known_multiple(group * group_stride + offs_f * filter_stride, CHANNEL_VECTOR)
        if POINTWISE:
            x_offs = pixel_offsets(pixels, hw, all_channels, X_NCHW)
        else:
            images, rows, cols = unravel(pixels, n_rows, n_cols)
            # Pixels past the last lie below the image, whichever tap reads them.
            rows = tl.where(
                pixels < n_pixels, top + rows * row_step, row_in_size + row_taps * tl.abs(row_dilation)
            )
            cols = left + cols * col_step
            x_offs = ((images * row_in_size + rows) * col_in_size + cols) * all_channels
        x_offs += channel_offsets(group * channels, hw, X_NCHW)
        accumulator = tl.zeros((pixels + offs_f).shape, tl.float32)
        # Each operand steps through rsc along its own axis, with the channels in whole vectors.
        n_col_taps, vectors = tl.maximum(n_col_taps, 1), channels // CHANNEL_VECTOR
        row_incr, col_incr, vector_incr = unravel(BLOCK_RSC // CHANNEL_VECTOR, n_col_taps, vectors)
        x_rsc, rsc = block_of(0, BLOCK_RSC, not Y_NCHW), block_of(0, BLOCK_RSC, Y_NCHW)
        x_row, x_col, x_vector = unravel(x_rsc // CHANNEL_VECTOR, n_col_taps, vectors)
        row, col, vector = unravel(rsc // CHANNEL_VECTOR, n_col_taps, vectors)
        for first in range(0, n_rsc, BLOCK_RSC):
            if POINTWISE:
                offs = x_offs + channel_offsets(tl.cast(first, INDEX) + x_rsc, hw, X_NCHW)
                in_bounds = pixels < n_pixels
            else:
                row_shift, col_shift = x_row * row_dilation, x_col * col_dilation
                shift = (tl.cast(row_shift, INDEX) * col_in_size + col_shift) * all_channels
                offs = x_offs + (shift + x_vector * CHANNEL_VECTOR + x_rsc % CHANNEL_VECTOR)
                in_bounds = in_range(rows + row_shift, row_in_size) & in_range(cols + col_shift, col_in_size)
                x_row, x_col, x_vector = carry(
                    x_row + row_incr, x_col + col_incr, x_vector + vector_incr, n_col_taps, vectors
                )
            x = masked_load(x_ptr, offs, in_bounds & (first + x_rsc < n_rsc), ANY_MASKS)
            if POINTWISE:
                offs = weight_offs + (first + rsc)
            else:
                taps = (first_row_tap + row * row_period) * col_taps + first_col_tap + col * col_period
                shift = taps * known_multiple(tap_stride, CHANNEL_VECTOR)
                offs = weight_offs + (shift + vector * CHANNEL_VECTOR + rsc % CHANNEL_VECTOR)
                row, col, vector = carry(
                    row + row_incr, col + col_incr, vector + vector_incr, n_col_taps, vectors
                )
            weights = masked_load(weight_ptr, offs, (offs_f < filters) & (first + rsc < n_rsc), ANY_MASKS)
            if Y_NCHW:
                accumulator = _dot(weights, x, accumulator, TF32, ROUNDED)
            else:
                accumulator = _dot(x, weights, accumulator, TF32, ROUNDED)
        if bias_ptr is not None:
            bias_offs = (group * filters + offs_f) * bias_stride
            accumulator += masked_load(bias_ptr, bias_offs, offs_f < filters, ANY_MASKS).to(tl.float32)
        if PHASED:
            images, rows, cols = unravel(pixels, n_rows, n_cols)
            positions = (rows * row_stride + row_phase) * col_out_size + cols * col_stride + col_phase
            y_offs = spatial_offsets(images, positions, hw, n_groups * filters, Y_NCHW)
        else:
            y_offs = pixel_offsets(pixels, hw, n_groups * filters, Y_NCHW)
        y_offs += channel_offsets(group * filters + offs_f, hw, Y_NCHW)
        tl.store(y_ptr + y_offs, accumulator, (pixels < n_pixels) & (offs_f < filters))


@triton.jit(do_not_specialize=[*_SIZES, "padded_filters", "steps_per_split"])
def igemm_wgrad(
    dy_ptr: tl.tensor, x_ptr: tl.tensor, partials_ptr: tl.tensor,
    n_tiles: tl.tensor, n_images: tl.tensor, n_groups: tl.tensor, channels: tl.tensor, filters: tl.tensor,
    padded_filters: tl.tensor, steps_per_split: tl.tensor,
    row_in_size: tl.tensor, row_out_size: tl.tensor, row_taps: tl.tensor, row_stride: tl.tensor,
    row_origin: tl.tensor, row_dilation: tl.tensor,
    col_in_size: tl.tensor, col_out_size: tl.tensor, col_taps: tl.tensor, col_stride: tl.tensor,
    col_origin: tl.tensor, col_dilation: tl.tensor,
    POINTWISE: tl.constexpr, X_NCHW: tl.constexpr, DY_NCHW: tl.constexpr,
    CHANNEL_VECTOR: tl.constexpr, FILTER_VECTOR: tl.constexpr, HW_VECTOR: tl.constexpr,
    BLOCK_FILTERS: tl.constexpr, BLOCK_RSC: tl.constexpr, BLOCK_PIXELS: tl.constexpr,
    TF32: tl.constexpr, ROUNDED: tl.constexpr, ANY_MASKS: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Wgrad, as partials of [splits, groups * filters, rsc]. Each split sums a range of the pixels."""
    channels = known_multiple(channels, CHANNEL_VECTOR)
    padded_filters = known_multiple(padded_filters, FILTER_VECTOR)
    hw, all_channels = count_pixels(row_out_size, col_out_size, HW_VECTOR, INDEX), n_groups * channels
    n_pixels, n_rsc = n_images * hw, row_taps * col_taps * channels
    image_incr, row_incr, col_incr = unravel(tl.cast(BLOCK_PIXELS, INDEX), row_out_size, col_out_size)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        split_group, filter_block, rsc_block = unravel(
            pick_tile(trip, n_tiles, False, INDEX),
            tl.cdiv(filters, BLOCK_FILTERS),
            tl.cdiv(n_rsc, BLOCK_RSC),
        )
        group, first = split_group % n_groups, split_group // n_groups * steps_per_split
        offs_f, rsc = block_of(filter_block, BLOCK_FILTERS, False), block_of(rsc_block, BLOCK_RSC, True)
        dy_offs = channel_offsets(group * padded_filters + offs_f, hw, DY_NCHW)
        x_offs = channel_offsets(group * channels + rsc % channels, hw, X_NCHW)
        taps = rsc // channels
        row_shift, col_shift = (
            row_origin + taps // col_taps * row_dilation,
            col_origin + taps % col_taps * col_dilation,
        )
        if not POINTWISE:
            x_offs += (row_shift * col_in_size + col_shift) * all_channels
        images, rows, cols = unravel(block_of(first, BLOCK_PIXELS, False), row_out_size, col_out_size)
        acc = tl.zeros([BLOCK_FILTERS, BLOCK_RSC], tl.float32)
        for step in range(first, tl.minimum(first + steps_per_split, tl.cdiv(n_pixels, BLOCK_PIXELS))):
            pixels = block_of(tl.cast(step, INDEX), BLOCK_PIXELS, True)
            offs = dy_offs + pixel_offsets(pixels, hw, n_groups * padded_filters, DY_NCHW)
            dy = masked_load(dy_ptr, offs, (offs_f < padded_filters) & (pixels < n_pixels), ANY_MASKS)
            pixels = block_of(tl.cast(step, INDEX), BLOCK_PIXELS, False)
            in_bounds = (pixels < n_pixels) & (rsc < n_rsc)
            if POINTWISE:
                offs = x_offs + pixel_offsets(pixels, hw, all_channels, X_NCHW)
            else:
                top, left = rows * row_stride, cols * col_stride
                offs = x_offs + ((images * row_in_size + top) * col_in_size + left) * all_channels
                in_bounds &= in_range(top + row_shift, row_in_size) & in_range(left + col_shift, col_in_size)
                images, rows, cols = carry(
                    images + image_incr, rows + row_incr, cols + col_incr, row_out_size, col_out_size
                )
            acc = _dot(dy, masked_load(x_ptr, offs, in_bounds, ANY_MASKS), acc, TF32, ROUNDED)
        tl.store(
            partials_ptr + (split_group * filters + offs_f) * n_rsc + rsc,
            acc,
            (offs_f < filters) & (rsc < n_rsc),
        )
