"""linear_jsd: jsd from both models' logits, so that no log-probability is ever stored.

The rows are padded to whole vectors, so a load needs no peeling: it only drops what lies past the width.
"""

from dataclasses import replace
from typing import Any

import triton
import triton.language as tl

from kernport.kernels.blocks import VARY_WITH_SIZE, block_grid, load_predicated, load_wide, locate_block
from kernport.kernels.cross_entropy.formulas import is_dominant
from kernport.kernels.divergences.jensen_shannon import counted_rows, divergence_terms, mixture_arguments
from kernport.kernels.linear_losses.schedules import (
    ChunkedHead,
    HeadLoss,
    Named,
    PartRunner,
    RecomputedHead,
    in_slabs,
    is_early,
)
from kernport.kernels.online_softmax import choose_run, online_softmax_step, run_sums
from kernport.kernels.partial_sums import loss_partials
from kernport.kernels.rows import tile_grid
from kernport.kernels.softmaxes.formulas import LOWEST, PADDING, merge_statistics
from kernport.kernels.tiles import block_columns, count_turns, locate_rows, pick_tile
from kernport.records import Bind, Config, Launch

_UNPAIRED = tl.constexpr(1.0)  # no log-probability is so high


@triton.jit
def _in_vectors(cols: tl.tensor, width: tl.tensor) -> tl.tensor:
    return cols < (width + 7) // 8 * 8


