"""Stream compaction: one launch counts each chunk's selected elements, and a second writes them in order.

A chunk's output offset is the exclusive prefix sum of the counts, so the mask is read twice and no atomic is
needed. nonzero writes flat indices, and then unravels only those into coordinates. masked_select's backward
is the inverse, an expansion.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from kernport.kernels.rows import limited_grid
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.kernels.walks import (
    WalkSchedule,
    load_operand,
    strided_offsets,
    tile_columns,
    walk_arguments,
    widen,
)
from kernport.records import Bind, Config, Grid, Launch, Runner, TensorInfo
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two

_DIMS_PER_LAUNCH = 3


@triton.jit
def _exclusive_prefix(counts_ptr: tl.tensor, chunk: tl.tensor, MAX_CHUNKS: tl.constexpr) -> tl.tensor:
    chunks = tl.arange(0, MAX_CHUNKS)
    return tl.sum(tl.load(counts_ptr + chunks, chunks < chunk, 0), 0)


@triton.jit(do_not_specialize=["n_tiles", "n_blocks", "n_steps", "steps_per_chunk", "n_selected"])
def compact(
    mask_ptr: tl.tensor, x_ptr: tl.tensor, counts_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_steps: tl.tensor, steps_per_chunk: tl.tensor, width: tl.tensor,
    n_selected: tl.tensor, rows0: tl.tensor, rows1: tl.tensor, cols0: tl.tensor, cols1: tl.tensor,
    mask_r0: tl.tensor, mask_r1: tl.tensor, mask_r2: tl.tensor,
    mask_c0: tl.tensor, mask_c1: tl.tensor, mask_c2: tl.tensor,
    x_r0: tl.tensor, x_r1: tl.tensor, x_r2: tl.tensor, x_c0: tl.tensor, x_c1: tl.tensor, x_c2: tl.tensor,
    ANY_MASKS: tl.constexpr, MAX_CHUNKS: tl.constexpr, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Counts if y is None, and writes flat indices if x is None. With `n_selected`, it expands y into x."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        chunk = pick_tile(trip, n_tiles, False, INDEX)
        if y_ptr is None:
            acc = tl.zeros([1, BLOCK_N], tl.int32)
        else:
            base = _exclusive_prefix(counts_ptr, chunk, MAX_CHUNKS)
        first_step = chunk * steps_per_chunk
        for i in range(tl.minimum(steps_per_chunk, n_steps - first_step)):
            step = first_step + i
            row = tl.zeros([1, 1], INDEX) + step // n_blocks
            cols, col_mask = tile_columns(step % n_blocks, width, BLOCK_N, VECTOR)
            offsets = strided_offsets(
                row, cols, rows0, rows1, cols0, cols1,
                mask_r0, mask_r1, mask_r2, mask_c0, mask_c1, mask_c2, VECTOR,
            )  # fmt: skip
            is_selected = (
                widen(load_operand(mask_ptr + offsets, None, col_mask, None, mask_c0, "")) != 0
            ) & col_mask
            flags = is_selected.to(tl.int32)
            if y_ptr is None:
                acc += flags
            elif n_selected is not None:
                slots = tl.minimum(tl.maximum(base + tl.cumsum(flags, 1) - 1, 0), n_selected - 1)
                values = tl.load(y_ptr + slots)
                values = tl.where(is_selected, values, tl.zeros([1, 1], values.dtype))
                tl.store(x_ptr + step // n_blocks * known_multiple(width, VECTOR) + cols, values, col_mask)
                base += tl.sum(tl.sum(flags, 1), 0)
            else:
                found = tl.sum(tl.sum(flags, 1), 0)
                if found > 0:
                    slots = tl.cumsum(flags, 1) - 1
                    if not ANY_MASKS:  # the store is unmasked, so other lanes repeat the last selected one
                        last = tl.max(tl.where(is_selected, cols, 0), 1, keep_dims=True)
                        slots, cols = (
                            tl.where(is_selected, slots, found - 1),
                            tl.where(is_selected, cols, last),
                        )
                    if x_ptr is None:
                        values = row * width + cols
                    else:
                        sources = x_ptr + strided_offsets(
                            row, cols, rows0, rows1, cols0, cols1, x_r0, x_r1, x_r2, x_c0, x_c1, x_c2, VECTOR
                        )
                        values = (
                            load_operand(sources, None, col_mask, None, x_c0, "")
                            if ANY_MASKS
                            else tl.load(sources)
                        )
                    tl.store(y_ptr + base + slots, values, is_selected if ANY_MASKS else None)
                base += found
        if y_ptr is None:
            tl.store(counts_ptr + chunk, tl.sum(tl.sum(acc.to(INDEX), 1), 0))


@triton.jit
def _store_coordinate(
    pointers: tl.tensor, quotient: tl.tensor, size: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    tl.store(pointers, quotient % size, mask)
    return quotient // size


@triton.jit(do_not_specialize=["n_chunks", "dim", "size0", "size1", "size2"])
def unravel(
    counts_ptr: tl.tensor, y_ptr: tl.tensor, n_chunks: tl.tensor, dim: tl.tensor,
    size0: tl.tensor, size1: tl.tensor, size2: tl.tensor,
    MAX_CHUNKS: tl.constexpr, BLOCK_N: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """Splits the coordinates of up to three dims, from `dim` down, off the flat indices in y's column 0."""
    total = _exclusive_prefix(counts_ptr, n_chunks, MAX_CHUNKS)
    for block in range(tl.program_id(0), tl.cdiv(total, BLOCK_N), tl.num_programs(0)):
        slots = tl.cast(block, INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)
        mask = slots < total
        quotient = _store_coordinate(
            y_ptr + dim * total + slots, tl.load(y_ptr + slots, mask, 0).to(INDEX), size0, mask
        )
        if size1 is not None:
            quotient = _store_coordinate(y_ptr + (dim - 1) * total + slots, quotient, size1, mask)
        if size2 is not None:
            quotient = _store_coordinate(y_ptr + (dim - 2) * total + slots, quotient, size2, mask)
        tl.store(y_ptr + slots, quotient, mask)


