"""Addressing for kernels that see their tensors as [groups, rows, width]."""

import triton
import triton.language as tl

__all__ = ["block_columns", "count_turns", "known_multiple", "locate_rows", "pick_tile"]


@triton.jit
def count_turns(n_tiles: tl.tensor, PERSISTENT: tl.constexpr) -> tl.tensor:
    """How many tiles this program takes. Without `PERSISTENT`, the loop over them compiles away."""
    if PERSISTENT:
        return (n_tiles - 1 - tl.program_id(0)) // tl.num_programs(0) + 1
    else:
        return 1


@triton.jit
def pick_tile(
    trip: tl.tensor, n_tiles: tl.tensor, LAST_FIRST: tl.constexpr, INDEX: tl.constexpr
) -> tl.tensor:
    """The program's tile in this turn.

    A backward goes `LAST_FIRST`: the end of what was just written is still in the cache.
    """
    tile = tl.cast(trip, INDEX) * tl.num_programs(0) + tl.program_id(0)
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
    """The block's columns, as a row."""
    return tl.cast(block, INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]


@triton.jit
def known_multiple(value: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """Tells the compiler that `FACTOR` divides `value`. By itself it notices only multiples of 16."""
    return value // FACTOR * FACTOR


@triton.jit
def tile_offsets(
    group: tl.tensor, rows: tl.tensor, cols: tl.tensor,
    group_stride: tl.tensor, row_stride: tl.tensor, col_stride: tl.tensor, ROW_VECTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each element's offset. `ROW_VECTOR` is the host's `row_vector`, or 1."""
    if ROW_VECTOR > 1:
        group_stride = known_multiple(group_stride, ROW_VECTOR)
        col_stride = known_multiple(col_stride, ROW_VECTOR)
    return group * group_stride + rows * row_stride + cols * col_stride