@triton.jit
def _load_tempered(
    rows: tl.tensor, cols: tl.tensor, in_use: tl.tensor, counted: tl.tensor, width: tl.tensor,
    temperature: tl.tensor, EVEN: tl.constexpr, SKIPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    x = load_predicated(rows + cols, _in_vectors(cols, width), in_use, counted, PADDING, SKIPS) * (
        1.0 / temperature
    )
    if not EVEN:
        x = tl.where(cols < width, x, PADDING)
    return x


@triton.jit
def _terms_and_slopes(
    log_q: tl.tensor, log_p: tl.tensor, student_share: tl.tensor, teacher_share: tl.tensor, FORM: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """KL's slope has the probability as a term. The softmax would cancel that, but for its rounding."""
    terms, student, teacher = divergence_terms(log_q, log_p, student_share, teacher_share, FORM)
    if FORM == "forward":
        teacher = terms
    elif FORM == "reverse":
        student = terms
    return terms, student, teacher


@triton.jit
def _as_in_the_forward(
    own: tl.tensor, other: tl.tensor, stats: tl.tensor, in_use: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Both log-probabilities of a model's dominant class, whose slope cancels against the row's sum."""
    log_total, paired = load_wide(stats + 1, in_use), load_wide(stats + 3, in_use)
    is_kept = is_dominant(own, -log_total, log_total) & (paired < _UNPAIRED)
    return tl.where(is_kept, -log_total, own), tl.where(is_kept, paired, other)


@triton.jit
def _store_statistics(
    at: tl.tensor, in_use: tl.tensor, peak: tl.tensor, log_total: tl.tensor, slopes: tl.tensor,
    paired: tl.tensor, PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    tl.store(at, peak, in_use)
    tl.store(at + 1, log_total, in_use)
    tl.store(at + 2, tl.sum(slopes, 1, keep_dims=True), in_use)
    tl.store(at + 3, tl.sum(paired, 1, keep_dims=True) if PAIRS else _UNPAIRED, in_use)


@triton.jit(do_not_specialize=[*VARY_WITH_SIZE, "n_rows", "ignore_index"])
def divergence_rows(
    x_ptr: tl.tensor, teacher_ptr: tl.tensor, labels_ptr: tl.tensor, stats_ptr: tl.tensor,
    parts_ptr: tl.tensor, n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor,
    width: tl.tensor, x_row_stride: tl.tensor,
    student_share: tl.tensor, teacher_share: tl.tensor, ignore_index: tl.tensor, temperature: tl.tensor,
    FORM: tl.constexpr, EVEN: tl.constexpr, SKIPS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr, RUN: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    losses, counts = tl.zeros([BLOCK_ROWS, 1], tl.float32), tl.zeros([BLOCK_ROWS, 1], tl.float32)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        _, rows = locate_rows(pick_tile(trip, n_tiles, False, INDEX), n_rows, BLOCK_ROWS)
        q_rows, p_rows = x_ptr + rows * x_row_stride, teacher_ptr + rows * x_row_stride
        in_use = rows < n_rows
        counted = counted_rows(labels_ptr, rows, in_use, ignore_index)
        q_peaks = tl.full([BLOCK_ROWS, BLOCK_N // RUN], LOWEST, tl.float32)
        zeros = tl.zeros([BLOCK_ROWS, BLOCK_N // RUN], tl.float32)
        p_peaks, q_totals, p_totals = q_peaks, zeros, zeros
        for block in range(n_blocks):
            cols = block_columns(block, BLOCK_N, INDEX)
            q_peaks, q_totals = online_softmax_step(
                _load_tempered(q_rows, cols, in_use, counted, width, temperature, EVEN, SKIPS),
                q_peaks,
                q_totals,
            )
            p_peaks, p_totals = online_softmax_step(
                _load_tempered(p_rows, cols, in_use, counted, width, temperature, EVEN, SKIPS),
                p_peaks,
                p_totals,
            )
        q_peak, q_total = merge_statistics(q_peaks, q_totals, 1)
        p_peak, p_total = merge_statistics(p_peaks, p_totals, 1)
        q_log_total, p_log_total = (
            tl.log(tl.where(counted, q_total, 1.0)),
            tl.log(tl.where(counted, p_total, 1.0)),
        )

        sums, q_slopes, p_slopes, q_paired, p_paired = zeros, zeros, zeros, zeros, zeros
        for step in range(n_blocks):  # what came last is still in the cache
            cols = block_columns(n_blocks - 1 - step, BLOCK_N, INDEX)
            q_logits = _load_tempered(q_rows, cols, in_use, counted, width, temperature, EVEN, SKIPS)
            p_logits = _load_tempered(p_rows, cols, in_use, counted, width, temperature, EVEN, SKIPS)
            log_q, log_p = (q_logits - q_peak) - q_log_total, (p_logits - p_peak) - p_log_total
            if PAIRS:  # only a dominant class's is read, and that has no tie
                q_paired += run_sums(tl.where(q_logits == q_peak, log_p, 0.0), RUN)
                p_paired += run_sums(tl.where(p_logits == p_peak, log_q, 0.0), RUN)
            terms, student, teacher = _terms_and_slopes(log_q, log_p, student_share, teacher_share, FORM)
            sums += run_sums(terms, RUN)
            q_slopes += run_sums(student, RUN)
            p_slopes += run_sums(teacher, RUN)
        if stats_ptr is not None:
            _store_statistics(stats_ptr + 8 * rows, in_use, q_peak, q_log_total, q_slopes, q_paired, PAIRS)
            _store_statistics(
                stats_ptr + 8 * rows + 4, in_use, p_peak, p_log_total, p_slopes, p_paired, PAIRS
            )
        losses += tl.sum(sums, 1, keep_dims=True)
        counts += tl.where(counted, 1.0, 0.0)
    tl.store(parts_ptr + 2 * tl.program_id(0), tl.sum(losses))
    tl.store(parts_ptr + 2 * tl.program_id(0) + 1, tl.sum(counts))


@triton.jit(do_not_specialize=[*VARY_WITH_SIZE, "n_rows", "ignore_index"])
def divergence_gradient(
    upstream_ptr: tl.tensor, labels_ptr: tl.tensor, stats_ptr: tl.tensor, totals_ptr: tl.tensor,
    x_ptr: tl.tensor, teacher_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor, x_row_stride: tl.tensor,
    student_share: tl.tensor, teacher_share: tl.tensor, ignore_index: tl.tensor, temperature: tl.tensor,
    FORM: tl.constexpr, EVEN: tl.constexpr, SKIPS: tl.constexpr, TEACHER_LEARNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
    RECOMPUTED: tl.constexpr,
) -> None:  # fmt: skip
    """Without an upstream gradient, it is that of the sum of the rows."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        _, rows, block = locate_block(pick_tile(trip, n_tiles, True, INDEX), n_blocks, n_rows, BLOCK_ROWS)
        q_rows, p_rows = x_ptr + rows * x_row_stride, teacher_ptr + rows * x_row_stride
        cols, q_stats, p_stats = (
            block_columns(block, BLOCK_N, INDEX),
            stats_ptr + 8 * rows,
            stats_ptr + 8 * rows + 4,
        )
        in_use = rows < n_rows
        counted = counted_rows(labels_ptr, rows, in_use, ignore_index)
        scale = 1.0 / temperature
        if upstream_ptr is not None:
            scale *= tl.load(upstream_ptr).to(tl.float32) / tl.maximum(tl.load(totals_ptr), 1.0)
        q_logits = _load_tempered(q_rows, cols, in_use, counted, width, temperature, EVEN, SKIPS)
        p_logits = _load_tempered(p_rows, cols, in_use, counted, width, temperature, EVEN, SKIPS)
        log_q = (q_logits - load_wide(q_stats, in_use)) - load_wide(q_stats + 1, in_use)
        log_p = (p_logits - load_wide(p_stats, in_use)) - load_wide(p_stats + 1, in_use)
        if RECOMPUTED:
            log_q, log_p = _as_in_the_forward(log_q, log_p, q_stats, in_use)
            log_p, log_q = _as_in_the_forward(log_p, log_q, p_stats, in_use)
        _, student, teacher = _terms_and_slopes(log_q, log_p, student_share, teacher_share, FORM)
        mask = in_use & _in_vectors(cols, width)
        tl.store(q_rows + cols, scale * (student - tl.exp(log_q) * load_wide(q_stats + 2, in_use)), mask)
        if TEACHER_LEARNS:
            tl.store(p_rows + cols, scale * (teacher - tl.exp(log_p) * load_wide(p_stats + 2, in_use)), mask)


class _DivergenceRows(HeadLoss):
    models = ("", "teacher_")
    part_kinds = 2

    def live_tiles(self, launch: Launch) -> int:
        return 9

    def bind_rows(self, part: Launch, config: Config, bind: Bind) -> tuple[PartRunner, int]:
        grid, loop_args = tile_grid(part, config, config.meta["BLOCK_ROWS"])
        infos = [part.tensors[name] for name in ("x", "teacher_x", "labels", "stats")]
        forward = bind(
            divergence_rows,
            grid,
            [*infos, replace(loss_partials(grid[0], 2), aligned=False)],
            **block_grid(part, config)[1] | loop_args | _flags(part),
            RUN=choose_run(part, config, 8),
            PAIRS=bool(part.tensors["stats"]) and in_slabs(part) and not is_early(part),
        )
        return lambda named, parts, *logits: forward(*logits, named["labels"], named["stats"], parts), grid[0]

    def bind_gradient(
        self, part: Launch, config: Config, bind: Bind, first_class: int, n_classes: int
    ) -> PartRunner:
        grid, arguments = block_grid(part, config)
        names = ("upstream", "labels", "stats", "totals")
        backward = bind(
            divergence_gradient,
            grid,
            [part.tensors.get(name) for name in (*names, "x", "teacher_x")],
            **arguments | _flags(part),
            TEACHER_LEARNS=any(part.tensors.get(name) for name in ("dteacher_x", "dteacher_w")),
            RECOMPUTED=part.kernel.backward and in_slabs(part),
        )

        def run(named: Named, *logits: Any) -> None:
            backward(*map(named.get, names), *logits)

        return run


def _flags(part: Launch) -> dict[str, Any]:
    return {**mixture_arguments(part), "EVEN": part.sizes["width"] % 8 == 0}


class Chunked(_DivergenceRows, ChunkedHead):
    pass


class Recomputed(_DivergenceRows, RecomputedHead):
    pass
