"""Fewer rows than cores: each row is cut into parts, so that every core gets as many of them.

One launch leaves each part's statistics in scratch memory. In a second, a core merges those of its rows, in
a fixed order, and writes its parts of the result.
"""

import math
from collections.abc import Mapping

import torch
import triton
import triton.language as tl

from kernport import Bind, Config, Launch, Runner, TensorInfo, ceil_div, next_power_of_two
from kernport.kernels.rows import count_rows, count_tiles, row_tensors
from kernport.kernels.softmaxes.formulas import LOWEST, is_log, merge_statistics
from kernport_mlu.row_tiles import (
    VARY_WITH_ROWS,
    aligned_tile,
    balanced_grid,
    columns_from,
    count_programs,
    locate_tile,
    min_elements_per_core,
)
from kernport_mlu.softmaxes.passes import (
    TwoPass,
    running_gradient_sum,
    running_statistics,
    write_gradient,
    write_output,
)

_VARY_WITH_ROWS = [*VARY_WITH_ROWS, "n_parts", "part_width", "totals_offset"]


@triton.jit
def _locate_part(
    item: tl.tensor, n_parts: tl.tensor, part_width: tl.tensor, width: tl.tensor, INDEX: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The tile of rows, the part of them, and that part's first and end column."""
    part = tl.cast(item, INDEX) % n_parts
    return item // n_parts, part, part * part_width, tl.minimum((part + 1) * part_width, width)


@triton.jit(do_not_specialize=_VARY_WITH_ROWS)
def partials_forward(
    x_ptr: tl.tensor, y_ptr: tl.tensor, scratch_ptr: tl.tensor,
    n_parts: tl.tensor, part_width: tl.tensor, totals_offset: tl.tensor,
    n_tiles: tl.tensor, tiles_per_group: tl.tensor, tile_rows: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, x_col_stride: tl.tensor,
    y_group_stride: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    MERGE: tl.constexpr, LOG: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    MAX_PARTS: tl.constexpr, AXIS: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    for item in range(tl.program_id(0), n_tiles * n_parts, tl.num_programs(0)):
        tile, part, first, end = _locate_part(item, n_parts, part_width, width, INDEX)
        group, rows, in_use = locate_tile(tile, tiles_per_group, tile_rows, n_rows, BLOCK_ROWS, AXIS, INDEX)
        x_rows = x_ptr + group * x_group_stride + rows * x_row_stride
        peak_rows = scratch_ptr + (group * n_rows + rows) * n_parts
        if MERGE:
            parts = columns_from(0, MAX_PARTS, AXIS, INDEX)
            peaks = tl.load(peak_rows + parts, in_use & (parts < n_parts), LOWEST)
            totals = tl.load(peak_rows + totals_offset + parts, in_use & (parts < n_parts), 0.0)
            peak, total = merge_statistics(peaks, totals, AXIS)
            y_rows = y_ptr + group * y_group_stride + rows * y_row_stride
            write_output(
                x_rows, x_col_stride, y_rows, y_col_stride, peak, total, in_use, first, end,
                LOG, BLOCK_N, AXIS, INDEX,
            )  # fmt: skip
        else:
            peak, total = running_statistics(
                x_rows, x_col_stride, y_ptr, in_use, first, end, BLOCK_N, AXIS, INDEX
            )
            tl.store(peak_rows + part, peak, in_use)
            tl.store(peak_rows + totals_offset + part, total, in_use)


@triton.jit(do_not_specialize=_VARY_WITH_ROWS)
def partials_backward(
    dy_ptr: tl.tensor, y_ptr: tl.tensor, dx_ptr: tl.tensor, scratch_ptr: tl.tensor,
    n_parts: tl.tensor, part_width: tl.tensor,
    n_tiles: tl.tensor, tiles_per_group: tl.tensor, tile_rows: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    dy_group_stride: tl.tensor, dy_row_stride: tl.tensor, dy_col_stride: tl.tensor,
    y_group_stride: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    dx_group_stride: tl.tensor, dx_row_stride: tl.tensor, dx_col_stride: tl.tensor,
    MERGE: tl.constexpr, LOG: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    MAX_PARTS: tl.constexpr, AXIS: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    for item in range(tl.program_id(0), n_tiles * n_parts, tl.num_programs(0)):
        tile, part, first, end = _locate_part(item, n_parts, part_width, width, INDEX)
        group, rows, in_use = locate_tile(tile, tiles_per_group, tile_rows, n_rows, BLOCK_ROWS, AXIS, INDEX)
        dy_rows = dy_ptr + group * dy_group_stride + rows * dy_row_stride
        y_rows = y_ptr + group * y_group_stride + rows * y_row_stride
        sum_rows = scratch_ptr + (group * n_rows + rows) * n_parts
        if MERGE:
            parts = columns_from(0, MAX_PARTS, AXIS, INDEX)
            row_sum = tl.sum(tl.load(sum_rows + parts, in_use & (parts < n_parts), 0.0), AXIS, keep_dims=True)
            dx_rows = dx_ptr + group * dx_group_stride + rows * dx_row_stride
            write_gradient(
                dy_rows, dy_col_stride, y_rows, y_col_stride, dx_rows, dx_col_stride, row_sum,
                in_use, first, end, LOG, BLOCK_N, AXIS, INDEX,
            )  # fmt: skip
        else:
            part_sum = running_gradient_sum(
                dy_rows, dy_col_stride, y_rows, y_col_stride, in_use, first, end, LOG, BLOCK_N, AXIS, INDEX
            )
            tl.store(sum_rows + part, part_sum, in_use)


class Partials(TwoPass):
    def cannot(self, launch: Launch) -> str | None:
        if count_tiles(launch, aligned_tile(launch)[0]) >= launch.profile.cores:
            return "there are enough rows for every core"
        return "the rows are too short to share" if _count_parts(launch) == 1 else None

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        part_width = ceil_div(launch.sizes["width"], _count_parts(launch))
        return {"BLOCK_N": part_width, "BLOCK_ROWS": aligned_tile(launch)[0]}

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        _, arguments = balanced_grid(launch, config)
        # No more parts than a tile has columns, so that the merge needs no more NRAM than a pass.
        max_parts = min(config.meta["BLOCK_N"], next_power_of_two(launch.profile.cores))
        width, step = launch.sizes["width"], aligned_tile(launch)[1]
        part_width = step * ceil_div(width, step * min(_count_parts(launch), max_parts))
        n_parts = ceil_div(width, part_width)
        slots = count_rows(launch) * n_parts
        scratch = TensorInfo.dense([1 if launch.kernel.backward else 2, slots], torch.float32)
        reduce, merge = [
            bind(
                partials_backward if launch.kernel.backward else partials_forward,
                (min(count_programs(launch, config), arguments["n_tiles"] * n_parts),),
                [*row_tensors(launch), scratch],
                **arguments,
                n_parts=n_parts,
                part_width=part_width,
                totals_offset=slots,
                MERGE=merging,
                LOG=is_log(launch),
                MAX_PARTS=max_parts,
            )
            for merging in (False, True)
        ]
        allocate = bind.allocator(scratch)

        def run(*tensors: torch.Tensor) -> None:
            statistics = allocate()
            reduce(*tensors, statistics)
            merge(*tensors, statistics)

        return run


def _count_parts(launch: Launch) -> int:
    """The fewest that divide the work evenly among the cores, unless they would be too small."""
    cores, block_rows = launch.profile.cores, aligned_tile(launch)[0]
    even = cores // math.gcd(cores, count_tiles(launch, block_rows))
    elements = launch.sizes["width"] * min(block_rows, launch.sizes["rows"])
    return max(1, min(even, elements // min_elements_per_core(launch)))
