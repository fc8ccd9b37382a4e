"""The norms, for rows that fit in NRAM. A core loads the parameters once, and then loops over its tiles.

Summing a tile down its rows costs a core no barrier, so the parameters' gradients take only one row each.
"""

from collections.abc import Mapping

import triton
import triton.language as tl

from kernport import Bind, Config, Footprint, Launch, Runner, next_power_of_two
from kernport.kernels.blocks import load_wide
from kernport.kernels.norms.formulas import (
    gradient_means,
    input_gradient,
    load_input,
    load_scale,
    load_statistics,
    standardize,
    store_parts,
    store_statistics,
    with_bias,
)
from kernport.kernels.norms.launches import bind_parameter_sums, count_parameters, count_sums, norm_arguments
from kernport.kernels.rows import all_tensors, moved_bytes, rows_per_core
from kernport.tuning import powers_of_two
from kernport_mlu.row_tiles import (
    VARY_WITH_ROWS,
    PerCore,
    aligned_tile,
    balanced_grid,
    columns_from,
    locate_tile,
)


@triton.jit(do_not_specialize=VARY_WITH_ROWS)
def row_loop_forward(
    x_ptr: tl.tensor, residual_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor,
    y_ptr: tl.tensor, sum_ptr: tl.tensor, stats_ptr: tl.tensor,
    n_tiles: tl.tensor, tiles_per_group: tl.tensor, tile_rows: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor,
    residual_group_stride: tl.tensor, residual_row_stride: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    CENTERS: tl.constexpr, RECENTERS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:  # fmt: skip
    cols = columns_from(0, BLOCK_N, 1, INDEX)
    scale, shift = load_scale(weight_ptr, cols, width, offset), with_bias(0.0, bias_ptr, cols, width)
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        group, rows, in_use = locate_tile(tile, tiles_per_group, tile_rows, n_rows, BLOCK_ROWS, 1, INDEX)
        index, mask = group * n_rows + rows, in_use & (cols < width)
        x_at = group * x_group_stride + rows * x_row_stride + cols
        residual_at = group * residual_group_stride + rows * residual_row_stride + cols
        x = load_input(x_ptr, x_at, residual_ptr, residual_at, sum_ptr, index * width + cols, mask)
        unit, mean, factor = standardize(x, mask, width, eps, CENTERS, RECENTERS)
        store_statistics(stats_ptr, index, in_use, mean, factor, CENTERS)
        y = unit * scale
        if bias_ptr is not None:
            y += shift
        tl.store(y_ptr + index * width + cols, y, mask)


@triton.jit(do_not_specialize=VARY_WITH_ROWS)
def row_loop_backward(
    dy_ptr: tl.tensor, dsum_ptr: tl.tensor, x_ptr: tl.tensor, weight_ptr: tl.tensor, stats_ptr: tl.tensor,
    dx_ptr: tl.tensor, parts_ptr: tl.tensor,
    n_tiles: tl.tensor, tiles_per_group: tl.tensor, tile_rows: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    dy_group_stride: tl.tensor, dy_row_stride: tl.tensor, x_group_stride: tl.tensor, x_row_stride: tl.tensor,
    dsum_group_stride: tl.tensor, dsum_row_stride: tl.tensor, offset: tl.tensor,
    CENTERS: tl.constexpr, SUMS_WEIGHT: tl.constexpr, SUMS_BIAS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    cols = columns_from(0, BLOCK_N, 1, INDEX)
    scale = load_scale(weight_ptr, cols, width, offset)
    dweight, dbias = tl.zeros([1, BLOCK_N], tl.float32), tl.zeros([1, BLOCK_N], tl.float32)
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        group, rows, in_use = locate_tile(tile, tiles_per_group, tile_rows, n_rows, BLOCK_ROWS, 1, INDEX)
        index, mask = group * n_rows + rows, in_use & (cols < width)
        mean, factor = load_statistics(stats_ptr, index, in_use, CENTERS)
        unit = (load_wide(x_ptr + group * x_group_stride + rows * x_row_stride + cols, mask) - mean) * factor
        dy = load_wide(dy_ptr + group * dy_group_stride + rows * dy_row_stride + cols, mask)
        if SUMS_WEIGHT:
            dweight += tl.sum(dy * unit, 0, keep_dims=True)
        if SUMS_BIAS:
            dbias += tl.sum(dy, 0, keep_dims=True)
        if dx_ptr is not None:
            along, level = gradient_means(dy * scale, unit, width, CENTERS)
            dsum_at = group * dsum_group_stride + rows * dsum_row_stride + cols
            dx = input_gradient(
                dy * scale, unit, along, level, factor, dsum_ptr, dsum_at, mask, width, CENTERS
            )
            tl.store(dx_ptr + index * width + cols, dx, mask)
    store_parts(parts_ptr, tl.program_id(0), cols, width, dweight, dbias, SUMS_WEIGHT, SUMS_BIAS)


class RowLoop(PerCore):
    config_keys = powers_of_two("BLOCK_ROWS")

    def cannot(self, launch: Launch) -> str | None:
        return None if launch.fits_on_chip(self.configs(launch)[0]) else "a row does not fit in NRAM"

    def configs(self, launch: Launch) -> list[Config]:
        return [Config(meta={"BLOCK_ROWS": 1})]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK_ROWS": rows_per_core(launch)}

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return config.meta["BLOCK_ROWS"], max(
            next_power_of_two(launch.sizes["width"]), aligned_tile(launch)[1]
        )

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        block_rows, block_n = self.tile(launch, config)
        # A sum is there twice while it is updated.
        lines = count_parameters(launch) + 2 * count_sums(launch)
        return Footprint(
            held=4 * (lines * block_n + 8 * block_rows),
            temporary=4 * (4 if launch.kernel.backward else 3) * block_rows * block_n,
            loaded=moved_bytes(launch) * block_rows * block_n,
        )

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        grid, dealt = balanced_grid(launch, config)
        arguments = {**norm_arguments(launch), **dealt, "BLOCK_N": self.tile(launch, config)[1]}
        if not launch.kernel.backward:
            return bind(row_loop_forward, grid, all_tensors(launch), **arguments)
        return bind_parameter_sums(
            launch, config, bind, grid[0], lambda tensors: bind(row_loop_backward, grid, tensors, **arguments)
        )
