"""`enable` and `disable`: which of ATen's ops are overridden, on which dispatch keys."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from kernport.backends import scope as scopes
from kernport.backends.device_runtime import has_operator_library
from kernport.backends.discovery import present_devices
from kernport.backends.ownership import find_server
from kernport.errors import KernportError
from kernport.integrations.bare import bare_keys, serve
from kernport.integrations.overrides import has_original, register
from kernport.records import AtenOp, Kernel, OpSpec
from kernport.records.untimed import Untimed
from kernport.specs import catalog
from kernport.specs.catalog import find_operator, operators


class _Override(NamedTuple):
    op: str
    overload: str
    """ATen's name for it."""
    key: str
    """The dispatch key."""


_lock = threading.RLock()
_stack: list[Enabled] = []
_libraries: dict[_Override, Any] = {}
_named: set[str] = set()
_registered_scopes: set[str] = set()
"""The scopes whose overrides are all registered."""


class Enabled:
    """One call of `enable`. As a context manager, it undoes that call on exit."""

    def __init__(self, ops: frozenset[str], excluded: frozenset[str], *, are_named: bool) -> None:
        self._ops, self._excluded, self._are_named = ops, excluded, are_named

    def __enter__(self) -> None:
        with _lock:
            if self not in _stack:
                _update_stack([*_stack, self])

    def __exit__(self, *exception: object) -> None:
        with _lock:
            _update_stack([other for other in _stack if other is not self])


def enable(ops: Iterable[str] | str | None = None, exclude: Iterable[str] | str | None = None) -> Enabled:
    """Send unchanged torch code to the kernels, in every thread, from now until `disable()`.

    As a context manager, it lasts until the block ends. An inner call adds its `ops` to the outer ones, and
    removes those in `exclude`. Random ops stay PyTorch's unless `ops` names them.

    On a device that has no operator library it serves every call, with all ops but those in `exclude`.
    """
    if not hasattr(torch.library, "get_kernel"):
        raise KernportError(f"enable() needs torch 2.9 or newer, and this is {torch.__version__}")
    in_aten = {name: operator.spec for name, operator in operators().items() if operator.spec.aten}
    # A random op changes its own result, and every later draw.
    by_default = frozenset(name for name, spec in in_aten.items() if not spec.is_random)
    chosen = by_default if ops is None else _op_names(ops)
    lowered = {name for name in chosen if find_operator(name).spec.lowerings} if bare_keys() else set()
    if others := sorted(chosen - in_aten.keys() - lowered):
        raise ValueError(
            f"ATen has no op that {others[0]} stands for; call kernport.ops.{others[0]}, "
            f"or choose from {', '.join(sorted(in_aten))}"
        )
    enabled = Enabled(chosen, _op_names(exclude or ()), are_named=ops is not None)
    enabled.__enter__()
    return enabled


def disable() -> None:
    """Undo every `enable()`."""
    with _lock:
        _update_stack([])


def is_enabled() -> bool:
    return bool(_stack)


def _op_names(names: Iterable[str] | str) -> frozenset[str]:
    return frozenset(find_operator(name).spec.name for name in ([names] if isinstance(names, str) else names))


def _enabled_ops() -> frozenset[str]:
    ops: frozenset[str] = frozenset()
    for enabled in _stack:
        ops = (ops | enabled._ops) - enabled._excluded
    return ops


def _serve_bare_devices() -> None:
    with _lock:
        excluded: frozenset[str] = frozenset()
        for enabled in _stack:
            excluded = ((excluded - enabled._ops) if enabled._are_named else frozenset()) | enabled._excluded
        serve([each for name, each in operators().items() if name not in excluded] if _stack else None)


def _update_stack(stack: list[Enabled]) -> None:
    before = _stack.copy()
    try:
        _set_stack(stack)
        _register_for_scope()
    except BaseException:
        _set_stack([enabled for enabled in before if enabled in stack])
        raise


def _set_stack(stack: list[Enabled]) -> None:
    _stack[:] = stack
    _registered_scopes.clear()
    _named.clear()
    _named.update(op for enabled in stack if enabled._are_named for op in enabled._ops)
    ops = _enabled_ops()
    for entry in [entry for entry in _libraries if entry.op not in ops]:
        _libraries.pop(entry)._destroy()
    _serve_bare_devices()


def _register_for_scope() -> None:
    """Also runs for later scopes: `simulate` and `strict` need overrides that others should not pay for."""
    if not _stack:
        return
    with _lock:
        if (token := scopes.current_token()) in _registered_scopes:
            return
        # Each ATen op gets one override, and a bare name wins over `backend::name`.
        for op in sorted(_enabled_ops(), key=lambda op: ("::" in op, op)):
            operator = find_operator(op)
            for aten, key in _needed_overrides(operator.spec, scopes.Scope.decode(token)):
                if not any((held.overload, held.key) == (aten.name, key) for held in _libraries):
                    _libraries[_Override(op, aten.name, key)] = register(operator, aten, key, _named)
        _registered_scopes.add(token)


def _needed_overrides(spec: OpSpec[..., Any], scope: scopes.Scope) -> Iterator[tuple[AtenOp, str]]:
    """Each ATen overload to override, with its dispatch key."""
    for device in present_devices():
        ownership = find_server(spec.name, device, scope) if has_operator_library(device) else None
        if ownership and (kernels := ownership.forward_kernels(spec.name)):
            key = "CPU" if ownership.simulated else ownership.runtime().dispatch_key
            may_run = scope.strict or any(map(_may_run, kernels))
            yield from ((aten, key) for aten in spec.aten if may_run or not has_original(aten, key))


def _may_run(kernel: Kernel) -> bool:
    verdict, is_named = kernel.library_is_faster, kernel.op in _named
    if isinstance(verdict, Untimed):
        return is_named
    return not isinstance(verdict, str) and (is_named or not kernel.seldom_faster)


scopes.watchers.append(_register_for_scope)
catalog.watchers.append(_serve_bare_devices)
