"""linear_jsd: jsd from both models' logits, so that no log-probability is ever stored.

The rows are padded to whole vectors, so there is no unaligned head or tail: loads only mask the padding.
The loss kernel reads each row twice, for the online softmax and then for the divergence. `q` is the student
and `p` the teacher. Their `delta` is the row sum that a softmax's backward subtracts.
"""

from dataclasses import replace
from typing import Any

import triton
import triton.language as tl

from kernport.kernels.blocks import (
    VARY_WITH_SIZE,
    block_grid,
    load_predicated,
    load_wide,
    locate_block,
    padded_mask,
)
from kernport.kernels.cross_entropy.formulas import is_dominant
from kernport.kernels.divergences.jensen_shannon import counted_rows, divergence_terms, mixture_arguments
from kernport.kernels.linear_losses.schedules import (
    ChunkedForward,
    ChunkRunner,
    HeldBackward,
    LinearLoss,
    NamedTensors,
    RecomputedBackward,
    chunks_by_class,
    has_early_gradients,
)
from kernport.kernels.linear_losses.transforms import TRANSFORMS, capped, slope, transform_arguments
from kernport.kernels.online_softmax import choose_run, online_softmax_step, run_sums
from kernport.kernels.partial_sums import loss_partials
from kernport.kernels.rows import tile_grid
from kernport.kernels.softmaxes.formulas import LOWEST, PADDING, exp_for_sum, merge_statistics
from kernport.kernels.tiles import block_columns, count_turns, locate_rows, pick_tile
from kernport.records import Bind, Config, Launch

_UNPAIRED = tl.constexpr(1.0)  # no log-probability is so high


