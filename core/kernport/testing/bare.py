"""A torch device with no operator library. It has only the ATen kernels that a new chip starts with."""

import ctypes
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernport.backends import caches, discovery
from kernport.backends.ownership import Ownership
from kernport.errors import KernportError
from kernport.launch.allocation import poison_for
from kernport.records import TensorInfo
from kernport.testing.host_memory import (
    CPU,
    CPU_KEY,
    DeviceModule,
    on_device,
    on_host,
    register_device_type,
    resized,
    set_storage,
)

aten = torch.ops.aten
# The CPU's kernels for these touch only a tensor's metadata.
_VIEWS = (
    aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default,
    aten.view_as_real.default, aten.view_as_complex.default, aten.is_set_to.default,
    aten.set_.source_Storage, aten.set_.source_Storage_storage_offset, aten.set_.source_Tensor,
)  # fmt: skip
_libraries: list[torch.library.Library] = []


def bare_device(name: str, *, device_type: str | None = None) -> torch.device:
    """A device that only allocates, makes views and copies contiguous bytes, with a known device's profile.

    That device's plugin owns it, and its kernels run in the simulator. It takes torch's one PrivateUse1 slot
    for the rest of the process, as `device_type` or else "bare", so a later call changes only the profile.
    """
    with caches.lock:
        owner, profile = discovery.find_known_device(name)
        if device_type == profile.device_type:  # it stands in for that very chip, so the two must agree
            runtime = Ownership.of(owner, profile, simulated=False).runtime()
            if runtime.has_operator_library:
                raise KernportError(
                    f"the backend {owner.name} says that {device_type!r} has an operator library; "
                    "if it has none, give it a Runtime with has_operator_library = False"
                )
        if not _libraries:
            register_device_type(device_type or "bare", DeviceModule())
            _register_kernels()
        registered = torch._C._get_privateuse1_backend_name()
        if device_type not in (None, registered):
            raise KernportError(f"the bare device is named {registered!r} for the rest of this process")
        if discovery.bare_devices.get(registered) != name:
            discovery.bare_devices[registered] = name
            caches.clear()
    return torch.device(registered, 0)


def _register_kernels() -> None:
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    kernels = {
        aten.empty.memory_format: _empty,
        aten.empty_strided.default: _empty_strided,
        aten.resize_.default: _resize,
        aten._copy_from.default: _copy,
        aten._local_scalar_dense.default: lambda tensor: on_host(tensor).item(),
        **{view: partial(view.redispatch, CPU_KEY) for view in _VIEWS},
    }
    for op, kernel in kernels.items():
        library.impl(op, kernel, "PrivateUse1")
    # Without this, `module.to` makes new parameters, which unties tied weights.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("_has_compatible_shallow_copy_type", _are_both_dense, key)


def _are_both_dense(first: Tensor, second: Tensor) -> bool:
    return all(x.layout == torch.strided and not (x.is_meta or x.is_nested) for x in (first, second))


def _empty(size: Sequence[int], dtype: Any = None, memory_format: Any = None, **_: Any) -> Tensor:
    return _poisoned(torch.empty(size, dtype=dtype, memory_format=memory_format, device=CPU))


def _empty_strided(size: Sequence[int], stride: Sequence[int], dtype: Any = None, **_: Any) -> Tensor:
    return _poisoned(torch.empty_strided(size, stride, dtype=dtype, device=CPU))


def _poisoned(fresh: Tensor) -> Tensor:
    fresh.as_strided((TensorInfo.of(fresh).span,), (1,)).fill_(poison_for(fresh.dtype))
    return on_device(fresh)


def _resize(tensor: Tensor, size: Sequence[int], memory_format: Any = None) -> Tensor:
    if list(tensor.shape) == list(size) and memory_format is None:
        return tensor
    layout = torch.empty(size, dtype=tensor.dtype, memory_format=memory_format, device="meta")
    storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
    if layout.numel() and (needed := (offset + layout.numel()) * tensor.element_size()) > storage.nbytes():
        storage = resized(storage, needed)
    return set_storage(tensor, storage, offset, layout.shape, layout.stride())


def _copy(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    def kind(tensor: Tensor) -> object:
        return tensor.dtype, tensor.numel(), tensor.is_neg(), tensor.is_conj()

    if not target.numel():
        return target
    if kind(source) != kind(target) or not (source.is_contiguous() and target.is_contiguous()):
        first, second = (f"{x.dtype} {tuple(x.shape)} with strides {x.stride()}" for x in (source, target))
        raise NotImplementedError(
            f"a bare device copies only contiguous bytes of one dtype, not {first} to {second}; "
            "kernport.enable() serves other copies"
        )
    ctypes.memmove(target.data_ptr(), source.data_ptr(), target.nbytes)
    return target
