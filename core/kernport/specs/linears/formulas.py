"""Layers that share an input, and their gradients, in plain PyTorch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kernport.records import Tensors
from kernport.records.layer import Layer
from kernport.specs.common import as_gradient_of, as_matrix, widened
from kernport.specs.linears.layers import NAMES, padded


class Projections(NamedTuple):
    layers: Sequence[Layer]
    dtype: torch.dtype
    scale: float
    has_rows: bool = False
    """Whether a layer's `lora_a` is already that matrix's product with the input."""

    def _lowered(self, layer: Layer) -> Layer:
        return Layer(*[None if tensor is None else tensor.to(self.dtype) for tensor in layer])

    def _rows(self, x: Tensor, layer: Layer) -> Tensor:
        rows: Tensor = layer.lora_a if self.has_rows else F.linear(x, layer.lora_a.to(self.dtype))
        return (self.scale * rows).to(self.dtype)

    def results(self, x: Tensor) -> list[Tensor]:
        results = []
        for layer in self.layers:
            weight, bias, _, lora_b = self._lowered(layer)
            y = F.linear(x, weight, bias)
            results.append(y if lora_b is None else y + F.linear(self._rows(x, layer), lora_b))
        return results

    def kept_rows(self, x: Tensor) -> Tensor | None:
        rows = [as_matrix(self._rows(x, layer)) for layer in self.layers if layer.lora_b is not None]
        return torch.cat(rows, 1).detach() if rows else None

    def input_gradient(self, upstream: Sequence[Tensor]) -> Tensor:
        terms = []
        for dy, (weight, _, lora_a, lora_b) in zip(upstream, map(self._lowered, self.layers), strict=True):
            terms.append(dy @ weight)
            if not (lora_b is None or self.has_rows):
                terms.append(self.scale * (dy @ lora_b) @ lora_a)
        return sum(map(widened, terms[1:]), terms[0]).to(self.dtype)

    def gradients(self, upstream: Sequence[Tensor], x: Any, needs: Sequence[Layer]) -> list[Tensor | None]:
        """In the order of the layers' tensors."""
        return [
            as_gradient_of(tensor, self._gradient(name, dy, x, layer)) if is_needed else None
            for dy, layer, wanted in zip(upstream, self.layers, needs, strict=True)
            for name, tensor, is_needed in zip(Layer._fields, layer, wanted, strict=True)
        ]

    def _gradient(self, name: str, dy: Tensor, x: Tensor, layer: Layer) -> Tensor:
        if name == "bias":
            return as_matrix(dy).sum(0)
        if name != "lora_a":
            return as_matrix(dy).T @ as_matrix(x if name == "weight" else self._rows(x, layer))
        drows: Tensor = self.scale * (dy @ layer.lora_b.to(self.dtype))
        return drows if self.has_rows else as_matrix(drows).T @ as_matrix(x)


def kept_casts(x: Tensor, layers: Sequence[Layer]) -> list[Tensor | None]:
    return padded([None if w.dtype == x.dtype else w.detach().to(x.dtype).contiguous() for w, *_ in layers])


def all_gradients(dx: Tensor | None, others: Sequence[Tensor | None]) -> Tensors:
    return None if dx is None else dx.contiguous(), *padded(others, len(NAMES))
