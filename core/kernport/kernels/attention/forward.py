"""A program holds a tile of queries, and steps through their keys with a running softmax.

With few queries, a tile packs those of all the heads that share their keys, so the keys are read once. With
few tiles, several programs each take a span of the keys, and a second launch merges their parts.
"""

import triton
import triton.language as tl

from kernport.kernels.attention.addressing import key_range, load_rows, locate_tile, row_starts, store_rows
from kernport.kernels.attention.scores import (
    LOWEST,
    fold_scores,
    hide_unseen,
    load_mask,
    mask_start,
    normalize,
    to_scores,
)
from kernport.kernels.dots import dot
from kernport.kernels.tiles import count_turns, pick_tile

VARYING = [
    *("n_tiles", "n_units", "n_heads", "n_queries", "n_keys", "n_noted", "n_parts", "span", "section", "n_inner"),
    *("mask_outer_stride", "mask_inner_stride", "mask_head_stride", "mask_row_stride"),
]
"""A new length or batch size must not cost a compile."""


@triton.jit(do_not_specialize=VARYING)
def attend(
    q_ptr: tl.tensor, k_source: tl.tensor, v_source: tl.tensor, mask_ptr: tl.tensor,
    y_ptr: tl.tensor, stats_ptr: tl.tensor, parts_ptr: tl.tensor,
    n_tiles: tl.tensor, n_units: tl.tensor, n_heads: tl.tensor, n_queries: tl.tensor, n_keys: tl.tensor,
    n_parts: tl.tensor, span: tl.tensor, section: tl.tensor, group: tl.tensor,
    scale: tl.tensor, factor: tl.tensor,
    q_batch_stride: tl.tensor, q_head_stride: tl.tensor, q_row_stride: tl.tensor,
    k_batch_stride: tl.tensor, k_head_stride: tl.tensor, k_row_stride: tl.tensor,
    v_batch_stride: tl.tensor, v_head_stride: tl.tensor, v_row_stride: tl.tensor,
    y_batch_stride: tl.tensor, y_head_stride: tl.tensor, y_row_stride: tl.tensor,
    n_inner: tl.tensor, mask_outer_stride: tl.tensor, mask_inner_stride: tl.tensor,
    mask_head_stride: tl.tensor, mask_row_stride: tl.tensor, mask_key_stride: tl.tensor,
    CAUSAL: tl.constexpr, FOLDED: tl.constexpr, TF32: tl.constexpr, PACK: tl.constexpr, READ: tl.constexpr,
    BY_QUERY: tl.constexpr, BY_KEY: tl.constexpr, MASK_VECTOR: tl.constexpr,
    K_WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
    LAGGED: tl.constexpr = 0, FUSED: tl.constexpr = True, WS: tl.constexpr = True,
) -> None:  # fmt: skip
    n_blocks = tl.cdiv(n_queries * PACK, BLOCK_M)
    for turn in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(turn, n_tiles, False, INDEX)
        start, stop = tl.zeros_like(tile), n_keys.to(INDEX)
        if parts_ptr is not None:
            tile, part = tile // n_parts, tile % n_parts
            start, stop = part * span, tl.minimum(stop, (part + 1) * span)
        unit, block = locate_tile(tile, n_units, n_blocks, section)
        batch, head = unit * PACK // n_heads, unit * PACK % n_heads
        first = (n_blocks - 1 - block) * BLOCK_M
        rows = first + tl.arange(0, BLOCK_M)
        queries, members = rows // PACK, rows % PACK
        inside = queries < n_queries
        q_at = row_starts(batch, head + members, queries, q_batch_stride, q_head_stride, q_row_stride, VECTOR)
        q = load_rows(q_ptr + q_at, inside, K_WIDTH, BLOCK_K)
        mask_at = mask_start(batch, head, n_inner, mask_outer_stride, mask_inner_stride, mask_head_stride)
        mask_rows = row_starts(0, members, queries, 0, mask_head_stride, mask_row_stride, MASK_VECTOR)

        sums = tl.zeros([BLOCK_M, BLOCK_V], tl.float32)
        peaks, totals = tl.full([BLOCK_M], LOWEST, tl.float32), tl.zeros([BLOCK_M], tl.float32)
        whole, stop = key_range(start, stop, first // PACK, (first + BLOCK_M - 1) // PACK, CAUSAL, BLOCK_N)
        if LAGGED:
            top = (stop - 1) // BLOCK_N * BLOCK_N
            k = READ(
                k_source, batch, head // group, top, n_keys, k_batch_stride, k_head_stride, k_row_stride,
                BLOCK_N, K_WIDTH, BLOCK_K, VECTOR,
            )  # fmt: skip
            scores = hide_unseen(dot(q, tl.trans(k), None, TF32), queries[:, None], top + tl.arange(0, BLOCK_N)[None, :], n_keys, CAUSAL)
            weights, decay, peaks, totals = fold_scores(scores, peaks, totals, factor, FUSED)
            held = weights
            whole = tl.minimum(whole, top)
            for INNER in tl.static_range(0 if CAUSAL and BLOCK_M > BLOCK_N else 1, 2):
                for back in range(top - whole if INNER else 0, top if INNER else top - whole, BLOCK_N):
                    step = top - BLOCK_N - back
                    k = READ(
                        k_source, batch, head // group, step, n_keys, k_batch_stride, k_head_stride, k_row_stride,
                        BLOCK_N, K_WIDTH, BLOCK_K, VECTOR,
                    )  # fmt: skip
                    scores = dot(q, tl.trans(k), None, TF32)
                    v = READ(
                        v_source, batch, head // group, step + BLOCK_N, n_keys, v_batch_stride, v_head_stride, v_row_stride,
                        BLOCK_N, V_WIDTH, BLOCK_V, VECTOR,
                    )  # fmt: skip
                    sums = dot(held.to(q.dtype), v, sums * decay[:, None], TF32)
                    if not INNER:
                        scores = hide_unseen(scores, queries[:, None], step + tl.arange(0, BLOCK_N)[None, :], n_keys, CAUSAL)
                    weights, decay, peaks, totals = fold_scores(scores, peaks, totals, factor, FUSED)
                    held = weights
            v = READ(
                v_source, batch, head // group, start, n_keys, v_batch_stride, v_head_stride, v_row_stride,
                BLOCK_N, V_WIDTH, BLOCK_V, VECTOR,
            )  # fmt: skip
            sums = dot(held.to(q.dtype), v, sums * decay[:, None], TF32)
        for EDGE in tl.static_range(0 if LAGGED else 2):
          if not WS or (whole if EDGE else start) < (stop if EDGE else whole):
            for step in range(whole if EDGE else start, stop if EDGE else whole, BLOCK_N):
                keys = step + tl.arange(0, BLOCK_N)[None, :].to(INDEX)
                k = READ(
                    k_source, batch, head // group, step, n_keys, k_batch_stride, k_head_stride, k_row_stride,
                    BLOCK_N, K_WIDTH, BLOCK_K, VECTOR,
                )  # fmt: skip
                mask = None if mask_ptr is None else load_mask(
                    mask_ptr, mask_at, mask_rows[:, None], inside[:, None], keys, n_keys, mask_key_stride,
                    BY_QUERY, BY_KEY, MASK_VECTOR,
                )  # fmt: skip
                scores = to_scores(dot(q, tl.trans(k), None, TF32), mask, scale, FOLDED)
                if EDGE:
                    scores = hide_unseen(scores, queries[:, None], keys, n_keys, CAUSAL)
                weights, decay, peaks, totals = fold_scores(scores, peaks, totals, factor, FOLDED and FUSED)
                v = READ(
                    v_source, batch, head // group, step, n_keys, v_batch_stride, v_head_stride, v_row_stride,
                    BLOCK_N, V_WIDTH, BLOCK_V, VECTOR,
                )  # fmt: skip
                sums = dot(weights.to(v.dtype), v, sums * decay[:, None], TF32)

        units = unit * PACK + members
        if parts_ptr is None:
            y = normalize(sums, peaks, totals, factor, stats_ptr, units, queries, inside, n_queries, FOLDED)
            y_at = row_starts(batch, head + members, queries, y_batch_stride, y_head_stride, y_row_stride, VECTOR)
            store_rows(y_ptr + y_at, inside, y, V_WIDTH)
        else:
            parts = _part_starts(parts_ptr, units * n_queries + queries, part, n_parts, BLOCK_V)
            store_rows(parts, inside, sums, BLOCK_V)
            tl.store(parts + BLOCK_V, peaks, inside)
            tl.store(parts + BLOCK_V + 1, totals, inside)


PART_TAIL = tl.constexpr(16)
"""After a part's sums come its peak and its total, and a gap that keeps the next part aligned."""


@triton.jit
def _part_starts(
    parts_ptr: tl.tensor, rows: tl.tensor, parts: tl.tensor, n_parts: tl.tensor, BLOCK_V: tl.constexpr
) -> tl.tensor:
    return parts_ptr + (rows * n_parts + parts) * (BLOCK_V + PART_TAIL)


@triton.jit(do_not_specialize=VARYING)
def merge_parts(
    parts_ptr: tl.tensor, y_ptr: tl.tensor, stats_ptr: tl.tensor,
    n_tiles: tl.tensor, n_heads: tl.tensor, n_queries: tl.tensor, n_parts: tl.tensor, factor: tl.tensor,
    y_batch_stride: tl.tensor, y_head_stride: tl.tensor, y_row_stride: tl.tensor,
    FOLDED: tl.constexpr, V_WIDTH: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_PARTS: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """One query at a time."""
    for turn in range(count_turns(n_tiles, PERSISTENT)):
        row = pick_tile(turn, n_tiles, False, INDEX)
        sums = tl.zeros([1, BLOCK_V], tl.float32)
        peak, total = tl.full([1], LOWEST, tl.float32), tl.zeros([1], tl.float32)
        for first in range(0, n_parts, BLOCK_PARTS):
            parts = first + tl.arange(0, BLOCK_PARTS)
            starts, present = _part_starts(parts_ptr, row, parts, n_parts, BLOCK_V), parts < n_parts
            peaks = tl.load(starts + BLOCK_V, present, LOWEST)
            raised = tl.maximum(peak, tl.max(peaks, 0))
            shares, decay = tl.exp2((peaks - raised) * factor), tl.exp2((peak - raised) * factor)
            total = total * decay + tl.sum(shares * tl.load(starts + BLOCK_V + 1, present, 0.0), 0)
            terms = shares[:, None] * load_rows(starts, present, BLOCK_V, BLOCK_V)
            sums, peak = sums * decay[:, None] + tl.sum(terms, 0)[None, :], raised
        unit, query = row // n_queries, row % n_queries + tl.arange(0, 1)
        inside = query < n_queries
        y = normalize(sums, peak, total, factor, stats_ptr, unit, query, inside, n_queries, FOLDED)
        batch, head = unit // n_heads, unit % n_heads
        y_at = row_starts(batch, head, query, y_batch_stride, y_head_stride, y_row_stride, VECTOR)
        store_rows(y_ptr + y_at, inside, y, V_WIDTH)
