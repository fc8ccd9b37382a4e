"""Bounds-checks indices, and linearizes several of them into one offset, the key.

An index out of range clears `valid`, and is replaced by 0 before it forms an address.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.kernels.walks import (
    VARY_WITH_SIZE,
    bind_walk,
    load_operand,
    store_tile,
    stride_arguments,
    strided_offsets,
    tile_columns,
    tile_rows,
    walk_arguments,
)
from kernport.records import Bind, Config, Launch, Runner, TensorInfo

_VECTORIZED_KEYS = 2**20
"""Fewer take a launch's time anyway, and so share one binary."""


@triton.jit
def check_bounds(
    index: tl.tensor, bound: tl.tensor, valid_ptr: tl.tensor, WRAPS: tl.constexpr, INDEX: tl.constexpr
) -> tl.tensor:
    """`valid_ptr` is None for an index that was already checked."""
    if valid_ptr is not None:
        if WRAPS:
            index = tl.where(index < 0, index + bound, index)
        in_bounds = (index >= 0) & (index < bound)
        if tl.min(tl.min(in_bounds.to(tl.int32), 1), 0) == 0:
            tl.store(valid_ptr, 0)
        index = tl.where(in_bounds, index, 0)
    return index.to(INDEX)


@triton.jit(do_not_specialize=[*VARY_WITH_SIZE, "width", "bound"])
def linearize_index(
    index_ptr: tl.tensor, key_ptr: tl.tensor, valid_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    bound: tl.tensor, step: tl.tensor, rows0: tl.tensor, rows1: tl.tensor, cols0: tl.tensor, cols1: tl.tensor,
    index_r0: tl.tensor, index_r1: tl.tensor, index_r2: tl.tensor,
    index_c0: tl.tensor, index_c1: tl.tensor, index_c2: tl.tensor,
    table_r0: tl.tensor, table_r1: tl.tensor, table_r2: tl.tensor,
    table_c0: tl.tensor, table_c1: tl.tensor, table_c2: tl.tensor,
    FIRST: tl.constexpr, WRAPS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Adds one index times its stride to the keys, which are offsets in the indexed tensor."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        rows, row_mask = tile_rows(tile // n_blocks, n_rows, BLOCK_ROWS)
        cols, col_mask = tile_columns(tile % n_blocks, width, BLOCK_N, VECTOR)
        offsets = strided_offsets(
            rows, cols, rows0, rows1, cols0, cols1,
            index_r0, index_r1, index_r2, index_c0, index_c1, index_c2, VECTOR,
        )  # fmt: skip
        index = load_operand(index_ptr + offsets, row_mask, col_mask, index_r0, index_c0, "")
        keys = key_ptr + rows * known_multiple(width, VECTOR) + cols
        if FIRST:
            key = strided_offsets(
                rows, cols, rows0, rows1, cols0, cols1,
                table_r0, table_r1, table_r2, table_c0, table_c1, table_c2, 1,
            )  # fmt: skip
        else:
            key = tl.load(keys, row_mask & col_mask, 0)
        store_tile(keys, key + check_bounds(index, bound, valid_ptr, WRAPS, INDEX) * step, row_mask, col_mask)


def index_layouts(launch: Launch) -> list[TensorInfo]:
    return [launch.tensor(f"index{number}") for number in range(len(launch.scalars["bounds"]))]


def key_layout(launch: Launch) -> TensorInfo:
    walk = launch.scalars["keyed"][0]
    is_large = walk_arguments(launch, launch.scalars["walk"])["INDEX"] == tl.int64
    return TensorInfo.dense([walk.n_rows * walk.width], torch.int64 if is_large else torch.int32)


def bind_keys(launch: Launch, config: Config, bind: Bind) -> Runner:
    """The runner takes the indices and `valid`, and returns the keys."""
    scalars, layout = launch.scalars, key_layout(launch)
    allocate, adders = bind.allocator(layout), []
    for number, index in enumerate(index_layouts(launch)):
        walk = scalars["keyed"][number]
        arguments = walk_arguments(launch, walk, "index") | stride_arguments(walk, "table")
        arguments |= {"bound": scalars["bounds"][number], "step": scalars["steps"][number]}
        arguments |= {"FIRST": number == 0, "WRAPS": scalars["wraps"]}
        arguments["INDEX"] = tl.int64 if layout.dtype == torch.int64 else tl.int32
        if layout.span < _VECTORIZED_KEYS:
            arguments["VECTOR"] = 1
        layouts = [index, layout, launch.tensors["valid"]]
        adders.append(bind_walk(launch, config, bind, linearize_index, walk, layouts, arguments))

    def run(indices: Any, valid: Any) -> Any:
        keys = allocate()
        for add, index in zip(adders, indices, strict=True):
            add(index, keys, valid)
        return keys

    return run
