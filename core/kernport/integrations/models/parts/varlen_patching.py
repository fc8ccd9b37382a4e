"""Decides which attention modules reach `varlen_attention`, and finds the modules that build their masks."""

import sys
from functools import partial
from types import FunctionType
from typing import Any

import torch

from kernport.integrations.models import swapping
from kernport.integrations.models.callees import forward_and_callees
from kernport.integrations.models.parts import masks, varlen
from kernport.integrations.models.parts.config_views import remove_view
from kernport.integrations.models.parts.lazy_masks import MASKING
from kernport.integrations.models.variants import Verdict
from kernport.nn.stock import home_of


def patch_attention(model: torch.nn.Module, *, is_wanted: bool) -> dict[torch.nn.Module, Verdict]:
    """A verdict for each module that calls transformers' attention interface."""
    verdicts: dict[torch.nn.Module, Verdict] = {}
    functions: dict[type, list[FunctionType]] = {}

    def visit(module: Any, default: str | None, mask_builders: list[Any]) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            return
        cls: Any = swapping.original_class(type(module))
        if hasattr(cls, "_supports_sdpa"):
            default = masks.SDPA if cls._supports_sdpa else masks.EAGER
        if hasattr(vars(module).get("config"), "_attn_implementation"):
            code = functions[cls] = functions.get(cls) or forward_and_callees(cls)
            if code and _calls_interface(code[0]):
                reason = _route(module, cls, code, default, mask_builders) if is_wanted else "switched off"
                op = None if reason else "varlen_attention"
                verdicts[module] = Verdict(part="attention", op=op, reason=reason)
            elif any(home_of(each) == MASKING for each in code) and not _compares_name(code, default):
                mask_builders = [*mask_builders, module]
        for child in module.children():
            if child not in verdicts:
                visit(child, default, mask_builders)

    visit(model, None, [])
    return verdicts


def restore_attention(module: Any) -> None:
    remove_view(module, varlen.AttentionView)
    remove_view(module, masks.MaskView)
    for key in _our_hooks(module._forward_pre_hooks):
        del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
    for key in _our_hooks(module._forward_hooks):
        del module._forward_hooks[key], module._forward_hooks_always_called[key]


def _our_hooks(table: dict[int, Any]) -> list[int]:
    ours = masks.enter_mask_view, masks.leave_mask_view
    return [key for key, hook in table.items() if getattr(hook, "func", hook) in ours]


def _route(module: Any, cls: type, code: list[FunctionType], default: str | None, builders: list[Any]) -> str:
    """Gives the reason if it does not. No config records who chose, so only the default is replaced."""
    if (name := module.config._attn_implementation) != default or name is None:
        return f"{name!r} is not its model's default, so it was chosen"
    if not builders:
        return "its mask is not from transformers' mask interface, or its model reads the implementation"
    if _compares_name(code, name) or swapping.has_own_forward(module, swapping.inner_forward_name(module)):
        return "its own code may depend on the implementation"
    view = varlen.AttentionView(module.config, name, cls)
    if view._refusal:
        return str(view._refusal)
    if name == masks.EAGER and not (view._form.applies_softcap or view._form.has_sinks):
        return "its model has no SDPA, and neither a softcap nor sinks explain that"
    module.config = view
    for builder in builders:
        if not _our_hooks(builder._forward_hooks):
            builder.register_forward_pre_hook(partial(masks.enter_mask_view, view), with_kwargs=True)
            builder.register_forward_hook(masks.leave_mask_view, prepend=True, always_call=True)
    return ""


def _calls_interface(forward: FunctionType) -> bool:
    """A few models have an interface of their own."""
    shared = getattr(sys.modules.get(varlen.MODELING), varlen.INTERFACE, False)
    return (
        varlen.INTERFACE in forward.__code__.co_names and forward.__globals__.get(varlen.INTERFACE) is shared
    )


def _compares_name(functions: list[FunctionType], name: str | None) -> bool:
    """Such code would take another branch for ours."""
    return any(
        "_attn_implementation" in code.co_names
        and any(name in (each if isinstance(each, tuple | frozenset) else [each]) for each in code.co_consts)
        for code in (function.__code__ for function in functions)
    )
