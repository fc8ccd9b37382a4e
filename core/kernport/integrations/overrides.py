"""The override of one ATen kernel, and the rules for when it falls back to that kernel."""

import math
import warnings
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernport.backends import caches
from kernport.backends.ownership import find_server
from kernport.backends.scope import Scope, current_token
from kernport.dispatch.checkpointing import may_run_again, saved_tensors_are_hooked
from kernport.dispatch.execution import has_kernel
from kernport.dispatch.interception import is_eager, is_intercepted
from kernport.dispatch.operator import Operator, call_in_scope
from kernport.records import AtenOp, bypass
from kernport.records.untimed import Untimed

_MEASURABLE = (Tensor, torch.nn.Parameter, list, int)
# A Python backward has several times a forward's host overhead, so only a larger call repays it.
_RECORDED_FACTOR = 4


class _Policy(NamedTuple):
    min_elements: float
    """Smaller calls stay with ATen."""
    strict: bool
    token: str
    """The scope that the op runs in."""


def register(
    operator: Operator[..., Any], aten: AtenOp, key: str, named_ops: Container[str]
) -> torch.library.Library:
    """Destroying the library restores the original kernels. `named_ops` may change meanwhile."""
    # Autograd sees only a composite's parts, so the op must bring its own. A leaf keeps PyTorch's.
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(
        f"aten::{aten.name}", "CompositeImplicitAutograd"
    )
    keys = [f"Autograd{key}", key] if is_composite else [key]
    # Get these first: an override changes what the other key resolves to.
    originals = [_original(aten, name) for name in keys]
    library = torch.library.Library("aten", "IMPL")
    try:
        for name, original in zip(keys, originals, strict=True):
            override = _override(operator, aten, original, named_ops, records=name != key)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                library.impl(aten.name, override, name, with_keyset=True, allow_override=True)
    except BaseException:
        library._destroy()
        raise
    return library


def has_original(aten: AtenOp, key: str) -> bool:
    """A new backend may lack some of ATen's kernels."""
    return bool(torch._C._dispatch_has_computed_kernel_for_dispatch_key(f"aten::{aten.name}", key))


def _original(aten: AtenOp, key: str) -> Callable[..., Any] | None:
    if not has_original(aten, key):
        return None
    call: Callable[..., Any] = torch.library.get_kernel(f"aten::{aten.name}", key).call_boxed
    return call


def _override(
    operator: Operator[..., Any], aten: AtenOp, original: Callable[..., Any] | None,
    named_ops: Container[str], *, records: bool,
) -> Callable[..., Any]:  # fmt: skip
    spec, thread, find_cached = operator.spec, bypass.thread, caches.answers.get

    def find_work(first: Any, *args: Any, **kwargs: Any) -> tuple[torch.device, int] | None:
        if type(first) not in _MEASURABLE or (type(first) is list and not first):
            return None
        return aten.work(first, *args, **kwargs) if aten.work else (first.device, first.numel())

    def override(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if not thread.bypasses and (work := find_work(*args, **kwargs)):
            (device, elements), is_named = work, spec.name in named_ops
            cache_key = override, current_token(), device, is_named
            if (policy := find_cached(cache_key)) is None:
                policy = _policy(
                    spec.name, aten, device, aten_lacks_kernel=original is None, is_named=is_named
                )
                caches.keep(caches.answers, cache_key, policy)
            min_elements, strict, token = policy
            if elements >= min_elements:
                with torch.set_grad_enabled(records and torch.is_grad_enabled()):
                    repays = strict or elements >= _RECORDED_FACTOR * min_elements or not _is_recorded(args)
                    named = aten.arguments(*args, **kwargs) if repays and not is_intercepted() else None
                    if named is not None and _takes(operator, policy, named, aten if original else None):
                        if token == current_token():
                            return operator.function(**named)
                        return call_in_scope(token, operator.function, **named)
        if original is None:
            raise NotImplementedError(f"neither ATen nor Kernport has a kernel for this call of {aten.name}")
        return original(keyset, *args, **kwargs)

    return override


def _policy(
    op: str, aten: AtenOp, device: torch.device, *, aten_lacks_kernel: bool, is_named: bool
) -> _Policy:
    token = current_token()
    scope = Scope.decode(token)
    if not (ownership := find_server(op, device, scope)):
        return _Policy(math.inf, False, token)
    if scope.strict:
        return _Policy(1, True, token)
    is_untimed = any(isinstance(each.library_is_faster, Untimed) for each in ownership.forward_kernels(op))
    if aten_lacks_kernel or (is_named and is_untimed):
        token = replace(scope, insists=True).encode()
    return _Policy(0 if aten_lacks_kernel else aten.elements_per_core * ownership.profile.cores, False, token)


def _takes(
    operator: Operator[..., Any], policy: _Policy, named: dict[str, Any], fallback: AtenOp | None
) -> bool:
    """Whether Kernport takes the call. `fallback` is the ATen op, if ATen has a kernel for it."""
    if not is_eager(tensors_among(named.values())) or _may_be_replayed():
        return False
    if fallback and fallback.same_strides and not fallback.same_strides(named):
        return False
    # A recomputation may come after `enable()` has ended, and must draw what its forward drew.
    if fallback and operator.spec.is_random and may_run_again():
        return False
    # Under strict(), the op raises if it has no kernel. Asking a random op first would draw twice.
    if policy.strict or operator.spec.is_random:
        return True
    staged = operator.spec.arguments(**named)
    return not isinstance(staged, str) and has_kernel(operator.spec, policy.token, *staged)


def _is_recorded(args: tuple[Any, ...]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_among(args))


def tensors_among(values: Iterable[Any]) -> tuple[Tensor, ...]:
    items = (item for value in values for item in (value if type(value) is list else [value]))
    return tuple(item for item in items if isinstance(item, Tensor))


def _may_be_replayed() -> bool:
    """A checkpoint must save the same tensors when it runs again, maybe outside `enable()` or a scope."""
    return torch.is_grad_enabled() and saved_tensors_are_hooked()
