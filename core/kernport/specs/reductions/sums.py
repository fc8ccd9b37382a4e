"""sum, mean, prod and moe_sum."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from kernport.records import AtenOp, Benchmark, Formula, OpSpec, Options, Tensors, kernel_family
from kernport.specs.catalog import define
from kernport.specs.common import is_autocast, widened
from kernport.specs.reductions import samples
from kernport.specs.reductions.stages import (
    ALONG_ROWS,
    IN_ORDER,
    Dims,
    ReductionInfo,
    along_dim,
    backward_stage,
    forward_stage,
    reduction_kernels,
    reduction_length,
    reduction_traffic,
    staged,
    with_keepdim,
)
from kernport.specs.walks import IRREGULAR, REAL_DTYPES, SQUARE, Staged


def _sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    """As `torch.sum`. fp16 and bf16 accumulate in float32, and integers and bools in int64."""
    return torch.sum(input, dim, keepdim, dtype=dtype)


def _mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    """As `torch.mean`."""
    return torch.mean(input, dim, keepdim, dtype=dtype)


def _prod(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    """As `torch.prod`."""
    if dim is None:
        result = torch.prod(input, dtype=dtype)
        return result.reshape([1] * input.dim()) if keepdim else result
    return torch.prod(input, dim, keepdim, dtype=dtype)


def _moe_sum(input: Tensor) -> Tensor:
    """[tokens, top_k, hidden] summed over top_k, in float32, to [tokens, hidden] of the input's dtype."""
    if not isinstance(input, Tensor) or input.dim() != 3:
        found = list(input.shape) if isinstance(input, Tensor) else type(input).__name__
        raise RuntimeError(f"moe_sum expects a tensor [tokens, top_k, hidden], but got {found}")
    return torch.sum(input, 1, dtype=input.dtype)


