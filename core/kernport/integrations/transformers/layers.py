"""The forwards that replace those of norms and MLPs. Each reads its module anew on every call."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kernport.integrations.transformers.families import Family
from kernport.nn.gated import project_gated
from kernport.ops import layer_norm, rms_norm
from kernport.runtime.scope import Scope, current_token

Forward = Callable[..., Any]

_LAUNCH_BOUND_ELEMENTS = 2**18
_ACTIVATIONS = {
    ("torch.nn.modules.activation", "SiLU"): "silu",
    ("transformers.activations", "SiLUActivation"): "silu",
    ("transformers.activations", "GELUActivation"): "gelu",
    ("transformers.activations", "GELUTanh"): "gelu_tanh",
    ("transformers.activations", "NewGELUActivation"): "gelu_tanh",
}


def torch_layer_norm_forward(original: Forward) -> Forward:
    def forward(self: Any, input: Tensor) -> Any:
        if _is_decoding_step(input):
            return original(self, input)
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    return forward


def torch_rms_norm_forward(original: Forward) -> Forward:
    def forward(self: Any, x: Tensor) -> Any:
        if _is_decoding_step(x):
            return original(self, x)
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)

    return forward


def _is_decoding_step(x: Tensor) -> bool:
    """torch.nn's norms are one launch already, and where only the host counts, theirs is the cheaper."""
    return (
        not (is_dynamo_compiling() or torch.is_grad_enabled())
        and x.numel() < _LAUNCH_BOUND_ELEMENTS
        and not _asks_for_kernels(current_token())
    )


@lru_cache
def _asks_for_kernels(token: str) -> bool:
    scope = Scope.decode(token)
    return bool(scope.strict or scope.simulate or scope.backend or scope.op_backends)


def norm_forward(family: Family, original: Forward) -> Forward:
    eps, offset, promotes = family.eps, family.weight_offset, family.norm_promotes

    def forward(self: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,), weight = (*args, *kwargs.values()), self.weight
        dtype = torch.promote_types(x.dtype, weight.dtype) if promotes else x.dtype
        return rms_norm(x, weight.shape, weight, getattr(self, eps), weight_offset=offset, dtype=dtype)

    return forward


def find_activation(module: Any, is_gated: bool) -> str | None:
    """Without a gate, only one is worth replacing."""
    name = _ACTIVATIONS.get((type(module).__module__, type(module).__name__))
    return name if is_gated or name == "gelu_tanh" else None


def mlp_forward(family: Family, original: Forward) -> Forward:
    attribute, gate_up, is_gated = family.activation, family.gate_up, family.is_gated

    def forward(self: Any, *args: Tensor, **kwargs: Tensor) -> Any:
        module = getattr(self, attribute)
        activation = find_activation(module, is_gated)
        if activation is None or module._forward_hooks or module._forward_pre_hooks:
            return original(self, *args, **kwargs)
        (x,) = (*args, *kwargs.values())
        if not is_gated:  # transformers spells this activation out in eight launches
            return self.dropout(self.c_proj(torch.nn.functional.gelu(self.c_fc(x), approximate="tanh")))
        gate, up = getattr(self, gate_up)(x).chunk(2, -1) if gate_up else (self.gate_proj(x), self.up_proj(x))
        return project_gated(gate, up, activation, self.down_proj)

    return forward
