"""One call below autograd: it tries each route in turn, and raises if none takes it."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import is_grad_enabled
from torch._C import _is_any_autocast_enabled, _set_grad_enabled
from torch._ops import OpOverload
from torch.autograd import forward_ad

from kernport.backends import scope as scopes
from kernport.backends.discovery import REFERENCE
from kernport.errors import MissingOpError, NoKernelError
from kernport.integrations.bare.decompositions import find_decomposition
from kernport.integrations.bare.empties import without_data
from kernport.integrations.bare.forms import Call
from kernport.integrations.bare.missing import Missing, missing_error, reached_from
from kernport.records import bypass

# A decomposition may call its own op once, with simpler arguments. A second time, it is going in circles.
_MAX_NESTING = 2


class _LeafToken(str):
    """As the thread's scope, it also says that a leaf is running."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.decomposing: list[OpOverload] = []


_thread = _Thread()


@lru_cache(maxsize=256)
def _leaf_token(token: str) -> str:
    """Strict, and with no wish for a reference, which would only call the op again."""
    scope = scopes.Scope.decode(token)
    backend = None if scope.backend == REFERENCE else scope.backend
    op_backends = {op: name for op, name in scope.op_backends.items() if name != REFERENCE}
    return _LeafToken(replace(scope, strict=True, backend=backend, op_backends=op_backends).encode())


def leaf_kernel(op: OpOverload, calls: Sequence[Call], original: Call | None) -> Call:
    """`calls` run Kernport's ops. `original` is the device's own kernel, or PyTorch's composite."""
    scope, references, current_token = scopes._thread, bypass.thread, scopes.current_token

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if references.bypasses or _is_any_autocast_enabled() or forward_ad._current_level >= 0:
            if references.bypasses and calls and type(scope.token) is _LeafToken:
                # The reference would come back to the leaf that called its op, so that leaf moves on.
                raise NoKernelError("no kernel takes such arguments")
            return _plainly(run, args, kwargs)
        return run(args, kwargs)

    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer, records, refusal = scope.token, is_grad_enabled(), None
        scope.token = _leaf_token(outer or current_token())
        if records:
            _set_grad_enabled(False)
        try:
            for call in calls:
                try:
                    if (result := call(*args, **kwargs)) is not NotImplemented:
                        return result
                except NoKernelError as error:
                    refusal = refusal or str(error)
            refusal = refusal or ("no kernel takes such arguments" if calls else None)
            return _without_kernel(op, original, refusal, args, kwargs)
        except MissingOpError as error:
            reached_from(op, error)
            raise
        finally:
            scope.token = outer
            if records:
                _set_grad_enabled(True)

    return kernel


def _plainly(run: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Outside any reference, and without autocast and forward-mode AD, which have seen the call."""
    with ExitStack() as stack:
        stack.enter_context(torch._C._DisableAutocast())
        stack.enter_context(forward_ad._set_fwd_grad_enabled(False))
        stack.callback(setattr, bypass.thread, "bypasses", bypass.thread.bypasses)
        bypass.thread.bypasses = False
        return run(args, kwargs)


def _without_kernel(
    op: OpOverload, original: Call | None, refusal: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if (result := without_data(op, args, kwargs)) is not NotImplemented:
        return result
    active, missing = _thread.decomposing, Missing(op, refusal, args, kwargs)
    if active.count(op) >= _MAX_NESTING:
        raise missing_error(missing, is_circular=True)
    active.append(op)
    try:
        failure = None
        for call in filter(None, (original, find_decomposition(op))):
            try:
                if (result := call(*args, **kwargs)) is not NotImplemented:
                    return result
            except MissingOpError as error:
                if op._schema.is_mutable:  # it may have written a part
                    raise
                failure = failure or error
        raise failure or missing_error(missing, is_circular=False)
    finally:
        active.pop()
