"""The two passes of an online softmax over columns `start` to `end`, for rows that do not fit in NRAM.

A core reduces a whole tile with no barrier, so it keeps one accumulator per row, where a GPU keeps one per
lane. That leaves NRAM to the tiles in flight. The `*_rows` pointers point to each row's first element.
"""

from collections.abc import Mapping

import triton
import triton.language as tl

from kernport import Config, Footprint, Launch
from kernport.kernels.rows import rows_per_core
from kernport.kernels.softmaxes.formulas import (
    LOWEST,
    PADDING,
    as_logits,
    gradient_terms,
    input_gradient,
    normalize,
    online_softmax_row_step,
)
from kernport.tuning import powers_of_two
from kernport_mlu.row_tiles import PerCore, aligned_tile, columns_from
from kernport_mlu.softmaxes.nram import tile_footprint


@triton.jit
def online_statistics(
    x_rows: tl.tensor, x_col_stride: tl.tensor, y_ptr: tl.tensor, row_mask: tl.tensor,
    start: tl.tensor, end: tl.tensor, BLOCK_N: tl.constexpr, AXIS: tl.constexpr, INDEX: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    row_max = tl.full(row_mask.shape, LOWEST, tl.float32)
    sum_exp = tl.full(row_mask.shape, 0.0, tl.float32)
    for block_start in range(start, end, BLOCK_N):
        cols = columns_from(block_start, BLOCK_N, AXIS, INDEX)
        x = as_logits(tl.load(x_rows + cols * x_col_stride, row_mask & (cols < end), PADDING), y_ptr)
        row_max, sum_exp = online_softmax_row_step(x, row_max, sum_exp, AXIS)
    return row_max, sum_exp


@triton.jit
def write_output(
    x_rows: tl.tensor, x_col_stride: tl.tensor, y_rows: tl.tensor, y_col_stride: tl.tensor,
    row_max: tl.tensor, sum_exp: tl.tensor, row_mask: tl.tensor, start: tl.tensor, end: tl.tensor,
    LOG: tl.constexpr, BLOCK_N: tl.constexpr, AXIS: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    for block_start in range(start, end, BLOCK_N):
        cols = columns_from(block_start, BLOCK_N, AXIS, INDEX)
        mask = row_mask & (cols < end)
        x = as_logits(tl.load(x_rows + cols * x_col_stride, mask), y_rows)
        tl.store(y_rows + cols * y_col_stride, normalize(x, row_max, sum_exp, LOG), mask)


@triton.jit
def sum_gradient_terms(
    dy_rows: tl.tensor, dy_col_stride: tl.tensor, y_rows: tl.tensor, y_col_stride: tl.tensor,
    row_mask: tl.tensor, start: tl.tensor, end: tl.tensor,
    LOG: tl.constexpr, BLOCK_N: tl.constexpr, AXIS: tl.constexpr, INDEX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    row_sum = tl.full(row_mask.shape, 0.0, tl.float32)
    for block_start in range(start, end, BLOCK_N):
        cols = columns_from(block_start, BLOCK_N, AXIS, INDEX)
        mask = row_mask & (cols < end)
        dy = tl.load(dy_rows + cols * dy_col_stride, mask, 0.0)
        y = tl.load(y_rows + cols * y_col_stride, mask, 0.0)  # dead code if LOG
        row_sum += tl.sum(gradient_terms(dy, y, LOG), AXIS, keep_dims=True)
    return row_sum


@triton.jit
def write_gradient(
    dy_rows: tl.tensor, dy_col_stride: tl.tensor, y_rows: tl.tensor, y_col_stride: tl.tensor,
    dx_rows: tl.tensor, dx_col_stride: tl.tensor, row_sum: tl.tensor,
    row_mask: tl.tensor, start: tl.tensor, end: tl.tensor,
    LOG: tl.constexpr, BLOCK_N: tl.constexpr, AXIS: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    for block_start in range(start, end, BLOCK_N):
        cols = columns_from(block_start, BLOCK_N, AXIS, INDEX)
        mask = row_mask & (cols < end)
        dy, y = tl.load(dy_rows + cols * dy_col_stride, mask), tl.load(y_rows + cols * y_col_stride, mask)
        tl.store(dx_rows + cols * dx_col_stride, input_gradient(dy, y, row_sum, LOG), mask)


class TwoPass(PerCore):
    """The configs and footprint of the schedules built from these passes. The pruner grows their tiles."""

    config_keys = powers_of_two("BLOCK_ROWS", "BLOCK_N")

    def configs(self, launch: Launch) -> list[Config]:
        block_rows, _ = aligned_tile(launch)
        return [Config(meta={"BLOCK_ROWS": block_rows, "BLOCK_N": 4096 // block_rows})]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK_N": launch.sizes["width"], "BLOCK_ROWS": rows_per_core(launch)}

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        return tile_footprint(launch, config, loops=True)
