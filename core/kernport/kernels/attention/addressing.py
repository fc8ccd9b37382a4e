"""Addressing. Every tensor is [batch, heads, rows, head dim], and its last dim is contiguous."""

import triton
import triton.language as tl

from kernport.kernels.tiles import known_multiple

RAGGED_ROWS = tl.constexpr(2**30)
"""The rows of a ragged TMA descriptor. They slide to end where a sequence does, so TMA pads it with zeros."""


@triton.jit
def locate_tile(
    tile: tl.tensor, n_batch_heads: tl.tensor, n_blocks: tl.tensor, section: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The tile's flat index over batch and heads, and its block of rows, in an L2-swizzled order.

    A `section` of heads fits in L2 together. Within one, every head's first block goes before any second, so
    that causal attention can schedule its longest tiles first and end on short ones.
    """
    first_head = tile // (section * n_blocks) * section
    within, section_size = tile - first_head * n_blocks, tl.minimum(section, n_batch_heads - first_head)
    return first_head + within % section_size, within // section_size


@triton.jit
def row_starts(
    batch: tl.tensor, heads: tl.tensor, rows: tl.tensor,
    batch_stride: tl.tensor, head_stride: tl.tensor, row_stride: tl.tensor, VECTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    return (
        batch * known_multiple(batch_stride, VECTOR)
        + heads * known_multiple(head_stride, VECTOR)
        + rows * known_multiple(row_stride, VECTOR)
    )


@triton.jit
def load_rows(starts: tl.tensor, in_bounds: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The rows at these pointers, padded with zeros."""
    cols, mask = tl.arange(0, BLOCK)[None, :], in_bounds[:, None]
    if WIDTH < BLOCK:
        mask &= cols < WIDTH
    return tl.load(starts[:, None] + cols, mask, 0.0)


@triton.jit
def store_rows(starts: tl.tensor, in_bounds: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr) -> None:
    cols, mask = tl.arange(0, values.shape[1])[None, :], in_bounds[:, None]
    if values.shape[1] > WIDTH:
        mask &= cols < WIDTH
    tl.store(starts[:, None] + cols, values, mask)


@triton.jit
def read_rows(
    source: tl.tensor, batch: tl.tensor, head: tl.tensor, start_row: tl.tensor, n_rows: tl.tensor,
    batch_stride: tl.tensor, head_stride: tl.tensor, row_stride: tl.tensor,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, VECTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One block of rows, padded with zeros. The source is a pointer, or a TMA descriptor of such blocks."""
    if isinstance(source, tl.tensor):
        rows = tl.arange(0, ROWS)
        source += row_starts(batch, head, start_row, batch_stride, head_stride, row_stride, VECTOR)
        starts = source + rows.to(batch.dtype) * known_multiple(row_stride, VECTOR)
        return load_rows(starts, rows < n_rows - start_row, WIDTH, BLOCK)
    elif len(source.block_shape) == 5:  # ragged, so `batch` is a sequence's first row
        end, row = tl.cast(batch + n_rows, tl.int32), tl.cast(start_row - n_rows, tl.int32) + RAGGED_ROWS
        return source.load([RAGGED_ROWS, end, tl.cast(head, tl.int32), row, 0]).reshape(ROWS, BLOCK)
    else:
        offsets = [tl.cast(batch, tl.int32), tl.cast(head, tl.int32), tl.cast(start_row, tl.int32), 0]
        return source.load(offsets).reshape(ROWS, BLOCK)
