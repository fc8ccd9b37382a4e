"""What a traced `describe` gets in place of a tensor: its metadata, with symbols among the sizes."""

from __future__ import annotations

import math
from typing import Any, NoReturn

import torch

from kernport.symbolic.trace import Untraceable

# All calls that share a trace agree in these.
_STATIC = frozenset({
    "data_ptr", "device", "dim", "dtype", "element_size", "is_complex", "is_cpu", "is_cuda",
    "is_floating_point", "is_meta", "itemsize", "layout", "ndim",
})  # fmt: skip


class Shape(tuple[Any, ...]):
    """`torch.Size`, which would pin its sizes."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Shape(found) if isinstance(index, slice) else found

    def numel(self) -> Any:
        return math.prod(self)


class SymbolicTensor:
    """Anything but a question about its layout ends the trace."""

    def __init__(self, example: torch.Tensor, shape: tuple[Any, ...], strides: tuple[Any, ...]) -> None:
        self._example, self.shape, self._strides = example, Shape(shape), strides

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Tensor  # for `isinstance`

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def stride(self, dim: int | None = None) -> Any:
        return self._strides if dim is None else self._strides[dim]

    def numel(self) -> Any:
        return self.shape.numel()

    def __len__(self) -> Any:
        return self.shape[0]

    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        dims = list(range(len(self.shape)))
        if memory_format == torch.channels_last:
            if len(dims) != 4:
                return False
            dims = [0, 2, 3, 1]
        elif memory_format != torch.contiguous_format:
            raise Untraceable(f"is_contiguous({memory_format})")
        elif self.numel() == 0:
            return True
        expected = 1
        for dim in reversed(dims):
            if self._strides[dim] != expected and self.shape[dim] != 1:
                return False
            expected *= self.shape[dim]
        return True

    def __getattr__(self, name: str) -> Any:
        if name not in _STATIC:
            raise Untraceable(f"Tensor.{name}")
        return getattr(self._example, name)

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise Untraceable(str(function))
