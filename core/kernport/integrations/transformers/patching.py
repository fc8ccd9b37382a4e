"""Decides for each module of a model whether its forward is replaced."""

import inspect
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kernport.integrations.transformers import attention, causal_loss, layers, swapping
from kernport.integrations.transformers.families import Family, Part, family_of
from kernport.integrations.transformers.report import PatchEntry, PatchReport
from kernport.nn.gated import OPS

_TORCH_NORMS: dict[type, tuple[str, swapping.MakeForward]] = {
    torch.nn.LayerNorm: ("layer_norm", layers.torch_layer_norm_forward),
    torch.nn.RMSNorm: ("rms_norm", layers.torch_rms_norm_forward),
}
_FORWARDS = {
    "norms": layers.norm_forward,
    "mlp": layers.mlp_forward,
    "rope": attention.attention_forward,
    "loss": causal_loss.causal_forward,
}
# Other classes with such names are worth a line in the report.
_LIKELY_PARTS: dict[str, Part] = {
    "Norm": "norms",
    "MLP": "mlp",
    "RotaryEmbedding": "rope",
    "ForCausalLM": "loss",
    "LMHeadModel": "loss",
    "ForConditionalGeneration": "loss",
}


def patch(
    model: torch.nn.Module, *, norms: bool = True, mlp: bool = True, rope: bool = True, loss: bool = True
) -> PatchReport:
    """Make this one model use the kernels, in place. Its parameters and state dict stay as they are.

    In training, a call with `labels` then returns no logits, unless it passes `return_logits=True`.
    A later call of `patch` switches parts on and off.
    """
    wanted = {"norms": norms, "mlp": mlp, "rope": rope, "loss": loss}
    modules = _named_modules("patch", model)
    entries = [entry for name, module in modules if (entry := _settle(name, module, wanted))]
    families = dict.fromkeys(family.name for _, module in modules if (family := family_of(type(module))))
    return PatchReport(
        model=type(model).__name__,
        family=", ".join(families) or None,
        replaced=tuple(entry for entry in entries if entry.op),
        left=tuple(entry for entry in entries if not entry.op),
    )


def unpatch(model: torch.nn.Module) -> None:
    """Take back `patch`."""
    for _, module in _named_modules("unpatch", model):
        if swapping.is_swapped(module):
            swapping.restore(module)


def _named_modules(function: str, model: Any) -> list[tuple[str, torch.nn.Module]]:
    if not isinstance(model, torch.nn.Module):
        found = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise TypeError(f"{function} expects an instance of torch.nn.Module, but got {found}")
    return list(model.named_modules())


def _settle(name: str, module: torch.nn.Module, wanted: dict[str, bool]) -> PatchEntry | None:
    cls = swapping.original_class(type(module))
    family = family_of(cls)
    entry = partial(PatchEntry, module=name, class_name=cls.__name__)
    if not (known := _known_base(cls, family)):
        part = next((part for end, part in _LIKELY_PARTS.items() if cls.__name__.endswith(end)), None)
        if part is None or (family and part == "rope"):  # the rotation itself is in the attention
            return None
        return entry(part=part, reason="no family describes this class")

    base, part = known
    if not wanted[part]:
        outcome = entry(part=part, reason="switched off")
    elif reason := _why_not_itself(module, cls, base):
        outcome = entry(part=part, reason=reason)
    elif base in _TORCH_NORMS:
        outcome = entry(part=part, op=_TORCH_NORMS[base][0])
    else:
        assert family is not None
        outcome = _with_op(entry(part=part), module, base, family)

    if outcome.op and not swapping.is_swapped(module):
        if family and base not in _TORCH_NORMS:
            swapping.swap(module, partial(_FORWARDS[part], family))
        else:
            swapping.swap(module, _TORCH_NORMS[base][1])
    elif not outcome.op and swapping.is_swapped(module):
        swapping.restore(module)
    return outcome


def _known_base(cls: type, family: Family | None) -> tuple[type, Part] | None:
    """The class that it is or derives from, of those whose forward has a replacement."""
    parts = {family.prefix + end: part for end, part in family.classes} if family else {}
    for base in cls.__mro__:
        if base in _TORCH_NORMS:
            return base, "norms"
        if family and base.__module__ == family.module and base.__name__ in parts:
            return base, parts[base.__name__]
    return None


def _why_not_itself(module: torch.nn.Module, cls: Any, base: Any) -> str | None:
    """Why the module may not compute what its known base does."""
    if cls.forward.__module__.startswith("kernport.nn"):
        return "it uses the kernels already"
    # Gemma's norms keep their formula in `_norm`.
    if any(getattr(cls, method, None) is not getattr(base, method, None) for method in ("forward", "_norm")):
        return f"it overrides the forward of {base.__name__}"
    if inspect.unwrap(base.forward).__module__ != base.__module__:
        return "other code has replaced its class's forward"
    if not (swapping.is_swapped(module) or swapping.runs_class_forward(module)):
        return "other code has replaced its forward; patch before that"
    return None


def _with_op(entry: PatchEntry, module: Any, base: Any, family: Family) -> PatchEntry:
    if entry.part == "norms":
        return replace(entry, op="rms_norm")
    if entry.part == "mlp":
        activation = getattr(module, family.activation)
        if name := layers.find_activation(activation, family.is_gated):
            return replace(entry, op=OPS[name] if family.is_gated else "torch.nn.functional.gelu")
        return replace(entry, reason=f"no kernel has the activation {type(activation).__name__}")
    if entry.part == "rope":
        reason = attention.why_rotation_stays(base.forward)
        return replace(entry, reason=reason) if reason else replace(entry, op="rope")
    if causal_loss.has_own_loss(module):
        return replace(entry, reason="it has a loss function of its own")
    if reason := causal_loss.why_logits_are_needed(module.lm_head):
        return replace(entry, op="cross_entropy", reason=f"the logits are computed, because {reason}")
    return replace(entry, op="linear_cross_entropy")
