"""A stable counting sort of the (token, expert) pairs by expert. It has no atomics, so results repeat.

The sorted pairs are the grouped GEMMs' rows, and the skipped ones come after the last group. `order` has each
row's pair, `sources` its token, and `positions` each pair's row.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernport.kernels.experts.groups import bounds_layout, group_block, tiles_layout, write_groups
from kernport.kernels.experts.passes import bind_pass
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.records import Bind, Launch, TensorInfo
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, next_power_of_two

_CHUNK, _SCAN_BLOCK = tl.constexpr(128), tl.constexpr(512)
_MAX_STEP, _BYTES_PER_COMPARISON = 32, 32


class Routing(NamedTuple):
    order: Tensor
    sources: Tensor
    positions: Tensor
    bounds: Tensor
    tiles: Tensor


@triton.jit(do_not_specialize=["n_tiles", "n_pairs"])
def count_pairs(
    index_ptr: tl.tensor, groups_ptr: tl.tensor, counts_ptr: tl.tensor,
    n_tiles: tl.tensor, n_pairs: tl.tensor, n_experts: tl.tensor, BINS: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Group `n_experts` is skipped, and the next has the stray indices and the last chunk's padding.

    `counts` is [groups, chunks], and cumulative along the groups.
    """
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        chunk = pick_tile(trip, n_tiles, False, tl.int32)
        pairs, bins = chunk * _CHUNK + tl.arange(0, _CHUNK), tl.arange(0, BINS)
        index = tl.load(index_ptr + pairs, pairs < n_pairs, -1)
        groups = tl.where((index < 0) | (index > n_experts), n_experts + 1, index).to(tl.int32)
        tl.store(groups_ptr + pairs, groups)
        counts = tl.cumsum(tl.histogram(groups, BINS), 0)
        tl.store(counts_ptr + bins.to(INDEX) * n_tiles + chunk, counts, bins <= n_experts)


@triton.jit(do_not_specialize=["n_chunks"])
def scan_counts(
    counts_ptr: tl.tensor, ends_ptr: tl.tensor, n_tiles: tl.tensor, n_chunks: tl.tensor,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """An exclusive scan along the chunks, in place. Its total is the group's end."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        group, total = pick_tile(trip, n_tiles, False, INDEX), 0
        for first in range(0, n_chunks, _SCAN_BLOCK):
            chunks = first + tl.arange(0, _SCAN_BLOCK)
            counts = tl.load(counts_ptr + group * n_chunks + chunks, chunks < n_chunks, 0)
            earlier = total + tl.cumsum(counts, 0) - counts
            tl.store(counts_ptr + group * n_chunks + chunks, earlier, chunks < n_chunks)
            total += tl.sum(counts, 0)
        tl.store(ends_ptr + group, total)


@triton.jit(do_not_specialize=["n_tiles", "n_pairs"])
def place_pairs(
    groups_ptr: tl.tensor, counts_ptr: tl.tensor, ends_ptr: tl.tensor, valid_ptr: tl.tensor,
    order_ptr: tl.tensor, sources_ptr: tl.tensor, positions_ptr: tl.tensor, bounds_ptr: tl.tensor,
    tiles_ptr: tl.tensor, n_tiles: tl.tensor, n_pairs: tl.tensor, n_experts: tl.tensor, TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_GROUPS: tl.constexpr, STEP: tl.constexpr, INDEX: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """A pair's row is the count of pairs in earlier groups, and of earlier pairs in its own."""
    write_groups(bounds_ptr, tiles_ptr, ends_ptr, n_experts, n_pairs, BLOCK_M, BLOCK_GROUPS)
    if valid_ptr is not None:
        tl.store(valid_ptr, (tl.load(ends_ptr + n_experts) == n_pairs).to(tl.int32))
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        chunk = pick_tile(trip, n_tiles, False, tl.int32)
        start, lanes = chunk * _CHUNK, tl.arange(0, _CHUNK)
        groups, pairs = tl.load(groups_ptr + start + lanes), start + lanes
        # The pairs of earlier chunks up to this group, and those of the other chunks below it.
        own, previous = tl.minimum(groups, n_experts).to(INDEX), tl.maximum(groups - 1, 0).to(INDEX)
        up_to = tl.where(groups > n_experts, start, tl.load(counts_ptr + own * n_tiles + chunk))
        below = tl.load(ends_ptr + previous) - tl.load(counts_ptr + previous * n_tiles + chunk)
        rows = up_to + tl.where(groups > 0, below, 0)
        for first in range(0, _CHUNK, STEP):  # a thread has a column to itself, so no sum crosses threads
            others = first + tl.arange(0, STEP)[:, None]
            is_before = (tl.load(groups_ptr + start + others) == groups[None, :]) & (others < lanes[None, :])
            rows += tl.sum(is_before.to(tl.int32), 0)
        tl.store(positions_ptr + pairs, rows, pairs < n_pairs)
        tl.store(order_ptr + rows, pairs, pairs < n_pairs)
        tl.store(sources_ptr + rows, pairs // TOP_K, pairs < n_pairs)


def row_vector(launch: Launch) -> TensorInfo:
    """The layout of `order`, `sources` and `positions`."""
    return TensorInfo.dense([launch.sizes["rows"]], torch.int32)


def bind_routing(launch: Launch, bind: Bind, block_m: int) -> Callable[[Tensor, Tensor | None], Routing]:
    """A function of the indices, and of the forward's `valid` flag or None."""
    n_pairs, n_experts = launch.sizes["rows"], launch.sizes["experts"]
    n_chunks, sizes = ceil_div(n_pairs, _CHUNK.value), {"n_pairs": n_pairs, "n_experts": n_experts}
    groups, counts, ends = (
        TensorInfo.dense(shape, torch.int32)
        for shape in ([n_chunks, _CHUNK.value], [n_experts + 1, n_chunks], [n_experts + 1])
    )
    results = [*[row_vector(launch)] * 3, bounds_layout(launch), tiles_layout(launch, block_m)]
    bins = max(next_power_of_two(n_experts + 2), launch.profile.warp_size)
    count = bind_pass(
        launch, bind, count_pairs, n_chunks, [launch.tensor("index"), groups, counts], **sizes, BINS=bins
    )
    scan = bind_pass(launch, bind, scan_counts, n_experts + 1, [counts, ends], n_chunks=n_chunks)
    place = bind_pass(
        launch,
        bind,
        place_pairs,
        n_chunks,
        [groups, counts, ends, launch.tensors.get("valid"), *results],
        **sizes,
        BLOCK_M=block_m,
        BLOCK_GROUPS=group_block(launch),
        STEP=clamp_to_power_of_two(
            launch.profile.budget_bytes // (_BYTES_PER_COMPARISON * _CHUNK.value), 1, _MAX_STEP
        ),
    )
    allocators = [*map(bind.allocator, (groups, counts, ends, *results))]

    def route(index: Tensor, valid: Tensor | None) -> Routing:
        groups, counts, ends, *routing = [allocate() for allocate in allocators]
        count(index, groups, counts)
        scan(counts, ends)
        place(groups, counts, ends, valid, *routing)
        return Routing._make(routing)

    return route
