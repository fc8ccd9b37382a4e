"""The separable cubic filter: one pass per dim, through a float32 image. The backward is its transpose.

An output loads only the pixels of its own band, so a NaN spreads no further than in PyTorch.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from kernport.kernels.blocks import VARY_WITH_SIZE, load_predicated
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.kernels.upsampling.bands import Band
from kernport.kernels.upsampling.pixels import SIZES, locate_pixels, source_pointers, store_tile
from kernport.kernels.upsampling.tiling import (
    HEIGHT,
    LANES,
    WIDTH,
    Gather,
    Resampling,
    Tiling,
    choose_tiling,
    source_and_result,
)
from kernport.records import Bind, Config, Launch, Runner, TensorInfo


@triton.jit(do_not_specialize=[*VARY_WITH_SIZE, "n_results", "taps"], do_not_specialize_on_alignment=SIZES)
def filter_dim(
    x_ptr: tl.tensor, table_ptr: tl.tensor, y_ptr: tl.tensor, n_tiles: tl.tensor, n_blocks: tl.tensor,
    n_rows: tl.tensor, n_cols: tl.tensor, channels: tl.tensor, height: tl.tensor, width: tl.tensor,
    n_stride: tl.tensor, c_stride: tl.tensor, h_stride: tl.tensor, w_stride: tl.tensor,
    n_results: tl.tensor, taps: tl.tensor, VERTICAL: tl.constexpr, UNROLL: tl.constexpr,
    LAST_FIRST: tl.constexpr, CHANNELS_LAST: tl.constexpr, SPLIT: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr, RUN: tl.constexpr, VECTOR: tl.constexpr, ANY_MASKS: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, LAST_FIRST, INDEX)
        n, c, h, w, mask = locate_pixels(
            tile, n_blocks, n_rows, n_cols, channels, height, width,
            CHANNELS_LAST, SPLIT, BLOCK_ROWS, BLOCK_N, VECTOR,
        )  # fmt: skip
        entries = table_ptr + tl.minimum(h if VERTICAL else w, n_results - 1)
        start, length = tl.load(entries).to(INDEX), tl.load(entries + n_results)
        pointers = source_pointers(
            x_ptr, n, c, start if VERTICAL else h, w if VERTICAL else start,
            n_stride, c_stride, h_stride, w_stride, CHANNELS_LAST, SPLIT, RUN, ANY_MASKS,
        )  # fmt: skip
        stride = known_multiple(tl.cast(h_stride if VERTICAL else w_stride, INDEX), RUN)
        acc = tl.zeros([BLOCK_ROWS, BLOCK_N], tl.float32)
        for first in range(0, taps, UNROLL):
            tap_pointers = pointers + first * stride if ANY_MASKS else pointers
            for tap in tl.static_range(UNROLL):
                in_window = first + tap < length
                step = tap * stride if ANY_MASKS else tl.where(in_window, (first + tap) * stride, 0)
                weights = tl.load(entries + tl.cast(2 + first + tap, INDEX) * n_results)
                values = load_predicated(tap_pointers + step, mask, mask, in_window, 0.0, ANY_MASKS)
                acc += weights.to(tl.float32, bitcast=True) * values
        store_tile(y_ptr, acc, tile, n_blocks, n_rows, n_cols, VECTOR)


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
    # A one-tap filter needs no pass, unless nothing else would copy the image.
    dims = [dim for dim in _dims_in_order(source, result) if scalars["supports"][dim - HEIGHT] > 1]
    dims = dims or [HEIGHT]
    shape = [(result if dim == dims[0] else source).shape[dim] for dim in range(4)]
    intermediate = TensorInfo.dense(
        shape, torch.float32, (0, 2, 3, 1) if scalars["channels_last"] else range(4)
    )
    images = [source, intermediate, result] if len(dims) == 2 else [source, result]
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
    """Keeps the intermediate image small, and gives the costlier horizontal pass fewer pixels."""
    growths = [result.shape[dim] / source.shape[dim] for dim in (HEIGHT, WIDTH)]
    bias = 2 if growths[0] < 1 else 1 / 2
    return (HEIGHT, WIDTH) if growths[0] < bias * growths[1] else (WIDTH, HEIGHT)


def _tiling(launch: Launch, config: Config, step: _Pass) -> Tiling:
    gather = Gather(
        shape=step.result.shape,
        strides=step.source.strides,
        resized=(step.dim,),
        channels_last=launch.scalars["channels_last"],
        vector=16 // max(step.source.dtype.itemsize, step.result.dtype.itemsize),
    )
    block, store_vector = config.meta["BLOCK"], config.meta["PICKED"]
    if gather.coalesced().has_runs:  # tall tiles, so that overlapping bands hit in the cache
        return choose_tiling(launch, gather, block, store_vector, lanes=LANES // 4)
    # Each scalar load takes registers for an address. A row's weights serve all its columns, and vice versa.
    return choose_tiling(
        launch, gather, max(1, block // 2), store_vector, lanes=LANES * (4 if step.dim == HEIGHT else 1)
    )


def _bind_pass(launch: Launch, config: Config, bind: Bind, step: _Pass, *, last_first: bool) -> Runner:
    band, (grid, tiles) = step.band, _tiling(launch, config, step).arguments(launch, config)
    if max(step.source.span, band.table.span) >= 2**30:
        tiles["INDEX"] = tl.int64
    return bind(
        filter_dim, grid, [step.source, band.table, step.result], **tiles, n_results=band.n_results,
        taps=band.taps, UNROLL=band.unroll, VERTICAL=step.dim == HEIGHT, LAST_FIRST=last_first,
    )  # fmt: skip


class Separable(Resampling):
    def defaults(self, launch: Launch) -> Config:
        return Config(meta={"BLOCK": 2048, "PICKED": 1}, num_warps=4)

    def tilings(self, launch: Launch, config: Config) -> list[Tiling]:
        return [_tiling(launch, config, step) for step in _passes(launch)]

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        first, *others = _passes(launch)
        run_first = _bind_pass(launch, config, bind, first, last_first=False)
        make_table = first.band.bind_table(launch, config, bind)
        if not others:
            return lambda source, result: run_first(source, make_table(), result)
        [second], allocate = others, bind.allocator(first.result)
        # It starts where the first pass ended, which is still in the cache.
        run_second = _bind_pass(launch, config, bind, second, last_first=True)
        make_second_table = (
            None if second.band == first.band else second.band.bind_table(launch, config, bind)
        )

        def run(source: torch.Tensor, result: torch.Tensor) -> None:
            table, intermediate = make_table(), allocate()
            run_first(source, table, intermediate)
            run_second(intermediate, make_second_table() if make_second_table else table, result)

        return run
