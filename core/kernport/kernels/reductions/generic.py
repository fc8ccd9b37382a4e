"""The generic reduction kernel, and the second pass of a split reduction.

A tile's columns run along memory, and it is reduced along `AXIS`. Each lane has its own accumulator, so the
lanes communicate only once, at the end.
"""

import triton
import triton.language as tl

from kernport.kernels.reductions.combiners import accumulate, apply_map, reduce_lanes, store_outputs
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.kernels.vectors import body_start
from kernport.kernels.walks import load_operand, strided_offsets, tile_columns, tile_rows, widen


@triton.jit
def _init_accumulator(
    like: tl.tensor, start: tl.tensor, COMBINE: tl.constexpr, IDENTITY: tl.constexpr, ACC_DTYPE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    zeros = tl.zeros(like.shape, tl.float32)
    HAS_INDEX: tl.constexpr = COMBINE == "first_max" or COMBINE == "first_min"
    acc1 = tl.zeros(like.shape, start.dtype) + start if HAS_INDEX else zeros
    return tl.full(like.shape, IDENTITY, ACC_DTYPE), acc1, zeros


@triton.jit
def _cast_and_map(
    x: tl.tensor, given: tl.tensor, CAST_DTYPE: tl.constexpr, MAP: tl.constexpr, ACC_DTYPE: tl.constexpr
) -> tl.tensor:
    if CAST_DTYPE is not None:
        x = widen(x).to(CAST_DTYPE)
    return apply_map(widen(x), given, MAP).to(ACC_DTYPE)


@triton.jit(do_not_specialize=["n_tiles", "n_kept_tiles", "n_iters", "n_splits"])
def reduce_tiles(
    x_ptr: tl.tensor, given_ptr: tl.tensor, y_ptr: tl.tensor, second_ptr: tl.tensor, third_ptr: tl.tensor,
    n_tiles: tl.tensor, n_kept_tiles: tl.tensor, n_iters: tl.tensor, n_splits: tl.tensor,
    n_rows: tl.tensor, width: tl.tensor, order: tl.tensor, scale: tl.tensor,
    rows0: tl.tensor, rows1: tl.tensor, cols0: tl.tensor, cols1: tl.tensor,
    x_r0: tl.tensor, x_r1: tl.tensor, x_r2: tl.tensor, x_c0: tl.tensor, x_c1: tl.tensor, x_c2: tl.tensor,
    COMBINE: tl.constexpr, MAP: tl.constexpr, EPILOGUE: tl.constexpr, IDENTITY: tl.constexpr,
    ACC_DTYPE: tl.constexpr, CAST_DTYPE: tl.constexpr, AXIS: tl.constexpr, SPLIT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr, PEEL: tl.constexpr,
    UNROLL: tl.constexpr, EVEN: tl.constexpr, EVICT: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """An iteration is `UNROLL` tiles, whose loads are in flight together. `PEEL` is an alignment in elements.

    With `SPLIT`, each split stores its partial accumulator as one row of the three outputs.
    """
    if MAP == "nonzero_bytes":
        x_ptr = x_ptr.to(tl.pointer_type(tl.int32))
    STEP: tl.constexpr = BLOCK_N if AXIS == 1 else BLOCK_ROWS
    HAS_INDEX: tl.constexpr = COMBINE == "first_max" or COMBINE == "first_min"
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        split = tl.cast(0, INDEX)
        if SPLIT:
            tile, split = tile % n_kept_tiles, tile // n_kept_tiles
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
            row_offset = strided_offsets(
                kept, kept, rows0, rows1, None, None, x_r0, x_r1, x_r2, None, None, None, 1
            )
            row_ptr, head = x_ptr + body_start(row_offset, PEEL), body_start(row_offset, PEEL) - row_offset
            body = (width - head) // PEEL * PEEL

        # The splits interleave their steps, so that together they read memory front to back.
        acc0, acc1, acc2 = _init_accumulator(
            kept + lanes, split * UNROLL * STEP, COMBINE, IDENTITY, ACC_DTYPE
        )
        for i in range((n_iters - 1 - split) // n_splits + 1 if SPLIT else n_iters):
            for j in tl.static_range(UNROLL):
                step = (i * n_splits + split if SPLIT else i + split) * UNROLL + j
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
                    offsets = strided_offsets(
                        rows, cols, rows0, rows1, cols0, cols1, x_r0, x_r1, x_r2, x_c0, x_c1, x_c2, VECTOR
                    )
                    x, mask = (
                        load_operand(x_ptr + offsets, row_mask, col_mask, x_r0, x_c0, EVICT),
                        row_mask & col_mask,
                    )
                    if EVEN:  # lanes past the last output are never stored
                        mask = tl.full(mask.shape, 1, tl.int1)
                value = _cast_and_map(x, given, CAST_DTYPE, MAP, ACC_DTYPE)
                acc0, acc1, acc2 = accumulate(
                    acc0, acc1, acc2, value, mask, step * STEP, i * UNROLL + j + 1, COMBINE, IDENTITY
                )
        if HAS_INDEX:
            acc1 += lanes
        if PEEL:  # one more step takes the unaligned head and tail
            edges = lanes - PEEL + tl.where(lanes < PEEL, 0, body)
            edge_mask = kept_mask & (edges >= -head) & (edges < width - head) & (split == 0)
            edge = _cast_and_map(tl.load(row_ptr + edges, edge_mask, 0), given, CAST_DTYPE, MAP, ACC_DTYPE)
            if HAS_INDEX:  # ties keep the accumulator, so it must hold the earlier element
                is_head = edge_mask & (edges < 0)
                acc0, edge = tl.where(is_head, edge, acc0), tl.where(is_head, acc0, edge)
                acc1, edges = tl.where(is_head, edges, acc1) + head, tl.where(is_head, acc1, edges) + head
            acc0, acc1, acc2 = accumulate(
                acc0, acc1, acc2, edge, edge_mask, edges, acc2 + 1, COMBINE, IDENTITY
            )
        acc0, acc1, acc2 = reduce_lanes(acc0, acc1, acc2, AXIS, COMBINE)

        if SPLIT:
            offsets = split * (n_rows if AXIS == 1 else width) + kept
            store_outputs(y_ptr, second_ptr, third_ptr, offsets, kept_mask, acc0, acc1, acc2, scale, "value")
        else:
            store_outputs(y_ptr, second_ptr, third_ptr, kept, kept_mask, acc0, acc1, acc2, scale, EPILOGUE)


@triton.jit(do_not_specialize=["n_tiles", "n_splits"])
def reduce_partials(
    partial0_ptr: tl.tensor, partial1_ptr: tl.tensor, partial2_ptr: tl.tensor,
    y_ptr: tl.tensor, second_ptr: tl.tensor, third_ptr: tl.tensor,
    n_tiles: tl.tensor, n_splits: tl.tensor, n_kept: tl.tensor, scale: tl.tensor,
    COMBINE: tl.constexpr, EPILOGUE: tl.constexpr, IDENTITY: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Reduces the splits' partials. They fit one tile, so the order is deterministic."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        kept, kept_mask = tile_columns(pick_tile(trip, n_tiles, False, INDEX), n_kept, BLOCK_N, 1)
        splits = tl.arange(0, BLOCK_ROWS)[:, None]
        offsets, mask = splits * n_kept + kept, (splits < n_splits) & kept_mask
        acc0 = tl.load(partial0_ptr + offsets, mask, IDENTITY)
        acc1, acc2 = acc0, acc0
        if partial1_ptr is not None:
            acc1 = tl.load(partial1_ptr + offsets, mask, 0)
        if partial2_ptr is not None:
            acc2 = tl.load(partial2_ptr + offsets, mask, 0)
        acc0, acc1, acc2 = reduce_lanes(acc0, acc1, acc2, 0, COMBINE)
        store_outputs(y_ptr, second_ptr, third_ptr, kept, kept_mask, acc0, acc1, acc2, scale, EPILOGUE)
