"""Tiles of rows, balanced evenly over one persistent program per core.

A tile's second axis is always the contiguous one, so that it moves in contiguous runs. `AXIS` is the axis
along which a row lies: 1 for the inner dim, and 0 for a non-inner one, whose rows are interleaved in memory.
"""

from typing import Any

import triton
import triton.language as tl

from kernport import Config, Grid, Launch, Schedule, ceil_div
from kernport.kernels.rows import count_rows, count_tiles, row_arguments, rows_interleave
from kernport_mlu.tuning import aligned_extent

VARY_WITH_ROWS = ["n_tiles", "tiles_per_group", "tile_rows", "n_rows"]


@triton.jit
def locate_tile(
    tile: tl.tensor, tiles_per_group: tl.tensor, tile_rows: tl.tensor, n_rows: tl.tensor,
    BLOCK_ROWS: tl.constexpr, AXIS: tl.constexpr, INDEX: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The tile's group, its rows, and their mask. Only `tile_rows` of its `BLOCK_ROWS` are in use."""
    index = tl.cast(tile, INDEX)
    start = index % tiles_per_group * tile_rows
    rows = tl.expand_dims(start + tl.arange(0, BLOCK_ROWS), AXIS)
    return index // tiles_per_group, rows, rows < tl.minimum(start + tile_rows, n_rows)


@triton.jit
def columns_from(
    start: tl.tensor, BLOCK_N: tl.constexpr, AXIS: tl.constexpr, INDEX: tl.constexpr
) -> tl.tensor:
    return tl.expand_dims(tl.cast(start, INDEX) + tl.arange(0, BLOCK_N), 1 - AXIS)


class PerCore(Schedule):
    """The base of the schedules on these tiles. Their configs have `BLOCK_ROWS` and `BLOCK_N`."""

    inner: bool | None = None
    """Whether it accepts only the inner dim, or only a non-inner one. None accepts both."""

    def cannot(self, launch: Launch) -> str | None:
        if self.inner == rows_interleave(launch):
            return f"the dim is {'not ' if self.inner else ''}the inner one"
        return None

    def inner_axis(self, launch: Launch) -> str | None:
        axis = "BLOCK_ROWS" if rows_interleave(launch) else "BLOCK_N"
        return axis if axis in self.tile_axes(launch) else None

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return config.meta["BLOCK_ROWS"], config.meta["BLOCK_N"]


def aligned_tile(launch: Launch) -> tuple[int, int]:
    """The rows and columns of the smallest tile: one aligned run along memory."""
    return (aligned_extent(launch), 1) if rows_interleave(launch) else (1, aligned_extent(launch))


def min_elements_per_core(launch: Launch) -> int:
    """The least work that is worth another core: 4096 elements, with an MLU590's NRAM."""
    return max(1, launch.profile.on_chip_bytes // 128)


def count_programs(launch: Launch, config: Config) -> int:
    """One program per core, or per cluster, as far as there is work for them."""
    profile = launch.profile
    worthwhile = ceil_div(count_rows(launch) * launch.sizes["width"], min_elements_per_core(launch))
    wanted = max(worthwhile, count_tiles(launch, config.meta["BLOCK_ROWS"]))
    return min(wanted, max(1, profile.cores // (config.num_warps or 1)), profile.max_flat_grid)


def balanced_grid(launch: Launch, config: Config) -> tuple[Grid, dict[str, Any]]:
    """The grid, and the arguments for `locate_tile` and the strides.

    Tiles with a power of two of rows rarely divide evenly among 48 cores. So each tile is only partly filled,
    with `tile_rows` rows, such that every core gets the same number of tiles.
    """
    groups, rows = launch.sizes["groups"], launch.sizes["rows"]
    programs, block_rows = count_programs(launch, config), config.meta["BLOCK_ROWS"]
    tiles_per_program = ceil_div(count_tiles(launch, block_rows), programs)
    step = min(aligned_tile(launch)[0], block_rows)
    tile_rows = step * ceil_div(rows, step * (tiles_per_program * programs // groups))
    tiles_per_group = ceil_div(rows, tile_rows)
    n_tiles = groups * tiles_per_group
    arguments = {"n_tiles": n_tiles, "tiles_per_group": tiles_per_group, "tile_rows": tile_rows}
    axis = 0 if rows_interleave(launch) else 1
    return (min(programs, n_tiles),), {**row_arguments(launch), **arguments, "AXIS": axis}
