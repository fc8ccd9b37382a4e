"""Rows of any width, read twice: once for their statistics, once to write.

In the backward these are two launches, so that the second can sum the parameters' gradients down the columns.
"""

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from kernport.kernels.blocks import dense_starts, load_wide, row_starts
from kernport.kernels.norms.formulas import (
    inverse_deviation,
    load_input,
    load_scale,
    load_statistics,
    recentered,
    store_statistics,
    with_bias,
)
from kernport.kernels.norms.launches import bind_parameter_sums, norm_arguments
from kernport.kernels.norms.tiled import tile_footprint, tiled_backward
from kernport.kernels.rows import all_tensors, count_rows, elements_that_fit, tile_grid
from kernport.kernels.tiles import block_columns, count_turns, known_multiple, locate_rows, pick_tile
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule, TensorInfo
from kernport.tuning import powers_of_two
from kernport.tuning.sizes import ceil_div, next_power_of_two

_PROGRAMS_PER_CORE = 4


@triton.jit(do_not_specialize=["n_tiles", "n_blocks", "n_rows"])
def looped_forward(
    x_ptr: tl.tensor, residual_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor,
    y_ptr: tl.tensor, sum_ptr: tl.tensor, stats_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor, eps: tl.tensor,
    offset: tl.tensor, x_group_stride: tl.tensor, x_row_stride: tl.tensor,
    residual_group_stride: tl.tensor, residual_row_stride: tl.tensor,
    CENTERS: tl.constexpr, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr, INDEX: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    width = known_multiple(width, VECTOR)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        group, row = locate_rows(pick_tile(trip, n_tiles, False, INDEX), n_rows, 1)
        start = dense_starts(group * n_rows + row, width, VECTOR, False)
        x_start = row_starts(group, row, x_group_stride, x_row_stride, VECTOR, False)
        residual_start = row_starts(group, row, residual_group_stride, residual_row_stride, VECTOR, False)

        # Welford's update in each lane, which a mean far from zero does not upset.
        means, squares = tl.zeros([1, BLOCK_N], tl.float32), tl.zeros([1, BLOCK_N], tl.float32)
        for block in range(n_blocks):
            cols = block_columns(block, BLOCK_N, INDEX)
            x = load_input(
                x_ptr, x_start + cols, residual_ptr, residual_start + cols, sum_ptr, start + cols,
                cols < width,
            )  # fmt: skip
            if CENTERS:
                step = tl.where(cols < width, x - means, 0.0)
                means += step * (1.0 / (block + 1))
                squares += step * (x - means)
            else:
                squares += x * x
        if CENTERS:
            counts = width // BLOCK_N + (block_columns(0, BLOCK_N, INDEX) < width % BLOCK_N).to(INDEX)
            rough = tl.sum(means * counts, 1, keep_dims=True) / width
            residues = counts * (means - rough)
            squares += residues * (means - rough)
            shift, total = recentered(
                tl.sum(residues, 1, keep_dims=True), tl.sum(squares, 1, keep_dims=True), width
            )
        else:
            rough, shift, total = 0.0, 0.0, tl.sum(squares, 1, keep_dims=True)
        factor = inverse_deviation(total, width, eps)
        store_statistics(stats_ptr, group * n_rows + row, row < n_rows, rough + shift, factor, CENTERS)

        for step_back in range(n_blocks):  # what came last is still in the cache
            cols = block_columns(n_blocks - 1 - step_back, BLOCK_N, INDEX)
            x = load_wide(x_ptr + x_start + cols, cols < width)
            if residual_ptr is not None:  # the stored sum may not be visible to this thread yet
                x += load_wide(residual_ptr + residual_start + cols, cols < width)
                x = x.to(sum_ptr.dtype.element_ty).to(tl.float32)
            y = (x - rough - shift) * factor * load_scale(weight_ptr, cols, width, offset)
            tl.store(y_ptr + start + cols, with_bias(y, bias_ptr, cols, width), cols < width)


@triton.jit(do_not_specialize=["n_tiles", "n_blocks", "n_rows"])
def looped_means(
    dy_ptr: tl.tensor, x_ptr: tl.tensor, weight_ptr: tl.tensor, stats_ptr: tl.tensor, means_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor, offset: tl.tensor,
    dy_group_stride: tl.tensor, dy_row_stride: tl.tensor, x_group_stride: tl.tensor, x_row_stride: tl.tensor,
    CENTERS: tl.constexpr, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr, INDEX: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """The `gradient_means` of each row, laid out as its statistics are."""
    width = known_multiple(width, VECTOR)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        group, row = locate_rows(pick_tile(trip, n_tiles, False, INDEX), n_rows, 1)
        dy_row = dy_ptr + row_starts(group, row, dy_group_stride, dy_row_stride, VECTOR, False)
        x_row = x_ptr + row_starts(group, row, x_group_stride, x_row_stride, VECTOR, False)
        mean, factor = load_statistics(stats_ptr, group * n_rows + row, row < n_rows, CENTERS)
        alongs, levels = tl.zeros([1, BLOCK_N], tl.float32), tl.zeros([1, BLOCK_N], tl.float32)
        for block in range(n_blocks):
            cols = block_columns(block, BLOCK_N, INDEX)
            scaled = load_wide(dy_row + cols, cols < width) * load_scale(weight_ptr, cols, width, offset)
            alongs += scaled * ((load_wide(x_row + cols, cols < width) - mean) * factor)
            levels += scaled
        along, level = tl.sum(alongs, 1, keep_dims=True) / width, tl.sum(levels, 1, keep_dims=True) / width
        store_statistics(means_ptr, group * n_rows + row, row < n_rows, level, along, CENTERS)


class Looped(Schedule):
    """Takes any call, so it comes last."""

    config_keys = powers_of_two("BLOCK_N")

    def configs(self, launch: Launch) -> list[Config]:
        one = Config(meta={"BLOCK_N": 1, "PROGRAMS_PER_CORE": 0})
        block_n = elements_that_fit(launch, one, 2048 if launch.kernel.backward else 8192)
        return [one.with_meta(BLOCK_N=min(block_n, next_power_of_two(launch.sizes["width"])))]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK_N": launch.sizes["width"]}

    def inner_axis(self, launch: Launch) -> str | None:
        return "BLOCK_N"

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return 1, config.meta["BLOCK_N"]

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        block_n = config.meta["BLOCK_N"]
        tile = tile_footprint(launch, 1, block_n)
        sums = 0 if launch.kernel.backward else 4 * (1 + launch.scalars["CENTERS"]) * block_n
        return Footprint(held=tile.held + sums, temporary=tile.temporary, loaded=tile.loaded)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        n_blocks = ceil_div(launch.sizes["width"], config.meta["BLOCK_N"])
        grid, loop_args = tile_grid(launch, config, 1)
        arguments = {**norm_arguments(launch), **loop_args, "n_blocks": n_blocks}
        if not launch.kernel.backward:
            return bind(looped_forward, grid, all_tensors(launch), **arguments)
        per_core = config.meta["PROGRAMS_PER_CORE"] or _PROGRAMS_PER_CORE
        programs = min(per_core * launch.profile.cores, launch.profile.max_flat_grid)
        n_parts = max(1, min(programs // n_blocks, count_rows(launch)))
        arguments |= {
            "n_parts": n_parts,
            "WHOLE_ROWS": False,
            "BLOCK_ROWS": 1,
            "STAGES": config.num_stages or 1,
        }

        def bind_backward(infos: list[TensorInfo | None]) -> Runner:
            if launch.tensors["dx"] is None:
                return bind(tiled_backward, (n_parts * n_blocks,), infos, **arguments, means_ptr=None)
            layout = TensorInfo.dense(launch.tensor("stats").shape, torch.float32)
            find_means = bind(looped_means, grid, [infos[0], *infos[2:5], layout], **arguments)
            backward = bind(tiled_backward, (n_parts * n_blocks,), [*infos, layout], **arguments)
            allocate = bind.allocator(layout)

            def run(*tensors: Any) -> None:
                means = allocate()
                find_means(tensors[0], *tensors[2:5], means)
                backward(*tensors, means)

            return run

        return bind_parameter_sums(launch, config, bind, n_parts, bind_backward)
