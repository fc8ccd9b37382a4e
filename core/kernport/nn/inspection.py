"""Checks whether a module can be bypassed by a fused kernel."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as global_hooks

from kernport.backends.scope import current_token
from kernport.dispatch.interception import is_intercepted, would_bypass
from kernport.nn.stock import NotStockError, Stock, stock_forward

ZERO_3_HOOKS = "deepspeed.runtime.zero", "deepspeed.utils.nvtx"
"""Where they are defined. One is wrapped for DeepSpeed's profiling."""

_LINEAR: Stock | None = None
with suppress(NotStockError):
    _LINEAR = stock_forward(torch.nn.Linear)


def hook_tables(module: torch.nn.Module) -> tuple[Mapping[int, Callable[..., Any]], ...]:
    """All the hooks that a call to it would run."""
    return (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
        global_hooks._global_forward_pre_hooks,
        global_hooks._global_forward_hooks,
        global_hooks._global_backward_pre_hooks,
        global_hooks._global_backward_hooks,
    )


def has_only_hooks_of(module: torch.nn.Module, packages: tuple[str, ...]) -> bool:
    hooks = [hook for table in hook_tables(module) for hook in table.values()]
    return all(getattr(hook, "__module__", "").startswith(packages) for hook in hooks)


def is_plain_linear(module: torch.nn.Module) -> bool:
    """Adapters, quantizers, offloading and sharding each change its class, forward, hooks or weight."""
    return (
        type(module) is torch.nn.Linear
        and "forward" not in module.__dict__
        and linear_is_stock()
        and not any(hook_tables(module))
        and has_plain_weight(module)
    )


def can_fuse(x: Any, op: str = "", parts: tuple[str, ...] = ()) -> bool:
    """Whether an op may take the place of several modules' calls on `x`, which would run these `parts`.

    A dispatch mode, such as a FLOP counter or a checkpoint's policy, must still see each product.
    """
    is_plain = type(x) is Tensor and x.is_floating_point() and x.dim() > 0 and not x.is_nested
    return (
        is_plain
        and (is_dynamo_compiling() or not is_intercepted())
        and not (op and would_bypass(op, parts, x.device, current_token()))
    )


def linear_is_stock() -> bool:
    return _LINEAR is not None and _LINEAR.holds()


def has_plain_weight(module: torch.nn.Module) -> bool:
    return type(module.weight) in (torch.nn.Parameter, torch.Tensor)
