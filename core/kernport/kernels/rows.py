"""The host side of kernels that see their tensors as [groups, rows, width]."""

import math
from typing import Any

import triton.language as tl

from kernport.records import Config, Grid, Launch, TensorInfo
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, next_power_of_two

__all__ = [
    "all_tensors", "count_rows", "count_tiles", "index_type", "limited_grid", "moved_bytes", "row_arguments",
    "row_tensors", "rows_interleave", "rows_per_core", "tile_grid",
]  # fmt: skip


def row_tensors(launch: Launch) -> list[TensorInfo]:
    """The tensors that are seen as rows, which leaves out absent ones and flat ones, such as a weight."""
    return [info for info in launch.tensors.values() if info and len(info.shape) == 3]


def all_tensors(launch: Launch) -> list[TensorInfo | None]:
    """Inputs and then outputs, with None for an absent one: what `bind` takes."""
    return list(launch.tensors.values())


def index_type(launch: Launch) -> tl.dtype:
    """The `INDEX` argument: the type in which a kernel computes its offsets."""
    return tl.int64 if launch.needs_int64 else tl.int32


def row_arguments(launch: Launch) -> dict[str, Any]:
    """`n_rows`, `width`, `INDEX` (the type for offsets), and each tensor's three strides."""
    sizes = launch.sizes
    arguments = {
        "n_rows": sizes["rows"],
        "width": sizes["width"],
        "INDEX": index_type(launch),
    }
    for name, info in launch.tensors.items():
        strides = info.strides if info and len(info.shape) == 3 else (0, 0, 0)
        for axis, stride in zip(("group", "row", "col"), strides, strict=True):
            arguments[f"{name}_{axis}_stride"] = stride
    return arguments


def rows_interleave(launch: Launch) -> bool:
    """Whether neighbours in memory belong to different rows, as along a middle dim."""
    return any(0 < info.strides[1] < info.strides[2] for info in row_tensors(launch))


def row_vector(launch: Launch) -> int:
    """How many interleaved rows are always adjacent and aligned, so that one access can move them."""
    strides = [info.strides for info in row_tensors(launch)]
    if any(row != 1 for _, row, _ in strides):
        return 1
    return math.gcd(8, launch.sizes["rows"], *(math.gcd(group, col) for group, _, col in strides))


def rows_for_bytes(launch: Launch, run_bytes: int) -> int:
    """How many interleaved rows a tile needs, for its contiguous runs to be this long."""
    return min(launch.elements_in(run_bytes), next_power_of_two(launch.sizes["rows"]))


def elements_that_fit(launch: Launch, smallest: Config, most: int) -> int:
    """How often the `smallest` tile, of one element, fits on chip: a power of two up to `most`."""
    return clamp_to_power_of_two(launch.profile.budget_bytes // launch.on_chip_bytes(smallest), 1, most)


def count_rows(launch: Launch) -> int:
    """Those of all groups."""
    return launch.sizes["groups"] * launch.sizes["rows"]


def rows_per_core(launch: Launch) -> int:
    """The most rows that a tile can have, if every core is to get one."""
    return min(launch.sizes["rows"], ceil_div(count_rows(launch), launch.profile.cores))


def moved_bytes(launch: Launch) -> int:
    """The bytes an element that a kernel loads and stores."""
    return sum(info.dtype.itemsize for info in row_tensors(launch))


def rows_in_tile(launch: Launch, wanted: int) -> int:
    """A tile ends with its group. A lone group's length is ignored, so a new batch size compiles nothing."""
    return wanted if launch.sizes["groups"] == 1 else min(wanted, next_power_of_two(launch.sizes["rows"]))


def count_tiles(launch: Launch, block_rows: int) -> int:
    """How many tiles of `block_rows` cover the rows. No tile spans two groups."""
    return launch.sizes["groups"] * ceil_div(launch.sizes["rows"], block_rows)


def tile_grid(
    launch: Launch, config: Config, block_rows: int, n_blocks: int = 1
) -> tuple[Grid, dict[str, Any]]:
    """`limited_grid`, for tiles of rows that each come in so many blocks of columns."""
    return limited_grid(launch, config, count_tiles(launch, block_rows) * n_blocks)


def limited_grid(launch: Launch, config: Config, n_tiles: int) -> tuple[Grid, dict[str, Any]]:
    """One program a tile, and the arguments of `count_turns`.

    Programs take several tiles in turn where the grid is limited, or the config has `PROGRAMS_PER_CORE`.
    """
    profile = launch.profile
    per_core = config.meta.get("PROGRAMS_PER_CORE", 0)
    programs = min(n_tiles, profile.max_flat_grid, per_core * launch.cores or n_tiles)
    return (programs,), {"n_tiles": n_tiles, "PERSISTENT": bool(per_core) or programs < n_tiles}
