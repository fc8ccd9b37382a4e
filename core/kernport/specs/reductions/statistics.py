"""var_mean and vector_norm."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from kernport.dispatch.interception import wants_gradient
from kernport.records import FLOAT_DTYPES, AtenOp, Lowering, OpSpec, Tensors
from kernport.specs.catalog import define
from kernport.specs.common import is_autocast, widened
from kernport.specs.reductions import samples
from kernport.specs.reductions.extremes import split_among_ties
from kernport.specs.reductions.stages import (
    ALONG_ROWS,
    Dims,
    ReductionInfo,
    along_dim,
    backward_stage,
    forward_stage,
    reduced_dims,
    reduction_kernels,
    reduction_length,
    reduction_traffic,
    staged,
)
from kernport.specs.walks import IRREGULAR, Staged, by_position


def _var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The variance and the mean, as `torch.var_mean`, in one pass."""
    if isinstance(dim, bool) and unbiased is None:
        dim, unbiased = None, dim
    given: dict[str, Any] = {"correction": correction} if correction is not None or unbiased is None else {}
    if unbiased is not None:
        given["unbiased"] = unbiased
    return torch.var_mean(input, dim, keepdim=keepdim, **given)


def _vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    """As `torch.linalg.vector_norm`, for any order."""
    norm: Tensor = torch.linalg.vector_norm(x, ord, dim, keepdim, dtype=dtype)
    return norm


def _var_mean_arguments(
    input: Tensor, dim: Any = None, unbiased: Any = None, keepdim: bool = False, *, correction: Any = None
) -> Staged:
    if unbiased is None and type(dim) is bool:
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased) if type(unbiased) is bool else None
    elif unbiased is not None:
        return IRREGULAR
    if not isinstance(correction, (int, float)):
        return IRREGULAR
    saved_dtype = torch.promote_types(input.dtype, torch.float32) if wants_gradient(input) else None
    return staged(input, dim, keepdim, saved_dtype, float(correction))


