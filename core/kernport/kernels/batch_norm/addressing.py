"""Addressing. A channel's elements form rows and columns, and a tile takes `BLOCK_N` of them per step.

They lie along the tile's `AXIS`. A stride of 1 is passed as None, and so is an absent tensor's pointer.
"""

import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide
from kernport.kernels.tiles import known_multiple


@triton.jit
def locate_channels(
    tile: tl.tensor, n_channels: tl.tensor, BLOCK_CHANNELS: tl.constexpr, AXIS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rest of the tile's index, and its channels. Channel blocks vary fastest."""
    n_blocks = (n_channels - 1) // BLOCK_CHANNELS + 1
    lanes = tl.expand_dims(tl.arange(0, BLOCK_CHANNELS), AXIS)
    return tile // n_blocks, tile % n_blocks * BLOCK_CHANNELS + lanes


@triton.jit
def locate_step(
    step: tl.tensor, n_rows: tl.tensor, width: tl.tensor, reciprocal: tl.tensor,
    BLOCK_N: tl.constexpr, AXIS: tl.constexpr, WRAPS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A step's rows, columns, mask and element count. With `WRAPS`, a step continues into the next rows.

    Either way, the partial steps come last. `n_rows` is None for a single row.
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
def pair_offsets(
    outer: tl.tensor, inner: tl.tensor, outer_stride: tl.tensor, inner_stride: tl.tensor, VECTOR: tl.constexpr
) -> tl.tensor:
    """The offsets of a group and its channels, or of rows and their columns."""
    if inner_stride is not None:
        inner *= known_multiple(inner_stride, VECTOR)
    return outer * known_multiple(outer_stride, VECTOR) + inner


@triton.jit
def load_step(
    pointer: tl.tensor, starts: tl.tensor, row_stride: tl.tensor, col_stride: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, mask: tl.tensor, VECTOR: tl.constexpr, EVICTION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """In float32, with zeros where the mask is off or the tensor is absent."""
    if pointer is not None:
        offsets = starts + pair_offsets(rows, cols, row_stride, col_stride, VECTOR)
        return tl.load(pointer + offsets, mask, 0.0, eviction_policy=EVICTION).to(tl.float32)
    else:
        return tl.zeros(mask.shape, tl.float32)


@triton.jit
def store_step(
    pointer: tl.tensor, starts: tl.tensor, row_stride: tl.tensor, col_stride: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, mask: tl.tensor, values: tl.tensor, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    tl.store(pointer + (starts + pair_offsets(rows, cols, row_stride, col_stride, VECTOR)), values, mask)


@triton.jit
def as_uniform(value: tl.tensor) -> tl.tensor:
    """Passes one channel's value through a scalar. Otherwise its layout would propagate to whole tiles."""
    return tl.zeros_like(value) + tl.sum(tl.sum(value, 1), 0)


@triton.jit
def load_or_default(
    pointer: tl.tensor,
    offsets: tl.tensor,
    c_mask: tl.tensor,
    DEFAULT: tl.constexpr,
    ONE_CHANNEL: tl.constexpr,
) -> tl.tensor:
    """Loads per-channel values, or gives `DEFAULT`.

    With `ONE_CHANNEL` it is a scalar load: as a tile, a GPU would load it once per element of a vector.
    """
    if pointer is None:
        return tl.full(offsets.shape, DEFAULT, tl.float32)
    elif ONE_CHANNEL:
        return tl.zeros(offsets.shape, tl.float32) + tl.load(pointer + tl.sum(tl.sum(offsets, 1), 0)).to(
            tl.float32
        )
    else:
        return load_wide(pointer + offsets, c_mask)
