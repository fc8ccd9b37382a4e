"""Argmax, argmin and Welford over contiguous rows.

With such an accumulator per element, a GPU is bound by instruction issue, not by bandwidth. Here a thread
first reduces its own vector, which needs no shuffle, and so updates one accumulator and tests one mask per
vector.
"""

import triton
import triton.language as tl

from kernport.kernels.finite import finite_part
from kernport.kernels.reductions.combiners import accumulate, nan_max, nan_min, reduce_lanes, store_outputs
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.kernels.vectors import body_start
from kernport.kernels.walks import strided_offsets, tile_rows, widen


@triton.jit
def _accumulate_vectors(
    acc0: tl.tensor, acc1: tl.tensor, acc2: tl.tensor, x: tl.tensor, mask: tl.tensor, start: tl.tensor,
    COMBINE: tl.constexpr, IDENTITY: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """`x` is [rows, lanes, vector]. An index is kept as its vector's `start`."""
    SIZE: tl.constexpr = x.shape[2]
    if COMBINE == "moments":
        # Shifting by the vector's first element avoids cancellation under a large mean. It is selected as an
        # integer, because adding integer zeros compiles away.
        is_pivot = tl.arange(0, SIZE)[None, None, :] == 0
        pivot = tl.sum(tl.where(is_pivot, x.to(tl.int32, bitcast=True), 0), 2).to(tl.float32, bitcast=True)
        pivot = finite_part(pivot)
        shifted = x - pivot[:, :, None]
        total = tl.sum(shifted, 2)
        shifted_mean = total * (1.0 / SIZE)
        delta = tl.where(mask, pivot - finite_part(acc0) + shifted_mean, 0.0)
        acc2 += tl.where(mask, 1.0 * SIZE, 0.0)
        mean_step = delta * (SIZE / tl.maximum(acc2, 1.0))
        acc0 += mean_step
        # The clamp keeps an overflow at infinity, where inf - inf would give NaN.
        m2 = tl.sum(shifted * shifted, 2) - tl.minimum(total * shifted_mean, 3.4e38)
        acc1 += m2 + delta * ((delta - mean_step) * SIZE)
    else:
        best = tl.reduce(x, 2, nan_max) if COMBINE == "first_max" else tl.reduce(x, 2, nan_min)
        acc0, acc1, acc2 = accumulate(acc0, acc1, acc2, best, mask, start, 0, COMBINE, IDENTITY)
    return acc0, acc1, acc2


@triton.jit(do_not_specialize=["n_tiles", "n_iters"])
def reduce_vectors(
    x_ptr: tl.tensor, y_ptr: tl.tensor, second_ptr: tl.tensor, third_ptr: tl.tensor,
    n_tiles: tl.tensor, n_iters: tl.tensor, n_rows: tl.tensor, width: tl.tensor, scale: tl.tensor,
    rows0: tl.tensor, rows1: tl.tensor, x_r0: tl.tensor, x_r1: tl.tensor, x_r2: tl.tensor,
    COMBINE: tl.constexpr, EPILOGUE: tl.constexpr, IDENTITY: tl.constexpr, ACC_DTYPE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr, PEEL: tl.constexpr,
    UNROLL: tl.constexpr, EVICT: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """The unaligned head and tail each have fewer than `PEEL` elements, one per lane."""
    LANES: tl.constexpr = BLOCK_N // VECTOR
    ALIGN: tl.constexpr = PEEL if PEEL else VECTOR
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        rows, row_mask = tile_rows(pick_tile(trip, n_tiles, False, INDEX), n_rows, BLOCK_ROWS)
        lanes = tl.arange(0, LANES)[None, :].to(INDEX)
        offset = rows * 0 + strided_offsets(
            rows, rows, rows0, rows1, None, None, x_r0, x_r1, x_r2, None, None, None, 1
        )
        row_ptr, body_ptr = x_ptr + offset, x_ptr + body_start(offset, ALIGN)
        head = body_start(offset, ALIGN) - offset
        body = tl.where(row_mask, width - head, 0) // ALIGN * ALIGN

        acc0, acc2 = (
            tl.full([BLOCK_ROWS, LANES], IDENTITY, ACC_DTYPE),
            tl.zeros([BLOCK_ROWS, LANES], tl.float32),
        )
        acc1 = acc2 if COMBINE == "moments" else tl.zeros([BLOCK_ROWS, LANES], INDEX)
        if PEEL:
            tails = head + body + lanes
            head_mask, tail_mask = row_mask & (lanes < head), row_mask & (tails < width)
            head_x, tail_x = tl.load(row_ptr + lanes, head_mask, 0), tl.load(row_ptr + tails, tail_mask, 0)
            acc0, acc1, acc2 = _accumulate_vectors(
                acc0, acc1, acc2, widen(head_x)[:, :, None], head_mask, lanes, COMBINE, IDENTITY
            )
        for i in range(n_iters):
            for j in tl.static_range(UNROLL):
                block_start = (tl.cast(i, INDEX) * UNROLL + j) * BLOCK_N
                cols, starts = block_start + tl.arange(0, BLOCK_N)[None, :], block_start + lanes * VECTOR
                x = widen(tl.load(body_ptr + cols, cols < body, 0, eviction_policy=EVICT))
                x = tl.reshape(x, [BLOCK_ROWS, LANES, VECTOR])
                acc0, acc1, acc2 = _accumulate_vectors(
                    acc0, acc1, acc2, x, starts < body, head + starts, COMBINE, IDENTITY
                )
        if PEEL:
            acc0, acc1, acc2 = _accumulate_vectors(
                acc0, acc1, acc2, widen(tail_x)[:, :, None], tail_mask, tails, COMBINE, IDENTITY
            )
        acc0, acc1, acc2 = reduce_lanes(acc0, acc1, acc2, 1, COMBINE)

        if COMBINE != "moments":  # search only the winning vector for the index
            candidates = tl.minimum(acc1 + tl.arange(0, VECTOR)[None, :], width - 1)
            found = widen(tl.load(row_ptr + candidates, row_mask, 0))
            acc1 = tl.min(tl.where((found == acc0) | (found != found), candidates, width), 1, keep_dims=True)
        store_outputs(y_ptr, second_ptr, third_ptr, rows, row_mask, acc0, acc1, acc2, scale, EPILOGUE)
