"""Host-side helpers for a `Schedule` whose op sees its tensors as [groups, rows, width].

The op works along `width`. `groups` and `rows` are two batch axes, and each tensor has its own three strides.
`launch.sizes` has the three sizes. `all_tensors`, `index_type` and `limited_grid` serve any other op too.
"""

from typing import Any

import triton.language as tl

from kernport.records import Config, Grid, Launch, TensorInfo
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, gcd, next_power_of_two

__all__ = [
    "all_tensors", "count_rows", "count_tiles", "index_type", "limited_grid", "moved_bytes", "row_arguments",
    "row_tensors", "rows_interleave", "rows_per_core", "tile_grid",
]  # fmt: skip


def row_tensors(launch: Launch) -> list[TensorInfo]:
    """The layouts of the call's [groups, rows, width] tensors, inputs first.

    Absent tensors and flat ones, such as a norm's weight, are left out.
    """
    return [info for info in launch.tensors.values() if info and len(info.shape) == 3]


def all_tensors(launch: Launch) -> list[TensorInfo | None]:
    """The layouts of the inputs and then the outputs, with None for an absent one: what `bind` takes."""
    return list(launch.tensors.values())


def index_type(launch: Launch) -> tl.dtype:
    """The `INDEX` argument: `tl.int64` if the call's offsets may overflow 32 bits, else `tl.int32`."""
    return tl.int64 if launch.needs_int64 else tl.int32


def row_arguments(launch: Launch) -> dict[str, Any]:
    """The keyword arguments for `bind` that describe the rows.

    They are `n_rows` (per group), `width`, `INDEX`, and for each tensor `<name>_group_stride`,
    `<name>_row_stride` and `<name>_col_stride`, in elements. An absent or flat tensor has strides of 0. A
    kernel declares only those that it needs.
    """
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
    """Whether in some tensor adjacent elements belong to different rows, as along a middle dim.

    A tile must then span several rows for its accesses to coalesce.
    """
    return any(0 < info.strides[1] < info.strides[2] for info in row_tensors(launch))


def row_vector(launch: Launch) -> int:
    """The vector width across interleaved rows: how many are always adjacent and aligned, up to 8."""
    strides = [info.strides for info in row_tensors(launch)]
    if any(row != 1 for _, row, _ in strides):
        return 1
    return gcd(8, launch.sizes["rows"], *(gcd(group, col) for group, _, col in strides))


def rows_for_bytes(launch: Launch, run_bytes: int) -> int:
    """How many interleaved rows a tile needs for contiguous runs of `run_bytes`."""
    return min(launch.elements_in(run_bytes), next_power_of_two(launch.sizes["rows"]))


def elements_that_fit(launch: Launch, smallest: Config, most: int) -> int:
    """The largest tile that fits on chip, as a power of two up to `most`. `smallest` has one element."""
    return clamp_to_power_of_two(launch.profile.budget_bytes // launch.on_chip_bytes(smallest), 1, most)


def count_rows(launch: Launch) -> int:
    """The number of rows in all groups together."""
    return launch.sizes["groups"] * launch.sizes["rows"]


def rows_per_core(launch: Launch) -> int:
    """The most rows that a tile can have without leaving a core idle.

    It is the extent to give `BLOCK_ROWS` in `Schedule.tile_axes`.
    """
    return min(launch.sizes["rows"], ceil_div(count_rows(launch), launch.profile.cores))


def moved_bytes(launch: Launch) -> int:
    """The memory traffic per element: the sum of the item sizes of all `row_tensors`."""
    return sum(info.dtype.itemsize for info in row_tensors(launch))


def rows_in_tile(launch: Launch, wanted: int) -> int:
    """`wanted`, capped by the length of a group, which no tile crosses.

    With a single group the length is ignored, so that a new batch size compiles nothing.
    """
    return wanted if launch.sizes["groups"] == 1 else min(wanted, next_power_of_two(launch.sizes["rows"]))


def count_tiles(launch: Launch, block_rows: int) -> int:
    """The number of tiles of `block_rows` rows that cover all groups. No tile spans two groups."""
    return launch.sizes["groups"] * ceil_div(launch.sizes["rows"], block_rows)


def tile_grid(
    launch: Launch, config: Config, block_rows: int, n_blocks: int = 1
) -> tuple[Grid, dict[str, Any]]:
    """`limited_grid` for tiles of `block_rows` rows, each split into `n_blocks` blocks of columns."""
    return limited_grid(launch, config, count_tiles(launch, block_rows) * n_blocks)


def limited_grid(launch: Launch, config: Config, n_tiles: int) -> tuple[Grid, dict[str, Any]]:
    """A 1-D grid for `n_tiles` tiles, and the keyword arguments `n_tiles` and `PERSISTENT` for `bind`.

    The grid has one program per tile, unless the device's grid limit or the config's `PROGRAMS_PER_CORE` caps
    it. So the kernel must cover its tiles in a grid-stride loop, as `tiles.count_turns` shows. `PERSISTENT`
    is false where that loop can compile away.
    """
    profile = launch.profile
    per_core = config.meta.get("PROGRAMS_PER_CORE", 0)
    programs = min(n_tiles, profile.max_flat_grid, per_core * launch.cores or n_tiles)
    return (programs,), {"n_tiles": n_tiles, "PERSISTENT": bool(per_core) or programs < n_tiles}
