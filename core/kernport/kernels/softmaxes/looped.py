"""Two-pass online softmax: one pass over the rows for the max and sum of exp, and one to write.

Each element is read twice, the second time from the cache if it is still there, and written once.
"""

import triton
import triton.language as tl

from kernport.kernels.rows import row_arguments, row_tensors, tile_grid
from kernport.kernels.softmaxes.formulas import is_log
from kernport.kernels.softmaxes.two_pass import (
    TwoPass,
    online_statistics,
    sum_gradient_terms,
    write_gradient,
    write_output,
)
from kernport.kernels.tiles import count_turns, locate_rows, pick_tile
from kernport.records import Bind, Config, Launch, Runner
from kernport.tuning.sizes import ceil_div


@triton.jit(do_not_specialize=["n_tiles", "n_blocks"])
def looped_forward(
    x_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, x_col_stride: tl.tensor,
    y_group_stride: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    LOG: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr, CACHE_HINTS: tl.constexpr,
) -> None:  # fmt: skip
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        group, rows = locate_rows(pick_tile(trip, n_tiles, False, INDEX), n_rows, BLOCK_ROWS)
        x_rows = x_ptr + (group * x_group_stride + rows * x_row_stride)
        y_rows = y_ptr + (group * y_group_stride + rows * y_row_stride)
        row_max, sum_exp = online_statistics(
            x_rows, x_col_stride, y_ptr, rows < n_rows, width, 0, n_blocks,
            BLOCK_ROWS, BLOCK_N, INDEX, CACHE_HINTS,
        )  # fmt: skip
        write_output(
            x_rows, x_col_stride, y_rows, y_col_stride, row_max, sum_exp, rows < n_rows, width, 0, n_blocks,
            LOG, BLOCK_N, INDEX, CACHE_HINTS,
        )  # fmt: skip


@triton.jit(do_not_specialize=["n_tiles", "n_blocks"])
def looped_backward(
    dy_ptr: tl.tensor, y_ptr: tl.tensor, dx_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    dy_group_stride: tl.tensor, dy_row_stride: tl.tensor, dy_col_stride: tl.tensor,
    y_group_stride: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    dx_group_stride: tl.tensor, dx_row_stride: tl.tensor, dx_col_stride: tl.tensor,
    LOG: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr, CACHE_HINTS: tl.constexpr,
) -> None:  # fmt: skip
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        group, rows = locate_rows(pick_tile(trip, n_tiles, True, INDEX), n_rows, BLOCK_ROWS)
        dy_rows = dy_ptr + (group * dy_group_stride + rows * dy_row_stride)
        y_rows = y_ptr + (group * y_group_stride + rows * y_row_stride)
        dx_rows = dx_ptr + (group * dx_group_stride + rows * dx_row_stride)
        row_sum = sum_gradient_terms(
            dy_rows, dy_col_stride, y_rows, y_col_stride, rows < n_rows, width, 0, n_blocks,
            LOG, BLOCK_ROWS, BLOCK_N, INDEX, CACHE_HINTS,
        )  # fmt: skip
        write_gradient(
            dy_rows, dy_col_stride, y_rows, y_col_stride, dx_rows, dx_col_stride, row_sum,
            rows < n_rows, width, 0, n_blocks, LOG, BLOCK_N, INDEX, CACHE_HINTS,
        )  # fmt: skip


class Looped(TwoPass):
    """The fallback: it accepts any call, so it comes last."""

    tile_elements = 16384
    run_bytes = 128

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        block_rows, block_n = self.tile(launch, config)
        grid, loop_args = tile_grid(launch, config, block_rows)
        return bind(
            looped_backward if launch.kernel.backward else looped_forward,
            grid,
            row_tensors(launch),
            **row_arguments(launch),
            **loop_args,
            n_blocks=ceil_div(launch.sizes["width"], block_n),
            LOG=is_log(launch),
        )
