"""Two launches, each of which computes the weights again, so that every gradient has one writer.

The first holds queries and steps through the keys. It also leaves each row's `mean`: the weighted mean of its
weights' gradients. The second holds keys, and steps through the queries of every head that shares them.
"""

import triton
import triton.language as tl

from kernport.kernels.attention.addressing import key_range, load_rows, locate_tile, row_starts, store_rows
from kernport.kernels.attention.forward import VARYING
from kernport.kernels.attention.scores import (
    hide_unseen,
    load_mask,
    load_statistics,
    mask_start,
    to_scores,
    to_weights,
)
from kernport.kernels.dots import dot
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile

N_NOTES = tl.constexpr(3)


@triton.jit
def _read_note(
    source: tl.tensor, unit: tl.tensor, note: tl.tensor, first: tl.tensor, n_noted: tl.tensor,
    READ: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The notes are [heads of the whole batch, `N_NOTES`, steps, `BLOCK_N`]."""
    step = first // BLOCK_N
    return READ(source, unit, note, step, step + 1, N_NOTES * n_noted, n_noted, BLOCK_N, 1, BLOCK_N, BLOCK_N, 16)


@triton.jit(do_not_specialize=VARYING)
def query_gradients(
    dy_ptr: tl.tensor, q_ptr: tl.tensor, k_source: tl.tensor, v_source: tl.tensor, mask_ptr: tl.tensor,
    y_ptr: tl.tensor, stats_ptr: tl.tensor, notes_ptr: tl.tensor, dq_ptr: tl.tensor, dmask_ptr: tl.tensor,
    n_tiles: tl.tensor, n_units: tl.tensor, n_heads: tl.tensor, n_queries: tl.tensor, n_keys: tl.tensor,
    n_noted: tl.tensor, section: tl.tensor, group: tl.tensor, scale: tl.tensor, factor: tl.tensor,
    dy_batch_stride: tl.tensor, dy_head_stride: tl.tensor, dy_row_stride: tl.tensor,
    q_batch_stride: tl.tensor, q_head_stride: tl.tensor, q_row_stride: tl.tensor,
    k_batch_stride: tl.tensor, k_head_stride: tl.tensor, k_row_stride: tl.tensor,
    v_batch_stride: tl.tensor, v_head_stride: tl.tensor, v_row_stride: tl.tensor,
    y_batch_stride: tl.tensor, y_head_stride: tl.tensor, y_row_stride: tl.tensor,
    dq_batch_stride: tl.tensor, dq_head_stride: tl.tensor, dq_row_stride: tl.tensor,
    n_inner: tl.tensor, mask_outer_stride: tl.tensor, mask_inner_stride: tl.tensor,
    mask_head_stride: tl.tensor, mask_row_stride: tl.tensor, mask_key_stride: tl.tensor,
    CAUSAL: tl.constexpr, FOLDED: tl.constexpr, TF32: tl.constexpr, READ: tl.constexpr,
    BY_QUERY: tl.constexpr, BY_KEY: tl.constexpr, MASK_VECTOR: tl.constexpr,
    K_WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    n_blocks = tl.cdiv(n_noted, BLOCK_M)
    for turn in range(count_turns(n_tiles, PERSISTENT)):
        unit, block = locate_tile(pick_tile(turn, n_tiles, False, INDEX), n_units, n_blocks, section)
        batch, head, first = unit // n_heads, unit % n_heads, (n_blocks - 1 - block) * BLOCK_M
        queries = first + tl.arange(0, BLOCK_M)
        inside = queries < n_queries
        dy_at = row_starts(batch, head, queries, dy_batch_stride, dy_head_stride, dy_row_stride, VECTOR)
        y_at = row_starts(batch, head, queries, y_batch_stride, y_head_stride, y_row_stride, VECTOR)
        q_at = row_starts(batch, head, queries, q_batch_stride, q_head_stride, q_row_stride, VECTOR)
        dy = load_rows(dy_ptr + dy_at, inside, V_WIDTH, BLOCK_V)
        y = load_rows(y_ptr + y_at, inside, V_WIDTH, BLOCK_V)
        q = load_rows(q_ptr + q_at, inside, K_WIDTH, BLOCK_K)
        levels, logs = load_statistics(stats_ptr, unit, queries, n_queries, FOLDED)
        means = tl.sum(dy.to(tl.float32) * y.to(tl.float32), 1)
        notes = notes_ptr + unit * N_NOTES * n_noted + queries
        tl.store(notes, means, queries < n_noted)
        tl.store(notes + n_noted, levels, queries < n_noted)
        if not FOLDED:
            tl.store(notes + 2 * n_noted, logs, queries < n_noted)

        mask_at = mask_start(batch, head, n_inner, mask_outer_stride, mask_inner_stride, mask_head_stride)
        mask_rows = queries[:, None] * known_multiple(mask_row_stride, MASK_VECTOR)
        dq, start = tl.zeros([BLOCK_M, BLOCK_K], tl.float32), tl.zeros_like(first)
        whole, stop = key_range(start, n_keys.to(INDEX), first, first + BLOCK_M - 1, CAUSAL, BLOCK_N)
        for EDGE in tl.static_range(0 if dq_ptr is None and dmask_ptr is None else 2):
          if (whole if EDGE else start) < (stop if EDGE else whole):
            for step in range(whole if EDGE else start, stop if EDGE else whole, BLOCK_N):
                keys = step + tl.arange(0, BLOCK_N)[None, :].to(INDEX)
                k = READ(
                    k_source, batch, head // group, step, n_keys, k_batch_stride, k_head_stride, k_row_stride,
                    BLOCK_N, K_WIDTH, BLOCK_K, VECTOR,
                )  # fmt: skip
                v = READ(
                    v_source, batch, head // group, step, n_keys, v_batch_stride, v_head_stride, v_row_stride,
                    BLOCK_N, V_WIDTH, BLOCK_V, VECTOR,
                )  # fmt: skip
                mask = None if mask_ptr is None else load_mask(
                    mask_ptr, mask_at, mask_rows, inside[:, None], keys, n_keys, mask_key_stride,
                    BY_QUERY, BY_KEY, MASK_VECTOR,
                )  # fmt: skip
                scores = to_scores(dot(q, tl.trans(k), None, TF32), mask, scale, FOLDED)
                if EDGE:
                    scores = hide_unseen(scores, queries[:, None], keys, n_keys, CAUSAL)
                weights = to_weights(scores, levels[:, None], logs[:, None], factor, FOLDED)
                dscores = weights * (dot(dy, tl.trans(v), None, TF32) - means[:, None])
                if dmask_ptr is not None:
                    width = known_multiple(n_keys, MASK_VECTOR)
                    dmask_at = (unit * n_queries + queries[:, None]) * width + keys
                    tl.store(dmask_ptr + dmask_at, dscores, inside[:, None] & (keys < width))
                if dq_ptr is not None:
                    dq = dot(dscores.to(k.dtype), k, dq, TF32)
        if dq_ptr is not None:
            dq_at = row_starts(batch, head, queries, dq_batch_stride, dq_head_stride, dq_row_stride, VECTOR)
            store_rows(dq_ptr + dq_at, inside, dq * scale, K_WIDTH)


@triton.jit(do_not_specialize=VARYING)
def key_gradients(
    dy_source: tl.tensor, q_source: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, mask_ptr: tl.tensor,
    notes_source: tl.tensor, dk_ptr: tl.tensor, dv_ptr: tl.tensor,
    n_tiles: tl.tensor, n_units: tl.tensor, n_heads: tl.tensor, n_queries: tl.tensor, n_keys: tl.tensor,
    n_noted: tl.tensor, section: tl.tensor, group: tl.tensor, scale: tl.tensor, factor: tl.tensor,
    dy_batch_stride: tl.tensor, dy_head_stride: tl.tensor, dy_row_stride: tl.tensor,
    q_batch_stride: tl.tensor, q_head_stride: tl.tensor, q_row_stride: tl.tensor,
    k_batch_stride: tl.tensor, k_head_stride: tl.tensor, k_row_stride: tl.tensor,
    v_batch_stride: tl.tensor, v_head_stride: tl.tensor, v_row_stride: tl.tensor,
    dk_batch_stride: tl.tensor, dk_head_stride: tl.tensor, dk_row_stride: tl.tensor,
    dv_batch_stride: tl.tensor, dv_head_stride: tl.tensor, dv_row_stride: tl.tensor,
    n_inner: tl.tensor, mask_outer_stride: tl.tensor, mask_inner_stride: tl.tensor,
    mask_head_stride: tl.tensor, mask_row_stride: tl.tensor, mask_key_stride: tl.tensor,
    CAUSAL: tl.constexpr, FOLDED: tl.constexpr, TF32: tl.constexpr, READ: tl.constexpr,
    BY_QUERY: tl.constexpr, BY_KEY: tl.constexpr, MASK_VECTOR: tl.constexpr,
    K_WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr, EARLY: tl.constexpr = False,
) -> None:  # fmt: skip
    """Its tiles are [keys, queries], so that the weights enter the products as they are.

    A query past the end has no weights and a key past the end is not stored, so neither needs hiding.
    """
    n_blocks, n_shared = tl.cdiv(n_keys, BLOCK_M), n_heads // group
    for turn in range(count_turns(n_tiles, PERSISTENT)):
        unit, block = locate_tile(pick_tile(turn, n_tiles, False, INDEX), n_units, n_blocks, section)
        batch, shared, first = unit // n_shared, unit % n_shared, block * BLOCK_M
        keys = first + tl.arange(0, BLOCK_M)
        inside = keys < n_keys
        k_at = row_starts(batch, shared, keys, k_batch_stride, k_head_stride, k_row_stride, VECTOR)
        v_at = row_starts(batch, shared, keys, v_batch_stride, v_head_stride, v_row_stride, VECTOR)
        k, v = load_rows(k_ptr + k_at, inside, K_WIDTH, BLOCK_K), load_rows(v_ptr + v_at, inside, V_WIDTH, BLOCK_V)
        dk, dv = tl.zeros([BLOCK_M, BLOCK_K], tl.float32), tl.zeros([BLOCK_M, BLOCK_V], tl.float32)
        start, stop = tl.zeros_like(first), n_queries.to(INDEX)
        whole = start
        if CAUSAL:
            start, whole = first // BLOCK_N * BLOCK_N, tl.cdiv(first + BLOCK_M, BLOCK_N) * BLOCK_N
        for member in range(group):
            head, q_unit = shared * group + member, unit * group + member
            mask_at = mask_start(batch, head, n_inner, mask_outer_stride, mask_inner_stride, mask_head_stride)
            for BELOW in tl.static_range(0 if CAUSAL else 1, 2):
              if (whole if BELOW else start) < (stop if BELOW else tl.minimum(whole, stop)):
                for step in range(whole if BELOW else start, stop if BELOW else tl.minimum(whole, stop), BLOCK_N):
                    queries = step + tl.arange(0, BLOCK_N)[None, :].to(INDEX)
                    q = READ(
                        q_source, batch, head, step, n_queries, q_batch_stride, q_head_stride, q_row_stride,
                        BLOCK_N, K_WIDTH, BLOCK_K, VECTOR,
                    )  # fmt: skip
                    dy = READ(
                        dy_source, batch, head, step, n_queries, dy_batch_stride, dy_head_stride, dy_row_stride,
                        BLOCK_N, V_WIDTH, BLOCK_V, VECTOR,
                    )  # fmt: skip
                    mask = None if mask_ptr is None else load_mask(
                        mask_ptr, mask_at, queries * known_multiple(mask_row_stride, MASK_VECTOR),
                        queries < n_queries, keys[:, None], n_keys, mask_key_stride, BY_QUERY, BY_KEY, MASK_VECTOR,
                    )  # fmt: skip
                    levels = _read_note(notes_source, q_unit, 1, step, n_noted, READ, BLOCK_N)
                    logs = levels if FOLDED else _read_note(notes_source, q_unit, 2, step, n_noted, READ, BLOCK_N)
                    scores = to_scores(dot(k, tl.trans(q), None, TF32), mask, scale, FOLDED)
                    if EARLY:
                        dweights = dot(v, tl.trans(dy), None, TF32)
                    if not BELOW:
                        scores = hide_unseen(scores, queries, keys[:, None], n_keys, True)
                    weights = to_weights(scores, levels, logs, factor, FOLDED)
                    if dv_ptr is not None:
                        dv = dot(weights.to(dy.dtype), dy, dv, TF32)
                    if dk_ptr is not None:
                        means = _read_note(notes_source, q_unit, 0, step, n_noted, READ, BLOCK_N)
                        if not EARLY:
                            dweights = dot(v, tl.trans(dy), None, TF32)
                        dk = dot((weights * (dweights - means)).to(q.dtype), q, dk, TF32)
        if dk_ptr is not None:
            dk_at = row_starts(batch, shared, keys, dk_batch_stride, dk_head_stride, dk_row_stride, VECTOR)
            store_rows(dk_ptr + dk_at, inside, dk * scale, K_WIDTH)
        if dv_ptr is not None:
            dv_at = row_starts(batch, shared, keys, dv_batch_stride, dv_head_stride, dv_row_stride, VECTOR)
            store_rows(dv_ptr + dv_at, inside, dv, V_WIDTH)
