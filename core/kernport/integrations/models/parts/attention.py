"""Finds the rotations that an attention's forward calls, and has a copy of that forward call ours."""

import dis
import inspect
import re
import types
from collections.abc import Callable
from typing import Any

import torch

from kernport.dispatch.checkpointing import as_in_forward
from kernport.integrations.models.hub import function_of
from kernport.integrations.models.parts.qk_norms import Deferred, computed, rotated
from kernport.integrations.models.parts.rotations import recognize_rotation
from kernport.integrations.models.rewriting.source import with_code
from kernport.integrations.models.swapping import Forward, may_be_skipped
from kernport.integrations.models.tracing.views import global_reader
from kernport.integrations.models.variants import Variants, Verdict
from kernport.nn.stock import NotStockError, global_paths

_HOOKED = "its rotation has hooks, or a forward of its own"
_variants: dict[tuple[int, str], Variants] = {}
"""For each global function that a forward calls."""


def recognize_rotations(module: Any) -> tuple[Verdict | None, tuple[str, ...]]:
    """Also the global names of those that have a kernel."""
    forward = inspect.unwrap(type(module).forward)
    if not (module._modules and isinstance(forward, types.FunctionType)):
        return None, ()
    ops, refusal = {}, None
    for name in dict.fromkeys(path[0] for path in global_paths(forward.__code__) if len(path) == 1):
        rotation = forward.__globals__.get(name)
        function = function_of(rotation)
        if not isinstance(function, types.FunctionType):
            continue
        variant = _variants_of(forward.__globals__, name).foresee(function, given=_settings(module, function))
        if variant and variant.verdict.op:
            if _has_hooks(module, rotation):
                return Verdict(part="rope", reason=_HOOKED), ()
            ops[name] = variant.verdict.op
        elif variant and re.search("rotary|rope|rotate", name):
            refusal = Verdict(part="rope", reason=f"{name}: {variant.verdict.reason}")
    return Verdict(part="rope", op=" or ".join(sorted({*ops.values()}))) if ops else refusal, tuple(ops)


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


def with_our_rotations(function: types.FunctionType, names: tuple[str, ...]) -> types.FunctionType:
    """It needs no source. Other globals resolve as before."""
    code, scope = function.__code__, function.__globals__
    if any(
        step.argval in names and "GLOBAL" not in step.opname and step.opcode in dis.hasname
        for step in dis.get_instructions(code)
    ):
        raise NotStockError("its rotation's name is also an attribute's")
    for name in names:
        scope.setdefault(
            f"_kernport_{name}", _rotation(name, global_reader(scope, name), _variants_of(scope, name))
        )
    renamed = tuple(f"_kernport_{name}" if name in names else name for name in code.co_names)
    return with_code(function, code.replace(co_names=renamed), function.__closure__)


def hook_check(function: types.FunctionType, names: tuple[str, ...]) -> Callable[[Any], str | None]:
    """From an attention to why it must call those rotations after all."""
    readers = [global_reader(function.__globals__, name) for name in names]
    return lambda module: _HOOKED if any(_has_hooks(module, read()) for read in readers) else None


def _rotation(name: str, read: Callable[[], Any], variants: Variants) -> Forward:
    def rotate(*args: Any, **kwargs: Any) -> Any:
        both, others = args[:2], args[2:]
        if len(both) == 2 and isinstance(both[0], Deferred) and isinstance(both[1], Deferred):
            heads = both[0].heads, both[1].heads
            variant = as_in_forward(variants, variants.find(function_of(read()), (*heads, *others), kwargs))
            tables = variant and variant.tables and variant.tables(*heads, *others, **kwargs)
            if results := tables and rotated(both, *tables):
                return results
        args = (*map(computed, both), *others)
        chosen = variants.choose(variants, "rope", name, read(), function_of(read()), args, kwargs)
        return chosen(*args, **kwargs)

    return rotate


def _has_hooks(attention: Any, rotation: Any) -> bool:
    """The hub's decorator makes the function a module, and gives each attention its own too."""
    for each in rotation, *attention.__dict__.get("_kernel_funcs", {}).values():
        if isinstance(each, torch.nn.Module) and not may_be_skipped(each):
            return True
    return False
