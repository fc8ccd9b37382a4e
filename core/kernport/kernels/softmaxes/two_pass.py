"""The two passes of an online softmax over column blocks `start` to `end`, for rows wider than a tile.

The first pass accumulates per lane, so its loop has no barrier. The second runs in reverse, to begin with
what is still in the cache. With `CACHE_HINTS`, the first loads with evict-last and the second with
evict-first. The `*_rows` pointers are [BLOCK_ROWS, 1], and point to each row's first element.
"""

from collections.abc import Mapping

import triton
import triton.language as tl

from kernport.kernels.rows import elements_that_fit, rows_for_bytes, rows_interleave, rows_per_core
from kernport.kernels.softmaxes.formulas import (
    LOWEST,
    PADDING,
    as_logits,
    exp_for_sum,
    gradient_terms,
    input_bytes,
    input_gradient,
    merge_statistics,
    normalize,
)
from kernport.kernels.tiles import block_columns
from kernport.records import Config, Footprint, Launch, Schedule
from kernport.tuning import powers_of_two
from kernport.tuning.sizes import next_power_of_two


@triton.jit
def online_statistics(
    x_rows: tl.tensor, x_col_stride: tl.tensor, y_ptr: tl.tensor, row_mask: tl.tensor, width: tl.tensor,
    start: tl.tensor, end: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, INDEX: tl.constexpr, CACHE_HINTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    EVICT_LAST: tl.constexpr = "evict_last" if CACHE_HINTS else ""
    maxes = tl.full([BLOCK_ROWS, BLOCK_N], LOWEST, tl.float32)
    sum_exps = tl.zeros([BLOCK_ROWS, BLOCK_N], tl.float32)
    for block in range(start, end):
        cols = block_columns(block, BLOCK_N, INDEX)
        x = tl.load(
            x_rows + cols * x_col_stride, row_mask & (cols < width), PADDING, eviction_policy=EVICT_LAST
        )
        x = as_logits(x, y_ptr)
        # One exponential serves both cases: it rescales the old sum, or is the new term.
        alpha = exp_for_sum(-tl.abs(x - maxes))
        sum_exps = tl.where(x > maxes, sum_exps * alpha + 1.0, sum_exps + alpha)
        maxes = tl.maximum(maxes, x)
    row_max, sum_exp = merge_statistics(maxes, sum_exps, 1)
    return row_max, sum_exp


@triton.jit
def write_output(
    x_rows: tl.tensor, x_col_stride: tl.tensor, y_rows: tl.tensor, y_col_stride: tl.tensor,
    row_max: tl.tensor, sum_exp: tl.tensor, row_mask: tl.tensor, width: tl.tensor,
    start: tl.tensor, end: tl.tensor,
    LOG: tl.constexpr, BLOCK_N: tl.constexpr, INDEX: tl.constexpr, CACHE_HINTS: tl.constexpr,
) -> None:  # fmt: skip
    EVICT_FIRST: tl.constexpr = "evict_first" if CACHE_HINTS else ""
    STORE_HINT: tl.constexpr = ".cs" if CACHE_HINTS else ""
    for i in range(end - start):
        cols = block_columns(end - 1 - i, BLOCK_N, INDEX)
        mask = row_mask & (cols < width)
        x = as_logits(tl.load(x_rows + cols * x_col_stride, mask, eviction_policy=EVICT_FIRST), y_rows)
        tl.store(
            y_rows + cols * y_col_stride, normalize(x, row_max, sum_exp, LOG), mask, cache_modifier=STORE_HINT
        )


@triton.jit
def sum_gradient_terms(
    dy_rows: tl.tensor, dy_col_stride: tl.tensor, y_rows: tl.tensor, y_col_stride: tl.tensor,
    row_mask: tl.tensor, width: tl.tensor, start: tl.tensor, end: tl.tensor, LOG: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, INDEX: tl.constexpr, CACHE_HINTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    EVICT_LAST: tl.constexpr = "evict_last" if CACHE_HINTS else ""
    acc = tl.zeros([BLOCK_ROWS, BLOCK_N], tl.float32)
    for block in range(start, end):
        cols = block_columns(block, BLOCK_N, INDEX)
        mask = row_mask & (cols < width)
        dy = tl.load(dy_rows + cols * dy_col_stride, mask, 0.0, eviction_policy=EVICT_LAST)
        y = tl.load(y_rows + cols * y_col_stride, mask, 0.0, eviction_policy=EVICT_LAST)  # dead code if LOG
        acc += gradient_terms(dy, y, LOG)
    return tl.sum(acc, 1, keep_dims=True)


@triton.jit
def write_gradient(
    dy_rows: tl.tensor, dy_col_stride: tl.tensor, y_rows: tl.tensor, y_col_stride: tl.tensor,
    dx_rows: tl.tensor, dx_col_stride: tl.tensor, row_sum: tl.tensor,
    row_mask: tl.tensor, width: tl.tensor, start: tl.tensor, end: tl.tensor,
    LOG: tl.constexpr, BLOCK_N: tl.constexpr, INDEX: tl.constexpr, CACHE_HINTS: tl.constexpr,
) -> None:  # fmt: skip
    EVICT_FIRST: tl.constexpr = "evict_first" if CACHE_HINTS else ""
    STORE_HINT: tl.constexpr = ".cs" if CACHE_HINTS else ""
    for i in range(end - start):
        cols = block_columns(end - 1 - i, BLOCK_N, INDEX)
        mask = row_mask & (cols < width)
        dy = tl.load(dy_rows + cols * dy_col_stride, mask, eviction_policy=EVICT_FIRST)
        y = tl.load(y_rows + cols * y_col_stride, mask, eviction_policy=EVICT_FIRST)
        dx = input_gradient(dy, y, row_sum, LOG)
        tl.store(dx_rows + cols * dx_col_stride, dx, mask, cache_modifier=STORE_HINT)


class TwoPass(Schedule):
    """The configs and footprint of the schedules that are built from these passes."""

    tile_elements: int
    run_bytes: int
    """The contiguous bytes that a tile of interleaved rows should span, for coalescing."""

    config_keys = powers_of_two("BLOCK_ROWS", "BLOCK_N")

    def configs(self, launch: Launch) -> list[Config]:
        one = Config(meta={"BLOCK_ROWS": 1, "BLOCK_N": 1, "CACHE_HINTS": False})
        elements = elements_that_fit(launch, one, self.tile_elements)
        block_rows = min(rows_for_bytes(launch, self.run_bytes), elements) if rows_interleave(launch) else 1
        block_n = min(elements // block_rows, next_power_of_two(launch.sizes["width"]))
        return [one.with_meta(BLOCK_ROWS=block_rows, BLOCK_N=block_n)]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK_N": launch.sizes["width"], "BLOCK_ROWS": rows_per_core(launch)}

    def inner_axis(self, launch: Launch) -> str | None:
        return "BLOCK_ROWS" if rows_interleave(launch) else "BLOCK_N"

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return config.meta["BLOCK_ROWS"], config.meta["BLOCK_N"]

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        elements = launch.tile_elements(config)
        accumulators = 1 if launch.kernel.backward else 2
        return launch.memory_model.footprint(
            held=4 * accumulators * elements,
            live=12 * elements,
            intermediates=16 * elements,
            loaded=elements * input_bytes(launch),
        )
