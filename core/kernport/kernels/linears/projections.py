"""The passes of layers that share an input.

Their adapters' A matrices are stacked, so the input is read once for all of them in each direction. The
result is `rows`, of which each adapter has some columns. Its product with B is one more term of the layer's
sum, as `drows @ A` is one more term of the input's gradient.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernport.kernels.linears.gemms import Gemms, Product, Sum, wgrad
from kernport.kernels.matmul.library import gemm
from kernport.records import TensorInfo
from kernport.specs.linears.layers import Layer

Tensors = dict[str, Any]
"""A stage's, by name."""


class Operands(NamedTuple):
    """The layers' tensors in the input's dtype, or the layouts of those."""

    layers: list[Layer]
    stacked_a: Any
    rows: Any


class Projections:
    def __init__(self, gemms: Gemms, positions: Sequence[int], rows: str = "rows") -> None:
        self._gemms, self._positions, self._rows = gemms, positions, rows
        launch = gemms.launch
        self._dtype, self._scale = launch.dtypes[0], launch.scalars["scale"]
        self._has_rows = launch.scalars["has_rows"]
        self._columns: list[slice | None] = []
        rank, layers = 0, self._layers(launch.tensors)
        for layer in layers:
            self._columns.append(layer.lora_b and slice(rank, rank := rank + layer.lora_b.shape[1]))
        stacked = TensorInfo.dense([rank, layers[0].weight.shape[1]], self._dtype)
        self.layouts = Operands(
            [Layer(*map(self._lowered, layer)) for layer in layers],
            stacked if rank and not self._has_rows else None,
            launch.tensors[rows],
        )

    def _layers(self, tensors: Any, prefix: str = "") -> list[Layer]:
        return [Layer(*[tensors[f"{prefix}{name}{at}"] for name in Layer._fields]) for at in self._positions]

    def _lowered(self, info: TensorInfo | None) -> TensorInfo | None:
        return info if not info or info.dtype == self._dtype else TensorInfo.dense(info.shape, self._dtype)

    def operands(self, tensors: Tensors) -> Operands:
        """One launch stacks and casts all the small ones."""
        layers, sources, targets = self._layers(tensors), list[Tensor](), list[Tensor]()
        layout, rows = self.layouts.stacked_a, tensors[self._rows]
        stacked = layout and rows.new_empty(layout.shape)

        def lowered(tensor: Tensor | None) -> Tensor | None:
            if tensor is None or tensor.dtype == self._dtype:
                return tensor
            sources.append(tensor)
            targets.append(torch.empty_like(tensor, dtype=self._dtype))
            return targets[-1]

        for index, (weight, bias, lora_a, lora_b) in enumerate(layers):
            cast = tensors[f"cast{self._positions[index]}"]
            layers[index] = Layer(weight if cast is None else cast, lowered(bias), lora_a, lowered(lora_b))
            if layout and lora_a is not None:
                sources.append(lora_a)
                targets.append(stacked[self._columns[index]])
        if sources:
            torch._foreach_copy_(targets, sources)
        return Operands(layers, stacked, rows)

    def start_forward(self, tensors: Tensors, x: Tensor) -> Operands:
        """Fills the `cast` weights and `rows`."""
        for at in self._positions:
            if (cast := tensors[f"cast{at}"]) is not None:
                cast.copy_(tensors[f"weight{at}"])
        layers, stacked, rows = operands = self.operands(tensors)
        if stacked is not None:
            torch.addmm(rows, x, stacked.T, beta=0, alpha=self._scale, out=rows)
        elif rows is not None:
            for layer, columns in zip(layers, self._columns, strict=True):
                if columns:
                    torch.mul(layer.lora_a, self._scale, out=rows[:, columns])
        return operands

    def adapter_rows(self, rows: Any, index: int) -> Any:
        """That layer's columns of `rows` or of their gradient, as a tensor or a layout. Or None."""
        if (columns := self._columns[index]) is None:
            return None
        if isinstance(rows, Tensor):
            return rows[:, columns]
        aligned = rows.aligned and columns.start * self._dtype.itemsize % 16 == 0
        return replace(rows, shape=(rows.shape[0], columns.stop - columns.start), aligned=aligned)

    def forward_products(self, operands: Operands, x: Any, index: int) -> list[Product]:
        weight, _, _, lora_b = operands.layers[index]
        rows = self.adapter_rows(operands.rows, index)
        return [
            *([] if rows is None else [Product(rows, _transposed(lora_b))]),
            Product(x, _transposed(weight)),
        ]

    def bind_forward(self, x: TensorInfo, results: Sequence[TensorInfo]) -> Any:
        sums = [
            self._gemms.sum(y, self.layouts.layers[index].bias, self.forward_products(self.layouts, x, index))
            for index, y in enumerate(results)
        ]

        def run(tensors: Tensors, x: Tensor, *results: Tensor) -> None:
            operands = self.start_forward(tensors, x)
            for index, y in enumerate(results):
                sums[index](y, operands.layers[index].bias, self.forward_products(operands, x, index))

        return run

    def dgrad_products(self, operands: Operands, upstream: Sequence[Any], drows: Any) -> list[Product]:
        low_rank = [] if operands.stacked_a is None else [Product(drows, operands.stacked_a)]
        return low_rank + [
            Product(dy, layer.weight) for dy, layer in zip(upstream, operands.layers, strict=True)
        ]

    def bind_dgrad(self, dx: TensorInfo, upstream: Sequence[TensorInfo]) -> Sum:
        return self._gemms.sum(dx, None, self.dgrad_products(self.layouts, upstream, self.layouts.rows))

    def bind_start_backward(self, upstream: Sequence[TensorInfo]) -> Any:
        """It fills the gradients of the B matrices, and gives the operands and the gradient of `rows`."""
        layouts, gradients = self.layouts, self._layers(self._gemms.launch.tensors, "d")
        allocate = layouts.rows and self._gemms.bind.allocator(layouts.rows)
        steps = [
            gradient.lora_b
            and self._gemms.low_rank(
                dy, layer.lora_b, self.adapter_rows(layouts.rows, index), gradient.lora_b
            )
            for index, (dy, layer, gradient) in enumerate(
                zip(upstream, layouts.layers, gradients, strict=True)
            )
        ]

        def run(tensors: Tensors, *upstream: Tensor) -> tuple[Operands, Tensor | None]:
            operands = self.operands(tensors)
            if not allocate:
                return operands, None
            drows, gradients = allocate(), self._layers(tensors, "d")
            for index, (dy, step) in enumerate(zip(upstream, steps, strict=True)):
                lora_b, own = operands.layers[index].lora_b, self.adapter_rows(drows, index)
                if step:
                    step(dy, lora_b, self.adapter_rows(operands.rows, index), own, gradients[index].lora_b)
                elif own is not None:
                    gemm(own, dy, lora_b)
            return operands, drows if self._scale == 1 else drows.mul_(self._scale)

        return run

    def finish_backward(self, tensors: Tensors, x: Tensor, drows: Any, *upstream: Tensor) -> None:
        """The gradients of the weights, the biases and the A matrices."""
        adapters = []
        for dy, gradients, columns in zip(upstream, self._layers(tensors, "d"), self._columns, strict=True):
            if gradients.weight is not None:
                wgrad(gradients.weight, dy, x)
            if gradients.bias is not None:
                gradients.bias.copy_(dy.sum(0, dtype=torch.float32))
            if gradients.lora_a is not None:
                adapters.append((gradients.lora_a, columns))
        if not adapters:
            return
        if self._has_rows:
            sources = [drows[:, columns] for _, columns in adapters]
        else:
            wgrad(stacked := x.new_empty(self.layouts.stacked_a.shape, dtype=torch.float32), drows, x)
            sources = [stacked[columns] for _, columns in adapters]
        torch._foreach_copy_([gradient for gradient, _ in adapters], sources)


def _transposed(matrix: Any) -> Any:
    return matrix.T if isinstance(matrix, Tensor) else matrix.transposed
