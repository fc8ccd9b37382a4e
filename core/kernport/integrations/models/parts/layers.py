"""A decoder layer's or an attention's forward, rewritten where its children's calls can be fused."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch

from kernport.dispatch.checkpointing import as_in_forward
from kernport.integrations.models import rules
from kernport.integrations.models.calls import left_to
from kernport.integrations.models.parts import attention, fused
from kernport.integrations.models.parts.projections import is_projection, may_fuse
from kernport.integrations.models.rewriting import peepholes, source, syntax
from kernport.integrations.models.swapping import Forward, may_be_skipped, original_class
from kernport.integrations.models.variants import Readers, Verdict
from kernport.nn.stock import NotStockError


class Rewrite(NamedTuple):
    """The names of the global functions and of the children that it concerns."""

    rotations: tuple[str, ...] = ()
    linears: tuple[str, ...] = ()
    norms: tuple[str, ...] = ()


def recognize_layer(module: Any, rotations: tuple[str, ...], wanted: Mapping[str, bool]) -> list[Verdict]:
    """One for each op that it gains."""
    function = inspect.unwrap(type(module).forward)
    if not (module._modules and isinstance(function, FunctionType)):
        return []
    if hasattr(module, "kernel_layer_name") and not rotations:  # a hub kernel for all of it would gain more
        return []
    children = {name: child for name, child in module.named_children() if name in function.__code__.co_names}
    linears = tuple(name for name, child in children.items() if is_projection(child))
    norms = tuple(
        name for name, child in children.items() if wanted.get("norms", True) and _is_rms_norm(child)
    )
    if not (rotations or norms or len(linears) > 1):
        return []
    # Without the names that it does not use, a class's instances get one subclass, by which FSDP finds them.
    ops = _rewritten(function, Rewrite(rotations, linears, norms)).ops
    norms = (*ops.get("add_rms_norm", ()), *ops.get("rms_norm_rope", ()))
    forward = partial(rewritten_forward, Rewrite(rotations, linears if "linears" in ops else (), norms))
    verdicts = []
    for op, names in ops.items():
        taken = [children[name] for name in names]
        fuses = may_fuse(taken) if op == "linears" else all(map(may_be_skipped, taken))
        reason = "" if fuses else f"{', '.join(names)}: one has hooks, or is not plain"
        verdicts.append(Verdict(part="layers", op=op if fuses else None, forward=forward, reason=reason))
    return verdicts


def _is_rms_norm(module: Any) -> bool:
    if module._modules or isinstance(module, torch.jit.ScriptModule | torch.nn.Linear):
        return False
    cls: Any = original_class(type(module))
    variant = rules.variants_of(cls).foresee(cls.forward, module)
    return bool(variant and variant.verdict.rms_norm)


class _Rewritten(NamedTuple):
    function: FunctionType
    ops: Mapping[str, tuple[str, ...]] = {}
    """Each with the children that it stands for."""
    readers: Readers | None = None


_known: dict[tuple[Any, Rewrite], _Rewritten] = {}


def _rewritten(function: FunctionType, rewrite: Rewrite) -> _Rewritten:
    if (key := ((function, function.__code__), rewrite)) not in _known:
        _known[key] = _rewrite(function, rewrite)
    return _known[key]


def _rewrite(function: FunctionType, rewrite: Rewrite) -> _Rewritten:
    if not (rewrite.linears or rewrite.norms) or (tree := source.tree_of(function)) is None:
        return _Rewritten(function)
    forward = syntax.Forward(tree)
    residuals = peepholes.fuse_residuals(forward, rewrite.norms)
    qk_norms = peepholes.defer_norms(forward, rewrite.norms, rewrite.rotations)
    group, reads_input = peepholes.share_inputs(forward, rewrite.linears)
    projections = group or (rewrite.linears if rewrite.rotations else ())
    ops = {"add_rms_norm": residuals, "linears": projections, "rms_norm_rope": qk_norms}
    return _Rewritten(
        source.function_from(tree, function, {peepholes.HELPERS: fused}),
        {op: names for op, names in ops.items() if names},
        Readers(forward.input, group) if reads_input else None,
    )


def rewritten_forward(rewrite: Rewrite, cls: Any) -> Forward:
    original = cls.forward
    if not isinstance(inner := inspect.unwrap(original), FunctionType):
        raise NotStockError("its forward is no Python function")
    code, (function, _, readers) = inner.__code__, _rewritten(inner, rewrite)
    patched = source.inside_decorators(
        original, lambda _: attention.with_our_rotations(function, rewrite.rotations)
    )
    why_unrotated: Callable[[Any], str | None] = attention.hook_check(inner, rewrite.rotations)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_stock = cls.forward is original and inner.__code__ is code
        reason = why_unrotated(self) if is_stock else "other code has replaced its class's forward"
        reason = as_in_forward(self, reason)
        return (left_to(cls.forward, cls.__name__, reason) if reason else patched)(self, *args, **kwargs)

    forward.readers = lambda: readers if cls.forward is original else None  # type: ignore[attr-defined]
    return forward
