"""Single-pass fused norms, with whole rows in one tile: each element is read once and written once.

The backward is persistent: each program accumulates `dweight` and `dbias` on chip over a grid-stride loop,
and writes one partial of each for a second launch to reduce.
"""

from collections.abc import Mapping

import triton
import triton.language as tl

from kernport.kernels.blocks import dense_starts, load_wide, row_starts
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
from kernport.kernels.rows import all_tensors, moved_bytes, rows_in_tile, rows_per_core, tile_grid
from kernport.kernels.tiles import block_columns, count_turns, known_multiple, locate_rows, pick_tile
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule
from kernport.tuning import powers_of_two
from kernport.tuning.sizes import clamp_to_power_of_two, next_power_of_two

_BACKWARD_REGISTER_BYTES = 32  # per element, with its addresses and temporaries


@triton.jit(do_not_specialize=["n_tiles", "n_rows"])
def tiled_forward(
    x_ptr: tl.tensor, residual_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor,
    y_ptr: tl.tensor, sum_ptr: tl.tensor, stats_ptr: tl.tensor,
    n_tiles: tl.tensor, n_rows: tl.tensor, width: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor,
    residual_group_stride: tl.tensor, residual_row_stride: tl.tensor,
    CENTERS: tl.constexpr, CORRECT_MEAN: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    cols, width = block_columns(0, BLOCK_N, INDEX), known_multiple(width, VECTOR)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        group, rows = locate_rows(pick_tile(trip, n_tiles, False, INDEX), n_rows, BLOCK_ROWS)
        index, mask = group * n_rows + rows, (rows < n_rows) & (cols < width)
        offsets = dense_starts(index, width, VECTOR, False) + cols
        x_offsets = row_starts(group, rows, x_group_stride, x_row_stride, VECTOR, False) + cols
        residual_offsets = (
            row_starts(group, rows, residual_group_stride, residual_row_stride, VECTOR, False) + cols
        )
        x = load_input(x_ptr, x_offsets, residual_ptr, residual_offsets, sum_ptr, offsets, mask)
        x_hat, mean, rstd = standardize(x, mask, width, eps, CENTERS, CORRECT_MEAN)
        y = add_bias(x_hat * load_scale(weight_ptr, cols, width, offset), bias_ptr, cols, width)
        tl.store(y_ptr + offsets, y, mask)
        store_statistics(stats_ptr, index, rows < n_rows, mean, rstd, CENTERS)


@triton.jit(do_not_specialize=["n_tiles", "n_partials", "n_rows"])
def tiled_backward(
    dy_ptr: tl.tensor, dsum_ptr: tl.tensor, x_ptr: tl.tensor, weight_ptr: tl.tensor, stats_ptr: tl.tensor,
    dx_ptr: tl.tensor, partials_ptr: tl.tensor, means_ptr: tl.tensor,
    n_tiles: tl.tensor, n_partials: tl.tensor, n_rows: tl.tensor, width: tl.tensor, offset: tl.tensor,
    dy_group_stride: tl.tensor, dy_row_stride: tl.tensor,
    dsum_group_stride: tl.tensor, dsum_row_stride: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor,
    CENTERS: tl.constexpr, NEEDS_DWEIGHT: tl.constexpr, NEEDS_DBIAS: tl.constexpr, WHOLE_ROWS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr, INDEX: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Without `WHOLE_ROWS`, a program covers one block of columns, and loads `c1` and `c2` from `means`."""
    partial, block = tl.program_id(0) % n_partials, 0 if WHOLE_ROWS else tl.program_id(0) // n_partials
    cols, width = block_columns(block, BLOCK_N, INDEX), known_multiple(width, VECTOR)
    scale = load_scale(weight_ptr, cols, width, offset)
    dweight, dbias = tl.zeros([BLOCK_ROWS, BLOCK_N], tl.float32), tl.zeros([BLOCK_ROWS, BLOCK_N], tl.float32)
    for tile in tl.range(partial, n_tiles, n_partials, num_stages=STAGES):
        # Last tile first: the end of what the forward read is still in the cache.
        group, rows = locate_rows(tl.cast(n_tiles - 1 - tile, INDEX), n_rows, BLOCK_ROWS)
        index, mask = group * n_rows + rows, (rows < n_rows) & (cols < width)
        dy = load_wide(
            dy_ptr + row_starts(group, rows, dy_group_stride, dy_row_stride, VECTOR, False) + cols, mask
        )
        x = load_wide(
            x_ptr + row_starts(group, rows, x_group_stride, x_row_stride, VECTOR, False) + cols, mask
        )
        mean, rstd = load_statistics(stats_ptr, index, rows < n_rows, CENTERS)
        x_hat, wdy = (x - mean) * rstd, dy * scale
        if NEEDS_DWEIGHT:
            dweight += dy * x_hat
        if NEEDS_DBIAS:
            dbias += dy
        if dx_ptr is not None:
            if WHOLE_ROWS:
                c1, c2 = gradient_means(wdy, x_hat, width, CENTERS)
            else:
                c2, c1 = load_statistics(means_ptr, index, rows < n_rows, CENTERS)
            dsum_offsets = row_starts(group, rows, dsum_group_stride, dsum_row_stride, VECTOR, False) + cols
            dx = input_gradient(wdy, x_hat, c1, c2, rstd, dsum_ptr, dsum_offsets, mask, width, CENTERS)
            tl.store(dx_ptr + dense_starts(index, width, VECTOR, False) + cols, dx, mask)
    store_partials(partials_ptr, partial, cols, width, dweight, dbias, NEEDS_DWEIGHT, NEEDS_DBIAS)


def tile_footprint(launch: Launch, block_rows: int, block_n: int) -> Footprint:
    elements, parameters = block_rows * block_n, 4 * count_parameters(launch) * block_n
    backward, dx = launch.kernel.backward, launch.tensors.get("dx")
    stored = dx.dtype.itemsize if dx else 0
    return launch.memory_model.footprint(
        held=4 * (2 + count_parameter_grads(launch)) * elements + parameters if backward else 4 * elements,
        staged=0 if backward else parameters,
        live=4 * elements,
        intermediates=12 * elements + 32 * block_rows,
        loaded=(moved_bytes(launch) - stored) * elements,
        stored=stored * elements,
    )


class Tiled(Schedule):
    config_keys = powers_of_two("BLOCK_ROWS")

    def cannot(self, launch: Launch) -> str | None:
        return None if launch.fits_on_chip(Config(meta={"BLOCK_ROWS": 1})) else "a row does not fit on chip"

    def configs(self, launch: Launch) -> list[Config]:
        block_n, backward = next_power_of_two(launch.sizes["width"]), launch.kernel.backward
        # The shortest rows reduce within part of a warp, so their backward gains from a larger tile.
        elements = 4096 if backward and block_n <= 128 else 2048
        block_rows = rows_in_tile(launch, max(1, elements // block_n))
        # One wave of backward programs: each further program would only add a partial to reduce.
        occupancy = launch.memory_model.occupancy(_BACKWARD_REGISTER_BYTES * block_rows * block_n)
        per_core = clamp_to_power_of_two(occupancy, 1, 16) if backward else 0
        return [Config(meta={"BLOCK_ROWS": block_rows, "PROGRAMS_PER_CORE": per_core})]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK_ROWS": rows_per_core(launch)}

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return config.meta["BLOCK_ROWS"], next_power_of_two(launch.sizes["width"])

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        return tile_footprint(launch, *self.tile(launch, config))

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        block_rows, block_n = self.tile(launch, config)
        grid, loop_args = tile_grid(launch, config, block_rows)
        arguments = {**norm_arguments(launch), **loop_args, "BLOCK_N": block_n}
        if not launch.kernel.backward:
            return bind(tiled_forward, grid, all_tensors(launch), **arguments)
        arguments |= {
            "means_ptr": None,
            "n_partials": grid[0],
            "WHOLE_ROWS": True,
            "STAGES": config.num_stages or 1,
        }
        return bind_parameter_grads(
            launch, config, bind, grid[0], lambda tensors: bind(tiled_backward, grid, tensors, **arguments)
        )
