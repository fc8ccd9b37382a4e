"""A split reduction, for fewer rows than cores: rows are split so that every core gets equally many splits.

The first launch writes each split's partial max and sum of exp to scratch. In the second, a core merges its
rows' partials in a fixed order, and writes its splits of the result.
"""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl

from kernport import Bind, Config, Launch, Runner, TensorInfo, ceil_div, gcd, next_power_of_two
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
    online_statistics,
    sum_gradient_terms,
    write_gradient,
    write_output,
)

_VARY_WITH_ROWS = [*VARY_WITH_ROWS, "n_splits", "split_width", "sums_offset"]


@triton.jit
def _locate_split(
    item: tl.tensor, n_splits: tl.tensor, split_width: tl.tensor, width: tl.tensor, INDEX: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The work item's row tile, its split, and that split's range of columns."""
    split = tl.cast(item, INDEX) % n_splits
    return item // n_splits, split, split * split_width, tl.minimum((split + 1) * split_width, width)


@triton.jit(do_not_specialize=_VARY_WITH_ROWS)
def partials_forward(
    x_ptr: tl.tensor, y_ptr: tl.tensor, partials_ptr: tl.tensor,
    n_splits: tl.tensor, split_width: tl.tensor, sums_offset: tl.tensor,
    n_tiles: tl.tensor, tiles_per_group: tl.tensor, tile_rows: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, x_col_stride: tl.tensor,
    y_group_stride: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    MERGE: tl.constexpr, LOG: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    MAX_SPLITS: tl.constexpr, AXIS: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    for item in range(tl.program_id(0), n_tiles * n_splits, tl.num_programs(0)):
        tile, split, start, end = _locate_split(item, n_splits, split_width, width, INDEX)
        group, rows, row_mask = locate_tile(tile, tiles_per_group, tile_rows, n_rows, BLOCK_ROWS, AXIS, INDEX)
        x_rows = x_ptr + group * x_group_stride + rows * x_row_stride
        max_rows = partials_ptr + (group * n_rows + rows) * n_splits
        if MERGE:
            splits = columns_from(0, MAX_SPLITS, AXIS, INDEX)
            maxes = tl.load(max_rows + splits, row_mask & (splits < n_splits), LOWEST)
            sum_exps = tl.load(max_rows + sums_offset + splits, row_mask & (splits < n_splits), 0.0)
            row_max, sum_exp = merge_statistics(maxes, sum_exps, AXIS)
            y_rows = y_ptr + group * y_group_stride + rows * y_row_stride
            write_output(
                x_rows, x_col_stride, y_rows, y_col_stride, row_max, sum_exp, row_mask, start, end,
                LOG, BLOCK_N, AXIS, INDEX,
            )  # fmt: skip
        else:
            row_max, sum_exp = online_statistics(
                x_rows, x_col_stride, y_ptr, row_mask, start, end, BLOCK_N, AXIS, INDEX
            )
            tl.store(max_rows + split, row_max, row_mask)
            tl.store(max_rows + sums_offset + split, sum_exp, row_mask)


@triton.jit(do_not_specialize=_VARY_WITH_ROWS)
def partials_backward(
    dy_ptr: tl.tensor, y_ptr: tl.tensor, dx_ptr: tl.tensor, partials_ptr: tl.tensor,
    n_splits: tl.tensor, split_width: tl.tensor,
    n_tiles: tl.tensor, tiles_per_group: tl.tensor, tile_rows: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    dy_group_stride: tl.tensor, dy_row_stride: tl.tensor, dy_col_stride: tl.tensor,
    y_group_stride: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    dx_group_stride: tl.tensor, dx_row_stride: tl.tensor, dx_col_stride: tl.tensor,
    MERGE: tl.constexpr, LOG: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    MAX_SPLITS: tl.constexpr, AXIS: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    for item in range(tl.program_id(0), n_tiles * n_splits, tl.num_programs(0)):
        tile, split, start, end = _locate_split(item, n_splits, split_width, width, INDEX)
        group, rows, row_mask = locate_tile(tile, tiles_per_group, tile_rows, n_rows, BLOCK_ROWS, AXIS, INDEX)
        dy_rows = dy_ptr + group * dy_group_stride + rows * dy_row_stride
        y_rows = y_ptr + group * y_group_stride + rows * y_row_stride
        sum_rows = partials_ptr + (group * n_rows + rows) * n_splits
        if MERGE:
            splits = columns_from(0, MAX_SPLITS, AXIS, INDEX)
            row_sum = tl.sum(
                tl.load(sum_rows + splits, row_mask & (splits < n_splits), 0.0), AXIS, keep_dims=True
            )
            dx_rows = dx_ptr + group * dx_group_stride + rows * dx_row_stride
            write_gradient(
                dy_rows, dy_col_stride, y_rows, y_col_stride, dx_rows, dx_col_stride, row_sum,
                row_mask, start, end, LOG, BLOCK_N, AXIS, INDEX,
            )  # fmt: skip
        else:
            partial_sum = sum_gradient_terms(
                dy_rows, dy_col_stride, y_rows, y_col_stride, row_mask, start, end, LOG, BLOCK_N, AXIS, INDEX
            )
            tl.store(sum_rows + split, partial_sum, row_mask)


class Partials(TwoPass):
    def cannot(self, launch: Launch) -> str | None:
        if count_tiles(launch, aligned_tile(launch)[0]) >= launch.profile.cores:
            return "there are enough rows for every core"
        return "the rows are too short to split" if _count_splits(launch) == 1 else None

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        split_width = ceil_div(launch.sizes["width"], _count_splits(launch))
        return {"BLOCK_N": split_width, "BLOCK_ROWS": aligned_tile(launch)[0]}

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        _, arguments = balanced_grid(launch, config)
        # No more splits than a tile has columns, so that the merge needs no more NRAM than a pass.
        max_splits = min(config.meta["BLOCK_N"], next_power_of_two(launch.profile.cores))
        width, step = launch.sizes["width"], aligned_tile(launch)[1]
        split_width = step * ceil_div(width, step * min(_count_splits(launch), max_splits))
        n_splits = ceil_div(width, split_width)
        slots = count_rows(launch) * n_splits
        scratch = TensorInfo.dense([1 if launch.kernel.backward else 2, slots], torch.float32)
        reduce, merge = [
            bind(
                partials_backward if launch.kernel.backward else partials_forward,
                (min(count_programs(launch, config), arguments["n_tiles"] * n_splits),),
                [*row_tensors(launch), scratch],
                **arguments,
                n_splits=n_splits,
                split_width=split_width,
                sums_offset=slots,
                MERGE=merging,
                LOG=is_log(launch),
                MAX_SPLITS=max_splits,
            )
            for merging in (False, True)
        ]
        allocate = bind.allocator(scratch)

        def run(*tensors: torch.Tensor) -> None:
            partials = allocate()
            reduce(*tensors, partials)
            merge(*tensors, partials)

        return run


def _count_splits(launch: Launch) -> int:
    """The fewest splits that divide the work evenly among the cores, unless they would be too small."""
    cores, block_rows = launch.profile.cores, aligned_tile(launch)[0]
    even = cores // gcd(cores, count_tiles(launch, block_rows))
    elements = launch.sizes["width"] * min(block_rows, launch.sizes["rows"])
    return max(1, min(even, elements // min_elements_per_core(launch)))
