"""Which steps a tile takes. Four bounds tell: `start <= low <= high <= stop`.

Its rows see nothing outside `start` and `stop`, and everything between `low` and `high`. So only the steps at
the two edges pay for comparisons. Causal bounds are computed, and those of a mask come from a survey.
"""

import triton
import triton.language as tl

from kernport.kernels.tiles import count_turns, pick_tile

N_BOUNDS = tl.constexpr(4)


@triton.jit
def in_steps(
    start: tl.tensor, low: tl.tensor, high: tl.tensor, stop: tl.tensor, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """From rows, whose bounds need not be in order."""
    start = start // BLOCK_N
    stop = tl.maximum(start, tl.cdiv(stop, BLOCK_N))
    low = tl.minimum(tl.maximum(start, tl.cdiv(low, BLOCK_N)), stop)
    return start, low, tl.minimum(tl.maximum(low, high // BLOCK_N), stop), stop


@triton.jit
def count_steps(
    start: tl.tensor, low: tl.tensor, high: tl.tensor, stop: tl.tensor, EDGE: tl.constexpr
) -> tl.tensor:
    """With `GUARDS`, callers skip a loop of none: where it might not run, a GPU's assembler serializes its
    products. A scratchpad's compiler cannot place sums that pass through such a branch."""
    return low - start + stop - high if EDGE else high - low


@triton.jit
def find_step(
    index: tl.tensor, start: tl.tensor, low: tl.tensor, high: tl.tensor,
    EDGE: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Its first row."""
    if EDGE:
        return (start + index + tl.where(start + index < low, 0, high - low)) * BLOCK_N
    else:
        return (low + index) * BLOCK_N


@triton.jit
def surveyed_bounds(
    bounds_ptr: tl.tensor, batch: tl.tensor, rows: tl.tensor, n_rows: tl.tensor,
    n_inner: tl.tensor, outer_stride: tl.tensor, inner_stride: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A tile's, from its rows'. The strides are the mask's, which was not surveyed where they are 0."""
    outer, inner = (
        tl.where(outer_stride == 0, 0, batch // n_inner),
        tl.where(inner_stride == 0, 0, batch % n_inner),
    )
    matrix = outer * tl.where(inner_stride == 0, 1, n_inner) + inner
    bounds = bounds_ptr + matrix * N_BOUNDS * n_rows + tl.minimum(rows, n_rows - 1)
    start, low = tl.min(tl.load(bounds), 0), tl.max(tl.load(bounds + n_rows), 0)
    high, stop = tl.min(tl.load(bounds + 2 * n_rows), 0), tl.max(tl.load(bounds + 3 * n_rows), 0)
    return start.to(batch.dtype), low.to(batch.dtype), high.to(batch.dtype), stop.to(batch.dtype)


@triton.jit
def _widened(
    first: tl.tensor, end: tl.tensor, found: tl.tensor, cols: tl.tensor, n_cols: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    first = tl.minimum(first, tl.min(tl.where(found, cols, n_cols), 1))
    return first, tl.maximum(end, tl.max(tl.where(found, cols + 1, 0), 1))


@triton.jit(do_not_specialize=["n_tiles", "n_inner"])
def survey_mask(
    mask_ptr: tl.tensor, bounds_ptr: tl.tensor,
    n_tiles: tl.tensor, n_inner: tl.tensor, n_rows: tl.tensor, n_cols: tl.tensor,
    outer_stride: tl.tensor, inner_stride: tl.tensor, row_stride: tl.tensor, col_stride: tl.tensor,
    ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Each row's bounds. Unless the scores that its mask leaves as they are make one run, `high` is 0."""
    n_blocks = tl.cdiv(n_rows, ROWS)
    for turn in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(turn, n_tiles, False, INDEX)
        matrix, rows = tile // n_blocks, tile % n_blocks * ROWS + tl.arange(0, ROWS)
        starts = (
            mask_ptr + matrix // n_inner * outer_stride + matrix % n_inner * inner_stride + rows * row_stride
        )
        high, stop, count = tl.zeros([ROWS], tl.int32), tl.zeros([ROWS], tl.int32), tl.zeros([ROWS], tl.int32)
        start, low = count + n_cols, count + n_cols
        for first in tl.range(0, n_cols, COLS, num_stages=1):
            cols = first + tl.arange(0, COLS)[None, :]
            inside = (rows[:, None] < n_rows) & (cols < n_cols)
            mask = tl.load(starts[:, None] + cols.to(INDEX) * col_stride, inside, 0)
            if mask.dtype.is_floating():
                plain = inside & (mask.to(tl.float32) == 0)
                start, stop = _widened(
                    start, stop, inside & (mask.to(tl.float32) != -float("inf")), cols, n_cols
                )
                low, high = _widened(low, high, plain, cols, n_cols)
            else:
                plain = mask != 0
                low, high = _widened(low, high, plain, cols, n_cols)
                start, stop = low, high
            count += tl.sum(plain.to(tl.int32), 1)
        bounds = bounds_ptr + matrix * N_BOUNDS * n_rows + rows
        tl.store(bounds, start, rows < n_rows)
        tl.store(bounds + n_rows, low, rows < n_rows)
        tl.store(bounds + 2 * n_rows, tl.where(count == high - low, high, 0), rows < n_rows)
        tl.store(bounds + 3 * n_rows, stop, rows < n_rows)
