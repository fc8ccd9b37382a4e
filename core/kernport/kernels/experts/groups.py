"""Where a grouped GEMM's groups and tiles lie. Only the device knows, so the host never waits for it.

`bounds` has each group's first row, and then the end of the last. `tiles` has a record of four int32 for each
tile of `BLOCK_M` rows: its group, its first row and its group's end. A spare record precedes them, and ends
with their count.
"""

import torch
import triton
import triton.language as tl

from kernport.kernels.matmul.tiled import swizzle_tile
from kernport.records import Launch, TensorInfo
from kernport.tuning.sizes import next_power_of_two

_RECORD = tl.constexpr(4)
_MAX_GROUPS, _BYTES_PER_GROUP = 4096, 64
"""One program holds a few values for each."""


@triton.jit
def write_groups(
    bounds_ptr: tl.tensor, tiles_ptr: tl.tensor, ends_ptr: tl.tensor, n_groups: tl.tensor, n_rows: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_GROUPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """All programs call it, and share the work. Ends that fall or pass `n_rows` make every group empty.

    It gives whether the ends are valid, and the last of them.
    """
    groups = tl.arange(0, BLOCK_GROUPS)
    ends = tl.load(ends_ptr + groups, groups < n_groups, 0)
    starts = tl.where(groups > 0, tl.load(ends_ptr + tl.maximum(groups - 1, 0), groups < n_groups, 0), 0)
    is_valid = tl.min(((starts <= ends) & (ends <= n_rows)).to(tl.int32), 0)
    starts, ends = starts * is_valid, ends * is_valid
    if tl.program_id(0) == 0:
        tl.store(bounds_ptr, 0)
        tl.store(bounds_ptr + 1 + groups, ends, groups < n_groups)
    if tiles_ptr is not None:
        counts = tl.cdiv(ends - starts, BLOCK_M)
        first_records = tl.cumsum(counts, 0) - counts + 1
        if tl.program_id(0) == 0:
            tl.store(tiles_ptr + _RECORD - 1, tl.sum(counts, 0))
        for tile in range(tl.program_id(0), tl.max(counts, 0), tl.num_programs(0)):
            records = tiles_ptr + tl.where(tile < counts, first_records + tile, 0) * _RECORD
            tl.store(records, groups)
            tl.store(records + 1, starts + tile * BLOCK_M)
            tl.store(records + 2, ends)
    return is_valid, tl.max(ends, 0)


@triton.jit
def count_row_tiles(tiles_ptr: tl.tensor) -> tl.tensor:
    return tl.load(tiles_ptr + _RECORD - 1)


@triton.jit
def locate_tile(
    tiles_ptr: tl.tensor, tile: tl.tensor, n_row_tiles: tl.tensor, N: tl.tensor,
    BLOCK_N: tl.constexpr, GROUP_M: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """An output tile's group, first row, group's end and first column, in swizzled order."""
    _, row_tile, start_n = swizzle_tile(tile, n_row_tiles, N, 1, BLOCK_N, GROUP_M)
    record = tiles_ptr + (row_tile + 1) * _RECORD
    return tl.load(record), tl.load(record + 1), tl.load(record + 2), start_n


def most_tiles(launch: Launch, block_m: int) -> int:
    """The count of row tiles under the worst routing: each group may end in a partial one."""
    rows = launch.sizes["rows"]
    return min(rows, rows // block_m + launch.sizes["experts"])


def bounds_layout(launch: Launch) -> TensorInfo:
    return TensorInfo.dense([launch.sizes["experts"] + 1], torch.int32)


def tiles_layout(launch: Launch, block_m: int) -> TensorInfo:
    return TensorInfo.dense([most_tiles(launch, block_m) + 1, _RECORD.value], torch.int32)


def group_block(launch: Launch) -> int:
    """The length of a vector with a value for each group."""
    return max(next_power_of_two(launch.sizes["experts"]), 8)


def too_many_groups(launch: Launch) -> str | None:
    most = min(_MAX_GROUPS, launch.profile.budget_bytes // _BYTES_PER_GROUP)
    return f"it takes at most {most} groups" if launch.sizes["experts"] > most else None
