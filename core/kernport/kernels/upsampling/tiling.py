"""The host side of `pixels`: which dims make a tile's rows, its shape, and how wide its accesses are."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import triton.language as tl

from kernport.kernels.rows import limited_grid
from kernport.kernels.upsampling.pixels import SIZES
from kernport.kernels.walks import has_vectors
from kernport.records import Config, Footprint, Grid, Launch, Schedule, TensorInfo
from kernport.tuning import powers_of_two
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, next_power_of_two

BATCH, CHANNELS, HEIGHT, WIDTH = range(4)
LANES = 128
"""A tile with a vector for each of four warps' threads gives all its rows to each of them."""

_MERGES = (BATCH, CHANNELS, BATCH), (BATCH, HEIGHT, BATCH)
_CHANNELS_LAST_MERGES = (WIDTH, CHANNELS, CHANNELS), (BATCH, HEIGHT, BATCH)
_LEAST_COLUMNS = 32
_LEAST_ROWS = 4
_LEAST_TILE = 256
_MAX_SCRATCHPAD_ROWS = 64
_MAX_UNROLL = 5


@dataclass(frozen=True, kw_only=True)
class Gather:
    """One launch. The dims are N, C, H and W."""

    shape: tuple[int, ...]
    """The result's."""
    strides: tuple[int, ...]
    """The source's."""
    resized: tuple[int, ...]
    """The dims along which a result's index is not its source's."""
    channels_last: bool
    vector: int
    """The most elements that one access should move."""

    @property
    def order(self) -> tuple[int, ...]:
        return (BATCH, HEIGHT, WIDTH, CHANNELS) if self.channels_last else (BATCH, CHANNELS, HEIGHT, WIDTH)

    @property
    def run(self) -> int:
        """How many of the result's neighbours are always an aligned run of the source."""
        *outer, last = self.order
        if last in self.resized or self.strides[last] != 1:
            return 1
        steps = [self.strides[dim] for dim in outer if self.shape[dim] > 1 or dim in self.resized]
        return math.gcd(self.vector, self.shape[last], *steps)

    @property
    def has_runs(self) -> bool:
        """Whether those are worth a tile whose columns are the last dim alone."""
        is_long = self.run >= min(4, self.vector) or self.shape[self.order[-1]] >= _LEAST_COLUMNS
        return self.run > 1 and is_long

    def sides(self, split: int) -> tuple[int, int]:
        """The counts of rows and of columns."""
        sizes = [self.shape[dim] for dim in self.order]
        return math.prod(sizes[:split]), math.prod(sizes[split:])

    def merged(self) -> Gather:
        """With fewer dims to divide by, where neighbours that are not resized take even steps."""
        shape, strides = list(self.shape), list(self.strides)
        # The outer and the inner of two neighbours, and which of them holds both afterwards.
        for outer, inner, into in _CHANNELS_LAST_MERGES if self.channels_last else _MERGES:
            between = self.order[self.order.index(outer) + 1 : self.order.index(inner)]
            is_even = 1 in (shape[outer], shape[inner]) or strides[outer] == shape[inner] * strides[inner]
            if is_even and not {outer, inner} & {*self.resized} and all(shape[dim] == 1 for dim in between):
                size, stride = shape[outer] * shape[inner], strides[inner if shape[inner] > 1 else outer]
                shape[outer] = shape[inner] = 1
                shape[into], strides[into] = size, stride
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def grouped(self, vector: int) -> Gather:
        """With as many images in the second dim as make whole vectors."""
        n, c, height, width = self.shape
        if self.channels_last or c > 1:
            return self
        group = math.gcd(n, vector // math.gcd(vector, height * width))
        strides = group * self.strides[0], self.strides[0], *self.strides[2:]
        return replace(self, shape=(n // group, group, height, width), strides=strides)


@dataclass(frozen=True, kw_only=True)
class Tiling:
    gather: Gather
    split: int
    run: int
    """The vector of the loads."""
    vector: int
    """That of the stores."""
    tile: tuple[int, int]

    def arguments(self, launch: Launch, config: Config) -> tuple[Grid, dict[str, Any]]:
        gather, (block_rows, block_n) = self.gather, self.tile
        n_rows, n_cols = gather.sides(self.split)
        n_blocks = ceil_div(n_cols, block_n)
        grid, loop_args = limited_grid(launch, config, ceil_div(n_rows, block_rows) * n_blocks)
        return grid, {
            **loop_args,
            **dict(zip(SIZES, (n_rows, n_cols, *gather.shape[1:], *gather.strides), strict=True)),
            "n_blocks": n_blocks,
            "CHANNELS_LAST": gather.channels_last,
            "SPLIT": self.split,
            "BLOCK_ROWS": block_rows,
            "BLOCK_N": block_n,
            "RUN": self.run,
            "VECTOR": self.vector,
            "SKIPS": launch.profile.any_masks,
            "INDEX": tl.int64 if launch.needs_int64 or n_rows * n_cols >= 2**30 else tl.int32,
        }


def tiled(
    launch: Launch, gather: Gather, elements: int, picked: int, lanes: int = LANES, least_columns: int = 1
) -> Tiling:
    """A tile of so many elements, at most `lanes` vectors wide.

    Where each element is loaded by itself, a store's vector has up to `picked`.
    """
    gather = gather.merged()
    if not has_vectors(launch):
        gather, lanes = replace(gather, vector=1), elements
    if gather.has_runs:
        split, run, vector = 3, gather.run, gather.run
    else:
        run, picked = 1, min(picked, gather.vector)
        gather = gather.grouped(picked)
        split = _choose_split(gather, picked)
        vector = math.gcd(picked, gather.sides(split)[1])
    n_rows, n_cols = gather.sides(split)
    columns = clamp_to_power_of_two(lanes * vector, 1, min(elements, next_power_of_two(n_cols)))
    while columns > max(64, 8 * vector) and -n_cols % columns > n_cols // 4:
        columns //= 2
    most_rows = next_power_of_two(n_rows) if launch.memory_model.has_threads else _MAX_SCRATCHPAD_ROWS
    columns = max(columns, least_columns, min(elements // most_rows, next_power_of_two(n_cols)))
    if not launch.memory_model.has_threads:  # not every such compiler can scale the index of a lone row
        columns = max(least_columns, min(columns, elements // 2))
    tile = clamp_to_power_of_two(elements // columns, 1, most_rows), columns
    return Tiling(gather=gather, split=split, run=min(run, columns), vector=min(vector, columns), tile=tile)


def _choose_split(gather: Gather, vector: int) -> int:
    """The most rows that leave whole vectors, for the rows share the columns' arithmetic."""
    first, *others = [split for split in (3, 2) if gather.sides(split)[1] >= _LEAST_COLUMNS] + [1]
    splits = [first, *(split for split in others if gather.sides(split)[0] >= _LEAST_ROWS)]
    return max(splits, key=lambda split: math.gcd(vector, gather.sides(split)[1]))


def source_and_result(launch: Launch) -> tuple[TensorInfo, TensorInfo]:
    source, result = (info for info in launch.tensors.values() if info)
    return source, result


def unroll_for(taps: int) -> int:
    """How many of a sum's terms to load together, so that the last turn has few to spare."""
    return ceil_div(taps, ceil_div(taps, _MAX_UNROLL))


class Resizing(Schedule):
    """For kernels whose launches each shape their own tile, of `BLOCK` elements."""

    config_keys = powers_of_two("BLOCK", "PICKED")

    @abstractmethod
    def defaults(self, launch: Launch) -> Config:
        """For a large call on a large chip."""

    @abstractmethod
    def tilings(self, launch: Launch, config: Config) -> list[Tiling]:
        """One for each launch that gathers."""

    def configs(self, launch: Launch) -> list[Config]:
        config = self.defaults(launch).with_meta(PROGRAMS_PER_CORE=0)
        room = launch.profile.budget_bytes // launch.on_chip_bytes(config.with_meta(BLOCK=1))
        most = min(config.meta["BLOCK"], self.tile_axes(launch)["BLOCK"])
        return [config.with_meta(BLOCK=clamp_to_power_of_two(room, 1, most))]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        share = ceil_div(math.prod(source_and_result(launch)[1].shape), launch.profile.cores)
        return {"BLOCK": max(share, _LEAST_TILE)}

    def inner_axis(self, launch: Launch) -> str | None:
        return "BLOCK"

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return max(tiling.tile for tiling in self.tilings(launch, config))

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        elements = config.meta["BLOCK"]
        # A scratchpad keeps a gather's 64-bit offsets as tiles too.
        return launch.memory_model.footprint(
            held=8 * elements, live=4 * elements, intermediates=48 * elements, loaded=8 * elements
        )
