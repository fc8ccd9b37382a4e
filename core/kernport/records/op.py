"""What an op is, whoever runs it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from kernport.records.bypass import bypassing
from kernport.records.kernel import Kernel
from kernport.records.samples import Benchmark, ErrorSample, Sample, Tolerance, split_keywords
from kernport.records.tensor import TensorInfo

P = ParamSpec("P")
R = TypeVar("R", covariant=True)

Tensors = tuple[Any, ...]
"""A stage's tensor arguments; None stands for an absent one."""
Options = tuple[Any, ...]
"""Its other arguments. They key the plan cache, so they are hashable and in one canonical form."""


def as_tuple(outputs: Any) -> Tensors:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def results_of(outputs: Any) -> Tensors:
    """An op's tensors, without the None for one that was not asked for."""
    return tuple(output for output in as_tuple(outputs) if output is not None)


class Needless(str):
    """As the reason for running no kernel: there is nothing to compute, so even `strict()` allows it."""


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A call in its kernels' terms."""

    sizes: Mapping[str, int]
    tensors: Mapping[str, TensorInfo | None]
    """The kernels' view of the inputs and then the outputs."""
    outputs: tuple[TensorInfo | None, ...]
    """What the stage returns. The runtime allocates these, and a kernel fills them. None is not wanted."""
    scalars: Mapping[str, Any] = field(default_factory=dict)
    copied: tuple[str, ...] = ()
    """The inputs that a kernel gets as contiguous copies, because none could address their strides."""
    reused: Mapping[str, str] = field(default_factory=dict)
    """The outputs that are written over an input, and that input."""
    accumulators: Collection[str] = ()
    """The tensors that are float32 whatever the op's dtype, so that a kernel need not list that for them."""
    takes_empty: bool = False
    """Whether it gets a kernel even if an input is empty. Otherwise such a call goes to the reference."""
    verify: Callable[[Tensors, Tensors], None] | None = None
    """Gets the inputs and outputs after each launch, and fails for bad values, such as a stray label."""
    counted: Callable[[int], TensorInfo] | None = None
    """For a lone output whose size depends on values: its layout, given a count. In that output's place the
    runner gets a function that allocates it for a count, and the runner returns it."""
    extras: Mapping[str, bool] = field(default_factory=dict)
    """The tensors and scalars that a kernel need not support, and whether this call uses each."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Stage:
    """An op's forward or backward. Its functions take `*tensors, *options`."""

    schema: str
    """Those arguments and the result, in `torch.library`'s notation. A last `Tensor[]` stands for any
    number of tensors, which the functions get one by one."""
    reference: Callable[..., Any]
    """Plain differentiable PyTorch: the meaning, the fake implementation and the fall back."""
    describe: Callable[..., Problem | str]
    """The problem, or why no kernel could take it. It raises PyTorch's error for bad arguments."""
    traceable: bool = True
    """Whether layouts settle the results' sizes. If not, a tracer gets the reference."""
    reads_values: bool = False
    """Whether the reference reads values on the host, but for meta tensors. A compiler then gets the
    registered op even where no backend has a kernel."""

    def __post_init__(self) -> None:
        for name in "reference", "describe":
            object.__setattr__(self, name, bypassing(getattr(self, name)))


@dataclass(frozen=True, kw_only=True, eq=False)
class Backward(Stage):
    """Takes the results' upstream gradients, then the saved tensors."""

    save: Callable[[Tensors, Options, Tensors, Sequence[bool]], tuple[Tensors, Options]]
    """`(tensors, options, outputs, needs_grad)` to the saved tensors and the backward's options."""
    spread: Callable[..., Tensors] | None = None
    """Its outputs to the gradients of the forward's first tensors, where they are not in that order."""
    overwrites: bool = False
    """Its last option lets it write over what was saved. It is off in a graph that is kept or traced."""


@dataclass(frozen=True, kw_only=True)
class Formula:
    """A backward that is made of other ops and of views, and so needs no kernel of its own."""

    save: Callable[[Tensors, Options, Tensors, Sequence[bool]], tuple[Tensors, Options]]
    """As a `Backward`'s."""
    gradients: Callable[..., Tensors]
    """`(call, needs_grad, *upstream, *saved, *options)` to the gradients of the forward's first tensors.
    `call(op, *args)` runs one of `kernport.ops` in the forward's scope."""


