"""A scatter that adds within rows, each of which stays in shared memory meanwhile."""

from typing import Any

import triton
import triton.language as tl

from kernport import Axis, Bind, Config, Launch, Runner, Walk, ceil_div, next_power_of_two
from kernport.kernels.indexing.indices import check_bounds
from kernport.kernels.rows import all_tensors, index_type, limited_grid
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.kernels.walks import WalkSchedule, tile_rows
from kernport_cuda import shared_memory

_OPERANDS = "x", "source", "index0", "y"
_MAX_INDICES_PER_SLOT = 4
_MAX_SLOTS_PER_INDEX = 8


@triton.jit(do_not_specialize=["n_tiles", "n_rows"])
def scatter_rows(
    x_ptr: tl.tensor, source_ptr: tl.tensor, index_ptr: tl.tensor, y_ptr: tl.tensor, valid_ptr: tl.tensor,
    n_tiles: tl.tensor, n_rows: tl.tensor, width: tl.tensor, bound: tl.tensor,
    x_row_stride: tl.tensor, source_row_stride: tl.tensor, index0_row_stride: tl.tensor,
    y_row_stride: tl.tensor, x_col_stride: tl.tensor, source_col_stride: tl.tensor,
    index0_col_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, SLOTS: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    sums = shared_memory.declare(BLOCK_ROWS * SLOTS)
    starts, places = tl.arange(0, BLOCK_ROWS)[:, None] * SLOTS, tl.arange(0, SLOTS)[None, :]
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        rows, row_mask = tile_rows(pick_tile(trip, n_tiles, False, INDEX), n_rows, BLOCK_ROWS)
        in_table = row_mask & (places < bound)
        x = tl.load(x_ptr + rows * x_row_stride + places.to(INDEX) * x_col_stride, in_table, 0)
        shared_memory.store(sums, starts + places, x.to(tl.float32))
        tl.debug_barrier()
        for first in range(0, width, BLOCK_N):
            cols = (first + tl.arange(0, BLOCK_N)[None, :]).to(INDEX)
            mask = row_mask & (cols < width)
            index = tl.load(index_ptr + rows * index0_row_stride + cols * index0_col_stride, mask, 0)
            values = tl.load(source_ptr + rows * source_row_stride + cols * source_col_stride, mask, 0)
            slots = starts + check_bounds(index, bound, valid_ptr, False, tl.int32)
            shared_memory.add(sums, slots, values.to(tl.float32), mask)
        tl.debug_barrier()
        y = shared_memory.load(sums, starts + places, tl.float32)
        tl.store(y_ptr + rows * y_row_stride + places, y, in_table)
        tl.debug_barrier()


def _row_axes(launch: Launch) -> tuple[Axis, ...]:
    walk = Walk.over(
        Axis(size=size, strides={name: launch.tensor(name).strides[dim] for name in _OPERANDS})
        for dim, size in enumerate(launch.tensor("y").shape[:-1])
    )
    return walk.rows + walk.cols


class Resident(WalkSchedule):
    """Each tensor moves once, in its own dtype, and no atomic leaves the SM."""

    def cannot(self, launch: Launch) -> str | None:
        scalars, y, index = launch.scalars, launch.tensor("y"), launch.tensor("index0")
        if scalars["ordered"] or not scalars["accumulates"]:
            return "it only adds, and in any order"
        is_along_rows = y.shape[-1:] == tuple(scalars["bounds"]) and y.strides[-1] == scalars["steps"][0] == 1
        if not is_along_rows or y.shape[-1] == 1 or index.shape[:-1] != y.shape[:-1]:
            return "the indices are not within each contiguous row"
        if len(axes := _row_axes(launch)) != 1:
            return "the rows are not evenly spaced"
        bound, width = y.shape[-1], index.shape[-1]
        if bound > shared_memory.MAX_WORDS or axes[0].size < 2 * launch.cores:
            return "the rows are too long for shared memory, or too few for the cores"
        if width > _MAX_INDICES_PER_SLOT * bound or not index.strides[-1]:
            return "the additions would collide, and take turns"
        if "y" in launch.reused and bound > _MAX_SLOTS_PER_INDEX * width:
            return "too few elements change to repay moving the rows"
        return None

    def configs(self, launch: Launch) -> list[Config]:
        """A thread's additions wait for each other, so it has few."""
        return [Config(meta={"BLOCK": 1024, "PROGRAMS_PER_CORE": 0}, num_warps=8)]

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        block = shared_memory.with_full_tile(launch, config).meta["BLOCK"]
        slots = next_power_of_two(launch.tensor("y").shape[-1])
        block_rows = max(min(block, shared_memory.MAX_WORDS) // slots, 1)
        return block_rows, block // block_rows

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        (rows,), bound = _row_axes(launch), launch.tensor("y").shape[-1]
        block_rows, block_n = self.tile(launch, config)
        grid, loop = limited_grid(launch, config, ceil_div(rows.size, block_rows))
        scatter = bind(
            scatter_rows, grid, all_tensors(launch), **loop,
            **{f"{name}_row_stride": stride for name, stride in rows.strides.items()},
            **{f"{name}_col_stride": launch.tensor(name).strides[-1] for name in _OPERANDS},
            n_rows=rows.size, width=launch.tensor("index0").shape[-1], bound=bound,
            BLOCK_ROWS=block_rows, BLOCK_N=block_n, SLOTS=next_power_of_two(bound), INDEX=index_type(launch),
        )  # fmt: skip

        def run(x: Any, source: Any, index: Any, y: Any, valid: Any) -> None:
            scatter(x, source, index, y, valid.fill_(1))

        return run
