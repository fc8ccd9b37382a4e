"""A tile of results, each of which loops over its own taps: the forward's pixels, or the backward's outputs.

A maximum's position is `h * pitch + w`, truncated to the indices' dtype. With the image's width as the pitch,
that is PyTorch's index. With the window's, one byte tells a small window's pixels apart.
"""

import triton
import triton.language as tl

from kernport.kernels.blocks import VARY_WITH_SIZE
from kernport.kernels.pooling.windows import count_pixels, load_tap, outputs_of, pixels_of
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.kernels.upsampling.pixels import SIZES, locate_pixels, source_pointers, store_tile
from kernport.kernels.walks import widen

VARYING = [*VARY_WITH_SIZE, "pitch", "divisor"]
UNALIGNED = [
    *SIZES,
    *(
        f"{dim}_{name}"
        for dim in "hw"
        for name in ("size", "count", "extent", "step", "padding", "dilation", "trips")
    ),
]


@triton.jit
def keep_larger(
    best: tl.tensor, position: tl.tensor, values: tl.tensor, here: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """As in PyTorch, the first of equal values wins, and the last NaN."""
    wins = (values > best) | (values != values)
    return tl.where(wins, values, best), tl.where(wins, here, position)


@triton.jit
def divided(total: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    if total.dtype.is_floating():
        return total / tl.cast(divisor, tl.float32)
    else:
        return total // divisor


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=UNALIGNED)
def pool_forward(
    x_ptr: tl.tensor, y_ptr: tl.tensor, indices_ptr: tl.tensor, n_tiles: tl.tensor, n_blocks: tl.tensor,
    n_rows: tl.tensor, n_cols: tl.tensor, channels: tl.tensor, height: tl.tensor, width: tl.tensor,
    n_stride: tl.tensor, c_stride: tl.tensor, h_stride: tl.tensor, w_stride: tl.tensor,
    h_size: tl.tensor, h_extent: tl.tensor, h_step: tl.tensor, h_padding: tl.tensor, h_dilation: tl.tensor,
    w_size: tl.tensor, w_extent: tl.tensor, w_step: tl.tensor, w_padding: tl.tensor, w_dilation: tl.tensor,
    h_trips: tl.tensor, w_trips: tl.tensor, pitch: tl.tensor, divisor: tl.tensor,
    MAX: tl.constexpr, IDENTITY: tl.constexpr, COUNTS_PADDING: tl.constexpr,
    H_UNROLL: tl.constexpr, W_UNROLL: tl.constexpr, CHANNELS_LAST: tl.constexpr, SPLIT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, RUN: tl.constexpr, VECTOR: tl.constexpr,
    ANY_MASKS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        n, c, h, w, mask = locate_pixels(
            tile, n_blocks, n_rows, n_cols, channels, height, width,
            CHANNELS_LAST, SPLIT, BLOCK_ROWS, BLOCK_N, VECTOR,
        )  # fmt: skip
        top, h_taps = pixels_of(h, h_size, height, h_extent, h_step, h_padding, h_dilation)
        left, w_taps = pixels_of(w, w_size, width, w_extent, w_step, w_padding, w_dilation)
        corners = source_pointers(
            x_ptr, n, c, tl.minimum(top, h_size - 1), tl.minimum(left, w_size - 1),
            n_stride, c_stride, h_stride, w_stride, CHANNELS_LAST, SPLIT, RUN, ANY_MASKS,
        )  # fmt: skip
        acc = widen(tl.full([BLOCK_ROWS, BLOCK_N], IDENTITY, x_ptr.dtype.element_ty))
        position = tl.zeros([BLOCK_ROWS, BLOCK_N], INDEX)
        for h_trip in range(h_trips):
            for w_trip in range(w_trips):
                for tap in tl.static_range(H_UNROLL * W_UNROLL):
                    i, j = h_trip * H_UNROLL + tap // W_UNROLL, w_trip * W_UNROLL + tap % W_UNROLL
                    dh, dw = tl.cast(i, INDEX) * h_dilation, tl.cast(j, INDEX) * w_dilation
                    step, in_window = dh * h_stride + dw * w_stride, (i < h_taps) & (j < w_taps)
                    values = widen(load_tap(corners, step, mask, in_window, IDENTITY, RUN, ANY_MASKS))
                    if not MAX:
                        acc += values
                    elif indices_ptr is None:
                        acc = tl.maximum(acc, values, propagate_nan=tl.PropagateNan.ALL)
                    else:
                        acc, position = keep_larger(acc, position, values, dh * pitch + dw)
        if divisor is not None:
            acc = divided(acc, divisor)
        elif not MAX:
            h_pixels = count_pixels(h, h_size, height, h_extent, h_step, h_padding, COUNTS_PADDING)
            w_pixels = count_pixels(w, w_size, width, w_extent, w_step, w_padding, COUNTS_PADDING)
            acc = divided(acc, h_pixels * w_pixels)
        store_tile(y_ptr, acc, tile, n_blocks, n_rows, n_cols, VECTOR)
        if indices_ptr is not None:
            store_tile(indices_ptr, top * pitch + left + position, tile, n_blocks, n_rows, n_cols, VECTOR)


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=UNALIGNED)
def pool_backward(
    dy_ptr: tl.tensor, dx_ptr: tl.tensor, indices_ptr: tl.tensor, n_tiles: tl.tensor, n_blocks: tl.tensor,
    n_rows: tl.tensor, n_cols: tl.tensor, channels: tl.tensor, height: tl.tensor, width: tl.tensor,
    n_stride: tl.tensor, c_stride: tl.tensor, h_stride: tl.tensor, w_stride: tl.tensor,
    h_count: tl.tensor, h_extent: tl.tensor, h_step: tl.tensor, h_padding: tl.tensor,
    w_count: tl.tensor, w_extent: tl.tensor, w_step: tl.tensor, w_padding: tl.tensor,
    h_trips: tl.tensor, w_trips: tl.tensor, pitch: tl.tensor, divisor: tl.tensor,
    COUNTS_PADDING: tl.constexpr, H_STEP: tl.constexpr, W_STEP: tl.constexpr,
    H_UNROLL: tl.constexpr, W_UNROLL: tl.constexpr, CHANNELS_LAST: tl.constexpr, SPLIT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, RUN: tl.constexpr, VECTOR: tl.constexpr,
    ANY_MASKS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """The indices are dense, in the layout of `dx`."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, True, INDEX)
        n, c, h, w, mask = locate_pixels(
            tile, n_blocks, n_rows, n_cols, channels, height, width,
            CHANNELS_LAST, SPLIT, BLOCK_ROWS, BLOCK_N, VECTOR,
        )  # fmt: skip
        top, h_taps = outputs_of(h, height, h_count, h_extent, h_step, h_padding, H_STEP)
        left, w_taps = outputs_of(w, width, w_count, w_extent, w_step, w_padding, W_STEP)
        top, left = tl.minimum(top, h_count - 1), tl.minimum(left, w_count - 1)
        corners = source_pointers(
            dy_ptr, n, c, top, left, n_stride, c_stride, h_stride, w_stride,
            CHANNELS_LAST, SPLIT, RUN, ANY_MASKS,
        )  # fmt: skip
        if indices_ptr is not None:
            plane, pixel = tl.cast(h_count, INDEX) * w_count, channels if CHANNELS_LAST else 1
            index_corners = source_pointers(
                indices_ptr, n, c, top, left, plane * channels, 1 if CHANNELS_LAST else plane,
                tl.cast(w_count, INDEX) * pixel, pixel, CHANNELS_LAST, SPLIT, RUN, ANY_MASKS,
            )  # fmt: skip
            here = (h * pitch + w).to(indices_ptr.dtype.element_ty).to(INDEX)
        acc = tl.zeros([BLOCK_ROWS, BLOCK_N], tl.float32)
        for h_trip in range(h_trips):
            for w_trip in range(w_trips):
                for tap in tl.static_range(H_UNROLL * W_UNROLL):
                    i, j = h_trip * H_UNROLL + tap // W_UNROLL, w_trip * W_UNROLL + tap % W_UNROLL
                    dh, dw, in_window = tl.cast(i, INDEX), tl.cast(j, INDEX), (i < h_taps) & (j < w_taps)
                    step = dh * h_stride + dw * w_stride
                    values = load_tap(corners, step, mask, in_window, 0.0, RUN, ANY_MASKS).to(tl.float32)
                    if indices_ptr is not None:
                        step = (dh * w_count + dw) * pixel
                        winners = load_tap(index_corners, step, mask, in_window, 0, RUN, ANY_MASKS)
                        values = tl.where(winners.to(INDEX) == here, values, 0.0)
                    elif divisor is None:
                        h_pixels = count_pixels(
                            top + i, height, h_count, h_extent, h_step, h_padding, COUNTS_PADDING
                        )
                        w_pixels = count_pixels(
                            left + j, width, w_count, w_extent, w_step, w_padding, COUNTS_PADDING
                        )
                        values *= (1 / h_pixels.to(tl.float32)) * (1 / w_pixels.to(tl.float32))
                    acc += values
        if divisor is not None:
            acc = divided(acc, divisor)
        store_tile(dx_ptr, acc, tile, n_blocks, n_rows, n_cols, VECTOR)