@dataclass(frozen=True, kw_only=True)
class AtenOp:
    """One of ATen's ops whose calls `enable()` sends to this op. It has the same results."""

    name: str
    """With its overload, such as "softmax.int"."""
    arguments: Callable[..., dict[str, Any] | None]
    """From its arguments, without trailing defaults, to the op's by name. None declines the call."""
    elements_per_core: int = 125_000
    """With fewer in the first argument, the override costs the host more than the kernel saves. A call that
    autograd records needs four times as many."""
    work: Callable[..., tuple[torch.device, int]] | None = None
    """From its arguments to the device and that count, where the first argument does not tell them."""
    same_strides: Callable[[dict[str, Any]], bool] | None = None
    """From the op's arguments: whether ATen's result would have the op's strides, where that is not always
    so. If not, ATen keeps the call, unless it has no kernel."""


@dataclass(frozen=True, kw_only=True)
class Lowering:
    """One of ATen's ops in terms of this op. `enable()` uses it only where there is no operator library."""

    name: str
    """With its overload, such as "cat" or "sort.stable". Its in-place and `out=` forms follow from it."""
    call: Callable[..., Any]
    """From ATen's arguments, without trailing defaults, to its results. `NotImplemented` declines the call.
    It runs below autograd and autocast."""


@dataclass(frozen=True, kw_only=True, eq=False)
class OpSpec(Generic[P, R]):
    """Drives dispatch, autograd, the registry, conformance and benchmarks. No backend can change it."""

    name: str
    reference: Callable[P, R]
    """The op in plain PyTorch. It gives the public function its signature and docstring."""
    arguments: Callable[..., tuple[Tensors, Options] | str]
    """The public arguments to the forward stage's, with the autocast rule applied; or why it has none."""
    forward: Stage
    backward: Backward | None = None
    formula: Formula | None = None
    """Instead of a `backward`."""
    results: int | None = None
    """How many of the forward's outputs the caller gets, where further ones serve only the backward."""
    present: Callable[[Any, Options], Any] | None = None
    """From those and the options to what the reference returns, such as a named tuple."""
    wrap: Callable[[OpSpec[..., Any], Callable[..., Any]], Callable[..., Any]] | None = None
    """From the spec and its function to the one that users get, which may have further forms."""
    falls_back_whole: bool = False
    """An eager call whose forward gets no kernel is differentiated by PyTorch too, whose own backward is
    faster or smaller than the backward's reference."""
    is_random: bool = False
    """Its `arguments` draw from torch's generator, so only the forward's reference gives the same values."""
    sums_in_any_order: bool = False
    """As PyTorch's op, it may round differently from call to call, unless algorithms are deterministic."""
    constants: tuple[str, ...] = ()
    """The floating-point arguments for which no kernel computes a gradient."""
    updates: tuple[str, ...] = ()
    """The tensors that the forward changes in place, named as in its schema and in the reference. They get no
    gradient, the backward does not save them, and `describe` leaves them alone. It needs `results`, unless
    these are the reference's lists that make up the schema's last `Tensor[]`."""
    keeps_versions: bool = False
    """As PyTorch's op, it does not count those changes in the tensors' version counters."""
    kernels: Sequence[Kernel] = ()
    """The portable kernels, best first."""
    aten: Sequence[AtenOp] = ()
    lowerings: Sequence[Lowering] = ()
    samples: Sequence[Sample] = ()
    error_samples: Sequence[ErrorSample] = ()
    tolerance: Tolerance = field(default_factory=Tolerance)
    benchmarks: Sequence[Benchmark] = ()
    small_shape: tuple[int, ...] = (8, 1024)
    """For the example on which the host's cost of a call is timed."""
    traffic: Callable[..., tuple[int, int]] | None = None
    """The fewest bytes that forward and backward must each move."""
    example: Callable[..., tuple[Any, ...]] = lambda tensor, dim: (tensor,)
    """Builds the arguments around one tensor, for benchmarks and the command line."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "reference", bypassing(self.reference))
        portable = [kernel if kernel.portable else replace(kernel, portable=True) for kernel in self.kernels]
        object.__setattr__(self, "kernels", portable)

    @property
    def is_differentiable(self) -> bool:
        return bool(self.backward or self.formula)

    def by_name(self, arguments: Sequence[Any]) -> dict[str, Any]:
        """A sample's or an example's arguments, under the names of the op's parameters."""
        positional, keywords = split_keywords(arguments)
        return inspect.signature(self.reference).bind(*positional, **keywords).arguments
