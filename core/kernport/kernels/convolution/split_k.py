"""Split-K for wgrad and the bias's gradient, which sum over all pixels: partials, and their reduction."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from kernport.kernels.chains import Chain
from kernport.kernels.convolution.addressing import block_of, masked_load, unravel
from kernport.kernels.convolution.packing import copy_tile_elements
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.records import TensorInfo
from kernport.tuning.sizes import ceil_div, gcd

_MAX_ELEMENTS = 4096
_MIN_STEPS = 4
_SIZES = ["n_tiles", "n_splits", "width", "taps", "padded", "channels"]


@triton.jit
def store_partial(partial_ptr: tl.tensor, acc: tl.tensor, offs_f: tl.tensor, all_channels: tl.tensor) -> None:
    tl.store(partial_ptr + offs_f, tl.sum(acc, 0, keep_dims=True), offs_f < all_channels)


@triton.jit(do_not_specialize=[*_SIZES, "filter_stride", "tap_stride", "channel_stride"])
def reduce_split_k(
    partials_ptr: tl.tensor, out_ptr: tl.tensor, n_tiles: tl.tensor, n_splits: tl.tensor, width: tl.tensor,
    taps: tl.tensor, padded: tl.tensor, channels: tl.tensor,
    filter_stride: tl.tensor, tap_stride: tl.tensor, channel_stride: tl.tensor,
    VECTOR: tl.constexpr, BLOCK_SPLITS: tl.constexpr, BLOCK_OUT: tl.constexpr,
    ANY_MASKS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Each partial is [filters, taps, padded], and `width` counts its elements without the padding."""
    width, channels = known_multiple(width, VECTOR), known_multiple(channels, VECTOR)
    padded = known_multiple(padded, VECTOR)
    split_stride = tl.cast(width // channels, INDEX) * padded
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        offs_out = block_of(pick_tile(trip, n_tiles, False, INDEX), BLOCK_OUT, True)
        offs = offs_out // channels * padded + offs_out % channels
        acc = tl.zeros([BLOCK_SPLITS, BLOCK_OUT], tl.float32)
        for step in range(tl.cdiv(n_splits, BLOCK_SPLITS)):
            splits = block_of(step, BLOCK_SPLITS, False)
            acc += masked_load(
                partials_ptr,
                splits * split_stride + offs,
                (splits < n_splits) & (offs_out < width),
                ANY_MASKS,
            )
        filters, tap, channel = unravel(offs_out, taps, channels)
        out_offs = filters * filter_stride + tap * tap_stride + channel * channel_stride
        tl.store(out_ptr + out_offs, tl.sum(acc, 0, keep_dims=True), offs_out < width)


def plan_split_k(
    chain: Chain, shape: Sequence[int], *, n_steps: int, n_tiles: int, programs: int
) -> tuple[str, int, int]:
    """Splits the K steps of each of `n_tiles` tiles, so that one wave keeps this many `programs` busy.

    Returns the name of the fp32 partials, [splits, *shape], the number of splits, and the steps in each.
    """
    steps_per_split = max(_MIN_STEPS, ceil_div(n_steps, max(1, programs // n_tiles)))
    n_splits = ceil_div(n_steps, steps_per_split)
    return chain.scratch(TensorInfo.dense([n_splits, *shape], torch.float32)), n_splits, steps_per_split


def add_weight_reduction(chain: Chain, partials: str) -> None:
    dweight = chain.info("dweight")
    filter_stride, channel_stride, _, tap_stride = dweight.strides
    add_reduction(chain, partials, "dweight", dweight.shape[1], (filter_stride, tap_stride, channel_stride))


def add_reduction(chain: Chain, partials: str, name: str, channels: int, strides: Sequence[int]) -> None:
    """Reduces the partials into a gradient that has these filter, tap and channel strides."""
    n_splits, filters, taps, padded = chain.info(partials).shape
    width, elements = filters * taps * channels, copy_tile_elements(chain.launch, _MAX_ELEMENTS)
    block_splits = min(4 if n_splits <= 8 else 16 if n_splits <= 64 else 128, elements // 16)
    chain.add(
        reduce_split_k,
        ceil_div(width, elements // block_splits),
        [partials, name],
        n_splits=n_splits,
        width=width,
        taps=taps,
        padded=padded,
        channels=channels,
        **dict(zip(("filter_stride", "tap_stride", "channel_stride"), strides, strict=True)),
        VECTOR=gcd(4, channels, padded),
        BLOCK_SPLITS=block_splits,
        BLOCK_OUT=elements // block_splits,
    )
