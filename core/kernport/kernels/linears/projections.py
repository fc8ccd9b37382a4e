"""The passes of layers that share an input.

Their adapters' A matrices are stacked, so the input is read once for all of them in each direction. The
result is `rows`, of which each adapter has some columns. Its product with B is one more term of the layer's
sum, as `drows @ A` is one more term of the input's gradient.

A method that says so takes tensors or their layouts, so that a runner gets what was bound.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernport.kernels.linears.copies import bind_copies
from kernport.kernels.linears.gemms import Gemms, Product, Sum, wgrad
from kernport.kernels.matmul.library import gemm
from kernport.records import TensorInfo
from kernport.records.layer import Layer
from kernport.records.tensor import ALIGNMENT_BYTES

Tensors = dict[str, Any]
"""A stage's, by name."""


class Operands(NamedTuple):
    """The layers' matrices in the input's dtype."""

    layers: list[Layer]
    stacked_a: Any
    rows: Any


@dataclass(frozen=True)
class Projections:
    positions: Sequence[int]
    rows_name: str
    dtype: torch.dtype
    scale: float
    ranks: list[slice | None]
    """Each layer's columns of `rows`, and rows of the stacked A."""
    stacked_shape: tuple[int, int] | None
    layouts: Any = None
    copy: Any = None

    @classmethod
    def of(cls, gemms: Gemms, positions: Sequence[int], rows_name: str = "rows") -> "Projections":
        launch, rank, ranks = gemms.launch, 0, list[slice | None]()
        for at in positions:
            lora_b = launch.tensors[f"lora_b{at}"]
            ranks.append(slice(rank, rank := rank + lora_b.shape[1]) if lora_b else None)
        is_stacked = any(ranks) and not launch.scalars["has_rows"]
        shape = (rank, launch.tensor(f"weight{positions[0]}").shape[1]) if is_stacked else None
        group = cls(positions, rows_name, launch.dtypes[0], launch.scalars["scale"], ranks, shape)
        layouts, copies = group._operands(launch.tensors, TensorInfo.dense)
        return replace(group, layouts=layouts, copy=bind_copies(launch, gemms.bind, copies))

    def _layers(self, tensors: Any, prefix: str = "") -> list[Layer]:
        return [Layer(*[tensors[f"{prefix}{name}{at}"] for name in Layer._fields]) for at in self.positions]

    def _operands(self, tensors: Any, empty: Callable[..., Any]) -> tuple[Operands, list[tuple[Any, Any]]]:
        """For tensors or layouts. Also the copies that fill them."""
        stacked, layers, copies = self.stacked_shape and empty(self.stacked_shape, self.dtype), [], []
        for at, ranks, layer in zip(self.positions, self.ranks, self._layers(tensors), strict=True):
            if (cast := tensors[f"cast{at}"]) is not None:
                layer = layer._replace(weight=cast)
            if ranks and stacked is not None:
                copies.append((layer.lora_a, _sliced(stacked, 0, ranks)))
            if ranks and layer.lora_b.dtype != self.dtype:
                copies.append((layer.lora_b, empty(layer.lora_b.shape, self.dtype)))
                layer = layer._replace(lora_b=copies[-1][1])
            layers.append(layer)
        return Operands(layers, stacked, tensors[self.rows_name]), copies

    def _lowered(self, tensors: Tensors, like: Tensor) -> Operands:
        operands, copies = self._operands(tensors, lambda shape, dtype: like.new_empty(shape))
        self.copy(*[tensor for pair in copies for tensor in pair])
        return operands

    def start_forward(self, tensors: Tensors, x: Tensor) -> Operands:
        """Fills the `cast` weights and `rows`."""
        for at in self.positions:
            if (cast := tensors[f"cast{at}"]) is not None:
                cast.copy_(tensors[f"weight{at}"])
        layers, stacked, rows = operands = self._lowered(tensors, x)
        if stacked is not None:
            torch.addmm(rows, x, stacked.T, beta=0, alpha=self.scale, out=rows)
        elif rows is not None:
            for layer, ranks in zip(layers, self.ranks, strict=True):
                if ranks:
                    torch.mul(layer.lora_a, self.scale, out=rows[:, ranks])
        return operands

    def _forward_products(self, operands: Operands, x: Any, index: int) -> list[Product]:
        """For tensors or layouts."""
        (weight, _, _, lora_b), ranks = operands.layers[index], self.ranks[index]
        low_rank = [Product(_sliced(operands.rows, 1, ranks), _transposed(lora_b))] if ranks else []
        return [*low_rank, Product(x, _transposed(weight))]

    def bind_forward(self, gemms: Gemms, x: TensorInfo, results: Sequence[TensorInfo]) -> Callable[..., None]:
        """The runner takes the stage's tensors, the input and the results."""
        sums = [
            gemms.sum(y, layer.bias, self._forward_products(self.layouts, x, index))
            for index, (y, layer) in enumerate(zip(results, self.layouts.layers, strict=True))
        ]

        def run(tensors: Tensors, x: Tensor, *results: Tensor) -> None:
            operands = self.start_forward(tensors, x)
            for index, y in enumerate(results):
                sums[index](y, operands.layers[index].bias, self._forward_products(operands, x, index))

        return run

    def dgrad_products(self, operands: Operands, upstream: Sequence[Any], drows: Any) -> list[Product]:
        """For tensors or layouts."""
        low_rank = [] if operands.stacked_a is None else [Product(drows, operands.stacked_a)]
        pairs = zip(upstream, operands.layers, strict=True)
        return low_rank + [Product(dy, layer.weight) for dy, layer in pairs]

    def bind_dgrad(self, gemms: Gemms, dx: TensorInfo, upstream: Sequence[TensorInfo]) -> Sum:
        return gemms.sum(dx, None, self.dgrad_products(self.layouts, upstream, self._drows_layout()))

    def _drows_layout(self) -> Any:
        return self.layouts.rows and replace(self.layouts.rows, aligned=True)

    def bind_start_backward(
        self, gemms: Gemms, upstream: Sequence[TensorInfo]
    ) -> Callable[..., tuple[Operands, Any]]:
        """The runner fills the B matrices' gradients. It gives the operands and the gradient of `rows`."""
        (layers, _, rows), gradients = self.layouts, self._layers(gemms.launch.tensors, "d")
        allocate = rows and gemms.bind.allocator(self._drows_layout())
        steps = [
            ranks
            and wanted.lora_b
            and gemms.low_rank(dy, layer.lora_b, _sliced(rows, 1, ranks), wanted.lora_b)
            for dy, layer, ranks, wanted in zip(upstream, layers, self.ranks, gradients, strict=True)
        ]

        def run(tensors: Tensors, *upstream: Tensor) -> tuple[Operands, Any]:
            layers, _, rows = operands = self._lowered(tensors, upstream[0])
            if not allocate:
                return operands, None
            drows, gradients = allocate(), self._layers(tensors, "d")
            for dy, layer, ranks, step, wanted in zip(
                upstream, layers, self.ranks, steps, gradients, strict=True
            ):
                if step:
                    step(dy, layer.lora_b, rows[:, ranks], drows[:, ranks], wanted.lora_b)
                elif ranks:
                    gemm(drows[:, ranks], dy, layer.lora_b)
            return operands, drows if self.scale == 1 else drows.mul_(self.scale)

        return run

    def _unstacking(self, tensors: Any, stacked: Any) -> list[tuple[Any, Any]]:
        """For tensors or layouts: the copies from the stacked gradient to those of the A matrices."""
        pairs = zip(self._layers(tensors, "d"), self.ranks, strict=True)
        return [
            (_sliced(stacked, 0, ranks), da) for (_, _, da, _), ranks in pairs if ranks and da is not None
        ]

    def bind_finish_backward(self, gemms: Gemms) -> Callable[..., None]:
        """The runner fills the gradients of the weights, the biases and the A matrices."""
        launch, bind = gemms.launch, gemms.bind
        layout = self.stacked_shape and TensorInfo.dense(self.stacked_shape, torch.float32)
        copies = self._unstacking(launch.tensors, layout) if layout else []
        allocate, unstack = layout and bind.allocator(layout), bind_copies(launch, bind, copies)

        def run(tensors: Tensors, x: Tensor, drows: Any, *upstream: Tensor) -> None:
            for dy, wanted, ranks in zip(upstream, self._layers(tensors, "d"), self.ranks, strict=True):
                if wanted.weight is not None:
                    wgrad(wanted.weight, dy, x)
                if wanted.bias is not None:
                    wanted.bias.copy_(dy.sum(0, dtype=torch.float32))
                if wanted.lora_a is not None and not layout:
                    wanted.lora_a.copy_(drows[:, ranks])
            if allocate and copies:
                wgrad(stacked := allocate(), drows, x)
                unstack(*[tensor for pair in self._unstacking(tensors, stacked) for tensor in pair])

        return run


def _transposed(matrix: Any) -> Any:
    return matrix.T if isinstance(matrix, Tensor) else matrix.transposed


def _sliced(matrix: Any, dim: int, part: slice) -> Any:
    length = part.stop - part.start
    if isinstance(matrix, Tensor):
        return matrix.narrow(dim, part.start, length)
    is_aligned = part.start * matrix.strides[dim] * matrix.dtype.itemsize % ALIGNMENT_BYTES == 0
    shape = (length, matrix.shape[1]) if dim == 0 else (matrix.shape[0], length)
    return replace(matrix, shape=shape, aligned=matrix.aligned and is_aligned)
