"""Whole rows in one tile: every element is read once and written once."""

from collections.abc import Mapping, Sequence

import triton
import triton.language as tl

from kernport.kernels.rows import row_arguments, rows_for_bytes, rows_interleave, tensor_infos, tile_grid
from kernport.kernels.softmaxes.formulas import (
    PADDING,
    as_logits,
    exp_for_sum,
    gradient_terms,
    input_gradient,
    is_log,
    normalize,
)
from kernport.kernels.tiles import block_columns, count_turns, locate_rows, pick_tile
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule
from kernport.tuning.sizes import next_power_of_two

_SHORT_ROW = 1024
_TILE_ELEMENTS = 2048


@triton.jit(do_not_specialize=["n_tiles"])
def tiled_forward(
    x_ptr: tl.tensor, y_ptr: tl.tensor, n_tiles: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, x_col_stride: tl.tensor,
    y_group_stride: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    LOG: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    cols = block_columns(0, BLOCK_N, INDEX)
    for turn in tl.range(0, count_turns(n_tiles, PERSISTENT), num_stages=STAGES):
        group, rows = locate_rows(pick_tile(turn, n_tiles, False, INDEX), n_rows, BLOCK_ROWS)
        mask = (rows < n_rows) & (cols < width)
        x = tl.load(x_ptr + (group * x_group_stride + rows * x_row_stride + cols * x_col_stride), mask, PADDING)
        x = as_logits(x, y_ptr)
        peak = tl.max(x, 1, keep_dims=True)
        # For softmax, the compiler keeps these for the result.
        terms = exp_for_sum(x - peak) if LOG else tl.exp(x - peak)
        y = normalize(x, peak, tl.sum(terms, 1, keep_dims=True), LOG)
        tl.store(y_ptr + (group * y_group_stride + rows * y_row_stride + cols * y_col_stride), y, mask)


@triton.jit(do_not_specialize=["n_tiles"])
def tiled_backward(
    dy_ptr: tl.tensor, y_ptr: tl.tensor, dx_ptr: tl.tensor,
    n_tiles: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    dy_group_stride: tl.tensor, dy_row_stride: tl.tensor, dy_col_stride: tl.tensor,
    y_group_stride: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    dx_group_stride: tl.tensor, dx_row_stride: tl.tensor, dx_col_stride: tl.tensor,
    LOG: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    cols = block_columns(0, BLOCK_N, INDEX)
    for turn in tl.range(0, count_turns(n_tiles, PERSISTENT), num_stages=STAGES):
        group, rows = locate_rows(pick_tile(turn, n_tiles, True, INDEX), n_rows, BLOCK_ROWS)
        mask = (rows < n_rows) & (cols < width)
        dy = tl.load(dy_ptr + (group * dy_group_stride + rows * dy_row_stride + cols * dy_col_stride), mask, 0.0)
        y = tl.load(y_ptr + (group * y_group_stride + rows * y_row_stride + cols * y_col_stride), mask, 0.0)
        dx = input_gradient(dy, y, tl.sum(gradient_terms(dy, y, LOG), 1, keep_dims=True), LOG)
        tl.store(dx_ptr + (group * dx_group_stride + rows * dx_row_stride + cols * dx_col_stride), dx, mask)


class _Tiled(Schedule):
    def cannot(self, launch: Launch) -> str | None:
        if launch.on_chip_bytes(self.configs(launch)[-1]) > launch.profile.on_chip_bytes:
            return "the tile does not fit on chip"
        return None

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return config.meta.get("BLOCK_ROWS", 1), next_power_of_two(launch.sizes["width"])

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        elements = launch.tile_elements(config)
        loaded = sum(dtype.itemsize for dtype in launch.dtypes[:-1])
        temporaries = 2 if launch.kernel.backward else 1
        return Footprint(
            held=elements * max(4, loaded), temporary=elements * 4 * temporaries, loaded=elements * loaded
        )

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        block_rows, block_n = self.tile(launch, config)
        grid, turns = tile_grid(launch, config, block_rows)
        return bind(
            tiled_backward if launch.kernel.backward else tiled_forward,
            grid,
            tensor_infos(launch),
            **row_arguments(launch),
            **turns,
            LOG=is_log(launch),
            BLOCK_ROWS=block_rows,
            BLOCK_N=block_n,
            STAGES=config.num_stages or 1,
        )


class MultiRow(_Tiled):
    """Many short rows a program, or neighbouring rows of a middle dim."""

    def cannot(self, launch: Launch) -> str | None:
        if launch.sizes["width"] > _SHORT_ROW and not rows_interleave(launch):
            return "one row is enough for a program"
        return super().cannot(launch)

    def configs(self, launch: Launch) -> Sequence[Config]:
        to_fill = max(1, _TILE_ELEMENTS // next_power_of_two(launch.sizes["width"]))
        # Blind to the count of last-dim rows, so that a new batch size compiles nothing.
        if not rows_interleave(launch):
            return [Config(meta={"BLOCK_ROWS": to_fill})]
        to_fill = min(to_fill, next_power_of_two(launch.sizes["rows"]))
        # Runs under 32 bytes waste part of every memory sector; the looped kernel is better then.
        return [Config(meta={"BLOCK_ROWS": max(to_fill, rows_for_bytes(launch, run))}) for run in (64, 32)]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK_ROWS": launch.sizes["rows"]}


class SingleRow(_Tiled):
    """One row a program."""

    def cannot(self, launch: Launch) -> str | None:
        if rows_interleave(launch):
            return "the rows are interleaved in memory"
        return super().cannot(launch)

    def configs(self, launch: Launch) -> Sequence[Config]:
        return [Config()]
