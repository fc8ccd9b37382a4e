"""Whether a fused loss may use the LM head's weight instead of its logits, and how to reach that weight."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kernport.integrations.models.parts import adapters
from kernport.integrations.models.parts.wrapped_calls import Results, has_foreign_hooks, inside_call
from kernport.integrations.models.swapping import has_own_forward, inner_forward_name
from kernport.nn.inspection import has_plain_weight, hook_tables, is_plain_linear, linear_is_stock
from kernport.nn.stock import home_of
from kernport.specs.precision import lowered

Compute = Callable[[Tensor, Tensor, Any], Results]
"""Takes the rows, the weight and the bias, or None."""

_ALIGNMENT = 64


class Operands(NamedTuple):
    """A head that is only tensors."""

    weight: Tensor
    bias: Tensor | None

    @property
    def out_features(self) -> int:
        return self.weight.shape[0]

    def __call__(self, rows: Tensor) -> Tensor:
        return F.linear(rows, self.weight, self.bias)


def why_logits_are_needed(head: Any) -> str | None:
    if is_plain_linear(head):
        return None
    layers = adapters.linear_layers(head)
    is_linear = layers is None and type(head).forward is torch.nn.Linear.forward
    if not (layers or is_linear) or has_own_forward(head, inner_forward_name(head)):
        return f"the head, a {type(head).__name__}, has a forward of its own"
    if has_foreign_hooks(head):
        return "the head has hooks"
    if layers:
        return next(filter(None, map(why_logits_are_needed, layers)), None)
    if not (linear_is_stock() or _is_deepspeeds_linear()):
        return "other code has changed what torch.nn.Linear does"
    return (
        None if any(hook_tables(head)) or has_plain_weight(head) else "the head's weight is no plain tensor"
    )


def _is_deepspeeds_linear() -> bool:
    """ZeRO-3 replaces `F.linear` for good, with one that computes the same."""
    homes = home_of(torch.nn.Linear.forward), home_of(F.linear)
    return homes == ("torch.nn.modules.linear", "deepspeed.runtime.zero.linear")


def through_head(head: Any, rows: Tensor, compute: Compute) -> Results:
    """Runs `compute` inside the head's call: a sharded or offloaded head has its weight only then."""
    if isinstance(head, Operands):
        return compute(rows, *head)
    return inside_call(head, rows, partial(_with_operands, head, compute))


def _with_operands(head: Any, compute: Compute, rows: Tensor) -> Results:
    if (layers := adapters.linear_layers(head)) is None:
        return compute(rows, head.weight, head.bias)
    return _joined(layers, [rows, *adapters.low_rank_rows(head, rows)], compute, [])


def _joined(layers: Sequence[Any], inputs: Sequence[Tensor], compute: Compute, parts: list[Any]) -> Results:
    """A sum of linear layers is one layer, with their inputs and their weights side by side."""
    if layers:
        return through_head(
            layers[0], inputs[0], lambda *part: _joined(layers[1:], inputs[1:], compute, [*parts, part])
        )
    if len(parts) == 1:
        return compute(*parts[0])
    rows, weights, (bias, *_) = zip(*[lowered(*part) for part in parts], strict=True)
    dtype = weights[0].dtype
    return compute(
        _side_by_side(rows, dtype), _side_by_side(weights, dtype), None if bias is None else bias.clone()
    )


def _side_by_side(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """With zeros up to an aligned width."""
    width = sum(each.shape[-1] for each in tensors)
    padding = tensors[0].new_zeros(*tensors[0].shape[:-1], -width % _ALIGNMENT)
    return torch.cat([each.to(dtype) for each in (*tensors, padding)], -1)


def as_operands(head: Any, rows: Tensor) -> tuple[Operands, Tensor]:
    """Copies of the head's tensors, which outlast its call and an optimizer's step, and the rows for them."""
    is_joined = not isinstance(head, Operands) and adapters.has_low_rank(head)
    rows, *operands = through_head(head, rows, lowered if is_joined else _copies)
    return Operands(*operands), rows


def _copies(*operands: Any) -> Results:
    """A cast has made one already."""
    pairs = zip(operands, lowered(*operands), strict=True)
    return tuple(cast.clone() if cast is given and given is not None else cast for given, cast in pairs)
