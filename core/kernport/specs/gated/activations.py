"""The activations that the kernels have, in plain PyTorch."""

import math
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

_QUICK = 1.702

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: F.silu(x),
    "gelu": lambda x: F.gelu(x),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * (_QUICK * x).sigmoid(),
    "squared_relu": lambda x: x.relu() * x.relu(),
}


def share_and_slope(x: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The factor by which a smooth activation scales `x`, and that factor's derivative."""
    if activation == "gelu":
        return (1 + (x / math.sqrt(2)).erf()) / 2, (-x * x / 2).exp() / math.sqrt(2 * math.pi)
    if activation == "gelu_tanh":
        z = math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)
        return z.sigmoid(), z.sigmoid() * (-z).sigmoid() * math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * x * x)
    scale = _QUICK if activation == "quick_gelu" else 1
    share = (scale * x).sigmoid()
    return share, scale * share * (-scale * x).sigmoid()
