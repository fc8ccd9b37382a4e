"""The two stages of moe_experts, in plain PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kernport.records import Tensors
from kernport.specs.common import widened
from kernport.specs.experts.layer import check_layer, has_transposed_gradient, raise_for_stray, unpacked


class _Groups(NamedTuple):
    """The references' sort. It reads the counts on the host."""

    pairs: Tensor
    """Those that are not skipped."""
    tokens: Tensor
    counts: list[int]

    def split(self, rows: Tensor) -> Sequence[Tensor]:
        return torch.split(rows, self.counts)

    def linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        biases = [None] * len(self.counts) if bias is None else bias.unbind()
        return torch.cat([*map(F.linear, self.split(rows), weight.unbind(), biases)])

    def wgrad(self, upstream: Tensor, rows: Tensor) -> Tensor:
        return torch.stack([a.mT @ b for a, b in zip(self.split(upstream), self.split(rows), strict=True)])

    def sums(self, rows: Tensor) -> Tensor:
        return torch.stack([each.sum(0) for each in self.split(rows)])

    def unsorted(self, rows: Tensor, index: Tensor) -> Tensor:
        """As [tokens, top_k, ...], with zeros for the skipped pairs."""
        zeros = rows.new_zeros(index.numel(), *rows.shape[1:])
        return zeros.index_copy(0, self.pairs, rows).view(*index.shape, *rows.shape[1:])


def _sorted(index: Tensor, n_experts: int) -> _Groups:
    experts, pairs = index.flatten().sort(stable=True)
    if index.is_meta:
        counts = [index.numel(), *[0] * (n_experts - 1)]
    else:
        raise_for_stray(index, n_experts)
        counts = experts.bincount(minlength=n_experts + 1).tolist()[:n_experts]
        pairs = pairs[: sum(counts)]
    return _Groups(pairs, pairs // max(1, index.shape[1]), counts)


def forward(*arguments: Any) -> Tensors:
    layer, _, gate, (_tf32, keeps) = unpacked(arguments, 2)
    check_layer(layer)
    x, index, groups = layer.x, layer.index_, _sorted(layer.index_, layer.down.shape[0])
    h = groups.linear(x[groups.tokens], layer.gate_up, layer.gate_up_bias)
    outputs = groups.linear(gate.apply(h), layer.down, layer.down_bias)
    y = groups.unsorted(outputs * layer.weight.flatten()[groups.pairs, None], index).sum(1).to(x.dtype)
    kept = F.pad(h.detach(), (0, 0, 0, index.numel() - h.shape[0])) if keeps else None
    return y, kept, index.new_ones((), dtype=torch.int32)


def backward(dy: Tensor, *arguments: Any) -> Tensors:
    layer, _, gate, (_tf32, needs, _overwrite) = unpacked(arguments, 1)
    index, groups = layer.index_, _sorted(layer.index_, layer.down.shape[0])
    x, dy, weights = layer.x[groups.tokens], dy[groups.tokens], layer.weight.flatten()[groups.pairs, None]
    h = widened(groups.linear(x, layer.gate_up, layer.gate_up_bias))  # anew, for a second derivative
    activated, unweighted = gate.apply(h), groups.linear(dy, layer.down.mT)
    dh = gate.gradient(unweighted * widened(weights), h).to(x.dtype)

    def dweight() -> Tensor:
        dots = (unweighted * activated).sum(1)
        if layer.down_bias is not None:
            dots = dots + (widened(dy) * layer.down_bias[index.flatten()[groups.pairs]]).sum(1)
        return groups.unsorted(dots, index)

    formulas: dict[str, Callable[[], Tensor]] = {
        "x": lambda: groups.unsorted(groups.linear(dh, layer.gate_up.mT), index).sum(1),
        "gate_up": lambda: groups.wgrad(dh, x),
        "down": lambda: groups.wgrad(dy, (activated * weights).to(x.dtype)),
        "weight": dweight,
        "gate_up_bias": lambda: groups.sums(dh),
        "down_bias": lambda: groups.sums(widened(dy) * weights),
    }
    leaves = [(name, False) for name in formulas] + [("gate_up", True), ("down", True)]
    return tuple(
        _as_gradient(getattr(layer, name), formulas[name](), is_wide) if is_needed else None
        for (name, is_wide), is_needed in zip(leaves, needs, strict=True)
    )


def _as_gradient(tensor: Tensor, gradient: Tensor, is_wide: bool) -> Tensor:
    gradient = gradient.to(torch.float32 if is_wide else tensor.dtype)
    return gradient.mT.contiguous().mT if has_transposed_gradient(tensor) else gradient.contiguous()
