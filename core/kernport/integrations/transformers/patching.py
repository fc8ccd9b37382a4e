"""Decides for each module of a model whether its forward is replaced."""

import sys
from functools import partial
from typing import Any

import torch

from kernport.integrations.transformers import activations, attention, causal_loss, heads, layers, swapping
from kernport.integrations.transformers.families import Family, Part, family_of
from kernport.integrations.transformers.report import PatchEntry, PatchReport
from kernport.nn.gated import OPS
from kernport.nn.stock import NotStockError, home_of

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
    entries = [entry for name, module in modules if (entry := _patch_module(name, module, wanted))]
    families = dict.fromkeys(family.name for _, module in modules if (family := family_of(type(module))))
    return PatchReport(
        model=type(model).__name__,
        family=", ".join(families) or None,
        replaced=tuple(entry for entry in entries if entry.op),
        left=tuple(entry for entry in entries if not entry.op),
    )


def unpatch(model: torch.nn.Module) -> None:
    """Undo `patch`."""
    for _, module in _named_modules("unpatch", model):
        swapping.restore(module)


def _named_modules(function: str, model: Any) -> list[tuple[str, torch.nn.Module]]:
    if not isinstance(model, torch.nn.Module):
        found = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise TypeError(f"{function} expects an instance of torch.nn.Module, but got {found}")
    return list(model.named_modules())


def _patch_module(name: str, module: torch.nn.Module, wanted: dict[str, bool]) -> PatchEntry | None:
    swapping.restore(module)
    cls: Any = swapping.original_class(type(module))
    family = family_of(cls)
    entry = partial(PatchEntry, module=name, class_name=cls.__name__)
    if not (known := _known_base(cls, family)):
        part = next((part for end, part in _LIKELY_PARTS.items() if cls.__name__.endswith(end)), None)
        if part is None or (family and part == "rope"):  # the rotation itself is in the attention
            return None
        return entry(part=part, reason="no family describes this class")

    base, part = known
    if not wanted[part]:
        return entry(part=part, reason="switched off")
    if home_of(cls.forward).startswith("kernport.nn"):
        return entry(part=part, reason="it uses the kernels already")
    try:
        if base in _TORCH_NORMS:
            (op, make_forward), reason = _TORCH_NORMS[base], ""
        else:
            assert family is not None
            (op, reason), make_forward = _op_of(module, part, family), partial(_FORWARDS[part], family)
        swapping.swap(module, make_forward)
    except NotStockError as error:
        return entry(part=part, reason=str(error))
    return entry(part=part, op=op, reason=reason)


def _known_base(cls: type, family: Family | None) -> tuple[type, Part] | None:
    """The first class in its MRO whose forward has a replacement."""
    for base in cls.__mro__:
        if part := "norms" if base in _TORCH_NORMS else family and family.part_of(base):
            return base, part
    return None


def _op_of(module: Any, part: Part, family: Family) -> tuple[str, str]:
    """The op that the module would run, and the reason if it is not the fastest one."""
    if part == "norms":
        return "rms_norm", ""
    if part == "mlp":
        name = activations.require_activation(getattr(module, family.activation), family.is_gated)
        return OPS[name] if family.is_gated else "torch.nn.functional.gelu", ""
    if part == "rope":
        if attention.rotation_has_hooks(module, sys.modules[family.module]):
            raise NotStockError("its rotation has hooks, or a forward of its own")
        return "rope", ""
    if not causal_loss.stock_loss_check(type(module))(module):
        raise NotStockError("it has a loss function of its own")
    if reason := heads.why_logits_are_needed(module.lm_head):
        return "cross_entropy", f"the logits are computed, because {reason}"
    return "linear_cross_entropy", ""
