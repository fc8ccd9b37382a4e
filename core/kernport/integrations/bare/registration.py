"""Keeps the dispatcher's kernels for each bare device in step with the enabled ops."""

import warnings
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKeySet, _dispatch_has_backend_fallback, _parse_dispatch_key
from torch._ops import OpOverload
from torch.library import Library, fallthrough_kernel

from kernport.backends.device_runtime import runtime_of
from kernport.backends.discovery import present_devices
from kernport.backends.runtime import builds_gpu_kernels
from kernport.dispatch.operator import Operator
from kernport.integrations.bare.autocast import autocast_kernels
from kernport.integrations.bare.composites import above_lowering, composite_kernel
from kernport.integrations.bare.copies import copy_route
from kernport.integrations.bare.forms import Call
from kernport.integrations.bare.leaves import leaf_kernel
from kernport.integrations.bare.overloads import has_composite_kernel, has_kernel_for, is_composite
from kernport.integrations.bare.routes import Routes, kernel_routes
from kernport.integrations.bare.workarounds import apply_workarounds

aten = torch.ops.aten
_COPY = aten.copy_.default


class _Server:
    """The registrations on one device type's dispatch keys."""

    def __init__(self, key: str, device_type: str) -> None:
        parsed = _parse_dispatch_key(key)
        assert parsed is not None
        self._device_type, self._key, self._keyset = (
            device_type,
            key,
            DispatchKeySet(parsed),
        )
        self._has_own_fallback = _dispatch_has_backend_fallback(parsed)
        self._registered: dict[OpOverload, tuple[Any, Library]] = {}
        self._undo = ExitStack()

    def open(self) -> None:
        """All that does not depend on the enabled ops."""
        fallbacks, library = Library("_", "IMPL"), Library("aten", "IMPL")
        for each in fallbacks, library:
            self._undo.callback(each._destroy)
        apply_workarounds(self._undo)
        if not self._has_own_fallback:
            fallbacks.fallback(
                _untraced(lambda op, *args, **kwargs: _fallback(op)(*args, **kwargs)), self._key
            )
        if not (builds_gpu_kernels(self._device_type) or _can_pin_memory()):
            to_copy = self._original(aten._to_copy.default)
            assert to_copy
            # PyTorch pins the result of a copy to the host that does not block.
            library.impl(
                "_to_copy", _untraced(lambda x, non_blocking=False, **how: to_copy(x, **how)), self._key
            )
            library.impl("_pin_memory", lambda x, device=None: x.clone(), "CPU")
        autocast = _parse_dispatch_key(f"Autocast{self._key}")
        if autocast is not None and not _dispatch_has_backend_fallback(autocast):
            fallbacks.fallback(fallthrough_kernel, autocast.name)
            for op, kernel in autocast_kernels(self._device_type):
                if not has_kernel_for(op, autocast.name):
                    library.impl(op, _untraced(kernel), autocast.name)

    def update(self, routes: Routes) -> None:
        wanted: dict[OpOverload, Any] = {**routes.leaves, **routes.composites, _COPY: ()}
        for op in [op for op, (route, _) in self._registered.items() if wanted.get(op) != route]:
            self._registered.pop(op)[1]._destroy()
        for op in wanted.keys() - self._registered.keys():
            kernels, library = self._kernels(op, routes), Library("aten", "IMPL")
            self._registered[op] = wanted[op], library
            for key, kernel, with_keyset in kernels:
                library.impl(op, _untraced(kernel), key, with_keyset=with_keyset, allow_override=True)

    def close(self) -> None:
        for _, library in self._registered.values():
            library._destroy()
        self._undo.close()

    def _kernels(self, op: OpOverload, routes: Routes) -> list[tuple[str, Call, bool]]:
        """Each with its dispatch key, and whether it takes the key set."""
        key, autograd = self._key, f"Autograd{self._key}"
        if op in routes.composites:
            return [
                (
                    each,
                    composite_kernel(*routes.composites[op], _kernel_at(op, each), records=each != key),
                    True,
                )
                for each in (autograd, key)
            ]
        original = self._original(op)
        if op is _COPY:
            assert original
            return [(key, leaf_kernel(op, [copy_route(original)], self._own_copy(original)), False)]
        leaf = key, leaf_kernel(op, [route.call for route in routes.leaves[op]], original), False
        if is_composite(op):
            return [(autograd, above_lowering(op, _kernel_at(op, autograd)), True), leaf]
        return [leaf]

    def _own_copy(self, original: Call) -> Call | None:
        """Only PyTorch's own GPU kernels are known to cast and to follow strides."""
        return original if builds_gpu_kernels(self._device_type) else None

    def _original(self, op: OpOverload) -> Call | None:
        if not (self._has_own_fallback or has_kernel_for(op, self._key) or has_composite_kernel(op)):
            return None
        kernel, keyset = _kernel_at(op, self._key), self._keyset
        tensors = [at for at, argument in enumerate(op._schema.arguments) if str(argument.type) == "Tensor"]
        return lambda *args, **kwargs: kernel(keyset, *_with_tensors(args, tensors), **kwargs)


def _can_pin_memory() -> bool:
    try:
        torch.empty(1, device="cpu", pin_memory=True)
    except RuntimeError:
        return False
    return True


def _untraced(kernel: Call) -> Call:
    """After a graph break, torch.compile would trace a Python kernel and all it calls. This costs no time."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    return kernel


def _kernel_at(op: OpOverload, key: str) -> Call:
    call: Call = torch.library.get_kernel(op, key).call_boxed
    return call


def _with_tensors(args: tuple[Any, ...], positions: list[int]) -> Iterable[Any]:
    """The dispatcher unwraps the 2 of `x * 2`, and Python cannot wrap it again. A 0-d tensor is close."""
    numbers = [at for at in positions if at < len(args) and isinstance(args[at], (int, float, complex))]
    if not numbers:
        return args
    values, like = list(args), next((arg for arg in args if isinstance(arg, Tensor)), 0)
    for at in numbers:
        dtype = torch.result_type(like, values[at])
        if dtype in (torch.float16, torch.bfloat16) and isinstance(like, Tensor) and like.dim():
            dtype = torch.float32  # in which the op computes
        values[at] = torch.tensor(values[at], dtype=dtype, device="cpu")
    return values


@cache
def _fallback(op: OpOverload) -> Call:
    return leaf_kernel(op, (), None)


_servers: dict[str, _Server] = {}


def bare_keys() -> dict[str, str]:
    """The dispatch key of each device type here that has no operator library, and that type."""
    runtimes = {device.type: runtime_of(device) for device in present_devices() if device.type != "cpu"}
    return {
        each.dispatch_key: name for name, each in runtimes.items() if each and not each.has_operator_library
    }


def serve(ops: Collection[Operator[..., Any]] | None) -> None:
    """Serve every bare device with these ops, and PyTorch's decompositions. None ends that."""
    keys = {} if ops is None else bare_keys()
    for key in [key for key in reversed(_servers) if key not in keys]:
        _servers.pop(key).close()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key, device_type in keys.items():
            if key not in _servers:
                _servers[key] = _Server(key, device_type)
                _servers[key].open()
            _servers[key].update(kernel_routes(ops or ()))
