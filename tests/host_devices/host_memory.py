"""A real device type in torch, whose memory is the host's. ATen's ops run on CPU tensors that share it.

Registering it cannot be undone, so only subprocesses have this folder on their path.
"""

from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend
from triton.runtime.jit import JITFunction

from kernport.runtime.interpreter import interpret

CPU, CPU_KEY = torch.device("cpu"), torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
aten_calls, launches = [], []
_memory = []  # never freed, because the device's storages do not own it
_libraries = []


class Module(_DummyBackendModule):
    guards = 0

    @contextmanager
    def device(self, index):
        assert index == 0
        self.guards += 1
        yield
        self.guards -= 1

    def synchronize(self, device=None):
        pass


class Compiled:
    def __getitem__(self, grid):
        return None


def register(name, properties, compile):
    """`compile(scalars, options)` stands for the vendor's Triton, and raises what that would."""
    module = Module()
    module.get_device_properties = properties
    _setup_privateuseone_for_python_backend(name, module)
    _libraries.extend(torch.library.Library(namespace, "IMPL") for namespace in ("_", "aten"))
    _libraries[0].fallback(_run_on_host, "PrivateUse1")
    _libraries[1].impl("_copy_from", _copy, "PrivateUse1")

    def run(function, *tensors, grid, warmup, **options):
        scalars = {parameter: options.pop(parameter) for parameter in function.arg_names[len(tensors) :]}
        assert module.guards
        assert {tensor.device.type for tensor in tensors if tensor is not None} == {name}
        compile(scalars, options)
        if not warmup:
            launches.append({"function": function.__name__, "grid": grid, **scalars, **options})
            interpret(function, grid, [*map(on_host, tensors), *scalars.values()])
        return Compiled()

    JITFunction.run = run


def _reinterpreted(tensor, device):
    storage = tensor.untyped_storage()
    shared = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    if device != CPU:
        blank = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    else:
        blank = torch.empty(0, dtype=tensor.dtype)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(CPU_KEY, blank, shared, *layout)


def on_host(value):
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        return _reinterpreted(value, CPU)
    return CPU if isinstance(value, torch.device) else value


def _on_device(value):
    if not isinstance(value, torch.Tensor):
        return value
    _memory.append(value)
    return _reinterpreted(value, torch.device(torch._C._get_privateuse1_backend_name(), 0))


def _run_on_host(op, *args, **kwargs):
    aten_calls.append(op._schema.name)
    result = op(*tree_map(on_host, args), **tree_map(on_host, kwargs))
    return args[0] if op._schema.name.endswith("_") else tree_map(_on_device, result)


def _copy(source, target, non_blocking=False):
    on_host(target).copy_(on_host(source))
    return target
