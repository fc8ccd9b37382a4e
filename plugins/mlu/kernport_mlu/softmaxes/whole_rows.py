"""Single-pass softmax for rows that fit in NRAM: each element is read once and written once.

A core takes all its rows as one tile, or loops over tiles of rows.
"""

from collections.abc import Mapping

import triton
import triton.language as tl

from kernport import Bind, Config, Footprint, Launch, Runner, ceil_div, next_power_of_two
from kernport.kernels.rows import count_tiles, row_tensors, rows_per_core
from kernport.kernels.softmaxes.formulas import (
    PADDING,
    as_logits,
    gradient_terms,
    input_gradient,
    is_log,
    normalize,
)
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.tuning import powers_of_two
from kernport_mlu.row_tiles import (
    VARY_WITH_ROWS,
    PerCore,
    aligned_tile,
    balanced_grid,
    columns_from,
    locate_tile,
    min_elements_per_core,
)
from kernport_mlu.softmaxes.nram import tile_footprint


@triton.jit(do_not_specialize=VARY_WITH_ROWS)
def whole_rows_forward(
    x_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, tiles_per_group: tl.tensor, tile_rows: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, x_col_stride: tl.tensor,
    y_group_stride: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    LOG: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    AXIS: tl.constexpr, PERSISTENT: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        group, rows, row_mask = locate_tile(tile, tiles_per_group, tile_rows, n_rows, BLOCK_ROWS, AXIS, INDEX)
        cols = columns_from(0, BLOCK_N, AXIS, INDEX)
        mask = row_mask & (cols < width)
        x = tl.load(x_ptr + group * x_group_stride + rows * x_row_stride + cols * x_col_stride, mask, PADDING)
        x = as_logits(x, y_ptr)
        row_max = tl.max(x, AXIS, keep_dims=True)
        y = normalize(x, row_max, tl.sum(tl.exp(x - row_max), AXIS, keep_dims=True), LOG)
        tl.store(y_ptr + group * y_group_stride + rows * y_row_stride + cols * y_col_stride, y, mask)


@triton.jit(do_not_specialize=VARY_WITH_ROWS)
def whole_rows_backward(
    dy_ptr: tl.tensor, y_ptr: tl.tensor, dx_ptr: tl.tensor,
    n_tiles: tl.tensor, tiles_per_group: tl.tensor, tile_rows: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    dy_group_stride: tl.tensor, dy_row_stride: tl.tensor, dy_col_stride: tl.tensor,
    y_group_stride: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    dx_group_stride: tl.tensor, dx_row_stride: tl.tensor, dx_col_stride: tl.tensor,
    LOG: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    AXIS: tl.constexpr, PERSISTENT: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        group, rows, row_mask = locate_tile(tile, tiles_per_group, tile_rows, n_rows, BLOCK_ROWS, AXIS, INDEX)
        cols = columns_from(0, BLOCK_N, AXIS, INDEX)
        mask = row_mask & (cols < width)
        dy = tl.load(
            dy_ptr + group * dy_group_stride + rows * dy_row_stride + cols * dy_col_stride, mask, 0.0
        )
        y = tl.load(y_ptr + group * y_group_stride + rows * y_row_stride + cols * y_col_stride, mask, 0.0)
        dx = input_gradient(dy, y, tl.sum(gradient_terms(dy, y, LOG), AXIS, keep_dims=True), LOG)
        tl.store(dx_ptr + group * dx_group_stride + rows * dx_row_stride + cols * dx_col_stride, dx, mask)


class _RowLoop(PerCore):
    loops = True

    config_keys = powers_of_two("BLOCK_ROWS")

    def cannot(self, launch: Launch) -> str | None:
        if reason := super().cannot(launch):
            return reason
        return None if launch.fits_on_chip(self.configs(launch)[0]) else "the tile does not fit in NRAM"

    def configs(self, launch: Launch) -> list[Config]:
        return [Config(meta={"BLOCK_ROWS": aligned_tile(launch)[0]})]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK_ROWS": rows_per_core(launch)}

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return config.meta["BLOCK_ROWS"], _block_n(launch)

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        return tile_footprint(launch, config, loops=self.loops)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        grid, arguments = balanced_grid(launch, config)
        return bind(
            whole_rows_backward if launch.kernel.backward else whole_rows_forward,
            grid,
            row_tensors(launch),
            **arguments,
            LOG=is_log(launch),
            BLOCK_N=_block_n(launch),
            PERSISTENT=self.loops or arguments["n_tiles"] > grid[0],
        )


class _OneTile(_RowLoop):
    loops = False

    def cannot(self, launch: Launch) -> str | None:
        if count_tiles(launch, self.configs(launch)[0].meta["BLOCK_ROWS"]) > launch.profile.cores:
            return "there are more groups of rows than cores"
        return super().cannot(launch)

    def configs(self, launch: Launch) -> list[Config]:
        cores_per_group = max(1, launch.profile.cores // launch.sizes["groups"])
        rows_each = ceil_div(launch.sizes["rows"], cores_per_group)
        # With this floor, small batches also share one binary.
        min_rows = max(min_elements_per_core(launch) // _block_n(launch), aligned_tile(launch)[0])
        return [Config(meta={"BLOCK_ROWS": next_power_of_two(max(rows_each, min_rows))})]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK_ROWS": self.configs(launch)[0].meta["BLOCK_ROWS"]}


class InnerOneTile(_OneTile):
    inner = True


class NonInnerOneTile(_OneTile):
    inner = False


class InnerRowLoop(_RowLoop):
    inner = True


class NonInnerRowLoop(_RowLoop):
    inner = False


def _block_n(launch: Launch) -> int:
    return max(next_power_of_two(launch.sizes["width"]), aligned_tile(launch)[1])
