"""Whether a module's work may be done without calling it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules import module as every_module


def hooks_of(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """All that a call to it would run."""
    return [
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        *module._backward_pre_hooks.values(),
        *module._backward_hooks.values(),
        *every_module._global_forward_pre_hooks.values(),
        *every_module._global_forward_hooks.values(),
        *every_module._global_backward_pre_hooks.values(),
        *every_module._global_backward_hooks.values(),
    ]


def is_plain_linear(module: torch.nn.Module) -> bool:
    """Adapters, quantizers, offloading and sharding each change its class, forward, hooks or weight."""
    return (
        type(module) is torch.nn.Linear
        and "forward" not in module.__dict__
        and not hooks_of(module)
        and has_plain_weight(module)
    )


def has_plain_weight(module: torch.nn.Module) -> bool:
    return type(module.weight) in (torch.nn.Parameter, torch.Tensor)
