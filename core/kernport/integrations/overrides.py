"""The function that stands in for one of ATen's kernels, and which calls it leaves to that kernel."""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from kernport.records import AtenOp, bypass
from kernport.runtime import plan_cache
from kernport.runtime.dispatch import Operator
from kernport.runtime.execution import has_kernel
from kernport.runtime.interception import is_eager
from kernport.runtime.ownership import find_server
from kernport.runtime.scope import Scope, current_token

_MEASURABLE = (Tensor, torch.nn.Parameter, list, int)
# A backward in Python costs the host several times a forward, so it takes a larger call to repay it.
_RECORDED_FACTOR = 4


def register(operator: Operator[..., Any], key: str) -> torch.library.Library:
    """Destroying the library restores the original kernels."""
    library = torch.library.Library("aten", "IMPL")
    try:
        for aten in operator.spec.aten:
            # Autograd sees only a composite's parts, so the op must bring its own. A leaf keeps PyTorch's.
            is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(
                f"aten::{aten.name}", "CompositeImplicitAutograd"
            )
            keys = [f"Autograd{key}", key] if is_composite else [key]
            # All before the first override, which changes what the other key resolves to.
            originals = [_original(aten, name) for name in keys]
            for name, original in zip(keys, originals, strict=True):
                override = _override(operator, aten, original, records=name != key)
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                    library.impl(aten.name, override, name, with_keyset=True, allow_override=True)
    except BaseException:
        library._destroy()
        raise
    return library


def _original(aten: AtenOp, key: str) -> Callable[..., Any] | None:
    """A young backend lacks some of ATen's kernels."""
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(f"aten::{aten.name}", key):
        return None
    call: Callable[..., Any] = torch.library.get_kernel(f"aten::{aten.name}", key).call_boxed
    return call


def _override(
    operator: Operator[..., Any], aten: AtenOp, original: Callable[..., Any] | None, *, records: bool
) -> Callable[..., Any]:
    spec, thread, find_answer = operator.spec, bypass.thread, plan_cache.answers.get

    def find_work(first: Any, *args: Any, **kwargs: Any) -> tuple[torch.device, int] | None:
        if type(first) not in _MEASURABLE or (type(first) is list and not first):
            return None
        return aten.work(first, *args, **kwargs) if aten.work else (first.device, first.numel())

    def override(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if not thread.bypasses and (work := find_work(*args, **kwargs)):
            token, (device, elements) = current_token(), work
            question = override, token, device
            if (answer := find_answer(question)) is None:
                answer = _policy(spec.name, aten, token, device, is_alone=original is None)
                plan_cache.keep(plan_cache.answers, question, answer)
            fewest, strict = answer
            if elements >= fewest:
                with torch.set_grad_enabled(records and torch.is_grad_enabled()):
                    repays = strict or elements >= _RECORDED_FACTOR * fewest or not _is_recorded(args)
                    named = aten.arguments(*args, **kwargs) if repays else None
                    if named is not None and _takes(operator, token, named, strict):
                        return operator.function(**named)
        if original is None:
            raise NotImplementedError(f"neither ATen nor Kernport has a kernel for this call of {aten.name}")
        return original(keyset, *args, **kwargs)

    return override


def _policy(op: str, aten: AtenOp, token: str, device: torch.device, *, is_alone: bool) -> tuple[float, bool]:
    """The fewest elements that go to the op, and whether it is strict."""
    scope = Scope.decode(token)
    if not (ownership := find_server(op, device, scope)):
        return math.inf, False
    if scope.strict:
        return 1, True
    return 0 if is_alone else aten.elements_per_core * ownership.profile.cores, False


def _takes(operator: Operator[..., Any], token: str, named: dict[str, Any], strict: bool) -> bool:
    if not is_eager(_tensors_among(named.values())) or _may_be_replayed():
        return False
    # Under strict(), the op raises if it has no kernel. Asking a random op first would draw twice.
    if strict or operator.spec.is_random:
        return True
    staged = operator.spec.arguments(**named)
    return not isinstance(staged, str) and has_kernel(operator.spec, token, *staged)


def _is_recorded(args: tuple[Any, ...]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in _tensors_among(args))


def _tensors_among(values: Iterable[Any]) -> tuple[Tensor, ...]:
    items = (item for value in values for item in (value if type(value) is list else [value]))
    return tuple(item for item in items if isinstance(item, Tensor))


def _may_be_replayed() -> bool:
    """A checkpoint must save the same tensors when it runs again, maybe outside `enable()` or a scope."""
    return torch.is_grad_enabled() and torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
