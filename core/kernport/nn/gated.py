"""The gated MLP, whole or as an activation together with the down projection.

That projection would save its input for the backward, a third of a gated MLP's saved activations. Here the
activation's backward, which reads `gate` and `up` anyway, recomputes that input.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernport.backends.scope import current_token
from kernport.dispatch.checkpointing import as_in_forward, knowing_if_discarded
from kernport.dispatch.interception import is_eager
from kernport.errors import unknown_name
from kernport.kernels.linears.gemms import wgrad
from kernport.nn.inspection import can_fuse, is_plain_linear
from kernport.ops import gated_mlp, geglu, mlp_activation, swiglu
from kernport.records import Options, Tensors
from kernport.specs.catalog import built_in
from kernport.specs.common import as_matrix, is_autocast
from kernport.specs.linears.gated_mlp import saving_only
from kernport.specs.precision import lowered

OPS = {"silu": "swiglu", "gelu_tanh": "geglu", "gelu": "geglu"}
"""The op for each activation."""


class GatedMLP(torch.nn.Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, with the state dict of Llama's MLP."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        activation: str = "silu",
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if activation not in OPS:
            raise unknown_name("activation", activation, OPS)
        self.activation = activation
        self.gate_proj = torch.nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.up_proj = torch.nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = torch.nn.Linear(intermediate_size, hidden_size, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        layers = self.gate_proj, self.up_proj, self.down_proj
        fuses = can_fuse(x, "gated_mlp", (OPS[self.activation],)) and all(map(is_plain_linear, layers))
        if as_in_forward(self, fuses):
            return fused_mlp(x, layers, self.activation)
        return project_gated(self.gate_proj(x), self.up_proj(x), self.activation, self.down_proj)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


def fused_mlp(x: Tensor, layers: Sequence[Any], activation: str, **adapters: Any) -> Tensor:
    """`gated_mlp`, for three plain linear layers."""
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]

    def call(is_discarded: bool) -> Tensor:
        op: Callable[..., Tensor] = saving_only if is_discarded else gated_mlp
        return op(x, *weights, activation, biases=biases, **adapters)

    return knowing_if_discarded(layers[-1], call)


def project_gated(gate: Tensor, up: Tensor, activation: str, down: Any = None) -> Tensor:
    """`down(activation(gate) * up)`, for any module `down`, or for none."""
    return _through(down, OPS[activation], (activation,), gate, up)


def project_activated(input: Tensor, activation: str, gated: bool, down: Any = None) -> Tensor:
    """Likewise for `mlp_activation`."""
    return _through(down, "mlp_activation", (activation, gated), input)


def _through(down: Any, op: str, options: Options, *inputs: Tensor) -> Tensor:
    if down is None:
        return _activated(op, options, inputs)
    if torch.is_grad_enabled() and as_in_forward(
        down, is_eager(inputs) and is_plain_linear(down) and down.weight.requires_grad
    ):
        dtype = (
            torch.get_autocast_dtype(down.weight.device.type)
            if is_autocast(down.weight)
            else down.weight.dtype
        )
        if inputs[0].dtype == inputs[-1].dtype == dtype:
            rows: Tensor = knowing_if_discarded(
                down,
                lambda is_discarded: _project(op, options, is_discarded, down.weight, down.bias, *inputs),
            )
            # A view made inside the function could not be changed in place.
            return rows.view(*inputs[0].shape[:-1], len(down.weight))
    y: Tensor = down(_activated(op, options, inputs))
    return y


def _activated(op: str, options: Options, inputs: Tensors) -> Tensor:
    if op == "mlp_activation":
        return mlp_activation(*inputs, *options)
    gate, up = inputs
    return swiglu(gate, up) if op == "swiglu" else geglu(gate, up, "none" if options[0] == "gelu" else "tanh")


class _ActivatedProjection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, op: str, options: Options, is_discarded: bool, weight: Tensor, bias: Tensor | None,
        *inputs: Tensor,
    ) -> Any:  # fmt: skip
        (cast, bias), ctx.token = lowered(weight, bias), current_token()
        ctx.save_for_backward(weight, cast, *inputs)
        ctx.operator, ctx.options, ctx.shape = built_in[op], options, (*inputs[0].shape[:-1], weight.shape[1])
        if is_discarded:
            return cast.new_empty(math.prod(ctx.shape[:-1]), len(weight))
        return torch.nn.functional.linear(as_matrix(_activated(op, options, inputs)), cast, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weight, cast, *inputs = ctx.saved_tensors
        needs_dbias, *needs = ctx.needs_input_grad[4:]
        cast = weight.to(cast.dtype) if torch.is_grad_enabled() else cast  # anew, for a second derivative
        *gradients, activated = ctx.operator.run_stage(
            ctx.operator.spec.backward,
            ctx.token,
            ((upstream @ cast).to(cast.dtype).view(ctx.shape), *inputs),
            (*ctx.options, *(needs if len(inputs) > 1 else ()), True),
        )
        if weight.dtype == cast.dtype or torch.is_grad_enabled():
            dweight = upstream.T @ as_matrix(activated)
        else:  # with no cast pass
            wgrad(dweight := weight.new_empty(weight.shape), upstream, as_matrix(activated))
        return None, None, None, dweight, upstream.sum(0) if needs_dbias else None, *gradients


_project: Any = _ActivatedProjection.apply
