"""The FlashAttention backward. Two launches each recompute the probabilities, so no gradient needs atomics.

The dQ launch holds queries and loops over the keys. The dK/dV launch holds keys, and loops over the queries
of every head in their GQA group. It reads `row_stats`, which the dQ launch writes, padded to whole steps:
each query's delta, which is rowsum(dy * y), and the two terms of its LSE. Packed sequences lie side by side
in it, with no such padding.
"""

import triton
import triton.language as tl

from kernport.kernels.attention.addressing import load_rows, locate_tile, read_rows, row_starts, store_rows
from kernport.kernels.attention.forward import VARYING
from kernport.kernels.attention.loop_bounds import bounds_in_steps, count_steps, step_start
from kernport.kernels.attention.mask_bounds import load_mask_bounds
from kernport.kernels.attention.scores import (
    cap,
    load_lse,
    load_mask,
    load_sink,
    mask_band,
    mask_edge,
    mask_start,
    to_probs,
    to_scores,
)
from kernport.kernels.attention.sequences import (
    count_trips,
    find_entry,
    locate_in_sequence,
    sequence_bounds,
    stats_start,
)
from kernport.kernels.dots import dot
from kernport.kernels.finite import finite_part
from kernport.kernels.tiles import known_multiple, pick_tile

N_ROW_STATS = tl.constexpr(3)


