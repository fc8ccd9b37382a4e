"""The main kernel: for a tile of channels, it reduces their statistics, normalizes, or does both.

With `dy` it is the backward. `GIVEN` statistics do not depend on `x`, as in eval mode.
"""

import triton
import triton.language as tl

from kernport.kernels.batch_norm.addressing import (
    as_uniform,
    load_or_default,
    load_step,
    locate_channels,
    locate_step,
    pair_offsets,
    store_step,
)
from kernport.kernels.batch_norm.epilogue import store_stats, update_running
from kernport.kernels.batch_norm.statistics import (
    channel_stats,
    is_near_zero,
    lane_sums,
    load_partials,
    merge_lanes,
    merge_stats,
    store_partial,
    zero_accumulators,
)
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile

FIRST_CHUNK = tl.constexpr(8)
MAX_CHUNK = tl.constexpr(64)


@triton.jit
def _chunk_start(chunk: tl.tensor, MOMENTS: tl.constexpr) -> tl.tensor:
    """Blocked summation: each chunk of steps restarts its sums, so that none grows to swallow its addends.

    Moments are summed about the mean so far, starting with the first step's. No chunk multiplies the number
    of steps by more than eight, so in any order of the data a variance loses at most three bits to
    cancellation.
    """
    if MOMENTS:
        return tl.where(chunk == 0, 1, tl.where(chunk == 1, FIRST_CHUNK, (chunk - 1) * MAX_CHUNK))
    else:
        return chunk * MAX_CHUNK


