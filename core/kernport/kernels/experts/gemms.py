"""The two grouped GEMMs, as records: one whose M is ragged, and one whose K is, as in a weight's gradient."""

from dataclasses import dataclass, replace
from typing import Literal

from kernport.records import TensorInfo


@dataclass(frozen=True, kw_only=True)
class RaggedM:
    """`y[rows] = a[rows] @ b[group]`. Its runner takes the tensors below in their order, and None for none.

    The "gate" epilogue stores the product in `h`, and its gated activation in `y`. With "gate_backward" the
    product is the gradient of that activation, before the routing weights. It reads `h`, and stores the
    weighted activation in `y`, the gradient of `h` in `dh`, and in `dots` each column tile's share of the
    routing weights' gradient.
    """

    a: TensorInfo
    sources: TensorInfo | None = None
    """The row of `a` for each row of `y`, if `a` is gathered."""
    tiles: TensorInfo
    b: TensorInfo
    bias: TensorInfo | None = None
    row_weights: TensorInfo | None = None
    h: TensorInfo | None = None
    y: TensorInfo | None
    dh: TensorInfo | None = None
    dots: TensorInfo | None = None
    epilogue: Literal["none", "gate", "gate_backward"] = "none"

    @property
    def tensors(self) -> list[TensorInfo | None]:
        return [*vars(self).values()][:-1]

    @property
    def n(self) -> int:
        """The columns of `y`."""
        return self.b.shape[2] // (2 if self.epilogue == "gate" else 1)


@dataclass(frozen=True, kw_only=True)
class RaggedK:
    """`y[group] = a[rows].T @ b[rows]`. Its runner takes these tensors; an operand with sources is gathered."""

    a: TensorInfo
    a_sources: TensorInfo | None = None
    b: TensorInfo
    b_sources: TensorInfo | None = None
    bounds: TensorInfo
    y: TensorInfo

    @property
    def tensors(self) -> list[TensorInfo | None]:
        return [*vars(self).values()]


def transposed(matrices: TensorInfo) -> TensorInfo:
    (*batch, rows, columns), (*batch_strides, row_stride, col_stride) = matrices.shape, matrices.strides
    return replace(matrices, shape=(*batch, columns, rows), strides=(*batch_strides, col_stride, row_stride))
