"""A stable counting sort of the (token, expert) pairs by expert. It has no atomics, so results repeat.

The sorted pairs are the grouped GEMMs' rows. `sources` has each row's token and `row_weights` its routing
weight. `positions` has each pair's row; a skipped pair's is a spare one after the last.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernport.kernels.experts.groups import bounds_layout, one_hot_tile, tiles_layout, write_groups
from kernport.records import Bind, Launch, TensorInfo
from kernport.tuning.sizes import ceil_div

_MAX_CHUNKS = 128


class Routing(NamedTuple):
    sources: Tensor
    positions: Tensor
    row_weights: Tensor | None
    bounds: Tensor
    tiles: Tensor


@triton.jit
def _one_hot(
    index_ptr: tl.tensor, pairs: tl.tensor, end: tl.tensor, experts: tl.tensor, n_experts: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """[pairs, experts] as int32, and whether each pair's index is stray."""
    index = tl.load(index_ptr + pairs, pairs < end, 0)
    expert = tl.where((index >= 0) & (index < n_experts) & (pairs < end), index, -1).to(tl.int32)
    return (expert[:, None] == experts[None, :]).to(tl.int32), (index < 0) | (index > n_experts)


@triton.jit
def _count(
    index_ptr: tl.tensor, start: tl.tensor, end: tl.tensor, n_experts: tl.tensor,
    BLOCK: tl.constexpr, BLOCK_GROUPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Each expert's pairs in this range, and the stray ones."""
    counts, strays = tl.zeros([BLOCK, BLOCK_GROUPS], tl.int32), tl.zeros([BLOCK], tl.int32)
    for first in range(start, end, BLOCK):
        hot, is_stray = _one_hot(
            index_ptr, first + tl.arange(0, BLOCK), end, tl.arange(0, BLOCK_GROUPS), n_experts
        )
        counts += hot
        strays += is_stray.to(tl.int32)
    return tl.sum(counts, 0), tl.sum(strays, 0)


@triton.jit(do_not_specialize=["n_pairs", "chunk"])
def count_pairs(
    index_ptr: tl.tensor, counts_ptr: tl.tensor, n_pairs: tl.tensor, chunk: tl.tensor, n_experts: tl.tensor,
    BLOCK: tl.constexpr, BLOCK_GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """A chunk's row of `counts` has its histogram. After the last row come the chunks' counts of strays."""
    program = tl.program_id(0)
    end = tl.minimum(program * chunk + chunk, n_pairs)
    counts, strays = _count(index_ptr, program * chunk, end, n_experts, BLOCK, BLOCK_GROUPS)
    tl.store(counts_ptr + program * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS), counts)
    tl.store(counts_ptr + tl.num_programs(0) * BLOCK_GROUPS + program, strays)


@triton.jit(do_not_specialize=["n_pairs", "chunk"])
def sort_pairs(
    index_ptr: tl.tensor, weight_ptr: tl.tensor, counts_ptr: tl.tensor, valid_ptr: tl.tensor,
    sources_ptr: tl.tensor, positions_ptr: tl.tensor, row_weights_ptr: tl.tensor, bounds_ptr: tl.tensor,
    tiles_ptr: tl.tensor, n_pairs: tl.tensor, chunk: tl.tensor, n_experts: tl.tensor,
    TOP_K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK: tl.constexpr, BLOCK_GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """Without `counts` there is one chunk, which it counts itself."""
    program, experts = tl.program_id(0), tl.arange(0, BLOCK_GROUPS)
    earlier = tl.zeros([BLOCK_GROUPS], tl.int32)
    if counts_ptr is None:
        totals, strays = _count(index_ptr, 0, n_pairs, n_experts, BLOCK, BLOCK_GROUPS)
    else:
        totals, strays, n_chunks = tl.zeros([BLOCK_GROUPS], tl.int32), 0, tl.num_programs(0)
        for first in range(0, n_chunks, BLOCK):
            chunks = first + tl.arange(0, BLOCK)
            offsets = chunks[:, None] * BLOCK_GROUPS + experts[None, :]
            counts = tl.load(counts_ptr + offsets, chunks[:, None] < n_chunks, 0)
            totals += tl.sum(counts, 0)
            earlier += tl.sum(tl.where(chunks[:, None] < program, counts, 0), 0)
            strays += tl.sum(tl.load(counts_ptr + n_chunks * BLOCK_GROUPS + chunks, chunks < n_chunks, 0), 0)
    if valid_ptr is not None:
        tl.store(valid_ptr, (strays == 0).to(tl.int32))
    ends = tl.cumsum(totals, 0)
    write_groups(bounds_ptr, tiles_ptr, ends - totals, ends, n_experts, BLOCK_M, BLOCK)
    cursors, end = ends - totals + earlier, tl.minimum(program * chunk + chunk, n_pairs)
    for first in range(program * chunk, end, BLOCK):
        pairs = first + tl.arange(0, BLOCK)
        hot, _ = _one_hot(index_ptr, pairs, end, experts, n_experts)
        rows = tl.sum(hot * (cursors[None, :] + tl.cumsum(hot, 0)), 1) - 1
        rows = tl.where(rows < 0, n_pairs, rows)
        cursors += tl.sum(hot, 0)
        tl.store(positions_ptr + pairs, rows, pairs < end)
        tl.store(sources_ptr + rows, pairs // TOP_K, pairs < end)
        if row_weights_ptr is not None:
            tl.store(row_weights_ptr + rows, tl.load(weight_ptr + pairs, pairs < end, 0.0), pairs < end)


def row_vector(launch: Launch, dtype: torch.dtype = torch.int32) -> TensorInfo:
    """The layout of `sources`, `positions` or `row_weights`."""
    return TensorInfo.dense([launch.sizes["rows"] + 1], dtype)


def bind_routing(launch: Launch, bind: Bind, block_m: int, *, one_chunk: bool) -> Callable[..., Routing]:
    """A function of the indices, the weights and the forward's `valid` flag. Only a backward sorts weights."""
    n_pairs, tile = launch.sizes["rows"], one_hot_tile(launch)
    n_blocks = ceil_div(n_pairs, tile["BLOCK"])
    chunk = tile["BLOCK"] * ceil_div(n_blocks, 1 if one_chunk else min(_MAX_CHUNKS, launch.profile.cores))
    grid = (ceil_div(n_pairs, chunk),)
    scalars = {"n_pairs": n_pairs, "chunk": chunk, "n_experts": launch.sizes["experts"], **tile}
    index, weight, valid = launch.tensor("index"), launch.tensor("weight"), launch.tensors.get("valid")
    counts = None if one_chunk else TensorInfo.dense([*grid, tile["BLOCK_GROUPS"] + 1], torch.int32)
    row_weights = row_vector(launch, torch.float32) if launch.kernel.backward else None
    rows = row_vector(launch)
    results = [rows, rows, row_weights, bounds_layout(launch), tiles_layout(launch, block_m)]
    count = counts and bind(count_pairs, grid, [index, counts], **scalars)
    scalars |= {"TOP_K": launch.sizes["top_k"], "BLOCK_M": block_m}
    sort = bind(sort_pairs, grid, [index, weight, counts, valid, *results], **scalars)
    allocators = [bind.allocator(each) if each else lambda: None for each in (counts, *results)]

    def route(index: Tensor, weight: Tensor, valid: Tensor | None) -> Routing:
        counts, *routing = [allocate() for allocate in allocators]
        if count:
            count(index, counts)
        sort(index, weight, counts, valid, *routing)
        return Routing._make(routing)

    return route
