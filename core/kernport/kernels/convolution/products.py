"""Convolutions as matrix products, whose one operand is gathered from the image as it is loaded.

A *term* is a tap and a channel. Terms are numbered with the channel last, and a tile of them may span taps,
so that neither three channels nor twenty-four leave it partly empty.
"""

import triton
import triton.language as tl

from kernport.kernels.convolution.addressing import (
    SIZES,
    axis_phase,
    block_of,
    carry,
    channel_offsets,
    load_where,
    pixel_offsets,
    place_offsets,
    plane_of,
    unravel,
    within,
)
from kernport.kernels.dots import dot
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile

_SIZES = [*SIZES, "n_groups", "channels", "filters"]


@triton.jit
def _multiply(
    a: tl.tensor, b: tl.tensor, sums: tl.tensor, TF32: tl.constexpr, ROUNDED: tl.constexpr
) -> tl.tensor:
    """Operands that were rounded when they were packed need no detour through registers."""
    if ROUNDED:
        return tl.dot(a, b, sums, input_precision="tf32")
    else:
        return dot(a, b, sums, TF32)


@triton.jit(do_not_specialize=[*_SIZES, "bias_stride", "group_stride", "filter_stride", "tap_stride"])
def convolve(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, n_images: tl.tensor, n_groups: tl.tensor, channels: tl.tensor, filters: tl.tensor,
    bias_stride: tl.tensor, group_stride: tl.tensor, filter_stride: tl.tensor, tap_stride: tl.tensor,
    row_size: tl.tensor, row_count: tl.tensor, row_taps: tl.tensor, row_stride: tl.tensor,
    row_origin: tl.tensor, row_reach: tl.tensor, row_period: tl.tensor, row_inverse: tl.tensor,
    col_size: tl.tensor, col_count: tl.tensor, col_taps: tl.tensor, col_stride: tl.tensor,
    col_origin: tl.tensor, col_reach: tl.tensor, col_period: tl.tensor, col_inverse: tl.tensor,
    POINTWISE: tl.constexpr, PHASED: tl.constexpr, X_PLANAR: tl.constexpr, Y_PLANAR: tl.constexpr,
    CHANNEL_VECTOR: tl.constexpr, FILTER_VECTOR: tl.constexpr, PLANE_VECTOR: tl.constexpr,
    BLOCK_FILTERS: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_TERMS: tl.constexpr,
    TF32: tl.constexpr, ROUNDED: tl.constexpr, ANY_MASKS: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """The forward, and the input's gradient. A tile lies as the result does.

    Only a `POINTWISE` one reads a planar image.
    """
    channels, filters = known_multiple(channels, CHANNEL_VECTOR), known_multiple(filters, FILTER_VECTOR)
    plane, depth = plane_of(row_count, col_count, PLANE_VECTOR, INDEX), n_groups * channels
    across = tl.cdiv(filters, BLOCK_FILTERS)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        # Neighbouring programs share their pixels, so the image comes from memory only once.
        block, group, filter_block = unravel(pick_tile(trip, n_tiles, False, INDEX), n_groups, across)
        row_phase, col_phase = 0, 0
        if PHASED:
            block, row_phase, col_phase = unravel(block, row_stride, col_stride)
        n_rows, n_row_taps, first_row_tap, row_step, top = axis_phase(
            row_phase, row_count, row_taps, row_stride, row_origin, row_reach, row_period, row_inverse, PHASED
        )
        n_cols, n_col_taps, first_col_tap, col_step, left = axis_phase(
            col_phase, col_count, col_taps, col_stride, col_origin, col_reach, col_period, col_inverse, PHASED
        )
        n_pixels = n_images * plane_of(n_rows, n_cols, PLANE_VECTOR, INDEX)
        n_terms = n_row_taps * n_col_taps * channels
        n_rows, n_cols = tl.maximum(n_rows, 1), tl.maximum(n_cols, 1)
        pixels = block_of(block, BLOCK_PIXELS, Y_PLANAR)
        kept = block_of(filter_block, BLOCK_FILTERS, not Y_PLANAR)
        weights_at = known_multiple(group * group_stride + kept * filter_stride, CHANNEL_VECTOR)
        if POINTWISE:
            x_at = pixel_offsets(pixels, plane, depth, X_PLANAR)
        else:
            images, rows, cols = unravel(pixels, n_rows, n_cols)
            # Pixels past the last lie below the image, whichever tap reads them.
            rows = tl.where(pixels < n_pixels, top + rows * row_step, row_size + row_taps * tl.abs(row_reach))
            cols = left + cols * col_step
            x_at = ((images * row_size + rows) * col_size + cols) * depth
        x_at += channel_offsets(group * channels, plane, X_PLANAR)
        sums = tl.zeros((pixels + kept).shape, tl.float32)
        # Each operand counts the terms along an axis of its own, with the channels as whole vectors.
        n_col_taps, vectors = tl.maximum(n_col_taps, 1), channels // CHANNEL_VECTOR
        more_rows, more_cols, more = unravel(BLOCK_TERMS // CHANNEL_VECTOR, n_col_taps, vectors)
        x_terms, terms = block_of(0, BLOCK_TERMS, not Y_PLANAR), block_of(0, BLOCK_TERMS, Y_PLANAR)
        x_row, x_col, x_vector = unravel(x_terms // CHANNEL_VECTOR, n_col_taps, vectors)
        row, col, vector = unravel(terms // CHANNEL_VECTOR, n_col_taps, vectors)
        for first in range(0, n_terms, BLOCK_TERMS):
            if POINTWISE:
                at = x_at + channel_offsets(tl.cast(first, INDEX) + x_terms, plane, X_PLANAR)
                inside = pixels < n_pixels
            else:
                down, right = x_row * row_reach, x_col * col_reach
                shift = (tl.cast(down, INDEX) * col_size + right) * depth
                at = x_at + (shift + x_vector * CHANNEL_VECTOR + x_terms % CHANNEL_VECTOR)
                inside = within(rows + down, row_size) & within(cols + right, col_size)
                x_row, x_col, x_vector = carry(
                    x_row + more_rows, x_col + more_cols, x_vector + more, n_col_taps, vectors
                )
            x = load_where(x_ptr, at, inside & (first + x_terms < n_terms), ANY_MASKS)
            if POINTWISE:
                at = weights_at + (first + terms)
            else:
                taps = (first_row_tap + row * row_period) * col_taps + first_col_tap + col * col_period
                shift = taps * known_multiple(tap_stride, CHANNEL_VECTOR)
                at = weights_at + (shift + vector * CHANNEL_VECTOR + terms % CHANNEL_VECTOR)
                row, col, vector = carry(row + more_rows, col + more_cols, vector + more, n_col_taps, vectors)
            weights = load_where(weight_ptr, at, (kept < filters) & (first + terms < n_terms), ANY_MASKS)
            if Y_PLANAR:
                sums = _multiply(weights, x, sums, TF32, ROUNDED)
            else:
                sums = _multiply(x, weights, sums, TF32, ROUNDED)
        if bias_ptr is not None:
            bias_at = (group * filters + kept) * bias_stride
            sums += load_where(bias_ptr, bias_at, kept < filters, ANY_MASKS).to(tl.float32)
        if PHASED:
            images, rows, cols = unravel(pixels, n_rows, n_cols)
            places = (rows * row_stride + row_phase) * col_count + cols * col_stride + col_phase
            y_at = place_offsets(images, places, plane, n_groups * filters, Y_PLANAR)
        else:
            y_at = pixel_offsets(pixels, plane, n_groups * filters, Y_PLANAR)
        y_at += channel_offsets(group * filters + kept, plane, Y_PLANAR)
        tl.store(y_ptr + y_at, sums, (pixels < n_pixels) & (kept < filters))


@triton.jit(do_not_specialize=[*_SIZES, "padded_filters", "steps_a_part"])
def correlate(
    dy_ptr: tl.tensor, x_ptr: tl.tensor, parts_ptr: tl.tensor,
    n_tiles: tl.tensor, n_images: tl.tensor, n_groups: tl.tensor, channels: tl.tensor, filters: tl.tensor,
    padded_filters: tl.tensor, steps_a_part: tl.tensor,
    row_size: tl.tensor, row_count: tl.tensor, row_taps: tl.tensor, row_stride: tl.tensor,
    row_origin: tl.tensor, row_reach: tl.tensor,
    col_size: tl.tensor, col_count: tl.tensor, col_taps: tl.tensor, col_stride: tl.tensor,
    col_origin: tl.tensor, col_reach: tl.tensor,
    POINTWISE: tl.constexpr, X_PLANAR: tl.constexpr, DY_PLANAR: tl.constexpr,
    CHANNEL_VECTOR: tl.constexpr, FILTER_VECTOR: tl.constexpr, PLANE_VECTOR: tl.constexpr,
    BLOCK_FILTERS: tl.constexpr, BLOCK_TERMS: tl.constexpr, BLOCK_PIXELS: tl.constexpr,
    TF32: tl.constexpr, ROUNDED: tl.constexpr, ANY_MASKS: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """The weight's gradient, as [parts, groups * filters, terms]. Each part sums a stretch of the pixels."""
    channels = known_multiple(channels, CHANNEL_VECTOR)
    padded_filters = known_multiple(padded_filters, FILTER_VECTOR)
    plane, depth = plane_of(row_count, col_count, PLANE_VECTOR, INDEX), n_groups * channels
    n_pixels, n_terms = n_images * plane, row_taps * col_taps * channels
    more_images, more_rows, more_cols = unravel(tl.cast(BLOCK_PIXELS, INDEX), row_count, col_count)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        share, filter_block, term_block = unravel(
            pick_tile(trip, n_tiles, False, INDEX),
            tl.cdiv(filters, BLOCK_FILTERS),
            tl.cdiv(n_terms, BLOCK_TERMS),
        )
        group, first = share % n_groups, share // n_groups * steps_a_part
        kept, terms = block_of(filter_block, BLOCK_FILTERS, False), block_of(term_block, BLOCK_TERMS, True)
        dy_at = channel_offsets(group * padded_filters + kept, plane, DY_PLANAR)
        x_at = channel_offsets(group * channels + terms % channels, plane, X_PLANAR)
        taps = terms // channels
        down, right = row_origin + taps // col_taps * row_reach, col_origin + taps % col_taps * col_reach
        if not POINTWISE:
            x_at += (down * col_size + right) * depth
        images, rows, cols = unravel(block_of(first, BLOCK_PIXELS, False), row_count, col_count)
        sums = tl.zeros([BLOCK_FILTERS, BLOCK_TERMS], tl.float32)
        for step in range(first, tl.minimum(first + steps_a_part, tl.cdiv(n_pixels, BLOCK_PIXELS))):
            pixels = block_of(tl.cast(step, INDEX), BLOCK_PIXELS, True)
            at = dy_at + pixel_offsets(pixels, plane, n_groups * padded_filters, DY_PLANAR)
            dy = load_where(dy_ptr, at, (kept < padded_filters) & (pixels < n_pixels), ANY_MASKS)
            pixels = block_of(tl.cast(step, INDEX), BLOCK_PIXELS, False)
            inside = (pixels < n_pixels) & (terms < n_terms)
            if POINTWISE:
                at = x_at + pixel_offsets(pixels, plane, depth, X_PLANAR)
            else:
                top, left = rows * row_stride, cols * col_stride
                at = x_at + ((images * row_size + top) * col_size + left) * depth
                inside &= within(top + down, row_size) & within(left + right, col_size)
                images, rows, cols = carry(
                    images + more_images, rows + more_rows, cols + more_cols, row_count, col_count
                )
            sums = _multiply(dy, load_where(x_ptr, at, inside, ANY_MASKS), sums, TF32, ROUNDED)
        tl.store(
            parts_ptr + (share * filters + kept) * n_terms + terms, sums, (kept < filters) & (terms < n_terms)
        )
