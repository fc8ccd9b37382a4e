"""The forward and backward stages that all reductions share.

A forward takes `(input, dims, keepdim, dtype, parameter)`, where no `dims` means all of them, and `parameter`
is a norm's order or a variance's correction. In its problem, the walk's rows are the kept dims and its
columns the reduced ones.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernport.records import (
    Backward,
    Benchmark,
    Kernel,
    Options,
    Problem,
    Stage,
    TensorInfo,
    Tensors,
    Walk,
    axes_of,
    kernel_family,
    merged,
)
from kernport.specs.rows import wrap_dim
from kernport.specs.walks import (
    IRREGULAR,
    REAL_DTYPES,
    SQUARE,
    Layouts,
    Staged,
    as_integer,
    broadcast_strides,
    by_position,
    refused,
    walk_problem,
)

Dims = int | tuple[int, ...] | list[int] | None
_MAX_DIMS = 64  # PyTorch's
ALONG_ROWS = [Benchmark(shape=SQUARE)]
IN_ORDER = by_position("input", "dim", "keepdim")


@dataclass(frozen=True, kw_only=True)
class ReductionInfo:
    """An op's dtypes and scalars for one call."""

    results: tuple[torch.dtype | None, ...]
    dtype: torch.dtype
    """The dtype that the elements are cast to."""
    order: float = 0.0
    scale: float = 1.0
    has_indices: bool = False
    is_whole: bool = False
    """For prod: no dim was given, which changes PyTorch's gradient."""


Resolve = Callable[[Tensor, tuple[int, ...] | None, int, torch.dtype | None, float], ReductionInfo | str]
"""From a tensor of the input's dtype, `dims`, the reduction's length, `dtype` and the parameter."""


def staged(input: Any, dim: Any, keepdim: Any = False, dtype: Any = None, parameter: float = 0.0) -> Staged:
    if type(dim) is int:
        dims: Any = (dim,)
    elif dim is None:
        dims = None
    else:
        dims = tuple(map(as_integer, dim if isinstance(dim, (list, tuple)) else [dim]))
    is_regular = type(keepdim) is bool and (dtype is None or isinstance(dtype, torch.dtype))
    if not (is_regular and isinstance(input, Tensor)) or (dims and None in dims):
        return IRREGULAR
    return (input,), (dims, keepdim, dtype, parameter)


def reduced_dims(ndim: int, dims: Sequence[int] | None) -> list[int]:
    """A 0-d tensor takes a dim of 0 or -1, and has none to reduce."""
    return [wrap_dim(dim, ndim) for dim in dims] if dims and ndim else list(range(ndim))


def reduction_length(shape: Sequence[int], reduced: Sequence[int]) -> int:
    return math.prod([shape[dim] for dim in reduced])


def with_keepdim(result: Tensor, shape: Sequence[int], dims: Sequence[int] | None) -> Tensor:
    reduced = reduced_dims(len(shape), dims)
    return result.reshape([1 if dim in reduced else size for dim, size in enumerate(shape)])


def forward_stage(
    reference: Callable[..., Any], resolve: Resolve, *, returns: str = "Tensor", empty_is_all: bool = True
) -> Stage:
    """`empty_is_all` is whether an empty list of dims reduces all of them, or none."""

    def contiguous(*arguments: Any) -> Any:
        results = reference(*arguments)
        if isinstance(results, Tensor):
            return results.contiguous()
        return tuple([None if result is None else result.contiguous() for result in results])

    return Stage(
        schema=f"(Tensor input, int[]? dims, bool keepdim, ScalarType? dtype, float parameter) -> {returns}",
        reference=contiguous,
        describe=partial(_describe, reference, resolve, empty_is_all),
    )


def _describe(
    reference: Callable[..., Any], resolve: Resolve, empty_is_all: bool, input: Tensor, *options: Any
) -> Problem | str:
    dims, keepdim, dtype, parameter = options
    is_repeated = len({wrap_dim(dim, input.dim()) for dim in dims or ()}) < len(dims or ())
    if is_repeated or input.dim() > _MAX_DIMS:
        return refused(reference, input, *options)
    reduced = reduced_dims(input.dim(), dims) if dims != () or empty_is_all else []
    found = resolve(input, dims, reduction_length(input.shape, reduced), dtype, parameter)
    if isinstance(found, str):
        return refused(reference, input, *options) if found == IRREGULAR else found
    if found.dtype not in REAL_DTYPES:
        return f"no kernel computes in {found.dtype}"
    shape = [
        1 if dim in reduced else size for dim, size in enumerate(input.shape) if keepdim or dim not in reduced
    ]
    results = [TensorInfo.dense(shape, result) if result else None for result in found.results]
    outputs = dict(zip(("y", "second", "third"), results, strict=False))
    return walk_problem({"x": input}, outputs, partial(_scalars, input.shape, reduced, found, ("x",)))


