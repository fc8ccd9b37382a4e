"""Too few rows to fill the device: many programs share each row.

One launch leaves each part's statistics in scratch. In a second, every program merges its rows' parts, in a
fixed order, and writes its own part of the result.
"""

import torch
import triton
import triton.language as tl

from kernport.kernels.rows import count_tiles, row_arguments, tensor_infos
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
from kernport.tuning.sizes import ceil_div

_PROGRAMS_PER_CORE = 4
_MAX_PARTS = 512
_COUNTS = ["n_parts", "n_blocks", "blocks_per_part"]


@triton.jit
def _locate_part(
    n_parts: tl.tensor, n_blocks: tl.tensor, blocks_per_part: tl.tensor, INDEX: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The program's tile of rows, its part of them, and that part's first and end block."""
    part = tl.program_id(0) % n_parts
    first = part * blocks_per_part
    return (
        tl.cast(tl.program_id(0) // n_parts, INDEX),
        part,
        first,
        tl.minimum(first + blocks_per_part, n_blocks),
    )


@triton.jit(do_not_specialize=_COUNTS)
def split_forward(
    x_ptr: tl.tensor, y_ptr: tl.tensor, parts_ptr: tl.tensor,
    n_parts: tl.tensor, n_blocks: tl.tensor, blocks_per_part: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, x_col_stride: tl.tensor,
    y_group_stride: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    MERGE: tl.constexpr, LOG: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    MAX_PARTS: tl.constexpr, INDEX: tl.constexpr, CACHE_HINTS: tl.constexpr,
) -> None:  # fmt: skip
    tile, part, first, end = _locate_part(n_parts, n_blocks, blocks_per_part, INDEX)
    group, rows = locate_rows(tile, n_rows, BLOCK_ROWS)
    x_rows = x_ptr + (group * x_group_stride + rows * x_row_stride)
    peak_rows = parts_ptr + (group * n_rows + rows) * 2 * n_parts
    total_rows = peak_rows + n_parts
    if MERGE:
        parts = tl.arange(0, MAX_PARTS)[None, :]
        mask = (rows < n_rows) & (parts < n_parts)
        peaks = tl.load(peak_rows + parts, mask, LOWEST)
        peak, total = merge_statistics(peaks, tl.load(total_rows + parts, mask, 0.0))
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
        tl.store(peak_rows + part, peak, rows < n_rows)
        tl.store(total_rows + part, total, rows < n_rows)


@triton.jit(do_not_specialize=_COUNTS)
def split_backward(
    dy_ptr: tl.tensor, y_ptr: tl.tensor, dx_ptr: tl.tensor, parts_ptr: tl.tensor,
    n_parts: tl.tensor, n_blocks: tl.tensor, blocks_per_part: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    dy_group_stride: tl.tensor, dy_row_stride: tl.tensor, dy_col_stride: tl.tensor,
    y_group_stride: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    dx_group_stride: tl.tensor, dx_row_stride: tl.tensor, dx_col_stride: tl.tensor,
    MERGE: tl.constexpr, LOG: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    MAX_PARTS: tl.constexpr, INDEX: tl.constexpr, CACHE_HINTS: tl.constexpr,
) -> None:  # fmt: skip
    tile, part, first, end = _locate_part(n_parts, n_blocks, blocks_per_part, INDEX)
    group, rows = locate_rows(tile, n_rows, BLOCK_ROWS)
    dy_rows = dy_ptr + (group * dy_group_stride + rows * dy_row_stride)
    y_rows = y_ptr + (group * y_group_stride + rows * y_row_stride)
    sum_rows = parts_ptr + (group * n_rows + rows) * n_parts
    if MERGE:
        parts = tl.arange(0, MAX_PARTS)[None, :]
        row_sum = tl.sum(
            tl.load(sum_rows + parts, (rows < n_rows) & (parts < n_parts), 0.0), 1, keep_dims=True
        )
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
        tl.store(sum_rows + part, part_sum, rows < n_rows)


class Split(Swept):
    tile_elements = 4096
    run_bytes = 64

    def cannot(self, launch: Launch) -> str | None:
        block_rows, _ = self.tile(launch, self.configs(launch)[0])
        if 2 * count_tiles(launch, block_rows) > launch.profile.cores:
            return "there are enough rows to fill the device"
        return None

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        sizes, profile = launch.sizes, launch.profile
        block_rows, block_n = self.tile(launch, config)
        n_tiles = count_tiles(launch, block_rows)
        n_blocks = ceil_div(sizes["width"], block_n)
        max_parts = min(block_n, _MAX_PARTS)  # so that the merge needs no more room than a sweep
        programs = min(_PROGRAMS_PER_CORE * profile.cores, profile.max_flat_grid)
        blocks_per_part = ceil_div(n_blocks, min(max(1, programs // n_tiles), max_parts))
        n_parts = ceil_div(n_blocks, blocks_per_part)
        statistics = 1 if launch.kernel.backward else 2
        scratch = TensorInfo.dense([sizes["groups"] * sizes["rows"], statistics, n_parts], torch.float32)
        reduce, merge = (
            bind(
                split_backward if launch.kernel.backward else split_forward,
                (n_tiles * n_parts,),
                [*tensor_infos(launch), scratch],
                **row_arguments(launch),
                n_parts=n_parts,
                n_blocks=n_blocks,
                blocks_per_part=blocks_per_part,
                MERGE=merging,
                LOG=is_log(launch),
                MAX_PARTS=max_parts,
            )
            for merging in (False, True)
        )

        def run(*tensors: torch.Tensor) -> None:
            parts = scratch.empty(tensors[0].device)
            reduce(*tensors, parts)
            merge(*tensors, parts)

        return run
