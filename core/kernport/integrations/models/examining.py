"""Decides for each module of a model whether its forward is replaced."""

import math
import re
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kernport.integrations.models import rules, swapping
from kernport.integrations.models.parts.attention import recognize_rotations
from kernport.integrations.models.parts.experts import patch_experts, restore_experts
from kernport.integrations.models.parts.layers import Rewrite, recognize_layer, rewritten_forward
from kernport.integrations.models.parts.lora import SWITCHED_OFF
from kernport.integrations.models.parts.loss import is_transformers_model, loss_forward
from kernport.integrations.models.parts.loss_probe import recognize_loss
from kernport.integrations.models.parts.projections import fits_gated_mlp, recognize_lora
from kernport.integrations.models.parts.varlen_patching import patch_attention, restore_attention
from kernport.integrations.models.probing import declared_shape
from kernport.integrations.models.report import PatchEntry, PatchReport
from kernport.integrations.models.variants import Verdict
from kernport.nn.stock import NotStockError, home_of

# No name decides what is replaced. These only say which of the rest are worth a line in the report.
_LIKELY_PARTS = {
    r"Norm(Gated|1P)?$": "norms",
    r"(MLP|Mlp|FeedForward|FFN)$": "mlp",
    r"(ForCausalLM|LMHeadModel|ForConditionalGeneration)$": "loss",
}
_REASONS = {
    "loss": "its forward has no cross entropy of a vocabulary's logits",
    "experts": "it does not use transformers' experts interface",
    "attention": "it does not use transformers' attention interface",
    "other": "no rule has this part",
}
_LARGE_SHARE = 0.01
"""Of the model's parameters, in all the modules of a class."""


def patch_parts(model: torch.nn.Module, wanted: dict[str, bool]) -> PatchReport:
    """A part that `wanted` does not name is patched."""
    for module in model.modules():
        restore(module)
        if isinstance(module, torch.nn.Linear) and not wanted.get("lora", True):
            vars(module)[SWITCHED_OFF] = True
    rules.refresh()
    routes = patch_attention(model, is_wanted=wanted.get("attention", True))
    entries, large, absorbed = [], _large_classes(model), set[torch.nn.Module]()
    for name, module in model.named_modules():
        cls = swapping.original_class(type(module))
        verdicts = [] if module in absorbed else _examine(module, cls, absorbed, wanted)
        if module in routes:
            verdicts.append(routes[module])
        elif verdicts and not verdicts[0].part and (part := _likely_part(module, large)):
            verdicts[0] = Verdict(part=part, reason=_REASONS.get(part, verdicts[0].reason))
        entries += [
            PatchEntry(module=name, class_name=cls.__name__, part=each.part, op=each.op, reason=each.reason)
            for each in verdicts
            if each.part
        ]
    configs = (module.config for module in model.modules() if is_transformers_model(type(module)))
    return PatchReport(
        model=type(model).__name__,
        family=next((type(config).__name__.removesuffix("Config") for config in configs), None),
        replaced=tuple(entry for entry in entries if entry.op),
        left=tuple(entry for entry in entries if not entry.op),
    )


def restore(module: torch.nn.Module) -> None:
    swapping.restore(module)
    restore_experts(module)
    restore_attention(module)
    vars(module).pop(SWITCHED_OFF, None)


def fused_losses(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The modules whose forward defers their logits."""
    return [each for each in model.modules() if swapping.maker_of(each) is loss_forward]


def _examine(module: Any, cls: Any, absorbed: set[torch.nn.Module], wanted: dict[str, bool]) -> list[Verdict]:
    """Replaces its forward if a rule allows. `absorbed` gains the children whose code that includes."""
    if isinstance(module, torch.jit.ScriptModule):
        return [Verdict(part=None, reason="it is TorchScript")]
    if home_of(cls.forward).startswith("kernport.nn"):
        return [Verdict(part=None, reason="it uses the kernels already")]
    if experts := patch_experts(module, is_wanted=wanted.get("experts", True)):
        return [experts]
    is_new = not swapping.is_swapped(module)
    if is_new and (verdict := recognize_loss(module) or recognize_lora(module)):
        return _applied(module, [verdict], wanted)
    verdict, rotations = recognize_rotations(module) if is_new else (None, ())
    if verdict is None:
        variant = rules.variants_of(cls).foresee(cls.forward, module)
        verdict = (
            variant.verdict if variant else Verdict(part=None, reason="its forward is no Python function")
        )
        if verdict.mlp and fits_gated_mlp([*map(module.get_submodule, verdict.mlp)]):
            verdict = replace(verdict, op="gated_mlp")
        if variant and verdict.forward and verdict.part:
            (verdict,) = _applied(
                module, [replace(verdict, forward=partial(rules.traced_forward, verdict.part))], wanted
            )
            absorbed.update(map(module.get_submodule, variant.inlined) if verdict.op else ())
            return [verdict]
    if rotations := rotations if wanted.get("rope", True) else ():
        verdict = replace(verdict, forward=partial(rewritten_forward, Rewrite(rotations)))
    fusions = recognize_layer(module, rotations, wanted) if is_new else []
    return _applied(module, [verdict, *fusions], wanted)


def _applied(module: Any, verdicts: list[Verdict], wanted: dict[str, bool]) -> list[Verdict]:
    """The last one's forward does what those before it would."""
    verdicts = [
        each if wanted.get(each.part or "", True) else Verdict(part=each.part, reason="switched off")
        for each in verdicts
    ]
    try:
        if forwards := [each.forward for each in verdicts if each.forward]:
            swapping.swap(module, forwards[-1])
    except NotStockError as error:
        return [Verdict(part=each.part, reason=str(error)) if each.forward else each for each in verdicts]
    return verdicts


def _likely_part(module: torch.nn.Module, large: set[type]) -> str | None:
    name = type(module).__name__
    if part := next((part for pattern, part in _LIKELY_PARTS.items() if re.search(pattern, name)), None):
        return part
    if type(module) not in large or _is_layer(module):
        return None
    if "Expert" in name or any(len(declared_shape(each)) == 3 for each in module.parameters(recurse=False)):
        return "experts"
    return "attention" if "Attention" in name else "other"


def _large_classes(model: torch.nn.Module) -> set[type]:
    """Those whose own code does much of the work: they hold matrices, or the plain layers that have them."""
    sizes, total = Counter[type](), 0

    def visit(module: torch.nn.Module, owner: type) -> None:
        nonlocal total
        size = sum(math.prod(declared_shape(each)) for each in module.parameters(recurse=False))
        total += size
        if isinstance(module, torch.nn.Embedding):
            return
        if not _is_layer(module):
            owner = type(module)
        sizes[owner] += size
        for child in module.children():
            visit(child, owner)

    visit(model, type(model))
    return {cls for cls, size in sizes.items() if size and size >= _LARGE_SHARE * total}


def _is_layer(module: torch.nn.Module) -> bool:
    """One product or a container, also with an adapter or a quantized weight."""
    is_container = isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict | torch.nn.Sequential)
    return is_container or any(hasattr(module, name) for name in ("out_features", "out_channels", "nf"))
