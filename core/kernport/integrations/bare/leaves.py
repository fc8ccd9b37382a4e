"""One call below autograd: it tries each route in turn, and raises if none takes it."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C import _DisableAutocast, _is_any_autocast_enabled, _is_fwd_grad_enabled, _set_grad_enabled
from torch._ops import OpOverload
from torch.autograd import forward_ad

from kernport.backends import scope as scopes
from kernport.backends.discovery import REFERENCE
from kernport.errors import MissingOpError, NoKernelError
from kernport.integrations.bare.decompositions import find_decomposition
from kernport.integrations.bare.empties import without_data
from kernport.integrations.bare.forms import Call
from kernport.integrations.bare.missing import Unserved, missing_error, reached_from, usual_name
from kernport.records import bypass

# A decomposition may call its own op once, with simpler arguments. A second time, it is going in circles.
_MAX_NESTING = 2
_NO_KERNEL = "no kernel of Kernport's takes such arguments"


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
    declined = _NO_KERNEL if calls else None
    if op._schema.is_mutable and op.name().startswith("aten::_foreach_"):
        calls = [partial(_if_uniform, call) for call in calls]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if references.bypasses:
            if calls and type(scope.token) is _LeafToken:
                # A reference would only come back to the leaf that called its op, so that leaf moves on.
                raise NoKernelError(_NO_KERNEL)
            references.bypasses = False
            try:
                return kernel(*args, **kwargs)
            finally:
                references.bypasses = True
        # Autocast and forward-mode AD have seen the call, and must not see its parts.
        if _is_any_autocast_enabled():
            with _DisableAutocast():
                return kernel(*args, **kwargs)
        if forward_ad._current_level >= 0 and _is_fwd_grad_enabled():
            with forward_ad._set_fwd_grad_enabled(False):
                return kernel(*args, **kwargs)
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
            return _without_kernel(Unserved(op, args, kwargs, refusal or declined), original)
        except MissingOpError as error:
            reached_from(op, error)
            raise
        finally:
            scope.token = outer
            if records:
                _set_grad_enabled(True)

    return kernel


def _if_uniform(call: Call, *args: Any, **kwargs: Any) -> Any:
    """A kernel that refused only some of a list's tensors would leave the others to be updated twice."""
    for values in args:
        is_tensors = type(values) is list and values and isinstance(values[0], Tensor)
        if is_tensors and len({(tensor.dtype, tensor.is_cpu) for tensor in values}) > 1:
            return NotImplemented
    return call(*args, **kwargs)


def _without_kernel(unserved: Unserved, original: Call | None) -> Any:
    op, args, kwargs, _ = unserved
    if (result := without_data(op, args, kwargs)) is not NotImplemented:
        return result
    active, failure = _thread.decomposing, None
    if active.count(op) >= _MAX_NESTING:
        raise missing_error(unserved, "PyTorch decomposes it only into itself")
    active.append(op)
    try:
        for call in filter(None, (original, find_decomposition(op))):
            try:
                if (result := call(*args, **kwargs)) is not NotImplemented:
                    return result
            except MissingOpError as error:
                failure = failure or error
                if op._schema.is_mutable:  # it may have written a part
                    break
    finally:
        active.pop()
    if failure is None:
        raise missing_error(unserved, "PyTorch has no decomposition of it")
    # Where a kernel refused the call, its reason says more than that of an op further down.
    if unserved.refusal and failure.op != usual_name(op):
        raise missing_error(unserved, f"PyTorch's decomposition needs {failure.op}, which cannot run either")
    raise failure
