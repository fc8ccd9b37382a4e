"""Whether a fused loss may use the LM head's weight instead of its logits, and how to reach that weight."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernport.integrations.models.swapping import has_own_forward, inner_forward_name
from kernport.nn.inspection import has_plain_weight, hook_tables, is_plain_linear, linear_is_stock

_PLACING_HOOKS = "AlignDevicesHook", "CpuOffload"


def why_logits_are_needed(head: Any) -> str | None:
    if is_plain_linear(head):
        return None
    name = inner_forward_name(head)
    if type(head).forward is not torch.nn.Linear.forward or has_own_forward(head, name):
        return f"the head, a {type(head).__name__}, has a forward of its own"
    if not linear_is_stock():
        return "other code has changed what torch.nn.Linear does"
    hooks = [hook for table in hook_tables(head) for hook in table.values()]
    only_shards = all(getattr(hook, "__module__", "").startswith("torch.distributed.fsdp") for hook in hooks)
    if not (only_shards and (name == "forward" or _only_places(head._hf_hook))):
        return "the head has hooks"
    return None if hooks or has_plain_weight(head) else "the head's weight is no plain tensor"


def _only_places(hook: Any) -> bool:
    """Whether it is an accelerate hook that only moves tensors between devices."""
    if type(hook).__module__ != "accelerate.hooks":
        return False
    if type(hook).__name__ == "SequentialHook":
        return all(map(_only_places, hook.hooks))
    return type(hook).__name__ in _PLACING_HOOKS


def through_head(head: Any, hidden: Tensor, compute: Callable[[Any, Tensor], Tensor]) -> Tensor:
    """Runs `compute` inside the head's call: an FSDP unit or offloaded head has its weight only then."""
    if is_plain_linear(head):
        return compute(head, hidden)
    losses = []

    def forward(hidden: Tensor) -> Tensor:
        # The wrapper may cast its result, so it gets a dummy zero. The loss's backward runs after that
        # zero's, in which the wrapper gathers the weight again.
        loss = compute(head, hidden)
        loss, zero = torch.stack([loss, torch.zeros_like(loss)]).unbind()
        losses.append(loss)
        return zero

    name = inner_forward_name(head)
    before = head.__dict__.get(name)
    setattr(head, name, forward)
    try:
        zero: Tensor = head(hidden)
    finally:
        if before is None:
            delattr(head, name)
        else:
            setattr(head, name, before)
    return losses[0].to(zero.device) + zero.to(losses[0].dtype)
