"""softmax and log_softmax over contiguous rows. Each vector core takes one contiguous range of the rows.

It loops over that range in sub-tiles, with a two-pass online softmax. A row's last block stays in the unified
buffer (UB) between the passes, so a row of one block is read once. Full blocks need no column mask, and so no
padding.
"""

from collections.abc import Mapping

import triton
import triton.language as tl

from kernport import Bind, Config, Footprint, Launch, Runner, Schedule, ceil_div
from kernport.kernels.rows import (
    all_tensors,
    count_rows,
    moved_bytes,
    row_arguments,
    row_tensors,
    rows_per_core,
    tile_grid,
)
from kernport.kernels.softmaxes.formulas import (
    LOWEST,
    PADDING,
    as_logits,
    gradient_terms,
    input_gradient,
    is_log,
    normalize,
    online_softmax_row_step,
)
from kernport.kernels.tiles import block_columns, locate_rows
from kernport.tuning import powers_of_two

_VARY_WITH_SIZE = ["n_tiles", "n_rows", "last_block"]


@triton.jit
def _tile_range(n_tiles: tl.tensor, INDEX: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This core's range of tiles. The ranges differ in length by at most one."""
    core, per_core, remainder = tl.program_id(0), n_tiles // tl.num_programs(0), n_tiles % tl.num_programs(0)
    start = tl.cast(core, INDEX) * per_core + tl.minimum(core, remainder)
    return start, start + per_core + tl.where(core < remainder, 1, 0)


@triton.jit(do_not_specialize=_VARY_WITH_SIZE)
def core_share_forward(
    x_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, n_rows: tl.tensor, width: tl.tensor, last_block: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, y_group_stride: tl.tensor, y_row_stride: tl.tensor,
    LOG: tl.constexpr, MULTI_BLOCK: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:  # fmt: skip
    start, end = _tile_range(n_tiles, INDEX)
    tail_cols = block_columns(last_block, BLOCK_N, INDEX)
    for tile in range(start, end):
        group, rows = locate_rows(tile, n_rows, BLOCK_ROWS)
        x_rows = x_ptr + group * x_group_stride + rows * x_row_stride
        y_rows = y_ptr + group * y_group_stride + rows * y_row_stride
        row_max, sum_exp = tl.full([BLOCK_ROWS, 1], LOWEST, tl.float32), tl.zeros([BLOCK_ROWS, 1], tl.float32)
        if MULTI_BLOCK:
            for block in range(last_block):
                x = tl.load(x_rows + block_columns(block, BLOCK_N, INDEX), rows < n_rows)
                row_max, sum_exp = online_softmax_row_step(as_logits(x, y_ptr), row_max, sum_exp, 1)
        tail_mask = (rows < n_rows) & (tail_cols < width)
        tail_x = as_logits(tl.load(x_rows + tail_cols, tail_mask, PADDING), y_ptr)
        row_max, sum_exp = online_softmax_row_step(tail_x, row_max, sum_exp, 1)
        tl.store(y_rows + tail_cols, normalize(tail_x, row_max, sum_exp, LOG), tail_mask)
        if MULTI_BLOCK:
            for block in range(last_block):
                cols = block_columns(block, BLOCK_N, INDEX)
                reloaded = as_logits(tl.load(x_rows + cols, rows < n_rows), y_ptr)
                tl.store(y_rows + cols, normalize(reloaded, row_max, sum_exp, LOG), rows < n_rows)


@triton.jit(do_not_specialize=_VARY_WITH_SIZE)
def core_share_backward(
    dy_ptr: tl.tensor, y_ptr: tl.tensor, dx_ptr: tl.tensor,
    n_tiles: tl.tensor, n_rows: tl.tensor, width: tl.tensor, last_block: tl.tensor,
    dy_group_stride: tl.tensor, dy_row_stride: tl.tensor, y_group_stride: tl.tensor, y_row_stride: tl.tensor,
    dx_group_stride: tl.tensor, dx_row_stride: tl.tensor,
    LOG: tl.constexpr, MULTI_BLOCK: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:  # fmt: skip
    start, end = _tile_range(n_tiles, INDEX)
    tail_cols = block_columns(last_block, BLOCK_N, INDEX)
    for tile in range(start, end):
        group, rows = locate_rows(tile, n_rows, BLOCK_ROWS)
        dy_rows = dy_ptr + group * dy_group_stride + rows * dy_row_stride
        y_rows = y_ptr + group * y_group_stride + rows * y_row_stride
        dx_rows = dx_ptr + group * dx_group_stride + rows * dx_row_stride
        row_mask, row_sum = rows < n_rows, tl.zeros([BLOCK_ROWS, 1], tl.float32)
        if MULTI_BLOCK:
            for block in range(last_block):
                cols = block_columns(block, BLOCK_N, INDEX)
                terms = gradient_terms(
                    tl.load(dy_rows + cols, row_mask), tl.load(y_rows + cols, row_mask), LOG
                )
                row_sum += tl.sum(terms, 1, keep_dims=True)
        tail_mask = row_mask & (tail_cols < width)
        tail_dy = tl.load(dy_rows + tail_cols, tail_mask, 0.0)
        tail_y = tl.load(y_rows + tail_cols, tail_mask, 0.0)
        row_sum += tl.sum(gradient_terms(tail_dy, tail_y, LOG), 1, keep_dims=True)
        tl.store(dx_rows + tail_cols, input_gradient(tail_dy, tail_y, row_sum, LOG), tail_mask)
        if MULTI_BLOCK:
            for block in range(last_block):
                cols = block_columns(block, BLOCK_N, INDEX)
                dy, y = tl.load(dy_rows + cols, row_mask), tl.load(y_rows + cols, row_mask)
                tl.store(dx_rows + cols, input_gradient(dy, y, row_sum, LOG), row_mask)


class CoreShare(Schedule):
    config_keys = powers_of_two("BLOCK_ROWS", "BLOCK_N")

    def cannot(self, launch: Launch) -> str | None:
        if any(info.strides[2] != 1 for info in row_tensors(launch)):
            return "the rows are not contiguous"
        # From about this width on, a row takes several blocks anyway.
        is_wide = launch.sizes["width"] > launch.profile.on_chip_bytes // 24
        if is_wide and 2 * count_rows(launch) <= launch.profile.cores:
            return "so few rows would leave half the cores idle"
        return None

    def configs(self, launch: Launch) -> list[Config]:
        return [Config(meta={"BLOCK_ROWS": 1, "BLOCK_N": 16, "PROGRAMS_PER_CORE": 1})]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK_N": launch.sizes["width"], "BLOCK_ROWS": rows_per_core(launch)}

    def inner_axis(self, launch: Launch) -> str | None:
        return "BLOCK_N"

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return config.meta["BLOCK_ROWS"], config.meta["BLOCK_N"]

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        elements, inputs = launch.tile_elements(config), len(launch.dtypes) - 1
        return Footprint(
            held=4 * inputs * elements, temporary=4 * elements, loaded=moved_bytes(launch) * elements
        )

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        block_rows, block_n = self.tile(launch, config)
        grid, loop_args = tile_grid(launch, config, block_rows)
        last_block = ceil_div(launch.sizes["width"], block_n) - 1
        return bind(
            core_share_backward if launch.kernel.backward else core_share_forward,
            grid,
            all_tensors(launch),
            **row_arguments(launch),
            **loop_args,
            last_block=last_block,
            MULTI_BLOCK=last_block > 0,
            LOG=is_log(launch),
        )