@triton.jit
def _load_logits(
    rows: tl.tensor, cols: tl.tensor, row_mask: tl.tensor, counted: tl.tensor, width: tl.tensor,
    inner: tl.tensor, outer: tl.tensor, HAS_SOFTCAP: tl.constexpr, EVEN_N: tl.constexpr, SKIPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Transformed, with `PADDING` past the width and in ignored rows."""
    x = load_predicated(rows + cols, padded_mask(cols, width), row_mask, counted, PADDING, SKIPS)
    x = outer * capped(x, inner, HAS_SOFTCAP)
    if HAS_SOFTCAP:
        x = tl.where((cols < width) & counted, x, PADDING)
    elif not EVEN_N:
        x = tl.where(cols < width, x, PADDING)
    return x


@triton.jit
def _slope(logits: tl.tensor, inner: tl.tensor, outer: tl.tensor, HAS_SOFTCAP: tl.constexpr) -> tl.tensor:
    return slope(tl.where(logits == PADDING, 0.0, logits * (1.0 / outer)), inner, outer, HAS_SOFTCAP)


@triton.jit
def _terms_and_gradients(
    log_q: tl.tensor, log_p: tl.tensor, student_coef: tl.tensor, teacher_coef: tl.tensor, FORM: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Omits the probability from KL's gradient. The softmax's backward cancels it, but not exactly."""
    terms, dlog_q, dlog_p = divergence_terms(log_q, log_p, student_coef, teacher_coef, FORM)
    if FORM == "forward":
        dlog_p = terms
    elif FORM == "reverse":
        dlog_q = terms
    return terms, dlog_q, dlog_p


@triton.jit
def _restore_dominant(
    own: tl.tensor, other: tl.tensor, stats: tl.tensor, row_mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The forward's two log-probabilities of a model's dominant class, whose gradient cancels with delta."""
    log_sum, paired = load_wide(stats + 1, row_mask), load_wide(stats + 3, row_mask)
    is_saved = is_dominant(own, -log_sum, log_sum) & (paired < _UNPAIRED)
    return tl.where(is_saved, -log_sum, own), tl.where(is_saved, paired, other)


@triton.jit
def _store_stats(
    stats: tl.tensor, row_mask: tl.tensor, row_max: tl.tensor, log_sum: tl.tensor, delta: tl.tensor,
    paired: tl.tensor, SAVE_PAIRED: tl.constexpr,
) -> None:  # fmt: skip
    tl.store(stats, row_max, row_mask)
    tl.store(stats + 1, log_sum, row_mask)
    tl.store(stats + 2, tl.sum(delta, 1, keep_dims=True), row_mask)
    tl.store(stats + 3, tl.sum(paired, 1, keep_dims=True) if SAVE_PAIRED else _UNPAIRED, row_mask)


@triton.jit(do_not_specialize=[*VARY_WITH_SIZE, "n_rows", "ignore_index"])
def chunk_jsd_forward(
    x_ptr: tl.tensor, teacher_ptr: tl.tensor, labels_ptr: tl.tensor, stats_ptr: tl.tensor,
    entropy_ptr: tl.tensor, partials_ptr: tl.tensor, n_tiles: tl.tensor, n_blocks: tl.tensor,
    n_rows: tl.tensor, width: tl.tensor, x_row_stride: tl.tensor,
    student_coef: tl.tensor, teacher_coef: tl.tensor, ignore_index: tl.tensor,
    inner: tl.tensor, outer: tl.tensor, teacher_inner: tl.tensor, teacher_outer: tl.tensor,
    HAS_SOFTCAP: tl.constexpr, TEACHER_HAS_SOFTCAP: tl.constexpr,
    FORM: tl.constexpr, EVEN_N: tl.constexpr, SKIPS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr, RUN: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
    SAVE_PAIRED: tl.constexpr,
) -> None:  # fmt: skip
    losses, counts = tl.zeros([BLOCK_ROWS, 1], tl.float32), tl.zeros([BLOCK_ROWS, 1], tl.float32)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        _, rows = locate_rows(pick_tile(trip, n_tiles, False, INDEX), n_rows, BLOCK_ROWS)
        q_rows, p_rows = x_ptr + rows * x_row_stride, teacher_ptr + rows * x_row_stride
        row_mask = rows < n_rows
        counted = counted_rows(labels_ptr, rows, row_mask, ignore_index)
        q_maxes = tl.full([BLOCK_ROWS, BLOCK_N // RUN], LOWEST, tl.float32)
        zeros = tl.zeros([BLOCK_ROWS, BLOCK_N // RUN], tl.float32)
        p_maxes, q_sums_exp, p_sums_exp = q_maxes, zeros, zeros
        for block in range(n_blocks):
            cols = block_columns(block, BLOCK_N, INDEX)
            q_logits = _load_logits(
                q_rows, cols, row_mask, counted, width, inner, outer, HAS_SOFTCAP, EVEN_N, SKIPS
            )
            q_maxes, q_sums_exp = online_softmax_step(q_logits, q_maxes, q_sums_exp)
            p_logits = _load_logits(
                p_rows, cols, row_mask, counted, width,
                teacher_inner, teacher_outer, TEACHER_HAS_SOFTCAP, EVEN_N, SKIPS,
            )  # fmt: skip
            p_maxes, p_sums_exp = online_softmax_step(p_logits, p_maxes, p_sums_exp)
        q_max, q_sum_exp = merge_statistics(q_maxes, q_sums_exp, 1)
        p_max, p_sum_exp = merge_statistics(p_maxes, p_sums_exp, 1)
        q_log_sum = tl.log(tl.where(counted, q_sum_exp, 1.0))
        p_log_sum = tl.log(tl.where(counted, p_sum_exp, 1.0))

        acc, q_delta, p_delta, q_paired, p_paired, entropy = zeros, zeros, zeros, zeros, zeros, zeros
        for step in range(n_blocks):  # in reverse, as the last blocks are still in cache
            cols = block_columns(n_blocks - 1 - step, BLOCK_N, INDEX)
            q_logits = _load_logits(
                q_rows, cols, row_mask, counted, width, inner, outer, HAS_SOFTCAP, EVEN_N, SKIPS
            )
            p_logits = _load_logits(
                p_rows, cols, row_mask, counted, width,
                teacher_inner, teacher_outer, TEACHER_HAS_SOFTCAP, EVEN_N, SKIPS,
            )  # fmt: skip
            log_q, log_p = (q_logits - q_max) - q_log_sum, (p_logits - p_max) - p_log_sum
            if SAVE_PAIRED:  # only read for a dominant class, which cannot have a tie
                q_paired += run_sums(tl.where(q_logits == q_max, log_p, 0.0), RUN)
                p_paired += run_sums(tl.where(p_logits == p_max, log_q, 0.0), RUN)
            terms, dlog_q, dlog_p = _terms_and_gradients(log_q, log_p, student_coef, teacher_coef, FORM)
            acc += run_sums(terms, RUN)
            q_delta += run_sums(dlog_q, RUN)
            p_delta += run_sums(dlog_p, RUN)
            if entropy_ptr is not None:
                entropy -= run_sums(tl.where(log_q == PADDING, 0.0, exp_for_sum(log_q) * log_q), RUN)
        if entropy_ptr is not None:
            tl.store(entropy_ptr + rows, tl.sum(entropy, 1, keep_dims=True), row_mask)
        if stats_ptr is not None:
            _store_stats(stats_ptr + 8 * rows, row_mask, q_max, q_log_sum, q_delta, q_paired, SAVE_PAIRED)
            _store_stats(stats_ptr + 8 * rows + 4, row_mask, p_max, p_log_sum, p_delta, p_paired, SAVE_PAIRED)
        losses += tl.sum(acc, 1, keep_dims=True)
        counts += tl.where(counted, 1.0, 0.0)
    tl.store(partials_ptr + 2 * tl.program_id(0), tl.sum(losses))
    tl.store(partials_ptr + 2 * tl.program_id(0) + 1, tl.sum(counts))


@triton.jit(do_not_specialize=[*VARY_WITH_SIZE, "n_rows", "ignore_index"])
def chunk_jsd_backward(
    upstream_ptr: tl.tensor, labels_ptr: tl.tensor, stats_ptr: tl.tensor, totals_ptr: tl.tensor,
    x_ptr: tl.tensor, teacher_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor, x_row_stride: tl.tensor,
    student_coef: tl.tensor, teacher_coef: tl.tensor, ignore_index: tl.tensor,
    inner: tl.tensor, outer: tl.tensor, teacher_inner: tl.tensor, teacher_outer: tl.tensor,
    HAS_SOFTCAP: tl.constexpr, TEACHER_HAS_SOFTCAP: tl.constexpr,
    FORM: tl.constexpr, EVEN_N: tl.constexpr, SKIPS: tl.constexpr, TEACHER_GRAD: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
    RECOMPUTED: tl.constexpr,
) -> None:  # fmt: skip
    """Overwrites the logits with their gradient: without `upstream_ptr`, that of the summed loss."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        _, rows, block = locate_block(pick_tile(trip, n_tiles, True, INDEX), n_blocks, n_rows, BLOCK_ROWS)
        q_rows, p_rows = x_ptr + rows * x_row_stride, teacher_ptr + rows * x_row_stride
        cols = block_columns(block, BLOCK_N, INDEX)
        q_stats = stats_ptr + 8 * rows
        p_stats = stats_ptr + 8 * rows + 4
        row_mask = rows < n_rows
        counted = counted_rows(labels_ptr, rows, row_mask, ignore_index)
        scale = 1.0
        if upstream_ptr is not None:
            scale = tl.load(upstream_ptr).to(tl.float32) / tl.maximum(tl.load(totals_ptr), 1.0)
        q_logits = _load_logits(
            q_rows, cols, row_mask, counted, width, inner, outer, HAS_SOFTCAP, EVEN_N, SKIPS
        )
        p_logits = _load_logits(
            p_rows, cols, row_mask, counted, width,
            teacher_inner, teacher_outer, TEACHER_HAS_SOFTCAP, EVEN_N, SKIPS,
        )  # fmt: skip
        log_q = (q_logits - load_wide(q_stats, row_mask)) - load_wide(q_stats + 1, row_mask)
        log_p = (p_logits - load_wide(p_stats, row_mask)) - load_wide(p_stats + 1, row_mask)
        if RECOMPUTED:
            log_q, log_p = _restore_dominant(log_q, log_p, q_stats, row_mask)
            log_p, log_q = _restore_dominant(log_p, log_q, p_stats, row_mask)
        _, dlog_q, dlog_p = _terms_and_gradients(log_q, log_p, student_coef, teacher_coef, FORM)
        mask = row_mask & padded_mask(cols, width)
        dq = dlog_q - tl.exp(log_q) * load_wide(q_stats + 2, row_mask)
        tl.store(q_rows + cols, scale * _slope(q_logits, inner, outer, HAS_SOFTCAP) * dq, mask)
        if TEACHER_GRAD:
            dp = dlog_p - tl.exp(log_p) * load_wide(p_stats + 2, row_mask)
            p_slope = _slope(p_logits, teacher_inner, teacher_outer, TEACHER_HAS_SOFTCAP)
            tl.store(p_rows + cols, scale * p_slope * dp, mask)


class _Jsd(LinearLoss):
    models = ("", "teacher_")
    extras = (
        "bias",
        "teacher_bias",
        "dbias",
        "dteacher_bias",
        "entropy",
        "logits",
        "teacher_logits",
        *TRANSFORMS,
    )
    n_sums = 2

    def live_tiles(self, launch: Launch) -> int:
        return 9 + 3 * sum(bool(launch.scalars[f"{model}softcap"]) for model in self.models)

    def bind_loss(self, chunk: Launch, config: Config, bind: Bind) -> tuple[ChunkRunner, int]:
        grid, loop_args = tile_grid(chunk, config, config.meta["BLOCK_ROWS"])
        _, block_args = block_grid(chunk, config)
        infos = [chunk.tensors.get(name) for name in ("x", "teacher_x", "labels", "stats", "entropy")]
        reuses_stats = chunks_by_class(chunk) and not (
            has_early_gradients(chunk) or chunk.tensors.get("logits")
        )
        forward = bind(
            chunk_jsd_forward,
            grid,
            [*infos, replace(loss_partials(grid[0], 2), aligned=False)],
            **block_args | loop_args | _flags(chunk),
            RUN=choose_run(chunk, config, 8),
            SAVE_PAIRED=bool(chunk.tensors["stats"]) and reuses_stats,
        )

        def run(named: NamedTensors, partials: Any, *logits: Any) -> None:
            forward(*logits, named["labels"], named["stats"], named.get("entropy"), partials)

        return run, grid[0]

    def bind_gradient(
        self, chunk: Launch, config: Config, bind: Bind, first_class: int, n_classes: int
    ) -> ChunkRunner:
        grid, arguments = block_grid(chunk, config)
        names = ("upstream", "labels", "stats", "totals")
        backward = bind(
            chunk_jsd_backward,
            grid,
            [chunk.tensors.get(name) for name in (*names, "x", "teacher_x")],
            **arguments | _flags(chunk),
            TEACHER_GRAD=any(
                chunk.tensors.get(name) for name in ("dteacher_x", "dteacher_w", "dteacher_bias")
            ),
            RECOMPUTED=self.recomputes and chunks_by_class(chunk),
        )

        def run(named: NamedTensors, *logits: Any) -> None:
            backward(*map(named.get, names), *logits)

        return run


def _flags(chunk: Launch) -> dict[str, Any]:
    transforms = transform_arguments(chunk) | transform_arguments(chunk, "teacher_")
    return {**mixture_arguments(chunk), **transforms, "EVEN_N": chunk.sizes["width"] % 8 == 0}


class Chunked(_Jsd, ChunkedForward):
    pass


class Held(_Jsd, HeldBackward):
    pass


class Recomputed(_Jsd, RecomputedBackward):
    pass
