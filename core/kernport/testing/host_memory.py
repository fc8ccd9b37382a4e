"""A PrivateUse1 device type in Python, whose memory is the host's. It uses torch's private API."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernport.errors import KernportError
from kernport.testing.python_autograd import device_guard, repair_engine

CPU, CPU_KEY = torch.device("cpu"), torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_UNNAMED = "privateuseone"
_BEFORE_TORCHS_OWN = 19
_CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


class DeviceModule:
    """`torch.<device type>`. The device has no generator of its own, so its random state is the CPU's."""

    def is_available(self) -> bool:
        return True

    def is_initialized(self) -> bool:
        return True

    def _is_in_bad_fork(self) -> bool:
        return False

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def device(self, index: object) -> AbstractContextManager[None]:
        return nullcontext()

    def synchronize(self, device: object = None) -> None:
        pass

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    def manual_seed_all(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    manual_seed = manual_seed_all

    def get_rng_state(self, device: object = None) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: Tensor, device: object = None) -> None:
        torch.set_rng_state(state)


def register_device_type(name: str, module: DeviceModule) -> None:
    """Once a process, and for good."""
    if not hasattr(torch._C, "_acc"):
        raise KernportError(f"a device written in Python needs torch 2.10 or later, not {torch.__version__}")
    if (taken := torch._C._get_privateuse1_backend_name()) != _UNNAMED or hasattr(torch, _UNNAMED):
        raise KernportError(f"torch has one PrivateUse1 device type a process, and {taken!r} has taken it")
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    _setup_privateuseone_for_python_backend(name, module, device_guard=device_guard())
    # Python cannot register an allocator, and `torch.accelerator.empty_cache()` would fail for want of one.
    vars(torch._C)["_accelerator_isAllocatorInitialized"] = lambda: False
    with torch.inference_mode(False):
        repair_engine(torch._C._acc.create_empty_tensor((0,), torch.float32))

    def restore(storage: Any, location: str) -> Any:
        return _shared(storage.clone(), torch.device(name, 0)) if location.split(":")[0] == name else None

    torch.serialization.register_package(_BEFORE_TORCHS_OWN, lambda storage: None, restore)


def on_host(tensor: Tensor) -> Tensor:
    """A CPU tensor over the same memory."""
    if tensor.is_cpu:
        return tensor
    return _over(torch.empty(0, dtype=tensor.dtype, device=CPU), tensor)


def on_device(tensor: Tensor) -> Tensor:
    """A tensor of the device over a CPU tensor's memory."""
    return _over(torch._C._acc.create_empty_tensor((0,), tensor.dtype), tensor)


def resized(storage: Any, size: int) -> Any:
    """With its bytes kept. It is the same storage, so that views follow, where torch can swap its memory."""
    memory = torch.full((size,), 0xFF, dtype=torch.uint8, device=CPU).untyped_storage()  # NaN, as a float
    ctypes.memmove(memory.data_ptr(), storage.data_ptr(), min(size, storage.nbytes()))
    if not _CAN_SWAP:
        return _shared(memory, storage.device)
    for replacement in (torch.UntypedStorage(0, device=CPU), memory):  # torch swaps only with an empty one
        storage._swap_data_ptr_(_shared(replacement, storage.device))
    return _owning(storage, memory)


def _shared(memory: torch.UntypedStorage, device: torch.device) -> Any:
    address, size = memory.data_ptr(), memory.nbytes()
    return _owning(torch._C._construct_storage_from_data_pointer(address, device, size), memory)


def _owning(storage: Any, memory: torch.UntypedStorage) -> Any:
    """Torch keeps a storage's Python object, and so its attributes, for as long as a tensor uses it."""
    storage.owner, device = memory, storage.device
    if device != CPU:  # torch's own methods need an allocator, which Python cannot register
        storage.clone = lambda: _shared(memory.clone(), device)
        if _CAN_SWAP:
            storage.resize_ = partial(lambda itself, size: resized(itself(), size), weakref.ref(storage))
    return storage


def _over(blank: Tensor, tensor: Tensor) -> Tensor:
    shared = _shared(tensor.untyped_storage(), blank.device)
    return set_storage(blank, shared, int(tensor.storage_offset()), tensor.shape, tensor.stride())


def set_storage(
    tensor: Tensor, storage: torch.UntypedStorage, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> Tensor:
    set_: Callable[..., Tensor] = torch.ops.aten.set_.source_Storage_storage_offset.redispatch
    return set_(CPU_KEY, tensor, storage, offset, shape, strides)
