"""Cells: `H_CELL` by `W_CELL` adjacent results that one thread computes from the same loads.

Loads are [rows, columns], one element a cell. Results are [layers, rows, columns * REPEAT]. Those that are
adjacent in memory widen the columns by `REPEAT`, so that they are stored as a vector, and the others are the
layers. With cells of one result, the tile keeps its two dims.
"""

import triton
import triton.language as tl

from kernport.kernels.upsampling.pixels import repeat_columns, store_tile


@triton.jit
def over_cell(
    values: tl.tensor, LAYERS: tl.constexpr, REPEAT: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Each cell's value, in a shape that broadcasts to its results."""
    if values.shape[1] == BLOCK_N:
        values = repeat_columns(values, REPEAT)
    if LAYERS * REPEAT > 1:
        values = values[None, :, :]
    return values


@triton.jit
def cell_offsets(
    H_CELL: tl.constexpr, W_CELL: tl.constexpr, REPEAT: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The results' coordinates within their cell. In each register, they are known at compile time."""
    if H_CELL * W_CELL == 1:
        return tl.zeros([1, 1], tl.int32), tl.zeros([1, 1], tl.int32)
    else:
        layers = tl.arange(0, H_CELL * W_CELL // REPEAT)[:, None, None]
        if REPEAT > 1:
            return layers, tl.arange(0, BLOCK_N * REPEAT)[None, None, :] % REPEAT
        else:
            return layers // W_CELL, layers % W_CELL


@triton.jit
def is_within(offset: tl.tensor, EXTENT: tl.constexpr) -> tl.tensor:
    """Whether a pixel this far from a window's start is in it. With an `EXTENT` of 0, all are."""
    return (offset >= 0) & (offset < EXTENT) | (EXTENT == 0)


@triton.jit
def store_cells(
    y_ptr: tl.tensor, values: tl.tensor, n: tl.tensor, c: tl.tensor, h: tl.tensor, w: tl.tensor,
    mask: tl.tensor, channels: tl.tensor, height: tl.tensor, width: tl.tensor,
    tile: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, n_cols: tl.tensor, CHANNELS_LAST: tl.constexpr,
    REPEAT: tl.constexpr, BLOCK_N: tl.constexpr, RUN: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """To a dense batch of images. `n`, `c` and `mask` are the cells'. `REPEAT` must divide the width."""
    if len(values.shape) == 2:
        store_tile(y_ptr, values, tile, n_blocks, n_rows, n_cols, VECTOR)
    else:
        n, c = over_cell(n, 2, REPEAT, BLOCK_N), over_cell(c, 2, REPEAT, BLOCK_N)
        mask = over_cell(mask, 2, REPEAT, BLOCK_N) & (h < height)
        if CHANNELS_LAST:
            offsets = ((n * height + h) * width + w) * channels + c
            mask &= w < width
        else:
            offsets = (n * channels + c) * height * width + (h * width + w)
        if REPEAT > 1:
            mask = tl.max_constancy(mask, [1, 1, REPEAT])
        # The alignment sets the vector's width. The contiguity only orders the dims: columns, rows, and last
        # the layers, which so stay within a thread.
        BYTES: tl.constexpr = RUN * REPEAT * y_ptr.dtype.element_ty.primitive_bitwidth // 8
        pointers = tl.max_contiguous(tl.multiple_of(y_ptr + offsets, [1, 1, BYTES]), [1, 2, 16])
        tl.store(pointers, values.to(y_ptr.dtype.element_ty), mask)
