"""A stand-in for a vendor's torch with an operator library. ATen's ops run on CPU tensors that share it.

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
from torch.utils._pytree import tree_map, tree_map_only

from kernport.testing.host_memory import CPU, DeviceModule, on_device, on_host, register_device_type

aten_calls: list[str] = []
launches: list[dict[str, Any]] = []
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
    from triton.runtime.jit import JITFunction

    from kernport.simulator.interpreter import interpret

    class Module(DeviceModule):
        guards = 0
        get_device_properties = staticmethod(properties)

        @contextmanager
        def device(self, index: object) -> Iterator[None]:
            assert index == 0
            self.guards += 1
            yield
            self.guards -= 1

    module = Module()
    register_device_type(name, module)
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


def _on_host(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return on_host(value)
    return CPU if isinstance(value, torch.device) else value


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
    return args[0] if op._schema.name.endswith("_") else tree_map_only(torch.Tensor, on_device, result)


@_unscrambled()
def _copy(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    _on_host(target).copy_(_on_host(source))
    return target
