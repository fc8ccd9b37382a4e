"""Calls of linear layers, plain or with LoRA, as `linears` and `gated_mlp`.

A layer with hooks, with a forward of its own or of any other kind is called as usual.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kernport.dispatch.checkpointing import as_in_forward
from kernport.integrations.models.calls import is_launch_bound, left_to
from kernport.integrations.models.parts import lora
from kernport.integrations.models.swapping import Forward, may_be_skipped
from kernport.integrations.models.variants import Verdict
from kernport.nn.gated import OPS, fused_mlp
from kernport.nn.inspection import can_fuse, is_plain_linear
from kernport.ops import linears
from kernport.specs.common import is_autocast


def is_projection(module: Any) -> bool:
    """Whether it is of a kind that may be fused."""
    return type(module) is torch.nn.Linear or (module is not None and lora.is_lora(module))


def may_fuse(layers: Sequence[Any]) -> bool:
    for layer in layers:
        is_lora = isinstance(layer, torch.nn.Module) and lora.is_lora(layer)
        if not (
            (may_be_skipped(layer) and not lora.why_unfused(layer)) if is_lora else is_plain_linear(layer)
        ):
            return False
    return True


def _bases(layers: Sequence[Any]) -> list[Any]:
    return [layer.base_layer if lora.is_lora(layer) else layer for layer in layers]


def _has_adapters(layers: Sequence[Any]) -> bool:
    return any(lora.active_adapters(layer) for layer in layers)


def _is_plain_inference(layers: Sequence[Any]) -> bool:
    """Asked first, since the other checks would slow a decoding step, which the host paces."""
    if torch.is_grad_enabled():
        return False
    for layer in layers:  # noqa: SIM110 - a generator costs twice as much
        if type(layer) is not torch.nn.Linear:
            return False
    return True


def _fused(x: Tensor, layers: Sequence[Any]) -> tuple[Tensor, ...]:
    weights, biases = [base.weight for base in _bases(layers)], [base.bias for base in _bases(layers)]
    if not _has_adapters(layers):
        return linears(x, weights, biases)
    if not any(lora.has_dropout(layer) for layer in layers):
        return linears(x, weights, biases, **lora.adapters_of(layers)._asdict())
    rows, lora_b, scale = lora.adapters_of(layers, x)
    return linears(x, weights, biases, lora_rows=rows, lora_b=lora_b, lora_scale=scale)


def shared(x: Any, *layers: Any) -> tuple[Tensor, ...] | None:
    """Their results, or None where they must be called, or nothing is gained."""
    if _is_plain_inference(layers):
        return None
    fuses = can_fuse(x) and may_fuse(layers) and (_gains_in_backward(x, layers) or _has_adapters(layers))
    return _fused(x, layers) if as_in_forward(layers[0], fuses) else None


def _gains_in_backward(x: Tensor, layers: Sequence[Any]) -> bool:
    """Input gradients accumulate in place, and under autocast a weight's gradient needs no cast."""
    return torch.is_grad_enabled() and (
        (len(layers) > 1 and x.requires_grad)
        or (is_autocast(x) and any(base.weight.dtype == torch.float32 for base in _bases(layers)))
    )


def projected(layer: Any, x: Any) -> Any:
    results = shared(x, layer)
    return results[0] if results else layer(x)


def fits_gated_mlp(layers: Sequence[Any]) -> bool:
    if not may_fuse(layers) or any(lora.has_dropout(layer) for layer in layers):
        return False
    gate, up, _ = _bases(layers)
    return bool(gate.weight.shape == up.weight.shape)


def through_mlp(x: Any, gate: Any, up: Any, down: Any, activation: str) -> Tensor | None:
    """As `shared`."""
    layers = gate, up, down
    is_slower = not torch.is_grad_enabled() and (is_dynamo_compiling() or is_launch_bound(x))
    if is_slower and _is_plain_inference(layers):
        return None
    fuses = can_fuse(x, "gated_mlp", (OPS[activation],)) and fits_gated_mlp(layers)
    fuses = fuses and (not is_slower or _has_adapters(layers))
    if not as_in_forward(down, fuses):
        return None
    adapters = lora.adapters_of(layers)._asdict() if _has_adapters(layers) else {}
    return fused_mlp(x, _bases(layers), activation, **adapters)


def recognize_lora(module: Any) -> Verdict | None:
    if not (lora.is_lora(module) and len(module.lora_A)):
        return None
    reason = lora.why_unfused(module)
    return (
        Verdict(part="lora", reason=reason)
        if reason
        else Verdict(part="lora", op="linears", forward=partial(lora_forward))
    )


def lora_forward(cls: Any) -> Forward:
    def forward(self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        reason = "it has further arguments" if args or kwargs else lora.why_unfused(self)
        reason = as_in_forward(
            self, reason or (None if can_fuse(x) else "its input is watched, or no plain tensor")
        )
        if reason or not lora.active_adapters(self):
            return (left_to(cls.forward, cls.__name__, reason) if reason else cls.forward)(
                self, x, *args, **kwargs
            )
        return _fused(x, [self])[0]

    return forward
