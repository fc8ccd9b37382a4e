"""One pass each way. The forward reads the logits once, with an online softmax. The backward reads them once
more, and writes their gradient. The probabilities never reach memory.

Neither reads an ignored row, unless one vector spans several rows or the device cannot mask a row out. The
backward has no reduction, so each of its tiles is a single block of columns.
"""

from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl

from kernport.kernels.blocks import (
    VARY_WITH_SIZE,
    Blockwise,
    block_arguments,
    block_grid,
    locate_block,
    piece_columns,
    row_starts,
)
from kernport.kernels.cross_entropy.formulas import (
    class_weights,
    gather_target_logits,
    is_dominant,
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
from kernport.kernels.cross_entropy.tiling import gpu_config
from kernport.kernels.in_place import through_its_input
from kernport.kernels.online_softmax import choose_run, online_softmax_step, run_sums
from kernport.kernels.rows import all_tensors, row_vector, rows_per_core, tile_grid
from kernport.kernels.softmaxes.formulas import LOWEST, merge_statistics
from kernport.kernels.tiles import count_turns, known_multiple, locate_rows, pick_tile
from kernport.records import Bind, Config, Grid, Launch, Runner
from kernport.tuning.sizes import ceil_div


@triton.jit
def _store_gradient_block(
    x_rows: tl.tensor, x_col_stride: tl.tensor, dx_rows: tl.tensor, dx_col_stride: tl.tensor,
    weight_ptr: tl.tensor, row_offsets: tl.tensor, block: tl.tensor, width: tl.tensor,
    row_mask: tl.tensor, target: tl.tensor, counted: tl.tensor,
    row_max: tl.tensor, log_sum: tl.tensor, target_logit: tl.tensor, scale: tl.tensor, prob_scale: tl.tensor,
    first_class: tl.tensor, n_classes: tl.tensor, smoothing: tl.tensor, softcap: tl.tensor,
    HAS_SOFTCAP: tl.constexpr, HAS_SMOOTHING: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, PEEL: tl.constexpr, INDEX: tl.constexpr, EVICT_FIRST: tl.constexpr,
    SKIPS: tl.constexpr, RECOMPUTED: tl.constexpr,
) -> None:  # fmt: skip
    POLICY: tl.constexpr = "evict_first" if EVICT_FIRST else ""
    load_mask = counted if SKIPS else row_mask
    for piece in tl.static_range(1 + PEEL):
        cols, classes, mask = piece_columns(row_offsets, block, width, piece, BLOCK_N, VECTOR, PEEL, INDEX)
        x = load_logits(x_rows + cols * x_col_stride, mask & load_mask, softcap, HAS_SOFTCAP, POLICY)
        if RECOMPUTED:  # this logit's rounding cancels against the LSE's only if both come from the forward
            x = tl.where(is_dominant(x, row_max, log_sum), row_max, x)
        dx = logit_gradient(
            x, first_class + classes, mask, weight_ptr, target, counted, row_max, log_sum, target_logit,
            scale, prob_scale, n_classes, smoothing, softcap, HAS_SOFTCAP, HAS_SMOOTHING,
        )  # fmt: skip
        tl.store(dx_rows + cols * dx_col_stride, dx, mask & row_mask, eviction_policy=POLICY)


@triton.jit(do_not_specialize=[*VARY_WITH_SIZE, "n_rows", "ignore_index"])
def streamed_forward(
    x_ptr: tl.tensor, target_ptr: tl.tensor, weight_ptr: tl.tensor,
    losses_ptr: tl.tensor, stats_ptr: tl.tensor, partials_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, x_col_stride: tl.tensor,
    ignore_index: tl.tensor, smoothing: tl.tensor, softcap: tl.tensor, z_loss: tl.tensor,
    HAS_SOFTCAP: tl.constexpr, HAS_SMOOTHING: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    RUN: tl.constexpr, VECTOR: tl.constexpr, PEEL: tl.constexpr, INDEX: tl.constexpr,
    ROW_VECTOR: tl.constexpr, SKIPS: tl.constexpr, PERSISTENT: tl.constexpr,
    FUSED_GRADIENT: tl.constexpr = False,
) -> None:  # fmt: skip
    """With `FUSED_GRADIENT`, a second pass writes each row's gradient over it while it is still in cache."""
    POLICY: tl.constexpr = "evict_last" if FUSED_GRADIENT else ""
    if ROW_VECTOR > 1:
        n_rows = known_multiple(n_rows, ROW_VECTOR)
        x_group_stride = known_multiple(x_group_stride, ROW_VECTOR)
        x_col_stride = known_multiple(x_col_stride, ROW_VECTOR)
    losses = tl.zeros([BLOCK_ROWS, 1], tl.float32)
    z_losses, weights, counts = losses, losses, losses
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        group, rows = locate_rows(pick_tile(trip, n_tiles, False, INDEX), n_rows, BLOCK_ROWS)
        index, row_offsets = group * n_rows + rows, group * x_group_stride + rows * x_row_stride
        x_rows = x_ptr + row_starts(group, rows, x_group_stride, x_row_stride, VECTOR, PEEL)
        target, counted, count = load_targets(target_ptr, index, rows < n_rows, ignore_index, width)
        target_logit = gather_target_logits(
            x_ptr, row_offsets + target * x_col_stride, counted, softcap, HAS_SOFTCAP
        )
        target_weight = target_weights(weight_ptr, target, counted)

        maxes = tl.full([BLOCK_ROWS, BLOCK_N // RUN], LOWEST, tl.float32)
        sums_exp = tl.zeros([BLOCK_ROWS, BLOCK_N // RUN], tl.float32)
        shifted_sums, weight_sums, load_mask = sums_exp, sums_exp, counted if SKIPS else rows < n_rows
        for block in range(n_blocks):
            cols, classes, mask = piece_columns(
                row_offsets, block, width, False, BLOCK_N, VECTOR, PEEL, INDEX
            )
            x = load_logits(x_rows + cols * x_col_stride, mask & load_mask, softcap, HAS_SOFTCAP, POLICY)
            maxes, sums_exp = online_softmax_step(x, maxes, sums_exp)
            if HAS_SMOOTHING:
                class_weight = class_weights(weight_ptr, classes, mask)
                shifted = tl.where(mask, class_weight * (smoothing_shift(target_logit) - x), 0.0)
                shifted_sums += run_sums(shifted, RUN)
                weight_sums += run_sums(class_weight, RUN)
        row_max, sum_exp = merge_statistics(maxes, sums_exp, 1)
        shifted_sum = tl.sum(shifted_sums, 1, keep_dims=True)
        weight_sum = tl.sum(weight_sums, 1, keep_dims=True)
        if PEEL:  # the unaligned head and tail
            edge_cols, edge_classes, edge_mask = piece_columns(
                row_offsets, 0, width, True, BLOCK_N, VECTOR, PEEL, INDEX
            )
            edge_x = load_logits(x_rows + edge_cols, edge_mask & counted, softcap, HAS_SOFTCAP, "")
            row_max, sum_exp = online_softmax_step(edge_x, row_max, sum_exp)
            edge_weight = class_weights(weight_ptr, edge_classes, edge_mask)
            edge_shifted = tl.where(edge_mask, edge_weight * (smoothing_shift(target_logit) - edge_x), 0.0)
            shifted_sum += run_sums(edge_shifted, 2 * VECTOR)
            weight_sum += run_sums(edge_weight, 2 * VECTOR)

        loss, z = loss_epilogue(
            losses_ptr, stats_ptr, index, rows < n_rows, counted, target_logit, target_weight, row_max,
            sum_exp, shifted_sum, weight_sum, width, smoothing, z_loss, HAS_SMOOTHING,
        )  # fmt: skip
        losses, z_losses = losses + loss, z_losses + z
        weights, counts = weights + target_weight, counts + count
        if FUSED_GRADIENT:
            tl.debug_barrier()  # other threads stored the statistics
            row_max, log_sum, target_logit, scale, prob_scale = load_stats_and_scales(
                None, stats_ptr, None, index, rows < n_rows, z_loss, False, False
            )
            for step in range(n_blocks):
                _store_gradient_block(
                    x_rows, x_col_stride, x_rows, x_col_stride, weight_ptr, row_offsets, n_blocks - 1 - step,
                    width, rows < n_rows, target, counted, row_max, log_sum, target_logit, scale, prob_scale,
                    0, width, smoothing, softcap,
                    HAS_SOFTCAP, HAS_SMOOTHING, BLOCK_N, VECTOR, PEEL, INDEX, True, SKIPS, False,
                )  # fmt: skip
    store_partials(partials_ptr, losses, z_losses, weights, counts)


@triton.jit(do_not_specialize=[*VARY_WITH_SIZE, "n_rows", "ignore_index", "first_class"])
def streamed_backward(
    upstream_ptr: tl.tensor, x_ptr: tl.tensor, target_ptr: tl.tensor, weight_ptr: tl.tensor,
    stats_ptr: tl.tensor, totals_ptr: tl.tensor, dx_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    first_class: tl.tensor, n_classes: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, x_col_stride: tl.tensor,
    dx_group_stride: tl.tensor, dx_row_stride: tl.tensor, dx_col_stride: tl.tensor,
    ignore_index: tl.tensor, smoothing: tl.tensor, softcap: tl.tensor, z_loss: tl.tensor,
    HAS_SOFTCAP: tl.constexpr, HAS_SMOOTHING: tl.constexpr, MEAN: tl.constexpr, PER_ROW: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, ROW_VECTOR: tl.constexpr, SKIPS: tl.constexpr,
    VECTOR: tl.constexpr, PEEL: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
    RECOMPUTED: tl.constexpr = False,
) -> None:  # fmt: skip
    """The logits may be a shard of `width` classes. Where `dx_ptr` is None, the gradient overwrites them.

    `RECOMPUTED` logits may be rounded differently from those that gave `stats`.
    """
    if ROW_VECTOR > 1:
        n_rows = known_multiple(n_rows, ROW_VECTOR)
        x_group_stride = known_multiple(x_group_stride, ROW_VECTOR)
        x_col_stride = known_multiple(x_col_stride, ROW_VECTOR)
        dx_group_stride = known_multiple(dx_group_stride, ROW_VECTOR)
        dx_col_stride = known_multiple(dx_col_stride, ROW_VECTOR)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        group, rows, block = locate_block(pick_tile(trip, n_tiles, True, INDEX), n_blocks, n_rows, BLOCK_ROWS)
        index, row_offsets = group * n_rows + rows, group * x_group_stride + rows * x_row_stride
        x_rows = x_ptr + row_starts(group, rows, x_group_stride, x_row_stride, VECTOR, PEEL)
        out_ptr = x_ptr if dx_ptr is None else dx_ptr
        dx_rows = out_ptr + row_starts(group, rows, dx_group_stride, dx_row_stride, VECTOR, PEEL)
        target, counted, _ = load_targets(target_ptr, index, rows < n_rows, ignore_index, n_classes)
        row_max, log_sum, target_logit, scale, prob_scale = load_stats_and_scales(
            upstream_ptr, stats_ptr, totals_ptr, index, rows < n_rows, z_loss, MEAN, PER_ROW
        )
        _store_gradient_block(
            x_rows, x_col_stride, dx_rows, dx_col_stride, weight_ptr, row_offsets, block, width,
            rows < n_rows, target, counted, row_max, log_sum, target_logit, scale, prob_scale,
            first_class, n_classes, smoothing, softcap, HAS_SOFTCAP, HAS_SMOOTHING, BLOCK_N, VECTOR, PEEL,
            INDEX, False, SKIPS, RECOMPUTED,
        )  # fmt: skip


def _flags(launch: Launch) -> dict[str, Any]:
    vector = row_vector(launch)
    return {**loss_flags(launch), "ROW_VECTOR": vector, "SKIPS": launch.profile.any_masks and vector == 1}


def forward_launch(launch: Launch, config: Config) -> tuple[Grid, dict[str, Any]]:
    """The grid and the scalar arguments of `streamed_forward`."""
    grid, loop_args = tile_grid(launch, config, config.meta["BLOCK_ROWS"])
    arguments = {**block_arguments(launch), **_flags(launch), **loop_args}
    n_blocks = ceil_div(launch.sizes["width"], config.meta["BLOCK_N"])
    return grid, {**arguments, "n_blocks": n_blocks, "RUN": choose_run(launch, config, arguments["VECTOR"])}


def bind_backward(launch: Launch, config: Config, bind: Bind, *, recomputed: bool = False) -> Runner:
    """The runner of `streamed_backward`."""
    bind = through_its_input(launch, bind, "dx")
    grid, arguments = block_grid(launch, config)
    return bind(
        streamed_backward, grid, all_tensors(launch), **arguments | _flags(launch), RECOMPUTED=recomputed
    )


class Streamed(Blockwise):
    def live_tiles(self, launch: Launch) -> int:
        return live_tiles(launch)

    def writes_partials(self, launch: Launch) -> bool:
        return not launch.kernel.backward

    def configs(self, launch: Launch) -> list[Config]:
        return [gpu_config(launch, config) for config in super().configs(launch)]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK_N": launch.sizes["width"], "BLOCK_ROWS": rows_per_core(launch)}

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        if launch.kernel.backward:
            return bind_backward(launch, config, bind)
        return bind_forward(launch, config, bind, streamed_forward, *forward_launch(launch, config))
