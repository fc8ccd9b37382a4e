"""A real device type in torch, whose memory is the host's. ATen's ops run on CPU tensors that share it.

Registering it cannot be undone, so a test does that in a subprocess: `run_with_stand_in` starts one, in which
a module stands in for the vendor's torch package and calls `register`.
"""

import json
import os
import subprocess
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map

CPU, CPU_KEY = torch.device("cpu"), torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
aten_calls: list[str] = []
launches: list[dict[str, Any]] = []
_memory: list[torch.Tensor] = []  # never freed, because the device's storages do not own it
_libraries: list[torch.library.Library] = []
_scrambled: dict[int, torch.Tensor] = {}
"""By address, the storages that are in an internal format. Only ATen's ops see through it."""


def run_with_stand_in(folder: Path, source: str, **environment: str) -> Any:
    """What the source prints as JSON, in a process that has the folder on its path and sees no GPU."""
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env=os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""} | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


class _Compiled:
    def __getitem__(self, grid: object) -> None:
        return None


def register(name: str, properties: Callable[[int], object], jit: Callable[..., None]) -> None:
    """`jit(function, grid, arguments, options)` raises what the vendor's Triton would."""
    # Only a torch that has `torch._C._acc` has these.
    from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend
    from triton.runtime.jit import JITFunction

    from kernport.simulator.interpreter import interpret

    class Module(_DummyBackendModule):
        guards = 0
        get_device_properties = staticmethod(properties)

        @contextmanager
        def device(self, index: int) -> Iterator[None]:
            assert index == 0
            self.guards += 1
            yield
            self.guards -= 1

        def synchronize(self, device: object = None) -> None:
            pass

    module = Module()
    _setup_privateuseone_for_python_backend(name, module)
    _libraries.extend(torch.library.Library(namespace, "IMPL") for namespace in ("_", "aten"))
    _libraries[0].fallback(_run_on_host, "PrivateUse1")
    _libraries[1].impl("_copy_from", _copy, "PrivateUse1")

    def run(function: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> _Compiled:
        values = [*args, *map(options.pop, function.arg_names[len(args) :])]
        arguments = dict(zip(function.arg_names, values, strict=True))
        scalars = {key: value for key, value in arguments.items() if not isinstance(value, torch.Tensor)}
        assert module.guards
        assert {value.device.type for value in values if isinstance(value, torch.Tensor)} == {name}
        jit(function, grid, arguments, options)
        if not warmup:
            launches.append({"function": function.__name__, "grid": grid, **scalars, **options})
            interpret(function, grid, list(map(_on_host, values)))
        return _Compiled()

    JITFunction.run = run


def _reinterpreted(tensor: torch.Tensor, device: torch.device) -> Any:
    storage = tensor.untyped_storage()
    shared = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    if device != CPU:
        blank = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    else:
        blank = torch.empty(0, dtype=tensor.dtype)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(CPU_KEY, blank, shared, *layout)


def _on_host(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        return _reinterpreted(value, CPU)
    return CPU if isinstance(value, torch.device) else value


def _on_device(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    _memory.append(value)
    return _reinterpreted(value, torch.device(torch._C._get_privateuse1_backend_name(), 0))


def scramble(tensor: torch.Tensor) -> None:
    """Puts the tensor's storage in an internal format: its bytes in reverse."""
    memory = torch.empty(0, dtype=torch.uint8).set_(_on_host(tensor).untyped_storage())
    _scrambled[memory.data_ptr()] = memory.copy_(memory.flip(0))


@contextmanager
def _unscrambled() -> Iterator[None]:
    def reverse() -> None:
        for memory in _scrambled.values():
            memory.numpy()[:] = memory.numpy()[::-1].copy()

    reverse()
    try:
        yield
    finally:
        reverse()


@_unscrambled()
def _run_on_host(op: Any, *args: Any, **kwargs: Any) -> Any:
    aten_calls.append(op._schema.name)
    result = op(*tree_map(_on_host, args), **tree_map(_on_host, kwargs))
    return args[0] if op._schema.name.endswith("_") else tree_map(_on_device, result)


@_unscrambled()
def _copy(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    _on_host(target).copy_(_on_host(source))
    return target
