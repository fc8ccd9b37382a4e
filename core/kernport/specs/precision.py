"""PyTorch's autocast and TF32 settings, for ops that run on tensor cores."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch._C import _is_any_autocast_enabled

from kernport.backends import caches
from kernport.backends.device_runtime import runtime_of
from kernport.backends.discovery import present_devices
from kernport.backends.runtime import matmul_allows_tf32
from kernport.backends.scope import current_scope
from kernport.dispatch.interception import constant_while_tracing
from kernport.specs.common import is_autocast

_Kind = Literal["matmul", "conv"]
_planned_device = ContextVar("planned_device", default="cpu")
_cached_getter = caches.answers.get


def lowered(*values: Any) -> tuple[Any, ...]:
    """Casts these as autocast does for an op on its lower-precision list."""
    if not _is_any_autocast_enabled():
        return values
    return tuple([x.to(torch.get_autocast_dtype(x.device.type)) if is_autocast(x) else x for x in values])


def allows_tf32(input: torch.Tensor, kind: _Kind) -> bool:
    """Whether the settings of the device's torch let such an op round float32 operands."""
    return input.dtype == torch.float32 and _is_tf32_on(input.device, kind)


@constant_while_tracing
def _is_tf32_on(device: torch.device, kind: _Kind) -> bool:
    getter: Callable[[_Kind], bool] = _cached_getter(device) or _cache_getter(device)
    return getter(kind)


def _cache_getter(device: torch.device) -> Callable[[_Kind], bool]:
    """A CPU never rounds, not in the simulator either."""
    runtime = None if device.type in ("cpu", "meta") else runtime_of(device)
    getter = _on_meta if device.type == "meta" else runtime.allows_tf32 if runtime else lambda kind: False
    caches.keep(caches.answers, device, getter)
    return getter


def _on_meta(kind: _Kind) -> bool:
    """A call on meta tensors is only planned, so it follows the device that it is planned for."""
    runtime = runtime_of(torch.device(_planned_device.get()), current_scope().simulate)
    return runtime.allows_tf32(kind) if runtime else kind == "matmul" and matmul_allows_tf32()


@contextmanager
def meta_standing_for(device: torch.device) -> Iterator[None]:
    token = _planned_device.set(str(device))
    try:
        yield
    finally:
        _planned_device.reset(token)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Turns off, for this machine's accelerators, the TF32 that their torch allows by default."""
    with ExitStack() as stack:
        if runtime := runtime_of(present_devices()[0]):
            stack.enter_context(runtime.without_tf32())
        yield
