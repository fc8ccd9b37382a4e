"""What the processes hand on: calls without their data, and who serves them."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

Server = Literal["own", "portable", "decomposition", "device", "missing"]


@dataclass(frozen=True)
class TensorArgument:
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """None if it is sparse or nested."""
    dtype: torch.dtype
    requires_grad: bool


class Call(NamedTuple):
    op: str
    """Such as "aten::add.Tensor"."""
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    autocast: torch.dtype | None = None
    """For a composite, which the device's autocast may treat otherwise than the CPU's did."""
    backward: bool = False
    """It stands for the backward of this call of a composite."""


@dataclass
class Tally:
    location: str
    """The script's line that first made the call."""
    count: int = 0


@dataclass(kw_only=True)
class Need:
    """The calls of one op that are served in one way."""

    op: str
    backward: bool
    served_by: Server
    location: str
    count: int = 0
    dtypes: set[str] = field(default_factory=set)
    ops: set[str] = field(default_factory=set)
    """Kernport's ops that run."""
    missing: str | None = None
    """The op that nothing serves: this one, or one that its decomposition needs."""
    reason: str = ""