def _scalars(
    shape: Sequence[int],
    reduced: Sequence[int],
    found: ReductionInfo,
    operands: Sequence[str],
    layouts: Layouts,
) -> dict[str, Any]:
    strides = {name: broadcast_strides(layouts, name, shape) for name in operands}
    axes = axes_of(shape, **{"x": strides[operands[0]], **strides})
    reduced_axes = [axes[dim] for dim in sorted(reduced)]
    if not found.has_indices:  # the order is free, so follow memory
        reduced_axes.sort(key=lambda axis: -(axis.strides["x"] or math.inf))
    kept = [axis for dim, axis in enumerate(axes) if dim not in reduced]
    first = layouts[operands[0]]
    assert first
    return {
        "walk": Walk(rows=merged(kept), cols=merged(reduced_axes)),
        "itemsize": first.dtype.itemsize,
        "dtype": found.dtype,
        "order": found.order,
        "scale": found.scale,
        "is_whole": found.is_whole,
    }


def backward_stage(
    formula: Callable[..., Tensor],
    resolve: Resolve,
    keep: Callable[..., tuple[Tensor | None, Tensor | None]],
    *,
    two_results: bool = False,
) -> Backward:
    """`keep` gets the input and each output, and picks the input and one output to save, or None for either.

    `formula` takes the upstream gradients and those two, all with the input's rank, then the input's shape,
    the reduced dims and the parameter.
    """

    def save(
        tensors: Tensors, options: Options, outputs: Tensors, needs_grad: Any
    ) -> tuple[Tensors, Options]:
        (input,), (dims, _, _, parameter) = tensors, options
        return keep(input, *outputs), (tuple(input.shape), input.dtype, dims, parameter)

    def reference(*arguments: Any) -> Tensor:
        *upstream, input, result, shape, dtype, dims, parameter = arguments
        *upstream, result = [
            None if tensor is None else with_keepdim(tensor, shape, dims) for tensor in (*upstream, result)
        ]
        gradient = formula(*upstream, input, result, shape, reduced_dims(len(shape), dims), parameter)
        return gradient.to(dtype).expand(shape).clone(memory_format=torch.contiguous_format)

    def describe(*arguments: Any) -> Problem | str:
        *upstream, input, result, shape, dtype, dims, parameter = arguments
        like, reduced = torch.empty(0, dtype=dtype, device="meta"), reduced_dims(len(shape), dims)
        found = resolve(like, dims, reduction_length(shape, reduced), upstream[0].dtype, parameter)
        if isinstance(found, str):
            return found
        inputs = dict(zip(("dy", "dsecond"), upstream, strict=False)) | {"x": input, "y": result}
        operands = ("dx",) if input is None else ("x", "dx")
        scalars = partial(_scalars, shape, reduced, found, operands)
        return walk_problem(
            inputs, {"dx": TensorInfo.dense(shape, dtype)}, scalars, flat=("dy", "dsecond", "y")
        )

    upstream = "Tensor upstream, Tensor? second_upstream" if two_results else "Tensor upstream"
    return Backward(
        schema=f"({upstream}, Tensor? input, Tensor? result, SymInt[] shape, ScalarType dtype, int[]? dims, "
        "float parameter) -> Tensor",
        reference=reference,
        describe=describe,
        save=save,
    )


def reduction_kernels(
    op: str, dtypes: tuple[torch.dtype, ...] = REAL_DTYPES, *, backward: bool = False
) -> list[Kernel]:
    """`backward` adds the backward's kernel."""
    code = "kernport.kernels.reductions"
    schedules: dict[str, Any] = {
        name: f"{code}.schedules:{name.title()}" for name in ("split", "inner", "outer")
    }
    spread = kernel_family(op, stages="backward", spread=f"{code}.backward:Spread")
    return kernel_family(op, stages="forward", dtypes=dtypes, **schedules) + spread * backward


def along_dim(tensor: Tensor, dim: int) -> tuple[Any, ...]:
    return tensor, dim


def reduction_traffic(passes: int, *, writes: bool = True) -> Callable[..., tuple[int, int]]:
    """The traffic of a reduction whose backward reads the input `passes` times. The outputs are left out."""
    return lambda input, *_: (input.nbytes, (passes + writes) * input.nbytes)
