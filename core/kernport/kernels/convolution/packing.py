"""Packing: copies a tensor of any strides into the dense layout that a kernel reads.

A tap shifts an NCHW image by single elements, which rules out vectorized and asynchronous loads. In
channels-last it shifts whole vectors, which repays the copy several times over.
"""

import math
from dataclasses import dataclass, replace

import triton
import triton.language as tl

from kernport.kernels.chains import Chain
from kernport.kernels.convolution.addressing import (
    block_of,
    channel_offsets,
    count_pixels,
    masked_load,
    pixel_offsets,
    unravel,
)
from kernport.kernels.dots import nearest_tf32
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.records import Launch, TensorInfo
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, gcd, next_power_of_two

_VECTOR_BYTES = 16
_MAX_ELEMENTS = 8192
_MAX_CHANNELS = 64
# Including its addresses and masks, which a scratchpad keeps as tiles.
_BYTES_PER_ELEMENT = 56
_SIZES = ["n_tiles", "n_images", "n_groups", "channels", "padded", "height", "width"]
_STRIDES = ["image_stride", "group_stride", "channel_stride", "row_stride", "col_stride"]


@triton.jit(do_not_specialize=[*_SIZES, *_STRIDES])
def pack(
    source_ptr: tl.tensor, packed_ptr: tl.tensor, n_tiles: tl.tensor, n_images: tl.tensor,
    n_groups: tl.tensor, channels: tl.tensor, padded: tl.tensor, height: tl.tensor, width: tl.tensor,
    image_stride: tl.tensor, group_stride: tl.tensor, channel_stride: tl.tensor,
    row_stride: tl.tensor, col_stride: tl.tensor,
    NCHW: tl.constexpr, ALONG_PIXELS: tl.constexpr, TF32: tl.constexpr,
    SOURCE_VECTOR: tl.constexpr, HW_VECTOR: tl.constexpr, CHANNEL_VECTOR: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
    ANY_MASKS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Zero-pads each group's channels to `padded`. `SOURCE_VECTOR` runs along pixels or along channels."""
    hw = count_pixels(height, width, HW_VECTOR, INDEX)
    all_channels = known_multiple(n_groups * padded, CHANNEL_VECTOR)
    channel_blocks = tl.cdiv(all_channels, BLOCK_CHANNELS)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        pixels = block_of(tile // channel_blocks, BLOCK_PIXELS, False)
        offs_c = block_of(tile % channel_blocks, BLOCK_CHANNELS, True)
        images, rows, cols = unravel(pixels, height, width)
        pixel_offs = images * image_stride + rows * row_stride + cols * col_stride
        channel_offs = offs_c // padded * group_stride + offs_c % padded * channel_stride
        mask = (pixels < n_images * hw) & (offs_c < all_channels)
        filled = mask & (offs_c % padded < channels)
        if SOURCE_VECTOR == 1:
            offs = pixel_offs + channel_offs
        elif ALONG_PIXELS:
            offs = known_multiple(pixels // hw * image_stride + channel_offs, SOURCE_VECTOR) + pixels % hw
        else:
            offs, filled = known_multiple(pixel_offs, SOURCE_VECTOR) + offs_c, mask
        values = masked_load(source_ptr, offs, filled, ANY_MASKS)
        packed_offs = pixel_offsets(pixels, hw, all_channels, NCHW) + channel_offsets(offs_c, hw, NCHW)
        tl.store(packed_ptr + packed_offs, nearest_tf32(values) if TF32 else values, mask)


@dataclass(frozen=True, kw_only=True)
class Operand:
    """Dense and aligned images among a chain's tensors."""

    name: str
    nchw: bool
    """Otherwise they are channels-last."""
    channels: int
    """Per group, including padding."""
    is_rounded: bool = False
    """Whether packing has rounded them to TF32."""


def copy_tile_elements(launch: Launch, limit: int) -> int:
    """The tile size of a launch that only copies or sums."""
    return clamp_to_power_of_two(launch.profile.budget_bytes // _BYTES_PER_ELEMENT, 256, limit)


def vector_width(info: TensorInfo, run: int) -> int:
    """The elements per vectorized access, for aligned contiguous runs of this length."""
    return gcd(_VECTOR_BYTES // info.dtype.itemsize, run)


def grouped(info: TensorInfo, groups: int, dim: int = 1) -> TensorInfo:
    """The layout with `dim` split into [groups, size per group]."""
    size, stride = info.shape[dim] // groups, info.strides[dim]
    shape = *info.shape[:dim], groups, size, *info.shape[dim + 1 :]
    return replace(info, shape=shape, strides=(*info.strides[:dim], size * stride, *info.strides[dim:]))


def permuted(info: TensorInfo, *dims: int) -> TensorInfo:
    shape, strides = (tuple(values[dim] for dim in dims) for values in (info.shape, info.strides))
    return replace(info, shape=shape, strides=strides)


def is_dense(view: TensorInfo, nchw: bool) -> bool:
    """For a view as [images, groups, channels, rows, columns]."""
    ordered = view if nchw else permuted(view, 0, 3, 4, 1, 2)
    wanted = TensorInfo.dense(ordered.shape, view.dtype).strides
    steps = zip(ordered.shape, ordered.strides, wanted, strict=True)
    return view.aligned and all(size == 1 or found == dense for size, found, dense in steps)


def packed(
    chain: Chain, name: str, view: TensorInfo, *, nchw: bool = False, padded: int = 0, rounded: bool = False
) -> Operand:
    """The tensor itself if it already has this layout, or else a packed copy."""
    operand = Operand(name=name, nchw=nchw, channels=padded or view.shape[2], is_rounded=rounded)
    if operand.channels == view.shape[2] and is_dense(view, nchw) and not rounded:
        return operand
    layout = TensorInfo.dense([math.prod(view.shape) // view.shape[2] * operand.channels], view.dtype)
    operand = replace(operand, name=chain.scratch(layout))
    add_copy(chain, name, view, operand)
    return operand


def add_copy(chain: Chain, source: str, view: TensorInfo, target: Operand) -> None:
    images, groups, channels, height, width = view.shape
    all_channels, hw = groups * target.channels, height * width
    strides = [stride * (size > 1) for size, stride in zip(view.shape, view.strides, strict=True)]
    image_stride, group_stride, channel_stride, row_stride, col_stride = strides
    next_channel = channel_stride or group_stride
    along_pixels = not next_channel or (col_stride or row_stride or image_stride) < next_channel
    if along_pixels:
        is_contiguous = (row_stride, col_stride) == (width * (height > 1), int(width > 1))
        run = gcd(hw, image_stride, group_stride, channel_stride)
    else:
        is_contiguous = (group_stride, channel_stride) == (target.channels * (groups > 1), int(channels > 1))
        run = gcd(all_channels, image_stride, row_stride, col_stride) if channels == target.channels else 1
    vector = vector_width(view, run) if is_contiguous and view.aligned else 1
    limit = _MAX_ELEMENTS if vector > 1 else _MAX_ELEMENTS // 2
    elements = copy_tile_elements(chain.launch, limit) // (1 + target.nchw)
    block_channels = min(next_power_of_two(all_channels), _MAX_CHANNELS)
    block_pixels = elements // block_channels
    chain.add(
        pack,
        ceil_div(images * hw, block_pixels) * ceil_div(all_channels, block_channels),
        [source, target.name],
        n_images=images,
        n_groups=groups,
        channels=channels,
        padded=target.channels,
        height=height,
        width=width,
        **dict(zip(_STRIDES, strides, strict=True)),
        NCHW=target.nchw,
        ALONG_PIXELS=along_pixels,
        TF32=target.is_rounded,
        SOURCE_VECTOR=vector,
        HW_VECTOR=vector_width(view, hw) if target.nchw else vector if along_pixels else 1,
        CHANNEL_VECTOR=vector_width(view, all_channels) if not target.nchw else 1 if along_pixels else vector,
        BLOCK_PIXELS=block_pixels,
        BLOCK_CHANNELS=block_channels,
    )
