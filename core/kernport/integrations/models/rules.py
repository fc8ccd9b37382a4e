"""The rules for a module whose whole forward can be traced: those of users and plugins, and then ours."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernport.backends.discovery import working_plugins
from kernport.integrations.models.parts.added import apply_rule
from kernport.integrations.models.parts.mlp import recognize_mlp
from kernport.integrations.models.parts.norms import recognize_norm
from kernport.integrations.models.parts.rotations import recognize_rotation
from kernport.integrations.models.swapping import Forward, may_be_skipped, ours
from kernport.integrations.models.variants import RMSNorm, TraceRule, Variants, Verdict
from kernport.records import PatchRule

_added: list[PatchRule] = []
_in_force: list[PatchRule] = []
_by_class: dict[type, Variants] = {}


def add_patch_rule(rule: PatchRule) -> None:
    """Teach later calls of `patch` one more form. It goes before the earlier rules."""
    if not isinstance(rule, PatchRule):
        raise TypeError(f"add_patch_rule expects a kernport.PatchRule, but got a {type(rule).__name__}")
    _added.insert(0, rule)


def refresh() -> None:
    """What was traced under other rules is forgotten."""
    rules = [*_added, *(rule for plugin in working_plugins() for rule in plugin.patch_rules)]
    if rules != _in_force:
        _in_force[:] = rules
        for variants in _by_class.values():
            variants.known.clear()


def _trace_rules() -> Sequence[TraceRule]:
    return [
        *(partial(apply_rule, rule) for rule in _in_force),
        recognize_norm,
        recognize_mlp,
        recognize_rotation,
    ]


def variants_of(cls: type) -> Variants:
    return _by_class.setdefault(cls, Variants(_trace_rules, is_method=True))


def traced_forward(part: str, cls: Any) -> Forward:
    refresh()  # a pickled model's process may never call `patch`
    variants, name = variants_of(cls), cls.__name__

    def forward(*args: Any, **kwargs: Any) -> Any:
        return variants.choose(args[0], part, name, cls.forward, cls.forward, args, kwargs)(*args, **kwargs)

    def verdict_for(module: Any, x: Tensor) -> Verdict | None:
        variant = variants.find(cls.forward, (module, x), {})
        return variant.verdict if variant and variant.verdict.part == part else None

    forward.verdict_for = verdict_for  # type: ignore[attr-defined]
    return forward


def verdict_of(module: Any, x: Tensor) -> Verdict | None:
    """What `module(x)` would run, if that is a replacement with nothing around it."""
    find = getattr(ours(module), "verdict_for", None) if isinstance(module, torch.nn.Module) else None
    return find(module, x) if find and may_be_skipped(module) else None


def rms_norm_of(module: Any, x: Tensor) -> RMSNorm | None:
    verdict = verdict_of(module, x)
    return verdict.rms_norm(module, x) if verdict and verdict.rms_norm else None
