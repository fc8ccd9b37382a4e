"""The Triton functions of every reduction.

A tile's columns run along memory, and it is folded along `AXIS`. Each lane folds its own terms, so the lanes
meet only once, at the end.
"""

import triton
import triton.language as tl

from kernport.kernels.reductions.combiners import absorb, collapse, term_of, write_results
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.kernels.vectors import body_start
from kernport.kernels.walks import load_operand, offsets_of, tile_columns, tile_rows, widen


@triton.jit
def _start(
    like: tl.tensor, start: tl.tensor, FOLD: tl.constexpr, NEUTRAL: tl.constexpr, ACCUMULATOR: tl.constexpr
) -> tuple[tl.tensor, ...]:
    zeros = tl.zeros(like.shape, tl.float32)
    second = zeros if FOLD == "moments" or FOLD == "factors" else tl.zeros(like.shape, start.dtype) + start
    return tl.full(like.shape, NEUTRAL, ACCUMULATOR), second, zeros


@triton.jit
def _term(
    x: tl.tensor, given: tl.tensor, ROUNDED: tl.constexpr, TERM: tl.constexpr, ACCUMULATOR: tl.constexpr
) -> tl.tensor:
    if ROUNDED is not None:
        x = widen(x).to(ROUNDED)
    return term_of(widen(x), given, TERM).to(ACCUMULATOR)


