"""Contiguous rows, moved 16 bytes at a time whatever their width.

Triton vectorizes only what it can prove aligned, so a width like 50257 would get 2-byte loads. Here a row is
an aligned body, and with `PEEL` a few single elements before and after it.
"""

from typing import Any

import triton
import triton.language as tl

from kernport.kernels.rows import count_rows, row_arguments, row_tensors
from kernport.records import Launch

__all__ = [
    "body_start", "cannot_vectorize", "peel_row", "row_offset", "still_packed", "vector_arguments",
    "vector_columns",
]  # fmt: skip

_MAX_WIDTH = 2**30


@triton.jit
def row_offset(
    row: tl.tensor, n_rows: tl.tensor, group_stride: tl.tensor, row_stride: tl.tensor
) -> tl.tensor:
    """In 64 bits. `row` counts the rows of all groups."""
    return (row // n_rows).to(tl.int64) * group_stride + (row % n_rows).to(tl.int64) * row_stride


@triton.jit
def body_start(offset: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """The first offset from here on that `ALIGN` divides."""
    return (offset + (ALIGN - 1)) // ALIGN * ALIGN


@triton.jit
def peel_row(offset: tl.tensor, width: tl.tensor, ALIGN: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The body's width, then the columns of the loose ends, counted from the body's start, and their mask."""
    head = (body_start(offset, ALIGN) - offset).to(tl.int32)
    body = (width - head) // ALIGN * ALIGN
    lanes = tl.arange(0, 2 * ALIGN) - head
    ends = tl.where(lanes < 0, lanes, lanes + body)
    return body, ends, ends < width - head


@triton.jit
def vector_columns(BLOCK_N: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    """A tile with one vector a line. Each line lies in one thread, so reducing it needs no shuffle."""
    return tl.arange(0, BLOCK_N // VECTOR)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]


@triton.jit
def still_packed(tile: tl.tensor, width: tl.tensor) -> tl.tensor:
    """The same values, in a form that the compiler cannot tell is the same.

    It would otherwise keep a half tile's float32 copy alive across the reduction, in twice the registers.
    """
    if tile.dtype != tl.float32:
        zero = tl.cast(width >> 30, tl.int16)
        tile = (tile.to(tl.int16, bitcast=True) ^ zero).to(tile.dtype, bitcast=True)
    return tile


def cannot_vectorize(launch: Launch) -> str | None:
    """Why the call cannot run as one program a row with these helpers, or None."""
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
    """One entry, if all the tensors' rows start equally far past a multiple of `elements`."""
    return {(info.strides[0] % elements, info.strides[1] % elements) for info in row_tensors(launch)}


def _peels(launch: Launch) -> bool:
    return launch.sizes["width"] % 8 != 0 or row_phases(launch, 8) != {(0, 0)}


def _alignment(launch: Launch) -> int:
    """In elements. Once there are loose ends anyway, the body may as well start on a 32-byte sector."""
    return 16 if _peels(launch) else 8
