"""The fused cells that `nn.LSTM` and `nn.GRU` call on every device but the CPU, and do not decompose.

A cell's workspace is opaque. Here it holds what PyTorch's unfused backward takes.
"""

from typing import Any

import torch
from torch import Tensor

from kernport.integrations.bare.forms import Call

aten = torch.ops.aten


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    input_gates: Tensor, hidden_gates: Tensor, cx: Tensor,
    input_bias: Tensor | None = None, hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    input, forget, _, output = gates.sigmoid().chunk(4, 1)
    cy = torch.addcmul(forget * cx, input, gates.chunk(4, 1)[2].tanh())
    return output * cy.tanh(), cy, gates


def _lstm_cell_backward(
    grad_hy: Tensor | None, grad_cy: Tensor | None, cx: Tensor, cy: Tensor, gates: Tensor, has_bias: bool
) -> tuple[Any, ...]:
    grad_gates, _, grad_cx, _, _ = aten._thnn_differentiable_lstm_cell_backward(
        grad_hy, grad_cy, gates, gates.new_zeros(()), None, None, cx, cy
    )
    return grad_gates, grad_cx, grad_gates.sum(0) if has_bias and grad_gates is not None else None


def _gru_cell(
    input_gates: Tensor, hidden_gates: Tensor, hx: Tensor,
    input_bias: Tensor | None = None, hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    inputs, hiddens, size = _biased(input_gates, input_bias), _biased(hidden_gates, hidden_bias), hx.shape[1]
    reset, update = (inputs[:, : 2 * size] + hiddens[:, : 2 * size]).sigmoid().chunk(2, 1)
    new = torch.addcmul(inputs[:, 2 * size :], reset, hiddens[:, 2 * size :]).tanh()
    return torch.addcmul(new, update, hx - new), torch.cat([inputs, hiddens, hx], 1)


def _gru_cell_backward(grad_hy: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Any, ...]:
    saved = workspace.tensor_split([3 * grad_hy.shape[1], 6 * grad_hy.shape[1]], 1)
    *grad_gates, grad_hx, _, _ = aten._thnn_differentiable_gru_cell_backward(grad_hy, *saved, None, None)
    return *grad_gates, grad_hx, *(grad.sum(0) if has_bias else None for grad in grad_gates)


CELLS: dict[str, Call] = {
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
}
