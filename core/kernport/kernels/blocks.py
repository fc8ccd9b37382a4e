"""Tiles of some rows and some columns, moved in vectors of `VECTOR` elements whatever the width.

With `PEEL`, a row's offsets start at its first aligned element, and its loose ends are a piece of their own.
A kernel then loops over `tl.static_range(1 + PEEL)` pieces.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl

from kernport.kernels.rows import (
    count_rows,
    elements_that_fit,
    moved_bytes,
    row_arguments,
    row_tensors,
    rows_for_bytes,
    rows_in_tile,
    rows_interleave,
    rows_per_core,
    tile_grid,
)
from kernport.kernels.tiles import block_columns, known_multiple, locate_rows
from kernport.kernels.vectors import body_start, peel_row, row_phases
from kernport.records import Config, Footprint, Grid, Launch, Schedule
from kernport.tuning import powers_of_two
from kernport.tuning.sizes import ceil_div, next_power_of_two

__all__ = ["dense_starts", "load_wide", "row_starts"]

VARY_WITH_SIZE = ["n_tiles", "n_blocks"]
"""For `do_not_specialize`, so that a new size compiles nothing."""

_VECTOR = 8
_MIN_PEELED_WIDTH = 512


@triton.jit
def locate_block(
    tile: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, BLOCK_ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The tile's group, its rows as a column, and which block of their columns it is."""
    group, rows = locate_rows(tile // n_blocks, n_rows, BLOCK_ROWS)
    return group, rows, tile % n_blocks


@triton.jit
def row_starts(
    group: tl.tensor, rows: tl.tensor, group_stride: tl.tensor, row_stride: tl.tensor,
    VECTOR: tl.constexpr, PEEL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each row's offset: that of its first element, or with `PEEL` of its first aligned one."""
    if PEEL:
        return body_start(group * group_stride + rows * row_stride, VECTOR)
    else:
        return group * known_multiple(group_stride, VECTOR) + rows * known_multiple(row_stride, VECTOR)


@triton.jit
def dense_starts(index: tl.tensor, width: tl.tensor, VECTOR: tl.constexpr, PEEL: tl.constexpr) -> tl.tensor:
    """`row_starts` for a contiguous tensor. `index` counts the rows of all groups."""
    return row_starts(0, index, 0, width, VECTOR, PEEL)


@triton.jit
def piece_columns(
    unpeeled: tl.tensor, block: tl.tensor, width: tl.tensor, ENDS: tl.constexpr,
    BLOCK_N: tl.constexpr, VECTOR: tl.constexpr, PEEL: tl.constexpr, INDEX: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The offsets from `row_starts`, the columns' numbers, and their mask. The ends belong to block 0.

    `unpeeled` is the offset of each row's first element, in any of the tensors.
    """
    cols = block_columns(block, BLOCK_N, INDEX)
    if PEEL:
        body, ends, end_mask = peel_row(unpeeled, width, VECTOR)
        head = body_start(unpeeled, VECTOR) - unpeeled
        if ENDS:
            return ends, head + ends, end_mask & (block == 0)
        else:
            return cols, head + cols, cols < body
    else:
        return cols, cols, cols < known_multiple(width, VECTOR)


@triton.jit
def load_wide(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """In float32, with zeros where the mask is off."""
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def load_predicated(
    pointers: tl.tensor, mask: tl.tensor, in_use: tl.tensor, counted: tl.tensor, other: tl.constexpr,
    SKIPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """In float32, with `other` in the rows that do not count. With `SKIPS`, those are not read."""
    if SKIPS:
        return tl.load(pointers, mask & counted, other).to(tl.float32)
    else:
        return tl.where(counted, tl.load(pointers, mask & in_use, other).to(tl.float32), other)


def common_vector(launch: Launch) -> int:
    """The most elements, up to 8, that divide the width and every row's start."""
    strides = [info.strides for info in row_tensors(launch)]
    if any(col != 1 for _, _, col in strides):
        return 1
    return math.gcd(_VECTOR, launch.sizes["width"], *(math.gcd(group, row) for group, row, _ in strides))


def block_arguments(launch: Launch) -> dict[str, Any]:
    """`row_arguments`, the call's scalars, `VECTOR`, `PEEL` and `SKIPS`."""
    infos, vector, any_masks = row_tensors(launch), common_vector(launch), launch.profile.any_masks
    can_peel = len(row_phases(launch, _VECTOR)) == 1 and all(
        info.aligned and info.strides[2] == 1 for info in infos
    )
    peels = any_masks and can_peel and vector < _VECTOR and launch.sizes["width"] >= _MIN_PEELED_WIDTH
    flags = {"VECTOR": _VECTOR if peels else vector, "PEEL": peels, "SKIPS": any_masks}
    return {**row_arguments(launch), **launch.scalars, **flags}


def block_grid(launch: Launch, config: Config) -> tuple[Grid, dict[str, Any]]:
    """One program for each block of each tile of rows, and all of a kernel's scalar arguments."""
    n_blocks = ceil_div(launch.sizes["width"], config.meta["BLOCK_N"])
    grid, loop_args = tile_grid(launch, config, config.meta["BLOCK_ROWS"], n_blocks)
    return grid, {**block_arguments(launch), **loop_args, "n_blocks": n_blocks}


class Blockwise(Schedule):
    """For a kernel that works on one such tile at a time, and takes any call."""

    config_keys = powers_of_two("BLOCK_ROWS", "BLOCK_N")

    def tile_elements(self, launch: Launch) -> int:
        """The most that a tile should have, where the chip has room for them."""
        return 4096

    def writes_partials(self, launch: Launch) -> bool:
        """Whether each program leaves a part of a sum."""
        return False

    @abstractmethod
    def live_tiles(self, launch: Launch) -> int:
        """How many float32 tiles the arithmetic has at once, where each step makes a new one."""

    def configs(self, launch: Launch) -> list[Config]:
        # Enough programs to balance the load, and few enough parts for one program to add up.
        per_core = 64 if self.writes_partials(launch) else 0
        one = Config(meta={"BLOCK_ROWS": 1, "BLOCK_N": 1, "PROGRAMS_PER_CORE": per_core})
        elements = elements_that_fit(launch, one, self.tile_elements(launch))
        if count_rows(launch) == 1:  # so that a new length compiles nothing
            return [one.with_meta(BLOCK_N=elements)]
        least_rows = min(rows_for_bytes(launch, 128), elements) if rows_interleave(launch) else 1
        block_n = min(elements // least_rows, next_power_of_two(launch.sizes["width"]))
        return [one.with_meta(BLOCK_ROWS=rows_in_tile(launch, elements // block_n), BLOCK_N=block_n)]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        share = ceil_div(launch.sizes["width"] * count_rows(launch), launch.profile.cores)
        return {"BLOCK_N": min(launch.sizes["width"], share), "BLOCK_ROWS": rows_per_core(launch)}

    def inner_axis(self, launch: Launch) -> str | None:
        return "BLOCK_ROWS" if rows_interleave(launch) else "BLOCK_N"

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return config.meta["BLOCK_ROWS"], config.meta["BLOCK_N"]

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        elements = launch.tile_elements(config)
        return launch.memory_model.footprint(
            held=8 * elements,
            live=4 * elements,
            intermediates=(4 * self.live_tiles(launch) - 8) * elements,
            loaded=moved_bytes(launch) * elements,
        )
