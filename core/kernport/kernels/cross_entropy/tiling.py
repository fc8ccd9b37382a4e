"""Tiles for the logits on which a GPU's usual one would spend its time on the rows, not their elements.

Every thread works out a row's target, statistics and loss for each row that it has a share in. So short rows
get few threads each, and a thread gets few rows.
"""

from kernport.kernels.blocks import block_arguments
from kernport.kernels.rows import count_rows, row_vector, rows_in_tile, rows_interleave
from kernport.records import Config, Launch
from kernport.tuning.sizes import clamp_to_power_of_two, next_power_of_two


def reshaped_for_gpu(launch: Launch, usual: Config) -> Config:
    """A better config for such logits, or else the `usual` one."""
    if not launch.memory_model.has_threads:
        return usual
    if rows_interleave(launch):
        shape = _interleaved_tile(launch)
    else:
        shape = _backward_tile(launch) if launch.kernel.backward else _forward_tile(launch)
    if shape is None:
        return usual
    block_rows, block_n, warps = shape
    meta = {**usual.meta, "BLOCK_ROWS": rows_in_tile(launch, block_rows), "BLOCK_N": block_n}
    if block_rows > 1 and not launch.kernel.backward:
        meta["PROGRAMS_PER_CORE"] = 16
    config = Config(meta=meta, num_warps=min(warps, launch.profile.max_warps))
    return config if launch.fits_on_chip(config) else usual


def _forward_tile(launch: Launch) -> tuple[int, int, int] | None:
    """Its rows, columns and warps."""
    width, rows, cores = next_power_of_two(launch.sizes["width"]), count_rows(launch), launch.profile.cores
    if width <= 256 or (width <= 4096 and rows >= 64 * cores):
        threads_a_row = clamp_to_power_of_two(width // 32, 1, 16)
        return 256 // threads_a_row, threads_a_row * block_arguments(launch)["VECTOR"], 4
    if width > 16384 and rows <= cores:  # alone on its core, a program must keep memory busy by itself
        return 1, 16384, 32
    return None


def _backward_tile(launch: Launch) -> tuple[int, int, int] | None:
    width = next_power_of_two(launch.sizes["width"])
    if width > 1024:
        return None
    if block_arguments(launch)["VECTOR"] >= 4:
        return 2048 // width, width, 4
    return (1024 // width, width, 4) if width <= 64 else (max(1, 512 // width), width, 1)


def _interleaved_tile(launch: Launch) -> tuple[int, int, int] | None:
    """For logits like [N, C, H, W], where neighbouring threads take neighbouring rows."""
    width, in_group = next_power_of_two(launch.sizes["width"]), launch.sizes["rows"]
    per_core = count_rows(launch) // launch.profile.cores
    if launch.kernel.backward:
        return (256, min(width, 16), 4) if in_group > 128 else None
    if per_core >= 768 and in_group >= 128:  # enough rows for each thread to reduce its own
        threads = 128 // min(4, row_vector(launch))
        return 128, min(width, 8), max(1, threads // launch.profile.warp_size)
    if per_core < 128 and width >= 512 and in_group >= 16:  # so few that the usual tiles leave cores idle
        is_light = launch.tensor("x").dtype.itemsize == 2 and not launch.scalars["smoothing"]
        return 16, 512, 4 if is_light else 8
    return None
