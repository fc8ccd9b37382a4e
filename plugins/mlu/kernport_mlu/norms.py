"""The norms, for rows that fit in NRAM. A core loads the parameters once, and then loops over its tiles.

Each element is read once and written once. Reducing a tile over its rows costs a core no barrier, so the
accumulators of `dweight` and `dbias` take only one row each.
"""

from collections.abc import Mapping

import triton
import triton.language as tl

from kernport import Bind, Config, Footprint, Launch, Runner, next_power_of_two
from kernport.kernels.blocks import load_wide
from kernport.kernels.norms.formulas import (
    add_bias,
    gradient_means,
    input_gradient,
    load_input,
    load_scale,
    load_statistics,
    standardize,
    store_partials,
    store_statistics,
)
from kernport.kernels.norms.launches import (
    bind_parameter_grads,
    count_parameter_grads,
    count_parameters,
    norm_arguments,
)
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
    CENTERS: tl.constexpr, CORRECT_MEAN: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:  # fmt: skip
    cols = columns_from(0, BLOCK_N, 1, INDEX)
    scale, bias = load_scale(weight_ptr, cols, width, offset), add_bias(0.0, bias_ptr, cols, width)
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        group, rows, row_mask = locate_tile(tile, tiles_per_group, tile_rows, n_rows, BLOCK_ROWS, 1, INDEX)
        index, mask = group * n_rows + rows, row_mask & (cols < width)
        x_offsets = group * x_group_stride + rows * x_row_stride + cols
        residual_offsets = group * residual_group_stride + rows * residual_row_stride + cols
        x = load_input(x_ptr, x_offsets, residual_ptr, residual_offsets, sum_ptr, index * width + cols, mask)
        x_hat, mean, rstd = standardize(x, mask, width, eps, CENTERS, CORRECT_MEAN)
        store_statistics(stats_ptr, index, row_mask, mean, rstd, CENTERS)
        y = x_hat * scale
        if bias_ptr is not None:
            y += bias
        tl.store(y_ptr + index * width + cols, y, mask)


@triton.jit(do_not_specialize=VARY_WITH_ROWS)
def row_loop_backward(
    dy_ptr: tl.tensor, dsum_ptr: tl.tensor, x_ptr: tl.tensor, weight_ptr: tl.tensor, stats_ptr: tl.tensor,
    dx_ptr: tl.tensor, partials_ptr: tl.tensor,
    n_tiles: tl.tensor, tiles_per_group: tl.tensor, tile_rows: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    dy_group_stride: tl.tensor, dy_row_stride: tl.tensor, x_group_stride: tl.tensor, x_row_stride: tl.tensor,
    dsum_group_stride: tl.tensor, dsum_row_stride: tl.tensor, offset: tl.tensor,
    CENTERS: tl.constexpr, NEEDS_DWEIGHT: tl.constexpr, NEEDS_DBIAS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    cols = columns_from(0, BLOCK_N, 1, INDEX)
    scale = load_scale(weight_ptr, cols, width, offset)
    dweight, dbias = tl.zeros([1, BLOCK_N], tl.float32), tl.zeros([1, BLOCK_N], tl.float32)
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        group, rows, row_mask = locate_tile(tile, tiles_per_group, tile_rows, n_rows, BLOCK_ROWS, 1, INDEX)
        index, mask = group * n_rows + rows, row_mask & (cols < width)
        mean, rstd = load_statistics(stats_ptr, index, row_mask, CENTERS)
        x_hat = (load_wide(x_ptr + group * x_group_stride + rows * x_row_stride + cols, mask) - mean) * rstd
        dy = load_wide(dy_ptr + group * dy_group_stride + rows * dy_row_stride + cols, mask)
        if NEEDS_DWEIGHT:
            dweight += tl.sum(dy * x_hat, 0, keep_dims=True)
        if NEEDS_DBIAS:
            dbias += tl.sum(dy, 0, keep_dims=True)
        if dx_ptr is not None:
            c1, c2 = gradient_means(dy * scale, x_hat, width, CENTERS)
            dsum_offsets = group * dsum_group_stride + rows * dsum_row_stride + cols
            dx = input_gradient(dy * scale, x_hat, c1, c2, rstd, dsum_ptr, dsum_offsets, mask, width, CENTERS)
            tl.store(dx_ptr + index * width + cols, dx, mask)
    store_partials(partials_ptr, tl.program_id(0), cols, width, dweight, dbias, NEEDS_DWEIGHT, NEEDS_DBIAS)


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
        # An accumulator is live twice while it is updated.
        n_vectors = count_parameters(launch) + 2 * count_parameter_grads(launch)
        return Footprint(
            held=4 * (n_vectors * block_n + 8 * block_rows),
            temporary=4 * (4 if launch.kernel.backward else 3) * block_rows * block_n,
            loaded=moved_bytes(launch) * block_rows * block_n,
        )

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        grid, tile_args = balanced_grid(launch, config)
        arguments = {**norm_arguments(launch), **tile_args, "BLOCK_N": self.tile(launch, config)[1]}
        if not launch.kernel.backward:
            return bind(row_loop_forward, grid, all_tensors(launch), **arguments)
        return bind_parameter_grads(
            launch, config, bind, grid[0], lambda tensors: bind(row_loop_backward, grid, tensors, **arguments)
        )
