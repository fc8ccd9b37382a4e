"""Block-mask bounds: one pass over a mask finds each row's loop bounds, so tiles skip fully masked blocks."""

import triton
import triton.language as tl

from kernport.kernels.tiles import count_turns, pick_tile

N_BOUNDS = tl.constexpr(4)


@triton.jit
def load_mask_bounds(
    bounds_ptr: tl.tensor, batch: tl.tensor, rows: tl.tensor, n_rows: tl.tensor,
    n_inner: tl.tensor, outer_stride: tl.tensor, inner_stride: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A tile's bounds, from its rows'. The strides are the mask's: a broadcast axis has one set of bounds."""
    outer, inner = (
        tl.where(outer_stride == 0, 0, batch // n_inner),
        tl.where(inner_stride == 0, 0, batch % n_inner),
    )
    matrix = outer * tl.where(inner_stride == 0, 1, n_inner) + inner
    bounds = bounds_ptr + matrix * N_BOUNDS * n_rows + tl.minimum(rows, n_rows - 1)
    start, full_start = tl.min(tl.load(bounds), 0), tl.max(tl.load(bounds + n_rows), 0)
    full_stop, stop = tl.min(tl.load(bounds + 2 * n_rows), 0), tl.max(tl.load(bounds + 3 * n_rows), 0)
    return start.to(batch.dtype), full_start.to(batch.dtype), full_stop.to(batch.dtype), stop.to(batch.dtype)


@triton.jit
def _extend_range(
    first: tl.tensor, end: tl.tensor, found: tl.tensor, cols: tl.tensor, n_cols: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    first = tl.minimum(first, tl.min(tl.where(found, cols, n_cols), 1))
    return first, tl.maximum(end, tl.max(tl.where(found, cols + 1, 0), 1))


@triton.jit(do_not_specialize=["n_tiles", "n_inner"])
def find_mask_bounds(
    mask_ptr: tl.tensor, bounds_ptr: tl.tensor,
    n_tiles: tl.tensor, n_inner: tl.tensor, n_rows: tl.tensor, n_cols: tl.tensor,
    outer_stride: tl.tensor, inner_stride: tl.tensor, row_stride: tl.tensor, col_stride: tl.tensor,
    ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Each row's four bounds. `full_stop` is 0 unless the row's unmasked scores are contiguous."""
    n_blocks = tl.cdiv(n_rows, ROWS)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        matrix, rows = tile // n_blocks, tile % n_blocks * ROWS + tl.arange(0, ROWS)
        starts = (
            mask_ptr + matrix // n_inner * outer_stride + matrix % n_inner * inner_stride + rows * row_stride
        )
        full_stop, stop, count = (
            tl.zeros([ROWS], tl.int32),
            tl.zeros([ROWS], tl.int32),
            tl.zeros([ROWS], tl.int32),
        )
        start, full_start = count + n_cols, count + n_cols
        for first in tl.range(0, n_cols, COLS, num_stages=1):
            cols = first + tl.arange(0, COLS)[None, :]
            in_bounds = (rows[:, None] < n_rows) & (cols < n_cols)
            mask = tl.load(starts[:, None] + cols.to(INDEX) * col_stride, in_bounds, 0)
            if mask.dtype.is_floating():
                unmasked = in_bounds & (mask.to(tl.float32) == 0)
                start, stop = _extend_range(
                    start, stop, in_bounds & (mask.to(tl.float32) != -float("inf")), cols, n_cols
                )
                full_start, full_stop = _extend_range(full_start, full_stop, unmasked, cols, n_cols)
            else:
                unmasked = mask != 0
                full_start, full_stop = _extend_range(full_start, full_stop, unmasked, cols, n_cols)
                start, stop = full_start, full_stop
            count += tl.sum(unmasked.to(tl.int32), 1)
        bounds = bounds_ptr + matrix * N_BOUNDS * n_rows + rows
        tl.store(bounds, start, rows < n_rows)
        tl.store(bounds + n_rows, full_start, rows < n_rows)
        tl.store(bounds + 2 * n_rows, tl.where(count == full_stop - full_start, full_stop, 0), rows < n_rows)
        tl.store(bounds + 3 * n_rows, stop, rows < n_rows)
