"""The sweep over a tile of channels: it finds their totals, or writes their results, or both.

With `dy` it is a backward. `GIVEN` statistics do not depend on `x`, as in evaluation.
"""

import triton
import triton.language as tl

from kernport.kernels.batch_norm.finishing import store_pair, update_running
from kernport.kernels.batch_norm.steps import (
    as_uniform,
    load_or,
    load_terms,
    locate_channels,
    locate_terms,
    offsets,
    store_terms,
)
from kernport.kernels.batch_norm.totals import (
    channel_totals,
    is_near_zero,
    joined,
    lane_sums,
    load_parts,
    no_sums,
    pooled,
    store_part,
)
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile

FIRST_LAP = tl.constexpr(8)
LONGEST_LAP = tl.constexpr(64)


@triton.jit
def _lap_start(lap: tl.tensor, MOMENTS: tl.constexpr) -> tl.tensor:
    """Each lap starts its sums anew, so that none grows to swallow its terms' bits.

    Moments are summed about the mean so far, from the first step on. No lap makes the steps over eight times
    as many, so whatever their order, a variance loses at most three bits to cancellation.
    """
    if MOMENTS:
        return tl.where(lap == 0, 1, tl.where(lap == 1, FIRST_LAP, (lap - 1) * LONGEST_LAP))
    else:
        return lap * LONGEST_LAP


