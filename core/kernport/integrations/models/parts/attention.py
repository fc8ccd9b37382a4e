"""An attention's forward with only its rotation replaced, so masks, caches and backends are unchanged."""

import dis
import inspect
import re
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kernport.dispatch.checkpointing import as_in_forward
from kernport.integrations.models.calls import left_to
from kernport.integrations.models.hub import function_of
from kernport.integrations.models.parts.rotations import recognize_rotation
from kernport.integrations.models.swapping import Forward, may_be_skipped
from kernport.integrations.models.tracing.views import global_reader
from kernport.integrations.models.variants import Variants, Verdict
from kernport.nn.stock import NotStockError, global_paths

_HOOKED = "its rotation has hooks, or a forward of its own"
_variants: dict[tuple[int, str], Variants] = {}
"""For each global function that a forward calls."""


def recognize_attention(module: Any) -> Verdict | None:
    """Its `forward` builds the replacement for a class."""
    forward = inspect.unwrap(type(module).forward)
    if not (module._modules and isinstance(forward, types.FunctionType)):
        return None
    ops, refusal = {}, None
    for name in dict.fromkeys(path[0] for path in global_paths(forward.__code__) if len(path) == 1):
        rotation = forward.__globals__.get(name)
        function = function_of(rotation)
        if not isinstance(function, types.FunctionType):
            continue
        variant = _variants_of(forward.__globals__, name).foresee(function, given=_settings(module, function))
        if variant and variant.verdict.op:
            if _has_hooks(module, rotation):
                return Verdict(part="rope", reason=_HOOKED)
            ops[name] = variant.verdict.op
        elif variant and re.search("rotary|rope|rotate", name):
            refusal = Verdict(part="rope", reason=f"{name}: {variant.verdict.reason}")
    if not ops:
        return refusal
    return Verdict(
        part="rope", op=" or ".join(sorted({*ops.values()})), forward=partial(attention_forward, tuple(ops))
    )


def _settings(module: Any, function: Any) -> dict[str, Any]:
    """A guess at the arguments that are no tensors, such as a multimodal rotation's sections."""
    known = {**(getattr(getattr(module, "config", None), "rope_parameters", None) or {}), **vars(module)}
    return {
        name: known[name]
        for name in inspect.signature(function).parameters
        if isinstance(known.get(name), int | list | tuple)
    }


def _variants_of(names: dict[str, Any], name: str) -> Variants:
    return _variants.setdefault((id(names), name), Variants(lambda: [recognize_rotation], is_method=False))


def attention_forward(names: tuple[str, ...], cls: Any) -> Forward:
    original = cls.forward
    patched, scope = _renamed(original, names), inspect.unwrap(original).__globals__
    readers = [global_reader(scope, name) for name in names]
    for name, read in zip(names, readers, strict=True):
        scope.setdefault(f"_kernport_{name}", _rotation(name, read, _variants_of(scope, name)))

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        reason = None if cls.forward is original else "other code has replaced its class's forward"
        for read in readers:
            reason = _HOOKED if _has_hooks(self, read()) else reason
        reason = as_in_forward(self, reason)
        return (left_to(cls.forward, cls.__name__, reason) if reason else patched)(self, *args, **kwargs)

    return forward


def _rotation(name: str, read: Callable[[], Any], variants: Variants) -> Forward:
    def rotate(*args: Any, **kwargs: Any) -> Any:
        return variants.choose(variants, "rope", name, read(), function_of(read()), args, kwargs)(
            *args, **kwargs
        )

    return rotate


def _has_hooks(attention: Any, rotation: Any) -> bool:
    """The hub's decorator makes the function a module, and gives each attention its own too."""
    for each in rotation, *attention.__dict__.get("_kernel_funcs", {}).values():
        if isinstance(each, torch.nn.Module) and not may_be_skipped(each):
            return True
    return False


def _renamed(original: Any, names: tuple[str, ...]) -> Forward:
    """A copy of the forward and its decorators that calls our rotations. Other globals resolve as before."""
    cells = getattr(original, "__closure__", None) or ()
    if hasattr(original, "__wrapped__") and not any(_holds_wrapped(cell, original) for cell in cells):
        raise NotStockError("its forward has a decorator that cannot be copied")
    code, closure = original.__code__, original.__closure__
    if hasattr(original, "__wrapped__"):
        inner = types.CellType(_renamed(original.__wrapped__, names))
        closure, names = tuple(inner if _holds_wrapped(cell, original) else cell for cell in closure), ()
    elif any(
        step.argval in names and "GLOBAL" not in step.opname and step.opcode in dis.hasname
        for step in dis.get_instructions(code)
    ):
        raise NotStockError("its rotation's name is also an attribute's")
    # torch.compile tells functions apart by their code objects.
    code = code.replace(
        co_names=tuple(f"_kernport_{name}" if name in names else name for name in code.co_names)
    )
    forward = types.FunctionType(code, original.__globals__, None, original.__defaults__, closure)
    forward.__kwdefaults__ = original.__kwdefaults__
    return forward


def _holds_wrapped(cell: types.CellType, wrapper: Any) -> bool:
    try:
        return cell.cell_contents is wrapper.__wrapped__
    except ValueError:  # a variable that was never set
        return False