def _sum_arguments(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Staged:
    if dtype is None and _is_any_autocast_enabled() and is_autocast(input) and not input.is_cpu:
        dtype = torch.float32
    return staged(input, dim, keepdim, dtype)


def _mean_arguments(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Staged:
    return staged(input, dim, keepdim, dtype)


def _prod_arguments(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Staged:
    if isinstance(dim, (list, tuple)):
        return IRREGULAR
    dtype = torch.float32 if dtype is None and is_autocast(input) else dtype
    return staged(input, dim, keepdim, dtype, float(dim is None))


def _moe_sum_arguments(input: Tensor) -> Staged:
    if not (isinstance(input, Tensor) and input.dim() == 3):
        return IRREGULAR
    return (input,), ((1,), False, input.dtype, 0.0)


def _resolve_sum(input: Tensor, dims: Any, count: int, dtype: torch.dtype | None, _: float) -> ReductionInfo:
    dtype = dtype or (input.dtype if input.is_floating_point() or input.is_complex() else torch.int64)
    return ReductionInfo(results=(dtype,), dtype=dtype)


def _resolve_prod(input: Tensor, dims: Any, *others: Any) -> ReductionInfo:
    return replace(_resolve_sum(input, dims, *others), is_whole=dims is None)


def _resolve_mean(
    input: Tensor, dims: Any, count: int, dtype: torch.dtype | None, _: float
) -> ReductionInfo | str:
    dtype = dtype or input.dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        return IRREGULAR
    return ReductionInfo(results=(dtype,), dtype=dtype, scale=count)


def _save_layout(
    tensors: Tensors, options: Options, outputs: Tensors, needs_grad: Any
) -> tuple[Tensors, Options]:
    (input,), (dims, *_) = tensors, options
    return (), (tuple(input.shape), input.dtype, dims)


def _broadcast(
    call: Any, needs_grad: Any, upstream: Tensor, shape: Any, dtype: torch.dtype, dims: Any
) -> Tensors:
    gradient = upstream if dtype.is_complex else upstream.real
    return (with_keepdim(gradient, shape, dims).expand(shape).to(dtype),)


def _mean_gradient(
    upstream: Tensor, input: None, result: None, shape: Any, dims: Sequence[int], _: float
) -> Tensor:
    return widened(upstream) / reduction_length(shape, dims)


def _prod_gradient(
    upstream: Tensor, input: Tensor, result: None, shape: Any, dims: Sequence[int], is_whole: float
) -> Tensor:
    """The exclusive prefix product times the exclusive suffix product, so a zero needs no special case."""
    if input.numel() <= 1:
        return upstream
    along = dims[0] if len(dims) == 1 else 0
    factors = widened(input if len(dims) == 1 else input.flatten())

    def exclusive_cumprod(values: Tensor) -> Tensor:
        ones = torch.ones_like(values.narrow(along, 0, 1))
        return torch.cat([ones, values.narrow(along, 0, values.shape[along] - 1)], along).cumprod(along)

    others = exclusive_cumprod(factors) * exclusive_cumprod(factors.flip(along)).flip(along)
    gradient = upstream * others.reshape(shape).conj()
    if is_whole and not torch.is_grad_enabled():  # as in PyTorch, two zeros cancel any infinity or NaN
        return gradient.masked_fill((input == 0).sum() > 1, 0)
    return gradient


_SUM = forward_stage(
    lambda x, dims, keepdim, dtype, _: torch.sum(x, dims, keepdim, dtype=dtype), _resolve_sum
)
_BROADCAST = Formula(save=_save_layout, gradients=_broadcast)

sum = define(
    OpSpec(
        name="sum",
        reference=_sum,
        arguments=_sum_arguments,
        forward=_SUM,
        formula=_BROADCAST,
        kernels=reduction_kernels("sum"),
        aten=[AtenOp(name="sum.dim_IntList", arguments=IN_ORDER)],
        samples=samples.SUM,
        error_samples=samples.BAD_DIMS,
        benchmarks=[*ALONG_ROWS, Benchmark(shape=SQUARE, dim=0)],
        traffic=reduction_traffic(0, writes=False),
        example=along_dim,
    )
)
moe_sum = define(
    OpSpec(
        name="moe_sum",
        reference=_moe_sum,
        arguments=_moe_sum_arguments,
        forward=forward_stage(lambda x, *_: _moe_sum(x), _resolve_sum),
        formula=_BROADCAST,
        kernels=kernel_family(
            "moe_sum",
            stages="forward",
            dtypes=REAL_DTYPES,
            outer="kernport.kernels.reductions.schedules:Outer",
        ),
        samples=samples.MOE_SUM,
        error_samples=samples.MOE_SUM_ERRORS,
        benchmarks=[Benchmark(shape=(4096, 8, 4096))],
        small_shape=(8, 2, 512),
        traffic=lambda input: (input.nbytes + input.nbytes // input.shape[1], 0),
    )
)
mean = define(
    OpSpec(
        name="mean",
        reference=_mean,
        arguments=_mean_arguments,
        forward=forward_stage(
            lambda x, dims, keepdim, dtype, _: torch.mean(x, dims, keepdim, dtype=dtype), _resolve_mean
        ),
        backward=backward_stage(_mean_gradient, _resolve_mean, lambda input, output: (None, None)),
        kernels=reduction_kernels("mean", backward=True),
        aten=[AtenOp(name="mean.dim", arguments=IN_ORDER)],
        samples=samples.MEAN,
        error_samples=[*samples.BAD_DIMS, samples.OF_INTEGERS],
        benchmarks=ALONG_ROWS,
        traffic=reduction_traffic(0),
        example=along_dim,
    )
)
prod = define(
    OpSpec(
        name="prod",
        reference=_prod,
        arguments=_prod_arguments,
        forward=forward_stage(
            lambda x, dims, keepdim, dtype, _: _prod(x, dims[0] if dims else None, keepdim, dtype=dtype),
            _resolve_sum,
        ),
        backward=backward_stage(_prod_gradient, _resolve_prod, lambda input, output: (input, None)),
        kernels=reduction_kernels("prod", backward=True),
        aten=[AtenOp(name=name, arguments=IN_ORDER) for name in ("prod", "prod.dim_int")],
        samples=samples.PROD,
        error_samples=samples.BAD_DIM,
        benchmarks=ALONG_ROWS,
        traffic=reduction_traffic(1),
        example=along_dim,
    )
)
