"""From products to scores to weights. Queries and keys may each lie along either axis of a tile.

Where the scale is `FOLDED` into the exponent's `factor`, a score is the bare product.
"""

import triton
import triton.language as tl

from kernport.kernels.tiles import known_multiple

# As the first peak, it keeps a row that is masked so far from ever subtracting infinity from infinity.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def mask_start(
    batch: tl.tensor, head: tl.tensor, n_inner: tl.tensor,
    outer_stride: tl.tensor, inner_stride: tl.tensor, head_stride: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """A mask has two batch axes, for it may be broadcast along only some of the batch's dims."""
    return batch // n_inner * outer_stride + batch % n_inner * inner_stride + head * head_stride


@triton.jit
def load_mask(
    mask_ptr: tl.tensor, start: tl.tensor, row_offsets: tl.tensor, inside: tl.tensor,
    keys: tl.tensor, n_keys: tl.tensor, key_stride: tl.tensor,
    BY_QUERY: tl.constexpr, BY_KEY: tl.constexpr, VECTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Only along the axes on which it varies."""
    pointers = mask_ptr + known_multiple(start, VECTOR)
    if BY_QUERY and BY_KEY:
        wanted = inside & (keys < known_multiple(n_keys, VECTOR))
        return tl.load(pointers + row_offsets + keys * key_stride, wanted, 0)
    elif BY_KEY:
        return tl.load(pointers + keys * key_stride, keys < known_multiple(n_keys, VECTOR), 0)
    elif BY_QUERY:
        return tl.load(pointers + row_offsets, inside, 0)
    else:
        return tl.load(pointers)


@triton.jit
def to_scores(products: tl.tensor, mask: tl.tensor, scale: tl.tensor, FOLDED: tl.constexpr) -> tl.tensor:
    if mask is None:
        # A bare product could fuse with the peak's subtraction, and round otherwise than that peak did.
        return products if FOLDED else products * scale + 0.0
    elif mask.dtype.is_floating():
        return products * scale + mask.to(tl.float32)
    else:
        return tl.where(mask != 0, products if FOLDED else products * scale, -float("inf"))


@triton.jit
def hide_unseen(
    scores: tl.tensor, queries: tl.tensor, keys: tl.tensor, n_keys: tl.tensor, CAUSAL: tl.constexpr
) -> tl.tensor:
    last = tl.minimum(queries, n_keys - 1) if CAUSAL else n_keys - 1
    return tl.where(keys <= last, scores, -float("inf"))


@triton.jit
def fold_scores(
    scores: tl.tensor, peaks: tl.tensor, totals: tl.tensor, factor: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The step's weights, what the earlier ones shrink by, and the rows' new peaks and totals."""
    raised = tl.maximum(peaks, tl.max(scores, 1))
    weights = tl.exp2((scores - raised[:, None]) * factor)
    decay = tl.exp2((peaks - raised) * factor)
    return weights, decay, raised, totals * decay + tl.sum(weights, 1)


@triton.jit
def normalize(
    sums: tl.tensor, peaks: tl.tensor, totals: tl.tensor, factor: tl.tensor,
    stats_ptr: tl.tensor, units: tl.tensor, queries: tl.tensor, inside: tl.tensor, n_queries: tl.tensor,
    FOLDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The results, which are 0 for a row that saw no key. It stores the statistics, if they are wanted."""
    totals = tl.where(totals == 0, 1.0, totals)
    if stats_ptr is not None:
        logs = tl.log2(totals) / factor
        if FOLDED:
            tl.store(stats_ptr + units * n_queries + queries, peaks + logs, inside)
        else:
            tl.store(stats_ptr + 2 * units * n_queries + queries, peaks, inside)
            tl.store(stats_ptr + (2 * units + 1) * n_queries + queries, logs, inside)
    return sums * (1 / totals)[:, None]


@triton.jit
def load_statistics(
    stats_ptr: tl.tensor, unit: tl.tensor, queries: tl.tensor, n_queries: tl.tensor, FOLDED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Two terms that add up to the logarithm of each row's total. Past the end, no score comes near it."""
    pointers, inside = stats_ptr + (1 if FOLDED else 2) * unit * n_queries + queries, queries < n_queries
    levels = tl.load(pointers, inside, float("inf"))
    if FOLDED:
        return levels, levels
    else:
        return levels, tl.load(pointers + n_queries, inside, 0.0)


@triton.jit
def to_weights(
    scores: tl.tensor, levels: tl.tensor, logs: tl.tensor, factor: tl.tensor, FOLDED: tl.constexpr
) -> tl.tensor:
    return tl.exp2((scores - levels if FOLDED else scores - levels - logs) * factor)
