"""What a channel's terms add up to, in float32. They lie along a tile's `AXIS`.

The totals are a count, a first and a second. With `MOMENTS` those two are the mean and the squared distances
from it, which a mean far from zero does not upset. Otherwise they are plain sums, and the count is not used.
"""

import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide


@triton.jit
def _layers_added(tile: tl.tensor, AXIS: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """A thread holds the same places of each of `DEPTH` layers, so adding those needs no shuffle."""
    if DEPTH == 1:
        return tile
    elif AXIS == 0:
        return tl.sum(tl.reshape(tile, [DEPTH, tile.shape[0] // DEPTH, tile.shape[1]]), 0)
    else:
        return tl.sum(tl.reshape(tile, [tile.shape[0], DEPTH, tile.shape[1] // DEPTH]), 1)


@triton.jit
def lane_sums(
    x: tl.tensor, dy: tl.tensor, pivot: tl.tensor, inside: tl.tensor,
    BACKWARD: tl.constexpr, AXIS: tl.constexpr, DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Of the distances from `pivot` and their squares; or of `dy`, and its products with those."""
    distances = x - pivot if BACKWARD else tl.where(inside, x - pivot, 0.0)
    terms = dy if BACKWARD else distances
    return _layers_added(terms, AXIS, DEPTH), _layers_added(terms * distances, AXIS, DEPTH)


@triton.jit
def channel_totals(
    count: tl.tensor, firsts: tl.tensor, seconds: tl.tensor, pivot: tl.tensor,
    MOMENTS: tl.constexpr, AXIS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """From the `lane_sums` of so many terms. Moments are as exact as `pivot` is near their mean."""
    first, second = tl.sum(firsts, AXIS, keep_dims=True), tl.sum(seconds, AXIS, keep_dims=True)
    if MOMENTS:
        rest = first / tl.maximum(count, 1.0)
        first, second = pivot + rest, second - first * rest
        second = tl.where(second < 0, 0.0, second)
    return first, second


@triton.jit
def is_near_zero(count: tl.tensor, mean: tl.tensor, m2: tl.tensor) -> tl.tensor:
    """Whether the mean is under a quarter of the standard deviation. Then the plain sum gives it best.

    `x - mean` rounds the same low bits of the mean away in all x of one exponent, so those errors do not
    average out.
    """
    return 16.0 * count * mean * mean < m2


@triton.jit
def no_sums(CHANNELS: tl.constexpr, LANES: tl.constexpr, AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    zeros = tl.zeros([LANES, CHANNELS] if AXIS == 0 else [CHANNELS, LANES], tl.float32)
    return zeros, zeros


@triton.jit
def joined(
    count: tl.tensor, first: tl.tensor, second: tl.tensor,
    new_count: tl.tensor, new_first: tl.tensor, new_second: tl.tensor, MOMENTS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Lane by lane. Moments join as in Chan, Golub and LeVeque (1979)."""
    if MOMENTS:
        share, gap = new_count / tl.maximum(count + new_count, 1.0), new_first - first
        return count + new_count, first + gap * share, second + new_second + gap * (count * share) * gap
    else:
        return count, first + new_first, second + new_second


@triton.jit
def pooled(
    count: tl.tensor, first: tl.tensor, second: tl.tensor, MOMENTS: tl.constexpr, AXIS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Across the lanes."""
    total, pivot = tl.sum(count), 0.0
    if MOMENTS:
        pivot = tl.sum(first * count, AXIS, keep_dims=True) / total
        first, second = (first - pivot) * count, second + (first - pivot) * count * (first - pivot)
    first, second = channel_totals(total, first, second, pivot, MOMENTS, AXIS)
    return total, first, second


@triton.jit
def _places(
    group: tl.tensor, channels: tl.tensor, parts: tl.tensor, n_channels: tl.tensor, n_parts: tl.tensor,
    AXIS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A group has its firsts and its seconds, each laid out as a tile is, and then the parts' counts."""
    plane = n_parts * tl.cast(n_channels, channels.dtype)
    start = group * (2 * plane + n_parts)
    firsts = start + (parts * n_channels + channels if AXIS == 0 else channels * n_parts + parts)
    return start + 2 * plane + parts, firsts, firsts + plane


@triton.jit
def store_part(
    parts_ptr: tl.tensor, count: tl.tensor, first: tl.tensor, second: tl.tensor,
    group: tl.tensor, channels: tl.tensor, part: tl.tensor, n_channels: tl.tensor, n_parts: tl.tensor,
    MOMENTS: tl.constexpr, AXIS: tl.constexpr,
) -> None:  # fmt: skip
    count_at, first_at, second_at = _places(group, channels, part, n_channels, n_parts, AXIS)
    if MOMENTS:  # every tile of channels stores the same
        tl.store(parts_ptr + count_at, count)
    tl.store(parts_ptr + first_at, first, channels < n_channels)
    tl.store(parts_ptr + second_at, second, channels < n_channels)


@triton.jit
def load_parts(
    parts_ptr: tl.tensor, group: tl.tensor, channels: tl.tensor, start: tl.tensor, n_channels: tl.tensor,
    n_parts: tl.tensor, MOMENTS: tl.constexpr, AXIS: tl.constexpr, BLOCK_PARTS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """One in each lane."""
    parts = start + tl.expand_dims(tl.arange(0, BLOCK_PARTS), 1 - AXIS).to(channels.dtype)
    count_at, first_at, second_at = _places(group, channels, parts, n_channels, n_parts, AXIS)
    count = load_wide(parts_ptr + count_at, parts < n_parts) if MOMENTS else tl.zeros(parts.shape, tl.float32)
    mask = (parts < n_parts) & (channels < n_channels)
    return count, load_wide(parts_ptr + first_at, mask), load_wide(parts_ptr + second_at, mask)
