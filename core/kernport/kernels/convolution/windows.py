"""Depthwise convolutions. A result has one term for each tap, too few for a matrix unit.

A tile's taps overlap, so all but one read from the cache. Its pixels are its first axis in either layout:
that is the one which Triton deals to neighbouring threads, where it sees no run of addresses.
"""

import triton
import triton.language as tl

from kernport.kernels.convolution.addressing import (
    SIZES,
    axis_phase,
    block_of,
    channel_offsets,
    load_where,
    place_offsets,
    plane_of,
    unravel,
    within,
)
from kernport.kernels.convolution.parts import store_part
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile

TAPS_A_PROGRAM = 3
MOST_UNROLLED = tl.constexpr(8)


@triton.jit
def _clamped(channels: tl.tensor, depth: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Those past the last repeat it, so that all of a pixel's loads share one mask."""
    return tl.minimum(channels // VECTOR, depth // VECTOR - 1) * VECTOR + channels % VECTOR


@triton.jit(do_not_specialize=[*SIZES, "n_groups", "bias_stride"])
def slide(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, n_images: tl.tensor, n_groups: tl.tensor, bias_stride: tl.tensor,
    row_size: tl.tensor, row_count: tl.tensor, row_taps: tl.tensor, row_stride: tl.tensor,
    row_origin: tl.tensor, row_reach: tl.tensor, row_period: tl.tensor, row_inverse: tl.tensor,
    col_size: tl.tensor, col_count: tl.tensor, col_taps: tl.tensor, col_stride: tl.tensor,
    col_origin: tl.tensor, col_reach: tl.tensor, col_period: tl.tensor, col_inverse: tl.tensor,
    CHANNELS: tl.constexpr, FILTERS: tl.constexpr, PHASED: tl.constexpr, PLANAR: tl.constexpr,
    VECTOR: tl.constexpr, UNROLLED: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, BLOCK_PIXELS: tl.constexpr,
    ANY_MASKS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """The forward, and the input's gradient. A group has one channel or one filter; the weight's are last."""
    n_groups = known_multiple(n_groups, VECTOR)
    x_depth, depth = n_groups * CHANNELS, n_groups * FILTERS
    x_plane, plane = plane_of(row_size, col_size, 1, INDEX), plane_of(row_count, col_count, 1, INDEX)
    across = tl.cdiv(depth, BLOCK_CHANNELS)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        block, kept = tile // across, block_of(tile % across, BLOCK_CHANNELS, True)
        row_phase, col_phase = 0, 0
        if PHASED:
            block, row_phase, col_phase = unravel(block, row_stride, col_stride)
        n_rows, n_row_taps, first_row_tap, row_step, top = axis_phase(
            row_phase, row_count, row_taps, row_stride, row_origin, row_reach, row_period, row_inverse, PHASED
        )
        n_cols, n_col_taps, first_col_tap, col_step, left = axis_phase(
            col_phase, col_count, col_taps, col_stride, col_origin, col_reach, col_period, col_inverse, PHASED
        )
        pixels = block_of(block, BLOCK_PIXELS, False)
        is_pixel = pixels < n_images * plane_of(n_rows, n_cols, 1, INDEX)
        images, rows, cols = unravel(pixels, tl.maximum(n_rows, 1), tl.maximum(n_cols, 1))
        top, left = top + rows * row_step, left + cols * col_step
        x_at = place_offsets(images, top * col_size + left, x_plane, x_depth, PLANAR)
        read = _clamped(kept, depth, VECTOR)
        sums = tl.zeros([BLOCK_PIXELS, BLOCK_CHANNELS], tl.float32)
        for channel in range(CHANNELS):
            x_ptrs = x_ptr + channel_offsets(read // FILTERS * CHANNELS + channel, x_plane, PLANAR)
            weight_ptrs = weight_ptr + (read * CHANNELS + channel)
            for row_tap in range(n_row_taps):
                in_rows = is_pixel & within(top + row_tap * row_reach, row_size)
                for chunk in range(1 if UNROLLED < MOST_UNROLLED else tl.cdiv(n_col_taps, UNROLLED)):
                    for offset in tl.static_range(UNROLLED):
                        col_tap = chunk * UNROLLED + offset
                        is_tap = col_tap < n_col_taps
                        shift = tl.cast(row_tap * row_reach, INDEX) * col_size + col_tap * col_reach
                        inside = in_rows & within(left + col_tap * col_reach, tl.where(is_tap, col_size, 0))
                        x = load_where(x_ptrs, x_at + shift * (1 if PLANAR else x_depth), inside, ANY_MASKS)
                        tap = (first_row_tap + row_tap * row_period) * col_taps + first_col_tap
                        at = (tap + col_tap * col_period) * (depth * CHANNELS)
                        weights = load_where(weight_ptrs, at, is_tap, ANY_MASKS)
                        sums += x.to(tl.float32) * weights.to(tl.float32)
        if bias_ptr is not None:
            sums += load_where(bias_ptr, kept * bias_stride, kept < depth, ANY_MASKS).to(tl.float32)
        if PHASED:
            rows, cols = rows * row_stride + row_phase, cols * col_stride + col_phase
        y_at = place_offsets(images, rows * col_count + cols, plane, depth, PLANAR)
        tl.store(y_ptr + y_at + channel_offsets(kept, plane, PLANAR), sums, is_pixel & (kept < depth))


@triton.jit
def _tap(
    x_ptr: tl.tensor, x_at: tl.tensor, mask: tl.tensor, top: tl.tensor, left: tl.tensor,
    tap: tl.tensor, pixel_stride: tl.tensor, row_size: tl.tensor, row_reach: tl.tensor,
    col_size: tl.tensor, col_reach: tl.tensor, col_taps: tl.tensor, ANY_MASKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    down, right = tap // col_taps * row_reach, tap % col_taps * col_reach
    inside = mask & (within(top + down, row_size) & within(left + right, col_size))
    return load_where(x_ptr, x_at + (down * col_size + right) * pixel_stride, inside, ANY_MASKS).to(
        tl.float32
    )


@triton.jit(do_not_specialize=[*SIZES, "n_groups", "steps_a_part"])
def sum_taps(
    dy_ptr: tl.tensor, x_ptr: tl.tensor, parts_ptr: tl.tensor,
    n_tiles: tl.tensor, n_images: tl.tensor, n_groups: tl.tensor, steps_a_part: tl.tensor,
    row_size: tl.tensor, row_count: tl.tensor, row_taps: tl.tensor, row_stride: tl.tensor,
    row_origin: tl.tensor, row_reach: tl.tensor,
    col_size: tl.tensor, col_count: tl.tensor, col_taps: tl.tensor, col_stride: tl.tensor,
    col_origin: tl.tensor, col_reach: tl.tensor,
    FILTERS: tl.constexpr, PLANAR: tl.constexpr, VECTOR: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr, BLOCK_PIXELS: tl.constexpr,
    ANY_MASKS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """The weight's gradient, as [parts, taps, filters]. A program sums three taps over a part's pixels."""
    n_groups = known_multiple(n_groups, VECTOR)
    depth, n_taps, pixel_stride = n_groups * FILTERS, row_taps * col_taps, 1 if PLANAR else n_groups
    x_plane, plane = plane_of(row_size, col_size, 1, INDEX), plane_of(row_count, col_count, 1, INDEX)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        part, block, trio = unravel(tile, tl.cdiv(depth, BLOCK_CHANNELS), tl.cdiv(n_taps, 3))
        kept, start = block_of(block, BLOCK_CHANNELS, True), part * steps_a_part
        # A last trio that is not full repeats a tap.
        tap0, tap1, tap2 = (
            3 * trio,
            tl.minimum(3 * trio + 1, n_taps - 1),
            tl.minimum(3 * trio + 2, n_taps - 1),
        )
        sums0 = tl.zeros([BLOCK_PIXELS, BLOCK_CHANNELS], tl.float32)
        sums1, sums2 = sums0, sums0
        read = _clamped(kept, depth, VECTOR)
        dy_ptrs = dy_ptr + channel_offsets(read, plane, PLANAR)
        x_ptrs = x_ptr + channel_offsets(read // FILTERS, x_plane, PLANAR)
        for step in range(start, tl.minimum(start + steps_a_part, tl.cdiv(n_images * plane, BLOCK_PIXELS))):
            pixels = block_of(tl.cast(step, INDEX), BLOCK_PIXELS, False)
            mask = pixels < n_images * plane
            images, rows, cols = unravel(pixels, row_count, col_count)
            at = place_offsets(images, rows * col_count + cols, plane, depth, PLANAR)
            dy = load_where(dy_ptrs, at, mask, ANY_MASKS).to(tl.float32)
            top, left = row_origin + rows * row_stride, col_origin + cols * col_stride
            at = place_offsets(images, top * col_size + left, x_plane, n_groups, PLANAR)
            sums0 += dy * _tap(
                x_ptrs, at, mask, top, left, tap0, pixel_stride,
                row_size, row_reach, col_size, col_reach, col_taps, ANY_MASKS,
            )  # fmt: skip
            sums1 += dy * _tap(
                x_ptrs, at, mask, top, left, tap1, pixel_stride,
                row_size, row_reach, col_size, col_reach, col_taps, ANY_MASKS,
            )  # fmt: skip
            sums2 += dy * _tap(
                x_ptrs, at, mask, top, left, tap2, pixel_stride,
                row_size, row_reach, col_size, col_reach, col_taps, ANY_MASKS,
            )  # fmt: skip
        store_part(parts_ptr + (part * n_taps + tap0) * depth, sums0, kept, depth)
        store_part(parts_ptr + (part * n_taps + tap1) * depth, sums1, kept, depth)
        store_part(parts_ptr + (part * n_taps + tap2) * depth, sums2, kept, depth)
