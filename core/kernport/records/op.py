"""What an op is, whoever runs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, ParamSpec, TypeVar

from kernport.records.kernel import Kernel
from kernport.records.samples import Benchmark, ErrorSample, Sample, Tolerance
from kernport.records.tensor import TensorInfo

P = ParamSpec("P")
R = TypeVar("R", covariant=True)

Tensors = tuple[Any, ...]
"""A stage's tensor arguments; None stands for an absent one."""
Options = tuple[Any, ...]
"""Its other arguments. They key the plan cache, so they are hashable and in one canonical form."""


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A call in its kernels' terms."""

    sizes: Mapping[str, int]
    tensors: Mapping[str, TensorInfo | None]
    """The kernels' view of the inputs and then the outputs."""
    outputs: tuple[TensorInfo, ...]
    """What the caller gets. The runtime allocates these, and a kernel fills them."""
    scalars: Mapping[str, Any] = field(default_factory=dict)
    copies_inputs: bool = False
    """The view is of contiguous copies, because no kernel could address the inputs' strides."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Stage:
    """An op's forward or backward. Its functions take `*tensors, *options`."""

    schema: str
    """Those arguments and the result, in `torch.library`'s notation."""
    reference: Callable[..., Any]
    """Plain differentiable PyTorch: the meaning, the fake implementation and the fall back."""
    describe: Callable[..., Problem | str]
    """The problem, or why no kernel could take it. It raises PyTorch's error for bad arguments."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Backward(Stage):
    """Takes the upstream gradients, then the saved tensors; gives a gradient for each forward tensor."""

    save: Callable[[Tensors, Options, Tensors, Sequence[bool]], tuple[Tensors, Options]]
    """`(tensors, options, outputs, needs_grad)` to the saved tensors and the backward's options."""


@dataclass(frozen=True, kw_only=True, eq=False)
class OpSpec(Generic[P, R]):
    """Drives dispatch, autograd, the registry, conformance and benchmarks. No backend can change it."""

    name: str
    reference: Callable[P, R]
    """The op in plain PyTorch. It gives the public function its signature and docstring."""
    arguments: Callable[..., tuple[Tensors, Options]]
    """The public arguments to the forward stage's, with the autocast rule applied."""
    forward: Stage
    backward: Backward | None = None
    kernels: Sequence[Kernel] = ()
    """The portable kernels, best first."""
    samples: Sequence[Sample] = ()
    error_samples: Sequence[ErrorSample] = ()
    tolerance: Tolerance = field(default_factory=Tolerance)
    benchmarks: Sequence[Benchmark] = ()
    traffic: Callable[..., tuple[int, int]] | None = None
    """The fewest bytes that forward and backward must each move."""
    example: Callable[[Any, int], tuple[Any, ...]] = lambda tensor, dim: (tensor,)
    """Builds the arguments around one tensor, for benchmarks and the command line."""
