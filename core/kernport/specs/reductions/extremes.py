"""amax, max, min, argmax and argmin. NaN propagates, and a tie gives the first index."""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import torch
from torch import Tensor

from kernport.records import AtenOp, Lowering, OpSpec
from kernport.specs.catalog import define
from kernport.specs.reductions import samples
from kernport.specs.reductions.stages import (
    ALONG_ROWS,
    IN_ORDER,
    Dims,
    ReductionInfo,
    along_dim,
    backward_stage,
    forward_stage,
    reduced_dims,
    reduction_kernels,
    reduction_traffic,
    staged,
)
from kernport.specs.walks import IRREGULAR, Staged

P = ParamSpec("P")


def _amax(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    """As `torch.amax`. Equal maxima share the gradient."""
    return torch.amax(input, () if dim is None else dim, keepdim)


def _max(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """As `torch.max`: the largest element, or along `dim` the `values` and their `indices`."""
    return _extreme(torch.max, input, dim, keepdim)


def _min(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """As `torch.min`: the smallest element, or along `dim` the `values` and their `indices`."""
    return _extreme(torch.min, input, dim, keepdim)


def _extreme(function: Callable[..., Any], input: Tensor, dim: Any, keepdim: bool) -> Any:
    if keepdim is not False:
        return function(input, dim, keepdim)
    return function(input) if dim is None else function(input, dim)


def _argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """As `torch.argmax`. Without `dim` it is the position in the flattened input."""
    return torch.argmax(input, dim, keepdim)


def _argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """As `torch.argmin`. Without `dim` it is the position in the flattened input."""
    return torch.argmin(input, dim, keepdim)


def _one_dim(input: Tensor, dim: Any = None, keepdim: bool = False) -> Staged:
    return IRREGULAR if isinstance(dim, (list, tuple)) else staged(input, dim, keepdim)


def _extreme_arguments(input: Tensor, dim: Any = None, keepdim: bool = False) -> Staged:
    if isinstance(dim, Tensor):
        return "with a second tensor it is no reduction"
    return IRREGULAR if dim is None and keepdim else _one_dim(input, dim, keepdim)


def _resolve_amax(input: Tensor, *_: Any) -> ReductionInfo:
    return ReductionInfo(results=(input.dtype,), dtype=input.dtype)


def _resolve_extreme(input: Tensor, dims: Any, *_: Any) -> ReductionInfo:
    indices = torch.int64 if dims else None
    return ReductionInfo(results=(input.dtype, indices), dtype=input.dtype, has_indices=bool(dims))


def _resolve_arg(input: Tensor, *_: Any) -> ReductionInfo | str:
    if input.dtype == torch.bool:
        return IRREGULAR
    return ReductionInfo(results=(torch.int64,), dtype=input.dtype, has_indices=True)


def split_among_ties(ties: Tensor, upstream: Tensor, dims: Sequence[int]) -> Tensor:
    return upstream / ties.sum(list(dims), keepdim=True) * ties


def _extreme_gradient(
    upstream: Tensor, _: Any, input: Tensor | None, result: Tensor, shape: Any, dims: Sequence[int], __: float
) -> Tensor:
    if input is not None:
        return split_among_ties((input == result) | input.isnan(), upstream, dims)
    return upstream.new_zeros(shape).scatter(dims[0], result, upstream) if dims else upstream


def _amin(input: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Any:
    """The minimum along one dim after another, or of all at once."""
    dims = sorted(reduced_dims(input.dim(), dim), reverse=True)
    if len(set(dims)) < len(dims):
        return NotImplemented
    if len(dims) == input.dim():
        return min(input).reshape([1] * input.dim() * keepdim)
    for along in dims:
        input = min(input, along, keepdim).values
    return input


def _extreme_spec(
    name: str, reference: Callable[P, Any], lowerings: Sequence[Lowering] = ()
) -> OpSpec[P, Any]:
    function, named_tuple = getattr(torch, name), getattr(torch.return_types, name)

    def forward(input: Tensor, dims: Any, keepdim: bool, *_: Any) -> Any:
        return function(input, dims[0], keepdim) if dims else (function(input), None)

    return OpSpec(
        name=name,
        reference=reference,
        arguments=_extreme_arguments,
        forward=forward_stage(forward, _resolve_extreme, returns="(Tensor, Tensor?)"),
        backward=backward_stage(
            _extreme_gradient,
            _resolve_extreme,
            lambda input, values, indices: (input, values) if indices is None else (None, indices),
            two_results=True,
        ),
        present=lambda outputs, _: outputs[0] if outputs[1] is None else named_tuple(outputs),
        kernels=reduction_kernels(name, backward=True),
        aten=[AtenOp(name=name + overload, arguments=IN_ORDER) for overload in ("", ".dim")],
        lowerings=lowerings,
        samples=[*samples.ARG_EXTREMES, samples.OF_BOOLS],
        error_samples=samples.NO_EXTREME,
        benchmarks=ALONG_ROWS,
        traffic=reduction_traffic(0),
        example=along_dim,
    )


def _arg_spec(name: str, reference: Callable[P, Tensor]) -> OpSpec[P, Tensor]:
    function = getattr(torch, name)
    return OpSpec(
        name=name,
        reference=reference,
        arguments=_one_dim,
        forward=forward_stage(
            lambda x, dims, keepdim, *_: function(x, dims[0] if dims else None, keepdim), _resolve_arg
        ),
        kernels=reduction_kernels(name),
        aten=[AtenOp(name=name, arguments=IN_ORDER)],
        samples=samples.ARG_EXTREMES,
        error_samples=samples.NO_EXTREME,
        benchmarks=ALONG_ROWS,
        traffic=reduction_traffic(0, writes=False),
        example=along_dim,
    )


amax = define(
    OpSpec(
        name="amax",
        reference=_amax,
        arguments=lambda input, dim=(), keepdim=False: staged(input, dim, keepdim),
        forward=forward_stage(lambda x, dims, keepdim, *_: _amax(x, dims, keepdim), _resolve_amax),
        backward=backward_stage(
            lambda upstream, input, result, shape, dims, _: split_among_ties(input == result, upstream, dims),
            _resolve_amax,
            lambda input, values: (input, values),
        ),
        kernels=reduction_kernels("amax", backward=True),
        aten=[AtenOp(name="amax", arguments=IN_ORDER)],
        samples=samples.AMAX,
        error_samples=samples.NO_EXTREME,
        benchmarks=ALONG_ROWS,
        traffic=reduction_traffic(1),
        example=along_dim,
    )
)
max = define(_extreme_spec("max", _max))
min = define(_extreme_spec("min", _min, [Lowering(name="amin", call=_amin)]))
argmax = define(_arg_spec("argmax", _argmax))
argmin = define(_arg_spec("argmin", _argmin))
