"""The host side of the radix sort and the radix select."""

from typing import Any

import torch

from kernport.kernels.rows import count_rows, limited_grid
from kernport.kernels.sorting.radix import BINS, count_digits, scan_spans, scatter_digits
from kernport.kernels.sorting.schedules import Merged, bind_sort, pass_arguments
from kernport.kernels.sorting.selection import compact_columns, pick_digit
from kernport.kernels.walks import has_vector_loads
from kernport.records import Bind, Config, Launch, Runner, TensorInfo
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two

_SORTED_WIDTH_PER_CORE = {1: 32, 2: 1024, 4: 16384}
"""By the key's bytes, from timings on an H200. Eight never repay their passes."""
_SELECTED_WIDTH = 8192
_SELECTED_TILE = 2**14
"""A tile's counts must fit 15 bits."""


class _Spans:
    """Cuts each row into spans of tiles, enough to fill the device, and binds launches over them."""

    def __init__(self, launch: Launch, config: Config, bind: Bind) -> None:
        self._launch, self._config, self._bind = launch, config, bind
        dtype, n_rows, block = launch.tensor("x").dtype, count_rows(launch), config.meta["BLOCK"]
        self.n_blocks = ceil_div(launch.sizes["width"], block)
        max_spans = clamp_to_power_of_two(16 * launch.profile.cores // n_rows, 1, 2 * block)
        blocks_per_span = ceil_div(self.n_blocks, max_spans)
        self.n_spans = ceil_div(self.n_blocks, blocks_per_span)
        bins_per_tile = clamp_to_power_of_two(block // max_spans, 1, BINS.value)
        self.words = TensorInfo.dense([n_rows, self.n_blocks * block], torch.int64)
        self.totals = TensorInfo.dense([n_rows, self.n_spans, 2, BINS.value], torch.int32)
        is_large = launch.needs_int64 or self.words.needs_int64 or self.totals.needs_int64
        self._arguments = pass_arguments(launch, config, block, is_large) | {
            "k": launch.tensor("indices").shape[2],
            "padded_width": self.n_blocks * block,
            "n_blocks": self.n_blocks,
            "n_spans": self.n_spans,
            "blocks_per_span": blocks_per_span,
            "MAX_SPANS": max_spans,
            "BLOCK_BINS": bins_per_tile,
        }
        self._arguments["flip"] ^= -(1 << (8 * dtype.itemsize - 1)) if dtype.is_signed else 0
        self.scan = self.bind(scan_spans, BINS.value // bins_per_tile, [self.totals])

    def bind(self, function: Any, tiles_per_row: int, tensors: Any, **scalars: Any) -> Runner:
        grid, loop = limited_grid(self._launch, self._config, count_rows(self._launch) * tiles_per_row)
        return self._bind(function, grid, tensors, **self._arguments, **loop, **scalars)


class Radix(Merged):
    """An LSD radix sort. For each byte of the key, it reads a word per element twice and writes it once.

    The writes are short runs, so a byte costs about as much as three merge passes, but whatever the width.
    """

    count_digits = count_digits

    def per_thread(self, launch: Launch) -> int:
        return 32

    def repays(self, launch: Launch) -> bool:
        least = _SORTED_WIDTH_PER_CORE.get(launch.tensor("x").dtype.itemsize)
        return least is not None and launch.sizes["width"] > least * launch.profile.cores

    def cannot(self, launch: Launch) -> str | None:
        if not has_vector_loads(launch):
            return "it scatters single elements"
        if not self.repays(launch):
            return "another schedule costs less"
        return "it counts in 32 bits" if launch.sizes["width"] >= 2**30 else None

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        x, values, indices = map(launch.tensor, ("x", "values", "indices"))
        spans = _Spans(launch, config, bind)
        scan, words, totals = spans.scan, spans.words, spans.totals
        offsets = TensorInfo.dense([count_rows(launch), spans.n_blocks, BINS.value], torch.int32)
        passes = []
        for byte in range(x.dtype.itemsize):
            sources = [x, words if byte else None, offsets, totals]
            targets = [None, values, indices] if byte == x.dtype.itemsize - 1 else [words, None, None]
            count = spans.bind(self.count_digits, spans.n_spans, [*sources, None], shift=8 * byte)
            passes.append(
                (count, spans.bind(scatter_digits, spans.n_blocks, sources + targets, shift=8 * byte))
            )
        new_words, new_offsets, new_totals = map(bind.allocator, (words, offsets, totals))

        def run(x: Any, values: Any, indices: Any) -> None:
            runs, offsets, totals = None, new_offsets(), new_totals()
            for done, (count, scatter) in enumerate(passes, 1):
                targets = (None, values, indices) if done == len(passes) else (new_words(), None, None)
                count(x, runs, offsets, totals, None)
                scan(totals)
                scatter(x, runs, offsets, totals, *targets)
                runs = targets[0]

        return run


class Selected(Radix):
    """topk of many among more. It reads the input once for each byte of the k-th key, and once to list the
    columns up to that key. Only those are sorted."""

    def repays(self, launch: Launch) -> bool:
        """From timings on an H100. Merging is faster while its two buffers of words fit the cache."""
        width, k = launch.sizes["width"], launch.sizes["k"]
        is_large = width >= _SELECTED_WIDTH and 16 * count_rows(launch) * width > launch.profile.cache_bytes
        return is_large and launch.tensor("x").dtype.itemsize in (2, 4) and 4 * k <= width <= 32 * k

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        x, n_rows, block = launch.tensor("x"), count_rows(launch), config.meta["BLOCK"]
        spans = _Spans(launch, config.with_meta(BLOCK=min(block, _SELECTED_TILE)), bind)
        scan, totals = spans.scan, spans.totals
        thresholds = TensorInfo.dense([n_rows], torch.int32)
        ranks = TensorInfo.dense([n_rows, 2, spans.n_spans], torch.int32)
        cols = TensorInfo.dense([n_rows, launch.sizes["k"]], torch.int32)
        passes = []
        for done in range(x.dtype.itemsize):
            shift, known = 8 * (x.dtype.itemsize - 1 - done), thresholds if done else None
            count = spans.bind(self.count_digits, spans.n_spans, [x, None, None, totals, known], shift=shift)
            pick = spans.bind(pick_digit, 1, [totals, thresholds, ranks], shift=shift, is_first=int(not done))
            passes.append((count, pick))
        compact = spans.bind(compact_columns, spans.n_spans, [x, thresholds, ranks, cols])
        # A merge sort is fastest with half as many elements for each thread.
        sort = bind_sort(launch, config.with_meta(BLOCK=ceil_div(block, 2)), bind, cols)
        allocators = [bind.allocator(info) for info in (totals, thresholds, ranks, cols)]

        def run(x: Any, values: Any, indices: Any) -> None:
            totals, thresholds, ranks, cols = (allocate() for allocate in allocators)
            for done, (count, pick) in enumerate(passes):
                count(x, None, None, totals, thresholds if done else None)
                scan(totals)
                pick(totals, thresholds, ranks)
            compact(x, thresholds, ranks, cols)
            sort(x, cols, values, indices)

        return run
