"""Generates the Triton functions around a formula.

They are generated because Triton 3.2 takes no function as an argument, and because a call may have any number
of tensors and of axes. A tensor has no stride along an axis where it is broadcast, and is loaded once there.
"""

import pkgutil
from collections.abc import Iterable, Sequence
from functools import cache
from textwrap import indent
from typing import Any, NamedTuple

import torch

from kernport.kernels import tiles, walks
from kernport.launch.sources import jit_source
from kernport.records import dtype_name
from kernport.records.pointwise import Operand, Signature

SLOTS = 16
"""The calls in one launch of a batch. Each adds to its arguments, whose size has a limit."""

_HELPERS = (
    tiles.count_turns, tiles.known_multiple, tiles.pick_tile, walks.load_operand, walks.store_tile,
    walks.tail_columns, walks.tile_columns, walks.tile_rows, walks.widen,
)  # fmt: skip
_WIDE = torch.float32, torch.int32, torch.int64
_ORIGIN = "tl.zeros([1, 1], tl.int32)"


class Addressing(NamedTuple):
    """Along which axes one operand moves."""

    name: str
    rows: tuple[int | None, ...]
    """The axes of the rows, innermost first. None is all of them, where they coalesce into one."""
    cols: bool
    is_vectorized: bool
    """Whether it is contiguous along the columns, and then has rows that start at multiples of `VECTOR`."""


@cache
def strided_kernel(signature: Signature, operands: tuple[Addressing, ...], n_row_axes: int) -> Any:
    """One call of any layout, in tiles of rows and columns."""
    scalars = _scalars(signature)
    sizes = [f"size{axis}" for axis in range(n_row_axes - 1)]
    strides = [stride_name(x.name, axis) for x in operands for axis in (*x.rows, *["col"] * x.cols)]
    counts = ["n_tiles", "n_blocks", "n_rows", "width"]
    constants = ["BLOCK_ROWS", "BLOCK_N", "VECTOR", "ROW_VECTOR", "HAS_TAIL", "INDEX", "PERSISTENT"]
    unravel = [f"index{axis} = outer % {size}\nouter = outer // {size}" for axis, size in enumerate(sizes)]
    offsets = [f"{x.name}_offsets = {_offsets(x)}" for x in operands]
    body = [*offsets, *_elements(signature, operands)]
    source = f"""\
for trip in range(count_turns(n_tiles, PERSISTENT)):
    tile = pick_tile(trip, n_tiles, False, INDEX)
    row_tile, block = {"tile // n_blocks, tile % n_blocks" if n_row_axes else "tile * 0, tile"}
    rows, row_mask = tile_rows(row_tile, known_multiple(n_rows, ROW_VECTOR), BLOCK_ROWS)
    outer = rows
{_lines([*unravel, f"index{len(sizes)} = outer"], 1)}
    if HAS_TAIL:
        if block == 0:
            cols, col_mask = tail_columns(block, width, VECTOR)
{_lines(body, 3)}
    cols, col_mask = tile_columns(block, width, BLOCK_N, VECTOR)
{_lines(body, 1)}"""
    formula = _formula(signature)
    parameters = [*_pointers(signature), *scalars, *counts, *sizes, *strides]
    return _jit(
        f"{formula.__name__}_strided", parameters, constants, source, [*scalars, *counts], formula=formula
    )


@cache
def batched_kernel(signature: Signature, operands: tuple[Addressing, ...], *, inlines: bool) -> Any:
    """`SLOTS` calls on flat tensors. Their tiles are numbered through, and call i has those from `first_i`.

    The tensors are arguments, not a table of addresses: that needs no copy to the device, and no cast from an
    integer to a pointer, which some compilers lack. Where a compiler has function calls, the slots share one
    copy of the formula, which compiles several times sooner.
    """
    formula, pointers, scalars = _formula(signature), _pointers(signature), _scalars(signature)
    offsets = [f"{x.name}_offsets = {'cols' if x.cols else _ORIGIN}" for x in operands]
    source = _lines([
        "cols, col_mask = tile_columns(block, width, BLOCK_N, VECTOR)",
        "row_mask = col_mask",
        *offsets,
        *_elements(signature, operands),
    ])  # fmt: skip
    own = [*pointers, *scalars, "width"]
    segment = _jit(
        "segment", [*own, "block"], ["BLOCK_N", "VECTOR"], source, noinline=not inlines, formula=formula
    )
    firsts = [*(f"first_{slot}" for slot in range(SLOTS)), "n_tiles"]
    branches = [
        f"if (tile >= {firsts[slot]}) & (tile < {firsts[slot + 1]}):\n"
        f"    segment({', '.join(f'{name}_{slot}' for name in own)}, tile - {firsts[slot]}, BLOCK_N, VECTOR)"
        for slot in range(SLOTS)
    ]
    source = f"""\
for trip in range(count_turns(n_tiles, PERSISTENT)):
    tile = pick_tile(trip, n_tiles, False, INDEX)
{_lines(branches, 1)}"""
    tensors, numbers = (
        [f"{name}_{slot}" for slot in range(SLOTS) for name in names]
        for names in (pointers, own[len(pointers) :])
    )
    constants, numbers = ["BLOCK_N", "VECTOR", "INDEX", "PERSISTENT"], [*numbers, *firsts]
    return _jit(
        f"{formula.__name__}_batched", [*tensors, *numbers], constants, source, numbers, segment=segment
    )


