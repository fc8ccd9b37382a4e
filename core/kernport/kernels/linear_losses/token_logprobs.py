"""token_logprobs, a chunk of classes at a time, so that each row of the weight's gradient is rounded once.

The forward reads the logits once. Each program leaves the statistics of one block, and a second launch merges
them: few tokens still fill the device, and a block needs no rescaling. The backward writes the gradient over
the logits. Those that the forward did not hold it recomputes by GEMMs of the same shapes, which repeat the
rounding.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernport.kernels.blocks import (
    VARY_WITH_SIZE,
    Blockwise,
    load_predicated,
    load_wide,
    locate_block,
    padded_mask,
)
from kernport.kernels.cross_entropy.formulas import load_targets
from kernport.kernels.elementary import log1p
from kernport.kernels.linear_losses.chunks import chunks_of, longest
from kernport.kernels.linear_losses.gemms import class_chunk_gradients, float32_accumulator, logits_gemm
from kernport.kernels.linear_losses.transforms import capped, slope, transform_arguments
from kernport.kernels.partial_sums import bind_reduce_loss, loss_partials
from kernport.kernels.rows import limited_grid, rows_per_core
from kernport.kernels.softmaxes.formulas import LOWEST, PADDING, exp_for_sum
from kernport.kernels.tiles import block_columns, count_turns, known_multiple, locate_rows, pick_tile
from kernport.records import Bind, Config, Footprint, Launch, Runner, TensorInfo
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, padded_width

_N_STATS = tl.constexpr(6)
_MIN_GAP = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(1.4426950408889634)
_VARY = [*VARY_WITH_SIZE, "n_rows", "ignore_index", "first_class", "n_classes"]


@triton.jit
def _load_block(
    rows_ptr: tl.tensor, cols: tl.tensor, width: tl.tensor, row_mask: tl.tensor, counted: tl.tensor,
    EVEN_N: tl.constexpr, SKIPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The rows are padded to whole vectors. Past the width and in ignored rows it gives `PADDING`."""
    x = load_predicated(rows_ptr + cols, padded_mask(cols, width), row_mask, counted, PADDING, SKIPS)
    if not EVEN_N:
        x = tl.where(cols < width, x, PADDING)
    return x


@triton.jit
def _gaps(
    x: tl.tensor, row_max: tl.tensor, inner: tl.tensor, outer: tl.tensor, HAS_SOFTCAP: tl.constexpr
) -> tl.tensor:
    """The transformed logits less the largest, and exactly 0 for that one."""
    return tl.where(
        x == row_max, 0.0, outer * (capped(x, inner, HAS_SOFTCAP) - capped(row_max, inner, HAS_SOFTCAP))
    )


@triton.jit
def _finite(gaps: tl.tensor) -> tl.tensor:
    """For a product with exp(gaps), which is 0 for -inf and carries any NaN."""
    return tl.maximum(gaps, _MIN_GAP)


