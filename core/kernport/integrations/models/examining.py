"""Decides for each module of a model whether its forward is replaced."""

import math
import re
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kernport.integrations.models import rules, swapping
from kernport.integrations.models.parts.attention import recognize_attention
from kernport.integrations.models.parts.experts import patch_experts, restore_experts
from kernport.integrations.models.parts.loss import is_transformers_model, loss_forward
from kernport.integrations.models.parts.loss_probe import recognize_loss
from kernport.integrations.models.probing import declared_shape
from kernport.integrations.models.report import PatchEntry, PatchReport
from kernport.integrations.models.variants import Verdict
from kernport.nn.stock import NotStockError, home_of

# Rules for modules whose forward cannot be traced whole. A verdict's `forward` builds a class's replacement.
_MODULE_RULES = recognize_loss, recognize_attention
# No name decides what is replaced. These only say which of the rest are worth a line in the report.
_LIKELY_PARTS = {
    r"Norm(Gated|1P)?$": "norms",
    r"(MLP|Mlp|FeedForward|FFN)$": "mlp",
    r"(ForCausalLM|LMHeadModel|ForConditionalGeneration)$": "loss",
}
_REASONS = {
    "loss": "its forward has no cross entropy of a vocabulary's logits",
    "experts": "it does not use transformers' experts interface",
    **dict.fromkeys(("attention", "other"), "no rule has this part"),
}
_LARGE_SHARE = 0.01
"""Of the model's parameters, in all the modules of a class."""


def patch_parts(model: torch.nn.Module, wanted: dict[str, bool]) -> PatchReport:
    """A part that `wanted` does not name is patched."""
    for module in model.modules():
        swapping.restore(module)
        restore_experts(module)
    rules.refresh()
    entries, large, absorbed = [], _large_classes(model), set[torch.nn.Module]()
    for name, module in model.named_modules():
        cls = swapping.original_class(type(module))
        verdict = Verdict(part=None) if module in absorbed else _examine(module, cls, absorbed, wanted)
        if not verdict.part and verdict.reason and (part := _likely_part(module, large)):
            verdict = Verdict(part=part, reason=_REASONS.get(part, verdict.reason))
        if part := verdict.part:
            entries.append(
                PatchEntry(
                    module=name, class_name=cls.__name__, part=part, op=verdict.op, reason=verdict.reason
                )
            )
    configs = (module.config for module in model.modules() if is_transformers_model(type(module)))
    return PatchReport(
        model=type(model).__name__,
        family=next((type(config).__name__.removesuffix("Config") for config in configs), None),
        replaced=tuple(entry for entry in entries if entry.op),
        left=tuple(entry for entry in entries if not entry.op),
    )


def fused_losses(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The modules whose forward defers their logits."""
    return [each for each in model.modules() if swapping.maker_of(each) is loss_forward]


def _examine(module: Any, cls: Any, absorbed: set[torch.nn.Module], wanted: dict[str, bool]) -> Verdict:
    """Replaces its forward if a rule allows. `absorbed` gains the children whose code that includes."""
    if isinstance(module, torch.jit.ScriptModule):
        return Verdict(part=None, reason="it is TorchScript")
    if home_of(cls.forward).startswith("kernport.nn"):
        return Verdict(part=None, reason="it uses the kernels already")
    if experts := patch_experts(module, is_wanted=wanted.get("experts", True)):
        return experts
    inlined: list[torch.nn.Module] = []
    verdict = (
        None
        if swapping.is_swapped(module)
        else next(filter(None, (rule(module) for rule in _MODULE_RULES)), None)
    )
    if verdict is None:
        variant = rules.variants_of(cls).foresee(cls.forward, module)
        verdict = (
            variant.verdict if variant else Verdict(part=None, reason="its forward is no Python function")
        )
        if variant and verdict.forward and verdict.part:
            verdict = replace(verdict, forward=partial(rules.traced_forward, verdict.part))
            inlined = [*map(module.get_submodule, variant.inlined)]
    if verdict.part and not wanted.get(verdict.part, True):
        return Verdict(part=verdict.part, reason="switched off")
    if verdict.forward:
        try:
            swapping.swap(module, verdict.forward)
        except NotStockError as error:
            return Verdict(part=verdict.part, reason=str(error))
        absorbed.update(inlined)
    return verdict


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
