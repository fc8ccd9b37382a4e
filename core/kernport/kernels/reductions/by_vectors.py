"""Contiguous rows, for the folds that keep a position or moments.

With such a state for each element, a GPU takes longer to issue the instructions than to read the row. Here a
thread first folds its own vector, which needs no shuffle, and so keeps one state and tests one mask.
"""

import triton
import triton.language as tl

from kernport.kernels.finite import finite_part
from kernport.kernels.reductions.combiners import (
    absorb,
    collapse,
    larger,
    smaller,
    write_results,
)
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.kernels.vectors import body_start
from kernport.kernels.walks import offsets_of, tile_rows, widen


@triton.jit
def _absorb_vectors(
    first: tl.tensor, second: tl.tensor, third: tl.tensor, x: tl.tensor, mask: tl.tensor, start: tl.tensor,
    FOLD: tl.constexpr, NEUTRAL: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """`x` is [rows, lanes, vector]. A position is kept as that of its vector's `start`."""
    SIZE: tl.constexpr = x.shape[2]
    if FOLD == "moments":
        # Measured from one of the terms, the sums lose nothing to a large mean. Integer zeros compile away.
        is_anchor = tl.arange(0, SIZE)[None, None, :] == 0
        anchor = tl.sum(tl.where(is_anchor, x.to(tl.int32, bitcast=True), 0), 2).to(tl.float32, bitcast=True)
        anchor = finite_part(anchor)
        gaps = x - anchor[:, :, None]
        total = tl.sum(gaps, 2)
        shift = total * (1.0 / SIZE)
        deviation = tl.where(mask, anchor - finite_part(first) + shift, 0.0)
        third += tl.where(mask, 1.0 * SIZE, 0.0)
        move = deviation * (SIZE / tl.maximum(third, 1.0))
        first += move
        # The bound keeps an overflow infinite.
        squares = tl.sum(gaps * gaps, 2) - tl.minimum(total * shift, 3.4e38)
        second += squares + deviation * ((deviation - move) * SIZE)
    else:
        best = tl.reduce(x, 2, larger) if FOLD == "first_max" else tl.reduce(x, 2, smaller)
        first, second, third = absorb(first, second, third, best, mask, start, 0, FOLD, NEUTRAL)
    return first, second, third


@triton.jit(do_not_specialize=["n_tiles", "n_laps"])
def fold_vectors(
    x_ptr: tl.tensor, y_ptr: tl.tensor, second_ptr: tl.tensor, third_ptr: tl.tensor,
    n_tiles: tl.tensor, n_laps: tl.tensor, n_rows: tl.tensor, width: tl.tensor, scale: tl.tensor,
    rows0: tl.tensor, rows1: tl.tensor, x_r0: tl.tensor, x_r1: tl.tensor, x_r2: tl.tensor,
    FOLD: tl.constexpr, LAST: tl.constexpr, NEUTRAL: tl.constexpr, ACCUMULATOR: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr, PEEL: tl.constexpr,
    UNROLL: tl.constexpr, EVICT: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Each loose end has fewer than `PEEL` elements, of which a lane takes one."""
    LANES: tl.constexpr = BLOCK_N // VECTOR
    ALIGN: tl.constexpr = PEEL if PEEL else VECTOR
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        rows, row_mask = tile_rows(pick_tile(trip, n_tiles, False, INDEX), n_rows, BLOCK_ROWS)
        lanes = tl.arange(0, LANES)[None, :].to(INDEX)
        offset = rows * 0 + offsets_of(
            rows, rows, rows0, rows1, None, None, x_r0, x_r1, x_r2, None, None, None, 1
        )
        row_ptr, body_ptr = x_ptr + offset, x_ptr + body_start(offset, ALIGN)
        head = body_start(offset, ALIGN) - offset
        body = tl.where(row_mask, width - head, 0) // ALIGN * ALIGN

        first, third = (
            tl.full([BLOCK_ROWS, LANES], NEUTRAL, ACCUMULATOR),
            tl.zeros([BLOCK_ROWS, LANES], tl.float32),
        )
        second = third if FOLD == "moments" else tl.zeros([BLOCK_ROWS, LANES], INDEX)
        if PEEL:
            tails = head + body + lanes
            head_mask, tail_mask = row_mask & (lanes < head), row_mask & (tails < width)
            before, after = tl.load(row_ptr + lanes, head_mask, 0), tl.load(row_ptr + tails, tail_mask, 0)
            first, second, third = _absorb_vectors(
                first, second, third, widen(before)[:, :, None], head_mask, lanes, FOLD, NEUTRAL
            )
        for lap in range(n_laps):
            for more in tl.static_range(UNROLL):
                done = (tl.cast(lap, INDEX) * UNROLL + more) * BLOCK_N
                cols, starts = done + tl.arange(0, BLOCK_N)[None, :], done + lanes * VECTOR
                x = widen(tl.load(body_ptr + cols, cols < body, 0, eviction_policy=EVICT))
                x = tl.reshape(x, [BLOCK_ROWS, LANES, VECTOR])
                first, second, third = _absorb_vectors(
                    first, second, third, x, starts < body, head + starts, FOLD, NEUTRAL
                )
        if PEEL:
            first, second, third = _absorb_vectors(
                first, second, third, widen(after)[:, :, None], tail_mask, tails, FOLD, NEUTRAL
            )
        first, second, third = collapse(first, second, third, 1, FOLD)

        if FOLD != "moments":  # only the vector that won is searched
            places = tl.minimum(second + tl.arange(0, VECTOR)[None, :], width - 1)
            found = widen(tl.load(row_ptr + places, row_mask, 0))
            second = tl.min(tl.where((found == first) | (found != found), places, width), 1, keep_dims=True)
        write_results(y_ptr, second_ptr, third_ptr, rows, row_mask, first, second, third, scale, LAST)
