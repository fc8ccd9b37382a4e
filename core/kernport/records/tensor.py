from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

ALIGNMENT_BYTES = 16
# Half the range, so that a tile which overhangs the end does not wrap either.
_INT32_SPAN = 2**30


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    """All that a plan may depend on in a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool = True
    """Whether the first element's address is a multiple of 16 bytes."""

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorInfo:
        aligned = tensor.data_ptr() % ALIGNMENT_BYTES == 0
        return cls(shape=tuple(tensor.shape), strides=tensor.stride(), dtype=tensor.dtype, aligned=aligned)

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] = ()) -> TensorInfo:
        """A fresh tensor. It is contiguous, unless `order` lists its dims, the outermost in memory first."""
        order = list(order or range(len(shape)))
        inner = (order[order.index(dim) + 1 :] for dim in range(len(shape)))
        strides = tuple(math.prod(shape[dim] for dim in dims) for dims in inner)
        return cls(shape=tuple(shape), strides=strides, dtype=dtype)

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def transposed(self) -> TensorInfo:
        """With the last two dims swapped."""
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    @property
    def needs_int64(self) -> bool:
        """Whether 32 bits are too few for an offset or the element count."""
        return max(self.span, math.prod(self.shape)) >= _INT32_SPAN

    def empty(self, device: torch.device | str) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


@dataclass(frozen=True, kw_only=True)
class Descriptor(TensorInfo):
    """A tensor that a kernel gets as a tensor descriptor, for TMA loads and stores. It needs Triton 3.6.

    Its shape and strides may be any view that starts at the tensor's first element.
    """

    block: tuple[int, ...]
    """The shape of one load or store."""
    for_gluon: bool = False
    """Whether the kernel is in Gluon. Its descriptor then has the default layout in shared memory."""

    @staticmethod
    def can_describe(view: TensorInfo) -> bool:
        *outer, last = view.strides
        steps = [stride * view.dtype.itemsize for stride in outer]
        is_aligned = view.aligned and all(0 < step < 2**40 and step % ALIGNMENT_BYTES == 0 for step in steps)
        return last == 1 and is_aligned and len(view.shape) <= 5 and max(view.shape) < 2**31

    @classmethod
    def over(cls, view: TensorInfo, *block: int) -> Descriptor:
        return cls(shape=view.shape, strides=view.strides, dtype=view.dtype, block=block)


@dataclass(frozen=True, kw_only=True)
class Table(TensorInfo):
    """A vector of int64 that a runner gives as a sequence: of integers, or of tensors for their addresses."""

    pointee: TensorInfo | None
    """The dtype and the alignment that those tensors share."""

    @classmethod
    def over(cls, length: int, pointee: TensorInfo | None = None) -> Table:
        return cls(shape=(length,), strides=(1,), dtype=torch.int64, pointee=pointee)
