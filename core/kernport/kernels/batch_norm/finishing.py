"""What follows from the totals, and the small launches that join them across parts and across groups."""

import triton
import triton.language as tl

from kernport.kernels.batch_norm.steps import load_or, locate_channels
from kernport.kernels.batch_norm.totals import joined, load_parts, no_sums, pooled, store_part
from kernport.kernels.blocks import load_wide
from kernport.kernels.tiles import count_turns, pick_tile


@triton.jit
def store_pair(
    first_ptr: tl.tensor, second_ptr: tl.tensor, at: tl.tensor, first: tl.tensor, second: tl.tensor,
    in_use: tl.tensor,
) -> None:  # fmt: skip
    if first_ptr is not None:
        tl.store(first_ptr + at, first, in_use)
    if second_ptr is not None:
        tl.store(second_ptr + at, second, in_use)


@triton.jit
def update_running(
    mean_ptr: tl.tensor, var_ptr: tl.tensor, mean_stride: tl.tensor, var_stride: tl.tensor,
    channels: tl.tensor, in_use: tl.tensor, mean: tl.tensor, unbiased: tl.tensor, momentum: tl.tensor,
) -> None:  # fmt: skip
    if mean_ptr is not None:
        means, variances = mean_ptr + channels * mean_stride, var_ptr + channels * var_stride
        mean = (1 - momentum) * load_wide(means, in_use) + momentum * mean
        unbiased = (1 - momentum) * load_wide(variances, in_use) + momentum * unbiased
        tl.debug_barrier()  # several warps may read a channel's old values, and one writes the new
        tl.store(means, mean, in_use)
        tl.store(variances, unbiased, in_use)


@triton.jit(do_not_specialize=["n_tiles", "n_parts"])
def merge_parts(
    parts_ptr: tl.tensor, merged_ptr: tl.tensor,
    n_tiles: tl.tensor, n_channels: tl.tensor, n_parts: tl.tensor,
    MOMENTS: tl.constexpr, AXIS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, BLOCK_PARTS: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Many parts into one, where that is too much for each writing program to do."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        group, channels = locate_channels(tile, n_channels, BLOCK_CHANNELS, AXIS)
        first, second = no_sums(BLOCK_CHANNELS, BLOCK_PARTS, AXIS)
        count = tl.expand_dims(tl.zeros([BLOCK_PARTS], tl.float32), 1 - AXIS)
        for start in range(0, n_parts, BLOCK_PARTS):
            more, firsts, seconds = load_parts(
                parts_ptr, group, channels, start, n_channels, n_parts, MOMENTS, AXIS, BLOCK_PARTS
            )
            count, first, second = joined(count, first, second, more, firsts, seconds, MOMENTS)
        total, first, second = pooled(count, first, second, MOMENTS, AXIS)
        store_part(merged_ptr, total, first, second, group, channels, 0, n_channels, 1, MOMENTS, AXIS)


@triton.jit(do_not_specialize=["n_tiles", "n_groups"])
def sum_groups(
    firsts_ptr: tl.tensor, seconds_ptr: tl.tensor, running_mean_ptr: tl.tensor, running_var_ptr: tl.tensor,
    first_ptr: tl.tensor, second_ptr: tl.tensor,
    n_tiles: tl.tensor, n_groups: tl.tensor, n_channels: tl.tensor,
    running_mean_stride: tl.tensor, running_var_stride: tl.tensor, momentum: tl.tensor, bessel: tl.tensor,
    BLOCK_CHANNELS: tl.constexpr, BLOCK_GROUPS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """The instances' statistics into the running ones, or their gradients into the parameters'."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        _, channels = locate_channels(pick_tile(trip, n_tiles, False, INDEX), n_channels, BLOCK_CHANNELS, 0)
        in_use = channels < n_channels
        first, second = no_sums(BLOCK_CHANNELS, BLOCK_GROUPS, 0)
        for start in range(0, n_groups, BLOCK_GROUPS):
            groups = start + tl.arange(0, BLOCK_GROUPS)[:, None].to(INDEX)
            at, mask = groups * n_channels + channels, (groups < n_groups) & in_use
            first += load_or(firsts_ptr, at, mask, 0.0, False)
            second += load_or(seconds_ptr, at, mask, 0.0, False)
        first, second = tl.sum(first, 0, keep_dims=True), tl.sum(second, 0, keep_dims=True)
        store_pair(first_ptr, second_ptr, channels, first, second, in_use)
        update_running(
            running_mean_ptr, running_var_ptr, running_mean_stride, running_var_stride, channels, in_use,
            first / n_groups, second / n_groups * bessel, momentum,
        )  # fmt: skip
