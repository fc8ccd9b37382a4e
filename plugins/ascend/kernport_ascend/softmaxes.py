"""softmax and log_softmax over contiguous rows. Each vector core takes one unbroken share of the rows.

It works through that share in sub-tiles. A row's last block stays in the unified buffer between the two
passes, so a row of one block is read once. Whole blocks need no column mask, and so no padding.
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
def _share(n_tiles: tl.tensor, INDEX: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This core's first tile and its end. The shares differ by at most one tile."""
    core, each, spare = tl.program_id(0), n_tiles // tl.num_programs(0), n_tiles % tl.num_programs(0)
    first = tl.cast(core, INDEX) * each + tl.minimum(core, spare)
    return first, first + each + tl.where(core < spare, 1, 0)


@triton.jit(do_not_specialize=_VARY_WITH_SIZE)
def core_share_forward(
    x_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, n_rows: tl.tensor, width: tl.tensor, last_block: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, y_group_stride: tl.tensor, y_row_stride: tl.tensor,
    LOG: tl.constexpr, WIDE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:  # fmt: skip
    first, end = _share(n_tiles, INDEX)
    tail = block_columns(last_block, BLOCK_N, INDEX)
    for tile in range(first, end):
        group, rows = locate_rows(tile, n_rows, BLOCK_ROWS)
        x_rows = x_ptr + group * x_group_stride + rows * x_row_stride
        y_rows = y_ptr + group * y_group_stride + rows * y_row_stride
        peak, total = tl.full([BLOCK_ROWS, 1], LOWEST, tl.float32), tl.zeros([BLOCK_ROWS, 1], tl.float32)
        if WIDE:
            for block in range(last_block):
                x = tl.load(x_rows + block_columns(block, BLOCK_N, INDEX), rows < n_rows)
                peak, total = online_softmax_row_step(as_logits(x, y_ptr), peak, total, 1)
        in_tail = (rows < n_rows) & (tail < width)
        kept = as_logits(tl.load(x_rows + tail, in_tail, PADDING), y_ptr)
        peak, total = online_softmax_row_step(kept, peak, total, 1)
        tl.store(y_rows + tail, normalize(kept, peak, total, LOG), in_tail)
        if WIDE:
            for block in range(last_block):
                cols = block_columns(block, BLOCK_N, INDEX)
                again = as_logits(tl.load(x_rows + cols, rows < n_rows), y_ptr)
                tl.store(y_rows + cols, normalize(again, peak, total, LOG), rows < n_rows)


@triton.jit(do_not_specialize=_VARY_WITH_SIZE)
def core_share_backward(
    dy_ptr: tl.tensor, y_ptr: tl.tensor, dx_ptr: tl.tensor,
    n_tiles: tl.tensor, n_rows: tl.tensor, width: tl.tensor, last_block: tl.tensor,
    dy_group_stride: tl.tensor, dy_row_stride: tl.tensor, y_group_stride: tl.tensor, y_row_stride: tl.tensor,
    dx_group_stride: tl.tensor, dx_row_stride: tl.tensor,
    LOG: tl.constexpr, WIDE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:  # fmt: skip
    first, end = _share(n_tiles, INDEX)
    tail = block_columns(last_block, BLOCK_N, INDEX)
    for tile in range(first, end):
        group, rows = locate_rows(tile, n_rows, BLOCK_ROWS)
        dy_rows = dy_ptr + group * dy_group_stride + rows * dy_row_stride
        y_rows = y_ptr + group * y_group_stride + rows * y_row_stride
        dx_rows = dx_ptr + group * dx_group_stride + rows * dx_row_stride
        in_use, row_sum = rows < n_rows, tl.zeros([BLOCK_ROWS, 1], tl.float32)
        if WIDE:
            for block in range(last_block):
                cols = block_columns(block, BLOCK_N, INDEX)
                terms = gradient_terms(tl.load(dy_rows + cols, in_use), tl.load(y_rows + cols, in_use), LOG)
                row_sum += tl.sum(terms, 1, keep_dims=True)
        in_tail = in_use & (tail < width)
        kept_dy, kept_y = tl.load(dy_rows + tail, in_tail, 0.0), tl.load(y_rows + tail, in_tail, 0.0)
        row_sum += tl.sum(gradient_terms(kept_dy, kept_y, LOG), 1, keep_dims=True)
        tl.store(dx_rows + tail, input_gradient(kept_dy, kept_y, row_sum, LOG), in_tail)
        if WIDE:
            for block in range(last_block):
                cols = block_columns(block, BLOCK_N, INDEX)
                dy, y = tl.load(dy_rows + cols, in_use), tl.load(y_rows + cols, in_use)
                tl.store(dx_rows + cols, input_gradient(dy, y, row_sum, LOG), in_use)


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
            WIDE=last_block > 0,
            LOG=is_log(launch),
        )
