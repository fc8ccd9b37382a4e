"""A pooling call in its kernels' terms: images of four dims, and the windows along each side."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kernport.records import Problem, TensorInfo

POSITIONS = 256
"""How many pixels of a window one byte tells apart."""
# Up to here, a window's bounds fit 32 bits wherever the image's offsets do.
_LONGEST = 2**28

Pair = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Side:
    """`count` windows over `size` pixels. Adaptive ones have no extent and no stride."""

    size: int
    count: int
    extent: int | None
    stride: int | None
    padding: int = 0
    dilation: int = 1

    @property
    def is_whole(self) -> bool:
        return self.count == 1 and self.extent == self.size and not self.padding and self.dilation == 1

    def counted(self, counts_padding: bool) -> int | None:
        """This side's factor in an average's divisor, if it is the same for all windows."""
        if not (self.extent and self.stride) or (self.padding and not counts_padding):
            return None
        overhangs = (self.count - 1) * self.stride + self.extent > self.size + 2 * self.padding
        return None if overhangs else self.extent


def fixed_sides(
    shape: Sequence[int], kernel_size: Pair, stride: Pair, padding: Pair, dilation: Pair, ceil_mode: bool
) -> list[Side] | None:
    """None for arguments that PyTorch rejects, or that are too large for the kernels."""
    sides = []
    for size, taps, step, pad, gap in zip(shape[-2:], kernel_size, stride, padding, dilation, strict=True):
        extent = (taps - 1) * gap + 1
        if min(taps, step, gap) < 1 or not 0 <= pad <= taps // 2 or max(extent, step, gap) >= _LONGEST:
            return None
        count = (size + 2 * pad - extent + (step - 1 if ceil_mode else 0)) // step + 1
        if ceil_mode and (count - 1) * step >= size + pad:  # the last window would start in the padding
            count -= 1
        if count < 1:
            return None
        sides.append(Side(size=size, count=count, extent=extent, stride=step, padding=pad, dilation=gap))
    return sides


def adaptive_sides(shape: Sequence[int], output_size: Pair) -> list[Side] | None:
    if min(output_size) < 1:
        return None
    extents = [
        None if size % count else size // count for size, count in zip(shape[-2:], output_size, strict=True)
    ]
    return [
        Side(size=size, count=count, extent=extent, stride=extent)
        for size, count, extent in zip(shape[-2:], output_size, extents, strict=True)
    ]


def is_image(shape: Sequence[int]) -> bool:
    return len(shape) in (3, 4) and min(shape[-3:]) > 0


def dense_image(shape: Sequence[int], dtype: torch.dtype, channels_last: bool) -> TensorInfo:
    return TensorInfo.dense(shape, dtype, (0, 2, 3, 1) if channels_last else ())


def pooled_shape(shape: Sequence[int], sides: Sequence[Side]) -> tuple[int, ...]:
    return (*shape[:-2], *(side.count for side in sides))


def check_pooled(shape: Sequence[int], sides: Sequence[Side], **tensors: Tensor) -> None:
    """ATen's backward ops take these from any caller."""
    expected = pooled_shape(shape, sides)
    for name, tensor in tensors.items():
        if tensor.shape != expected:
            raise RuntimeError(f"Expected {name} of shape {list(expected)}, but got {list(tensor.shape)}")


def pool_problem(
    inputs: Mapping[str, Tensor | None], outputs: Mapping[str, TensorInfo | None], sides: Sequence[Side],
    channels_last: bool, *, is_max: bool = False, counts_padding: bool = False, divisor: int | None = None,
) -> Problem:  # fmt: skip
    given = {name: None if tensor is None else TensorInfo.of(tensor) for name, tensor in inputs.items()}
    tensors = {name: info and _batched(info) for name, info in (given | dict(outputs)).items()}
    name = "x" if "x" in tensors else "dx"
    image, (rows, cols) = tensors[name], sides
    assert image
    if not (is_max or divisor):
        factors = [side.counted(counts_padding) for side in sides]
        divisor = math.prod(factor or 0 for factor in factors) or None
    pitch = cols.extent if tensors.get("positions") else cols.size
    sizes = dict(zip(("images", "channels", "height", "width"), image.shape, strict=True))
    *_, h_stride, w_stride = image.strides
    if rows.is_whole and cols.is_whole and h_stride == cols.size * w_stride:  # as one row, it pads no lanes
        pixels = rows.size * cols.size
        tensors[name] = replace(image, shape=(*image.shape[:2], 1, pixels))
        sides = [Side(size=size, count=1, extent=size, stride=size) for size in (1, pixels)]
    scalars: dict[str, Any] = {
        "windows": tuple(dict(vars(side)) for side in sides),
        "channels_last": channels_last and sizes["channels"] > 1,  # with one, the two layouts are the same
        "is_max": is_max,
        "pitch": pitch,
        "counts_padding": counts_padding,
        "divisor": divisor,
    }
    return Problem(sizes=sizes, tensors=tensors, outputs=tuple(outputs.values()), scalars=scalars)


def _batched(info: TensorInfo) -> TensorInfo:
    return replace(info, shape=(1, *info.shape), strides=(0, *info.strides)) if len(info.shape) == 3 else info
