"""Vectorized access to tiles of rows with unit column stride, whatever their width.

`VECTOR` is the number of elements per access. Without `PEEL`, it must divide the width and the strides; 1
always does. With `PEEL`, each row is peeled into an aligned body and its unaligned head and tail (the edges),
and offsets count from the start of the body. The kernel must then handle the edges separately.
"""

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
from kernport.tuning.sizes import ceil_div, gcd, next_power_of_two

__all__ = ["dense_starts", "load_wide", "row_starts"]

VARY_WITH_SIZE = ["n_tiles", "n_blocks"]
"""For `do_not_specialize`, so that a new size compiles nothing."""

_VECTOR = 8
_MIN_PEELED_WIDTH = 512


@triton.jit
def locate_block(
    tile: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, BLOCK_ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The tile's group, its row indices as [BLOCK_ROWS, 1], and the number of its column block."""
    group, rows = locate_rows(tile // n_blocks, n_rows, BLOCK_ROWS)
    return group, rows, tile % n_blocks


@triton.jit
def row_starts(
    group: tl.tensor, rows: tl.tensor, group_stride: tl.tensor, row_stride: tl.tensor,
    VECTOR: tl.constexpr, PEEL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The element offset of each of `rows` in `group`, which the compiler knows `VECTOR` to divide.

    `group` and `rows` are as `tiles.locate_rows` gives them, and the result has the shape of `rows`. Without
    `PEEL` it is the offset of the row's first element, and both strides must be multiples of `VECTOR`. With
    `PEEL` it is rounded up to the first aligned element.
    """
    if PEEL:
        return body_start(group * group_stride + rows * row_stride, VECTOR)
    else:
        return group * known_multiple(group_stride, VECTOR) + rows * known_multiple(row_stride, VECTOR)


@triton.jit
def dense_starts(index: tl.tensor, width: tl.tensor, VECTOR: tl.constexpr, PEEL: tl.constexpr) -> tl.tensor:
    """`row_starts` for a contiguous tensor with rows of `width` elements.

    `index` numbers the rows across all groups: `group * n_rows + rows`.
    """
    return row_starts(0, index, 0, width, VECTOR, PEEL)


@triton.jit
def piece_columns(
    row_offsets: tl.tensor, block: tl.tensor, width: tl.tensor, EDGES: tl.constexpr,
    BLOCK_N: tl.constexpr, VECTOR: tl.constexpr, PEEL: tl.constexpr, INDEX: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """One piece of a block: its offsets from `row_starts`, its column indices, and its mask.

    A kernel loops over `tl.static_range(1 + PEEL)` pieces: the aligned body, and then with `EDGES` the head
    and tail, which belong to block 0. `row_offsets` is the offset of each row's first element, in any of the
    tensors.
    """
    cols = block_columns(block, BLOCK_N, INDEX)
    if PEEL:
        body, edge_cols, edge_mask = peel_row(row_offsets, width, VECTOR)
        head = body_start(row_offsets, VECTOR) - row_offsets
        if EDGES:
            return edge_cols, head + edge_cols, edge_mask & (block == 0)
        else:
            return cols, head + cols, cols < body
    else:
        return cols, cols, cols < known_multiple(width, VECTOR)


@triton.jit
def padded_mask(cols: tl.tensor, width: tl.tensor) -> tl.tensor:
    """For rows that are padded to whole vectors of 8, so that the mask splits none."""
    return cols < (width + 7) // 8 * 8


@triton.jit
def load_wide(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A masked `tl.load` of `pointers`, upcast to fp32. Lanes where `mask` is false are 0."""
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def load_predicated(
    pointers: tl.tensor, mask: tl.tensor, row_mask: tl.tensor, predicate: tl.tensor, other: tl.constexpr,
    SKIPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A load upcast to fp32, with `other` where `predicate` is false, as in an ignored row.

    With `SKIPS` those lanes are not read. Without it, for devices that lack `any_masks`, all rows within
    `row_mask` are read and then replaced.
    """
    if SKIPS:
        return tl.load(pointers, mask & predicate, other).to(tl.float32)
    else:
        return tl.where(predicate, tl.load(pointers, mask & row_mask, other).to(tl.float32), other)


def common_vector(launch: Launch) -> int:
    """The widest vector, of up to 8 elements, that divides the width and every row's offset."""
    strides = [info.strides for info in row_tensors(launch)]
    if any(col != 1 for _, _, col in strides):
        return 1
    return gcd(_VECTOR, launch.sizes["width"], *(gcd(group, row) for group, row, _ in strides))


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
    """A grid with one program per column block of each row tile, and all the scalar arguments."""
    n_blocks = ceil_div(launch.sizes["width"], config.meta["BLOCK_N"])
    grid, loop_args = tile_grid(launch, config, config.meta["BLOCK_ROWS"], n_blocks)
    return grid, {**block_arguments(launch), **loop_args, "n_blocks": n_blocks}


class Blockwise(Schedule):
    """The configs and footprint of a kernel that works on one such block at a time. It accepts any call."""

    config_keys = powers_of_two("BLOCK_ROWS", "BLOCK_N")

    def tile_elements(self, launch: Launch) -> int:
        """The largest tile to use, where the chip has room for it."""
        return 4096

    def writes_partials(self, launch: Launch) -> bool:
        """Whether each program writes a partial sum, for a second launch to reduce."""
        return False

    @abstractmethod
    def live_tiles(self, launch: Launch) -> int:
        """How many fp32 tiles are live at once, on a chip where each operation writes a new one."""

    def configs(self, launch: Launch) -> list[Config]:
        # Enough programs to balance the load, and few enough partials for one program to reduce.
        per_core = 64 if self.writes_partials(launch) else 0
        one = Config(meta={"BLOCK_ROWS": 1, "BLOCK_N": 1, "PROGRAMS_PER_CORE": per_core})
        elements = elements_that_fit(launch, one, self.tile_elements(launch))
        if count_rows(launch) == 1:  # so that a new length compiles nothing
            return [one.with_meta(BLOCK_N=elements)]
        min_rows = min(rows_for_bytes(launch, 128), elements) if rows_interleave(launch) else 1
        block_n = min(elements // min_rows, next_power_of_two(launch.sizes["width"]))
        return [one.with_meta(BLOCK_ROWS=rows_in_tile(launch, elements // block_n), BLOCK_N=block_n)]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        elements_per_core = ceil_div(launch.sizes["width"] * count_rows(launch), launch.profile.cores)
        return {"BLOCK_N": min(launch.sizes["width"], elements_per_core), "BLOCK_ROWS": rows_per_core(launch)}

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