class _CountPass(NamedTuple):
    count: Runner
    """Returns each chunk's count, given the mask."""
    counts: TensorInfo
    grid: Grid
    arguments: dict[str, Any]


class Compaction(WalkSchedule):
    def default_block(self, launch: Launch) -> int:
        return 1024

    def intermediate_bytes(self, launch: Launch) -> int:
        return 96

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return 1, config.meta["BLOCK"]

    def bind_count(self, launch: Launch, config: Config, bind: Bind) -> _CountPass:
        walk, block_n, profile = self.walk(launch), config.meta["BLOCK"], launch.profile
        model = profile.memory_model
        # The prefix sum loads all counts as one tile, which must fit a scratchpad.
        max_counts = 2048 if model.has_threads else min(2048, block_n)
        max_chunks = clamp_to_power_of_two(model.programs(profile.cores, 16), 1, max_counts)
        n_blocks = ceil_div(walk.width, block_n)
        n_steps = walk.n_rows * n_blocks
        steps_per_chunk = ceil_div(n_steps, max_chunks)
        n_chunks = ceil_div(n_steps, steps_per_chunk)
        grid, arguments = limited_grid(launch, config, n_chunks)
        arguments |= walk_arguments(launch, walk, "mask", "x") | {
            "n_blocks": n_blocks,
            "n_steps": n_steps,
            "steps_per_chunk": steps_per_chunk,
            "n_chunks": n_chunks,
            "n_selected": None,
            "ANY_MASKS": profile.any_masks,
            "MAX_CHUNKS": max_chunks,
            "BLOCK_N": block_n,
        }
        layout = TensorInfo.dense([n_chunks], torch.int64 if arguments["INDEX"] == tl.int64 else torch.int32)
        fill = bind(compact, grid, [launch.tensor("mask"), None, layout, None], **arguments)
        allocate = bind.allocator(layout)

        def count(mask: Any) -> Any:
            counts = allocate()
            fill(mask, None, counts, None)
            return counts

        return _CountPass(count, layout, grid, arguments)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        count, counts, grid, arguments = self.bind_count(launch, config, bind)
        mask, x, y = launch.tensor("mask"), launch.tensors.get("x"), launch.tensor("y")
        write = bind(compact, grid, [mask, x, counts, y], **arguments)
        unravels = [
            bind(unravel, grid, [counts, y], **arguments, **dims)
            for dims in _unravel_arguments(() if x else mask.shape)
        ]

        def run(*tensors: Any) -> Any:
            *values, mask, allocate = tensors
            counts = count(mask)
            y = allocate(sum(counts.tolist()))  # a host sync, as in PyTorch
            if y.numel():
                write(mask, values[0] if values else None, counts, y)
                for finish in unravels:
                    finish(counts, y)
            return y

        return run


class Expansion(Compaction):
    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        count, counts, grid, arguments = self.bind_count(launch, config, bind)
        dy, mask, dx = map(launch.tensor, ("dy", "mask", "dx"))
        expand = bind(compact, grid, [mask, dx, counts, dy], **arguments | {"n_selected": dy.span})
        return lambda dy, mask, dx: expand(mask, dx, count(mask), dy)


def _unravel_arguments(shape: tuple[int, ...]) -> list[dict[str, int | None]]:
    """The arguments of each `unravel` launch. The last quotient is the first dim's coordinate."""
    return [
        {"dim": dim}
        | {f"size{back}": shape[dim - back] if back < dim else None for back in range(_DIMS_PER_LAUNCH)}
        for dim in range(len(shape) - 1, 0, -_DIMS_PER_LAUNCH)
    ]
