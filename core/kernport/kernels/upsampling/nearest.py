"""Nearest neighbour. The forward gathers one pixel, and the backward sums the box of outputs that read it.

Where a contiguous row grows by a power of two, `REPEAT`, all accesses are vectorized: the forward repeats
each element in registers, and the backward adds neighbours there.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import triton
import triton.language as tl

from kernport.kernels.blocks import VARY_WITH_SIZE, load_predicated
from kernport.kernels.rows import all_tensors
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.kernels.upsampling.pixels import (
    SIZES,
    floor_index,
    locate_pixels,
    repeat_columns,
    source_pointers,
    store_tile,
)
from kernport.kernels.upsampling.tiling import (
    HEIGHT,
    WIDTH,
    Gather,
    Resampling,
    Tiling,
    choose_tiling,
    source_and_result,
    unroll_for,
)
from kernport.kernels.walks import has_vector_loads
from kernport.records import Bind, Config, Launch, Runner

_VARYING = [*VARY_WITH_SIZE, "source_height", "source_width"]
# Up to here float32 holds every index.
_EXACT = 2**24
# Up to here the inverse scale finds a box's edge to within one pixel.
_INVERTIBLE = 2**22


@triton.jit
def _nearest(index: tl.tensor, scale: tl.tensor, size: tl.tensor) -> tl.tensor:
    if scale is None:
        return index
    else:
        return floor_index(index.to(tl.float32) * scale, size - 1).to(index.dtype)


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=SIZES)
def nearest_forward(
    x_ptr: tl.tensor, y_ptr: tl.tensor, n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor,
    n_cols: tl.tensor, channels: tl.tensor, height: tl.tensor, width: tl.tensor,
    n_stride: tl.tensor, c_stride: tl.tensor, h_stride: tl.tensor, w_stride: tl.tensor,
    source_height: tl.tensor, source_width: tl.tensor, h_scale: tl.tensor, w_scale: tl.tensor,
    REPEAT: tl.constexpr, CHANNELS_LAST: tl.constexpr, SPLIT: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr, RUN: tl.constexpr, VECTOR: tl.constexpr, ANY_MASKS: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        n, c, h, w, mask = locate_pixels(
            tile, n_blocks, n_rows, n_cols, channels, height, width,
            CHANNELS_LAST, SPLIT, BLOCK_ROWS, BLOCK_N, VECTOR,
        )  # fmt: skip
        pointers = source_pointers(
            x_ptr, n, c, _nearest(h, h_scale, source_height), _nearest(w, w_scale, source_width),
            n_stride, c_stride, h_stride, w_stride, CHANNELS_LAST, SPLIT, RUN, ANY_MASKS,
        )  # fmt: skip
        values = repeat_columns(tl.load(pointers, mask), REPEAT)
        store_tile(y_ptr, values, tile, n_blocks, n_rows, tl.cast(n_cols, INDEX) * REPEAT, VECTOR * REPEAT)


@triton.jit
def _box_start(
    index: tl.tensor, inverse: tl.tensor, scale: tl.tensor, size: tl.tensor, source_size: tl.tensor
) -> tl.tensor:
    """Where this pixel's box starts. With the forward's `scale`, that is the first output that read it."""
    position = index.to(tl.float32)
    edge = tl.ceil(position * inverse)
    if scale is not None:
        edge = tl.where(
            (edge - 1) * scale >= position, edge - 1, tl.where(edge * scale < position, edge + 1, edge)
        )
        edge = tl.where(index < size, edge, source_size.to(tl.float32))
    return floor_index(edge, source_size)


@triton.jit
def _box(
    index: tl.tensor, inverse: tl.tensor, scale: tl.tensor, size: tl.tensor, source_size: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A pixel's box: its start, which is in bounds even if the box is empty, and its length."""
    if inverse is None:
        return index, tl.full([1, 1], 1, tl.int32)
    else:
        start = _box_start(index, inverse, scale, size, source_size)
        length = _box_start(index + 1, inverse, scale, size, source_size) - start
        return tl.minimum(start, source_size - 1).to(index.dtype), length


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=[*SIZES, "h_taps", "w_taps"])
def nearest_backward(
    dy_ptr: tl.tensor, dx_ptr: tl.tensor, n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor,
    n_cols: tl.tensor, channels: tl.tensor, height: tl.tensor, width: tl.tensor,
    n_stride: tl.tensor, c_stride: tl.tensor, h_stride: tl.tensor, w_stride: tl.tensor,
    source_height: tl.tensor, source_width: tl.tensor, h_scale: tl.tensor, w_scale: tl.tensor,
    h_inverse: tl.tensor, w_inverse: tl.tensor, h_taps: tl.tensor, w_taps: tl.tensor,
    H_UNROLL: tl.constexpr, W_UNROLL: tl.constexpr,
    REPEAT: tl.constexpr, CHANNELS_LAST: tl.constexpr, SPLIT: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr, RUN: tl.constexpr, VECTOR: tl.constexpr, ANY_MASKS: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, True, INDEX)
        n, c, h, w, mask = locate_pixels(
            tile, n_blocks, n_rows, n_cols, channels, height, width,
            CHANNELS_LAST, SPLIT, BLOCK_ROWS, BLOCK_N, VECTOR,
        )  # fmt: skip
        top, box_height = _box(h, h_inverse, h_scale, height, source_height)
        left, box_width = _box(w, w_inverse, w_scale, width, source_width)
        corners = source_pointers(
            dy_ptr,
            n,
            c,
            top,
            left,
            n_stride,
            c_stride,
            h_stride,
            w_stride,
            CHANNELS_LAST,
            SPLIT,
            RUN,
            ANY_MASKS,
        )
        acc = tl.zeros([BLOCK_ROWS, BLOCK_N], tl.float32)
        for h_start in range(0, h_taps, H_UNROLL):
            for w_start in range(0, w_taps, W_UNROLL):
                for tap in tl.static_range(H_UNROLL * W_UNROLL):
                    dh, dw = h_start + tap // W_UNROLL, w_start + tap % W_UNROLL
                    in_window = (dh < box_height) & (dw < box_width)
                    step = tl.cast(dh, INDEX) * h_stride + tl.cast(dw, INDEX) * w_stride
                    step = known_multiple(step, RUN) if ANY_MASKS else tl.where(in_window, step, 0)
                    acc += load_predicated(corners + step, mask, mask, in_window, 0.0, ANY_MASKS)
        store_tile(
            dx_ptr, _sum_neighbours(acc, REPEAT), tile, n_blocks, n_rows, n_cols // REPEAT,
            (VECTOR + REPEAT - 1) // REPEAT,
        )  # fmt: skip


