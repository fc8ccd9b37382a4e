"""16-byte vectorized access to contiguous rows of any width.

Triton vectorizes only what it can prove aligned, so a width like 50257 would get 2-byte loads. With `PEEL`, a
row is split into an aligned body and its unaligned head and tail (the edges), which use scalar accesses.
"""

from typing import Any

import triton
import triton.language as tl

from kernport.kernels.rows import count_rows, row_arguments, row_tensors
from kernport.records import Launch
from kernport.symbolic.numbers import pinned

_MAX_WIDTH = 2**30


@triton.jit
def row_offset(
    row: tl.tensor, n_rows: tl.tensor, group_stride: tl.tensor, row_stride: tl.tensor
) -> tl.tensor:
    """The row's element offset, in 64 bits. `row` numbers the rows across all groups."""
    return (row // n_rows).to(tl.int64) * group_stride + (row % n_rows).to(tl.int64) * row_stride


@triton.jit
def body_start(offset: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """`offset`, rounded up to a multiple of `ALIGN`."""
    return (offset + (ALIGN - 1)) // ALIGN * ALIGN


@triton.jit
def peel_row(offset: tl.tensor, width: tl.tensor, ALIGN: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The aligned body's width; the head's and tail's columns, relative to the body; and their mask."""
    head = (body_start(offset, ALIGN) - offset).to(tl.int32)
    body = (width - head) // ALIGN * ALIGN
    lanes = tl.arange(0, 2 * ALIGN) - head
    edge_cols = tl.where(lanes < 0, lanes, lanes + body)
    return body, edge_cols, edge_cols < width - head


@triton.jit
def vector_columns(BLOCK_N: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    """A block's columns as [vectors, VECTOR]. A vector lies in one thread, so it reduces with no shuffle."""
    return tl.arange(0, BLOCK_N // VECTOR)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]


@triton.jit
def still_packed(tile: tl.tensor, width: tl.tensor) -> tl.tensor:
    """An optimization barrier: the same values, in a form that the compiler cannot tell is the same.

    It would otherwise keep the fp32 copy of an fp16 or bf16 tile live across the reduction, in twice the
    registers.
    """
    if tile.dtype != tl.float32:
        zero = tl.cast(width >> 30, tl.int16)  # the width is below `_MAX_WIDTH`
        tile = (tile.to(tl.int16, bitcast=True) ^ zero).to(tile.dtype, bitcast=True)
    return tile


def cannot_vectorize(launch: Launch) -> str | None:
    """Why the call cannot run as one program per row with these helpers, or None."""
    infos = row_tensors(launch)
    if any(info.strides[2] != 1 for info in infos):
        return "the rows are not contiguous"
    if not all(info.aligned for info in infos) or len(row_phases(launch, _alignment(launch))) > 1:
        return "the tensors' rows are not aligned alike"
    if launch.sizes["width"] >= _MAX_WIDTH or count_rows(launch) > launch.profile.max_flat_grid:
        return "the tensor is too large for 32-bit columns or the grid"
    return None


def vector_arguments(launch: Launch) -> dict[str, Any]:
    """`row_arguments`, `VECTOR`, `ALIGN` and `PEEL`."""
    vector = 16 // max(dtype.itemsize for dtype in launch.dtypes)
    return {**row_arguments(launch), "VECTOR": vector, "ALIGN": _alignment(launch), "PEEL": _peels(launch)}


def row_phases(launch: Launch, elements: int) -> set[tuple[int, int]]:
    """The tensors' group and row strides modulo `elements`: one entry if all are misaligned alike."""
    return {pinned((info.strides[0] % elements, info.strides[1] % elements)) for info in row_tensors(launch)}


def _peels(launch: Launch) -> bool:
    return launch.sizes["width"] % 8 != 0 or row_phases(launch, 8) != {(0, 0)}


def _alignment(launch: Launch) -> int:
    """In elements. If the rows are peeled anyway, the body may as well start on a 32-byte sector."""
    return 16 if _peels(launch) else 8
