"""PEFT's LoRA linear layer, as the operands of `linears`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kernport.dispatch.interception import constant_while_tracing
from kernport.integrations.models.swapping import may_be_skipped, theirs
from kernport.nn.inspection import is_plain_linear
from kernport.nn.stock import home_of
from kernport.specs.common import is_autocast

SWITCHED_OFF = "_kernport_keeps_lora"
"""A mark on a linear layer, which PEFT may wrap only after `patch`."""
_RANK_MULTIPLE = 8
"""For aligned rows."""


class Adapters(NamedTuple):
    """The keywords of `linears`."""

    lora_a: list[Any]
    lora_b: list[Any]
    lora_scale: float


@constant_while_tracing
def _is_pefts(forward: Any) -> bool:
    return (home_of(forward), forward.__qualname__) == ("peft.tuners.lora.layer", "Linear.forward")


def is_lora(module: Any) -> bool:
    return "lora_A" in module._modules


def active_adapters(module: Any) -> list[str]:
    if not is_lora(module) or module.disable_adapters or module.merged:
        return []
    return [name for name in module.active_adapters if name in module.lora_A]


def why_unfused(module: Any) -> str | None:
    """Whether its forward is more than a sum of plain products. Hooks on itself are the caller's matter."""
    base = module.base_layer
    if SWITCHED_OFF in vars(base):
        return "switched off"
    if not (_is_pefts(theirs(module)) and hasattr(module, "lora_variant")):
        return (
            "it is not PEFT's plain linear layer: its base is quantized or of another kind, or it is changed"
        )
    if not is_plain_linear(base):
        return "its base is not a plain linear layer, or has hooks"
    if module.disable_adapters and module.merged:
        return "its call has to unmerge the adapters"
    for name in active_adapters(module):
        lora_a, lora_b = module.lora_A[name], module.lora_B[name]
        if name in module.lora_variant:
            return "its adapter is a variant, such as DoRA"
        if not (is_plain_linear(lora_a) and is_plain_linear(lora_b)) or lora_b.bias is not None:
            return "its adapter has a bias or hooks, or is sharded"
        is_wider = base.weight.dtype == torch.float16 != lora_a.weight.dtype
        if is_wider and not is_autocast(base.weight):
            return "its adapter's gradients could underflow in the base's float16"
    return None


def has_dropout(module: Any) -> bool:
    for name in active_adapters(module):
        dropout = module.lora_dropout[name]
        is_idle = type(dropout) is torch.nn.Dropout and not (dropout.training and dropout.p)
        if not ((is_idle or type(dropout) is torch.nn.Identity) and may_be_skipped(dropout)):
            return True
    return False


def adapters_of(modules: Sequence[Any], x: Tensor | None = None) -> Adapters:
    """A layer's active adapters become one. With `x`, PEFT's own code gives the rows, in place of A."""
    names = [active_adapters(module) for module in modules]
    scales = [module.scaling[name] for module, own in zip(modules, names, strict=True) for name in own]
    is_common = all(scale == scales[0] for scale in scales)
    lora_a, lora_b = [], []
    for module, own in zip(modules, names, strict=True):
        firsts = [module.lora_A[name].weight for name in own] if x is None else _rows(module, own, x)
        seconds = [module.lora_B[name].weight for name in own]
        if not is_common:
            seconds = [second * module.scaling[name] for second, name in zip(seconds, own, strict=True)]
        lora_a.append(_joined(firsts, -2 if x is None else -1))
        lora_b.append(_joined(seconds, -1))
    return Adapters(lora_a, lora_b, scales[0] if scales and is_common else 1.0)


def _rows(module: Any, names: Sequence[str], x: Tensor) -> list[Tensor]:
    """In the adapter's dtype, on which a dropout's draws depend."""
    rows = []
    for name in names:
        x = module._cast_input_dtype(x, module.lora_A[name].weight.dtype)
        rows.append(module.lora_A[name](module.lora_dropout[name](x)))
    return rows


def _joined(parts: list[Tensor], dim: int) -> Tensor | None:
    """Along the rank."""
    if not parts:
        return None
    joined = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
    padding = -joined.shape[dim] % _RANK_MULTIPLE
    return F.pad(joined, (0, 0, 0, padding)[-2 if dim == -1 else 0 :]) if padding else joined
