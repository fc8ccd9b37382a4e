"""The cubic filter, one dim after the other through a float32 image. Its backward is the same, transposed.

A result loads only the pixels of its own band, so a NaN goes no further than in PyTorch.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import torch
import triton
import triton.language as tl

from kernport.kernels.blocks import VARY_WITH_SIZE, load_counted
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.kernels.upsampling.bands import Band
from kernport.kernels.upsampling.tiling import (
    HEIGHT,
    SIZES,
    WIDTH,
    Gather,
    Resizing,
    Tiling,
    address,
    locate,
    source_and_result,
    store_tile,
    tiled,
    unroll_for,
)
from kernport.ops.common import dense_in_order
from kernport.records import Bind, Config, Launch, Runner, TensorInfo


@triton.jit(do_not_specialize=[*VARY_WITH_SIZE, "n_results", "taps"], do_not_specialize_on_alignment=SIZES)
def filter_dim(
    x_ptr: tl.tensor, table_ptr: tl.tensor, y_ptr: tl.tensor, n_tiles: tl.tensor, n_blocks: tl.tensor,
    n_rows: tl.tensor, n_cols: tl.tensor, channels: tl.tensor, height: tl.tensor, width: tl.tensor,
    n_stride: tl.tensor, c_stride: tl.tensor, h_stride: tl.tensor, w_stride: tl.tensor,
    n_results: tl.tensor, taps: tl.tensor, VERTICAL: tl.constexpr, UNROLL: tl.constexpr,
    LAST_FIRST: tl.constexpr, CHANNELS_LAST: tl.constexpr, SPLIT: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr, RUN: tl.constexpr, VECTOR: tl.constexpr, SKIPS: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    for turn in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(turn, n_tiles, LAST_FIRST, INDEX)
        n, c, h, w, mask = locate(
            tile, n_blocks, n_rows, n_cols, channels, height, width,
            CHANNELS_LAST, SPLIT, BLOCK_ROWS, BLOCK_N, VECTOR,
        )  # fmt: skip
        entries = table_ptr + tl.minimum(h if VERTICAL else w, n_results - 1)
        start, length = tl.load(entries).to(INDEX), tl.load(entries + n_results)
        pointers = address(
            x_ptr, n, c, start if VERTICAL else h, w if VERTICAL else start,
            n_stride, c_stride, h_stride, w_stride, CHANNELS_LAST, SPLIT, RUN, SKIPS,
        )  # fmt: skip
        stride = known_multiple(tl.cast(h_stride if VERTICAL else w_stride, INDEX), RUN)
        sums = tl.zeros([BLOCK_ROWS, BLOCK_N], tl.float32)
        for first in range(0, taps, UNROLL):
            ahead = pointers + first * stride if SKIPS else pointers
            for tap in tl.static_range(UNROLL):
                is_inside = first + tap < length
                step = tap * stride if SKIPS else tl.where(is_inside, (first + tap) * stride, 0)
                weights = tl.load(entries + tl.cast(2 + first + tap, INDEX) * n_results)
                values = load_counted(ahead + step, mask, mask, is_inside, 0.0, SKIPS)
                sums += weights.to(tl.float32, bitcast=True) * values
        store_tile(y_ptr, sums, tile, n_blocks, n_rows, n_cols, VECTOR)


@dataclass(frozen=True, kw_only=True)
class _Pass:
    dim: int
    band: Band
    source: TensorInfo
    result: TensorInfo


def _passes(launch: Launch) -> list[_Pass]:
    source, result = source_and_result(launch)
    scalars, backward = launch.scalars, launch.kernel.backward
    inputs, outputs = (result, source) if backward else (source, result)
    dims = [dim for dim in _dims_in_order(source, result) if scalars["supports"][dim - HEIGHT] > 1] or [HEIGHT]
    shape = [(result if dim == dims[0] else source).shape[dim] for dim in range(4)]
    between = dense_in_order(shape, torch.float32, (0, 2, 3, 1) if scalars["channels_last"] else range(4))
    images = [source, between, result] if len(dims) == 2 else [source, result]
    return [
        _Pass(
            dim=dim,
            band=Band(
                n_inputs=inputs.shape[dim],
                n_outputs=outputs.shape[dim],
                scale=scalars["scales"][dim - HEIGHT],
                support=scalars["supports"][dim - HEIGHT],
                transposed=backward,
            ),
            source=images[at],
            result=images[at + 1],
        )
        for at, dim in enumerate(dims)
    ]


def _dims_in_order(source: TensorInfo, result: TensorInfo) -> tuple[int, int]:
    """The image between the passes should be small, and the horizontal pass, which costs more, short."""
    growths = [result.shape[dim] / source.shape[dim] for dim in (HEIGHT, WIDTH)]
    bias = 2 if growths[0] < 1 else 1 / 2
    return (HEIGHT, WIDTH) if growths[0] < bias * growths[1] else (WIDTH, HEIGHT)


class Separable(Resizing):
    def defaults(self, launch: Launch) -> Config:
        return Config(meta={"BLOCK": 2048, "LANES": 32, "PICKED": 1, "BLOCK2": 2048, "LANES2": 128, "VEC": 0}, num_warps=4)

    def tilings(self, launch: Launch, config: Config) -> list[Tiling]:
        meta, found = config.meta, []
        for step in _passes(launch):
            gather = Gather(
                shape=step.result.shape,
                strides=step.source.strides,
                resized=(step.dim,),
                channels_last=launch.scalars["channels_last"],
                vector=meta["VEC"] or 16 // max(step.source.dtype.itemsize, step.result.dtype.itemsize),
            )
            two = "2" if step.dim == WIDTH else ""
            found.append(tiled(launch, gather, meta["BLOCK" + two], meta["LANES" + two], meta["PICKED"]))
        return found

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        passes = _passes(launch)
        filters = []
        for step, tiling in zip(passes, self.tilings(launch, config), strict=True):
            grid, tiles = tiling.arguments(launch, config)
            if max(step.source.span, step.band.table.span) >= 2**30:
                tiles["INDEX"] = tl.int64
            # The second pass starts where the first ended, which is still in the cache.
            filters.append(bind(
                filter_dim, grid, [step.source, step.band.table, step.result], **tiles,
                n_results=step.band.n_results, taps=step.band.taps, UNROLL=step.band.unroll,
                VERTICAL=step.dim == HEIGHT, LAST_FIRST=bool(filters),
            ))  # fmt: skip
        tabulate = _tabulator(launch, config, bind, passes[0].band)
        if len(passes) == 1:
            return lambda source, result: filters[0](source, tabulate(), result)
        # A square image's dims share one table.
        tabulate_again = None if passes[0].band == passes[1].band else _tabulator(launch, config, bind, passes[1].band)
        allocate = bind.allocator(passes[0].result)

        def run(source: torch.Tensor, result: torch.Tensor) -> None:
            table, between = tabulate(), allocate()
            filters[0](source, table, between)
            filters[1](between, tabulate_again() if tabulate_again else table, result)

        return run


def _tabulator(launch: Launch, config: Config, bind: Bind, band: Band) -> Runner:
    allocate, fill = bind.allocator(band.table), band.bind_table(launch, config, bind)

    def tabulate() -> torch.Tensor:
        fill(table := allocate())
        return table

    return tabulate