def _norm_arguments(
    x: Tensor, ord: Any = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Staged:
    if dtype is None and _is_any_autocast_enabled() and is_autocast(x) and not x.is_cpu:
        dtype = torch.float32
    return staged(x, dim, keepdim, dtype, float(ord)) if isinstance(ord, (int, float)) else IRREGULAR


def _moments(
    x: Tensor, dims: Any, keepdim: bool, saved_dtype: torch.dtype | None, correction: float
) -> Tensors:
    """Saves a copy of the mean in `saved_dtype`, because the caller may modify the output in place."""
    variance, mean = torch.var_mean(x, dims, correction=correction, keepdim=keepdim)
    return variance, mean, mean.detach().to(saved_dtype, copy=True) if saved_dtype else None


def _resolve_moments(
    input: Tensor, dims: Any, count: int, saved_dtype: Any, correction: float
) -> ReductionInfo | str:
    if not (input.is_floating_point() or input.is_complex()):
        return IRREGULAR
    if not count > correction:
        return "there is no degree of freedom, of which PyTorch warns"
    return ReductionInfo(
        results=(input.dtype, input.dtype, saved_dtype), dtype=input.dtype, scale=count - correction
    )


def _resolve_norm(
    x: Tensor, dims: Any, count: int, dtype: torch.dtype | None, order: float
) -> ReductionInfo | str:
    dtype = dtype or x.dtype
    if x.is_complex():
        return "no kernel takes complex numbers"
    if (
        not (x.is_floating_point() and dtype.is_floating_point)
        or torch.promote_types(x.dtype, dtype) != dtype
    ):
        return IRREGULAR
    return ReductionInfo(results=(dtype,), dtype=dtype, order=order, scale=1 / order if order else 1.0)


def _resolve_norm_forward(x: Tensor, dims: Any, count: int, dtype: Any, order: float) -> ReductionInfo | str:
    """One element is its own norm, even where its power would overflow. The gradient still uses the order."""
    return _resolve_norm(x, dims, count, dtype, 1.0 if count == 1 and order else order)


def _moments_gradient(
    dvariance: Tensor, dmean: Tensor, input: Tensor, mean: Tensor, shape: Any, dims: Sequence[int],
    correction: float,
) -> Tensor:  # fmt: skip
    count, x = reduction_length(shape, dims), widened(input)
    deviations = x - x.mean(list(dims), keepdim=True)  # recomputed, so that double backward sees it
    return 2 * widened(dvariance) / max(count - correction, 0) * deviations + dmean / count


def _norm_gradient(
    upstream: Tensor, x: Tensor, norm: Tensor, shape: Any, dims: Sequence[int], order: float
) -> Tensor:
    x, norm = widened(x), widened(norm)
    if order == 0:
        return torch.zeros_like(x)
    if math.isinf(order):
        return x.sgn() * split_among_ties((x.abs() == norm) | x.isnan(), upstream, dims)
    if order == 1:
        return x.sgn() * upstream
    if order == 2:
        return (x / norm.masked_fill(norm == 0, 1)).masked_fill(norm == 0, 0) * upstream
    is_zero = (norm == 0) | ((x == 0) & (norm.isfinite() if order < 1 else ~norm.isnan()))
    ratio = x.abs().masked_fill(is_zero, 1) / norm.masked_fill(norm == 0, 1)
    return (x.sgn() * ratio ** (order - 1) * upstream).masked_fill(is_zero, 0)


def _lowered_var_mean(
    input: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    count = reduction_length(input.shape, reduced_dims(input.dim(), dim))
    if count > (1 if correction is None else correction):
        return var_mean(input, dim, keepdim=keepdim, correction=correction)
    variance, mean = var_mean(input, dim, keepdim=keepdim, correction=0)
    warnings.warn("var(): degrees of freedom is <= 0.", stacklevel=2)
    return variance / 0, mean


var_mean = define(
    OpSpec(
        name="var_mean",
        reference=_var_mean,
        arguments=_var_mean_arguments,
        forward=forward_stage(_moments, _resolve_moments, returns="(Tensor, Tensor, Tensor?)"),
        backward=backward_stage(
            _moments_gradient,
            _resolve_moments,
            lambda input, variance, mean, saved_mean: (input, saved_mean),
            two_results=True,
        ),
        results=2,
        kernels=reduction_kernels("var_mean", FLOAT_DTYPES, backward=True),
        aten=[AtenOp(name="var_mean.correction", arguments=by_position("input", "dim"))],
        lowerings=[
            Lowering(name="var_mean.correction", call=_lowered_var_mean),
            Lowering(
                name="var.correction", call=lambda *args, **kwargs: _lowered_var_mean(*args, **kwargs)[0]
            ),
        ],
        samples=samples.VAR_MEAN,
        error_samples=[*samples.BAD_DIMS, samples.OF_INTEGERS],
        benchmarks=ALONG_ROWS,
        traffic=reduction_traffic(1),
        example=along_dim,
    )
)
vector_norm = define(
    OpSpec(
        name="vector_norm",
        reference=_vector_norm,
        arguments=_norm_arguments,
        forward=forward_stage(
            lambda x, dims, keepdim, dtype, order: _vector_norm(x, order, dims, keepdim, dtype=dtype),
            _resolve_norm_forward,
        ),
        backward=backward_stage(_norm_gradient, _resolve_norm, lambda x, norm: (x, norm)),
        kernels=reduction_kernels("vector_norm", FLOAT_DTYPES, backward=True),
        aten=[AtenOp(name="linalg_vector_norm", arguments=by_position("x", "ord", "dim", "keepdim"))],
        samples=samples.VECTOR_NORM,
        error_samples=samples.VECTOR_NORM_ERRORS,
        benchmarks=ALONG_ROWS,
        traffic=reduction_traffic(1),
        example=lambda tensor, dim: (tensor, 2, dim),
    )
)
