"""A split reduction, for too few rows to fill the device: each row is split across many programs.

The first launch writes each split's partial max and sum of exp. In the second, every program merges its rows'
partials in a fixed order, and writes its split of the result. So each element is read twice and written once.

With `PARTS_IN_OUTPUT` the partials need no scratch: each reader gets its own copy at the start of its split
of the output, which no other program overwrites.
"""

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from kernport.kernels.rows import count_tiles, row_arguments, row_tensors
from kernport.kernels.softmaxes.formulas import LOWEST, is_log, merge_statistics
from kernport.kernels.softmaxes.two_pass import (
    TwoPass,
    online_statistics,
    sum_gradient_terms,
    write_gradient,
    write_output,
)
from kernport.kernels.tiles import locate_rows
from kernport.records import Bind, Config, Launch, Runner, TensorInfo
from kernport.tuning import ConfigKey
from kernport.tuning.sizes import ceil_div

_PROGRAMS_PER_CORE = 4
_MAX_SPLITS = 512
_VARY_WITH_ROWS = ["n_splits", "n_blocks", "blocks_per_split", "partials_row_stride", "copy_stride"]


@triton.jit
def _locate_split(
    n_splits: tl.tensor, n_blocks: tl.tensor, blocks_per_split: tl.tensor, INDEX: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The program's row tile, its split, and that split's range of column blocks."""
    tile, split = tl.program_id(0) // n_splits, tl.program_id(0) % n_splits
    start = split * blocks_per_split
    return tl.cast(tile, INDEX), tl.cast(split, INDEX), start, tl.minimum(start + blocks_per_split, n_blocks)


@triton.jit
def _store_partial(
    slots: tl.tensor, values: tl.tensor, row_mask: tl.tensor, n_splits: tl.tensor, copy_stride: tl.tensor,
    MAX_SPLITS: tl.constexpr, IN_OUTPUT: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    if IN_OUTPUT:
        readers = tl.arange(0, MAX_SPLITS).to(INDEX)[None, :]
        tl.store(slots + readers * copy_stride, values, row_mask & (readers < n_splits))
    else:
        tl.store(slots, values, row_mask)


@triton.jit(do_not_specialize=_VARY_WITH_ROWS)
def split_forward(
    x_ptr: tl.tensor, y_ptr: tl.tensor, partials_ptr: tl.tensor,
    n_splits: tl.tensor, n_blocks: tl.tensor, blocks_per_split: tl.tensor, n_rows: tl.tensor,
    width: tl.tensor, x_group_stride: tl.tensor, x_row_stride: tl.tensor, x_col_stride: tl.tensor,
    y_group_stride: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    partials_row_stride: tl.tensor, copy_stride: tl.tensor,
    MERGE: tl.constexpr, LOG: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    MAX_SPLITS: tl.constexpr, IN_OUTPUT: tl.constexpr, INDEX: tl.constexpr, CACHE_HINTS: tl.constexpr,
) -> None:  # fmt: skip
    tile, split, start, end = _locate_split(n_splits, n_blocks, blocks_per_split, INDEX)
    group, rows = locate_rows(tile, n_rows, BLOCK_ROWS)
    x_rows = x_ptr + (group * x_group_stride + rows * x_row_stride)
    max_rows = partials_ptr + (group * n_rows + rows) * partials_row_stride
    sum_rows = max_rows + n_splits
    if MERGE:
        splits = tl.arange(0, MAX_SPLITS)[None, :]
        offsets, mask = split * copy_stride + splits, (rows < n_rows) & (splits < n_splits)
        maxes, sum_exps = tl.load(max_rows + offsets, mask, LOWEST), tl.load(sum_rows + offsets, mask, 0.0)
        row_max, sum_exp = merge_statistics(maxes, sum_exps, 1)
        if IN_OUTPUT:
            tl.debug_barrier()  # every warp has read the copy before any overwrites it
        y_rows = y_ptr + (group * y_group_stride + rows * y_row_stride)
        write_output(
            x_rows, x_col_stride, y_rows, y_col_stride, row_max, sum_exp, rows < n_rows, width, start, end,
            LOG, BLOCK_N, INDEX, CACHE_HINTS,
        )  # fmt: skip
    else:
        row_max, sum_exp = online_statistics(
            x_rows, x_col_stride, y_ptr, rows < n_rows, width, start, end,
            BLOCK_ROWS, BLOCK_N, INDEX, CACHE_HINTS,
        )  # fmt: skip
        _store_partial(
            max_rows + split, row_max, rows < n_rows, n_splits, copy_stride, MAX_SPLITS, IN_OUTPUT, INDEX
        )
        _store_partial(
            sum_rows + split, sum_exp, rows < n_rows, n_splits, copy_stride, MAX_SPLITS, IN_OUTPUT, INDEX
        )


@triton.jit(do_not_specialize=_VARY_WITH_ROWS)
def split_backward(
    dy_ptr: tl.tensor, y_ptr: tl.tensor, dx_ptr: tl.tensor, partials_ptr: tl.tensor,
    n_splits: tl.tensor, n_blocks: tl.tensor, blocks_per_split: tl.tensor, n_rows: tl.tensor,
    width: tl.tensor, dy_group_stride: tl.tensor, dy_row_stride: tl.tensor, dy_col_stride: tl.tensor,
    y_group_stride: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    dx_group_stride: tl.tensor, dx_row_stride: tl.tensor, dx_col_stride: tl.tensor,
    partials_row_stride: tl.tensor, copy_stride: tl.tensor,
    MERGE: tl.constexpr, LOG: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    MAX_SPLITS: tl.constexpr, IN_OUTPUT: tl.constexpr, INDEX: tl.constexpr, CACHE_HINTS: tl.constexpr,
) -> None:  # fmt: skip
    tile, split, start, end = _locate_split(n_splits, n_blocks, blocks_per_split, INDEX)
    group, rows = locate_rows(tile, n_rows, BLOCK_ROWS)
    dy_rows = dy_ptr + (group * dy_group_stride + rows * dy_row_stride)
    y_rows = y_ptr + (group * y_group_stride + rows * y_row_stride)
    sum_rows = partials_ptr + (group * n_rows + rows) * partials_row_stride
    if MERGE:
        splits = tl.arange(0, MAX_SPLITS)[None, :]
        sums = tl.load(sum_rows + split * copy_stride + splits, (rows < n_rows) & (splits < n_splits), 0.0)
        row_sum = tl.sum(sums, 1, keep_dims=True)
        if IN_OUTPUT:
            tl.debug_barrier()
        dx_rows = dx_ptr + (group * dx_group_stride + rows * dx_row_stride)
        write_gradient(
            dy_rows, dy_col_stride, y_rows, y_col_stride, dx_rows, dx_col_stride, row_sum,
            rows < n_rows, width, start, end, LOG, BLOCK_N, INDEX, CACHE_HINTS,
        )  # fmt: skip
    else:
        partial_sum = sum_gradient_terms(
            dy_rows, dy_col_stride, y_rows, y_col_stride, rows < n_rows, width, start, end,
            LOG, BLOCK_ROWS, BLOCK_N, INDEX, CACHE_HINTS,
        )  # fmt: skip
        _store_partial(
            sum_rows + split, partial_sum, rows < n_rows, n_splits, copy_stride, MAX_SPLITS, IN_OUTPUT, INDEX
        )


class Split(TwoPass):
    tile_elements = 4096
    run_bytes = 64

    config_keys = TwoPass.config_keys | {"PARTS_IN_OUTPUT": ConfigKey(kind=bool)}

    def cannot(self, launch: Launch) -> str | None:
        block_rows, _ = self.tile(launch, self.configs(launch)[0])
        if 2 * count_tiles(launch, block_rows) > launch.profile.cores:
            return "there are enough rows to fill the device"
        return None

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        n_tiles = count_tiles(launch, self.configs(launch)[0].meta["BLOCK_ROWS"])
        split_width = ceil_div(launch.sizes["width"] * n_tiles, launch.profile.cores)
        return {**super().tile_axes(launch), "BLOCK_N": split_width}

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        sizes, profile = launch.sizes, launch.profile
        block_rows, block_n = self.tile(launch, config)
        n_tiles = count_tiles(launch, block_rows)
        n_blocks = ceil_div(sizes["width"], block_n)
        max_splits = min(block_n, _MAX_SPLITS)  # so that the merge needs no more room than a pass
        per_core = config.meta.get("PROGRAMS_PER_CORE") or _PROGRAMS_PER_CORE
        programs = min(per_core * profile.cores, profile.max_flat_grid)
        blocks_per_split = ceil_div(n_blocks, min(max(1, programs // n_tiles), max_splits))
        n_splits = ceil_div(n_blocks, blocks_per_split)
        slots = n_splits * (1 if launch.kernel.backward else 2)
        in_output = config.meta.get("PARTS_IN_OUTPUT") and _room_in_output(
            launch, blocks_per_split * block_n, slots
        )
        placement = in_output or {"partials_row_stride": slots, "copy_stride": 0}
        scratch = TensorInfo.dense(
            [sizes["groups"] * sizes["rows"], placement["partials_row_stride"]], torch.float32
        )
        reduce, merge = (
            bind(
                split_backward if launch.kernel.backward else split_forward,
                (n_tiles * n_splits,),
                [*row_tensors(launch), scratch],
                **row_arguments(launch),
                **placement,
                n_splits=n_splits,
                n_blocks=n_blocks,
                blocks_per_split=blocks_per_split,
                MERGE=merging,
                LOG=is_log(launch),
                MAX_SPLITS=max_splits,
                IN_OUTPUT=bool(in_output),
            )
            for merging in (False, True)
        )
        allocate = bind.allocator(scratch)

        def run(*tensors: torch.Tensor) -> None:
            output = tensors[-1]
            partials = output.view(-1).view(torch.float32) if in_output else allocate()
            reduce(*tensors, partials)
            merge(*tensors, partials)

        return run


def _room_in_output(launch: Launch, split_width: int, slots: int) -> dict[str, Any] | None:
    """The strides of fp32 partials laid over the output, if each split is contiguous and can hold them."""
    output, width = row_tensors(launch)[-1], launch.sizes["width"]
    per_slot = 4 // output.dtype.itemsize
    rows_in_order = output.strides[2] == 1 and output.strides[1] in (0, width)
    shortest_split = width % split_width or split_width
    if not rows_in_order or width % per_slot or split_width % per_slot or shortest_split < slots * per_slot:
        return None
    return {"partials_row_stride": width // per_slot, "copy_stride": split_width // per_slot}
