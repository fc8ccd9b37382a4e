"""Replacement forwards for norms and MLPs.

Each re-reads its module on every call, and falls back to the class's forward if that was modified.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kernport.backends.scope import Scope, current_token
from kernport.dispatch.checkpointing import as_in_forward
from kernport.integrations.transformers.activations import find_activation, gelu, learn_activations
from kernport.integrations.transformers.families import Family
from kernport.integrations.transformers.swapping import Forward
from kernport.nn.gated import project_gated
from kernport.nn.stock import stock_forward
from kernport.ops import layer_norm, rms_norm

_LAUNCH_BOUND_ELEMENTS = 2**18


def torch_layer_norm_forward(cls: Any) -> Forward:
    stock = stock_forward(cls, torch.nn.LayerNorm)

    def forward(self: Any, input: Tensor) -> Any:
        if _is_decoding_step(input) or not as_in_forward(self, stock.holds(self)):
            return cls.forward(self, input)
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    return forward


def torch_rms_norm_forward(cls: Any) -> Forward:
    stock = stock_forward(cls, torch.nn.RMSNorm)

    def forward(self: Any, x: Tensor) -> Any:
        if _is_decoding_step(x) or not as_in_forward(self, stock.holds(self)):
            return cls.forward(self, x)
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)

    return forward


def _is_decoding_step(x: Tensor) -> bool:
    """torch.nn's norms are already fused, and have less host overhead in launch-bound code."""
    return (
        not (is_dynamo_compiling() or torch.is_grad_enabled())
        and x.numel() < _LAUNCH_BOUND_ELEMENTS
        and not _asks_for_kernels(current_token())
    )


@lru_cache
def _asks_for_kernels(token: str) -> bool:
    scope = Scope.decode(token)
    return bool(scope.strict or scope.simulate or scope.backend or scope.op_backends)


def norm_forward(family: Family, cls: Any) -> Forward:
    eps, offset, promotes = family.eps, family.weight_offset, family.norm_promotes
    stock = stock_forward(cls, family.base_of(cls))

    def forward(self: Any, *args: Tensor, **kwargs: Tensor) -> Any:
        if not as_in_forward(self, stock.holds(self)):
            return cls.forward(self, *args, **kwargs)
        (x,), weight = (*args, *kwargs.values()), self.weight
        dtype = torch.promote_types(x.dtype, weight.dtype) if promotes else x.dtype
        return rms_norm(x, weight.shape, weight, getattr(self, eps), weight_offset=offset, dtype=dtype)

    return forward


def mlp_forward(family: Family, cls: Any) -> Forward:
    attribute, gate_up, is_gated = family.activation, family.gate_up, family.is_gated
    stock = stock_forward(cls, family.base_of(cls))
    learn_activations()

    def forward(self: Any, *args: Tensor, **kwargs: Tensor) -> Any:
        found = find_activation(getattr(self, attribute), is_gated) if stock.holds(self) else None
        if (activation := as_in_forward(self, found)) is None:
            return cls.forward(self, *args, **kwargs)
        (x,) = (*args, *kwargs.values())
        if not is_gated:  # transformers' unfused version takes eight launches
            return self.dropout(self.c_proj(gelu(self.c_fc(x), approximate="tanh")))
        gate, up = getattr(self, gate_up)(x).chunk(2, -1) if gate_up else (self.gate_proj(x), self.up_proj(x))
        return project_gated(gate, up, activation, self.down_proj)

    return forward
