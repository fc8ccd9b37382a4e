"""Copies a tensor of any strides into the dense layout that a kernel reads.

A tap shifts a planar image by single elements, which rules out wide and asynchronous loads. With the channels
last it shifts whole vectors, and that repays the copy several times over.
"""

import math
from dataclasses import dataclass, replace

import triton
import triton.language as tl

from kernport.kernels.chains import Chain
from kernport.kernels.convolution.addressing import (
    block_of,
    channel_offsets,
    load_where,
    pixel_offsets,
    plane_of,
    unravel,
)
from kernport.kernels.dots import nearest_tf32
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.records import Launch, TensorInfo
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, next_power_of_two

__all__ = ["Operand"]

_VECTOR_BYTES = 16
_MOST_ELEMENTS = 8192
_MOST_CHANNELS = 64
# With its addresses and masks, which a scratchpad keeps as tiles.
_BYTES_AN_ELEMENT = 56
_SIZES = ["n_tiles", "n_images", "n_groups", "channels", "padded", "height", "width"]
_STRIDES = ["image_stride", "group_stride", "channel_stride", "row_stride", "col_stride"]


@triton.jit(do_not_specialize=[*_SIZES, *_STRIDES])
def pack(
    source_ptr: tl.tensor, packed_ptr: tl.tensor, n_tiles: tl.tensor, n_images: tl.tensor,
    n_groups: tl.tensor, channels: tl.tensor, padded: tl.tensor, height: tl.tensor, width: tl.tensor,
    image_stride: tl.tensor, group_stride: tl.tensor, channel_stride: tl.tensor,
    row_stride: tl.tensor, col_stride: tl.tensor,
    PLANAR: tl.constexpr, ALONG_PIXELS: tl.constexpr, TF32: tl.constexpr,
    SOURCE_VECTOR: tl.constexpr, PLANE_VECTOR: tl.constexpr, DEPTH_VECTOR: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
    ANY_MASKS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Zeros bring a group's channels up to `padded`. A `SOURCE_VECTOR` is of pixels or of channels."""
    plane = plane_of(height, width, PLANE_VECTOR, INDEX)
    depth = known_multiple(n_groups * padded, DEPTH_VECTOR)
    across = tl.cdiv(depth, BLOCK_CHANNELS)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        pixels = block_of(tile // across, BLOCK_PIXELS, False)
        slots = block_of(tile % across, BLOCK_CHANNELS, True)
        images, rows, cols = unravel(pixels, height, width)
        pixels_at = images * image_stride + rows * row_stride + cols * col_stride
        slots_at = slots // padded * group_stride + slots % padded * channel_stride
        mask = (pixels < n_images * plane) & (slots < depth)
        filled = mask & (slots % padded < channels)
        if SOURCE_VECTOR == 1:
            at = pixels_at + slots_at
        elif ALONG_PIXELS:
            at = known_multiple(pixels // plane * image_stride + slots_at, SOURCE_VECTOR) + pixels % plane
        else:
            at, filled = known_multiple(pixels_at, SOURCE_VECTOR) + slots, mask
        values = load_where(source_ptr, at, filled, ANY_MASKS)
        to = pixel_offsets(pixels, plane, depth, PLANAR) + channel_offsets(slots, plane, PLANAR)
        tl.store(packed_ptr + to, nearest_tf32(values) if TF32 else values, mask)


@dataclass(frozen=True, kw_only=True)
class Operand:
    """Dense and aligned images among a chain's tensors."""

    name: str
    planar: bool
    """Whether they lie as NCHW, and not with their channels last."""
    channels: int
    """A group's, padding included."""
    is_rounded: bool = False
    """To TF32."""


def plain_tile(launch: Launch, most: int) -> int:
    """The elements in the tile of a launch that only moves or adds."""
    return clamp_to_power_of_two(launch.profile.budget_bytes // _BYTES_AN_ELEMENT, 256, most)


def vector_of(info: TensorInfo, run: int) -> int:
    """The elements that one access can move, where runs of this length start aligned."""
    return math.gcd(_VECTOR_BYTES // info.dtype.itemsize, run)


def grouped(info: TensorInfo, groups: int, dim: int = 1) -> TensorInfo:
    """With `dim` split into the groups and each one's share."""
    size, stride = info.shape[dim] // groups, info.strides[dim]
    shape = *info.shape[:dim], groups, size, *info.shape[dim + 1 :]
    return replace(info, shape=shape, strides=(*info.strides[:dim], size * stride, *info.strides[dim:]))


def permuted(info: TensorInfo, *dims: int) -> TensorInfo:
    shape, strides = (tuple(values[dim] for dim in dims) for values in (info.shape, info.strides))
    return replace(info, shape=shape, strides=strides)


def is_dense(view: TensorInfo, planar: bool) -> bool:
    """For a view as [images, groups, channels, rows, columns]."""
    ordered = view if planar else permuted(view, 0, 3, 4, 1, 2)
    wanted = TensorInfo.dense(ordered.shape, view.dtype).strides
    steps = zip(ordered.shape, ordered.strides, wanted, strict=True)
    return view.aligned and all(size == 1 or found == dense for size, found, dense in steps)


def packed(
    chain: Chain, name: str, view: TensorInfo, *, planar: bool = False, padded: int = 0, rounded: bool = False
) -> Operand:
    """The tensor itself if it will do, or else a copy."""
    operand = Operand(name=name, planar=planar, channels=padded or view.shape[2], is_rounded=rounded)
    if operand.channels == view.shape[2] and is_dense(view, planar) and not rounded:
        return operand
    layout = TensorInfo.dense([math.prod(view.shape) // view.shape[2] * operand.channels], view.dtype)
    operand = replace(operand, name=chain.scratch(layout))
    add_copy(chain, name, view, operand)
    return operand


def add_copy(chain: Chain, source: str, view: TensorInfo, to: Operand) -> None:
    images, groups, channels, height, width = view.shape
    depth, plane = groups * to.channels, height * width
    strides = [stride * (size > 1) for size, stride in zip(view.shape, view.strides, strict=True)]
    image_stride, group_stride, channel_stride, row_stride, col_stride = strides
    next_slot = channel_stride or group_stride
    along_pixels = not next_slot or (col_stride or row_stride or image_stride) < next_slot
    if along_pixels:
        has_runs = (row_stride, col_stride) == (width * (height > 1), int(width > 1))
        run = math.gcd(plane, image_stride, group_stride, channel_stride)
    else:
        has_runs = (group_stride, channel_stride) == (to.channels * (groups > 1), int(channels > 1))
        run = math.gcd(depth, image_stride, row_stride, col_stride) if channels == to.channels else 1
    vector = vector_of(view, run) if has_runs and view.aligned else 1
    elements = plain_tile(chain.launch, _MOST_ELEMENTS if vector > 1 else _MOST_ELEMENTS // 2) // (
        1 + to.planar
    )
    block_channels = min(next_power_of_two(depth), _MOST_CHANNELS)
    block_pixels = elements // block_channels
    chain.add(
        pack,
        ceil_div(images * plane, block_pixels) * ceil_div(depth, block_channels),
        [source, to.name],
        **dict(zip(_SIZES[1:], (images, groups, channels, to.channels, height, width), strict=True)),
        **dict(zip(_STRIDES, strides, strict=True)),
        PLANAR=to.planar,
        ALONG_PIXELS=along_pixels,
        TF32=to.is_rounded,
        SOURCE_VECTOR=vector,
        PLANE_VECTOR=vector_of(view, plane) if to.planar else vector if along_pixels else 1,
        DEPTH_VECTOR=vector_of(view, depth) if not to.planar else 1 if along_pixels else vector,
        BLOCK_PIXELS=block_pixels,
        BLOCK_CHANNELS=block_channels,
    )
