"""A tile of cells, each of which loops over its own taps: the forward's pixels, or the backward's outputs.

A maximum's position is `h * pitch + w`, truncated to the indices' dtype. With the image's width as the pitch,
that is PyTorch's index. With the window's, one byte tells a small window's pixels apart.
"""

import triton
import triton.language as tl

from kernport.kernels.blocks import VARY_WITH_SIZE
from kernport.kernels.pooling.cells import cell_offsets, is_within, over_cell, store_cells
from kernport.kernels.pooling.windows import count_pixels, load_tap, outputs_of, pixels_of
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.kernels.upsampling.pixels import SIZES, locate_pixels, source_pointers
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
def _combine(
    acc: tl.tensor, position: tl.tensor, values: tl.tensor, here: tl.tensor,
    MAX: tl.constexpr, TRACKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    if TRACKS:
        acc, position = keep_larger(acc, position, values, here)
    elif MAX:
        acc = tl.maximum(acc, values, propagate_nan=tl.PropagateNan.ALL)
    else:
        acc += values
    return acc, position


@triton.jit
def _is_tap(tap: tl.tensor, first: tl.tensor, taps: tl.tensor, CELL: tl.constexpr) -> tl.tensor:
    return (tap < taps) & ((first + tap >= 0) | (CELL == 1))


@triton.jit
def divided(total: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    if total.dtype.is_floating():
        return total * (1 / tl.cast(divisor, tl.float32))
    else:
        return total // divisor


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=UNALIGNED)
def pool_forward(
    x_ptr: tl.tensor, y_ptr: tl.tensor, indices_ptr: tl.tensor, n_tiles: tl.tensor, n_blocks: tl.tensor,
    n_rows: tl.tensor, n_cols: tl.tensor, channels: tl.tensor, height: tl.tensor, width: tl.tensor,
    n_stride: tl.tensor, c_stride: tl.tensor, h_stride: tl.tensor, w_stride: tl.tensor,
    h_size: tl.tensor, h_count: tl.tensor, h_extent: tl.tensor, h_step: tl.tensor, h_padding: tl.tensor,
    w_size: tl.tensor, w_count: tl.tensor, w_extent: tl.tensor, w_step: tl.tensor, w_padding: tl.tensor,
    h_dilation: tl.tensor, w_dilation: tl.tensor, h_trips: tl.tensor, w_trips: tl.tensor, pitch: tl.tensor,
    divisor: tl.tensor, MAX: tl.constexpr, IDENTITY: tl.constexpr, COUNTS_PAD: tl.constexpr,
    H_CELL: tl.constexpr, H_EXTENT: tl.constexpr, H_STEP: tl.constexpr,
    H_UNROLL: tl.constexpr, W_UNROLL: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    SPLIT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, RUN: tl.constexpr,
    VECTOR: tl.constexpr, ANY_MASKS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Reduces each line of pixels once, for all the windows of a cell. `height` counts cells."""
    TRACKS: tl.constexpr = indices_ptr is not None
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        n, c, h, w, mask = locate_pixels(
            tile, n_blocks, n_rows, n_cols, channels, height, width,
            CHANNELS_LAST, SPLIT, BLOCK_ROWS, BLOCK_N, VECTOR,
        )  # fmt: skip
        top, h_taps = pixels_of(h * H_CELL, h_size, h_count, h_extent, h_step, h_padding, h_dilation, H_CELL)
        left, w_taps = pixels_of(w, w_size, w_count, w_extent, w_step, w_padding, w_dilation, 1)
        corners = source_pointers(
            x_ptr, n, c, tl.minimum(top, h_size - 1), tl.minimum(left, w_size - 1),
            n_stride, c_stride, h_stride, w_stride, CHANNELS_LAST, SPLIT, RUN, ANY_MASKS,
        )  # fmt: skip
        down, _ = cell_offsets(H_CELL, 1, 1, BLOCK_N)
        own_h, own_w = over_cell(h, H_CELL, 1, BLOCK_N) * H_CELL + down, over_cell(w, H_CELL, 1, BLOCK_N)
        own_top, _ = pixels_of(own_h, h_size, h_count, h_extent, h_step, h_padding, h_dilation, 1)
        skipped = own_top - over_cell(top, H_CELL, 1, BLOCK_N)
        identity = widen(tl.full([BLOCK_ROWS, BLOCK_N], IDENTITY, x_ptr.dtype.element_ty))
        acc, position = tl.broadcast(over_cell(identity, H_CELL, 1, BLOCK_N), skipped * pitch)
        for h_trip in range(h_trips):
            for h_tap in tl.static_range(H_UNROLL):
                i = h_trip * H_UNROLL + h_tap
                dh, in_rows = tl.cast(i, INDEX) * h_dilation, _is_tap(i, top, h_taps, H_CELL)
                if H_CELL == 1:
                    line, line_position = acc, position
                else:
                    line, line_position = identity, tl.zeros(identity.shape, INDEX)
                for w_trip in range(w_trips):
                    for w_tap in tl.static_range(W_UNROLL):
                        j = w_trip * W_UNROLL + w_tap
                        dw = tl.cast(j, INDEX) * w_dilation
                        step, in_window = dh * h_stride + dw * w_stride, in_rows & (j < w_taps)
                        values = widen(load_tap(corners, step, mask, in_window, IDENTITY, RUN, ANY_MASKS))
                        line, line_position = _combine(
                            line, line_position, values, dh * pitch + dw, MAX, TRACKS
                        )
                if H_CELL == 1:
                    acc, position = line, line_position
                else:
                    new, moved = _combine(
                        acc, position, line[None, :, :], line_position[None, :, :], MAX, TRACKS
                    )
                    owns = is_within(i - down * H_STEP, H_EXTENT)
                    acc, position = tl.where(owns, new, acc), tl.where(owns, moved, position)
        if divisor is not None:
            acc = divided(acc, divisor)
        elif not MAX:
            h_pixels = count_pixels(own_h, h_size, h_count, h_extent, h_step, h_padding, COUNTS_PAD)
            w_pixels = count_pixels(own_w, w_size, w_count, w_extent, w_step, w_padding, COUNTS_PAD)
            acc = divided(acc, h_pixels * w_pixels)
        for output in tl.static_range(1 + TRACKS):
            if output:
                pointer, result = indices_ptr, over_cell(top * pitch + left, H_CELL, 1, BLOCK_N) + position
            else:
                pointer, result = y_ptr, acc
            store_cells(
                pointer, result, n, c, own_h, own_w, mask, channels, h_count, w_count,
                tile, n_blocks, n_rows, n_cols, CHANNELS_LAST, 1, BLOCK_N, RUN, VECTOR,
            )  # fmt: skip


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=UNALIGNED)
def pool_backward(
    dy_ptr: tl.tensor, dx_ptr: tl.tensor, indices_ptr: tl.tensor, n_tiles: tl.tensor, n_blocks: tl.tensor,
    n_rows: tl.tensor, n_cols: tl.tensor, channels: tl.tensor, height: tl.tensor, width: tl.tensor,
    n_stride: tl.tensor, c_stride: tl.tensor, h_stride: tl.tensor, w_stride: tl.tensor,
    h_size: tl.tensor, h_count: tl.tensor, h_extent: tl.tensor, h_step: tl.tensor, h_padding: tl.tensor,
    w_size: tl.tensor, w_count: tl.tensor, w_extent: tl.tensor, w_step: tl.tensor, w_padding: tl.tensor,
    h_trips: tl.tensor, w_trips: tl.tensor, pitch: tl.tensor, divisor: tl.tensor,
    H_CELL: tl.constexpr, H_EXTENT: tl.constexpr, H_STEP: tl.constexpr, H_OFFSET: tl.constexpr,
    W_CELL: tl.constexpr, W_EXTENT: tl.constexpr, W_STEP: tl.constexpr, W_OFFSET: tl.constexpr,
    COUNTS_PAD: tl.constexpr, H_UNROLL: tl.constexpr, W_UNROLL: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    SPLIT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, RUN: tl.constexpr,
    VECTOR: tl.constexpr, ANY_MASKS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Loads each output once, for all the pixels of a cell. `height` and `width` count cells.

    A cell's first pixel lies `H_OFFSET` rows into its first window. The indices are dense, in the layout of
    `dx`.
    """
    REPEAT: tl.constexpr = 1 if CHANNELS_LAST else W_CELL
    LAYERS: tl.constexpr = H_CELL * W_CELL // REPEAT
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, True, INDEX)
        n, c, h, w, mask = locate_pixels(
            tile, n_blocks, n_rows, n_cols, channels, height, width,
            CHANNELS_LAST, SPLIT, BLOCK_ROWS, BLOCK_N, VECTOR,
        )  # fmt: skip
        top, h_taps = outputs_of(h * H_CELL, h_size, h_count, h_extent, h_step, h_padding, H_STEP, H_CELL)
        left, w_taps = outputs_of(w * W_CELL, w_size, w_count, w_extent, w_step, w_padding, W_STEP, W_CELL)
        top, left = tl.minimum(top, h_count - 1), tl.minimum(left, w_count - 1)
        corners = source_pointers(
            dy_ptr, n, c, top, left, n_stride, c_stride, h_stride, w_stride,
            CHANNELS_LAST, SPLIT, RUN, ANY_MASKS,
        )  # fmt: skip
        down, across = cell_offsets(H_CELL, W_CELL, REPEAT, BLOCK_N)
        own_h = over_cell(h, LAYERS, REPEAT, BLOCK_N) * H_CELL + down
        own_w = over_cell(w, LAYERS, REPEAT, BLOCK_N) * W_CELL + across
        if indices_ptr is not None:
            plane, pixel = tl.cast(h_count, INDEX) * w_count, channels if CHANNELS_LAST else 1
            index_corners = source_pointers(
                indices_ptr, n, c, top, left, plane * channels, 1 if CHANNELS_LAST else plane,
                tl.cast(w_count, INDEX) * pixel, pixel, CHANNELS_LAST, SPLIT, RUN, ANY_MASKS,
            )  # fmt: skip
            here = (own_h * pitch + own_w).to(indices_ptr.dtype.element_ty).to(INDEX)
        zeros = over_cell(tl.zeros([BLOCK_ROWS, BLOCK_N], tl.float32), LAYERS, REPEAT, BLOCK_N)
        zeros, _ = tl.broadcast(zeros, down)
        acc = zeros
        for h_trip in range(h_trips):
            for h_tap in tl.static_range(H_UNROLL):
                i, line = h_trip * H_UNROLL + h_tap, zeros
                rows = count_pixels(top + i, h_size, h_count, h_extent, h_step, h_padding, COUNTS_PAD)
                for w_trip in range(w_trips):
                    for w_tap in tl.static_range(W_UNROLL):
                        j = w_trip * W_UNROLL + w_tap
                        dh, dw = tl.cast(i, INDEX), tl.cast(j, INDEX)
                        in_cell = _is_tap(i, top, h_taps, H_CELL) & _is_tap(j, left, w_taps, W_CELL)
                        step = dh * h_stride + dw * w_stride
                        values = load_tap(corners, step, mask, in_cell, 0.0, RUN, ANY_MASKS).to(tl.float32)
                        owns = is_within(W_OFFSET + across - j * W_STEP, W_EXTENT)
                        if indices_ptr is not None:
                            step = (dh * w_count + dw) * pixel
                            winners = load_tap(index_corners, step, mask, in_cell, 0, RUN, ANY_MASKS)
                            owns &= over_cell(winners.to(INDEX), LAYERS, REPEAT, BLOCK_N) == here
                        elif divisor is None:
                            cols = count_pixels(
                                left + j, w_size, w_count, w_extent, w_step, w_padding, COUNTS_PAD
                            )
                            values *= (1 / rows.to(tl.float32)) * (1 / cols.to(tl.float32))
                        line = tl.where(owns, line + over_cell(values, LAYERS, REPEAT, BLOCK_N), line)
                acc = tl.where(is_within(H_OFFSET + down - i * H_STEP, H_EXTENT), acc + line, acc)
        store_cells(
            dx_ptr, acc if divisor is None else divided(acc, divisor), n, c, own_h, own_w, mask, channels,
            h_size, w_size, tile, n_blocks, n_rows, n_cols, CHANNELS_LAST, REPEAT, BLOCK_N, RUN, VECTOR,
        )  # fmt: skip