@triton.jit
def _read_row_stat(
    source: tl.tensor, batch_head: tl.tensor, stat: tl.tensor, first: tl.tensor, n_padded: tl.tensor,
    is_query: tl.tensor, PACKED: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`row_stats` is [batch * heads, `N_ROW_STATS`, steps, `BLOCK_N`]: delta, `lse_hi` and `lse_lo`.

    If `PACKED`, it has one long step, and `is_query` may mask out what lies past the sequence.
    """
    if not PACKED:
        step = first // BLOCK_N
        values = read_rows(
            source, batch_head, stat, step, step + 1, N_ROW_STATS * n_padded, n_padded, BLOCK_N, 1, BLOCK_N,
            BLOCK_N, 16,
        )  # fmt: skip
    else:
        if isinstance(source, tl.tensor):
            start = (batch_head * N_ROW_STATS + stat) * known_multiple(n_padded, 16) + first
            values = tl.load(source + start + tl.arange(0, BLOCK_N)[None, :])
        else:
            offsets = [tl.cast(batch_head, tl.int32), stat, 0, tl.cast(first, tl.int32)]
            values = source.load(offsets).reshape(1, BLOCK_N)
        if is_query is not None:
            values = tl.where(is_query, values, 0.0)
    return values


@triton.jit
def _dot_ds(
    acc: tl.tensor, ds: tl.tensor, rows: tl.tensor, TF32: tl.constexpr, REFINES: tl.constexpr
) -> tl.tensor:
    """`acc + ds @ rows`. Few roundings of `ds` do not average out, so `REFINES` adds the residual's dot."""
    rounded = ds.to(rows.dtype)
    acc = dot(rounded, rows, acc, TF32)
    if REFINES and rows.dtype != tl.float32:
        acc = dot(finite_part(ds - rounded.to(tl.float32)).to(rows.dtype), rows, acc, TF32)
    return acc


@triton.jit(do_not_specialize=VARYING)
def attention_backward_dq(
    dy_source: tl.tensor, q_source: tl.tensor, k_source: tl.tensor, v_source: tl.tensor, mask_ptr: tl.tensor,
    bounds_ptr: tl.tensor, y_ptr: tl.tensor, stats_ptr: tl.tensor,
    row_stats_ptr: tl.tensor, dq_ptr: tl.tensor, dmask_ptr: tl.tensor,
    tiles_ptr: tl.tensor, sinks_ptr: tl.tensor, dsinks_ptr: tl.tensor,
    n_tiles: tl.tensor, n_batch_heads: tl.tensor, n_heads: tl.tensor, n_queries: tl.tensor, n_keys: tl.tensor,
    n_padded: tl.tensor, section: tl.tensor, group: tl.tensor, scale: tl.tensor, exp2_scale: tl.tensor,
    softcap: tl.tensor, left: tl.tensor, right: tl.tensor,
    dy_batch_stride: tl.tensor, dy_head_stride: tl.tensor, dy_row_stride: tl.tensor,
    q_batch_stride: tl.tensor, q_head_stride: tl.tensor, q_row_stride: tl.tensor,
    k_batch_stride: tl.tensor, k_head_stride: tl.tensor, k_row_stride: tl.tensor,
    v_batch_stride: tl.tensor, v_head_stride: tl.tensor, v_row_stride: tl.tensor,
    y_batch_stride: tl.tensor, y_head_stride: tl.tensor, y_row_stride: tl.tensor,
    dq_batch_stride: tl.tensor, dq_head_stride: tl.tensor, dq_row_stride: tl.tensor,
    n_inner: tl.tensor, mask_outer_stride: tl.tensor, mask_inner_stride: tl.tensor,
    mask_head_stride: tl.tensor, mask_row_stride: tl.tensor, mask_key_stride: tl.tensor,
    CAUSAL: tl.constexpr, FOLDED: tl.constexpr, TF32: tl.constexpr,
    BY_QUERY: tl.constexpr, BY_KEY: tl.constexpr, MASK_VECTOR: tl.constexpr,
    HEAD_DIM_K: tl.constexpr, HEAD_DIM_V: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
    REFINES: tl.constexpr, SKIP_EMPTY: tl.constexpr,
) -> None:  # fmt: skip
    """dQ, the mask's gradient, each query's share of its sink's gradient, and `row_stats`.

    Delta comes from the rounded output. Where one key dominates, that rounding error is as large as `ds`. A
    row of `ds` sums to 0, so with `REFINES` an extra pass measures the error as that sum, and corrects delta.
    """
    PACKED: tl.constexpr = tiles_ptr is not None
    TILES_MASK: tl.constexpr = mask_ptr is not None and not PACKED
    END_LOOP: tl.constexpr = 2 if dq_ptr is None and dmask_ptr is None else 4
    n_blocks = tl.cdiv(n_padded, BLOCK_M)
    for trip in range(count_trips(tiles_ptr, n_tiles, n_heads, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        if tiles_ptr is None:
            batch_head, block = locate_tile(tile, n_batch_heads, n_blocks, section)
            batch, head = batch_head // n_heads, batch_head % n_heads
            start_m, k_batch, q_length, k_length = (n_blocks - 1 - block) * BLOCK_M, batch, n_queries, n_keys
            first_token, first_stat, n_stats = 0, 0, n_padded
        else:
            entry = find_entry(tiles_ptr, tile, n_heads)
            head, start_m, batch, q_length, k_batch, k_length = locate_in_sequence(
                entry, tile, n_heads, section, False, BLOCK_M
            )
            batch_head, first_token, first_stat, n_stats = head, batch, stats_start(entry), q_length
        queries = start_m + tl.arange(0, BLOCK_M)
        in_bounds = queries < q_length
        q = read_rows(
            q_source, batch, head, start_m, q_length,
            q_batch_stride, q_head_stride, q_row_stride, BLOCK_M, HEAD_DIM_K, BLOCK_K, VECTOR,
        )  # fmt: skip
        dy = read_rows(
            dy_source, batch, head, start_m, q_length,
            dy_batch_stride, dy_head_stride, dy_row_stride, BLOCK_M, HEAD_DIM_V, BLOCK_V, VECTOR,
        )  # fmt: skip
        y_offs = row_starts(batch, head, queries, y_batch_stride, y_head_stride, y_row_stride, VECTOR)
        y = load_rows(y_ptr + y_offs, in_bounds, HEAD_DIM_V, BLOCK_V)
        lse_hi, lse_lo = load_lse(stats_ptr + first_token, batch_head, queries, q_length, n_queries, FOLDED)
        delta = tl.sum(dy.to(tl.float32) * y.to(tl.float32), 1)
        row_stats = row_stats_ptr + batch_head * N_ROW_STATS * n_padded + first_stat + queries
        tl.store(row_stats + n_padded, lse_hi, queries < n_stats)
        if not FOLDED:
            tl.store(row_stats + 2 * n_padded, lse_lo, queries < n_stats)
        if sinks_ptr is not None:
            p_sink = to_probs(load_sink(sinks_ptr, head, scale, FOLDED), lse_hi, lse_lo, exp2_scale, FOLDED)

        mask_offs = mask_start(batch, head, n_inner, mask_outer_stride, mask_inner_stride, mask_head_stride)
        mask_rows = queries[:, None] * known_multiple(mask_row_stride, MASK_VECTOR)
        dq = tl.zeros([BLOCK_M, BLOCK_K], tl.float32)
        start, stop = tl.zeros_like(start_m), n_keys.to(INDEX)
        full_start, full_stop = start, stop
        if PACKED:
            start, inner_start, inner_stop, stop = sequence_bounds(
                entry, start_m, q_length, k_length, left, right, mask_ptr is not None, BLOCK_M
            )
            full_start, full_stop = tl.zeros_like(start), stop + BLOCK_N
            key_mask_ptr = None if mask_ptr is None else mask_ptr + k_batch
        elif CAUSAL:
            full_stop, stop = tl.minimum(stop, start_m + 1), tl.minimum(stop, start_m + BLOCK_M)
        if bounds_ptr is not None:
            start, full_start, full_stop, stop = load_mask_bounds(
                bounds_ptr, batch, queries, n_queries, n_inner, mask_outer_stride, mask_inner_stride
            )
        start, full_start, full_stop, stop = bounds_in_steps(start, full_start, full_stop, stop, BLOCK_N)
        # Loops 0 and 1 refine delta, and 2 and 3 compute the gradients. The odd ones take the masked steps.
        delta_error = tl.zeros([BLOCK_M], tl.float32)
        for LOOP in tl.static_range(0 if REFINES else 2, END_LOOP, 2 if PACKED else 1):
            n_steps = count_steps(start, full_start, full_stop, stop, LOOP % 2)
            if n_steps > 0 if SKIP_EMPTY else True:
                for index in range(n_steps):
                    start_n = step_start(index, start, full_start, full_stop, LOOP % 2, BLOCK_N)
                    keys = start_n + tl.arange(0, BLOCK_N)[None, :]
                    k = read_rows(
                        k_source, k_batch, head // group, start_n, k_length,
                        k_batch_stride, k_head_stride, k_row_stride, BLOCK_N, HEAD_DIM_K, BLOCK_K, VECTOR,
                    )  # fmt: skip
                    v = read_rows(
                        v_source, k_batch, head // group, start_n, k_length,
                        v_batch_stride, v_head_stride, v_row_stride, BLOCK_N, HEAD_DIM_V, BLOCK_V, VECTOR,
                    )  # fmt: skip
                    mask = load_mask(
                        mask_ptr, mask_offs, mask_rows, in_bounds[:, None], keys, n_keys, mask_key_stride,
                        BY_QUERY, BY_KEY, MASK_VECTOR,
                    ) if TILES_MASK and (LOOP % 2 or bounds_ptr is None) else None  # fmt: skip
                    qk = dot(q, tl.trans(k), None, TF32)
                    if softcap is not None:
                        qk, slope = cap(qk, softcap)
                    scores = to_scores(qk, mask, scale, FOLDED)
                    if PACKED:
                        scores = mask_band(
                            scores, start_n, inner_start, inner_stop, queries[:, None] + k_length - q_length,
                            k_length, left, right, key_mask_ptr, SKIP_EMPTY,
                        )  # fmt: skip
                    elif LOOP % 2:
                        scores = mask_edge(scores, queries[:, None], keys, n_keys, CAUSAL)
                    p = to_probs(scores, lse_hi[:, None], lse_lo[:, None], exp2_scale, FOLDED)
                    ds = p * (dot(dy, tl.trans(v), None, TF32) - delta[:, None])
                    if LOOP < 2:
                        delta_error += tl.sum(ds, 1)
                    elif softcap is not None:
                        ds *= slope
                    if LOOP >= 2 and dmask_ptr is not None:
                        width = known_multiple(n_keys, MASK_VECTOR)
                        dmask_offs = (batch_head * n_queries + queries[:, None]) * width + keys
                        tl.store(dmask_ptr + dmask_offs, ds, in_bounds[:, None] & (keys < width))
                    if LOOP >= 2 and dq_ptr is not None:
                        dq = _dot_ds(dq, ds, k, TF32, REFINES)
            if (0 if PACKED else 1) == LOOP:
                if sinks_ptr is not None:
                    delta_error -= p_sink * delta
                delta += tl.where(in_bounds, finite_part(delta_error), 0.0)
        tl.store(row_stats, delta, queries < n_stats)
        if dsinks_ptr is not None:
            tl.store(dsinks_ptr + head * n_queries + first_token + queries, -p_sink * delta, in_bounds)
        if dq_ptr is not None:
            dq_offs = row_starts(batch, head, queries, dq_batch_stride, dq_head_stride, dq_row_stride, VECTOR)
            store_rows(dq_ptr + dq_offs, in_bounds, dq * scale, HEAD_DIM_K)


@triton.jit(do_not_specialize=VARYING)
def attention_backward_dkdv(
    dy_source: tl.tensor, q_source: tl.tensor, k_source: tl.tensor, v_source: tl.tensor, mask_ptr: tl.tensor,
    bounds_ptr: tl.tensor, row_stats_source: tl.tensor, dk_ptr: tl.tensor, dv_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    n_tiles: tl.tensor, n_batch_heads: tl.tensor, n_heads: tl.tensor, n_queries: tl.tensor, n_keys: tl.tensor,
    n_padded: tl.tensor, section: tl.tensor, n_q_splits: tl.tensor, scale: tl.tensor, exp2_scale: tl.tensor,
    softcap: tl.tensor, left: tl.tensor, right: tl.tensor,
    dy_batch_stride: tl.tensor, dy_head_stride: tl.tensor, dy_row_stride: tl.tensor,
    q_batch_stride: tl.tensor, q_head_stride: tl.tensor, q_row_stride: tl.tensor,
    k_batch_stride: tl.tensor, k_head_stride: tl.tensor, k_row_stride: tl.tensor,
    v_batch_stride: tl.tensor, v_head_stride: tl.tensor, v_row_stride: tl.tensor,
    dk_batch_stride: tl.tensor, dk_head_stride: tl.tensor, dk_row_stride: tl.tensor,
    dv_batch_stride: tl.tensor, dv_head_stride: tl.tensor, dv_row_stride: tl.tensor,
    n_inner: tl.tensor, mask_outer_stride: tl.tensor, mask_inner_stride: tl.tensor,
    mask_head_stride: tl.tensor, mask_row_stride: tl.tensor, mask_key_stride: tl.tensor,
    CAUSAL: tl.constexpr, FOLDED: tl.constexpr, TF32: tl.constexpr, GROUP: tl.constexpr,
    BY_QUERY: tl.constexpr, BY_KEY: tl.constexpr, MASK_VECTOR: tl.constexpr,
    HEAD_DIM_K: tl.constexpr, HEAD_DIM_V: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
    REFINES: tl.constexpr, SKIP_EMPTY: tl.constexpr, MASK_TAIL: tl.constexpr,
) -> None:  # fmt: skip
    """dK and dV. The tiles are [keys, queries], so that `p` and `ds` enter the dots untransposed.

    A key past the end is not stored. A query past the end has probability 0 unless its zeros meet an infinite
    key, so it is masked: in the masked loop, or with `MASK_TAIL` at every step where there is no such loop.
    Where several programs split a tile's steps, each writes its own batch of partial gradients.
    """
    PACKED: tl.constexpr = tiles_ptr is not None
    TILES_MASK: tl.constexpr = mask_ptr is not None and not PACKED
    N_LOOPS: tl.constexpr = 2 if not PACKED and (CAUSAL or bounds_ptr is not None) else 1
    n_blocks, n_kv_heads = tl.cdiv(n_keys, BLOCK_M), n_heads // GROUP
    for trip in range(count_trips(tiles_ptr, n_tiles, n_kv_heads * n_q_splits, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        tile, split = tile // n_q_splits, tile % n_q_splits
        if PACKED:
            entry = find_entry(tiles_ptr, tile, n_kv_heads)
            kv_head, start_m, batch, k_length, q_batch, q_length = locate_in_sequence(
                entry, tile, n_kv_heads, section, True, BLOCK_M
            )
            batch_head, first_stat = kv_head, stats_start(entry)
        else:
            batch_head, block = locate_tile(tile, n_batch_heads, n_blocks, section)
            batch, kv_head, start_m = batch_head // n_kv_heads, batch_head % n_kv_heads, block * BLOCK_M
            q_batch, q_length, k_length, first_stat = batch, n_queries, n_keys, 0
        keys = start_m + tl.arange(0, BLOCK_M)
        in_bounds = keys < k_length
        k = read_rows(
            k_source, batch, kv_head, start_m, k_length,
            k_batch_stride, k_head_stride, k_row_stride, BLOCK_M, HEAD_DIM_K, BLOCK_K, VECTOR,
        )  # fmt: skip
        v = read_rows(
            v_source, batch, kv_head, start_m, k_length,
            v_batch_stride, v_head_stride, v_row_stride, BLOCK_M, HEAD_DIM_V, BLOCK_V, VECTOR,
        )  # fmt: skip

        dk, dv = tl.zeros([BLOCK_M, BLOCK_K], tl.float32), tl.zeros([BLOCK_M, BLOCK_V], tl.float32)
        start, stop = tl.zeros_like(start_m), n_padded.to(INDEX)
        full_start, full_stop = start, stop
        if PACKED:
            start, inner_start, inner_stop, stop = sequence_bounds(
                entry, start_m, k_length, q_length, right, left, False, BLOCK_M
            )
            full_start, full_stop = tl.zeros_like(start), stop + BLOCK_N
            if mask_ptr is not None:
                is_visible = tl.load(mask_ptr + batch + keys, in_bounds, 0) != 0
                stop *= tl.max(is_visible.to(tl.int32), 0)
        elif CAUSAL:
            start, full_start = start_m, start_m + BLOCK_M - 1
        if bounds_ptr is not None:
            start, full_start, full_stop, stop = load_mask_bounds(
                bounds_ptr, batch, keys, n_keys, n_inner, mask_outer_stride, mask_inner_stride
            )
        if N_LOOPS == 2:
            full_stop = tl.minimum(full_stop, q_length)
        start, full_start, full_stop, stop = bounds_in_steps(start, full_start, full_stop, stop, BLOCK_N)
        for MASKED in tl.static_range(N_LOOPS):
            n_steps = GROUP * count_steps(start, full_start, full_stop, stop, MASKED)
            if n_steps > split if SKIP_EMPTY else True:
                for index in range(split, n_steps, n_q_splits):
                    start_n = step_start(index // GROUP, start, full_start, full_stop, MASKED, BLOCK_N)
                    head, q_batch_head = kv_head * GROUP + index % GROUP, batch_head * GROUP + index % GROUP
                    queries = start_n + tl.arange(0, BLOCK_N)[None, :]
                    q = read_rows(
                        q_source, q_batch, head, start_n, q_length,
                        q_batch_stride, q_head_stride, q_row_stride, BLOCK_N, HEAD_DIM_K, BLOCK_K, VECTOR,
                    )  # fmt: skip
                    dy = read_rows(
                        dy_source, q_batch, head, start_n, q_length,
                        dy_batch_stride, dy_head_stride, dy_row_stride, BLOCK_N, HEAD_DIM_V, BLOCK_V, VECTOR,
                    )  # fmt: skip
                    mask_offs = mask_start(
                        batch, head, n_inner, mask_outer_stride, mask_inner_stride, mask_head_stride
                    )
                    mask = load_mask(
                        mask_ptr, mask_offs,
                        queries * known_multiple(mask_row_stride, MASK_VECTOR), queries < n_queries,
                        keys[:, None], n_keys, mask_key_stride, BY_QUERY, BY_KEY, MASK_VECTOR,
                    ) if TILES_MASK and (MASKED or bounds_ptr is None) else None  # fmt: skip
                    first = first_stat + start_n
                    is_query = queries < q_length if PACKED else None
                    lse_hi = _read_row_stat(
                        row_stats_source, q_batch_head, 1, first, n_padded, is_query, PACKED, BLOCK_N
                    )
                    lse_lo = lse_hi if FOLDED else _read_row_stat(
                        row_stats_source, q_batch_head, 2, first, n_padded, is_query, PACKED, BLOCK_N
                    )  # fmt: skip
                    qk = dot(k, tl.trans(q), None, TF32)
                    if softcap is not None:
                        qk, slope = cap(qk, softcap)
                    scores = to_scores(qk, mask, scale, FOLDED)
                    if PACKED:
                        scores = mask_band(
                            scores, start_n, inner_start, inner_stop, keys[:, None] + q_length - k_length,
                            q_length, right, left, None, SKIP_EMPTY,
                        )  # fmt: skip
                    elif MASKED and CAUSAL:
                        last = tl.where(queries < n_queries, queries, -1)
                        scores = tl.where(keys[:, None] <= last, scores, -float("inf"))
                    elif MASKED or MASK_TAIL:
                        scores = tl.where(queries < n_queries, scores, -float("inf"))
                    p = to_probs(scores, lse_hi, lse_lo, exp2_scale, FOLDED)
                    # The dots that only accumulate come last, so that they overlap.
                    if dk_ptr is not None:
                        delta = _read_row_stat(
                            row_stats_source, q_batch_head, 0, first, n_padded, is_query, PACKED, BLOCK_N
                        )
                        ds = p * (dot(v, tl.trans(dy), None, TF32) - delta)
                        if softcap is not None:
                            ds *= slope
                        ds = ds if REFINES else ds.to(q.dtype)
                    if dv_ptr is not None:
                        dv = dot(p.to(dy.dtype), dy, dv, TF32)
                    if dk_ptr is not None:
                        dk = _dot_ds(dk, ds, q, TF32, REFINES)

        if PACKED and mask_ptr is not None:  # a key's row of the tile affects no other, so no step masks it
            dk, dv = tl.where(is_visible[:, None], dk, 0.0), tl.where(is_visible[:, None], dv, 0.0)
        batch += split * (n_keys if PACKED else n_batch_heads // n_kv_heads)
        if dk_ptr is not None:
            dk_offs = row_starts(batch, kv_head, keys, dk_batch_stride, dk_head_stride, dk_row_stride, VECTOR)
            store_rows(dk_ptr + dk_offs, in_bounds, dk * scale, HEAD_DIM_K)
        if dv_ptr is not None:
            dv_offs = row_starts(batch, kv_head, keys, dv_batch_stride, dv_head_stride, dv_row_stride, VECTOR)
            store_rows(dv_ptr + dv_offs, in_bounds, dv, HEAD_DIM_V)
