"""The controls: `use_backend`, `strict`, `simulate`, `autotune` and `configure`."""

from __future__ import annotations

import dataclasses
import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any

from kernport.backends.discovery import REFERENCE, find_known_device, find_plugin
from kernport.errors import unknown_name


@dataclass(frozen=True, kw_only=True)
class Scope:
    """The settings in force. They travel as a string, which keys plans and survives in traced graphs."""

    backend: str | None = None
    op_backends: Mapping[str, str] = field(default_factory=dict)
    strict: bool = False
    insists: bool = False
    """As under `strict`, no call is left to a faster library. But one that no kernel takes is no error."""
    simulate: str | None = None
    limits: Mapping[str, Any] = field(default_factory=dict)
    """Replace numbers in the simulated device's profile or, with none, in the real ones'."""
    autotune: bool = False
    observer: int | None = None

    @classmethod
    def decode(cls, token: str) -> Scope:
        return cls(**json.loads(token))

    def encode(self) -> str:
        return json.dumps({key: value for key, value in vars(self).items() if value}, sort_keys=True)

    def backend_for(self, op: str) -> str | None:
        return self.op_backends.get(op, self.backend)


def _from_environment() -> Scope:
    return Scope(
        backend=os.environ.get("KERNPORT_BACKEND"),
        strict=_is_set("KERNPORT_STRICT"),
        simulate=os.environ.get("KERNPORT_SIMULATE"),
        autotune=_is_set("KERNPORT_AUTOTUNE"),
    )


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "off")


class _ThreadScope(threading.local):
    """`token` is no class attribute, because torch.compile would then read that instead of the thread's."""

    def __init__(self) -> None:
        self.token: str | None = None


_thread = _ThreadScope()
_process_token = _from_environment().encode()
watchers: list[Callable[[], None]] = []
"""Each runs whenever a thread's settings have changed."""


def current_token() -> str:
    return _thread.token or _process_token


def current_scope() -> Scope:
    return Scope.decode(current_token())


@contextmanager
def scoped(**changes: Any) -> Iterator[None]:
    with entered(dataclasses.replace(current_scope(), **changes).encode()):
        yield


@contextmanager
def entered(token: str) -> Iterator[None]:
    outer, _thread.token = _thread.token, token
    try:
        _tell_watchers()
        yield
    finally:
        _thread.token = outer
        _tell_watchers()


@contextmanager
def without_autotuning() -> Iterator[None]:
    """For planning, which holds a lock that a watcher in another thread may wait for. So it tells none."""
    outer, _thread.token = _thread.token, dataclasses.replace(current_scope(), autotune=False).encode()
    try:
        yield
    finally:
        _thread.token = outer


def _tell_watchers() -> None:
    for watcher in watchers:
        watcher()


@contextmanager
def prefer(backend: str, ops: Iterable[str] | None) -> Iterator[None]:
    _check_backend(backend)
    if ops is None:
        changes: dict[str, Any] = {"backend": backend, "op_backends": {}}
    else:
        changes = {"op_backends": {**current_scope().op_backends, **dict.fromkeys(ops, backend)}}
    with scoped(**changes):
        yield


def strict(enabled: bool = True) -> AbstractContextManager[None]:
    """Always run a kernel, else raise `NoKernelError`. An empty tensor needs none."""
    return scoped(strict=bool(enabled))


def autotune(enabled: bool = True) -> AbstractContextManager[None]:
    """Time a kernel's candidate configs on the first call in each size bucket, and keep the winner."""
    return scoped(autotune=bool(enabled))


def simulate(device: str | None, **limits: Any) -> AbstractContextManager[None]:
    """Run CPU tensors through a named device's real plugin, interpreted. None ends an outer simulation.

    Keywords replace numbers in its profile: `cores=2` reaches with small tensors what takes large ones.
    """
    if device is not None:
        _, profile = find_known_device(device)
        numbers = vars(profile).keys() - {"name", "device_type", "arch", "dtypes", "launch_options"}
        for name in limits.keys() - numbers:
            raise unknown_name("limit", name, numbers)
        dataclasses.replace(profile, **limits)  # raises for a bad value here, rather than in the first op
    return scoped(simulate=device, limits=limits if device else {})


def configure(
    *,
    backend: str | EllipsisType | None = ...,
    strict: bool | EllipsisType = ...,
    simulate: str | EllipsisType | None = ...,
    autotune: bool | EllipsisType = ...,
) -> None:
    """Set the controls for the whole process. None clears one; one that is left out stays as it is."""
    global _process_token
    if isinstance(backend, str):
        _check_backend(backend)
    if isinstance(simulate, str):
        find_known_device(simulate)
    given: dict[str, Any] = {"backend": backend, "strict": strict, "simulate": simulate, "autotune": autotune}
    changes = {name: value for name, value in given.items() if value is not ...}
    _process_token = dataclasses.replace(Scope.decode(_process_token), **changes).encode()
    _tell_watchers()


def _check_backend(name: str) -> None:
    if name != REFERENCE:
        find_plugin(name)
