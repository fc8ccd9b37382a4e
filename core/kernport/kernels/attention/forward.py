"""A program holds a tile of queries, and steps through their keys with a running softmax.

With few queries, a tile packs those of all the heads that share their keys, so the keys are read once. With
few tiles, several programs each take a span of the keys, and a second launch merges their parts.
"""

import triton
import triton.language as tl

from kernport.kernels.attention.addressing import load_rows, locate_tile, read_rows, row_starts, store_rows
from kernport.kernels.attention.scores import (
    LOWEST,
    fold_scores,
    hide_unseen,
    load_mask,
    mask_start,
    normalize,
    to_scores,
)
from kernport.kernels.attention.steps import count_steps, find_step, in_steps
from kernport.kernels.attention.survey import surveyed_bounds
from kernport.kernels.dots import dot
from kernport.kernels.tiles import count_turns, pick_tile

VARYING = [
    *("n_tiles", "n_units", "n_heads", "n_queries", "n_keys", "n_noted", "n_parts", "span", "section"),
    *("n_inner", "mask_outer_stride", "mask_inner_stride", "mask_head_stride", "mask_row_stride"),
]
"""A new length or batch size must not cost a compile."""
PART_TAIL = tl.constexpr(16)
"""After a part's sums come its peak and its total, and a gap that keeps the next part aligned."""


@triton.jit(do_not_specialize=VARYING)
def attend(
    q_source: tl.tensor, k_source: tl.tensor, v_source: tl.tensor, mask_ptr: tl.tensor,
    bounds_ptr: tl.tensor, y_ptr: tl.tensor, stats_ptr: tl.tensor, parts_ptr: tl.tensor,
    n_tiles: tl.tensor, n_units: tl.tensor, n_heads: tl.tensor, n_queries: tl.tensor, n_keys: tl.tensor,
    n_parts: tl.tensor, span: tl.tensor, section: tl.tensor, group: tl.tensor,
    scale: tl.tensor, factor: tl.tensor,
    q_batch_stride: tl.tensor, q_head_stride: tl.tensor, q_row_stride: tl.tensor,
    k_batch_stride: tl.tensor, k_head_stride: tl.tensor, k_row_stride: tl.tensor,
    v_batch_stride: tl.tensor, v_head_stride: tl.tensor, v_row_stride: tl.tensor,
    y_batch_stride: tl.tensor, y_head_stride: tl.tensor, y_row_stride: tl.tensor,
    n_inner: tl.tensor, mask_outer_stride: tl.tensor, mask_inner_stride: tl.tensor,
    mask_head_stride: tl.tensor, mask_row_stride: tl.tensor, mask_key_stride: tl.tensor,
    CAUSAL: tl.constexpr, FOLDED: tl.constexpr, TF32: tl.constexpr, PACK: tl.constexpr,
    BY_QUERY: tl.constexpr, BY_KEY: tl.constexpr, MASK_VECTOR: tl.constexpr,
    K_WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr, GUARDS: tl.constexpr,
) -> None:  # fmt: skip
    n_blocks = tl.cdiv(n_queries * PACK, BLOCK_M)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        start, stop = tl.zeros_like(tile), n_keys.to(INDEX)
        if parts_ptr is not None:
            tile, part = tile // n_parts, tile % n_parts
            start, stop = part * span, tl.minimum(stop, (part + 1) * span)
        unit, block = locate_tile(tile, n_units, n_blocks, section)
        batch, head = unit * PACK // n_heads, unit * PACK % n_heads
        first = (n_blocks - 1 - block) * BLOCK_M
        rows = first + tl.arange(0, BLOCK_M)
        queries, members = rows // PACK, rows % PACK
        heads, inside = head + members, queries < n_queries
        if PACK == 1:
            q = read_rows(
                q_source, batch, head, first, n_queries,
                q_batch_stride, q_head_stride, q_row_stride, BLOCK_M, K_WIDTH, BLOCK_K, VECTOR,
            )  # fmt: skip
        else:
            q_at = row_starts(batch, heads, queries, q_batch_stride, q_head_stride, q_row_stride, VECTOR)
            q = load_rows(q_source + q_at, inside, K_WIDTH, BLOCK_K)
        mask_at = mask_start(batch, head, n_inner, mask_outer_stride, mask_inner_stride, mask_head_stride)
        mask_rows = row_starts(0, members, queries, 0, mask_head_stride, mask_row_stride, MASK_VECTOR)

        sums = tl.zeros([BLOCK_M, BLOCK_V], tl.float32)
        peaks, totals = tl.full([BLOCK_M], LOWEST, tl.float32), tl.zeros([BLOCK_M], tl.float32)
        low, high = start, stop
        if CAUSAL:
            high, stop = (
                tl.minimum(stop, first // PACK + 1),
                tl.minimum(stop, (first + BLOCK_M - 1) // PACK + 1),
            )
        if bounds_ptr is not None:
            seen, low, high, unseen = surveyed_bounds(
                bounds_ptr, batch, queries, n_queries, n_inner, mask_outer_stride, mask_inner_stride
            )
            start, stop = tl.maximum(start, seen), tl.minimum(stop, unseen)
        start, low, high, stop = in_steps(start, low, high, stop, BLOCK_N)
        for EDGE in tl.static_range(2):
            n_steps = count_steps(start, low, high, stop, EDGE)
            if n_steps > 0 if GUARDS else True:
                for index in range(n_steps):
                    step = find_step(index, start, low, high, EDGE, BLOCK_N)
                    keys = step + tl.arange(0, BLOCK_N)[None, :]
                    k = read_rows(
                        k_source, batch, head // group, step, n_keys,
                        k_batch_stride, k_head_stride, k_row_stride, BLOCK_N, K_WIDTH, BLOCK_K, VECTOR,
                    )  # fmt: skip
                    mask = load_mask(
                        mask_ptr, mask_at, mask_rows[:, None], inside[:, None], keys, n_keys, mask_key_stride,
                        BY_QUERY, BY_KEY, MASK_VECTOR,
                    ) if mask_ptr is not None and (EDGE or bounds_ptr is None) else None  # fmt: skip
                    scores = to_scores(dot(q, tl.trans(k), None, TF32), mask, scale, FOLDED)
                    if EDGE:
                        scores = hide_unseen(scores, queries[:, None], keys, n_keys, CAUSAL)
                    weights, decay, peaks, totals = fold_scores(scores, peaks, totals, factor)
                    v = read_rows(
                        v_source, batch, head // group, step, n_keys,
                        v_batch_stride, v_head_stride, v_row_stride, BLOCK_N, V_WIDTH, BLOCK_V, VECTOR,
                    )  # fmt: skip
                    sums = dot(weights.to(v.dtype), v, sums * decay[:, None], TF32)

        units = unit * PACK + members
        if parts_ptr is None:
            y = normalize(sums, peaks, totals, factor, stats_ptr, units, queries, inside, n_queries, FOLDED)
            y_at = row_starts(batch, heads, queries, y_batch_stride, y_head_stride, y_row_stride, VECTOR)
            store_rows(y_ptr + y_at, inside, y, V_WIDTH)
        else:
            parts = _part_starts(parts_ptr, units * n_queries + queries, part, n_parts, BLOCK_V)
            store_rows(parts, inside, sums, BLOCK_V)
            tl.store(parts + BLOCK_V, peaks, inside)
            tl.store(parts + BLOCK_V + 1, totals, inside)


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
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        row = pick_tile(trip, n_tiles, False, INDEX)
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
