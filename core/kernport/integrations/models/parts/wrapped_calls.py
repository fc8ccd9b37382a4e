"""Runs code inside a module's call, where FSDP, ZeRO-3 or accelerate has fetched its weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernport.integrations.models.swapping import inner_forward_name
from kernport.nn.inspection import ZERO_3_HOOKS, has_only_hooks_of, hook_tables

Results = tuple[Any, ...]
"""Tensors, or None."""

_SHARDING_HOOKS = "torch.distributed.fsdp", *ZERO_3_HOOKS
_PLACING_HOOKS = "AlignDevicesHook", "CpuOffload"


def has_foreign_hooks(module: Any) -> bool:
    """Any but those that only gather or move tensors."""
    only_shards = has_only_hooks_of(module, _SHARDING_HOOKS)
    return not (only_shards and (inner_forward_name(module) == "forward" or _only_places(module._hf_hook)))


def _only_places(hook: Any) -> bool:
    if type(hook).__module__ != "accelerate.hooks":
        return False
    if type(hook).__name__ == "SequentialHook":
        return all(map(_only_places, hook.hooks))
    return type(hook).__name__ in _PLACING_HOOKS


def inside_call(module: Any, input: Tensor, compute: Callable[[Tensor], Results]) -> Results:
    """`compute` takes the place of its forward."""
    name = inner_forward_name(module)
    if name == "forward" and not any(hook_tables(module)):
        return compute(input)
    results: list[Any] = []

    def forward(input: Tensor) -> Any:
        # The wrapper may cast its result, so it gets a dummy zero. The results' backward runs after that
        # zero's, in which the wrapper gathers the weight again.
        zero, *tied = _tie(input.new_zeros(()), *compute(input))
        results.extend(tied)
        return zero

    before = module.__dict__.get(name)
    setattr(module, name, forward)
    try:
        zero: Tensor = module(input)
    finally:
        if before is None:
            delattr(module, name)
        else:
            setattr(module, name, before)
    _, *tied = _tie(zero, *results)
    return tuple(each.to(zero.device) if each is not None and not each.dim() else each for each in tied)


class _Tie(torch.autograd.Function):
    """An identity with one node for all its tensors, whose first always gets a gradient of zero."""

    @staticmethod
    def forward(ctx: Any, zero: Tensor, *tensors: Any) -> Results:
        ctx.set_materialize_grads(False)
        ctx.zero = torch.zeros_like(zero)
        tied = [None if each is None else each.detach() for each in tensors]
        frozen = [
            new for new, old in zip(tied, tensors, strict=True) if old is not None and not old.requires_grad
        ]
        ctx.mark_non_differentiable(*frozen)
        return zero.detach(), *tied

    @staticmethod
    def backward(ctx: Any, _: Any, *gradients: Any) -> Results:
        return ctx.zero, *gradients


_tie: Any = _Tie.apply
