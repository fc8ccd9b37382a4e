"""A real device type in torch, whose memory is the host's. ATen's ops run on CPU tensors that share it.

Registering it cannot be undone, so only subprocesses have this folder on their path.
"""

from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend
from triton.runtime.jit import JITFunction

from kernport.simulator.interpreter import interpret

CPU, CPU_KEY = torch.device("cpu"), torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
aten_calls, launches = [], []
_memory = []  # never freed, because the device's storages do not own it
_libraries = []
scrambled = {}
"""By address, the storages that are in an internal format. Only ATen's ops see through it."""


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


def register(name, properties, jit):
    """`jit(function, grid, arguments, options)` raises what the vendor's Triton would."""
    module = Module()
    module.get_device_properties = properties
    _setup_privateuseone_for_python_backend(name, module)
    _libraries.extend(torch.library.Library(namespace, "IMPL") for namespace in ("_", "aten"))
    _libraries[0].fallback(_run_on_host, "PrivateUse1")
    _libraries[1].impl("_copy_from", _copy, "PrivateUse1")

    def run(function, *values, grid, warmup, **options):
        values = [*values, *map(options.pop, function.arg_names[len(values) :])]
        arguments = dict(zip(function.arg_names, values, strict=True))
        scalars = {key: value for key, value in arguments.items() if not isinstance(value, torch.Tensor)}
        assert module.guards
        assert {value.device.type for value in values if isinstance(value, torch.Tensor)} == {name}
        jit(function, grid, arguments, options)
        if not warmup:
            launches.append({"function": function.__name__, "grid": grid, **scalars, **options})
            interpret(function, grid, list(map(on_host, values)))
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


def scramble(tensor):
    """It reverses the bytes of the tensor's storage."""
    memory = torch.empty(0, dtype=torch.uint8).set_(on_host(tensor).untyped_storage())
    scrambled[memory.data_ptr()] = memory.copy_(memory.flip(0))


@contextmanager
def _unscrambled():
    def reverse():
        for memory in scrambled.values():
            memory.numpy()[:] = memory.numpy()[::-1].copy()

    reverse()
    try:
        yield
    finally:
        reverse()


@_unscrambled()
def _run_on_host(op, *args, **kwargs):
    aten_calls.append(op._schema.name)
    result = op(*tree_map(on_host, args), **tree_map(on_host, kwargs))
    return args[0] if op._schema.name.endswith("_") else tree_map(_on_device, result)


@_unscrambled()
def _copy(source, target, non_blocking=False):
    on_host(target).copy_(on_host(source))
    return target
