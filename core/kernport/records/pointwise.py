"""One call of a pointwise op, as its kernel is generated from it."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from kernport.records.walk import Walk


@dataclass(frozen=True, kw_only=True)
class Operand:
    """One of a formula's arguments."""

    source: Literal["tensor", "scalar", "position", "constant"]
    """A position is the element's index in the flattened result."""
    which: int | str = 0
    """Its place among the call's tensors or scalars, or a constant's `repr`."""
    casts: tuple[torch.dtype, ...] = ()
    """The dtypes that it goes through. The formula gets the last."""


@dataclass(frozen=True, kw_only=True)
class Signature:
    """What calls must share to share a kernel."""

    formula: Any
    """A Triton function of scalars, or its `package.module:name`."""
    operands: tuple[Operand, ...]
    dtypes: tuple[torch.dtype, ...]
    """Of the call's tensors. Each is listed once, even if it is read twice, or read and written."""
    results: tuple[int, ...]
    """The places of those that are written."""
    result_dtype: torch.dtype
    """A result is rounded to it, and only then cast to the dtype of its tensor."""
    widens: bool
    """If not, the formula gets and gives that dtype, and its bits stay as they are."""


@dataclass(frozen=True, kw_only=True)
class PointwiseCall:
    signature: Signature
    tensors: tuple[int, ...]
    """Their places in `Launch.tensors`."""
    scalars: tuple[int | float, ...]
    walk: Walk
    """One axis of columns, and any number of rows. Its operands are `t0`, `t1`, ..., and maybe `position`."""
