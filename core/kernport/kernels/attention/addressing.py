"""Where a program's tiles lie. Every tensor is [batch, heads, rows, width], and its rows are contiguous."""

import triton
import triton.language as tl

from kernport.kernels.tiles import known_multiple


@triton.jit
def locate_tile(
    tile: tl.tensor, n_units: tl.tensor, n_blocks: tl.tensor, section: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The tile's head, counted through the batch, and its block.

    A `section` of heads fits the cache together. Within one, every head's first block goes before any second,
    so that causal attention can start its long tiles first and end on short ones.
    """
    first = tile // (section * n_blocks) * section
    within, n_here = tile - first * n_blocks, tl.minimum(section, n_units - first)
    return first + within % n_here, within // n_here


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
def load_rows(starts: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The rows at these pointers, padded with zeros."""
    cols, wanted = tl.arange(0, BLOCK)[None, :], inside[:, None]
    if WIDTH < BLOCK:
        wanted &= cols < WIDTH
    return tl.load(starts[:, None] + cols, wanted, 0.0)


@triton.jit
def store_rows(starts: tl.tensor, inside: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr) -> None:
    cols, wanted = tl.arange(0, values.shape[1])[None, :], inside[:, None]
    if values.shape[1] > WIDTH:
        wanted &= cols < WIDTH
    tl.store(starts[:, None] + cols, values, wanted)


@triton.jit
def read_rows(
    source: tl.tensor, batch: tl.tensor, head: tl.tensor, first: tl.tensor, n_rows: tl.tensor,
    batch_stride: tl.tensor, head_stride: tl.tensor, row_stride: tl.tensor,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, VECTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One step's rows, padded with zeros. The source is a pointer, or a tensor descriptor of such tiles."""
    if isinstance(source, tl.tensor):
        rows = tl.arange(0, ROWS)
        source += row_starts(batch, head, first, batch_stride, head_stride, row_stride, VECTOR)
        starts = source + rows.to(batch.dtype) * known_multiple(row_stride, VECTOR)
        return load_rows(starts, rows < n_rows - first, WIDTH, BLOCK)
    else:
        offsets = [tl.cast(batch, tl.int32), tl.cast(head, tl.int32), tl.cast(first, tl.int32), 0]
        return source.load(offsets).reshape(ROWS, BLOCK)
