"""The forward reads each counted row once. The backward reads it once more, and writes.

Neither reads an ignored row, unless one access moves several rows or the device cannot skip one. The backward
has no reduction, so its programs each take one block.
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
    finish_rows,
    is_dominant,
    load_logits,
    load_targets,
    logit_gradient,
    pick_logits,
    row_factors,
    smoothing_origin,
    store_part,
    target_weights,
)
from kernport.kernels.cross_entropy.launches import bind_forward, live_tiles, loss_flags
from kernport.kernels.cross_entropy.tiling import reshaped_for_gpu
from kernport.kernels.in_place import through_its_input
from kernport.kernels.online_softmax import choose_run, online_softmax_step, run_sums
from kernport.kernels.rows import all_tensors, row_vector, rows_per_core, tile_grid
from kernport.kernels.softmaxes.formulas import LOWEST, merge_statistics
from kernport.kernels.tiles import count_turns, known_multiple, locate_rows, pick_tile
from kernport.records import Bind, Config, Grid, Launch, Runner
from kernport.tuning.sizes import ceil_div


@triton.jit
def _write_block(
    x_rows: tl.tensor, x_col_stride: tl.tensor, dx_rows: tl.tensor, dx_col_stride: tl.tensor,
    weight_ptr: tl.tensor, unpeeled: tl.tensor, block: tl.tensor, width: tl.tensor,
    in_use: tl.tensor, target: tl.tensor, counted: tl.tensor,
    peak: tl.tensor, log_total: tl.tensor, picked: tl.tensor, scale: tl.tensor, factor: tl.tensor,
    first_class: tl.tensor, n_classes: tl.tensor, smoothing: tl.tensor, softcap: tl.tensor,
    CAPS: tl.constexpr, SMOOTHS: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, PEEL: tl.constexpr, INDEX: tl.constexpr, LEAVES_CACHE: tl.constexpr,
    SKIPS: tl.constexpr, RECOMPUTED: tl.constexpr,
) -> None:  # fmt: skip
    DROP: tl.constexpr = "evict_first" if LEAVES_CACHE else ""
    reads = counted if SKIPS else in_use
    for piece in tl.static_range(1 + PEEL):
        cols, classes, mask = piece_columns(unpeeled, block, width, piece, BLOCK_N, VECTOR, PEEL, INDEX)
        x = load_logits(x_rows + cols * x_col_stride, mask & reads, softcap, CAPS, DROP)
        if RECOMPUTED:  # this logit's rounding cancels against the total's only if both are the forward's
            x = tl.where(is_dominant(x, peak, log_total), peak, x)
        dx = logit_gradient(
            x, first_class + classes, mask, weight_ptr, target, counted, peak, log_total, picked,
            scale, factor, n_classes, smoothing, softcap, CAPS, SMOOTHS,
        )  # fmt: skip
        tl.store(dx_rows + cols * dx_col_stride, dx, mask & in_use, eviction_policy=DROP)


@triton.jit(do_not_specialize=[*VARY_WITH_SIZE, "n_rows", "ignore_index"])
def streamed_forward(
    x_ptr: tl.tensor, target_ptr: tl.tensor, weight_ptr: tl.tensor,
    losses_ptr: tl.tensor, stats_ptr: tl.tensor, parts_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, x_col_stride: tl.tensor,
    ignore_index: tl.tensor, smoothing: tl.tensor, softcap: tl.tensor, z_loss: tl.tensor,
    CAPS: tl.constexpr, SMOOTHS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    RUN: tl.constexpr, VECTOR: tl.constexpr, PEEL: tl.constexpr, INDEX: tl.constexpr,
    ROW_VECTOR: tl.constexpr, SKIPS: tl.constexpr, PERSISTENT: tl.constexpr, OVERWRITES: tl.constexpr = False,
) -> None:  # fmt: skip
    """With `OVERWRITES`, it goes back over each row while that is in the cache, and leaves its gradient."""
    KEEP: tl.constexpr = "evict_last" if OVERWRITES else ""
    if ROW_VECTOR > 1:
        n_rows = known_multiple(n_rows, ROW_VECTOR)
        x_group_stride = known_multiple(x_group_stride, ROW_VECTOR)
        x_col_stride = known_multiple(x_col_stride, ROW_VECTOR)
    losses = tl.zeros([BLOCK_ROWS, 1], tl.float32)
    z_losses, weights, counts = losses, losses, losses
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        group, rows = locate_rows(pick_tile(trip, n_tiles, False, INDEX), n_rows, BLOCK_ROWS)
        index, unpeeled = group * n_rows + rows, group * x_group_stride + rows * x_row_stride
        x_rows = x_ptr + row_starts(group, rows, x_group_stride, x_row_stride, VECTOR, PEEL)
        target, counted, count = load_targets(target_ptr, index, rows < n_rows, ignore_index, width)
        picked = pick_logits(x_ptr, unpeeled + target * x_col_stride, counted, softcap, CAPS)
        target_weight = target_weights(weight_ptr, target, counted)

        peaks = tl.full([BLOCK_ROWS, BLOCK_N // RUN], LOWEST, tl.float32)
        totals = tl.zeros([BLOCK_ROWS, BLOCK_N // RUN], tl.float32)
        gaps, masses, reads = totals, totals, counted if SKIPS else rows < n_rows
        for block in range(n_blocks):
            cols, classes, mask = piece_columns(unpeeled, block, width, False, BLOCK_N, VECTOR, PEEL, INDEX)
            x = load_logits(x_rows + cols * x_col_stride, mask & reads, softcap, CAPS, KEEP)
            peaks, totals = online_softmax_step(x, peaks, totals)
            if SMOOTHS:
                shares = class_weights(weight_ptr, classes, mask)
                gaps += run_sums(tl.where(mask, shares * (smoothing_origin(picked) - x), 0.0), RUN)
                masses += run_sums(shares, RUN)
        peak, total = merge_statistics(peaks, totals, 1)
        gap, mass = tl.sum(gaps, 1, keep_dims=True), tl.sum(masses, 1, keep_dims=True)
        if PEEL:
            ends, end_classes, end_mask = piece_columns(
                unpeeled, 0, width, True, BLOCK_N, VECTOR, PEEL, INDEX
            )
            loose = load_logits(x_rows + ends, end_mask & counted, softcap, CAPS, "")
            peak, total = online_softmax_step(loose, peak, total)
            end_shares = class_weights(weight_ptr, end_classes, end_mask)
            gap += run_sums(
                tl.where(end_mask, end_shares * (smoothing_origin(picked) - loose), 0.0), 2 * VECTOR
            )
            mass += run_sums(end_shares, 2 * VECTOR)

        loss, z = finish_rows(
            losses_ptr, stats_ptr, index, rows < n_rows, counted, picked, target_weight, peak, total,
            gap, mass, width, smoothing, z_loss, SMOOTHS,
        )  # fmt: skip
        losses, z_losses = losses + loss, z_losses + z
        weights, counts = weights + target_weight, counts + count
        if OVERWRITES:
            tl.debug_barrier()  # other threads stored the statistics
            peak, log_total, picked, scale, factor = row_factors(
                None, stats_ptr, None, index, rows < n_rows, z_loss, False, False
            )
            for step in range(n_blocks):
                _write_block(
                    x_rows, x_col_stride, x_rows, x_col_stride, weight_ptr, unpeeled, n_blocks - 1 - step,
                    width, rows < n_rows, target, counted, peak, log_total, picked, scale, factor,
                    0, width, smoothing, softcap,
                    CAPS, SMOOTHS, BLOCK_N, VECTOR, PEEL, INDEX, True, SKIPS, False,
                )  # fmt: skip
    store_part(parts_ptr, losses, z_losses, weights, counts)


@triton.jit(do_not_specialize=[*VARY_WITH_SIZE, "n_rows", "ignore_index", "first_class"])
def streamed_backward(
    upstream_ptr: tl.tensor, x_ptr: tl.tensor, target_ptr: tl.tensor, weight_ptr: tl.tensor,
    stats_ptr: tl.tensor, totals_ptr: tl.tensor, dx_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    first_class: tl.tensor, n_classes: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, x_col_stride: tl.tensor,
    dx_group_stride: tl.tensor, dx_row_stride: tl.tensor, dx_col_stride: tl.tensor,
    ignore_index: tl.tensor, smoothing: tl.tensor, softcap: tl.tensor, z_loss: tl.tensor,
    CAPS: tl.constexpr, SMOOTHS: tl.constexpr, MEAN: tl.constexpr, PER_ROW: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, ROW_VECTOR: tl.constexpr, SKIPS: tl.constexpr,
    VECTOR: tl.constexpr, PEEL: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
    RECOMPUTED: tl.constexpr = False,
) -> None:  # fmt: skip
    """The logits may be those of only `width` of the classes, and `dx` may be the same memory.

    `RECOMPUTED` ones may have rounded otherwise than those that gave the statistics.
    """
    if ROW_VECTOR > 1:
        n_rows = known_multiple(n_rows, ROW_VECTOR)
        x_group_stride = known_multiple(x_group_stride, ROW_VECTOR)
        x_col_stride = known_multiple(x_col_stride, ROW_VECTOR)
        dx_group_stride = known_multiple(dx_group_stride, ROW_VECTOR)
        dx_col_stride = known_multiple(dx_col_stride, ROW_VECTOR)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        group, rows, block = locate_block(pick_tile(trip, n_tiles, True, INDEX), n_blocks, n_rows, BLOCK_ROWS)
        index, unpeeled = group * n_rows + rows, group * x_group_stride + rows * x_row_stride
        x_rows = x_ptr + row_starts(group, rows, x_group_stride, x_row_stride, VECTOR, PEEL)
        out_ptr = x_ptr if dx_ptr is None else dx_ptr
        dx_rows = out_ptr + row_starts(group, rows, dx_group_stride, dx_row_stride, VECTOR, PEEL)
        target, counted, _ = load_targets(target_ptr, index, rows < n_rows, ignore_index, n_classes)
        peak, log_total, picked, scale, factor = row_factors(
            upstream_ptr, stats_ptr, totals_ptr, index, rows < n_rows, z_loss, MEAN, PER_ROW
        )
        _write_block(
            x_rows, x_col_stride, dx_rows, dx_col_stride, weight_ptr, unpeeled, block, width,
            rows < n_rows, target, counted, peak, log_total, picked, scale, factor,
            first_class, n_classes, smoothing, softcap, CAPS, SMOOTHS, BLOCK_N, VECTOR, PEEL, INDEX, False,
            SKIPS, RECOMPUTED,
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
        return [reshaped_for_gpu(launch, config) for config in super().configs(launch)]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK_N": launch.sizes["width"], "BLOCK_ROWS": rows_per_core(launch)}

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        if launch.kernel.backward:
            return bind_backward(launch, config, bind)
        return bind_forward(launch, config, bind, streamed_forward, *forward_launch(launch, config))
