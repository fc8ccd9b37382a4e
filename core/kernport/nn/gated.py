"""The gated MLP.

The down projection would save its input for the backward, a third of the MLP's saved activations. Here the
activation's backward, which reads `gate` and `up` anyway, recomputes that input.
"""

from typing import Any, cast

import torch
from torch import Tensor

from kernport.backends.scope import current_token
from kernport.dispatch.checkpointing import as_in_forward
from kernport.dispatch.interception import is_eager
from kernport.errors import unknown_name
from kernport.nn.inspection import is_plain_linear
from kernport.ops import geglu, swiglu
from kernport.specs.catalog import built_in
from kernport.specs.common import as_matrix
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
        return project_gated(self.gate_proj(x), self.up_proj(x), self.activation, self.down_proj)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


def project_gated(gate: Tensor, up: Tensor, activation: str, down: Any) -> Tensor:
    """`down(activation(gate) * up)`, for any module `down`."""
    if torch.is_grad_enabled() and as_in_forward(
        down, is_eager((gate, up)) and is_plain_linear(down) and down.weight.requires_grad
    ):
        weight, bias = lowered(down.weight, down.bias)
        if gate.dtype == up.dtype == weight.dtype:
            rows: Tensor = _project(gate, up, weight, bias, activation)
            # A view made inside the function could not be changed in place.
            return rows.view(*gate.shape[:-1], len(weight))
    return cast(Tensor, down(_gated(gate, up, activation)))


def _gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return swiglu(gate, up)
    return geglu(gate, up, "tanh" if activation == "gelu_tanh" else "none")


class _GatedProjection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None, activation: str
    ) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.activation, ctx.token = activation, current_token()
        return torch.nn.functional.linear(as_matrix(_gated(gate, up, activation)), weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        needs_dgate, needs_dup, _, needs_dbias, _ = ctx.needs_input_grad
        operator = built_in[OPS[ctx.activation]]
        assert operator.spec.backward is not None
        dgate, dup, gated = operator.run_stage(
            operator.spec.backward,
            ctx.token,
            ((upstream @ weight).to(gate.dtype).view(gate.shape), gate, up),
            (ctx.activation, needs_dgate, needs_dup, True),
        )
        return dgate, dup, upstream.T @ as_matrix(gated), upstream.sum(0) if needs_dbias else None, None


_project: Any = _GatedProjection.apply
