"""Moves a call between the host and a device that may only allocate and copy contiguous bytes."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from kernport.backends.device_runtime import has_operator_library
from kernport.integrations.aten import enable, is_enabled

HOST = torch.device("cpu")


def bare_device_among(values: Any) -> torch.device | None:
    """The device, if any of these tensors or devices is on one that has no operator library."""
    places = (value.device if isinstance(value, Tensor) else value for value in tree_leaves(values))
    return next((at for at in places if isinstance(at, torch.device) and not has_operator_library(at)), None)


def served(device: torch.device) -> AbstractContextManager[None]:
    """`enable()` where the device needs it: an op may copy, cast or fill around its kernels."""
    return nullcontext() if has_operator_library(device) or is_enabled() else enable()


class _Pair(NamedTuple):
    original: Tensor
    copy: Tensor


class Transfer:
    """Copies whole storages, so that strides, offsets, aliasing and the bytes around a tensor are kept."""

    def __init__(self, source: torch.device, target: torch.device, *, stays: Collection[int] = ()) -> None:
        """Tensors whose ids are in `stays` are not moved."""
        self._source, self._target, self._stays = source, target, stays
        self._storages: dict[int, _Pair] = {}
        self._tensors: dict[int, _Pair] = {}

    def __call__(self, values: Any) -> Any:
        return tree_map(self._moved, values)

    def _moved(self, value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == self._source.type:
            return self._target
        if (
            not isinstance(value, Tensor)
            or value.device.type != self._source.type
            or id(value) in self._stays
        ):
            return value
        if value.layout != torch.strided or value.is_nested:  # no such tensor exists on the device
            return value
        if id(value) not in self._tensors:
            self._tensors[id(value)] = _Pair(value, self._copy_of(value))
        return self._tensors[id(value)].copy

    def _copy_of(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage._cdata not in self._storages:
            memory = _over(storage, torch.uint8, 0, (storage.nbytes(),), (1,))
            copy = torch.empty(memory.shape, dtype=memory.dtype, device=self._target).copy_(memory)
            self._storages[storage._cdata] = _Pair(memory, copy)
        storage = self._storages[storage._cdata].copy.untyped_storage()
        moved = _over(storage, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())
        torch._C._set_neg(moved, tensor.is_neg())
        torch._C._set_conj(moved, tensor.is_conj())
        torch._C._autograd._unsafe_set_version_counter((moved,), (tensor._version,))
        return moved.requires_grad_(tensor.requires_grad)

    def write_back(self) -> None:
        """Does to the originals what has been done to the copies."""
        for original, copy in self._storages.values():
            original.copy_(copy)
        for original, copy in self._tensors.values():
            if copy._version != original._version:
                torch.autograd.graph.increment_version(original)


def _over(storage: torch.UntypedStorage, dtype: torch.dtype, *layout: Any) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)


def run_on(
    target: torch.device, source: torch.device, function: Callable[..., Any], *args: Any,
    stays: Collection[int] = (),
) -> Any:  # fmt: skip
    """Calls it on `target`. Its results, and what it wrote to its arguments, come back to `source`."""
    there = Transfer(source, target, stays=stays)
    results = function(*there(args))
    there.write_back()
    return Transfer(target, source)(results)
