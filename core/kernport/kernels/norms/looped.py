"""Two passes over rows of any width: one for the statistics, by Welford's algorithm, and one to write.

So each element is read twice. In the backward the passes are two launches, so that the second can accumulate
`dweight` and `dbias` down a block of columns.
"""

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from kernport.kernels.blocks import dense_starts, load_wide, row_starts
from kernport.kernels.norms.formulas import (
    add_bias,
    compute_rstd,
    correct_mean,
    load_input,
    load_scale,
    load_statistics,
    store_statistics,
)
from kernport.kernels.norms.launches import bind_parameter_grads, norm_arguments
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

        # Welford's update per lane, which stays accurate when the mean is far from zero.
        means, m2 = tl.zeros([1, BLOCK_N], tl.float32), tl.zeros([1, BLOCK_N], tl.float32)
        for block in range(n_blocks):
            cols = block_columns(block, BLOCK_N, INDEX)
            x = load_input(
                x_ptr, x_start + cols, residual_ptr, residual_start + cols, sum_ptr, start + cols,
                cols < width,
            )  # fmt: skip
            if CENTERS:
                delta = tl.where(cols < width, x - means, 0.0)
                means += delta * (1.0 / (block + 1))
                m2 += delta * (x - means)
            else:
                m2 += x * x
        if CENTERS:
            counts = width // BLOCK_N + (block_columns(0, BLOCK_N, INDEX) < width % BLOCK_N).to(INDEX)
            rough_mean = tl.sum(means * counts, 1, keep_dims=True) / width
            centered_sums = counts * (means - rough_mean)
            m2 += centered_sums * (means - rough_mean)
            correction, sum_sq = correct_mean(
                tl.sum(centered_sums, 1, keep_dims=True), tl.sum(m2, 1, keep_dims=True), width
            )
        else:
            rough_mean, correction, sum_sq = 0.0, 0.0, tl.sum(m2, 1, keep_dims=True)
        rstd = compute_rstd(sum_sq, width, eps)
        store_statistics(
            stats_ptr, group * n_rows + row, row < n_rows, rough_mean + correction, rstd, CENTERS
        )

        for i in range(n_blocks):  # in reverse: the last blocks are still in the cache
            cols = block_columns(n_blocks - 1 - i, BLOCK_N, INDEX)
            x = load_wide(x_ptr + x_start + cols, cols < width)
            if residual_ptr is not None:  # the stored sum may not be visible to this thread yet
                x += load_wide(residual_ptr + residual_start + cols, cols < width)
                x = x.to(sum_ptr.dtype.element_ty).to(tl.float32)
            y = (x - rough_mean - correction) * rstd * load_scale(weight_ptr, cols, width, offset)
            tl.store(y_ptr + start + cols, add_bias(y, bias_ptr, cols, width), cols < width)


@triton.jit(do_not_specialize=["n_tiles", "n_blocks", "n_rows"])
def looped_gradient_means(
    dy_ptr: tl.tensor, x_ptr: tl.tensor, weight_ptr: tl.tensor, stats_ptr: tl.tensor, means_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor, offset: tl.tensor,
    dy_group_stride: tl.tensor, dy_row_stride: tl.tensor, x_group_stride: tl.tensor, x_row_stride: tl.tensor,
    CENTERS: tl.constexpr, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr, INDEX: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Each row's `c2` and `c1`, stored in the layout of its `mean` and `rstd`."""
    width = known_multiple(width, VECTOR)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        group, row = locate_rows(pick_tile(trip, n_tiles, False, INDEX), n_rows, 1)
        dy_row = dy_ptr + row_starts(group, row, dy_group_stride, dy_row_stride, VECTOR, False)
        x_row = x_ptr + row_starts(group, row, x_group_stride, x_row_stride, VECTOR, False)
        mean, rstd = load_statistics(stats_ptr, group * n_rows + row, row < n_rows, CENTERS)
        c1_acc, c2_acc = tl.zeros([1, BLOCK_N], tl.float32), tl.zeros([1, BLOCK_N], tl.float32)
        for block in range(n_blocks):
            cols = block_columns(block, BLOCK_N, INDEX)
            wdy = load_wide(dy_row + cols, cols < width) * load_scale(weight_ptr, cols, width, offset)
            c1_acc += wdy * ((load_wide(x_row + cols, cols < width) - mean) * rstd)
            c2_acc += wdy
        c1, c2 = tl.sum(c1_acc, 1, keep_dims=True) / width, tl.sum(c2_acc, 1, keep_dims=True) / width
        store_statistics(means_ptr, group * n_rows + row, row < n_rows, c2, c1, CENTERS)


class Looped(Schedule):
    """The fallback: it accepts any call, so it comes last."""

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
        accumulators = 0 if launch.kernel.backward else 4 * (1 + launch.scalars["CENTERS"]) * block_n
        return Footprint(held=tile.held + accumulators, temporary=tile.temporary, loaded=tile.loaded)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        n_blocks = ceil_div(launch.sizes["width"], config.meta["BLOCK_N"])
        grid, loop_args = tile_grid(launch, config, 1)
        arguments = {**norm_arguments(launch), **loop_args, "n_blocks": n_blocks}
        if not launch.kernel.backward:
            return bind(looped_forward, grid, all_tensors(launch), **arguments)
        per_core = config.meta["PROGRAMS_PER_CORE"] or _PROGRAMS_PER_CORE
        programs = min(per_core * launch.profile.cores, launch.profile.max_flat_grid)
        n_partials = max(1, min(programs // n_blocks, count_rows(launch)))
        arguments |= {
            "n_partials": n_partials,
            "WHOLE_ROWS": False,
            "BLOCK_ROWS": 1,
            "STAGES": config.num_stages or 1,
        }

        def bind_backward(infos: list[TensorInfo | None]) -> Runner:
            if launch.tensors["dx"] is None:
                return bind(tiled_backward, (n_partials * n_blocks,), infos, **arguments, means_ptr=None)
            layout = TensorInfo.dense(launch.tensor("stats").shape, torch.float32)
            inputs = [launch.tensors[name] for name in ("dy", "x", "weight", "stats")]
            compute_means = bind(looped_gradient_means, grid, [*inputs, layout], **arguments)
            backward = bind(tiled_backward, (n_partials * n_blocks,), [*infos, layout], **arguments)
            allocate = bind.allocator(layout)

            def run(dy: Any, dsum: Any, x: Any, weight: Any, stats: Any, dx: Any, partials: Any) -> None:
                means = allocate()
                compute_means(dy, x, weight, stats, means)
                backward(dy, dsum, x, weight, stats, dx, partials, means)

            return run

        return bind_parameter_grads(launch, config, bind, n_partials, bind_backward)
