"""Two-pass online softmax: a core reads its rows once for the max and sum of exp, and again to write."""

import triton
import triton.language as tl

from kernport import Bind, Config, Launch, Runner
from kernport.kernels.rows import row_tensors
from kernport.kernels.softmaxes.formulas import is_log
from kernport_mlu.row_tiles import VARY_WITH_ROWS, balanced_grid, locate_tile
from kernport_mlu.softmaxes.passes import (
    TwoPass,
    online_statistics,
    sum_gradient_terms,
    write_gradient,
    write_output,
)


@triton.jit(do_not_specialize=VARY_WITH_ROWS)
def column_loop_forward(
    x_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, tiles_per_group: tl.tensor, tile_rows: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, x_col_stride: tl.tensor,
    y_group_stride: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    LOG: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    AXIS: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        group, rows, row_mask = locate_tile(tile, tiles_per_group, tile_rows, n_rows, BLOCK_ROWS, AXIS, INDEX)
        x_rows = x_ptr + group * x_group_stride + rows * x_row_stride
        y_rows = y_ptr + group * y_group_stride + rows * y_row_stride
        row_max, sum_exp = online_statistics(
            x_rows, x_col_stride, y_ptr, row_mask, 0, width, BLOCK_N, AXIS, INDEX
        )
        write_output(
            x_rows, x_col_stride, y_rows, y_col_stride, row_max, sum_exp, row_mask, 0, width,
            LOG, BLOCK_N, AXIS, INDEX,
        )  # fmt: skip


@triton.jit(do_not_specialize=VARY_WITH_ROWS)
def column_loop_backward(
    dy_ptr: tl.tensor, y_ptr: tl.tensor, dx_ptr: tl.tensor,
    n_tiles: tl.tensor, tiles_per_group: tl.tensor, tile_rows: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    dy_group_stride: tl.tensor, dy_row_stride: tl.tensor, dy_col_stride: tl.tensor,
    y_group_stride: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    dx_group_stride: tl.tensor, dx_row_stride: tl.tensor, dx_col_stride: tl.tensor,
    LOG: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    AXIS: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        group, rows, row_mask = locate_tile(tile, tiles_per_group, tile_rows, n_rows, BLOCK_ROWS, AXIS, INDEX)
        dy_rows = dy_ptr + group * dy_group_stride + rows * dy_row_stride
        y_rows = y_ptr + group * y_group_stride + rows * y_row_stride
        dx_rows = dx_ptr + group * dx_group_stride + rows * dx_row_stride
        row_sum = sum_gradient_terms(
            dy_rows, dy_col_stride, y_rows, y_col_stride, row_mask, 0, width, LOG, BLOCK_N, AXIS, INDEX
        )
        write_gradient(
            dy_rows, dy_col_stride, y_rows, y_col_stride, dx_rows, dx_col_stride, row_sum, row_mask, 0, width,
            LOG, BLOCK_N, AXIS, INDEX,
        )  # fmt: skip


class _ColumnLoop(TwoPass):
    """The fallback: it accepts rows of any width, so it comes last."""

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        grid, arguments = balanced_grid(launch, config)
        function = column_loop_backward if launch.kernel.backward else column_loop_forward
        return bind(function, grid, row_tensors(launch), **arguments, LOG=is_log(launch))


class InnerColumnLoop(_ColumnLoop):
    inner = True


class NonInnerColumnLoop(_ColumnLoop):
    inner = False
