"""Single-pass fused softmax, with whole rows in one tile: each element is read once and written once."""

from collections.abc import Mapping, Sequence

import triton
import triton.language as tl

from kernport.kernels.rows import (
    row_arguments,
    row_tensors,
    row_vector,
    rows_for_bytes,
    rows_interleave,
    rows_per_core,
    tile_grid,
)
from kernport.kernels.softmaxes.formulas import (
    PADDING,
    as_logits,
    exp_terms,
    gradient_terms,
    input_gradient,
    is_log,
    normalize,
    whole_tile_footprint,
)
from kernport.kernels.tiles import (
    block_columns,
    count_turns,
    known_multiple,
    locate_rows,
    pick_tile,
    tile_offsets,
)
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule
from kernport.tuning import powers_of_two
from kernport.tuning.sizes import next_power_of_two

_SHORT_ROW = 1024
_TILE_ELEMENTS = 2048


@triton.jit(do_not_specialize=["n_tiles"])
def tiled_forward(
    x_ptr: tl.tensor, y_ptr: tl.tensor, n_tiles: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, x_col_stride: tl.tensor,
    y_group_stride: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    LOG: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, ROW_VECTOR: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    cols = block_columns(0, BLOCK_N, INDEX)
    for trip in tl.range(0, count_turns(n_tiles, PERSISTENT), num_stages=STAGES):
        group, rows = locate_rows(pick_tile(trip, n_tiles, False, INDEX), n_rows, BLOCK_ROWS)
        x_offsets = tile_offsets(group, rows, cols, x_group_stride, x_row_stride, x_col_stride, ROW_VECTOR)
        y_offsets = tile_offsets(group, rows, cols, y_group_stride, y_row_stride, y_col_stride, ROW_VECTOR)
        mask = (rows < known_multiple(n_rows, ROW_VECTOR)) & (cols < width)
        x = as_logits(tl.load(x_ptr + x_offsets, mask, PADDING), y_ptr)
        row_max = tl.max(x, 1, keep_dims=True)
        sum_exp = tl.sum(exp_terms(x, row_max, LOG), 1, keep_dims=True)
        tl.store(y_ptr + y_offsets, normalize(x, row_max, sum_exp, LOG), mask)


@triton.jit(do_not_specialize=["n_tiles"])
def tiled_backward(
    dy_ptr: tl.tensor, y_ptr: tl.tensor, dx_ptr: tl.tensor,
    n_tiles: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    dy_group_stride: tl.tensor, dy_row_stride: tl.tensor, dy_col_stride: tl.tensor,
    y_group_stride: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    dx_group_stride: tl.tensor, dx_row_stride: tl.tensor, dx_col_stride: tl.tensor,
    LOG: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, ROW_VECTOR: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    cols = block_columns(0, BLOCK_N, INDEX)
    for trip in tl.range(0, count_turns(n_tiles, PERSISTENT), num_stages=STAGES):
        group, rows = locate_rows(pick_tile(trip, n_tiles, True, INDEX), n_rows, BLOCK_ROWS)
        dy_offsets = tile_offsets(
            group, rows, cols, dy_group_stride, dy_row_stride, dy_col_stride, ROW_VECTOR
        )
        y_offsets = tile_offsets(group, rows, cols, y_group_stride, y_row_stride, y_col_stride, ROW_VECTOR)
        dx_offsets = tile_offsets(
            group, rows, cols, dx_group_stride, dx_row_stride, dx_col_stride, ROW_VECTOR
        )
        mask = (rows < known_multiple(n_rows, ROW_VECTOR)) & (cols < width)
        dy, y = tl.load(dy_ptr + dy_offsets, mask, 0.0), tl.load(y_ptr + y_offsets, mask, 0.0)
        row_sum = tl.sum(gradient_terms(dy, y, LOG), 1, keep_dims=True)
        tl.store(dx_ptr + dx_offsets, input_gradient(dy, y, row_sum, LOG), mask)


class _Tiled(Schedule):
    def cannot(self, launch: Launch) -> str | None:
        if not launch.fits_on_chip(self.configs(launch)[0]):
            return "the tile does not fit on chip"
        return None

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return 1, next_power_of_two(launch.sizes["width"])

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        packed = row_vector(launch) > 1 or not rows_interleave(launch)
        return whole_tile_footprint(launch, config, packed=packed)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        block_rows, block_n = self.tile(launch, config)
        grid, loop_args = tile_grid(launch, config, block_rows)
        return bind(
            tiled_backward if launch.kernel.backward else tiled_forward,
            grid,
            row_tensors(launch),
            **row_arguments(launch),
            **loop_args,
            LOG=is_log(launch),
            BLOCK_ROWS=block_rows,
            BLOCK_N=block_n,
            ROW_VECTOR=row_vector(launch),
            STAGES=config.num_stages or 1,
        )


class MultiRow(_Tiled):
    """Several rows per program: short ones, or interleaved ones, as along a middle dim."""

    config_keys = powers_of_two("BLOCK_ROWS")

    def cannot(self, launch: Launch) -> str | None:
        if launch.sizes["width"] > _SHORT_ROW and not rows_interleave(launch):
            return "one row is enough for a program"
        return super().cannot(launch)

    def configs(self, launch: Launch) -> Sequence[Config]:
        # Independent of the number of last-dim rows, so that a new batch size compiles nothing.
        block_rows = max(1, _TILE_ELEMENTS // next_power_of_two(launch.sizes["width"]))
        if rows_interleave(launch):
            # Runs under 64 bytes coalesce badly. If so many rows do not fit, the looped kernel is faster.
            block_rows = max(
                min(block_rows, next_power_of_two(launch.sizes["rows"])), rows_for_bytes(launch, 64)
            )
        return [Config(meta={"BLOCK_ROWS": block_rows, "PROGRAMS_PER_CORE": 0})]

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return config.meta["BLOCK_ROWS"], super().tile(launch, config)[1]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK_ROWS": rows_per_core(launch)}

    def inner_axis(self, launch: Launch) -> str | None:
        return "BLOCK_ROWS" if rows_interleave(launch) else None


class SingleRow(_Tiled):
    """One row per program."""

    def cannot(self, launch: Launch) -> str | None:
        if rows_interleave(launch):
            return "the rows are interleaved in memory"
        return super().cannot(launch)

    def configs(self, launch: Launch) -> Sequence[Config]:
        return [Config()]
