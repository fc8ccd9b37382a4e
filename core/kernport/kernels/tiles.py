"""Addressing for kernels that see their tensors as [groups, rows, width]."""

import triton
import triton.language as tl


@triton.jit
def count_turns(n_tiles: tl.tensor, PERSISTENT: tl.constexpr) -> tl.tensor:
    """How many tiles this program takes. Without `PERSISTENT`, the loop over them compiles away."""
    if PERSISTENT:
        return (n_tiles - 1 - tl.program_id(0)) // tl.num_programs(0) + 1
    else:
        return 1


@triton.jit
def pick_tile(turn: tl.tensor, n_tiles: tl.tensor, LAST_FIRST: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    """A backward goes last tile first: the end of what was just written is still in the cache."""
    tile = tl.cast(turn, INDEX) * tl.num_programs(0) + tl.program_id(0)
    if LAST_FIRST:
        tile = n_tiles - 1 - tile
    return tile


@triton.jit
def locate_rows(tile: tl.tensor, n_rows: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The tile's group, and its rows as a column."""
    tiles_per_group = (n_rows - 1) // BLOCK_ROWS + 1
    rows = tile % tiles_per_group * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    return tile // tiles_per_group, rows


@triton.jit
def block_columns(block: tl.tensor, BLOCK_N: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    return tl.cast(block, INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
