"""The FlashAttention forward: a program holds a tile of queries, and loops over the keys with online softmax.

Q is read and the output written once; K and V are read once per tile of queries. With few queries, a tile
packs those of all the heads in a GQA group, so K and V are read only once. With few tiles, several programs
split the keys (split-KV, as in Flash-Decoding), and a second launch combines their partials.

With `tiles_ptr`, the batch is one of packed sequences, and a query sees the keys from `left` of its diagonal
to `right` of it. A sequence's last query has its diagonal at the last key.
"""

import triton
import triton.language as tl

from kernport.kernels.attention.addressing import load_rows, locate_tile, read_rows, row_starts, store_rows
from kernport.kernels.attention.loop_bounds import bounds_in_steps, count_steps, step_start
from kernport.kernels.attention.mask_bounds import load_mask_bounds
from kernport.kernels.attention.scores import (
    LOWEST,
    cap,
    load_mask,
    load_sink,
    mask_band,
    mask_edge,
    mask_start,
    normalize,
    online_softmax_update,
    to_scores,
)
from kernport.kernels.attention.sequences import (
    count_trips,
    find_entry,
    locate_in_sequence,
    sequence_bounds,
)
from kernport.kernels.dots import dot
from kernport.kernels.tiles import count_turns, pick_tile

VARYING = [
    *("n_tiles", "n_batch_heads", "n_heads", "n_queries", "n_keys", "n_padded"),
    *("n_splits", "keys_per_split", "section", "left", "right"),
    *("n_inner", "mask_outer_stride", "mask_inner_stride", "mask_head_stride", "mask_row_stride"),
]
"""A new length or batch size must not cost a compile."""
PARTIAL_TAIL = tl.constexpr(16)
"""A partial's accumulator is followed by its row max, its row sum, and padding that aligns the next."""


