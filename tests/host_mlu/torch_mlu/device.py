"""`torch.mlu`, and tensors on it. ATen's ops run on CPU tensors that share their memory."""

import os
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

ISA = int(os.environ.get("HOST_MLU_ISA", 592))
aten_calls = []


class Module(_DummyBackendModule):
    guards = 0

    @contextmanager
    def device(self, index):
        assert index == 0
        self.guards += 1
        yield
        self.guards -= 1

    def get_device_properties(self, index):
        return SimpleNamespace(name=f"Host MLU{ISA}", major=ISA // 100)

    def synchronize(self, device=None):
        pass


_setup_privateuseone_for_python_backend("mlu", Module())
MLU = torch.device("mlu", 0)
CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_memory = []  # never freed, because the device's storages do not own it


def _reinterpreted(tensor, device):
    storage = tensor.untyped_storage()
    shared = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    if device == MLU:
        blank = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    else:
        blank = torch.empty(0, dtype=tensor.dtype)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(CPU_KEY, blank, shared, *layout)


def on_host(value):
    if isinstance(value, torch.Tensor) and value.device.type == "mlu":
        return _reinterpreted(value, torch.device("cpu"))
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _on_device(value):
    if not isinstance(value, torch.Tensor):
        return value
    _memory.append(value)
    return _reinterpreted(value, MLU)


def _run_on_host(op, *args, **kwargs):
    aten_calls.append(op._schema.name)
    result = op(*tree_map(on_host, args), **tree_map(on_host, kwargs))
    return args[0] if op._schema.name.endswith("_") else tree_map(_on_device, result)


def _copy(source, target, non_blocking=False):
    on_host(target).copy_(on_host(source))
    return target


_fallback = torch.library.Library("_", "IMPL")
_fallback.fallback(_run_on_host, "PrivateUse1")
_aten = torch.library.Library("aten", "IMPL")
_aten.impl("_copy_from", _copy, "PrivateUse1")