def stride_name(operand: str, axis: int | str | None) -> str:
    return f"{operand}_{'row' if axis is None else axis}_stride"


def _offsets(x: Addressing) -> str:
    stride = "known_multiple({}, VECTOR)" if x.is_vectorized else "{}"
    terms = [
        f"{'rows' if axis is None else f'index{axis}'} * {stride.format(stride_name(x.name, axis))}"
        for axis in x.rows
    ]
    return " + ".join([*terms, *[f"cols * {stride_name(x.name, 'col')}"] * x.cols]) or _ORIGIN


def _elements(signature: Signature, operands: Sequence[Addressing]) -> list[str]:
    """Load, cast, compute, round and store, given the tile's masks and each operand's offsets."""
    read = sorted({int(each.which) for each in signature.operands if each.source == "tensor"})
    loads = [
        f"{x.name} = load_operand({x.name}_ptr + {x.name}_offsets, row_mask, col_mask, "
        f"{bool(x.rows) or None}, {x.cols or None}, '')"
        for x in map(operands.__getitem__, read)
    ]
    results = [f"y{at}" for at in range(len(signature.results))]
    computed = None if signature.widens else signature.result_dtype
    stores = [
        f"store_tile(t{place}_ptr + t{place}_offsets, "
        f"{_cast(result, computed, signature.result_dtype, signature.dtypes[place])}, row_mask, col_mask)"
        for result, place in zip(results, signature.results, strict=True)
    ]
    call = f"{', '.join(results)} = formula({', '.join(_argument(signature, x) for x in signature.operands)})"
    return [*loads, "mask = row_mask & col_mask", call, *stores]


def _argument(signature: Signature, operand: Operand) -> str:
    """Each has the tile's shape, so that a formula can carry any of them through a loop."""
    if operand.source == "constant":
        return str(operand.which)
    if operand.source == "tensor":
        value, dtype = f"t{operand.which}", signature.dtypes[int(operand.which)]
        value = f"({value} != 0)" if dtype == torch.bool else value  # some versions load a byte
    else:
        value, dtype = f"s{operand.which}" if operand.source == "scalar" else "position_offsets", None
    return f"tl.broadcast({_cast(value, dtype, *operand.casts)}, mask)[0]"


def _cast(value: str, source: torch.dtype | None, *targets: torch.dtype) -> str:
    """By way of a type that every device computes in, since not all have a cast between two narrow ones."""
    for target in targets:
        if target != source:
            value = value if source in _WIDE else f"widen({value})"
            if target == torch.bool:
                value = f"({value} != 0)"
            else:
                through = (
                    [] if target in _WIDE else [torch.float32 if target.is_floating_point else torch.int32]
                )
                value += "".join(
                    f".to(tl.{dtype_name(each)})" for each in (*through, target) if each != source
                )
        source = target
    return value


def _formula(signature: Signature) -> Any:
    formula = signature.formula
    return pkgutil.resolve_name(formula) if isinstance(formula, str) else formula


def _pointers(signature: Signature) -> list[str]:
    return [f"t{place}_ptr" for place in range(len(signature.dtypes))]


def _scalars(signature: Signature) -> list[str]:
    return [f"s{each.which}" for each in signature.operands if each.source == "scalar"]


def _lines(lines: Iterable[str], depth: int = 0) -> str:
    return indent("\n".join(lines), "    " * depth)


def _jit(
    name: str, parameters: Sequence[str], constants: Sequence[str], body: str, varying: Sequence[str] = (),
    noinline: bool = False, **functions: Any,
) -> Any:  # fmt: skip
    listed = ", ".join([*parameters, *(f"{constant}: tl.constexpr" for constant in constants)])
    source = f"def {name}({listed}):\n{_lines([body], 1)}\n"
    return jit_source(source, _HELPERS, functions.items(), do_not_specialize=list(varying), noinline=noinline)
