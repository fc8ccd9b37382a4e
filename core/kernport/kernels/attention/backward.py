"""Two launches, each of which computes the weights again, so that every gradient has one writer.

The first holds queries and steps through the keys. The second holds keys, and steps through the queries of
every head that shares them. The first leaves it notes on each query, padded to whole steps: the weighted
mean of its weights' gradients, and its statistics.
"""

import triton
import triton.language as tl

from kernport.kernels.attention.addressing import load_rows, locate_tile, read_rows, row_starts, store_rows
from kernport.kernels.attention.forward import VARYING
from kernport.kernels.attention.scores import (
    hide_unseen,
    load_mask,
    load_statistics,
    mask_start,
    to_scores,
    to_weights,
)
from kernport.kernels.attention.steps import count_steps, find_step, in_steps
from kernport.kernels.attention.survey import surveyed_bounds
from kernport.kernels.dots import dot
from kernport.kernels.finite import finite_part
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile

N_NOTES = tl.constexpr(3)


@triton.jit
def _read_note(
    source: tl.tensor, unit: tl.tensor, note: tl.tensor, first: tl.tensor, n_noted: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The notes are [heads of the whole batch, `N_NOTES`, steps, `BLOCK_N`]."""
    step = first // BLOCK_N
    return read_rows(
        source, unit, note, step, step + 1, N_NOTES * n_noted, n_noted, BLOCK_N, 1, BLOCK_N, BLOCK_N, 16
    )


@triton.jit
def _add_products(
    sums: tl.tensor, dscores: tl.tensor, rows: tl.tensor, TF32: tl.constexpr, REFINES: tl.constexpr
) -> tl.tensor:
    """The roundings of few terms do not average out, so with `REFINES` they get a product of their own."""
    rounded = dscores.to(rows.dtype)
    sums = dot(rounded, rows, sums, TF32)
    if REFINES and rows.dtype != tl.float32:
        sums = dot(finite_part(dscores - rounded.to(tl.float32)).to(rows.dtype), rows, sums, TF32)
    return sums


@triton.jit(do_not_specialize=VARYING)
def query_gradients(
    dy_source: tl.tensor, q_source: tl.tensor, k_source: tl.tensor, v_source: tl.tensor, mask_ptr: tl.tensor,
    bounds_ptr: tl.tensor, y_ptr: tl.tensor, stats_ptr: tl.tensor,
    notes_ptr: tl.tensor, dq_ptr: tl.tensor, dmask_ptr: tl.tensor,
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
    CAUSAL: tl.constexpr, FOLDED: tl.constexpr, TF32: tl.constexpr,
    BY_QUERY: tl.constexpr, BY_KEY: tl.constexpr, MASK_VECTOR: tl.constexpr,
    K_WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
    REFINES: tl.constexpr, GUARDS: tl.constexpr,
) -> None:  # fmt: skip
    """The means come from the rounded result. Where one key has nearly all the weight, that rounding is as
    large as the scores' gradients. Those add up to 0, so a pass that `REFINES` finds the error as their sum.
    """
    n_blocks = tl.cdiv(n_noted, BLOCK_M)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        unit, block = locate_tile(pick_tile(trip, n_tiles, False, INDEX), n_units, n_blocks, section)
        batch, head, first = unit // n_heads, unit % n_heads, (n_blocks - 1 - block) * BLOCK_M
        queries = first + tl.arange(0, BLOCK_M)
        inside = queries < n_queries
        q = read_rows(
            q_source, batch, head, first, n_queries,
            q_batch_stride, q_head_stride, q_row_stride, BLOCK_M, K_WIDTH, BLOCK_K, VECTOR,
        )  # fmt: skip
        dy = read_rows(
            dy_source, batch, head, first, n_queries,
            dy_batch_stride, dy_head_stride, dy_row_stride, BLOCK_M, V_WIDTH, BLOCK_V, VECTOR,
        )  # fmt: skip
        y_at = row_starts(batch, head, queries, y_batch_stride, y_head_stride, y_row_stride, VECTOR)
        y = load_rows(y_ptr + y_at, inside, V_WIDTH, BLOCK_V)
        levels, logs = load_statistics(stats_ptr, unit, queries, n_queries, FOLDED)
        means = tl.sum(dy.to(tl.float32) * y.to(tl.float32), 1)
        notes = notes_ptr + unit * N_NOTES * n_noted + queries
        tl.store(notes + n_noted, levels, queries < n_noted)
        if not FOLDED:
            tl.store(notes + 2 * n_noted, logs, queries < n_noted)

        mask_at = mask_start(batch, head, n_inner, mask_outer_stride, mask_inner_stride, mask_head_stride)
        mask_rows = queries[:, None] * known_multiple(mask_row_stride, MASK_VECTOR)
        dq = tl.zeros([BLOCK_M, BLOCK_K], tl.float32)
        start, stop = tl.zeros_like(first), n_keys.to(INDEX)
        low, high = start, stop
        if CAUSAL:
            high, stop = tl.minimum(stop, first + 1), tl.minimum(stop, first + BLOCK_M)
        if bounds_ptr is not None:
            start, low, high, stop = surveyed_bounds(
                bounds_ptr, batch, queries, n_queries, n_inner, mask_outer_stride, mask_inner_stride
            )
        start, low, high, stop = in_steps(start, low, high, stop, BLOCK_N)
        # Loops 0 and 1 refine the means, and 2 and 3 make the gradients. The odd ones take the edges.
        shortfall = tl.zeros([BLOCK_M], tl.float32)
        for LOOP in tl.static_range(0 if REFINES else 2, 2 if dq_ptr is None and dmask_ptr is None else 4):
            n_steps = count_steps(start, low, high, stop, LOOP % 2)
            if n_steps > 0 if GUARDS else True:
                for index in range(n_steps):
                    step = find_step(index, start, low, high, LOOP % 2, BLOCK_N)
                    keys = step + tl.arange(0, BLOCK_N)[None, :]
                    k = read_rows(
                        k_source, batch, head // group, step, n_keys,
                        k_batch_stride, k_head_stride, k_row_stride, BLOCK_N, K_WIDTH, BLOCK_K, VECTOR,
                    )  # fmt: skip
                    v = read_rows(
                        v_source, batch, head // group, step, n_keys,
                        v_batch_stride, v_head_stride, v_row_stride, BLOCK_N, V_WIDTH, BLOCK_V, VECTOR,
                    )  # fmt: skip
                    mask = load_mask(
                        mask_ptr, mask_at, mask_rows, inside[:, None], keys, n_keys, mask_key_stride,
                        BY_QUERY, BY_KEY, MASK_VECTOR,
                    ) if mask_ptr is not None and (LOOP % 2 or bounds_ptr is None) else None  # fmt: skip
                    scores = to_scores(dot(q, tl.trans(k), None, TF32), mask, scale, FOLDED)
                    if LOOP % 2:
                        scores = hide_unseen(scores, queries[:, None], keys, n_keys, CAUSAL)
                    weights = to_weights(scores, levels[:, None], logs[:, None], factor, FOLDED)
                    dscores = weights * (dot(dy, tl.trans(v), None, TF32) - means[:, None])
                    if LOOP < 2:
                        shortfall += tl.sum(dscores, 1)
                    if LOOP >= 2 and dmask_ptr is not None:
                        width = known_multiple(n_keys, MASK_VECTOR)
                        dmask_at = (unit * n_queries + queries[:, None]) * width + keys
                        tl.store(dmask_ptr + dmask_at, dscores, inside[:, None] & (keys < width))
                    if LOOP >= 2 and dq_ptr is not None:
                        dq = _add_products(dq, dscores, k, TF32, REFINES)
            if LOOP == 1:
                means += tl.where(inside, finite_part(shortfall), 0.0)
        tl.store(notes, means, queries < n_noted)
        if dq_ptr is not None:
            dq_at = row_starts(batch, head, queries, dq_batch_stride, dq_head_stride, dq_row_stride, VECTOR)
            store_rows(dq_ptr + dq_at, inside, dq * scale, K_WIDTH)


@triton.jit(do_not_specialize=VARYING)
def key_gradients(
    dy_source: tl.tensor, q_source: tl.tensor, k_source: tl.tensor, v_source: tl.tensor, mask_ptr: tl.tensor,
    bounds_ptr: tl.tensor, notes_source: tl.tensor, dk_ptr: tl.tensor, dv_ptr: tl.tensor,
    n_tiles: tl.tensor, n_units: tl.tensor, n_heads: tl.tensor, n_queries: tl.tensor, n_keys: tl.tensor,
    n_noted: tl.tensor, section: tl.tensor, n_shares: tl.tensor, scale: tl.tensor, factor: tl.tensor,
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
    K_WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
    REFINES: tl.constexpr, GUARDS: tl.constexpr, IS_RAGGED: tl.constexpr,
) -> None:  # fmt: skip
    """Its tiles are [keys, queries], so that the weights enter the products as they are.

    A key past the end is not stored. A query past the end has no weights, unless its zeros meet an infinite
    key, so it is hidden. That step counts as an edge. Without edges, every step hides, if any `IS_RAGGED`.
    Where several programs share a tile's steps, each writes a batch of gradients of its own.
    """
    n_blocks, n_shared = tl.cdiv(n_keys, BLOCK_M), n_heads // GROUP
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        unit, block = locate_tile(tile // n_shares, n_units, n_blocks, section)
        batch, shared, first, share = unit // n_shared, unit % n_shared, block * BLOCK_M, tile % n_shares
        keys = first + tl.arange(0, BLOCK_M)
        inside = keys < n_keys
        k = read_rows(
            k_source, batch, shared, first, n_keys,
            k_batch_stride, k_head_stride, k_row_stride, BLOCK_M, K_WIDTH, BLOCK_K, VECTOR,
        )  # fmt: skip
        v = read_rows(
            v_source, batch, shared, first, n_keys,
            v_batch_stride, v_head_stride, v_row_stride, BLOCK_M, V_WIDTH, BLOCK_V, VECTOR,
        )  # fmt: skip

        dk, dv = tl.zeros([BLOCK_M, BLOCK_K], tl.float32), tl.zeros([BLOCK_M, BLOCK_V], tl.float32)
        start, stop = tl.zeros_like(first), n_noted.to(INDEX)
        low, high = start, stop
        if CAUSAL:
            start, low = first, first + BLOCK_M - 1
        if bounds_ptr is not None:
            start, low, high, stop = surveyed_bounds(
                bounds_ptr, batch, keys, n_keys, n_inner, mask_outer_stride, mask_inner_stride
            )
        if CAUSAL or bounds_ptr is not None:
            high = tl.minimum(high, n_queries)
        start, low, high, stop = in_steps(start, low, high, stop, BLOCK_N)
        for EDGE in tl.static_range(2 if CAUSAL or bounds_ptr is not None else 1):
            n_steps = GROUP * count_steps(start, low, high, stop, EDGE)
            if n_steps > share if GUARDS else True:
                for index in range(share, n_steps, n_shares):
                    step = find_step(index // GROUP, start, low, high, EDGE, BLOCK_N)
                    head, q_unit = shared * GROUP + index % GROUP, unit * GROUP + index % GROUP
                    queries = step + tl.arange(0, BLOCK_N)[None, :]
                    q = read_rows(
                        q_source, batch, head, step, n_queries,
                        q_batch_stride, q_head_stride, q_row_stride, BLOCK_N, K_WIDTH, BLOCK_K, VECTOR,
                    )  # fmt: skip
                    dy = read_rows(
                        dy_source, batch, head, step, n_queries,
                        dy_batch_stride, dy_head_stride, dy_row_stride, BLOCK_N, V_WIDTH, BLOCK_V, VECTOR,
                    )  # fmt: skip
                    mask_at = mask_start(
                        batch, head, n_inner, mask_outer_stride, mask_inner_stride, mask_head_stride
                    )
                    mask = load_mask(
                        mask_ptr, mask_at,
                        queries * known_multiple(mask_row_stride, MASK_VECTOR), queries < n_queries,
                        keys[:, None], n_keys, mask_key_stride, BY_QUERY, BY_KEY, MASK_VECTOR,
                    ) if mask_ptr is not None and (EDGE or bounds_ptr is None) else None  # fmt: skip
                    levels = _read_note(notes_source, q_unit, 1, step, n_noted, BLOCK_N)
                    logs = levels if FOLDED else _read_note(notes_source, q_unit, 2, step, n_noted, BLOCK_N)
                    scores = to_scores(dot(k, tl.trans(q), None, TF32), mask, scale, FOLDED)
                    if EDGE and CAUSAL:
                        last = tl.where(queries < n_queries, queries, -1)
                        scores = tl.where(keys[:, None] <= last, scores, -float("inf"))
                    elif EDGE or IS_RAGGED:
                        scores = tl.where(queries < n_queries, scores, -float("inf"))
                    weights = to_weights(scores, levels, logs, factor, FOLDED)
                    # The products that only add to the sums come last, so that they overlap.
                    if dk_ptr is not None:
                        means = _read_note(notes_source, q_unit, 0, step, n_noted, BLOCK_N)
                        dscores = weights * (dot(v, tl.trans(dy), None, TF32) - means)
                        dscores = dscores if REFINES else dscores.to(q.dtype)
                    if dv_ptr is not None:
                        dv = dot(weights.to(dy.dtype), dy, dv, TF32)
                    if dk_ptr is not None:
                        dk = _add_products(dk, dscores, q, TF32, REFINES)

        batch += share * (n_units // n_shared)
        if dk_ptr is not None:
            dk_at = row_starts(batch, shared, keys, dk_batch_stride, dk_head_stride, dk_row_stride, VECTOR)
            store_rows(dk_ptr + dk_at, inside, dk * scale, K_WIDTH)
        if dv_ptr is not None:
            dv_at = row_starts(batch, shared, keys, dv_batch_stride, dv_head_stride, dv_row_stride, VECTOR)
            store_rows(dv_ptr + dv_at, inside, dv, V_WIDTH)
