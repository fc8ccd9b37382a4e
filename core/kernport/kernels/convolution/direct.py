"""Direct convolution for depthwise filters. An output sums one product per tap, too few for tensor cores.

A tile's taps overlap, so all but one hit the cache. The pixels are its first axis in either layout, because
Triton spreads that axis over neighbouring threads where it cannot prove contiguity.
"""

import triton
import triton.language as tl

from kernport.kernels.convolution.addressing import (
    SIZES,
    axis_phase,
    block_of,
    channel_offsets,
    count_pixels,
    in_range,
    masked_load,
    spatial_offsets,
    unravel,
)
from kernport.kernels.convolution.split_k import store_partial
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile

TAPS_PER_PROGRAM = 3
MAX_UNROLL = tl.constexpr(8)


@triton.jit
def _clamped(channels: tl.tensor, all_channels: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Channels past the end repeat the last vector, so that all of a pixel's loads share one mask."""
    return tl.minimum(channels // VECTOR, all_channels // VECTOR - 1) * VECTOR + channels % VECTOR


@triton.jit(do_not_specialize=[*SIZES, "n_groups", "bias_stride"])
def depthwise_fprop(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, n_images: tl.tensor, n_groups: tl.tensor, bias_stride: tl.tensor,
    row_in_size: tl.tensor, row_out_size: tl.tensor, row_taps: tl.tensor, row_stride: tl.tensor,
    row_origin: tl.tensor, row_dilation: tl.tensor, row_period: tl.tensor, row_inverse: tl.tensor,
    col_in_size: tl.tensor, col_out_size: tl.tensor, col_taps: tl.tensor, col_stride: tl.tensor,
    col_origin: tl.tensor, col_dilation: tl.tensor, col_period: tl.tensor, col_inverse: tl.tensor,
    CHANNELS: tl.constexpr, FILTERS: tl.constexpr, PHASED: tl.constexpr, NCHW: tl.constexpr,
    VECTOR: tl.constexpr, UNROLLED: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, BLOCK_PIXELS: tl.constexpr,
    ANY_MASKS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Fprop and dgrad. A group has one channel or one filter, and the weight has its channels innermost."""
    n_groups = known_multiple(n_groups, VECTOR)
    x_channels, all_channels = n_groups * CHANNELS, n_groups * FILTERS
    x_hw, hw = (
        count_pixels(row_in_size, col_in_size, 1, INDEX),
        count_pixels(row_out_size, col_out_size, 1, INDEX),
    )
    channel_blocks = tl.cdiv(all_channels, BLOCK_CHANNELS)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        block, offs_f = tile // channel_blocks, block_of(tile % channel_blocks, BLOCK_CHANNELS, True)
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
        pixels = block_of(block, BLOCK_PIXELS, False)
        is_pixel = pixels < n_images * count_pixels(n_rows, n_cols, 1, INDEX)
        images, rows, cols = unravel(pixels, tl.maximum(n_rows, 1), tl.maximum(n_cols, 1))
        top, left = top + rows * row_step, left + cols * col_step
        x_offs = spatial_offsets(images, top * col_in_size + left, x_hw, x_channels, NCHW)
        offs_clamped = _clamped(offs_f, all_channels, VECTOR)
        acc = tl.zeros([BLOCK_PIXELS, BLOCK_CHANNELS], tl.float32)
        for channel in range(CHANNELS):
            x_ptrs = x_ptr + channel_offsets(offs_clamped // FILTERS * CHANNELS + channel, x_hw, NCHW)
            weight_ptrs = weight_ptr + (offs_clamped * CHANNELS + channel)
            for row_tap in range(n_row_taps):
                in_rows = is_pixel & in_range(top + row_tap * row_dilation, row_in_size)
                for chunk in range(1 if UNROLLED < MAX_UNROLL else tl.cdiv(n_col_taps, UNROLLED)):
                    for offset in tl.static_range(UNROLLED):
                        col_tap = chunk * UNROLLED + offset
                        is_tap = col_tap < n_col_taps
                        shift = tl.cast(row_tap * row_dilation, INDEX) * col_in_size + col_tap * col_dilation
                        in_bounds = in_rows & in_range(
                            left + col_tap * col_dilation, tl.where(is_tap, col_in_size, 0)
                        )
                        x = masked_load(
                            x_ptrs, x_offs + shift * (1 if NCHW else x_channels), in_bounds, ANY_MASKS
                        )
                        tap = (first_row_tap + row_tap * row_period) * col_taps + first_col_tap
                        offs = (tap + col_tap * col_period) * (all_channels * CHANNELS)
                        weights = masked_load(weight_ptrs, offs, is_tap, ANY_MASKS)
                        acc += x.to(tl.float32) * weights.to(tl.float32)
        if bias_ptr is not None:
            acc += masked_load(bias_ptr, offs_f * bias_stride, offs_f < all_channels, ANY_MASKS).to(
                tl.float32
            )
        if PHASED:
            rows, cols = rows * row_stride + row_phase, cols * col_stride + col_phase
        y_offs = spatial_offsets(images, rows * col_out_size + cols, hw, all_channels, NCHW)
        tl.store(y_ptr + y_offs + channel_offsets(offs_f, hw, NCHW), acc, is_pixel & (offs_f < all_channels))


@triton.jit
def _load_tap(
    x_ptr: tl.tensor, x_offs: tl.tensor, mask: tl.tensor, top: tl.tensor, left: tl.tensor,
    tap: tl.tensor, pixel_stride: tl.tensor, row_in_size: tl.tensor, row_dilation: tl.tensor,
    col_in_size: tl.tensor, col_dilation: tl.tensor, col_taps: tl.tensor, ANY_MASKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    row_shift, col_shift = tap // col_taps * row_dilation, tap % col_taps * col_dilation
    in_bounds = mask & (in_range(top + row_shift, row_in_size) & in_range(left + col_shift, col_in_size))
    return masked_load(
        x_ptr, x_offs + (row_shift * col_in_size + col_shift) * pixel_stride, in_bounds, ANY_MASKS
    ).to(tl.float32)


@triton.jit(do_not_specialize=[*SIZES, "n_groups", "steps_per_split"])
def depthwise_wgrad(
    dy_ptr: tl.tensor, x_ptr: tl.tensor, partials_ptr: tl.tensor,
    n_tiles: tl.tensor, n_images: tl.tensor, n_groups: tl.tensor, steps_per_split: tl.tensor,
    row_in_size: tl.tensor, row_out_size: tl.tensor, row_taps: tl.tensor, row_stride: tl.tensor,
    row_origin: tl.tensor, row_dilation: tl.tensor,
    col_in_size: tl.tensor, col_out_size: tl.tensor, col_taps: tl.tensor, col_stride: tl.tensor,
    col_origin: tl.tensor, col_dilation: tl.tensor,
    FILTERS: tl.constexpr, NCHW: tl.constexpr, VECTOR: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr, BLOCK_PIXELS: tl.constexpr,
    ANY_MASKS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Wgrad, as partials of [splits, taps, filters]. A program sums three taps over one split's pixels."""
    n_groups = known_multiple(n_groups, VECTOR)
    all_channels, n_taps, pixel_stride = n_groups * FILTERS, row_taps * col_taps, 1 if NCHW else n_groups
    x_hw, hw = (
        count_pixels(row_in_size, col_in_size, 1, INDEX),
        count_pixels(row_out_size, col_out_size, 1, INDEX),
    )
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        split, block, tap_block = unravel(tile, tl.cdiv(all_channels, BLOCK_CHANNELS), tl.cdiv(n_taps, 3))
        offs_f, start = block_of(block, BLOCK_CHANNELS, True), split * steps_per_split
        # A last block of fewer than three taps repeats one.
        tap0, tap1, tap2 = (
            3 * tap_block,
            tl.minimum(3 * tap_block + 1, n_taps - 1),
            tl.minimum(3 * tap_block + 2, n_taps - 1),
        )
        acc0 = tl.zeros([BLOCK_PIXELS, BLOCK_CHANNELS], tl.float32)
        acc1, acc2 = acc0, acc0
        offs_clamped = _clamped(offs_f, all_channels, VECTOR)
        dy_ptrs = dy_ptr + channel_offsets(offs_clamped, hw, NCHW)
        x_ptrs = x_ptr + channel_offsets(offs_clamped // FILTERS, x_hw, NCHW)
        for step in range(start, tl.minimum(start + steps_per_split, tl.cdiv(n_images * hw, BLOCK_PIXELS))):
            pixels = block_of(tl.cast(step, INDEX), BLOCK_PIXELS, False)
            mask = pixels < n_images * hw
            images, rows, cols = unravel(pixels, row_out_size, col_out_size)
            offs = spatial_offsets(images, rows * col_out_size + cols, hw, all_channels, NCHW)
            dy = masked_load(dy_ptrs, offs, mask, ANY_MASKS).to(tl.float32)
            top, left = row_origin + rows * row_stride, col_origin + cols * col_stride
            offs = spatial_offsets(images, top * col_in_size + left, x_hw, n_groups, NCHW)
            acc0 += dy * _load_tap(
                x_ptrs, offs, mask, top, left, tap0, pixel_stride,
                row_in_size, row_dilation, col_in_size, col_dilation, col_taps, ANY_MASKS,
            )  # fmt: skip
            acc1 += dy * _load_tap(
                x_ptrs, offs, mask, top, left, tap1, pixel_stride,
                row_in_size, row_dilation, col_in_size, col_dilation, col_taps, ANY_MASKS,
            )  # fmt: skip
            acc2 += dy * _load_tap(
                x_ptrs, offs, mask, top, left, tap2, pixel_stride,
                row_in_size, row_dilation, col_in_size, col_dilation, col_taps, ANY_MASKS,
            )  # fmt: skip
        store_partial(partials_ptr + (split * n_taps + tap0) * all_channels, acc0, offs_f, all_channels)
        store_partial(partials_ptr + (split * n_taps + tap1) * all_channels, acc1, offs_f, all_channels)
        store_partial(partials_ptr + (split * n_taps + tap2) * all_channels, acc2, offs_f, all_channels)
