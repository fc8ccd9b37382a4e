"""cross_entropy. A core makes one pass each way over its tile of rows, with an online softmax over blocks."""

from collections.abc import Mapping

import triton
import triton.language as tl

from kernport import Bind, Config, Footprint, Launch, Runner
from kernport.kernels.cross_entropy.formulas import (
    class_weights,
    load_logits,
    load_stats_and_scales,
    load_targets,
    logit_gradient,
    loss_epilogue,
    smoothing_shift,
    store_partials,
    target_weights,
)
from kernport.kernels.cross_entropy.launches import bind_forward, live_tiles, loss_flags
from kernport.kernels.in_place import through_its_input
from kernport.kernels.rows import all_tensors, moved_bytes, rows_per_core
from kernport.kernels.softmaxes.formulas import LOWEST, online_softmax_row_step
from kernport.tuning import powers_of_two
from kernport_mlu.row_tiles import (
    VARY_WITH_ROWS,
    PerCore,
    aligned_tile,
    balanced_grid,
    columns_from,
    locate_tile,
)


@triton.jit(do_not_specialize=[*VARY_WITH_ROWS, "ignore_index"])
def column_loop_forward(
    x_ptr: tl.tensor, target_ptr: tl.tensor, weight_ptr: tl.tensor,
    losses_ptr: tl.tensor, stats_ptr: tl.tensor, partials_ptr: tl.tensor,
    n_tiles: tl.tensor, tiles_per_group: tl.tensor, tile_rows: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, x_col_stride: tl.tensor,
    ignore_index: tl.tensor, smoothing: tl.tensor, softcap: tl.tensor, z_loss: tl.tensor,
    HAS_SOFTCAP: tl.constexpr, HAS_SMOOTHING: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    AXIS: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    zeros = tl.expand_dims(tl.zeros([BLOCK_ROWS], tl.float32), AXIS)
    losses, z_losses, weights, counts = zeros, zeros, zeros, zeros
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        group, rows, row_mask = locate_tile(tile, tiles_per_group, tile_rows, n_rows, BLOCK_ROWS, AXIS, INDEX)
        index, x_rows = group * n_rows + rows, x_ptr + group * x_group_stride + rows * x_row_stride
        target, counted, count = load_targets(target_ptr, index, row_mask, ignore_index, width)
        target_logit = load_logits(x_rows + target * x_col_stride, counted, softcap, HAS_SOFTCAP, "")
        row_max, sum_exp, shifted_sum, weight_sum = zeros + LOWEST, zeros, zeros, zeros
        for start in range(0, width, BLOCK_N):
            cols = columns_from(start, BLOCK_N, AXIS, INDEX)
            # One copy for the whole tile, including its ignored rows.
            x = load_logits(x_rows + cols * x_col_stride, row_mask & (cols < width), softcap, HAS_SOFTCAP, "")
            row_max, sum_exp = online_softmax_row_step(x, row_max, sum_exp, AXIS)
            if HAS_SMOOTHING:
                class_weight = class_weights(weight_ptr, cols, cols < width)
                shifted = tl.where(cols < width, class_weight * (smoothing_shift(target_logit) - x), 0.0)
                shifted_sum += tl.sum(shifted, AXIS, keep_dims=True)
                weight_sum += tl.sum(class_weight)
        target_weight = target_weights(weight_ptr, target, counted)
        loss, z = loss_epilogue(
            losses_ptr, stats_ptr, index, row_mask, counted, target_logit, target_weight, row_max, sum_exp,
            shifted_sum, weight_sum, width, smoothing, z_loss, HAS_SMOOTHING,
        )  # fmt: skip
        losses, z_losses = losses + loss, z_losses + z
        weights, counts = weights + target_weight, counts + count
    store_partials(partials_ptr, losses, z_losses, weights, counts)


@triton.jit(do_not_specialize=[*VARY_WITH_ROWS, "ignore_index", "first_class"])
def column_loop_backward(
    upstream_ptr: tl.tensor, x_ptr: tl.tensor, target_ptr: tl.tensor, weight_ptr: tl.tensor,
    stats_ptr: tl.tensor, totals_ptr: tl.tensor, dx_ptr: tl.tensor,
    n_tiles: tl.tensor, tiles_per_group: tl.tensor, tile_rows: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    first_class: tl.tensor, n_classes: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, x_col_stride: tl.tensor,
    dx_group_stride: tl.tensor, dx_row_stride: tl.tensor, dx_col_stride: tl.tensor,
    ignore_index: tl.tensor, smoothing: tl.tensor, softcap: tl.tensor, z_loss: tl.tensor,
    HAS_SOFTCAP: tl.constexpr, HAS_SMOOTHING: tl.constexpr, MEAN: tl.constexpr, PER_ROW: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, AXIS: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        group, rows, row_mask = locate_tile(tile, tiles_per_group, tile_rows, n_rows, BLOCK_ROWS, AXIS, INDEX)
        x_rows = x_ptr + group * x_group_stride + rows * x_row_stride
        dx_rows = (x_ptr if dx_ptr is None else dx_ptr) + group * dx_group_stride + rows * dx_row_stride
        target, counted, _ = load_targets(
            target_ptr, group * n_rows + rows, row_mask, ignore_index, n_classes
        )
        row_max, log_sum, target_logit, scale, prob_scale = load_stats_and_scales(
            upstream_ptr, stats_ptr, totals_ptr, group * n_rows + rows, row_mask, z_loss, MEAN, PER_ROW
        )
        for start in range(0, width, BLOCK_N):
            cols = columns_from(start, BLOCK_N, AXIS, INDEX)
            x = load_logits(x_rows + cols * x_col_stride, row_mask & (cols < width), softcap, HAS_SOFTCAP, "")
            dx = logit_gradient(
                x, first_class + cols, cols < width, weight_ptr, target, counted, row_max, log_sum,
                target_logit, scale, prob_scale, n_classes, smoothing, softcap, HAS_SOFTCAP, HAS_SMOOTHING,
            )  # fmt: skip
            tl.store(dx_rows + cols * dx_col_stride, dx, row_mask & (cols < width))


class ColumnLoop(PerCore):
    """Takes any call."""

    config_keys = powers_of_two("BLOCK_ROWS", "BLOCK_N")

    def configs(self, launch: Launch) -> list[Config]:
        return [Config(meta=dict(zip(("BLOCK_ROWS", "BLOCK_N"), aligned_tile(launch), strict=True)))]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK_N": launch.sizes["width"], "BLOCK_ROWS": rows_per_core(launch)}

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        elements = launch.tile_elements(config)
        return Footprint(
            held=4 * 16 * config.meta["BLOCK_ROWS"],
            temporary=4 * live_tiles(launch) * elements,
            loaded=moved_bytes(launch) * elements,
        )

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        grid, tile_args = balanced_grid(launch, config)
        arguments = {**tile_args, **launch.scalars, **loss_flags(launch)}
        if launch.kernel.backward:
            bind = through_its_input(launch, bind, "dx")
            return bind(column_loop_backward, grid, all_tensors(launch), **arguments)
        return bind_forward(launch, config, bind, column_loop_forward, grid, arguments)
