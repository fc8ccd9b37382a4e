"""A causal language model's forward with a fused linear cross entropy, which materializes no logits."""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernport.dispatch.checkpointing import as_in_forward
from kernport.integrations.transformers.families import Family
from kernport.integrations.transformers.heads import through_head, why_logits_are_needed
from kernport.integrations.transformers.outputs import without_logits
from kernport.integrations.transformers.swapping import Forward, is_swapped
from kernport.nn.stock import home_of, stock_forward, stock_function
from kernport.ops import cross_entropy, linear_cross_entropy


def causal_forward(family: Family, cls: Any) -> Forward:
    stock = stock_forward(cls, family.base_of(cls))
    has_stock_loss = stock_loss_check(cls)
    names = list(inspect.signature(cls.forward).parameters)[1:]
    labels_at = names.index("labels")
    modeling = sys.modules[family.module]
    output_class = getattr(modeling, family.output)
    fused_output_class = without_logits(output_class)
    kept_positions = getattr(modeling, "slice_logits_to_keep", _kept_positions)
    passed_on = [
        field.name for field in dataclasses.fields(output_class) if field.name not in ("loss", "logits")
    ]

    def forward(self: Any, *args: Any, return_logits: bool | None = None, **kwargs: Any) -> Any:
        labels = args[labels_at] if len(args) > labels_at else kwargs.get("labels")
        # accelerate's wrapper for mixed precision goes on calling this after `unpatch`.
        if labels is None or not as_in_forward(
            self, is_swapped(self) and stock.holds(self) and has_stock_loss(self)
        ):
            return cls.forward(self, *args, **kwargs)
        named = dict(**{names[position]: arg for position, arg in enumerate(args)}, **kwargs)
        del named["labels"]
        return_dict = named.pop("return_dict", None)
        targets, settings = _targets(labels, named), _settings(named)
        if return_logits is None:
            return_logits = not (self.training and torch.is_grad_enabled())

        if return_logits or as_in_forward(self.lm_head, why_logits_are_needed(self.lm_head)):
            outputs = cls.forward(self, **named, return_dict=True)
            logits = outputs.logits
            loss = cross_entropy(logits.flatten(0, -2), targets.to(logits.device), **settings)
        else:
            kept = named.pop("logits_to_keep", 0)
            outputs, logits = self.base_model(**named, return_dict=True), None
            hidden = outputs.last_hidden_state
            if not isinstance(kept, int) or kept:
                hidden = kept_positions(hidden, kept)
            softcap = getattr(self.config, family.softcap) if family.softcap else None
            loss = through_head(self.lm_head, hidden, partial(_fused_loss, targets, softcap, settings))

        if (count := named.get("num_items_in_batch")) is not None:
            loss = loss / (count.to(loss.device) if isinstance(count, Tensor) else count)
        others = {name: getattr(outputs, name) for name in passed_on}
        if self.config.return_dict if return_dict is None else return_dict:
            return (fused_output_class if logits is None else output_class)(
                loss=loss, logits=logits, **others
            )
        return loss, logits, *[value for value in others.values() if value is not None]

    return forward


def stock_loss_check(cls: Any) -> Callable[[Any], bool]:
    """Builds the check that a model's `loss_function` is transformers' unmodified causal loss."""
    losses = sys.modules["transformers.loss.loss_utils"]
    stock, causal_loss = stock_function(losses, "ForCausalLMLoss"), losses.ForCausalLMLoss
    getter = getattr(cls.loss_function, "fget", None)
    stock_property = cls.loss_function if home_of(getter) == "transformers.modeling_utils" else None

    def has_stock_loss(model: Any) -> bool:
        # Without a `loss_type`, as in GPT-2, that property logs a warning, which breaks a compiled graph.
        if model.loss_type is None and type(model).loss_function is stock_property:
            function = getattr(model, "_loss_function", losses.LOSS_MAPPING["ForCausalLM"])
        else:
            function = model.loss_function
        return function is causal_loss and stock.holds()

    return has_stock_loss


def _kept_positions(hidden: Tensor, kept: int | Tensor) -> Tensor:
    """For the releases of transformers that have no function for it."""
    return hidden[:, slice(-kept, None) if isinstance(kept, int) else kept]


def _targets(labels: Tensor, named: dict[str, Any]) -> Tensor:
    """The labels, shifted to the next token and flattened."""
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
