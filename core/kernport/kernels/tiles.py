"""Triton functions for the grid-stride loop, and for addressing a tile of [groups, rows, width].

`rows.tile_grid` and `rows.row_arguments` supply their arguments:

    for trip in range(count_turns(n_tiles, PERSISTENT)):
        group, rows = locate_rows(pick_tile(trip, n_tiles, False, INDEX), n_rows, BLOCK_ROWS)
        cols = block_columns(0, BLOCK_N, INDEX)
        mask = (rows < n_rows) & (cols < width)
"""

import triton
import triton.language as tl

__all__ = ["block_columns", "count_turns", "known_multiple", "locate_rows", "pick_tile"]


@triton.jit
def count_turns(n_tiles: tl.tensor, PERSISTENT: tl.constexpr) -> tl.tensor:
    """The trip count of this program's grid-stride loop over `n_tiles` tiles.

    Without `PERSISTENT` it is the constant 1, so the loop compiles away. `rows.limited_grid` gives both
    arguments.
    """
    if PERSISTENT:
        return (n_tiles - 1 - tl.program_id(0)) // tl.num_programs(0) + 1
    else:
        return 1


@triton.jit
def pick_tile(
    turn: tl.tensor, n_tiles: tl.tensor, LAST_FIRST: tl.constexpr, INDEX: tl.constexpr
) -> tl.tensor:
    """This program's tile in iteration `turn` of its grid-stride loop, as an integer of type `INDEX`.

    `LAST_FIRST` reverses the order of the tiles. A backward sets it, because the end of what was just written
    is still in the cache.
    """
    tile = tl.cast(turn, INDEX) * tl.num_programs(0) + tl.program_id(0)
    if LAST_FIRST:
        tile = n_tiles - 1 - tile
    return tile


@triton.jit
def locate_rows(tile: tl.tensor, n_rows: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The group of tile number `tile`, and its row indices within that group, as [BLOCK_ROWS, 1].

    `n_rows` is the number of rows per group. A group's last tile may overhang, so mask with `rows < n_rows`.
    """
    tiles_per_group = (n_rows - 1) // BLOCK_ROWS + 1
    rows = tile % tiles_per_group * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    return tile // tiles_per_group, rows


@triton.jit
def block_columns(block: tl.tensor, BLOCK_N: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    """The column indices of block number `block`, as [1, BLOCK_N] of type `INDEX`.

    The last block may overhang, so mask with `cols < width`.
    """
    return tl.cast(block, INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]


@triton.jit
def known_multiple(value: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """`value`, which must be a multiple of `FACTOR`, in a form from which the compiler can prove that.

    It serves as `tl.multiple_of` for a stride or size, so that accesses vectorize: by itself, Triton
    specializes an argument only on divisibility by 16. Any other `value` is rounded to a multiple.
    """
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