@triton.jit(do_not_specialize=["n_tiles", "n_kept_tiles", "n_laps", "n_parts"])
def fold_tiles(
    x_ptr: tl.tensor, given_ptr: tl.tensor, y_ptr: tl.tensor, second_ptr: tl.tensor, third_ptr: tl.tensor,
    n_tiles: tl.tensor, n_kept_tiles: tl.tensor, n_laps: tl.tensor, n_parts: tl.tensor,
    n_rows: tl.tensor, width: tl.tensor, order: tl.tensor, scale: tl.tensor,
    rows0: tl.tensor, rows1: tl.tensor, cols0: tl.tensor, cols1: tl.tensor,
    x_r0: tl.tensor, x_r1: tl.tensor, x_r2: tl.tensor, x_c0: tl.tensor, x_c1: tl.tensor, x_c2: tl.tensor,
    FOLD: tl.constexpr, TERM: tl.constexpr, LAST: tl.constexpr, NEUTRAL: tl.constexpr,
    ACCUMULATOR: tl.constexpr, ROUNDED: tl.constexpr, AXIS: tl.constexpr, IN_PARTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr, PEEL: tl.constexpr,
    UNROLL: tl.constexpr, EVEN: tl.constexpr, EVICT: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """A lap is `UNROLL` tiles, whose loads are in flight together. `PEEL` is a count of elements.

    `IN_PARTS`, it leaves each part's state as a row of the three outputs.
    """
    if TERM == "nonzero_bytes":
        x_ptr = x_ptr.to(tl.pointer_type(tl.int32))
    STEP: tl.constexpr = BLOCK_N if AXIS == 1 else BLOCK_ROWS
    HAS_POSITION: tl.constexpr = FOLD == "first_max" or FOLD == "first_min"
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        part = tl.cast(0, INDEX)
        if IN_PARTS:
            tile, part = tile % n_kept_tiles, tile // n_kept_tiles
        if AXIS == 1:
            kept, kept_mask = tile_rows(tile, n_rows, BLOCK_ROWS)
            lanes = tl.arange(0, BLOCK_N)[None, :]
        else:
            kept, kept_mask = tile_columns(tile, width, BLOCK_N, VECTOR)
            lanes = tl.arange(0, BLOCK_ROWS)[:, None]
        given = order
        if given_ptr is not None:
            given = widen(tl.load(given_ptr + kept, kept_mask, 0))
        if PEEL:
            unpeeled = offsets_of(kept, kept, rows0, rows1, None, None, x_r0, x_r1, x_r2, None, None, None, 1)
            row_ptr, head = x_ptr + body_start(unpeeled, PEEL), body_start(unpeeled, PEEL) - unpeeled
            body = (width - head) // PEEL * PEEL

        # The parts take their steps in turn, so that together they read memory from front to back.
        first, second, third = _start(kept + lanes, part * UNROLL * STEP, FOLD, NEUTRAL, ACCUMULATOR)
        for count in range((n_laps - 1 - part) // n_parts + 1 if IN_PARTS else n_laps):
            for more in tl.static_range(UNROLL):
                step = (count * n_parts + part if IN_PARTS else count + part) * UNROLL + more
                if PEEL:
                    cols = step * BLOCK_N + lanes
                    mask = kept_mask & (cols < body)
                    x = tl.load(tl.broadcast_to(row_ptr + cols, mask.shape), mask, 0, eviction_policy=EVICT)
                else:
                    if AXIS == 1:
                        rows, row_mask = kept, kept_mask
                        cols, col_mask = tile_columns(step, width, BLOCK_N, VECTOR)
                    else:
                        rows, row_mask = tile_rows(step, n_rows, BLOCK_ROWS)
                        cols, col_mask = kept, kept_mask
                    at = offsets_of(
                        rows, cols, rows0, rows1, cols0, cols1, x_r0, x_r1, x_r2, x_c0, x_c1, x_c2, VECTOR
                    )
                    x, mask = (
                        load_operand(x_ptr + at, row_mask, col_mask, x_r0, x_c0, EVICT),
                        row_mask & col_mask,
                    )
                    if EVEN:  # what lies past the last result is not stored
                        mask = tl.full(mask.shape, 1, tl.int1)
                term = _term(x, given, ROUNDED, TERM, ACCUMULATOR)
                first, second, third = absorb(
                    first, second, third, term, mask, step * STEP, count * UNROLL + more + 1, FOLD, NEUTRAL
                )
        if HAS_POSITION:
            second += lanes
        if PEEL:  # the loose ends are one more step, on the vectors before and after the body
            ends = lanes - PEEL + tl.where(lanes < PEEL, 0, body)
            end_mask = kept_mask & (ends >= -head) & (ends < width - head) & (part == 0)
            end = _term(tl.load(row_ptr + ends, end_mask, 0), given, ROUNDED, TERM, ACCUMULATOR)
            if HAS_POSITION:  # of equals the state stays, so the earlier of the two must be the state
                leads = end_mask & (ends < 0)
                first, end = tl.where(leads, end, first), tl.where(leads, first, end)
                second, ends = tl.where(leads, ends, second) + head, tl.where(leads, second, ends) + head
            first, second, third = absorb(first, second, third, end, end_mask, ends, third + 1, FOLD, NEUTRAL)
        first, second, third = collapse(first, second, third, AXIS, FOLD)

        if IN_PARTS:
            at = part * (n_rows if AXIS == 1 else width) + kept
            write_results(y_ptr, second_ptr, third_ptr, at, kept_mask, first, second, third, scale, "value")
        else:
            write_results(y_ptr, second_ptr, third_ptr, kept, kept_mask, first, second, third, scale, LAST)


@triton.jit(do_not_specialize=["n_tiles", "n_parts"])
def fold_parts(
    firsts_ptr: tl.tensor, seconds_ptr: tl.tensor, thirds_ptr: tl.tensor,
    y_ptr: tl.tensor, second_ptr: tl.tensor, third_ptr: tl.tensor,
    n_tiles: tl.tensor, n_parts: tl.tensor, n_kept: tl.tensor, scale: tl.tensor,
    FOLD: tl.constexpr, LAST: tl.constexpr, NEUTRAL: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """All the parts fit one tile, so they meet in the same order on every call."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        kept, kept_mask = tile_columns(pick_tile(trip, n_tiles, False, INDEX), n_kept, BLOCK_N, 1)
        parts = tl.arange(0, BLOCK_ROWS)[:, None]
        at, mask = parts * n_kept + kept, (parts < n_parts) & kept_mask
        first = tl.load(firsts_ptr + at, mask, NEUTRAL)
        second, third = first, first
        if seconds_ptr is not None:
            second = tl.load(seconds_ptr + at, mask, 0)
        if thirds_ptr is not None:
            third = tl.load(thirds_ptr + at, mask, 0)
        first, second, third = collapse(first, second, third, 0, FOLD)
        write_results(y_ptr, second_ptr, third_ptr, kept, kept_mask, first, second, third, scale, LAST)