@triton.jit
def _result(
    x: tl.tensor, dy: tl.tensor, mean: tl.tensor, gain: tl.tensor, level: tl.tensor, along: tl.tensor,
    BACKWARD: tl.constexpr, GIVEN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`level` is the bias, or the mean of `dy`. `along` is how much of `x - mean` there is in `dy`."""
    if not BACKWARD:
        return (x - mean) * gain + level
    elif GIVEN:
        return dy * gain
    else:
        return (dy - level - (x - mean) * along) * gain


@triton.jit(do_not_specialize=["n_tiles", "n_steps", "n_shares", "n_parts", "n_laps", "n_rows", "reciprocal"])
def sweep(
    x_ptr: tl.tensor, dy_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor,
    mean_ptr: tl.tensor, variance_ptr: tl.tensor, running_mean_ptr: tl.tensor, running_var_ptr: tl.tensor,
    out_ptr: tl.tensor, first_ptr: tl.tensor, second_ptr: tl.tensor, parts_ptr: tl.tensor,
    n_tiles: tl.tensor, n_steps: tl.tensor, n_shares: tl.tensor, n_parts: tl.tensor, n_laps: tl.tensor,
    n_channels: tl.tensor, n_rows: tl.tensor, width: tl.tensor, reciprocal: tl.tensor,
    x_group: tl.tensor, x_channel: tl.tensor, x_row: tl.tensor, x_col: tl.tensor,
    dy_group: tl.tensor, dy_channel: tl.tensor, dy_row: tl.tensor, dy_col: tl.tensor,
    out_group: tl.tensor, out_channel: tl.tensor, out_row: tl.tensor, out_col: tl.tensor,
    running_mean_stride: tl.tensor, running_var_stride: tl.tensor,
    eps: tl.tensor, divisor: tl.tensor, momentum: tl.tensor, bessel: tl.tensor,
    CENTERS: tl.constexpr, MOMENTS: tl.constexpr, GIVEN: tl.constexpr, FOLDS: tl.constexpr,
    ONE_STEP: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_PARTS: tl.constexpr,
    DEPTH: tl.constexpr, AXIS: tl.constexpr, WRAPS: tl.constexpr, LONE: tl.constexpr, VECTOR: tl.constexpr,
    CHANNEL_VECTOR: tl.constexpr, COL_VECTOR: tl.constexpr, CACHE_HINTS: tl.constexpr,
    IN_LAPS: tl.constexpr, STAGES: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """`n_shares` programs take a tile's steps in turn. One that `FOLDS` leaves its totals among the parts, if
    there are any, and another starts from those. `x_group` to `out_col` are strides.

    `first` and `second` get the mean and the variance, or the gradients of the bias and the weight.
    """
    BACKWARD: tl.constexpr = dy_ptr is not None
    HAS_PARTS: tl.constexpr = parts_ptr is not None
    LOOPS: tl.constexpr = FOLDS and not ONE_STEP
    WRITES_AS_IT_FOLDS: tl.constexpr = (LOOPS and GIVEN) and out_ptr is not None
    LAST_READ: tl.constexpr = "evict_first" if CACHE_HINTS else ""
    FIRST_READ: tl.constexpr = LAST_READ if ONE_STEP else ""
    n_channels, width = known_multiple(n_channels, CHANNEL_VECTOR), known_multiple(width, COL_VECTOR)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, HAS_PARTS and not FOLDS, INDEX)
        rest, channels = locate_channels(tile, n_channels, BLOCK_CHANNELS, AXIS)
        group, share, in_use = rest // n_shares, rest % n_shares, channels < n_channels
        x_at = offsets(group, channels, x_group, x_channel, VECTOR)
        dy_at = offsets(group, channels, dy_group, dy_channel, VECTOR)
        out_at = offsets(group, channels, out_group, out_channel, VECTOR)
        own_steps, at = (n_steps - 1 - share) // n_shares + 1, group * n_channels + channels
        if ONE_STEP or (FOLDS and MOMENTS):
            rows, cols, inside, taken = locate_terms(share, n_rows, width, reciprocal, BLOCK_N, AXIS, WRAPS)
            x = load_terms(x_ptr, x_at, x_row, x_col, rows, cols, inside & in_use, VECTOR, FIRST_READ)
            dy = load_terms(dy_ptr, dy_at, dy_row, dy_col, rows, cols, inside & in_use, VECTOR, FIRST_READ)
        mean = load_or(mean_ptr, at, in_use, 0.0, LONE)
        variance = load_or(variance_ptr, at, in_use, 1.0, LONE)
        scale = load_or(weight_ptr, channels, in_use, 1.0, LONE)
        level = load_or(bias_ptr, channels, in_use, 0.0, LONE)

        count, first, second = 0.0, tl.zeros_like(mean), tl.zeros_like(mean)
        if FOLDS and (ONE_STEP or MOMENTS):
            count = taken.to(tl.float32)
            if MOMENTS:
                mean = tl.sum(x, AXIS, keep_dims=True) / count
            first, second = lane_sums(x, dy, mean, inside, BACKWARD, AXIS, 1)
            first, second = channel_totals(count, first, second, mean, MOMENTS, AXIS)
            if MOMENTS:
                first = tl.where(is_near_zero(count, mean, second), mean, first)
        if LOOPS:
            for lap in range(n_laps if IN_LAPS else 1):
                # Not carried from lap to lap: Triton 3.6 drops a carried value that only bounds a loop.
                done = tl.cast(_lap_start(lap, MOMENTS) if IN_LAPS else 0, INDEX)
                stop = tl.minimum(_lap_start(lap + 1, MOMENTS), own_steps) if IN_LAPS else own_steps
                pivot = tl.where(is_near_zero(count, first, second), 0.0, first) if MOMENTS else mean
                added = tl.cast(0, INDEX)
                firsts, seconds = no_sums(BLOCK_CHANNELS, BLOCK_N // DEPTH, AXIS)
                for ahead in tl.range(done, stop, num_stages=STAGES):
                    rows, cols, inside, taken = locate_terms(
                        share + ahead * n_shares, n_rows, width, reciprocal, BLOCK_N, AXIS, WRAPS
                    )
                    mask = inside & in_use
                    x = load_terms(x_ptr, x_at, x_row, x_col, rows, cols, mask, VECTOR, FIRST_READ)
                    dy = load_terms(dy_ptr, dy_at, dy_row, dy_col, rows, cols, mask, VECTOR, FIRST_READ)
                    terms, products = lane_sums(x, dy, pivot, inside, BACKWARD, AXIS, DEPTH)
                    added, firsts, seconds = added + taken, firsts + terms, seconds + products
                    if WRITES_AS_IT_FOLDS:
                        dx = dy * (scale / tl.sqrt(variance + eps))
                        store_terms(out_ptr, out_at, out_row, out_col, rows, cols, mask, dx, VECTOR)
                more = added.to(tl.float32)
                new_first, new_second = channel_totals(more, firsts, seconds, pivot, MOMENTS, AXIS)
                count, first, second = joined(count, first, second, more, new_first, new_second, MOMENTS)
        if HAS_PARTS and not FOLDS:
            counts, first, second = load_parts(
                parts_ptr, group, channels, 0, n_channels, n_parts, MOMENTS, AXIS, BLOCK_PARTS
            )
            if BLOCK_PARTS > 1:
                count, first, second = pooled(counts, first, second, MOMENTS, AXIS)
                first, second = as_uniform(first), as_uniform(second)

        if not (BACKWARD or GIVEN):
            mean, variance = first if CENTERS else mean, second / divisor
        factor = 1.0 / tl.sqrt(variance + eps)
        if out_ptr is not None and not WRITES_AS_IT_FOLDS:
            gain, along = scale * factor, second * factor / divisor * factor
            if BACKWARD and CENTERS:
                level = first / divisor
            # Last step first, because that is still in the cache.
            for back in tl.range(1 if ONE_STEP else own_steps, num_stages=STAGES):
                if not ONE_STEP:
                    step = share + (own_steps - 1 - back) * n_shares
                    rows, cols, inside, taken = locate_terms(
                        step, n_rows, width, reciprocal, BLOCK_N, AXIS, WRAPS
                    )
                    x = load_terms(x_ptr, x_at, x_row, x_col, rows, cols, inside & in_use, VECTOR, LAST_READ)
                    dy = load_terms(
                        dy_ptr, dy_at, dy_row, dy_col, rows, cols, inside & in_use, VECTOR, LAST_READ
                    )
                out = _result(x, dy, mean, gain, level, along, BACKWARD, GIVEN)
                store_terms(out_ptr, out_at, out_row, out_col, rows, cols, inside & in_use, out, VECTOR)

        # After the writes, which need not wait for the running statistics to load.
        if HAS_PARTS and FOLDS:
            store_part(
                parts_ptr, count, first, second, group, channels, share, n_channels, n_parts, MOMENTS, AXIS
            )
        elif share == 0:
            if BACKWARD:
                store_pair(first_ptr, second_ptr, at, first, second * factor, in_use)
            else:
                store_pair(first_ptr, second_ptr, at, mean, variance, in_use)
                update_running(
                    running_mean_ptr, running_var_ptr, running_mean_stride, running_var_stride, channels,
                    in_use, mean, variance * bessel, momentum,
                )  # fmt: skip
