"""Addressing: a tile of a dense batch of images, and the same pixels in a strided source.

The output's four dims are taken in memory order. The first `SPLIT` of them form a tile's rows and the others
its columns, so a thread unravels one index per row and per column, not per element. Columns may span several
image rows, or several images, which keeps stores aligned at any width.
"""

import triton
import triton.language as tl

from kernport.kernels.tiles import known_multiple
from kernport.kernels.walks import tile_columns, tile_rows

# `VECTOR` and `RUN` tell the compiler all that it should know of these numbers' alignment.
SIZES = ["n_rows", "n_cols", "channels", "height", "width", "n_stride", "c_stride", "h_stride", "w_stride"]

_LARGEST_INDEX = tl.constexpr(2.0**31 - 128)


@triton.jit
def floor_index(position: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Floors a non-negative float32, and clamps it to `limit`."""
    return tl.minimum(tl.minimum(position, _LARGEST_INDEX).to(tl.int32), limit)


@triton.jit
def locate_pixels(
    tile: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, n_cols: tl.tensor,
    channels: tl.tensor, height: tl.tensor, width: tl.tensor, CHANNELS_LAST: tl.constexpr,
    SPLIT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The tile's n, c, h and w, each a row or a column, and the column mask. Padding rows repeat the last."""
    rows, _ = tile_rows(tile // n_blocks, n_rows, BLOCK_ROWS)
    cols, mask = tile_columns(tile % n_blocks, n_cols, BLOCK_N, VECTOR)
    rows = tl.minimum(rows, n_rows - 1)
    if CHANNELS_LAST:
        n, h, w, c = _unravel(rows, cols, height, width, channels, SPLIT)
    else:
        n, c, h, w = _unravel(rows, cols, channels, height, width, SPLIT)
    return n, c, h, w, mask


@triton.jit
def _unravel(
    rows: tl.tensor, cols: tl.tensor, size1: tl.tensor, size2: tl.tensor, size3: tl.tensor,
    SPLIT: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    rest, i3 = _divmod(cols, size3, rows, SPLIT == 3)
    rest, i2 = _divmod(rest, size2, rows, SPLIT == 2)
    i0, i1 = _divmod(rest, size1, rows, SPLIT == 1)
    return i0, i1, i2, i3


@triton.jit
def _divmod(
    index: tl.tensor, size: tl.tensor, rows: tl.tensor, ENDS_COLUMNS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The index of the outer dims, and the coordinate along this one."""
    if ENDS_COLUMNS:
        return rows, index
    else:
        return index // size, index % size


@triton.jit
def source_pointers(
    x_ptr: tl.tensor, n: tl.tensor, c: tl.tensor, h: tl.tensor, w: tl.tensor,
    n_stride: tl.tensor, c_stride: tl.tensor, h_stride: tl.tensor, w_stride: tl.tensor,
    CHANNELS_LAST: tl.constexpr, SPLIT: tl.constexpr, RUN: tl.constexpr, ANY_MASKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The source's pointers. Row and column offsets are computed apart, and broadcast in one addition."""
    if CHANNELS_LAST:
        first, second, third = h * h_stride, w * w_stride, c * c_stride
    else:
        first, second, third = c * c_stride, h * h_stride, w * w_stride
    if SPLIT == 3:
        pointers = x_ptr + known_multiple(n * n_stride + first + second, RUN) + third
    elif SPLIT == 2:
        pointers = x_ptr + (n * n_stride + first) + (second + third)
    else:
        pointers = x_ptr + n * n_stride + (first + second + third)
    if (ANY_MASKS and RUN == 1) and pointers.shape[1] > 1:
        # Triton sees no contiguity in a gather, and would lay a warp across the rows. Unaligned pairs are not
        # vectorized, so this hint changes only the layout.
        pointers = tl.max_contiguous(tl.multiple_of(pointers, [1, 1]), [1, 2])
    return pointers


@triton.jit
def repeat_columns(values: tl.tensor, REPEAT: tl.constexpr) -> tl.tensor:
    """Each column up to 8 times, within its thread."""
    for power in tl.static_range(3):
        if REPEAT >> power > 1:
            values = tl.interleave(values, values)
    return values


@triton.jit
def store_tile(
    y_ptr: tl.tensor, values: tl.tensor, tile: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor,
    n_cols: tl.tensor, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    rows, row_mask = tile_rows(tile // n_blocks, n_rows, values.shape[0])
    cols, col_mask = tile_columns(tile % n_blocks, n_cols, values.shape[1], VECTOR)
    pointers = y_ptr + rows * known_multiple(n_cols, VECTOR) + cols
    tl.store(pointers, values.to(y_ptr.dtype.element_ty), row_mask & col_mask)
