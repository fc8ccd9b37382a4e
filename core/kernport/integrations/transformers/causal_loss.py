"""The forward that replaces a causal language model's, so that its loss needs no logits."""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernport.integrations.transformers.families import Family
from kernport.integrations.transformers.layers import Forward
from kernport.integrations.transformers.swapping import inner_forward_name, is_swapped, runs_class_forward
from kernport.nn.inspection import has_plain_weight, hooks_of, is_plain_linear
from kernport.ops import cross_entropy, linear_cross_entropy


def causal_forward(family: Family, original: Forward) -> Forward:
    names = list(inspect.signature(original).parameters)[1:]
    labels_at = names.index("labels")
    modeling = sys.modules[family.module]
    output_class = getattr(modeling, family.output)
    kept_positions = getattr(modeling, "slice_logits_to_keep", _kept_positions)
    passed_on = [
        field.name for field in dataclasses.fields(output_class) if field.name not in ("loss", "logits")
    ]

    def forward(self: Any, *args: Any, return_logits: bool | None = None, **kwargs: Any) -> Any:
        labels = args[labels_at] if len(args) > labels_at else kwargs.get("labels")
        # accelerate's wrapper for mixed precision goes on calling this after `unpatch`.
        if labels is None or not is_swapped(self) or has_own_loss(self):
            return original(self, *args, **kwargs)
        named = dict(**{names[position]: arg for position, arg in enumerate(args)}, **kwargs)
        del named["labels"]
        return_dict = named.pop("return_dict", None)
        targets, settings = _targets(labels, named), _settings(named)
        if return_logits is None:
            return_logits = not (self.training and torch.is_grad_enabled())

        if return_logits or why_logits_are_needed(self.lm_head):
            outputs = original(self, **named, return_dict=True)
            logits = outputs.logits
            loss = cross_entropy(logits.flatten(0, -2), targets.to(logits.device), **settings)
        else:
            kept = named.pop("logits_to_keep", 0)
            outputs, logits = self.base_model(**named, return_dict=True), None
            hidden = outputs.last_hidden_state
            if not isinstance(kept, int) or kept:
                hidden = kept_positions(hidden, kept)
            softcap = getattr(self.config, family.softcap) if family.softcap else None
            loss = _through_head(self.lm_head, hidden, partial(_fused_loss, targets, softcap, settings))

        if (count := named.get("num_items_in_batch")) is not None:
            loss = loss / (count.to(loss.device) if isinstance(count, Tensor) else count)
        others = {name: getattr(outputs, name) for name in passed_on}
        if self.config.return_dict if return_dict is None else return_dict:
            return output_class(loss=loss, logits=logits, **others)
        return loss, logits, *[value for value in others.values() if value is not None]

    return forward


def has_own_loss(model: Any) -> bool:
    return "_loss_function" in model.__dict__ or model.loss_type not in (None, "ForCausalLM")


def why_logits_are_needed(head: Any) -> str | None:
    if is_plain_linear(head):
        return None
    if type(head).forward is not torch.nn.Linear.forward or not runs_class_forward(head):
        return f"the head, a {type(head).__name__}, has a forward of its own"
    hooks = hooks_of(head)
    if not all(getattr(hook, "__module__", "").startswith("torch.distributed.fsdp") for hook in hooks):
        return "the head has hooks"
    return None if hooks or has_plain_weight(head) else "the head's weight is no plain tensor"


def _kept_positions(hidden: Tensor, kept: int | Tensor) -> Tensor:
    """For the releases of transformers that have no function for it."""
    return hidden[:, slice(-kept, None) if isinstance(kept, int) else kept]


def _targets(labels: Tensor, named: dict[str, Any]) -> Tensor:
    """Each token's next one, flat."""
    shifted: Tensor | None = named.get("shift_labels")
    if shifted is None:
        shifted = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=named.get("ignore_index", -100))
    return shifted.flatten()


def _settings(named: dict[str, Any]) -> dict[str, Any]:
    return {
        "ignore_index": named.get("ignore_index", -100),
        "reduction": "mean" if named.get("num_items_in_batch") is None else "sum",
        "dtype": torch.float32,
    }


def _fused_loss(
    targets: Tensor, softcap: float | None, settings: dict[str, Any], head: Any, hidden: Tensor
) -> Tensor:
    rows, targets = hidden.flatten(0, -2), targets.to(hidden.device)
    return linear_cross_entropy(
        rows, head.weight, targets, linear_bias=head.bias, softcap=softcap, **settings
    )


def _through_head(head: Any, hidden: Tensor, compute: Callable[[Any, Tensor], Tensor]) -> Any:
    """A head that is an FSDP unit, or offloaded, has its weight only during a call to it."""
    if is_plain_linear(head):
        return compute(head, hidden)
    name = inner_forward_name(head)
    before = head.__dict__.get(name)
    setattr(head, name, partial(compute, head))
    try:
        return head(hidden)
    finally:
        if before is None:
            delattr(head, name)
        else:
            setattr(head, name, before)
