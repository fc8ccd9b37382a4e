"""jsd. Each pass reads both inputs once, and skips ignored rows where the device can mask them out."""

from typing import Any

import triton
import triton.language as tl

from kernport.kernels.blocks import (
    VARY_WITH_SIZE,
    Blockwise,
    block_grid,
    dense_starts,
    load_predicated,
    locate_block,
    piece_columns,
    row_starts,
)
from kernport.kernels.partial_sums import bind_summed_loss
from kernport.kernels.rows import all_tensors
from kernport.kernels.softmaxes.formulas import exp_for_sum
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.records import Bind, Config, Launch, Runner

# A log-probability of -inf is clamped to this, because 0 * inf would give NaN.
_MIN_LOG_PROB = tl.constexpr(-1e30)


def mixture_arguments(launch: Launch) -> dict[str, Any]:
    """The scalar arguments of `divergence_terms`. A `beta` of 0 is the forward KL, and 1 the reverse KL."""
    beta = launch.scalars["beta"]
    return {
        "teacher_coef": beta,
        "student_coef": 1 - beta,
        "FORM": "forward" if beta == 0 else "reverse" if beta == 1 else "mixed",
    }


@triton.jit
def divergence_terms(
    log_q: tl.tensor, log_p: tl.tensor, student_coef: tl.tensor, teacher_coef: tl.tensor, FORM: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each class's term, and its gradients with respect to the student's `log_q` and teacher's `log_p`."""
    if FORM == "forward":
        p = tl.exp(log_p)
        terms = tl.where(p == 0, 0.0, p * (log_p - log_q))
        return terms, -p, terms + p
    elif FORM == "reverse":
        q = tl.exp(log_q)
        terms = tl.where(q == 0, 0.0, q * (log_q - log_p))
        return terms, terms + q, -q
    else:
        # Relative to the larger probability, one of the two is 1, so the mixture cannot underflow.
        clamped_q = tl.where(log_q < _MIN_LOG_PROB, _MIN_LOG_PROB, log_q)
        log_ratio = clamped_q - tl.where(log_p < _MIN_LOG_PROB, _MIN_LOG_PROB, log_p)
        max_prob, ratio = exp_for_sum(tl.maximum(log_q, log_p)), exp_for_sum(-tl.abs(log_ratio))
        q = student_coef * tl.where(log_ratio < 0, ratio, 1.0)
        p = teacher_coef * tl.where(log_ratio < 0, 1.0, ratio)
        log_m = tl.log(q + p)
        dlog_q = max_prob * q * (tl.minimum(log_ratio, 0.0) - log_m)
        dlog_p = max_prob * p * (tl.minimum(-log_ratio, 0.0) - log_m)
        return dlog_q + dlog_p, dlog_q, dlog_p


@triton.jit
def counted_rows(
    labels_ptr: tl.tensor, index: tl.tensor, row_mask: tl.tensor, ignore_index: tl.tensor
) -> tl.tensor:
    """The rows of `row_mask` whose label is not ignored."""
    if labels_ptr is not None:
        row_mask &= tl.load(labels_ptr + index, row_mask, 0) != ignore_index
    return row_mask


@triton.jit(do_not_specialize=[*VARY_WITH_SIZE, "n_rows", "ignore_index"])
def jsd_forward(
    x_ptr: tl.tensor, target_ptr: tl.tensor, labels_ptr: tl.tensor, partials_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor,
    target_group_stride: tl.tensor, target_row_stride: tl.tensor,
    student_coef: tl.tensor, teacher_coef: tl.tensor, ignore_index: tl.tensor,
    FORM: tl.constexpr, SKIPS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, PEEL: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    acc = tl.zeros([BLOCK_ROWS, BLOCK_N], tl.float32)
    edge_acc = tl.zeros([BLOCK_ROWS, 2 * VECTOR], tl.float32)
    counts = tl.zeros([BLOCK_ROWS, 1], tl.float32)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        group, rows, block = locate_block(
            pick_tile(trip, n_tiles, False, INDEX), n_blocks, n_rows, BLOCK_ROWS
        )
        row_offsets = group * x_group_stride + rows * x_row_stride
        x_rows = x_ptr + row_starts(group, rows, x_group_stride, x_row_stride, VECTOR, PEEL)
        target_rows = target_ptr + row_starts(
            group, rows, target_group_stride, target_row_stride, VECTOR, PEEL
        )
        counted = counted_rows(labels_ptr, group * n_rows + rows, rows < n_rows, ignore_index)
        counts += tl.where(counted & (block == 0), 1.0, 0.0)
        for piece in tl.static_range(1 + PEEL):
            cols, _, mask = piece_columns(row_offsets, block, width, piece, BLOCK_N, VECTOR, PEEL, INDEX)
            log_q = load_predicated(x_rows + cols, mask, rows < n_rows, counted, 0.0, SKIPS)
            log_p = load_predicated(target_rows + cols, mask, rows < n_rows, counted, 0.0, SKIPS)
            mask &= counted
            terms, _, _ = divergence_terms(log_q, log_p, student_coef, teacher_coef, FORM)
            if piece == 0:
                acc += tl.where(mask, terms, 0.0)
            else:
                edge_acc += tl.where(mask, terms, 0.0)
    tl.store(partials_ptr + 2 * tl.program_id(0), tl.sum(acc) + (tl.sum(edge_acc) if PEEL else 0.0))
    tl.store(partials_ptr + 2 * tl.program_id(0) + 1, tl.sum(counts))


@triton.jit(do_not_specialize=[*VARY_WITH_SIZE, "n_rows", "ignore_index"])
def jsd_backward(
    upstream_ptr: tl.tensor, x_ptr: tl.tensor, target_ptr: tl.tensor, labels_ptr: tl.tensor,
    totals_ptr: tl.tensor, dx_ptr: tl.tensor, dtarget_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor,
    target_group_stride: tl.tensor, target_row_stride: tl.tensor,
    student_coef: tl.tensor, teacher_coef: tl.tensor, ignore_index: tl.tensor,
    FORM: tl.constexpr, SKIPS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, PEEL: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        group, rows, block = locate_block(pick_tile(trip, n_tiles, True, INDEX), n_blocks, n_rows, BLOCK_ROWS)
        index = group * n_rows + rows
        x_rows = x_ptr + row_starts(group, rows, x_group_stride, x_row_stride, VECTOR, PEEL)
        target_rows = target_ptr + row_starts(
            group, rows, target_group_stride, target_row_stride, VECTOR, PEEL
        )
        counted = counted_rows(labels_ptr, index, rows < n_rows, ignore_index)
        scale = tl.where(counted, tl.load(upstream_ptr).to(tl.float32) / tl.load(totals_ptr), 0.0)
        for piece in tl.static_range(1 + PEEL):
            cols, _, mask = piece_columns(index * width, block, width, piece, BLOCK_N, VECTOR, PEEL, INDEX)
            log_q = load_predicated(x_rows + cols, mask, rows < n_rows, counted, 0.0, SKIPS)
            log_p = load_predicated(target_rows + cols, mask, rows < n_rows, counted, 0.0, SKIPS)
            _, dlog_q, dlog_p = divergence_terms(log_q, log_p, student_coef, teacher_coef, FORM)
            offsets = dense_starts(index, width, VECTOR, PEEL) + cols
            if dx_ptr is not None:
                tl.store(dx_ptr + offsets, scale * dlog_q, mask & (rows < n_rows))
            if dtarget_ptr is not None:
                tl.store(dtarget_ptr + offsets, scale * dlog_p, mask & (rows < n_rows))


class Jsd(Blockwise):
    def live_tiles(self, launch: Launch) -> int:
        return 9

    def writes_partials(self, launch: Launch) -> bool:
        return not launch.kernel.backward

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        grid, arguments = block_grid(launch, config)
        arguments |= mixture_arguments(launch)
        if launch.kernel.backward:
            return bind(jsd_backward, grid, all_tensors(launch), **arguments)
        names = "x", "target", "labels"
        return bind_summed_loss(
            launch, config, bind, jsd_forward, grid, names, arguments, n_sums=2, mean=True
        )
