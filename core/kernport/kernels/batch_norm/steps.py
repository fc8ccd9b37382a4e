"""Addressing. A channel's terms are rows of columns, and a tile takes `BLOCK_N` of them at a step.

The terms lie along the tile's `AXIS`. A stride of 1 is None, and so is the pointer of an absent tensor.
"""

import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide
from kernport.kernels.tiles import known_multiple


@triton.jit
def locate_channels(
    tile: tl.tensor, n_channels: tl.tensor, BLOCK_CHANNELS: tl.constexpr, AXIS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Neighbouring tiles have neighbouring channels. It gives the rest of the tile's number, and those."""
    n_blocks = (n_channels - 1) // BLOCK_CHANNELS + 1
    lanes = tl.expand_dims(tl.arange(0, BLOCK_CHANNELS), AXIS)
    return tile // n_blocks, tile % n_blocks * BLOCK_CHANNELS + lanes


@triton.jit
def locate_terms(
    step: tl.tensor, n_rows: tl.tensor, width: tl.tensor, reciprocal: tl.tensor,
    BLOCK_N: tl.constexpr, AXIS: tl.constexpr, WRAPS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Their rows, columns, mask and count. With `WRAPS` a step runs on into the next rows.

    Either way, the short steps come last. `n_rows` is None for a lone row.
    """
    lanes = tl.expand_dims(tl.arange(0, BLOCK_N), 1 - AXIS)
    if n_rows is None:
        start, end = step * BLOCK_N, width
        rows, cols = 0, start + lanes
    elif WRAPS:
        start, end = step * BLOCK_N, tl.cast(n_rows, step.dtype) * width
        if reciprocal is None:
            rows, cols = (start + lanes) // width, (start + lanes) % width
        else:
            rows = tl.umulhi(start + lanes, reciprocal)
            cols = start + lanes - rows * width
    else:
        start, end = step // n_rows * BLOCK_N, width
        rows, cols = step % n_rows, start + lanes
    return rows, cols, start + lanes < end, tl.minimum(end - start, BLOCK_N)


@triton.jit
def offsets(
    outer: tl.tensor, inner: tl.tensor, outer_stride: tl.tensor, inner_stride: tl.tensor, VECTOR: tl.constexpr
) -> tl.tensor:
    """Of a group and its channels, or of rows and their columns."""
    if inner_stride is not None:
        inner *= known_multiple(inner_stride, VECTOR)
    return outer * known_multiple(outer_stride, VECTOR) + inner


@triton.jit
def load_terms(
    pointer: tl.tensor, starts: tl.tensor, row_stride: tl.tensor, col_stride: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, mask: tl.tensor, VECTOR: tl.constexpr, EVICTION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """In float32, with zeros where the mask is off or the tensor is absent."""
    if pointer is not None:
        at = starts + offsets(rows, cols, row_stride, col_stride, VECTOR)
        return tl.load(pointer + at, mask, 0.0, eviction_policy=EVICTION).to(tl.float32)
    else:
        return tl.zeros(mask.shape, tl.float32)


@triton.jit
def store_terms(
    pointer: tl.tensor, starts: tl.tensor, row_stride: tl.tensor, col_stride: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, mask: tl.tensor, values: tl.tensor, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    tl.store(pointer + (starts + offsets(rows, cols, row_stride, col_stride, VECTOR)), values, mask)


@triton.jit
def as_uniform(lone: tl.tensor) -> tl.tensor:
    """A lone channel's value, by way of a scalar. The compiler would else lay out whole tiles as it lies."""
    return tl.zeros_like(lone) + tl.sum(tl.sum(lone, 1), 0)


@triton.jit
def load_or(
    pointer: tl.tensor, at: tl.tensor, in_use: tl.tensor, ABSENT: tl.constexpr, LONE: tl.constexpr
) -> tl.tensor:
    """A `LONE` value is loaded as a scalar. As a tile, a GPU would load it for each element of a vector."""
    if pointer is None:
        return tl.full(at.shape, ABSENT, tl.float32)
    elif LONE:
        return tl.zeros(at.shape, tl.float32) + tl.load(pointer + tl.sum(tl.sum(at, 1), 0)).to(tl.float32)
    else:
        return load_wide(pointer + at, in_use)
