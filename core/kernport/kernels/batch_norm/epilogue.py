"""The statistics' epilogue, and the small launches that reduce across splits and across instances."""

import triton
import triton.language as tl

from kernport.kernels.batch_norm.addressing import load_or_default, locate_channels
from kernport.kernels.batch_norm.statistics import (
    load_partials,
    merge_lanes,
    merge_stats,
    store_partial,
    zero_accumulators,
)
from kernport.kernels.blocks import load_wide
from kernport.kernels.tiles import count_turns, pick_tile


@triton.jit
def store_stats(
    first_ptr: tl.tensor, second_ptr: tl.tensor, offsets: tl.tensor, stat0: tl.tensor, stat1: tl.tensor,
    c_mask: tl.tensor,
) -> None:  # fmt: skip
    if first_ptr is not None:
        tl.store(first_ptr + offsets, stat0, c_mask)
    if second_ptr is not None:
        tl.store(second_ptr + offsets, stat1, c_mask)


@triton.jit
def update_running(
    mean_ptr: tl.tensor, var_ptr: tl.tensor, mean_stride: tl.tensor, var_stride: tl.tensor,
    channels: tl.tensor, c_mask: tl.tensor, mean: tl.tensor, unbiased: tl.tensor, momentum: tl.tensor,
) -> None:  # fmt: skip
    if mean_ptr is not None:
        means, variances = mean_ptr + channels * mean_stride, var_ptr + channels * var_stride
        mean = (1 - momentum) * load_wide(means, c_mask) + momentum * mean
        unbiased = (1 - momentum) * load_wide(variances, c_mask) + momentum * unbiased
        tl.debug_barrier()  # several warps may read a channel's old values, and one writes the new
        tl.store(means, mean, c_mask)
        tl.store(variances, unbiased, c_mask)


@triton.jit(do_not_specialize=["n_tiles", "n_partials"])
def merge_partials(
    partials_ptr: tl.tensor, merged_ptr: tl.tensor,
    n_tiles: tl.tensor, n_channels: tl.tensor, n_partials: tl.tensor,
    MOMENTS: tl.constexpr, AXIS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, BLOCK_PARTIALS: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Merges the partials into one, where there are too many for each normalizing program to do so."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        group, channels = locate_channels(tile, n_channels, BLOCK_CHANNELS, AXIS)
        stat0, stat1 = zero_accumulators(BLOCK_CHANNELS, BLOCK_PARTIALS, AXIS)
        count = tl.expand_dims(tl.zeros([BLOCK_PARTIALS], tl.float32), 1 - AXIS)
        for start in range(0, n_partials, BLOCK_PARTIALS):
            new_count, acc0, acc1 = load_partials(
                partials_ptr, group, channels, start, n_channels, n_partials, MOMENTS, AXIS, BLOCK_PARTIALS
            )
            count, stat0, stat1 = merge_stats(count, stat0, stat1, new_count, acc0, acc1, MOMENTS)
        total, stat0, stat1 = merge_lanes(count, stat0, stat1, MOMENTS, AXIS)
        store_partial(merged_ptr, total, stat0, stat1, group, channels, 0, n_channels, 1, MOMENTS, AXIS)


@triton.jit(do_not_specialize=["n_tiles", "n_groups"])
def sum_groups(
    stats0_ptr: tl.tensor, stats1_ptr: tl.tensor, running_mean_ptr: tl.tensor, running_var_ptr: tl.tensor,
    first_ptr: tl.tensor, second_ptr: tl.tensor,
    n_tiles: tl.tensor, n_groups: tl.tensor, n_channels: tl.tensor,
    running_mean_stride: tl.tensor, running_var_stride: tl.tensor, momentum: tl.tensor, bessel: tl.tensor,
    BLOCK_CHANNELS: tl.constexpr, BLOCK_GROUPS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Reduces over the instances: their statistics into the running ones, or their dbias and dweight."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        _, channels = locate_channels(pick_tile(trip, n_tiles, False, INDEX), n_channels, BLOCK_CHANNELS, 0)
        c_mask = channels < n_channels
        stat0, stat1 = zero_accumulators(BLOCK_CHANNELS, BLOCK_GROUPS, 0)
        for start in range(0, n_groups, BLOCK_GROUPS):
            groups = start + tl.arange(0, BLOCK_GROUPS)[:, None].to(INDEX)
            offsets, mask = groups * n_channels + channels, (groups < n_groups) & c_mask
            stat0 += load_or_default(stats0_ptr, offsets, mask, 0.0, False)
            stat1 += load_or_default(stats1_ptr, offsets, mask, 0.0, False)
        stat0, stat1 = tl.sum(stat0, 0, keep_dims=True), tl.sum(stat1, 0, keep_dims=True)
        store_stats(first_ptr, second_ptr, channels, stat0, stat1, c_mask)
        update_running(
            running_mean_ptr, running_var_ptr, running_mean_stride, running_var_stride, channels, c_mask,
            stat0 / n_groups, stat1 / n_groups * bessel, momentum,
        )  # fmt: skip
