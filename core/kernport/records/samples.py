"""The data from which an op's checks and benchmarks are generated."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

MakeTensor = Callable[..., torch.Tensor]
"""`make(*shape)` gives seeded normal values, in the dtype and on the device under test."""


@dataclass(frozen=True, kw_only=True)
class Sample:
    name: str
    arguments: Callable[[MakeTensor], tuple[Any, ...]]
    upstream: Literal["dense", "transposed", "strided", "broadcast"] = "dense"
    """The upstream gradient's layout; a broadcast one has stride 0 along its first dim."""


@dataclass(frozen=True, kw_only=True)
class ErrorSample:
    """Arguments for which the op must raise the very type that its reference raises."""

    name: str
    arguments: Callable[[MakeTensor], tuple[Any, ...]]


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """Against float64, an error may reach `factor` times PyTorch's own, plus a few roundings."""

    factor: float = 2.0
    half_roundings: float = 1.0
    float_roundings: float = 8.0
    """More than for half types, where the last rounding hides the order of the float32 sums."""


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    dim: int = -1
