"""Where a grouped GEMM's groups and tiles lie. Only the device knows, so nothing waits for it.

`bounds` has each group's first row, and then the end of the last. `tiles` has a record of four int32 for each
tile of `BLOCK_M` rows: its group, its first row and its group's end. The count of tiles precedes them.
"""

import torch
import triton
import triton.language as tl

from kernport.kernels.matmul.tiled import swizzle_tile
from kernport.records import Launch, TensorInfo
from kernport.tuning.sizes import clamp_to_power_of_two, next_power_of_two

MAX_GROUPS = 4096
"""One program holds a value for each."""

_RECORD = tl.constexpr(4)
_MAX_ONE_HOT = 8192
_BYTES_PER_ONE_HOT = 32


@triton.jit
def write_groups(
    bounds_ptr: tl.tensor, tiles_ptr: tl.tensor, starts: tl.tensor, ends: tl.tensor, n_groups: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """All programs call it with the same vectors, whose padding is empty groups, and share the work."""
    groups = tl.arange(0, starts.shape[0])
    if tl.program_id(0) == 0:
        tl.store(bounds_ptr, 0)
        tl.store(bounds_ptr + 1 + groups, ends, groups < n_groups)
    if tiles_ptr is not None:
        counts = tl.cdiv(ends - starts, BLOCK_M)
        last, n_tiles = tl.cumsum(counts, 0)[None, :], tl.sum(counts, 0)
        first = last - counts[None, :]
        if tl.program_id(0) == 0:
            tl.store(tiles_ptr, n_tiles)
        for start in range(tl.program_id(0) * BLOCK, n_tiles, tl.num_programs(0) * BLOCK):
            tiles = start + tl.arange(0, BLOCK)
            is_own = (first <= tiles[:, None]) & (tiles[:, None] < last)
            first_rows = starts[None, :] + (tiles[:, None] - first) * BLOCK_M
            records, mask = tiles_ptr + (tiles + 1) * _RECORD, tiles < n_tiles
            tl.store(records, tl.sum(tl.where(is_own, groups[None, :], 0), 1), mask)
            tl.store(records + 1, tl.sum(tl.where(is_own, first_rows, 0), 1), mask)
            tl.store(records + 2, tl.sum(tl.where(is_own, ends[None, :], 0), 1), mask)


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


def one_hot_tile(launch: Launch) -> dict[str, int]:
    """The shape in which `BLOCK` rows or tiles are compared with all the groups."""
    width = max(next_power_of_two(launch.sizes["experts"]), 8)
    elements = min(_MAX_ONE_HOT, launch.profile.budget_bytes // _BYTES_PER_ONE_HOT)
    return {"BLOCK": clamp_to_power_of_two(elements // width, 1, 256), "BLOCK_GROUPS": width}


def too_many_groups(launch: Launch) -> str | None:
    most = min(MAX_GROUPS, launch.profile.budget_bytes // _BYTES_PER_ONE_HOT)
    return f"it takes at most {most} groups" if launch.sizes["experts"] > most else None