@triton.jit
def _output_or_dx(
    x: tl.tensor, dy: tl.tensor, mean: tl.tensor, gain: tl.tensor, shift: tl.tensor, projection: tl.tensor,
    BACKWARD: tl.constexpr, GIVEN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`shift` is the bias, or the mean of `dy`. `projection` is `dy`'s coefficient along `x - mean`."""
    if not BACKWARD:
        return (x - mean) * gain + shift
    elif GIVEN:
        return dy * gain
    else:
        return (dy - shift - (x - mean) * projection) * gain


@triton.jit(
    do_not_specialize=["n_tiles", "n_steps", "n_splits", "n_partials", "n_chunks", "n_rows", "reciprocal"]
)
def normalize(
    x_ptr: tl.tensor, dy_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor,
    mean_ptr: tl.tensor, variance_ptr: tl.tensor, running_mean_ptr: tl.tensor, running_var_ptr: tl.tensor,
    out_ptr: tl.tensor, first_ptr: tl.tensor, second_ptr: tl.tensor, partials_ptr: tl.tensor,
    n_tiles: tl.tensor, n_steps: tl.tensor, n_splits: tl.tensor, n_partials: tl.tensor, n_chunks: tl.tensor,
    n_channels: tl.tensor, n_rows: tl.tensor, width: tl.tensor, reciprocal: tl.tensor,
    x_group: tl.tensor, x_channel: tl.tensor, x_row: tl.tensor, x_col: tl.tensor,
    dy_group: tl.tensor, dy_channel: tl.tensor, dy_row: tl.tensor, dy_col: tl.tensor,
    out_group: tl.tensor, out_channel: tl.tensor, out_row: tl.tensor, out_col: tl.tensor,
    running_mean_stride: tl.tensor, running_var_stride: tl.tensor,
    eps: tl.tensor, divisor: tl.tensor, momentum: tl.tensor, bessel: tl.tensor,
    CENTERS: tl.constexpr, MOMENTS: tl.constexpr, GIVEN: tl.constexpr, REDUCES: tl.constexpr,
    ONE_STEP: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_PARTIALS: tl.constexpr,
    DEPTH: tl.constexpr, AXIS: tl.constexpr, WRAPS: tl.constexpr, ONE_CHANNEL: tl.constexpr,
    VECTOR: tl.constexpr, CHANNEL_VECTOR: tl.constexpr, COL_VECTOR: tl.constexpr, CACHE_HINTS: tl.constexpr,
    BLOCKED_SUM: tl.constexpr, STAGES: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """`n_splits` programs interleave a tile's steps. `x_group` to `out_col` are strides.

    With `partials_ptr`, a launch that `REDUCES` stores its partials there, and any other starts from them.
    `first_ptr` and `second_ptr` get the mean and the variance, or dbias and dweight.
    """
    BACKWARD: tl.constexpr = dy_ptr is not None
    HAS_PARTIALS: tl.constexpr = partials_ptr is not None
    LOOPS: tl.constexpr = REDUCES and not ONE_STEP
    FUSES_DX: tl.constexpr = (LOOPS and GIVEN) and out_ptr is not None
    LAST_READ: tl.constexpr = "evict_first" if CACHE_HINTS else ""
    FIRST_READ: tl.constexpr = LAST_READ if ONE_STEP else ""
    n_channels, width = known_multiple(n_channels, CHANNEL_VECTOR), known_multiple(width, COL_VECTOR)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, HAS_PARTIALS and not REDUCES, INDEX)
        rest, channels = locate_channels(tile, n_channels, BLOCK_CHANNELS, AXIS)
        group, split, c_mask = rest // n_splits, rest % n_splits, channels < n_channels
        x_base = pair_offsets(group, channels, x_group, x_channel, VECTOR)
        dy_base = pair_offsets(group, channels, dy_group, dy_channel, VECTOR)
        out_base = pair_offsets(group, channels, out_group, out_channel, VECTOR)
        own_steps, stat_offsets = (n_steps - 1 - split) // n_splits + 1, group * n_channels + channels
        if ONE_STEP or (REDUCES and MOMENTS):
            rows, cols, n_mask, n_valid = locate_step(split, n_rows, width, reciprocal, BLOCK_N, AXIS, WRAPS)
            x = load_step(x_ptr, x_base, x_row, x_col, rows, cols, n_mask & c_mask, VECTOR, FIRST_READ)
            dy = load_step(dy_ptr, dy_base, dy_row, dy_col, rows, cols, n_mask & c_mask, VECTOR, FIRST_READ)
        mean = load_or_default(mean_ptr, stat_offsets, c_mask, 0.0, ONE_CHANNEL)
        variance = load_or_default(variance_ptr, stat_offsets, c_mask, 1.0, ONE_CHANNEL)
        weight = load_or_default(weight_ptr, channels, c_mask, 1.0, ONE_CHANNEL)
        shift = load_or_default(bias_ptr, channels, c_mask, 0.0, ONE_CHANNEL)

        count, stat0, stat1 = 0.0, tl.zeros_like(mean), tl.zeros_like(mean)
        if REDUCES and (ONE_STEP or MOMENTS):
            count = n_valid.to(tl.float32)
            if MOMENTS:
                mean = tl.sum(x, AXIS, keep_dims=True) / count
            stat0, stat1 = lane_sums(x, dy, mean, n_mask, BACKWARD, AXIS, 1)
            stat0, stat1 = channel_stats(count, stat0, stat1, mean, MOMENTS, AXIS)
            if MOMENTS:
                stat0 = tl.where(is_near_zero(count, mean, stat1), mean, stat0)
        if LOOPS:
            for chunk in range(n_chunks if BLOCKED_SUM else 1):
                # Not loop-carried: Triton 3.6 drops a carried value that only bounds an inner loop.
                start = tl.cast(_chunk_start(chunk, MOMENTS) if BLOCKED_SUM else 0, INDEX)
                stop = tl.minimum(_chunk_start(chunk + 1, MOMENTS), own_steps) if BLOCKED_SUM else own_steps
                pivot = tl.where(is_near_zero(count, stat0, stat1), 0.0, stat0) if MOMENTS else mean
                n_added = tl.cast(0, INDEX)
                acc0, acc1 = zero_accumulators(BLOCK_CHANNELS, BLOCK_N // DEPTH, AXIS)
                for i in tl.range(start, stop, num_stages=STAGES):
                    rows, cols, n_mask, n_valid = locate_step(
                        split + i * n_splits, n_rows, width, reciprocal, BLOCK_N, AXIS, WRAPS
                    )
                    mask = n_mask & c_mask
                    x = load_step(x_ptr, x_base, x_row, x_col, rows, cols, mask, VECTOR, FIRST_READ)
                    dy = load_step(dy_ptr, dy_base, dy_row, dy_col, rows, cols, mask, VECTOR, FIRST_READ)
                    sum0, sum1 = lane_sums(x, dy, pivot, n_mask, BACKWARD, AXIS, DEPTH)
                    n_added, acc0, acc1 = (n_added + n_valid, acc0 + sum0, acc1 + sum1)
                    if FUSES_DX:
                        dx = dy * (weight / tl.sqrt(variance + eps))
                        store_step(out_ptr, out_base, out_row, out_col, rows, cols, mask, dx, VECTOR)
                chunk_count = n_added.to(tl.float32)
                new0, new1 = channel_stats(chunk_count, acc0, acc1, pivot, MOMENTS, AXIS)
                count, stat0, stat1 = merge_stats(count, stat0, stat1, chunk_count, new0, new1, MOMENTS)
        if HAS_PARTIALS and not REDUCES:
            counts, stat0, stat1 = load_partials(
                partials_ptr, group, channels, 0, n_channels, n_partials, MOMENTS, AXIS, BLOCK_PARTIALS
            )
            if BLOCK_PARTIALS > 1:
                count, stat0, stat1 = merge_lanes(counts, stat0, stat1, MOMENTS, AXIS)
                stat0, stat1 = as_uniform(stat0), as_uniform(stat1)

        if not (BACKWARD or GIVEN):
            mean, variance = stat0 if CENTERS else mean, stat1 / divisor
        rstd = 1.0 / tl.sqrt(variance + eps)
        if out_ptr is not None and not FUSES_DX:
            gain, projection = weight * rstd, stat1 * rstd / divisor * rstd
            if BACKWARD and CENTERS:
                shift = stat0 / divisor
            # In reverse, because the last steps are still in the cache.
            for j in tl.range(1 if ONE_STEP else own_steps, num_stages=STAGES):
                if not ONE_STEP:
                    step = split + (own_steps - 1 - j) * n_splits
                    rows, cols, n_mask, n_valid = locate_step(
                        step, n_rows, width, reciprocal, BLOCK_N, AXIS, WRAPS
                    )
                    x = load_step(x_ptr, x_base, x_row, x_col, rows, cols, n_mask & c_mask, VECTOR, LAST_READ)
                    dy = load_step(
                        dy_ptr, dy_base, dy_row, dy_col, rows, cols, n_mask & c_mask, VECTOR, LAST_READ
                    )
                out = _output_or_dx(x, dy, mean, gain, shift, projection, BACKWARD, GIVEN)
                store_step(out_ptr, out_base, out_row, out_col, rows, cols, n_mask & c_mask, out, VECTOR)

        # After the output's stores, so that those need not wait for the running statistics to load.
        if HAS_PARTIALS and REDUCES:
            store_partial(
                partials_ptr,
                count,
                stat0,
                stat1,
                group,
                channels,
                split,
                n_channels,
                n_partials,
                MOMENTS,
                AXIS,
            )
        elif split == 0:
            if BACKWARD:
                store_stats(first_ptr, second_ptr, stat_offsets, stat0, stat1 * rstd, c_mask)
            else:
                store_stats(first_ptr, second_ptr, stat_offsets, mean, variance, c_mask)
                update_running(
                    running_mean_ptr, running_var_ptr, running_mean_stride, running_var_stride, channels,
                    c_mask, mean, variance * bessel, momentum,
                )  # fmt: skip
