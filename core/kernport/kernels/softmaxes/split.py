"""Too few rows to fill the device: many programs share each row.

One launch posts each part's statistics. In a second, every program merges its rows' parts, in a fixed order,
and writes its own part of the result. With `PARTS_IN_OUTPUT` this needs no scratch: each reader gets a copy
of the statistics at the start of its own part of the output, which no other program overwrites.
"""

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from kernport.kernels.rows import count_tiles, row_arguments, row_tensors
from kernport.kernels.softmaxes.formulas import LOWEST, is_log, merge_statistics
from kernport.kernels.softmaxes.sweeps import (
    Swept,
    sweep_gradient,
    sweep_gradient_sum,
    sweep_output,
    sweep_statistics,
)
from kernport.kernels.tiles import locate_rows
from kernport.records import Bind, Config, Launch, Runner, TensorInfo
from kernport.tuning import ConfigKey
from kernport.tuning.sizes import ceil_div

_PROGRAMS_PER_CORE = 4
_MAX_PARTS = 512
_VARY_WITH_ROWS = ["n_parts", "n_blocks", "blocks_per_part", "parts_row_stride", "copy_stride"]


@triton.jit
def _locate_part(
    n_parts: tl.tensor, n_blocks: tl.tensor, blocks_per_part: tl.tensor, INDEX: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The program's tile of rows, its part of them, and that part's first and end block."""
    tile, part = tl.program_id(0) // n_parts, tl.program_id(0) % n_parts
    first = part * blocks_per_part
    return tl.cast(tile, INDEX), tl.cast(part, INDEX), first, tl.minimum(first + blocks_per_part, n_blocks)


@triton.jit
def _post(
    slots: tl.tensor, values: tl.tensor, row_mask: tl.tensor, n_parts: tl.tensor, copy_stride: tl.tensor,
    MAX_PARTS: tl.constexpr, COPIES: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    if COPIES:
        readers = tl.arange(0, MAX_PARTS).to(INDEX)[None, :]
        tl.store(slots + readers * copy_stride, values, row_mask & (readers < n_parts))
    else:
        tl.store(slots, values, row_mask)


@triton.jit(do_not_specialize=_VARY_WITH_ROWS)
def split_forward(
    x_ptr: tl.tensor, y_ptr: tl.tensor, parts_ptr: tl.tensor,
    n_parts: tl.tensor, n_blocks: tl.tensor, blocks_per_part: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, x_col_stride: tl.tensor,
    y_group_stride: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    parts_row_stride: tl.tensor, copy_stride: tl.tensor,
    MERGE: tl.constexpr, LOG: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    MAX_PARTS: tl.constexpr, COPIES: tl.constexpr, INDEX: tl.constexpr, CACHE_HINTS: tl.constexpr,
) -> None:  # fmt: skip
    tile, part, first, end = _locate_part(n_parts, n_blocks, blocks_per_part, INDEX)
    group, rows = locate_rows(tile, n_rows, BLOCK_ROWS)
    x_rows = x_ptr + (group * x_group_stride + rows * x_row_stride)
    peak_rows = parts_ptr + (group * n_rows + rows) * parts_row_stride
    total_rows = peak_rows + n_parts
    if MERGE:
        parts = tl.arange(0, MAX_PARTS)[None, :]
        at, mask = part * copy_stride + parts, (rows < n_rows) & (parts < n_parts)
        peaks, totals = tl.load(peak_rows + at, mask, LOWEST), tl.load(total_rows + at, mask, 0.0)
        peak, total = merge_statistics(peaks, totals, 1)
        if COPIES:
            tl.debug_barrier()  # every warp has read the copy before any overwrites it
        y_rows = y_ptr + (group * y_group_stride + rows * y_row_stride)
        sweep_output(
            x_rows, x_col_stride, y_rows, y_col_stride, peak, total, rows < n_rows, width, first, end,
            LOG, BLOCK_N, INDEX, CACHE_HINTS,
        )  # fmt: skip
    else:
        peak, total = sweep_statistics(
            x_rows, x_col_stride, y_ptr, rows < n_rows, width, first, end,
            BLOCK_ROWS, BLOCK_N, INDEX, CACHE_HINTS,
        )  # fmt: skip
        _post(peak_rows + part, peak, rows < n_rows, n_parts, copy_stride, MAX_PARTS, COPIES, INDEX)
        _post(total_rows + part, total, rows < n_rows, n_parts, copy_stride, MAX_PARTS, COPIES, INDEX)


@triton.jit(do_not_specialize=_VARY_WITH_ROWS)
def split_backward(
    dy_ptr: tl.tensor, y_ptr: tl.tensor, dx_ptr: tl.tensor, parts_ptr: tl.tensor,
    n_parts: tl.tensor, n_blocks: tl.tensor, blocks_per_part: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    dy_group_stride: tl.tensor, dy_row_stride: tl.tensor, dy_col_stride: tl.tensor,
    y_group_stride: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    dx_group_stride: tl.tensor, dx_row_stride: tl.tensor, dx_col_stride: tl.tensor,
    parts_row_stride: tl.tensor, copy_stride: tl.tensor,
    MERGE: tl.constexpr, LOG: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    MAX_PARTS: tl.constexpr, COPIES: tl.constexpr, INDEX: tl.constexpr, CACHE_HINTS: tl.constexpr,
) -> None:  # fmt: skip
    tile, part, first, end = _locate_part(n_parts, n_blocks, blocks_per_part, INDEX)
    group, rows = locate_rows(tile, n_rows, BLOCK_ROWS)
    dy_rows = dy_ptr + (group * dy_group_stride + rows * dy_row_stride)
    y_rows = y_ptr + (group * y_group_stride + rows * y_row_stride)
    sum_rows = parts_ptr + (group * n_rows + rows) * parts_row_stride
    if MERGE:
        parts = tl.arange(0, MAX_PARTS)[None, :]
        sums = tl.load(sum_rows + part * copy_stride + parts, (rows < n_rows) & (parts < n_parts), 0.0)
        row_sum = tl.sum(sums, 1, keep_dims=True)
        if COPIES:
            tl.debug_barrier()
        dx_rows = dx_ptr + (group * dx_group_stride + rows * dx_row_stride)
        sweep_gradient(
            dy_rows, dy_col_stride, y_rows, y_col_stride, dx_rows, dx_col_stride, row_sum,
            rows < n_rows, width, first, end, LOG, BLOCK_N, INDEX, CACHE_HINTS,
        )  # fmt: skip
    else:
        part_sum = sweep_gradient_sum(
            dy_rows, dy_col_stride, y_rows, y_col_stride, rows < n_rows, width, first, end,
            LOG, BLOCK_ROWS, BLOCK_N, INDEX, CACHE_HINTS,
        )  # fmt: skip
        _post(sum_rows + part, part_sum, rows < n_rows, n_parts, copy_stride, MAX_PARTS, COPIES, INDEX)


class Split(Swept):
    tile_elements = 4096
    run_bytes = 64

    config_keys = Swept.config_keys | {"PARTS_IN_OUTPUT": ConfigKey(kind=bool)}

    def cannot(self, launch: Launch) -> str | None:
        block_rows, _ = self.tile(launch, self.configs(launch)[0])
        if 2 * count_tiles(launch, block_rows) > launch.profile.cores:
            return "there are enough rows to fill the device"
        return None

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        n_tiles = count_tiles(launch, self.configs(launch)[0].meta["BLOCK_ROWS"])
        part_width = ceil_div(launch.sizes["width"] * n_tiles, launch.profile.cores)
        return {**super().tile_axes(launch), "BLOCK_N": part_width}

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        sizes, profile = launch.sizes, launch.profile
        block_rows, block_n = self.tile(launch, config)
        n_tiles = count_tiles(launch, block_rows)
        n_blocks = ceil_div(sizes["width"], block_n)
        max_parts = min(block_n, _MAX_PARTS)  # so that the merge needs no more room than a sweep
        per_core = config.meta.get("PROGRAMS_PER_CORE") or _PROGRAMS_PER_CORE
        programs = min(per_core * profile.cores, profile.max_flat_grid)
        blocks_per_part = ceil_div(n_blocks, min(max(1, programs // n_tiles), max_parts))
        n_parts = ceil_div(n_blocks, blocks_per_part)
        slots = n_parts * (1 if launch.kernel.backward else 2)
        in_output = config.meta.get("PARTS_IN_OUTPUT") and _room_in_output(
            launch, blocks_per_part * block_n, slots
        )
        placement = in_output or {"parts_row_stride": slots, "copy_stride": 0}
        scratch = TensorInfo.dense(
            [sizes["groups"] * sizes["rows"], placement["parts_row_stride"]], torch.float32
        )
        reduce, merge = (
            bind(
                split_backward if launch.kernel.backward else split_forward,
                (n_tiles * n_parts,),
                [*row_tensors(launch), scratch],
                **row_arguments(launch),
                **placement,
                n_parts=n_parts,
                n_blocks=n_blocks,
                blocks_per_part=blocks_per_part,
                MERGE=merging,
                LOG=is_log(launch),
                MAX_PARTS=max_parts,
                COPIES=bool(in_output),
            )
            for merging in (False, True)
        )
        allocate = bind.allocator(scratch)

        def run(*tensors: torch.Tensor) -> None:
            output = tensors[-1]
            parts = output.view(-1).view(torch.float32) if in_output else allocate()
            reduce(*tensors, parts)
            merge(*tensors, parts)

        return run


def _room_in_output(launch: Launch, part_width: int, slots: int) -> dict[str, Any] | None:
    """The strides of float32 slots laid over the output, if every part of it is contiguous and holds them."""
    output, width = row_tensors(launch)[-1], launch.sizes["width"]
    per_slot = 4 // output.dtype.itemsize
    rows_in_order = output.strides[2] == 1 and output.strides[1] in (0, width)
    shortest_part = width % part_width or part_width
    if not rows_in_order or width % per_slot or part_width % per_slot or shortest_part < slots * per_slot:
        return None
    return {"parts_row_stride": width // per_slot, "copy_stride": part_width // per_slot}
