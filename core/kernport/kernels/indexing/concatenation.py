"""Copies up to 64 pieces into one output in a launch.

Triton 3.2 takes no tuple as an argument, so the kernel is written out for each power of two of pieces.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from operator import itemgetter
from textwrap import indent
from typing import Any, NamedTuple

import triton
import triton.language as tl

from kernport.kernels.indexing.copies import bind_copy
from kernport.kernels.rows import index_type, limited_grid
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.kernels.walks import (
    WalkSchedule,
    has_vector_loads,
    side_offsets,
    tile_columns,
    tile_rows,
    tile_shape,
)
from kernport.launch.codegen import listed, numbered
from kernport.launch.sources import jit_source
from kernport.records import Axis, Bind, Config, Launch, Runner, TensorInfo, Walk
from kernport.records.tensor import ALIGNMENT_BYTES
from kernport.tuning.sizes import ceil_div, gcd, next_power_of_two

# With 64-bit sizes, their arguments still fit in the 4 KiB that a launch may have.
_MAX_PIECES = 64
_FAN_OUT = 4
_MAX_MERGED = 8
_MERGED_BYTES = 128

_SIGNATURE = """
def {name}(
    {pointers}y_ptr, n_tiles, n_blocks, n_rows, y_width, rows0, rows1, y_r0, y_r1, y_r2, {numbers}
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
):
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        block = tile % n_blocks
        rows, row_mask = tile_rows(tile // n_blocks, n_rows, BLOCK_ROWS)
        y_rows = y_ptr + row_starts(rows, rows0, rows1, y_r0, y_r1, y_r2, VECTOR)
"""
_COPY = """x_rows = {x_rows}
copy_block(x_rows, y_rows, row_mask, block - first_{slot}, start_{slot}, width_{slot}, BLOCK_N, VECTOR)"""
_MERGE = "x = merge_piece({x_rows}, x, row_mask, cols, start_{slot}, width_{slot}, VECTOR)"
_MERGED_ROWS = """
cols, col_mask = tile_columns(block, y_width, BLOCK_N, VECTOR)
x = tl.zeros([BLOCK_ROWS, BLOCK_N], x0.dtype.element_ty)
{merges}
tl.store(y_rows + cols, x, row_mask & col_mask)
"""


@triton.jit
def row_starts(
    rows: tl.tensor, rows0: tl.tensor, rows1: tl.tensor, r0: tl.tensor, r1: tl.tensor, r2: tl.tensor,
    VECTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if r0 is None:
        return tl.zeros_like(rows)
    else:
        return known_multiple(side_offsets(rows, rows0, rows1, r0, r1, r2, 1), VECTOR)


@triton.jit
def copy_block(
    x_rows: tl.tensor, y_rows: tl.tensor, row_mask: tl.tensor, block: tl.tensor, start: tl.tensor,
    width: tl.tensor, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    cols, col_mask = tile_columns(block, width, BLOCK_N, VECTOR)
    x = tl.load(x_rows + cols, row_mask & col_mask)
    tl.store(y_rows + known_multiple(start, VECTOR) + cols, x, row_mask & col_mask)


@triton.jit
def merge_piece(
    x_rows: tl.tensor, others: tl.tensor, row_mask: tl.tensor, cols: tl.tensor, start: tl.tensor,
    width: tl.tensor, VECTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of the output: this piece in its columns, and `others` in the rest."""
    cols -= known_multiple(start, VECTOR)
    mask = row_mask & (cols >= 0) & (cols < known_multiple(width, VECTOR))
    return tl.where(mask, tl.load(x_rows + cols, mask), others)


def _search(copies: Sequence[str], slots: range) -> str:
    """Nested range checks for the piece that holds `block`.

    With `else`, LLVM would merge the branches' copies, and load every piece's arguments into registers.
    """
    if len(slots) == 1:
        return copies[slots[0]]
    step, checks = ceil_div(len(slots), _FAN_OUT), []
    for part in (slots[at : at + step] for at in range(0, len(slots), step)):
        end = f"first_{part.stop}" if part.stop < len(copies) else "n_blocks"
        checks += [
            f"if (first_{part.start} <= block) & (block < {end}):",
            indent(_search(copies, part), "    "),
        ]
    return "\n".join(checks)


@cache
def _kernel(n_slots: int, n_axes: int, merges: bool) -> Any:
    def for_slot(slot: int) -> str:
        strides = listed(f"r{axis}_{slot}" if axis < n_axes else "None" for axis in range(3))
        x_rows = f"x{slot} + row_starts(rows, rows0, rows1, {strides}VECTOR)"
        return (_MERGE if merges else _COPY).format(x_rows=x_rows, slot=slot)

    statements = [for_slot(slot) for slot in range(n_slots)]
    body = (
        _MERGED_ROWS.format(merges="\n".join(statements)) if merges else _search(statements, range(n_slots))
    )
    fields = ["first", "start", "width", *numbered("r", n_axes)]
    numbers = [f"{field}_{slot}" for slot in range(n_slots) for field in fields]
    signature = _SIGNATURE.format(
        name="merge_pieces" if merges else "copy_pieces",
        pointers=listed(numbered("x", n_slots)),
        numbers=listed(numbers),
    )
    helpers = count_turns, pick_tile, tile_rows, tile_columns, row_starts, copy_block, merge_piece
    shared = ["n_tiles", "n_blocks", "n_rows", "y_width", "rows0", "rows1", "y_r0", "y_r1", "y_r2"]
    return jit_source(signature + indent(body, " " * 8), helpers, do_not_specialize=[*shared, *numbers])


class _Piece(NamedTuple):
    number: int
    layout: TensorInfo
    walk: Walk
    start: int


def _share_a_launch(first: _Piece, other: _Piece) -> bool:
    def common(piece: _Piece) -> Any:
        return piece.layout.dtype, [(axis.size, axis.strides["y"]) for axis in piece.walk.rows]

    return (
        first.walk.has_contiguous_rows and other.walk.has_contiguous_rows and common(first) == common(other)
    )


def _groups(launch: Launch, pieces: Sequence[_Piece]) -> list[list[_Piece]]:
    # A scratchpad's compiler plans buffers for each piece's branch, which takes long.
    most = _MAX_PIECES if launch.memory_model.has_threads else _MAX_PIECES // 8
    groups: list[list[_Piece]] = []
    for piece in pieces:
        open_groups = (group for group in groups if len(group) < most and _share_a_launch(group[0], piece))
        if group := next(open_groups, None):
            group.append(piece)
        else:
            groups.append([piece])
    return groups


def _vector(launch: Launch, group: Sequence[_Piece]) -> int:
    strides = [stride for piece in group for axis in piece.walk.rows for stride in axis.strides.values()]
    spans = [value for piece in group for value in (piece.start, piece.walk.width)]
    return gcd(launch.elements_in(ALIGNMENT_BYTES), *strides, *spans) if has_vector_loads(launch) else 1


def _merges(launch: Launch, group: Sequence[_Piece], width: int, vector: int) -> bool:
    """Whether a few narrow pieces make up whole rows of the output, which a tile then writes at once.

    Each piece costs a masked load of the whole tile, which pays only with full vectors.
    """
    rows, itemsize = group[0].walk.rows, launch.tensor("y").dtype.itemsize
    is_narrow = len(group) <= _MAX_MERGED and width * itemsize <= _MERGED_BYTES
    is_whole = bool(rows) and rows[-1].strides["y"] == width
    return is_narrow and is_whole and vector * itemsize >= ALIGNMENT_BYTES


def _row_order(group: Sequence[_Piece]) -> list[int]:
    """The row axes, innermost first: in the pieces' memory order if they agree, else in the output's."""
    axes = list(reversed(range(len(group[0].walk.rows))))
    strides = [[axis.strides["x"] for axis in piece.walk.rows] for piece in group]
    first, *others = (sorted(axes, key=own.__getitem__) for own in strides)
    return first if all(other == first for other in others) and 0 not in strides[0] else axes


def _bind_group(launch: Launch, config: Config, bind: Bind, group: Sequence[_Piece]) -> Runner:
    """The runner takes all of the call's tensors."""
    y, walk, number = launch.tensor("y"), group[0].walk, group[0].number
    if len(group) == 1:
        alone = Walk.over([*walk.rows, *walk.cols])
        copy = bind_copy(launch, config, bind, alone, group[0].layout, y, group[0].start)
        return lambda tensors: copy(tensors[number], tensors[-1])

    y_width, vector = sum(piece.walk.width for piece in group), _vector(launch, group)
    merges = _merges(launch, group, y_width, vector)
    tiled = replace(walk, cols=(Axis(size=y_width if merges else y_width // len(group), strides={}),))
    block_rows, block_n = tile_shape(launch, tiled, config.meta["BLOCK"])
    firsts = [0, *accumulate(ceil_div(piece.walk.width, block_n) for piece in group)]
    n_blocks = ceil_div(y_width, block_n) if merges else firsts[-1]
    # Spare slots repeat the last piece, and start past the last block.
    slots = [*group, *[group[-1]] * (0 if merges else next_power_of_two(len(group)) - len(group))]
    order = _row_order(group)
    axes = [walk.rows[at] for at in order]
    y_strides = [axis.strides["y"] for axis in axes]
    arguments = dict(zip(numbered("rows", 2), [*(axis.size for axis in axes[:-1]), None, None], strict=False))
    arguments |= dict(zip(numbered("y_r", 3), [*y_strides, None, None, None], strict=False))
    for slot, piece in enumerate(slots):
        own = {"start": piece.start, "width": piece.walk.width}
        own |= {f"r{axis}": piece.walk.rows[at].strides["x"] for axis, at in enumerate(order)}
        own["first"] = firsts[min(slot, len(group))]
        arguments |= {f"{field}_{slot}": value for field, value in own.items()}

    aligned = all(piece.layout.aligned for piece in group)  # one binary for any mix of alignments
    grid, loop = limited_grid(launch, config, ceil_div(walk.n_rows, block_rows) * n_blocks)
    copy = bind(
        _kernel(len(slots), len(axes), merges), grid,
        [*(replace(piece.layout, aligned=aligned) for piece in slots), y],
        n_blocks=n_blocks, n_rows=walk.n_rows, y_width=y_width, BLOCK_ROWS=block_rows, BLOCK_N=block_n,
        VECTOR=vector, INDEX=index_type(launch), **arguments, **loop,
    )  # fmt: skip
    pick = itemgetter(*(piece.number for piece in slots), -1)
    return lambda tensors: copy(*pick(tensors))


class Concatenation(WalkSchedule):
    """Reads and writes each element once. Pieces that have the same rows share a launch.

    Consecutive tiles there cover the same rows of all the pieces, so that narrow pieces' partial writes to a
    cache line merge in the cache.
    """

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        regions = zip(launch.scalars["pieces"], launch.scalars["starts"], strict=True)
        pieces = [_Piece(at, launch.tensor(f"x{at}"), *region) for at, region in enumerate(regions)]
        groups = _groups(launch, [piece for piece in pieces if 0 not in piece.layout.shape])
        copies = [_bind_group(launch, config, bind, group) for group in groups]

        def run(*tensors: Any) -> None:
            for copy in copies:
                copy(tensors)

        return run
