"""From QK^T to scores to probabilities. Queries and keys may each lie along either axis of a tile.

Where the softmax scale is `FOLDED` into `exp2_scale`, a score is the unscaled dot product.
"""

import triton
import triton.language as tl

from kernport.kernels.elementary import tanh
from kernport.kernels.tiles import known_multiple

# The initial row max. Unlike -inf, it keeps a row that is fully masked so far from computing inf - inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def mask_start(
    batch: tl.tensor, head: tl.tensor, n_inner: tl.tensor,
    outer_stride: tl.tensor, inner_stride: tl.tensor, head_stride: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """A mask has two batch axes, because it may be broadcast along only some of the batch dims."""
    return batch // n_inner * outer_stride + batch % n_inner * inner_stride + head * head_stride


@triton.jit
def load_mask(
    mask_ptr: tl.tensor, start: tl.tensor, row_offsets: tl.tensor, in_bounds: tl.tensor,
    keys: tl.tensor, n_keys: tl.tensor, key_stride: tl.tensor,
    BY_QUERY: tl.constexpr, BY_KEY: tl.constexpr, VECTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads the mask only along the axes on which it varies."""
    pointers = mask_ptr + known_multiple(start, VECTOR)
    if BY_QUERY and BY_KEY:
        mask = in_bounds & (keys < known_multiple(n_keys, VECTOR))
        return tl.load(pointers + row_offsets + keys * key_stride, mask, 0)
    elif BY_KEY:
        return tl.load(pointers + keys * key_stride, keys < known_multiple(n_keys, VECTOR), 0)
    elif BY_QUERY:
        return tl.load(pointers + row_offsets, in_bounds, 0)
    else:
        return tl.load(pointers)


@triton.jit
def cap(qk: tl.tensor, softcap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The capped dot products, and the cap's slope at each. `softcap` is unscaled, as they are."""
    ratio = tanh(qk * (1.0 / softcap))
    return softcap * ratio, 1.0 - ratio * ratio


@triton.jit
def to_scores(qk: tl.tensor, mask: tl.tensor, scale: tl.tensor, FOLDED: tl.constexpr) -> tl.tensor:
    if mask is None:
        # Without the + 0.0, scaling could fuse with subtracting the max, and round unlike the max did.
        return qk if FOLDED else qk * scale + 0.0
    elif mask.dtype.is_floating():
        return qk * scale + mask.to(tl.float32)
    else:
        return tl.where(mask != 0, qk if FOLDED else qk * scale, -float("inf"))


@triton.jit
def mask_edge(
    scores: tl.tensor, queries: tl.tensor, keys: tl.tensor, n_keys: tl.tensor, CAUSAL: tl.constexpr
) -> tl.tensor:
    """Masks out the keys past the end, and those above the causal diagonal."""
    last = tl.minimum(queries, n_keys - 1) if CAUSAL else n_keys - 1
    return tl.where(keys <= last, scores, -float("inf"))


@triton.jit
def mask_band(
    scores: tl.tensor, first: tl.tensor, inner_start: tl.tensor, inner_stop: tl.tensor,
    diagonals: tl.tensor, n_rows: tl.tensor, before: tl.tensor, after: tl.tensor, mask_ptr: tl.tensor,
    BRANCHES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Masks out the streamed rows that are past the end, further from a held row's diagonal, or hidden.

    The step starts at row `first`. If it lies within the inner bounds, there are none.
    """
    if (first < inner_start) | (first + scores.shape[1] > inner_stop) if BRANCHES else True:
        rows = first + tl.arange(0, scores.shape[1])[None, :]
        is_seen = rows <= (n_rows - 1 if after is None else tl.minimum(diagonals + after, n_rows - 1))
        if before is not None:
            is_seen = is_seen & (rows >= diagonals - before)
        if mask_ptr is not None:
            is_seen = is_seen & (tl.load(mask_ptr + rows, rows < n_rows, 0) != 0)
        scores = tl.where(is_seen, scores, -float("inf"))
    return scores


@triton.jit
def load_sink(sinks_ptr: tl.tensor, head: tl.tensor, scale: tl.tensor, FOLDED: tl.constexpr) -> tl.tensor:
    """As the score of one more key, whose value is zero."""
    sink = tl.load(sinks_ptr + head).to(tl.float32)
    return sink / scale if FOLDED else sink


@triton.jit
def online_softmax_update(
    scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, exp2_scale: tl.tensor
) -> tuple[tl.tensor, ...]:
    """One online softmax step: unnormalized probabilities, the accumulator's rescale, and new max and sum."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    p = tl.exp2((scores - new_max[:, None]) * exp2_scale)
    alpha = tl.exp2((row_max - new_max) * exp2_scale)
    return p, alpha, new_max, row_sum * alpha + tl.sum(p, 1)


@triton.jit
def normalize(
    acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, exp2_scale: tl.tensor,
    stats_ptr: tl.tensor, batch_heads: tl.tensor, queries: tl.tensor, in_bounds: tl.tensor,
    n_queries: tl.tensor, FOLDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The output, which is 0 for a fully masked row. Also stores the LSE, if `stats_ptr` is given."""
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    if stats_ptr is not None:
        lse_lo = tl.log2(row_sum) / exp2_scale
        if FOLDED:
            tl.store(stats_ptr + batch_heads * n_queries + queries, row_max + lse_lo, in_bounds)
        else:
            tl.store(stats_ptr + 2 * batch_heads * n_queries + queries, row_max, in_bounds)
            tl.store(stats_ptr + (2 * batch_heads + 1) * n_queries + queries, lse_lo, in_bounds)
    return acc * (1 / row_sum)[:, None]


@triton.jit
def load_lse(
    stats_ptr: tl.tensor,
    batch_head: tl.tensor,
    queries: tl.tensor,
    n_queries: tl.tensor,
    stride: tl.tensor,
    FOLDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The LSE in two terms: the row max, and the log of the row sum. With `FOLDED`, both are the whole LSE.

    It is infinite for queries past the end, so their probabilities are 0.
    """
    pointers, in_bounds = (
        stats_ptr + (1 if FOLDED else 2) * batch_head * stride + queries,
        queries < n_queries,
    )
    lse_hi = tl.load(pointers, in_bounds, float("inf"))
    if FOLDED:
        return lse_hi, lse_hi
    else:
        return lse_hi, tl.load(pointers + stride, in_bounds, 0.0)


@triton.jit
def to_probs(
    scores: tl.tensor, lse_hi: tl.tensor, lse_lo: tl.tensor, exp2_scale: tl.tensor, FOLDED: tl.constexpr
) -> tl.tensor:
    return tl.exp2((scores - lse_hi if FOLDED else scores - lse_hi - lse_lo) * exp2_scale)
