"""The forwards that replace those of norms and MLPs. Each reads its module anew on every call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernport.integrations.transformers.families import Family
from kernport.nn.gated import project_gated
from kernport.ops import layer_norm, rms_norm

Forward = Callable[..., Any]

_ACTIVATIONS = {
    ("torch.nn.modules.activation", "SiLU"): "silu",
    ("transformers.activations", "SiLUActivation"): "silu",
    ("transformers.activations", "GELUActivation"): "gelu",
    ("transformers.activations", "GELUTanh"): "gelu_tanh",
    ("transformers.activations", "NewGELUActivation"): "gelu_tanh",
}


def torch_layer_norm_forward(original: Forward) -> Forward:
    return lambda self, input: layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


def torch_rms_norm_forward(original: Forward) -> Forward:
    return lambda self, x: rms_norm(x, self.normalized_shape, self.weight, self.eps)


def norm_forward(family: Family, original: Forward) -> Forward:
    eps, offset, promotes = family.eps, family.weight_offset, family.norm_promotes

    def forward(self: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,), weight = (*args, *kwargs.values()), self.weight
        dtype = torch.promote_types(x.dtype, weight.dtype) if promotes else x.dtype
        return rms_norm(x, weight.shape, weight, getattr(self, eps), weight_offset=offset, dtype=dtype)

    return forward


def find_activation(module: Any) -> str | None:
    return _ACTIVATIONS.get((type(module).__module__, type(module).__name__))


def mlp_forward(family: Family, original: Forward) -> Forward:
    attribute, gate_up = family.activation, family.gate_up

    def forward(self: Any, *args: Tensor, **kwargs: Tensor) -> Any:
        module = getattr(self, attribute)
        activation = find_activation(module)
        if activation is None or module._forward_hooks or module._forward_pre_hooks:
            return original(self, *args, **kwargs)
        (x,) = (*args, *kwargs.values())
        gate, up = getattr(self, gate_up)(x).chunk(2, -1) if gate_up else (self.gate_proj(x), self.up_proj(x))
        return project_gated(gate, up, activation, self.down_proj)

    return forward