@triton.jit
def _sum_neighbours(acc: tl.tensor, REPEAT: tl.constexpr) -> tl.tensor:
    if REPEAT == 1:
        return acc
    else:
        return tl.sum(tl.reshape(acc, [acc.shape[0], acc.shape[1] // REPEAT, REPEAT]), 2)


class _Nearest(Resampling):
    def repeat(self, launch: Launch) -> int:
        """The power of two by which contiguous rows grow, if one vector holds that many. Otherwise 1."""
        source, result = source_and_result(launch)
        narrow, wide = sorted((source.shape[WIDTH], result.shape[WIDTH]))
        if launch.scalars["channels_last"] or source.strides[WIDTH] != 1 or not has_vector_loads(launch):
            return 1
        grows = (source if launch.kernel.backward else result).shape[WIDTH] == wide <= _EXACT
        factors = (factor for factor in (2, 4, 8) if grows and factor * narrow == wide)
        return next((factor for factor in factors if self.grows_by(launch, WIDTH, factor)), 1)

    def grows_by(self, launch: Launch, dim: int, factor: int) -> bool:
        return bool(launch.scalars["scales"][dim - HEIGHT] * factor == 1)

    def gather(self, launch: Launch) -> Gather:
        """With `REPEAT`, its width is the source's."""
        source, result = source_and_result(launch)
        shape = (*result.shape[:WIDTH], source.shape[WIDTH]) if self.repeat(launch) > 1 else result.shape
        resized = [
            dim
            for dim, factor in ((HEIGHT, 1), (WIDTH, self.repeat(launch)))
            if shape[dim] != source.shape[dim] or not self.grows_by(launch, dim, factor)
        ]
        return Gather(
            shape=shape,
            strides=source.strides,
            resized=tuple(resized),
            channels_last=launch.scalars["channels_last"],
            vector=16 // max(source.dtype.itemsize, result.dtype.itemsize),
        )

    def axis_arguments(self, launch: Launch, **factors: tuple[float, float] | None) -> dict[str, Any]:
        """`h_<name>` and `w_<name>` for each pair of factors, or None along a dim that is not resized."""
        source, resized = source_and_result(launch)[0], self.gather(launch).resized
        return {
            "source_height": source.shape[HEIGHT],
            "source_width": source.shape[WIDTH],
            "REPEAT": self.repeat(launch),
            **{
                f"{axis}_{name}": pair[dim - HEIGHT] if pair and dim in resized else None
                for name, pair in factors.items()
                for axis, dim in (("h", HEIGHT), ("w", WIDTH))
            },
        }


class Pick(_Nearest):
    def defaults(self, launch: Launch) -> Config:
        # Scalar loads need more rows, to amortize the columns' index arithmetic.
        block = 2048 if self.gather(launch).coalesced().has_runs else 4096
        return Config(meta={"BLOCK": block, "PICKED": 8}, num_warps=4)

    def tilings(self, launch: Launch, config: Config) -> list[Tiling]:
        gather, repeat, meta = self.gather(launch), self.repeat(launch), config.meta
        gather = replace(gather, vector=max(1, gather.vector // repeat))
        return [choose_tiling(launch, gather, max(1, meta["BLOCK"] // repeat), meta["PICKED"])]

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        grid, tiles = self.tilings(launch, config)[0].arguments(launch, config)
        axes = self.axis_arguments(launch, scale=launch.scalars["scales"])
        return bind(nearest_forward, grid, all_tensors(launch), **tiles, **axes)


class Boxes(_Nearest):
    def cannot(self, launch: Launch) -> str | None:
        longest = max(source_and_result(launch)[0].shape[HEIGHT:])
        is_exact = all(scale in (1, 0.5, 0.25, 0.125) for scale in launch.scalars["scales"])
        if launch.scalars["is_adjoint"] and longest > (_EXACT if is_exact else _INVERTIBLE):
            return "float32 cannot retrace the indices of so long a side"
        return None

    def grows_by(self, launch: Launch, dim: int, factor: int) -> bool:
        return bool(launch.scalars["inverses"][dim - HEIGHT] == factor)

    def defaults(self, launch: Launch) -> Config:
        source, result = source_and_result(launch)
        if all(source.shape[dim] <= result.shape[dim] for dim in (HEIGHT, WIDTH)):  # mostly stores
            return Config(meta={"BLOCK": 4096, "PICKED": 8}, num_warps=4)
        return Config(meta={"BLOCK": 1024, "PICKED": 2}, num_warps=4)

    def tilings(self, launch: Launch, config: Config) -> list[Tiling]:
        meta = config.meta
        return [
            choose_tiling(
                launch, self.gather(launch), meta["BLOCK"], meta["PICKED"], min_columns=self.repeat(launch)
            )
        ]

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        scalars, [tiling] = launch.scalars, self.tilings(launch, config)
        grid, tiles = tiling.arguments(launch, config)
        axes = self.axis_arguments(
            launch, inverse=scalars["inverses"], scale=scalars["scales"] if scalars["is_adjoint"] else None
        )
        h_taps, w_taps = (
            _longest_box(launch, dim) if dim in tiling.gather.resized else 1 for dim in (HEIGHT, WIDTH)
        )
        unrolls = {"H_UNROLL": unroll_for(h_taps) if w_taps <= 2 else 1, "W_UNROLL": unroll_for(w_taps)}
        return bind(
            nearest_backward,
            grid,
            all_tensors(launch),
            h_taps=h_taps,
            w_taps=w_taps,
            **tiles,
            **axes,
            **unrolls,
        )


def _longest_box(launch: Launch, dim: int) -> int:
    n_upstream, n_pixels = (info.shape[dim] for info in source_and_result(launch))
    if launch.scalars["is_adjoint"]:
        picked = np.arange(n_upstream, dtype=np.float32) * np.float32(launch.scalars["scales"][dim - HEIGHT])
        return int(np.bincount(np.minimum(picked, n_pixels - 1).astype(np.int64)).max())
    edges = np.arange(n_pixels + 1).astype(np.float32) * np.float32(launch.scalars["inverses"][dim - HEIGHT])
    return int(np.diff(np.minimum(np.ceil(edges).astype(np.float64), n_upstream)).max())
