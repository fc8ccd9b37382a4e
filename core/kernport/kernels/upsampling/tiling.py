"""A tile of a dense batch of images, and where a strided source has the same pixels.

The result's four dims are taken in memory order. The first `SPLIT` of them make a tile's rows and the others
its columns, so a thread works out an index for each of its rows and columns, not for each element. Columns
may span several lines of an image, or several images, which keeps stores aligned at any width.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import triton
import triton.language as tl

from kernport.kernels.rows import limited_grid
from kernport.kernels.tiles import known_multiple
from kernport.kernels.walks import has_vectors, tile_columns, tile_rows
from kernport.records import Config, Footprint, Grid, Launch, Schedule, TensorInfo
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, next_power_of_two

HEIGHT, WIDTH = 2, 3

# `VECTOR` and `RUN` tell the compiler all that it should know of alignment.
SIZES = ["n_rows", "n_cols", "channels", "height", "width", "n_stride", "c_stride", "h_stride", "w_stride"]

_LEAST_COLUMNS = 32
_LEAST_ROWS = 4
_LEAST_TILE = 256
_MAX_SCRATCHPAD_ROWS = 64
_MAX_UNROLL = 5


@triton.jit
def locate(
    tile: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, n_cols: tl.tensor,
    channels: tl.tensor, height: tl.tensor, width: tl.tensor, CHANNELS_LAST: tl.constexpr,
    SPLIT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The tile's n, c, h and w, each a row or a column, and the columns' mask. Spare rows repeat the last."""
    rows, _ = tile_rows(tile // n_blocks, n_rows, BLOCK_ROWS)
    cols, mask = tile_columns(tile % n_blocks, n_cols, BLOCK_N, VECTOR)
    rows = tl.minimum(rows, n_rows - 1)
    if CHANNELS_LAST:
        n, h, w, c = _unravel(rows, cols, height, width, channels, SPLIT)
    else:
        n, c, h, w = _unravel(rows, cols, channels, height, width, SPLIT)
    return n, c, h, w, mask


@triton.jit
def _unravel(
    rows: tl.tensor, cols: tl.tensor, size1: tl.tensor, size2: tl.tensor, size3: tl.tensor, SPLIT: tl.constexpr
) -> tuple[tl.tensor, ...]:  # fmt: skip
    rest, at3 = _peel(cols, size3, rows, SPLIT == 3)
    rest, at2 = _peel(rest, size2, rows, SPLIT == 2)
    at0, at1 = _peel(rest, size1, rows, SPLIT == 1)
    return at0, at1, at2, at3


@triton.jit
def _peel(index: tl.tensor, size: tl.tensor, rows: tl.tensor, ENDS_COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """What counts the outer dims, and the place along this one."""
    if ENDS_COLUMNS:
        return rows, index
    else:
        return index // size, index % size


@triton.jit
def address(
    x_ptr: tl.tensor, n: tl.tensor, c: tl.tensor, h: tl.tensor, w: tl.tensor,
    n_stride: tl.tensor, c_stride: tl.tensor, h_stride: tl.tensor, w_stride: tl.tensor,
    CHANNELS_LAST: tl.constexpr, SPLIT: tl.constexpr, RUN: tl.constexpr, SKIPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The source's pointers. Rows and columns meet in one addition."""
    if CHANNELS_LAST:
        first, second, third = h * h_stride, w * w_stride, c * c_stride
    else:
        first, second, third = c * c_stride, h * h_stride, w * w_stride
    if SPLIT == 3:
        pointers = x_ptr + known_multiple(n * n_stride + first + second, RUN) + third
    elif SPLIT == 2:
        pointers = x_ptr + (n * n_stride + first) + (second + third)
    else:
        pointers = x_ptr + n * n_stride + (first + second + third)
    if SKIPS & (RUN == 1) & (pointers.shape[1] > 1):
        # Seeing no order in a gather, Triton would lay a warp across the rows. Unaligned, this makes no vector.
        pointers = tl.max_contiguous(tl.multiple_of(pointers, [1, 1]), [1, 2])
    return pointers


@triton.jit
def store_tile(
    y_ptr: tl.tensor, values: tl.tensor, tile: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor,
    n_cols: tl.tensor, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    rows, row_mask = tile_rows(tile // n_blocks, n_rows, values.shape[0])
    cols, col_mask = tile_columns(tile % n_blocks, n_cols, values.shape[1], VECTOR)
    pointers = y_ptr + rows * known_multiple(n_cols, VECTOR) + cols
    tl.store(pointers, values.to(y_ptr.dtype.element_ty), row_mask & col_mask)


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
        return (0, 2, 3, 1) if self.channels_last else (0, 1, 2, 3)

    @property
    def run(self) -> int:
        """How many of the result's neighbours are always an aligned run of the source."""
        *outer, last = self.order
        if last in self.resized or self.strides[last] != 1:
            return 1
        steps = [self.strides[dim] for dim in outer if self.shape[dim] > 1 or dim in self.resized]
        return math.gcd(self.vector, self.shape[last], *steps)

    def sides(self, split: int) -> tuple[int, int]:
        """The counts of rows and of columns."""
        sizes = [self.shape[dim] for dim in self.order]
        return math.prod(sizes[:split]), math.prod(sizes[split:])

    def merged(self) -> "Gather":
        """With fewer dims to divide by, where neighbours that are not resized take even steps."""
        shape, strides = list(self.shape), list(self.strides)
        outer, inner = (WIDTH, 1) if self.channels_last else (0, 1)
        is_even = 1 in (shape[outer], shape[inner]) or strides[outer] == shape[inner] * strides[inner]
        if outer not in self.resized and is_even:
            into, other = (inner, outer) if self.channels_last else (outer, inner)
            strides[into] = strides[inner if shape[inner] > 1 else outer]
            shape[into], shape[other] = shape[outer] * shape[inner], 1
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def grouped(self, vector: int) -> "Gather":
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
        grid, turns = limited_grid(launch, config, ceil_div(n_rows, block_rows) * n_blocks)
        return grid, {
            **turns,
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
    launch: Launch, gather: Gather, elements: int, lanes: int, picked: int, least_columns: int = 1
) -> Tiling:
    """A tile of so many elements, at most `lanes` vectors wide. Where each element is loaded by itself,
    a vector has up to `picked`."""
    gather = gather.merged()
    if not has_vectors(launch):
        gather, lanes = replace(gather, vector=1), elements
    if (run := gather.run) >= min(4, gather.vector) and run > 1:
        split, vector = 3, run
    else:
        run, picked = 1, min(picked, gather.vector)
        gather = gather.grouped(picked)
        split = _choose_split(gather, picked)
        vector = math.gcd(picked, gather.sides(split)[1])
    n_rows, n_cols = gather.sides(split)
    columns = clamp_to_power_of_two(lanes * vector, 1, min(elements, next_power_of_two(n_cols)))
    while columns > max(64, 8 * vector) and -n_cols % columns > n_cols // 4:
        columns //= 2
    most_rows = next_power_of_two(n_rows) if launch.profile.register_bytes else _MAX_SCRATCHPAD_ROWS
    columns = max(columns, least_columns, min(elements // most_rows, next_power_of_two(n_cols)))
    tile = clamp_to_power_of_two(elements // columns, 1, most_rows), columns
    return Tiling(gather=gather, split=split, run=run, vector=min(vector, columns), tile=tile)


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
        temporary = 4 if launch.profile.register_bytes else 48
        return Footprint(held=8 * elements, temporary=temporary * elements, loaded=8 * elements)
