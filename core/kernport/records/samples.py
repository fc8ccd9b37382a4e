"""The data from which an op's checks and benchmarks are generated."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from kernport.records.tensor import dtype_name

MakeTensor = Callable[..., torch.Tensor]
"""`make(*shape)` gives seeded normal values, in the dtype and on the device under test."""


def split_keywords(arguments: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A sample's or an example's arguments are positional, but for a last dict of keywords."""
    return (
        (tuple(arguments[:-1]), arguments[-1]) if isinstance(arguments[-1], dict) else (tuple(arguments), {})
    )


@dataclass(frozen=True, kw_only=True)
class Sample:
    name: str
    arguments: Callable[[MakeTensor], tuple[Any, ...]]
    """Positional, but for a last dict of keywords."""
    frozen: tuple[str, ...] = ()
    """The arguments that need no gradient."""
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
    """More than for fp16 and bf16, where the last rounding hides the order of the float32 sums."""


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    dim: int = -1
    variant: Mapping[str, Any] = field(default_factory=dict)
    """Keywords for the spec's `example`."""
    wall_time: bool = False
    """Whether it is small enough for the host's cost to matter, which is then timed too."""

    @property
    def label(self) -> str:
        dim = [] if self.dim in (-1, len(self.shape) - 1) else [f"dim {self.dim}"]
        variant = [f"{name}={value}" for name, value in self.variant.items()]
        return " ".join(["x".join(map(str, self.shape)), dtype_name(self.dtype), *dim, *variant])