@triton.jit
def _row_sum(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def _row_max(x: tl.tensor) -> tl.tensor:
    return tl.max(x, 1, keep_dims=True)


@triton.jit
def _rest(terms: tl.tensor, is_max: tl.tensor) -> tl.tensor:
    """The sum of exp(gaps) less 1. Unless another logit ties or comes close, it never held that 1."""
    total = _row_sum(terms)
    return tl.where(total > 1.5, total - 1.0, _row_sum(tl.where(is_max, 0.0, terms)))


@triton.jit
def _store_stats(
    out_ptr: tl.tensor, step: tl.tensor, row_mask: tl.tensor, row_max: tl.tensor, earlier_max: tl.tensor,
    target_logit: tl.tensor, rest: tl.tensor, weighted_gap: tl.tensor, logit_sum: tl.tensor,
) -> None:  # fmt: skip
    tl.store(out_ptr, row_max, row_mask)
    tl.store(out_ptr + step, earlier_max, row_mask)
    tl.store(out_ptr + 2 * step, target_logit, row_mask)
    tl.store(out_ptr + 3 * step, rest, row_mask)
    tl.store(out_ptr + 4 * step, weighted_gap, row_mask)
    tl.store(out_ptr + 5 * step, logit_sum, row_mask)


@triton.jit(do_not_specialize=[*_VARY, "first_part", "n_parts"])
def block_stats(
    x_ptr: tl.tensor, target_ptr: tl.tensor, parts_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor, x_stride: tl.tensor,
    first_part: tl.tensor, n_parts: tl.tensor, first_class: tl.tensor, n_classes: tl.tensor,
    ignore_index: tl.tensor, inner: tl.tensor, outer: tl.tensor,
    HAS_SOFTCAP: tl.constexpr, EVEN_N: tl.constexpr, SKIPS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Writes each block's `TokenStats` to `parts`, which is [rows, 6, parts]."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        _, rows, block = locate_block(pick_tile(trip, n_tiles, True, INDEX), n_blocks, n_rows, BLOCK_ROWS)
        row_mask, cols = rows < n_rows, block_columns(block, BLOCK_N, tl.int32)
        target, counted, _ = load_targets(target_ptr, rows, row_mask, ignore_index, n_classes)
        target = (target - first_class).to(tl.int32)
        x = _load_block(
            x_ptr + rows * known_multiple(x_stride, 8), cols, width, row_mask, counted, EVEN_N, SKIPS
        )
        row_max = _row_max(x)
        if HAS_SOFTCAP:  # which makes the padding finite
            gaps = tl.where(cols < width, _gaps(x, row_max, inner, 1.0, True), PADDING)
        else:
            gaps = x - tl.maximum(row_max, LOWEST)
        terms, first = tl.exp2(gaps * (outer * _LOG2_E)), block * BLOCK_N
        earlier_max = tl.where(target > first, row_max, PADDING)
        target_logit = tl.full([BLOCK_ROWS, 1], PADDING, tl.float32)
        is_here = counted & (target >= first) & (target < tl.minimum(first + BLOCK_N, width))
        if tl.max(is_here.to(tl.int32)) > 0:
            earlier_max = _row_max(tl.where(cols < target, x, PADDING))
            target_logit = _row_max(tl.where(cols == target, x, PADDING))
        _store_stats(
            parts_ptr + rows * _N_STATS * n_parts + first_part + block, n_parts, row_mask,
            row_max, earlier_max, target_logit, _rest(terms, x == row_max),
            outer * _row_sum(terms * _finite(gaps)),
            outer * _row_sum(tl.where(cols < width, capped(x, inner, HAS_SOFTCAP), 0.0)),
        )  # fmt: skip


@triton.jit(do_not_specialize=["n_tiles", "n_rows", "n_parts", "ignore_index", "n_classes"])
def merge_stats(
    parts_ptr: tl.tensor, target_ptr: tl.tensor, logprobs_ptr: tl.tensor, entropy_ptr: tl.tensor,
    top1_ptr: tl.tensor, mean_ptr: tl.tensor, stats_ptr: tl.tensor, counts_ptr: tl.tensor,
    n_tiles: tl.tensor, n_rows: tl.tensor, n_parts: tl.tensor, n_classes: tl.tensor, ignore_index: tl.tensor,
    inner: tl.tensor, outer: tl.tensor, HAS_SOFTCAP: tl.constexpr, ROWS: tl.constexpr, PARTS: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the results, and this program's count of targets, in which a stray one shows."""
    counts = tl.zeros([ROWS, 1], tl.float32)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        _, rows = locate_rows(pick_tile(trip, n_tiles, False, INDEX), n_rows, ROWS)
        row_mask, row_parts = rows < n_rows, parts_ptr + rows * _N_STATS * n_parts
        _, counted, count = load_targets(target_ptr, rows, row_mask, ignore_index, n_classes)
        maxes = tl.full([ROWS, PARTS], PADDING, tl.float32)
        earlier_maxes, target_logits = maxes, maxes
        for start in range(0, n_parts, PARTS):
            parts = start + tl.arange(0, PARTS)[None, :]
            mask = row_mask & (parts < n_parts)
            maxes = tl.maximum(maxes, tl.load(row_parts + parts, mask, PADDING))
            earlier_maxes = tl.maximum(earlier_maxes, tl.load(row_parts + n_parts + parts, mask, PADDING))
            target_logits = tl.maximum(target_logits, tl.load(row_parts + 2 * n_parts + parts, mask, PADDING))
        row_max, earlier_max, target_logit = _row_max(maxes), _row_max(earlier_maxes), _row_max(target_logits)

        rests = tl.zeros([ROWS, PARTS], tl.float32)
        ties, weighted_gaps, logit_sums = rests, rests, rests
        for start in range(0, n_parts, PARTS):
            parts = start + tl.arange(0, PARTS)[None, :]
            mask = row_mask & (parts < n_parts)
            part_max = tl.load(row_parts + parts, mask, PADDING)
            gaps = tl.where(mask, _gaps(part_max, row_max, inner, outer, HAS_SOFTCAP), PADDING)
            factors, part_rest = exp_for_sum(gaps), load_wide(row_parts + 3 * n_parts + parts, mask)
            tie = tl.where(mask & (part_max == row_max), 1.0, 0.0)
            ties += tie
            rests += factors * (part_rest + (1.0 - tie))
            part_weighted = load_wide(row_parts + 4 * n_parts + parts, mask)
            weighted_gaps += factors * (part_weighted + (1.0 + part_rest) * _finite(gaps))
            logit_sums += load_wide(row_parts + 5 * n_parts + parts, mask)
        rest = _row_sum(rests) + (_row_sum(ties) - 1.0)
        # As in a softmax, an infinite largest logit gives NaN.
        rest += 0.0 * tl.where(counted, capped(row_max, inner, HAS_SOFTCAP), 0.0)
        weighted_gap, logit_sum, log_sum = _row_sum(weighted_gaps), _row_sum(logit_sums), log1p(rest)
        if stats_ptr is not None:
            _store_stats(
                stats_ptr + _N_STATS * rows, 1, row_mask,
                row_max, earlier_max, target_logit, rest, weighted_gap, logit_sum,
            )  # fmt: skip
        logprob = _gaps(target_logit, row_max, inner, outer, HAS_SOFTCAP) - log_sum
        is_top1 = (target_logit == row_max) & (earlier_max < row_max) & (rest >= 0.0)
        tl.store(logprobs_ptr + rows, tl.where(counted, logprob, 0.0), row_mask)
        tl.store(entropy_ptr + rows, tl.where(counted, log_sum - weighted_gap / (1.0 + rest), 0.0), row_mask)
        tl.store(top1_ptr + rows, counted & is_top1, row_mask)
        tl.store(mean_ptr + rows, tl.where(counted, logit_sum / n_classes, 0.0), row_mask)
        counts += count
    tl.store(counts_ptr + tl.program_id(0), tl.sum(counts))


@triton.jit(do_not_specialize=_VARY)
def block_gradient(
    dlogprobs_ptr: tl.tensor, dentropy_ptr: tl.tensor, dmean_ptr: tl.tensor, target_ptr: tl.tensor,
    stats_ptr: tl.tensor, x_ptr: tl.tensor, dx_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor, x_stride: tl.tensor,
    dx_stride: tl.tensor, first_class: tl.tensor, n_classes: tl.tensor, ignore_index: tl.tensor,
    inner: tl.tensor, outer: tl.tensor,
    HAS_SOFTCAP: tl.constexpr, EVEN_N: tl.constexpr, SKIPS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Where `dx_ptr` is None, the gradient overwrites the logits."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        _, rows, block = locate_block(pick_tile(trip, n_tiles, True, INDEX), n_blocks, n_rows, BLOCK_ROWS)
        row_mask, cols = rows < n_rows, block_columns(block, BLOCK_N, tl.int32)
        target, counted, _ = load_targets(target_ptr, rows, row_mask, ignore_index, n_classes)
        x_rows = x_ptr + rows * known_multiple(x_stride, 8)
        x = _load_block(x_rows, cols, width, row_mask, counted, EVEN_N, SKIPS)
        stats = stats_ptr + _N_STATS * rows
        row_max, rest = load_wide(stats, row_mask), load_wide(stats + 3, row_mask)
        max_prob = 1.0 / (1.0 + rest)
        d_logprob = load_wide(dlogprobs_ptr + rows, row_mask) * max_prob
        d_entropy = load_wide(dentropy_ptr + rows, row_mask) * max_prob
        gaps = _gaps(x, row_max, inner, outer, HAS_SOFTCAP)
        terms, mean_gap = exp_for_sum(gaps), load_wide(stats + 4, row_mask) * max_prob
        # For the largest logit, 1 - terms is exactly 0.
        dx = d_logprob * tl.where(cols == (target - first_class).to(tl.int32), rest + (1.0 - terms), -terms)
        dx += (
            d_entropy * terms * (mean_gap - _finite(gaps)) + load_wide(dmean_ptr + rows, row_mask) / n_classes
        )
        dx *= slope(capped(x, inner, HAS_SOFTCAP), inner, outer, HAS_SOFTCAP)
        dx_rows = x_rows if dx_ptr is None else dx_ptr + rows * known_multiple(dx_stride, 8)
        tl.store(dx_rows + cols, tl.where(counted, dx, 0.0), row_mask & padded_mask(cols, width))


class _TokenLogprobs(Blockwise):
    def live_tiles(self, launch: Launch) -> int:
        return 10 if launch.scalars["softcap"] else 7

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK_N": launch.sizes["width"], "BLOCK_ROWS": rows_per_core(launch)}

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        moved = (1 + launch.kernel.backward) * launch.tensor("x").dtype.itemsize
        return replace(super().footprint(launch, config), loaded=moved * launch.tile_elements(config))


class Forward(_TokenLogprobs):
    def tile_elements(self, launch: Launch) -> int:
        if not launch.memory_model.has_threads:
            return super().tile_elements(launch)
        # A tanh needs more registers, and so do several rows to a warp.
        return 512 if launch.sizes["width"] <= 1024 else 1024 if launch.scalars["softcap"] else 2048

    def configs(self, launch: Launch) -> list[Config]:
        """A block's five reductions stay within one warp, and so need no barrier."""
        configs = super().configs(launch)
        return (
            [replace(each, num_warps=1) for each in configs] if launch.memory_model.has_threads else configs
        )

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        n_tokens, held = launch.sizes["rows"], _held_classes(launch)
        chunks = _chunks(launch)
        stride = _buffer_stride([(start, end) for start, end in chunks if start >= held])
        *offsets, n_parts = (
            0,
            *accumulate(ceil_div(end - start, config.meta["BLOCK_N"]) for start, end in chunks),
        )
        layout = TensorInfo.dense([n_tokens, _N_STATS.value, n_parts], torch.float32)
        runners = [
            _bind_blocks(
                launch, config, bind, block_stats, (start, end), held if start < held else stride,
                [_logits(launch), launch.tensor("target"), layout], first_part=offset, n_parts=n_parts,
            )
            for (start, end), offset in zip(chunks, offsets, strict=True)
        ]  # fmt: skip
        merge, allocate = _bind_merge(launch, config, bind, layout), bind.allocator(layout)

        def run(x: Tensor, w: Tensor, bias: Any, target: Tensor, *outputs: Any) -> None:
            *results, logits, valid = outputs
            x, parts, buffer = x.view(n_tokens, -1), allocate(), x.new_empty(n_tokens, stride)
            for (start, end), run_blocks in zip(chunks, runners, strict=True):
                out = logits[:, start:] if start < held else buffer
                logits_gemm(x, w[start:end], None if bias is None else bias[start:end], out[:, : end - start])
                run_blocks(out, target, parts)
            merge(parts, target, results, valid)

        return run


class Backward(_TokenLogprobs):
    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        n_tokens, held, overwrites = launch.sizes["rows"], _held_classes(launch), launch.scalars["OVERWRITE"]
        # Logits that must stay intact get their gradient in the buffer too, a chunk at a time.
        buffered = [(start, end) for start, end in _chunks(launch) if start >= held or not overwrites]
        chunks, stride = [(0, held), *buffered] if held and overwrites else buffered, _buffer_stride(buffered)
        infos = [launch.tensor(name) for name in ("dlogprobs", "dentropy", "dmean_logit", "target", "stats")]
        runners = [
            _bind_blocks(
                launch, config, bind, block_gradient, (start, end), held if start < held else stride,
                [*infos, _logits(launch), _logits(launch) if start < held and not overwrites else None],
                dx_stride=stride,
            )
            for start, end in chunks
        ]  # fmt: skip
        names, ignore_index = tuple(launch.tensors), launch.scalars["ignore_index"]

        def run(*tensors: Any) -> None:
            named = dict(zip(names, tensors, strict=True))
            x, w, bias, dx = named["x"].view(n_tokens, -1), named["w"], named["bias"], named["dx"]
            per_token = [named[name] for name in ("dlogprobs", "dentropy", "dmean_logit", "target", "stats")]
            if named["dw"] is not None:  # an ignored token's gradient of 0 would not cancel its NaN
                x = x.masked_fill(named["target"].view(-1, 1) == ignore_index, 0)
            dx = None if dx is None else dx.view_as(x)
            sums, buffer = (
                float32_accumulator(dx, n_tokens) if len(chunks) > 1 else dx,
                x.new_empty(n_tokens, stride),
            )
            for (start, end), run_blocks in zip(chunks, runners, strict=True):
                whole_rows = named["logits"] if start < held and overwrites else buffer
                dlogits = whole_rows[:, : end - start]
                if start >= held:
                    logits_gemm(x, w[start:end], None if bias is None else bias[start:end], dlogits)
                if start < held and not overwrites:
                    run_blocks(*per_token, named["logits"][:, start:], buffer)
                else:
                    run_blocks(*per_token, whole_rows, None)
                class_chunk_gradients((sums, named["dw"], named["dbias"]), dlogits, x, w, start)
            if dx is not None and sums is not None and sums.dtype != dx.dtype:
                dx.copy_(sums)

        return run


def _held_classes(launch: Launch) -> int:
    logits = launch.tensors["logits"]
    return logits.span // launch.sizes["rows"] if logits else 0


def _chunks(launch: Launch) -> list[tuple[int, int]]:
    """The same whatever is held, so a frozen reference gives bit for bit what the policy does."""
    width, size = launch.sizes["width"], launch.sizes["chunk"]
    aligned = padded_width(width + 1) - padded_width(1)
    chunks = chunks_of(aligned, size)
    return [*chunks, (aligned, width)] if aligned < width else chunks


def _buffer_stride(chunks: list[tuple[int, int]]) -> int:
    return padded_width(longest(chunks)) if chunks else 0


def _logits(launch: Launch) -> TensorInfo:
    """What a launch needs to know of a chunk: its dtype, and that it is aligned."""
    return TensorInfo.dense([launch.sizes["rows"], 8], launch.tensor("x").dtype)


def _index(elements: int) -> tl.dtype:
    return tl.int64 if elements >= 2**30 else tl.int32


def _bind_blocks(
    launch: Launch, config: Config, bind: Bind, function: Any, chunk: tuple[int, int], x_stride: int,
    tensors: list[TensorInfo | None], **scalars: Any,
) -> Runner:  # fmt: skip
    """A program for each block of a chunk's logits."""
    (start, end), n_rows = chunk, launch.sizes["rows"]
    n_blocks = ceil_div(end - start, config.meta["BLOCK_N"])
    grid, loop_args = limited_grid(launch, config, ceil_div(n_rows, config.meta["BLOCK_ROWS"]) * n_blocks)
    return bind(
        function, grid, tensors,
        **{**launch.scalars, "first_class": launch.scalars["first_class"] + start},
        **transform_arguments(launch), **loop_args, **scalars,
        n_blocks=n_blocks, n_rows=n_rows, width=end - start, x_stride=x_stride,
        EVEN_N=(end - start) % 8 == 0, SKIPS=launch.profile.any_masks,
        INDEX=_index(n_rows * max(x_stride, _N_STATS.value * scalars.get("n_parts", 1))),
    )  # fmt: skip


def _bind_merge(launch: Launch, config: Config, bind: Bind, parts: TensorInfo) -> Runner:
    n_rows, _, n_parts = parts.shape
    # Its tiles are no larger than the config's, and independent of the sizes, so a new one compiles nothing.
    block_parts = clamp_to_power_of_two(launch.tile_elements(config) // 2, 1, 32)
    block_rows = clamp_to_power_of_two(launch.tile_elements(config) // (2 * block_parts), 1, 8)
    grid, loop_args = limited_grid(launch, config, ceil_div(n_rows, block_rows))
    counts = loss_partials(grid[0], 1)
    infos = [
        launch.tensors[name] for name in ("target", "logprobs", "entropy", "top1", "mean_logit", "stats")
    ]
    merge = bind(
        merge_stats, grid, [parts, *infos, counts], **launch.scalars, **transform_arguments(launch),
        **loop_args, n_rows=n_rows, n_parts=n_parts, ROWS=block_rows, PARTS=block_parts,
        INDEX=_index(parts.span),
    )  # fmt: skip
    small = config.with_meta(BLOCK_ROWS=block_rows, BLOCK_N=block_parts)  # the config's tile would spill here
    check, allocate = bind_reduce_loss(launch, small, bind, counts, reduces=False), bind.allocator(counts)

    def run(parts: Tensor, target: Tensor, results: list[Tensor], valid: Tensor) -> None:
        counts = allocate()
        merge(parts, target, *results, counts)
        check(counts, None, None, valid)

    return run
