"""The tensors of moe_experts, and what makes them valid."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernport.specs.common import check_floating
from kernport.specs.experts.gate import Gate

NAME = "moe_experts"


class Layer(NamedTuple):
    """The tensors that both stages have, under the kernels' names."""

    x: Tensor
    gate_up: Tensor
    down: Tensor
    index_: Tensor
    weight: Tensor
    gate_up_bias: Any
    down_bias: Any

    def by_name(self) -> dict[str, Any]:
        return {name.rstrip("_"): tensor for name, tensor in zip(self._fields, self, strict=True)}


def unpacked(arguments: Sequence[Any], n_others: int = 0) -> tuple[Layer, Sequence[Any], Gate, Sequence[Any]]:
    """The layer, the further tensors, the gate and the further options."""
    n_tensors = len(Layer._fields)
    gate_start = n_tensors + n_others
    gate_end = gate_start + len(Gate._fields)
    gate = Gate(*arguments[gate_start:gate_end])
    return Layer(*arguments[:n_tensors]), arguments[n_tensors:gate_start], gate, arguments[gate_end:]


def check_layer(layer: Layer) -> None:
    x, gate_up, down, index, weight, *biases = layer
    named = {"input": x, "gate_up_weight": gate_up, "down_weight": down}
    named |= {name: bias for name, bias in zip(Layer._fields[-2:], biases, strict=True) if bias is not None}
    check_floating(NAME, **named, expert_weight=weight)
    if not (isinstance(index, Tensor) and index.dtype in (torch.int64, torch.int32)):
        found = index.dtype if isinstance(index, Tensor) else type(index).__name__
        raise TypeError(f"{NAME} expects expert_index to be an int64 or int32 tensor, but got {found}")
    if x.dim() != 2 or index.dim() != 2 or index.shape[0] != x.shape[0] or weight.shape != index.shape:
        raise RuntimeError(
            f"{NAME} expects input as [tokens, hidden], and expert_index and expert_weight as "
            f"[tokens, top_k], but got {list(x.shape)}, {list(index.shape)} and {list(weight.shape)}"
        )
    if down.dim() != 3 or down.shape[0] == 0 or down.shape[1] != x.shape[1]:
        raise RuntimeError(
            f"{NAME} expects down_weight as [experts, {x.shape[1]}, width], but got {list(down.shape)}. "
            "A transposed weight goes in as `weight.mT`"
        )
    experts, hidden, width = down.shape
    shapes = {
        "gate_up_weight": [experts, 2 * width, hidden],
        "gate_up_bias": [experts, 2 * width],
        "down_bias": [experts, hidden],
    }
    for name, tensor in named.items():
        if name in shapes and list(tensor.shape) != shapes[name]:
            raise RuntimeError(f"{NAME} expects {name} as {shapes[name]}, but got {list(tensor.shape)}")
        if tensor.dtype != x.dtype:
            raise RuntimeError(f"{NAME} expects {name} to be {x.dtype}, as input is, but got {tensor.dtype}")


def raise_for_stray(index: Tensor, n_experts: int) -> None:
    if len(stray := index[(index < 0) | (index > n_experts)]):
        raise IndexError(
            f"Expert {int(stray[0])} is out of bounds: there are {n_experts}, and {n_experts} skips a pair."
        )


def has_transposed_gradient(tensor: Tensor) -> bool:
    """A transposed weight does, which saves autograd a copy."""
    return tensor.dim() == 3 and tensor.stride(1) == 1 and tensor.stride(2) != 1 and min(tensor.shape[1:]) > 1
