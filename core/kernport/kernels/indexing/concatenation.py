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
from kernport.kernels.sources import jit_source
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.kernels.walks import WalkSchedule, side_offsets, tile_columns, tile_rows, tile_shape
from kernport.launch.codegen import listed, numbered
from kernport.records import Axis, Bind, Config, Launch, Runner, TensorInfo, Walk
from kernport.records.tensor import ALIGNMENT_BYTES
from kernport.tuning.sizes import ceil_div, gcd, next_power_of_two

# With 64-bit sizes, their arguments still fit in the 4 KiB that a launch may have.
_MAX_PIECES = 64

_KERNEL = """
def copy_pieces(
    {pointers}y_ptr, n_tiles, n_blocks, n_rows, rows0, rows1, y_r0, y_r1, y_r2, {numbers}
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, ALIGNMENT: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
):
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        block = tile % n_blocks
{search}
        x_ptr = tl.multiple_of(address.to(x0.dtype), ALIGNMENT)
        rows, row_mask = tile_rows(tile // n_blocks, n_rows, BLOCK_ROWS)
        cols, col_mask = tile_columns(block - first, width, BLOCK_N, VECTOR)
        x = tl.load(x_ptr + row_starts(rows, rows0, rows1, {strides}VECTOR) + cols, row_mask & col_mask)
        y_rows = row_starts(rows, rows0, rows1, y_r0, y_r1, y_r2, VECTOR) + known_multiple(start, VECTOR)
        tl.store(y_ptr + y_rows + cols, x, row_mask & col_mask)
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


def _search(slots: range, fields: Sequence[str]) -> str:
    """A binary search for the piece that holds `block`. It leaves that piece's arguments in `fields`.

    The pointer goes as an integer, because AMD's compiler fails on pointers that come out of nested branches.
    """
    if len(slots) == 1:
        casts = [f"{field} = tl.cast({field}_{slots[0]}, INDEX)" for field in fields]
        return "\n".join([f"address = x{slots[0]}.to(tl.int64)", *casts])
    half = len(slots) // 2
    lower, upper = (indent(_search(part, fields), "    ") for part in (slots[:half], slots[half:]))
    return f"if block < first_{slots[half]}:\n{lower}\nelse:\n{upper}"


@cache
def _kernel(n_slots: int, n_axes: int) -> Any:
    pointers, strides = numbered("x", n_slots), numbered("r", n_axes)
    fields = ["first", "start", "width", *strides]
    numbers = [f"{field}_{slot}" for slot in range(n_slots) for field in fields]
    source = _KERNEL.format(
        pointers=listed(pointers),
        numbers=listed(numbers),
        search=indent(_search(range(n_slots), fields), " " * 8),
        strides=listed([*strides, "None", "None", "None"][:3]),
    )
    helpers = count_turns, pick_tile, known_multiple, tile_rows, tile_columns, row_starts
    shared = ["n_tiles", "n_blocks", "n_rows", "rows0", "rows1", "y_r0", "y_r1", "y_r2"]
    return jit_source(source, helpers, do_not_specialize=[*pointers, *shared, *numbers])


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
    # A scratchpad's compiler must know at compile time which tensor a tile comes from.
    most = _MAX_PIECES if launch.memory_model.has_threads else 1
    groups: list[list[_Piece]] = []
    for piece in pieces:
        open_groups = (group for group in groups if len(group) < most and _share_a_launch(group[0], piece))
        if group := next(open_groups, None):
            group.append(piece)
        else:
            groups.append([piece])
    return groups


def _bind_group(launch: Launch, config: Config, bind: Bind, group: Sequence[_Piece]) -> Runner:
    """The runner takes all of the call's tensors."""
    y, walk, number = launch.tensor("y"), group[0].walk, group[0].number
    if len(group) == 1:
        alone = Walk.over([*walk.rows, *walk.cols])
        copy = bind_copy(launch, config, bind, alone, group[0].layout, y, group[0].start)
        return lambda tensors: copy(tensors[number], tensors[-1])

    mean = Axis(size=sum(piece.walk.width for piece in group) // len(group), strides={})
    block_rows, block_n = tile_shape(launch, replace(walk, cols=(mean,)), config.meta["BLOCK"])
    firsts = [0, *accumulate(ceil_div(piece.walk.width, block_n) for piece in group)]
    # Spare slots repeat the last piece, and start past the last block.
    slots = [*group, *group[-1:] * (next_power_of_two(len(group)) - len(group))]
    sizes, y_strides = (
        [axis.size for axis in walk.rows[:0:-1]],
        [axis.strides["y"] for axis in walk.rows[::-1]],
    )
    arguments = dict(zip(numbered("rows", 2), [*sizes, None, None], strict=False))
    arguments |= dict(zip(numbered("y_r", 3), [*y_strides, None, None, None], strict=False))
    multiples = y_strides
    for slot, piece in enumerate(slots):
        own = {"start": piece.start, "width": piece.walk.width}
        own |= {f"r{at}": axis.strides["x"] for at, axis in enumerate(piece.walk.rows[::-1])}
        multiples += own.values()
        own["first"] = firsts[min(slot, len(group))]
        arguments |= {f"{field}_{slot}": value for field, value in own.items()}

    aligned = all(piece.layout.aligned for piece in group)
    grid, loop = limited_grid(launch, config, ceil_div(walk.n_rows, block_rows) * firsts[-1])
    copy = bind(
        _kernel(len(slots), len(walk.rows)),
        grid,
        [*(piece.layout for piece in slots), y],
        n_blocks=firsts[-1], n_rows=walk.n_rows, BLOCK_ROWS=block_rows, BLOCK_N=block_n,
        VECTOR=gcd(launch.elements_in(16), *multiples), INDEX=index_type(launch), **arguments, **loop,
        ALIGNMENT=ALIGNMENT_BYTES if aligned else group[0].layout.dtype.itemsize,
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