@triton.jit(do_not_specialize=VARYING)
def attention_forward(
    q_source: tl.tensor, k_source: tl.tensor, v_source: tl.tensor, mask_ptr: tl.tensor,
    bounds_ptr: tl.tensor, y_ptr: tl.tensor, stats_ptr: tl.tensor, partials_ptr: tl.tensor,
    tiles_ptr: tl.tensor, sinks_ptr: tl.tensor,
    n_tiles: tl.tensor, n_batch_heads: tl.tensor, n_heads: tl.tensor, n_queries: tl.tensor, n_keys: tl.tensor,
    n_splits: tl.tensor, keys_per_split: tl.tensor, section: tl.tensor, group: tl.tensor,
    scale: tl.tensor, exp2_scale: tl.tensor, softcap: tl.tensor, left: tl.tensor, right: tl.tensor,
    q_batch_stride: tl.tensor, q_head_stride: tl.tensor, q_row_stride: tl.tensor,
    k_batch_stride: tl.tensor, k_head_stride: tl.tensor, k_row_stride: tl.tensor,
    v_batch_stride: tl.tensor, v_head_stride: tl.tensor, v_row_stride: tl.tensor,
    y_batch_stride: tl.tensor, y_head_stride: tl.tensor, y_row_stride: tl.tensor,
    n_inner: tl.tensor, mask_outer_stride: tl.tensor, mask_inner_stride: tl.tensor,
    mask_head_stride: tl.tensor, mask_row_stride: tl.tensor, mask_key_stride: tl.tensor,
    CAUSAL: tl.constexpr, FOLDED: tl.constexpr, TF32: tl.constexpr, PACK_GQA: tl.constexpr,
    BY_QUERY: tl.constexpr, BY_KEY: tl.constexpr, MASK_VECTOR: tl.constexpr,
    HEAD_DIM_K: tl.constexpr, HEAD_DIM_V: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr, SKIP_EMPTY: tl.constexpr,
) -> None:  # fmt: skip
    PACKED: tl.constexpr = tiles_ptr is not None
    TILES_MASK: tl.constexpr = mask_ptr is not None and not PACKED
    n_blocks = tl.cdiv(n_queries * PACK_GQA, BLOCK_M)
    for trip in range(count_trips(tiles_ptr, n_tiles, n_heads, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        start, stop = tl.zeros_like(tile), n_keys.to(INDEX)
        if partials_ptr is not None:
            tile, split = tile // n_splits, tile % n_splits
            start, stop = split * keys_per_split, tl.minimum(stop, (split + 1) * keys_per_split)
        if tiles_ptr is None:
            batch_head, block = locate_tile(tile, n_batch_heads, n_blocks, section)
            batch, head = batch_head * PACK_GQA // n_heads, batch_head * PACK_GQA % n_heads
            start_m, k_batch, q_length, k_length = (n_blocks - 1 - block) * BLOCK_M, batch, n_queries, n_keys
        else:
            entry = find_entry(tiles_ptr, tile, n_heads)
            head, start_m, batch, q_length, k_batch, k_length = locate_in_sequence(
                entry, tile, n_heads, section, False, BLOCK_M
            )
            batch_head = head
        rows = start_m + tl.arange(0, BLOCK_M)
        queries, head_in_group = rows // PACK_GQA, rows % PACK_GQA
        heads, in_bounds = head + head_in_group, queries < q_length
        if PACK_GQA == 1:
            q = read_rows(
                q_source, batch, head, start_m, q_length,
                q_batch_stride, q_head_stride, q_row_stride, BLOCK_M, HEAD_DIM_K, BLOCK_K, VECTOR,
            )  # fmt: skip
        else:
            q_offs = row_starts(batch, heads, queries, q_batch_stride, q_head_stride, q_row_stride, VECTOR)
            q = load_rows(q_source + q_offs, in_bounds, HEAD_DIM_K, BLOCK_K)
        mask_offs = mask_start(batch, head, n_inner, mask_outer_stride, mask_inner_stride, mask_head_stride)
        mask_rows = row_starts(0, head_in_group, queries, 0, mask_head_stride, mask_row_stride, MASK_VECTOR)

        acc = tl.zeros([BLOCK_M, BLOCK_V], tl.float32)
        row_max, row_sum = tl.full([BLOCK_M], LOWEST, tl.float32), tl.zeros([BLOCK_M], tl.float32)
        if sinks_ptr is not None:
            sink = tl.full([BLOCK_M, 1], 0.0, tl.float32) + load_sink(sinks_ptr, head, scale, FOLDED)
            _p, _alpha, row_max, row_sum = online_softmax_update(sink, row_max, row_sum, exp2_scale)
        full_start, full_stop = start, stop
        if PACKED:
            start, inner_start, inner_stop, stop = sequence_bounds(
                entry, start_m, q_length, k_length, left, right, mask_ptr is not None, BLOCK_M
            )
            full_start, full_stop = tl.zeros_like(start), stop + BLOCK_N
            key_mask_ptr = None if mask_ptr is None else mask_ptr + k_batch
        elif CAUSAL:
            full_stop, stop = (
                tl.minimum(stop, start_m // PACK_GQA + 1),
                tl.minimum(stop, (start_m + BLOCK_M - 1) // PACK_GQA + 1),
            )
        if bounds_ptr is not None:
            mask_lo, full_start, full_stop, mask_hi = load_mask_bounds(
                bounds_ptr, batch, queries, n_queries, n_inner, mask_outer_stride, mask_inner_stride
            )
            start, stop = tl.maximum(start, mask_lo), tl.minimum(stop, mask_hi)
        start, full_start, full_stop, stop = bounds_in_steps(start, full_start, full_stop, stop, BLOCK_N)
        for MASKED in tl.static_range(1 if PACKED else 2):
            n_steps = count_steps(start, full_start, full_stop, stop, MASKED)
            if n_steps > 0 if SKIP_EMPTY else True:
                for index in range(n_steps):
                    start_n = step_start(index, start, full_start, full_stop, MASKED, BLOCK_N)
                    keys = start_n + tl.arange(0, BLOCK_N)[None, :]
                    k = read_rows(
                        k_source, k_batch, head // group, start_n, k_length,
                        k_batch_stride, k_head_stride, k_row_stride, BLOCK_N, HEAD_DIM_K, BLOCK_K, VECTOR,
                    )  # fmt: skip
                    mask = load_mask(
                        mask_ptr, mask_offs, mask_rows[:, None], in_bounds[:, None], keys, n_keys,
                        mask_key_stride, BY_QUERY, BY_KEY, MASK_VECTOR,
                    ) if TILES_MASK and (MASKED or bounds_ptr is None) else None  # fmt: skip
                    qk = dot(q, tl.trans(k), None, TF32)
                    if softcap is not None:
                        qk = cap(qk, softcap)[0]
                    scores = to_scores(qk, mask, scale, FOLDED)
                    if PACKED:
                        scores = mask_band(
                            scores, start_n, inner_start, inner_stop, queries[:, None] + k_length - q_length,
                            k_length, left, right, key_mask_ptr, SKIP_EMPTY,
                        )  # fmt: skip
                    elif MASKED:
                        scores = mask_edge(scores, queries[:, None], keys, n_keys, CAUSAL)
                    p, alpha, row_max, row_sum = online_softmax_update(scores, row_max, row_sum, exp2_scale)
                    v = read_rows(
                        v_source, k_batch, head // group, start_n, k_length,
                        v_batch_stride, v_head_stride, v_row_stride, BLOCK_N, HEAD_DIM_V, BLOCK_V, VECTOR,
                    )  # fmt: skip
                    acc = dot(p.to(v.dtype), v, acc * alpha[:, None], TF32)

        batch_heads = batch_head * PACK_GQA + head_in_group
        if partials_ptr is None:
            tokens = queries if tiles_ptr is None else batch + queries
            y = normalize(
                acc, row_max, row_sum, exp2_scale, stats_ptr, batch_heads, tokens, in_bounds, n_queries,
                FOLDED,
            )  # fmt: skip
            y_offs = row_starts(batch, heads, queries, y_batch_stride, y_head_stride, y_row_stride, VECTOR)
            store_rows(y_ptr + y_offs, in_bounds, y, HEAD_DIM_V)
        else:
            partials = _partial_ptrs(
                partials_ptr, batch_heads * n_queries + queries, split, n_splits, BLOCK_V
            )
            store_rows(partials, in_bounds, acc, BLOCK_V)
            tl.store(partials + BLOCK_V, row_max, in_bounds)
            tl.store(partials + BLOCK_V + 1, row_sum, in_bounds)


@triton.jit
def _partial_ptrs(
    partials_ptr: tl.tensor, rows: tl.tensor, splits: tl.tensor, n_splits: tl.tensor, BLOCK_V: tl.constexpr
) -> tl.tensor:
    return partials_ptr + (rows * n_splits + splits) * (BLOCK_V + PARTIAL_TAIL)


@triton.jit(do_not_specialize=VARYING)
def combine_splits(
    partials_ptr: tl.tensor, y_ptr: tl.tensor, stats_ptr: tl.tensor,
    n_tiles: tl.tensor, n_heads: tl.tensor, n_queries: tl.tensor, n_splits: tl.tensor, exp2_scale: tl.tensor,
    y_batch_stride: tl.tensor, y_head_stride: tl.tensor, y_row_stride: tl.tensor,
    FOLDED: tl.constexpr, HEAD_DIM_V: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Combines the split-KV partials, one query at a time."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        row = pick_tile(trip, n_tiles, False, INDEX)
        acc = tl.zeros([1, BLOCK_V], tl.float32)
        global_max, global_sum = tl.full([1], LOWEST, tl.float32), tl.zeros([1], tl.float32)
        for first in range(0, n_splits, BLOCK_SPLITS):
            splits = first + tl.arange(0, BLOCK_SPLITS)
            starts, valid = _partial_ptrs(partials_ptr, row, splits, n_splits, BLOCK_V), splits < n_splits
            row_max = tl.load(starts + BLOCK_V, valid, LOWEST)
            new_max = tl.maximum(global_max, tl.max(row_max, 0))
            weights, alpha = (
                tl.exp2((row_max - new_max) * exp2_scale),
                tl.exp2((global_max - new_max) * exp2_scale),
            )
            global_sum = global_sum * alpha + tl.sum(weights * tl.load(starts + BLOCK_V + 1, valid, 0.0), 0)
            weighted = weights[:, None] * load_rows(starts, valid, BLOCK_V, BLOCK_V)
            acc, global_max = acc * alpha[:, None] + tl.sum(weighted, 0)[None, :], new_max
        batch_head, query = row // n_queries, row % n_queries + tl.arange(0, 1)
        in_bounds = query < n_queries
        y = normalize(
            acc, global_max, global_sum, exp2_scale, stats_ptr, batch_head, query, in_bounds, n_queries,
            FOLDED,
        )  # fmt: skip
        batch, head = batch_head // n_heads, batch_head % n_heads
        y_offs = row_starts(batch, head, query, y_batch_stride, y_head_stride, y_row_stride, VECTOR)
        store_rows(y_ptr + y_offs, in_bounds, y, HEAD_DIM_V)
