"""GPU tile shapes for logits on which the default tile would be bound by its per-row work.

Every thread that holds elements of a row also computes that row's target, statistics and loss. So short rows
get few threads each, and a thread gets few rows.
"""

from typing import NamedTuple

from kernport.kernels.blocks import block_arguments
from kernport.kernels.rows import count_rows, row_vector, rows_in_tile, rows_interleave
from kernport.records import Config, Launch
from kernport.tuning.sizes import clamp_to_power_of_two, next_power_of_two


class _Tile(NamedTuple):
    block_rows: int
    block_n: int
    num_warps: int


def gpu_config(launch: Launch, default: Config) -> Config:
    """A better config for such logits, or else the `default`."""
    if not launch.memory_model.has_threads:
        return default
    if rows_interleave(launch):
        tile = _interleaved_tile(launch)
    else:
        tile = _backward_tile(launch) if launch.kernel.backward else _forward_tile(launch)
    if tile is None:
        return default
    block_rows, block_n, warps = tile
    meta = {**default.meta, "BLOCK_ROWS": rows_in_tile(launch, block_rows), "BLOCK_N": block_n}
    if block_rows > 1 and not launch.kernel.backward:
        meta["PROGRAMS_PER_CORE"] = 16
    config = Config(meta=meta, num_warps=min(warps, launch.profile.max_warps))
    return config if launch.fits_on_chip(config) else default


def _forward_tile(launch: Launch) -> _Tile | None:
    width, rows, cores = next_power_of_two(launch.sizes["width"]), count_rows(launch), launch.profile.cores
    if width <= 256 or (width <= 4096 and rows >= 64 * cores):
        threads_per_row = clamp_to_power_of_two(width // 32, 1, 16)
        return _Tile(256 // threads_per_row, threads_per_row * block_arguments(launch)["VECTOR"], 4)
    if width > 16384 and rows <= cores:  # at one program a core, each must saturate the bandwidth alone
        return _Tile(1, 16384, 32)
    return None


def _backward_tile(launch: Launch) -> _Tile | None:
    width = next_power_of_two(launch.sizes["width"])
    if width > 1024:
        return None
    if block_arguments(launch)["VECTOR"] >= 4:
        return _Tile(2048 // width, width, 4)
    return _Tile(1024 // width, width, 4) if width <= 64 else _Tile(max(1, 512 // width), width, 1)


def _interleaved_tile(launch: Launch) -> _Tile | None:
    """For logits like [N, C, H, W], where neighbouring threads take neighbouring rows."""
    width, rows_per_group = next_power_of_two(launch.sizes["width"]), launch.sizes["rows"]
    per_core = count_rows(launch) // launch.profile.cores
    if launch.kernel.backward:
        return _Tile(256, min(width, 16), 4) if rows_per_group > 128 else None
    if per_core >= 768 and rows_per_group >= 128:  # enough rows for each thread to reduce its own
        threads = 128 // min(4, row_vector(launch))
        return _Tile(128, min(width, 8), max(1, threads // launch.profile.warp_size))
    if per_core < 128 and width >= 512 and rows_per_group >= 16:  # the default would leave cores idle
        is_cheap = launch.tensor("x").dtype.itemsize == 2 and not launch.scalars["smoothing"]
        return _Tile(16, 512, 4 if is_cheap else 8)
    return None
