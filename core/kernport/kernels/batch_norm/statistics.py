"""Per-channel reductions in float32, along a tile's `AXIS`.

The state is a count and two statistics. With `MOMENTS` they are Welford's mean and M2 (the sum of squared
deviations), which stay accurate under a large mean. Otherwise they are plain sums, and the count is unused.
"""

import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide


@triton.jit
def _sum_slices(tile: tl.tensor, AXIS: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """Adds a tile's `DEPTH` slices. A thread holds the same positions in each, so this needs no shuffle."""
    if DEPTH == 1:
        return tile
    elif AXIS == 0:
        return tl.sum(tl.reshape(tile, [DEPTH, tile.shape[0] // DEPTH, tile.shape[1]]), 0)
    else:
        return tl.sum(tl.reshape(tile, [tile.shape[0], DEPTH, tile.shape[1] // DEPTH]), 1)


@triton.jit
def lane_sums(
    x: tl.tensor, dy: tl.tensor, pivot: tl.tensor, n_mask: tl.tensor,
    BACKWARD: tl.constexpr, AXIS: tl.constexpr, DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Per-lane sums of `x - pivot` and its square; in the backward, of `dy` and `dy * (x - pivot)`."""
    centered = x - pivot if BACKWARD else tl.where(n_mask, x - pivot, 0.0)
    values = dy if BACKWARD else centered
    return _sum_slices(values, AXIS, DEPTH), _sum_slices(values * centered, AXIS, DEPTH)


@triton.jit
def channel_stats(
    count: tl.tensor, acc0: tl.tensor, acc1: tl.tensor, pivot: tl.tensor,
    MOMENTS: tl.constexpr, AXIS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Reduces the `lane_sums` of `count` elements. M2 is accurate as far as `pivot` is near their mean."""
    stat0, stat1 = tl.sum(acc0, AXIS, keep_dims=True), tl.sum(acc1, AXIS, keep_dims=True)
    if MOMENTS:
        correction = stat0 / tl.maximum(count, 1.0)
        stat0, stat1 = pivot + correction, stat1 - stat0 * correction
        stat1 = tl.where(stat1 < 0, 0.0, stat1)
    return stat0, stat1


@triton.jit
def is_near_zero(count: tl.tensor, mean: tl.tensor, m2: tl.tensor) -> tl.tensor:
    """Whether the mean is under a quarter of the standard deviation. Then the plain sum gives it best.

    `x - mean` rounds the same low bits of the mean away in all x of one exponent, so those errors do not
    average out.
    """
    return 16.0 * count * mean * mean < m2


@triton.jit
def zero_accumulators(
    CHANNELS: tl.constexpr, LANES: tl.constexpr, AXIS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    zeros = tl.zeros([LANES, CHANNELS] if AXIS == 0 else [CHANNELS, LANES], tl.float32)
    return zeros, zeros


@triton.jit
def merge_stats(
    count: tl.tensor, stat0: tl.tensor, stat1: tl.tensor,
    new_count: tl.tensor, new_stat0: tl.tensor, new_stat1: tl.tensor, MOMENTS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Merges two states lane by lane. Moments use the parallel formula of Chan, Golub and LeVeque (1979)."""
    if MOMENTS:
        weight, delta = new_count / tl.maximum(count + new_count, 1.0), new_stat0 - stat0
        return count + new_count, stat0 + delta * weight, stat1 + new_stat1 + delta * (count * weight) * delta
    else:
        return count, stat0 + new_stat0, stat1 + new_stat1


@triton.jit
def merge_lanes(
    count: tl.tensor, stat0: tl.tensor, stat1: tl.tensor, MOMENTS: tl.constexpr, AXIS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Merges the lanes' states into one."""
    total, pivot = tl.sum(count), 0.0
    if MOMENTS:
        pivot = tl.sum(stat0 * count, AXIS, keep_dims=True) / total
        stat0, stat1 = (stat0 - pivot) * count, stat1 + (stat0 - pivot) * count * (stat0 - pivot)
    stat0, stat1 = channel_stats(total, stat0, stat1, pivot, MOMENTS, AXIS)
    return total, stat0, stat1


@triton.jit
def _partial_offsets(
    group: tl.tensor, channels: tl.tensor, splits: tl.tensor, n_channels: tl.tensor, n_partials: tl.tensor,
    AXIS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A group stores a plane for each statistic, laid out as a tile, and then the splits' counts."""
    plane = n_partials * tl.cast(n_channels, channels.dtype)
    start = group * (2 * plane + n_partials)
    offsets = start + (splits * n_channels + channels if AXIS == 0 else channels * n_partials + splits)
    return start + 2 * plane + splits, offsets, offsets + plane


@triton.jit
def store_partial(
    partials_ptr: tl.tensor, count: tl.tensor, stat0: tl.tensor, stat1: tl.tensor,
    group: tl.tensor, channels: tl.tensor, split: tl.tensor, n_channels: tl.tensor, n_partials: tl.tensor,
    MOMENTS: tl.constexpr, AXIS: tl.constexpr,
) -> None:  # fmt: skip
    count_offsets, offsets0, offsets1 = _partial_offsets(group, channels, split, n_channels, n_partials, AXIS)
    if MOMENTS:  # every tile of channels stores the same count
        tl.store(partials_ptr + count_offsets, count)
    tl.store(partials_ptr + offsets0, stat0, channels < n_channels)
    tl.store(partials_ptr + offsets1, stat1, channels < n_channels)


@triton.jit
def load_partials(
    partials_ptr: tl.tensor, group: tl.tensor, channels: tl.tensor, start: tl.tensor, n_channels: tl.tensor,
    n_partials: tl.tensor, MOMENTS: tl.constexpr, AXIS: tl.constexpr, BLOCK_PARTIALS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """One partial per lane."""
    splits = start + tl.expand_dims(tl.arange(0, BLOCK_PARTIALS), 1 - AXIS).to(channels.dtype)
    count_offsets, offsets0, offsets1 = _partial_offsets(
        group, channels, splits, n_channels, n_partials, AXIS
    )
    count = (
        load_wide(partials_ptr + count_offsets, splits < n_partials)
        if MOMENTS
        else tl.zeros(splits.shape, tl.float32)
    )
    mask = (splits < n_partials) & (channels < n_channels)
    return count, load_wide(partials_ptr + offsets0, mask), load_wide(partials_ptr + offsets1, mask)
