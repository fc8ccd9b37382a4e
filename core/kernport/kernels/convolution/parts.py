"""The parameters' gradients are sums over every pixel. Programs leave parts, which one launch adds."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from kernport.kernels.chains import Chain
from kernport.kernels.convolution.addressing import block_of, load_where, unravel
from kernport.kernels.convolution.packing import plain_tile
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.records import TensorInfo
from kernport.tuning.sizes import ceil_div

__all__ = ["split_sum"]

_MOST_ELEMENTS = 4096
_LEAST_STEPS = 4
_SIZES = ["n_tiles", "n_parts", "width", "taps", "padded", "channels"]


@triton.jit
def store_part(part_ptr: tl.tensor, sums: tl.tensor, kept: tl.tensor, depth: tl.tensor) -> None:
    tl.store(part_ptr + kept, tl.sum(sums, 0, keep_dims=True), kept < depth)


@triton.jit(do_not_specialize=[*_SIZES, "filter_stride", "tap_stride", "channel_stride"])
def add_parts(
    parts_ptr: tl.tensor, sums_ptr: tl.tensor, n_tiles: tl.tensor, n_parts: tl.tensor, width: tl.tensor,
    taps: tl.tensor, padded: tl.tensor, channels: tl.tensor,
    filter_stride: tl.tensor, tap_stride: tl.tensor, channel_stride: tl.tensor,
    VECTOR: tl.constexpr, BLOCK_PARTS: tl.constexpr, BLOCK_SUMS: tl.constexpr,
    ANY_MASKS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """A part is [filters, taps, padded], of which `width` elements are no padding."""
    width, channels = known_multiple(width, VECTOR), known_multiple(channels, VECTOR)
    padded = known_multiple(padded, VECTOR)
    part_stride = tl.cast(width // channels, INDEX) * padded
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        sums = block_of(pick_tile(trip, n_tiles, False, INDEX), BLOCK_SUMS, True)
        at = sums // channels * padded + sums % channels
        lanes = tl.zeros([BLOCK_PARTS, BLOCK_SUMS], tl.float32)
        for step in range(tl.cdiv(n_parts, BLOCK_PARTS)):
            parts = block_of(step, BLOCK_PARTS, False)
            lanes += load_where(
                parts_ptr, parts * part_stride + at, (parts < n_parts) & (sums < width), ANY_MASKS
            )
        filters, tap, channel = unravel(sums, taps, channels)
        to = filters * filter_stride + tap * tap_stride + channel * channel_stride
        tl.store(sums_ptr + to, tl.sum(lanes, 0, keep_dims=True), sums < width)


def split_sum(
    chain: Chain, shape: Sequence[int], *, n_steps: int, n_tiles: int, programs: int
) -> tuple[str, int, int]:
    """Cuts the steps of each of `n_tiles` sums into parts, to keep so many `programs` busy in one wave.

    It gives the name of their float32 scratch, [parts, *shape], the count of parts, and the steps of each.
    """
    steps_a_part = max(_LEAST_STEPS, ceil_div(n_steps, max(1, programs // n_tiles)))
    n_parts = ceil_div(n_steps, steps_a_part)
    return chain.scratch(TensorInfo.dense([n_parts, *shape], torch.float32)), n_parts, steps_a_part


def finish_weight(chain: Chain, parts: str) -> None:
    dweight = chain.info("dweight")
    filter_stride, channel_stride, _, tap_stride = dweight.strides
    finish_gradient(chain, parts, "dweight", dweight.shape[1], (filter_stride, tap_stride, channel_stride))


def finish_gradient(chain: Chain, parts: str, name: str, channels: int, strides: Sequence[int]) -> None:
    """The gradient has these strides between filters, taps and channels."""
    n_parts, filters, taps, padded = chain.info(parts).shape
    width, elements = filters * taps * channels, plain_tile(chain.launch, _MOST_ELEMENTS)
    block_parts = min(4 if n_parts <= 8 else 16 if n_parts <= 64 else 128, elements // 16)
    chain.add(
        add_parts,
        ceil_div(width, elements // block_parts),
        [parts, name],
        **dict(zip(_SIZES[1:], (n_parts, width, taps, padded, channels), strict=True)),
        **dict(zip(("filter_stride", "tap_stride", "channel_stride"), strides, strict=True)),
        VECTOR=math.gcd(4, channels, padded),
        BLOCK_PARTS=block_parts,
        BLOCK_SUMS=elements // block_parts,
    )
