"""The host side of `pixels`: which dims form a tile's rows, its shape, and its vector widths."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import triton.language as tl

from kernport.kernels.rows import limited_grid
from kernport.kernels.upsampling.pixels import SIZES
from kernport.kernels.walks import has_vector_loads
from kernport.records import Config, Footprint, Grid, Launch, Schedule, TensorInfo
from kernport.tuning import powers_of_two
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, gcd, next_power_of_two

BATCH, CHANNELS, HEIGHT, WIDTH = range(4)
LANES = 128
"""The threads of four warps. In a tile this many vectors wide, each thread holds all rows of its columns."""

_MERGES = (BATCH, CHANNELS, BATCH), (BATCH, HEIGHT, BATCH)
_CHANNELS_LAST_MERGES = (WIDTH, CHANNELS, CHANNELS), (BATCH, HEIGHT, BATCH)
_MIN_COLUMNS = 32
_MIN_ROWS = 4
_MIN_TILE = 256
_MAX_SCRATCHPAD_ROWS = 64
_MAX_UNROLL = 5


@dataclass(frozen=True, kw_only=True)
class Gather:
    """One launch. The dims are N, C, H and W."""

    shape: tuple[int, ...]
    """The output's."""
    strides: tuple[int, ...]
    """The source's."""
    resized: tuple[int, ...]
    """The dims along which an output's index differs from its source's."""
    channels_last: bool
    vector: int
    """The most elements that one access should move."""

    @property
    def order(self) -> tuple[int, ...]:
        return (BATCH, HEIGHT, WIDTH, CHANNELS) if self.channels_last else (BATCH, CHANNELS, HEIGHT, WIDTH)

    @property
    def run(self) -> int:
        """How many consecutive outputs always come from an aligned, contiguous run of the source."""
        *outer, last = self.order
        if last in self.resized or self.strides[last] != 1:
            return 1
        steps = [self.strides[dim] for dim in outer if self.shape[dim] > 1 or dim in self.resized]
        return gcd(self.vector, self.shape[last], *steps)

    @property
    def has_runs(self) -> bool:
        """Whether those runs are long enough for a tile whose columns are the last dim alone."""
        is_long = self.run >= min(4, self.vector) or self.shape[self.order[-1]] >= _MIN_COLUMNS
        return self.run > 1 and is_long

    def sides(self, split: int) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        sizes = [self.shape[dim] for dim in self.order]
        return math.prod(sizes[:split]), math.prod(sizes[split:])

    def coalesced(self) -> Gather:
        """Coalesces adjacent dims that are not resized, which leaves the kernel fewer divisions."""
        shape, strides = list(self.shape), list(self.strides)
        # Each triple is two adjacent dims, and the one that holds both afterwards.
        for outer, inner, into in _CHANNELS_LAST_MERGES if self.channels_last else _MERGES:
            between = self.order[self.order.index(outer) + 1 : self.order.index(inner)]
            coalesces = 1 in (shape[outer], shape[inner]) or strides[outer] == shape[inner] * strides[inner]
            if coalesces and not {outer, inner} & {*self.resized} and all(shape[dim] == 1 for dim in between):
                size, stride = shape[outer] * shape[inner], strides[inner if shape[inner] > 1 else outer]
                shape[outer] = shape[inner] = 1
                shape[into], strides[into] = size, stride
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def grouped(self, vector: int) -> Gather:
        """Moves as many images into the second dim as it takes to make whole vectors."""
        n, c, height, width = self.shape
        if self.channels_last or c > 1:
            return self
        group = gcd(n, vector // gcd(vector, height * width))
        strides = group * self.strides[0], self.strides[0], *self.strides[2:]
        return replace(self, shape=(n // group, group, height, width), strides=strides)


@dataclass(frozen=True, kw_only=True)
class Tiling:
    gather: Gather
    split: int
    run: int
    """The loads' vector width."""
    vector: int
    """The stores' vector width."""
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
            "ANY_MASKS": launch.profile.any_masks,
            "INDEX": tl.int64 if launch.needs_int64 or n_rows * n_cols >= 2**30 else tl.int32,
        }


def choose_tiling(
    launch: Launch, gather: Gather, elements: int, store_vector: int, lanes: int = LANES,
    min_columns: int = 1, splits: tuple[int, ...] = (3, 2),
) -> Tiling:  # fmt: skip
    """A tile of `elements`, at most `lanes` vectors wide.

    Where the loads are scalar, a store's vector has up to `store_vector` elements, and `splits` are the
    numbers of dims that may form the rows.
    """
    gather = gather.coalesced()
    if not has_vector_loads(launch):
        gather, lanes = replace(gather, vector=1), elements
    if gather.has_runs:
        split, run, vector = 3, gather.run, gather.run
    else:
        run, store_vector = 1, min(store_vector, gather.vector)
        gather = gather.grouped(store_vector)
        split = _choose_split(gather, store_vector, splits)
        vector = gcd(store_vector, gather.sides(split)[1])
    n_rows, n_cols = gather.sides(split)
    columns = clamp_to_power_of_two(lanes * vector, 1, min(elements, next_power_of_two(n_cols)))
    while columns > max(64, 8 * vector) and -n_cols % columns > n_cols // 4:
        columns //= 2
    max_rows = next_power_of_two(n_rows) if launch.memory_model.has_threads else _MAX_SCRATCHPAD_ROWS
    columns = max(columns, min_columns, min(elements // max_rows, next_power_of_two(n_cols)))
    if not launch.memory_model.has_threads:  # not every scratchpad's compiler can scale a single row's index
        columns = max(min_columns, min(columns, elements // 2))
    tile = clamp_to_power_of_two(elements // columns, 1, max_rows), columns
    return Tiling(gather=gather, split=split, run=min(run, columns), vector=min(vector, columns), tile=tile)


def _choose_split(gather: Gather, vector: int, wanted: tuple[int, ...]) -> int:
    """The most rows that leave whole vectors, since the rows share the columns' index arithmetic."""
    first, *others = [split for split in wanted if gather.sides(split)[1] >= _MIN_COLUMNS] + [1]
    splits = [first, *(split for split in others if gather.sides(split)[0] >= _MIN_ROWS)]
    return max(splits, key=lambda split: gcd(vector, gather.sides(split)[1]))


def source_and_result(launch: Launch) -> tuple[TensorInfo, TensorInfo]:
    source, result = (info for info in launch.tensors.values() if info)
    return source, result


def unroll_for(taps: int) -> int:
    """The unroll factor that leaves the fewest padded taps in the last iteration."""
    return ceil_div(taps, ceil_div(taps, _MAX_UNROLL))


class Resampling(Schedule):
    """Base for schedules whose launches each shape their own tile of `BLOCK` elements."""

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
        limit = min(config.meta["BLOCK"], self.tile_axes(launch)["BLOCK"])
        return [config.with_meta(BLOCK=clamp_to_power_of_two(room, 1, limit))]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        share = ceil_div(math.prod(source_and_result(launch)[1].shape), launch.profile.cores)
        return {"BLOCK": max(share, _MIN_TILE)}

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
