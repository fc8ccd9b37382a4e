"""The two grouped GEMMs, as records: one whose M is ragged, and one whose K is, as in a weight's gradient."""

from dataclasses import dataclass

from kernport.records import TensorInfo


@dataclass(frozen=True, kw_only=True)
class RaggedM:
    """`y[rows] = a[rows] @ b[group]`. Its runner takes the tensors below in their order, and None for none.

    If it `is_gated`, the product goes to `h`, and its gated activation to `y`.
    """

    a: TensorInfo
    sources: TensorInfo | None = None
    """The row of `a` for each row of `y`, if `a` is gathered."""
    tiles: TensorInfo
    b: TensorInfo
    bias: TensorInfo | None = None
    h: TensorInfo | None = None
    y: TensorInfo
    is_gated: bool = False

    @property
    def tensors(self) -> list[TensorInfo | None]:
        return [*vars(self).values()][:-1]

    @property
    def n(self) -> int:
        """The columns of `y`."""
        return self.b.shape[2] // (1 + self.is_gated)


@dataclass(frozen=True, kw_only=True)
class RaggedK:
    """`y[group] = a[rows].T @ b[rows]`. Its runner takes the tensors below in their order."""

    a: TensorInfo
    sources: TensorInfo | None = None
    b: TensorInfo
    bounds: TensorInfo
    y: TensorInfo

    @property
    def tensors(self) -> list[TensorInfo | None]:
        return [*vars(self).values()]
