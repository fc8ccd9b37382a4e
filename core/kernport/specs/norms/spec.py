"""layer_norm, rms_norm and add_rms_norm: one stage with optional tensors, so that one kernel serves all.

The forward saves for the backward what it normalized (the sum, if there is a residual), the weight, and
`stats`. That is fp32: [rows, 2] of mean and rstd for layer_norm, and [rows, 1] of rstd (1 / RMS) for the
others. The stage's `keeps` asks for `stats`, and `centers` subtracts the mean.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch._prims_common import suggest_memory_format

from kernport.dispatch.interception import wants_gradient
from kernport.records import (
    AtenOp,
    Backward,
    Benchmark,
    Lowering,
    OpSpec,
    Options,
    Problem,
    Stage,
    TensorInfo,
    Tensors,
    kernel_family,
)
from kernport.specs.catalog import define
from kernport.specs.common import (
    NOT_FLOATING,
    NOTHING_KEPT,
    another_like,
    as_constant,
    as_gradient_of,
    as_matrix,
    check_floating,
    check_result_dtype,
    check_same_shape,
    dense_like,
    is_autocast,
    is_floating,
    widened,
)
from kernport.specs.lowering import run_backward, run_forward
from kernport.specs.norms import samples
from kernport.specs.rows import ordered_problem
from kernport.specs.walks import IRREGULAR
from kernport.symbolic.numbers import as_float

P = ParamSpec("P")
R = TypeVar("R")
Staged = tuple[Tensors, Options] | str

_DEFAULT_EPS = torch.finfo(torch.float32).eps
_FLOAT64_EPS = torch.finfo(torch.float64).eps
# Older releases of PyTorch have no autocast rule for rms_norm.
_RMS_NORM_AUTOCASTS = torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA")


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.layer_norm`. A half-precision input may have float32 parameters."""
    if not _has_float32_parameters(input, weight, bias):
        return F.layer_norm(input, normalized_shape, weight, bias, eps)
    output = F.layer_norm(input.float(), normalized_shape, _float(weight), _float(bias), eps)
    return output.to(_autocast_dtype(input) or input.dtype)


def _rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """As `torch.nn.functional.rms_norm`, scaled by `weight_offset + weight` in float32. Gemma's is 1.

    `dtype` is the result's, whatever autocast says.
    """
    shape: Any = normalized_shape
    if dtype is not None and is_floating(input):
        wide = widened(input.to(torch.promote_types(input.dtype, check_result_dtype(dtype))))
        return _rms_norm(wide, shape, weight, eps, weight_offset=weight_offset).to(dtype)
    if (
        weight is None
        or not is_floating(input, weight)
        or (not weight_offset and weight.dtype == input.dtype)
    ):
        return F.rms_norm(input, shape, weight, eps)
    wide = widened(input)
    output = F.rms_norm(wide, shape, weight.to(wide.dtype) + weight_offset, eps)
    return output.to(_autocast_dtype(input, _RMS_NORM_AUTOCASTS) or input.dtype)


def _add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm` of `input + residual` over the weight's dims, or the last one; and that sum."""
    check_floating("add_rms_norm", input=input, residual=residual)
    check_same_shape("add_rms_norm", input=input, residual=residual)
    added = input + residual
    shape = input.shape[-1:] if weight is None else weight.shape
    return _rms_norm(added, shape, weight, eps, weight_offset=weight_offset, dtype=dtype), added


def _float(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float()


def _has_float32_parameters(input: Tensor, *parameters: Tensor | None) -> bool:
    if not is_floating(input) or input.dtype.itemsize > 2:
        return False
    dtypes = [getattr(parameter, "dtype", None) for parameter in parameters if parameter is not None]
    return torch.float32 in dtypes and all(dtype in (torch.float32, input.dtype) for dtype in dtypes)


def _autocast_dtype(input: Tensor, has_rule: bool = True) -> torch.dtype | None:
    """Autocast runs the norms in float32 on accelerators, and leaves them alone on the CPU."""
    return torch.float32 if has_rule and is_autocast(input) and not input.is_cpu else None


def _layer_norm_arguments(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Staged:
    if not is_floating(input):
        return NOT_FLOATING
    if type(eps) is not float and isinstance(eps, Tensor):
        return IRREGULAR
    dtype = _autocast_dtype(input) if _is_any_autocast_enabled() else None
    keeps = wants_gradient(input, weight, bias)
    return (input, None, weight, bias), (tuple(normalized_shape), eps, 0.0, dtype, keeps)


def _rms_norm_arguments(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    dtype: torch.dtype | None = None,
    residual: Tensor | None = None,
) -> Staged:
    if not is_floating(input):
        return NOT_FLOATING
    if type(weight_offset) is not float:
        weight_offset = as_constant("weight_offset", weight_offset)
    if eps is None:
        eps = _FLOAT64_EPS if input.dtype == torch.float64 else _DEFAULT_EPS
    elif type(eps) is not float and isinstance(eps, Tensor):
        return IRREGULAR
    if dtype is not None:
        check_result_dtype(dtype)
    elif _is_any_autocast_enabled():
        dtype = _autocast_dtype(input, _RMS_NORM_AUTOCASTS)
    keeps = wants_gradient(input, residual, weight)
    return (input, residual, weight, None), (tuple(normalized_shape), eps, weight_offset, dtype, keeps)


def _add_rms_norm_arguments(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Staged:
    if not is_floating(input, residual):
        return NOT_FLOATING
    shape = weight.shape if isinstance(weight, Tensor) else input.shape[-1:]
    return _rms_norm_arguments(
        input, shape, weight, eps, weight_offset=weight_offset, dtype=dtype, residual=residual
    )


def _from_aten(names: Sequence[str], *args: Any) -> dict[str, Any]:
    """Drops layer_norm's last argument, `cudnn_enable`."""
    return dict(zip(("input", "normalized_shape", *names), args, strict=False))


def _standardized(x: Tensor, n_dims: int, eps: float, centers: bool) -> tuple[Tensor, list[Tensor]]:
    """x_hat with the normalized dims flattened, and the columns of `stats`."""
    rows = widened(x).flatten(-n_dims)
    means = [rows.mean(-1, keepdim=True)] if centers else []
    rows = rows - means[0] if centers else rows
    rstd = torch.rsqrt(rows.square().mean(-1, keepdim=True) + eps)
    return rows * rstd, [*means, rstd]


def _forward(
    centers: bool, input: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    shape: Sequence[int], eps: float, offset: float, dtype: torch.dtype | None, keeps: bool,
) -> Tensors:  # fmt: skip
    added = stats = None
    if residual is not None:
        check_same_shape("add_rms_norm", input=input, residual=residual)
        input = added = (input + residual).contiguous()
    if not centers:
        output = _rms_norm(input, shape, weight, eps, weight_offset=offset, dtype=dtype)
    elif dtype:
        output = _layer_norm(widened(input), shape, _float(weight), _float(bias), eps)
    else:
        output = _layer_norm(input, shape, weight, bias, eps)
    if keeps:
        _, columns = _standardized(input.detach(), len(shape), eps, centers)
        stats = torch.cat(columns, -1).float().view(-1, 1 + centers)
    return output.contiguous(), added, stats


def _backward(
    centers: bool, upstream: Tensor, sum_upstream: Tensor | None, x: Tensor, weight: Tensor | None,
    stats: Tensor | None, shape: Sequence[int], eps: float, offset: float,
    needs_input: bool, needs_weight: bool, bias_dtype: torch.dtype | None,
) -> Tensors:  # fmt: skip
    x_hat, (*_, rstd) = _standardized(x, len(shape), eps, centers)
    dy = upstream.to(x_hat.dtype).flatten(-len(shape))
    dx = dw = db = None
    if needs_input:
        wdy = dy if weight is None else dy * (weight.to(dy.dtype).flatten() + offset)
        dx = wdy - x_hat * (wdy * x_hat).mean(-1, keepdim=True)
        dx = (rstd * (dx - wdy.mean(-1, keepdim=True) if centers else dx)).reshape(x.shape)
        dx = as_gradient_of(x, dx if sum_upstream is None else dx + sum_upstream)
    if needs_weight and weight is not None:
        dw = as_gradient_of(weight, as_matrix(dy * x_hat).sum(0).view(shape))
    if bias_dtype:
        db = as_matrix(dy).sum(0).view(shape).to(bias_dtype)
    return dx, dw, db


def _describe(
    centers: bool, input: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    shape: Sequence[int], eps: float, offset: float, dtype: torch.dtype | None, keeps: bool,
) -> Problem | str:  # fmt: skip
    parameters = [parameter for parameter in (weight, bias) if parameter is not None]
    ordinary = (
        0 < len(shape) <= input.dim()
        and all(
            found == tuple(shape) for found in (input.shape[-len(shape) :], *(p.shape for p in parameters))
        )
        and (residual is None or residual.shape == input.shape)
        and all(isinstance(number, (int, float)) for number in (eps, offset))
        and is_floating(*parameters)
        and (dtype or not centers or all(p.dtype in (input.dtype, torch.float32) for p in parameters))
    )
    if not ordinary:
        _forward(centers, input, residual, weight, bias, shape, eps, offset, dtype, False)  # PyTorch's error
        return "its arguments have unusual types"
    sum_dtype = input.dtype if residual is None else torch.promote_types(input.dtype, residual.dtype)
    n_rows = math.prod(input.shape[: -len(shape)])
    return ordered_problem(
        {"x": input, "residual": residual, "weight": weight, "bias": bias},
        {
            "y": TensorInfo.dense(input.shape, dtype or sum_dtype),
            "sum": None if residual is None else TensorInfo.dense(input.shape, sum_dtype),
            "stats": TensorInfo.dense([n_rows, 1 + centers], torch.float32) if keeps else None,
        },
        by_rows=("x", "residual", "y", "sum"),
        last_dims=len(shape),
        scalars={"CENTERS": centers, "eps": as_float(eps), "offset": as_float(offset)},
    )


def _describe_backward(
    centers: bool, upstream: Tensor, sum_upstream: Tensor | None, x: Tensor, weight: Tensor | None,
    stats: Tensor | None, shape: Sequence[int], eps: float, offset: float,
    needs_input: bool, needs_weight: bool, bias_dtype: torch.dtype | None,
) -> Problem | str:  # fmt: skip
    if stats is None:
        return NOTHING_KEPT
    return ordered_problem(
        {"dy": upstream, "dsum": sum_upstream, "x": x, "weight": weight, "stats": stats},
        {
            "dx": dense_like(x, needs_input),
            "dweight": dense_like(weight, needs_weight),
            "dbias": TensorInfo.dense(shape, bias_dtype) if bias_dtype else None,
        },
        by_rows=("dy", "dsum", "x", "dx"),
        last_dims=len(shape),
        scalars={"CENTERS": centers, "offset": as_float(offset)},
    )


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    input, _, weight, bias = tensors
    _, added, stats = outputs
    shape, eps, offset, _, _ = options
    needs_input, needs_residual, needs_weight, needs_bias, *_ = needs
    # With no sum among the results, a None takes the place of its upstream gradient.
    saved = (None, input, weight, stats) if added is None else (added, weight, stats)
    bias_dtype = bias.dtype if needs_bias else None
    return saved, (shape, eps, offset, needs_input or needs_residual, needs_weight, bias_dtype)


def _spec(
    name: str, reference: Callable[P, R], arguments: Callable[..., Staged], **fields: Any
) -> OpSpec[P, R]:
    centers, has_residual = name == "layer_norm", name == "add_rms_norm"
    forward_passes, backward_passes = (4, 4) if has_residual else (2, 3)
    return OpSpec(
        name=name,
        reference=reference,
        arguments=arguments,
        forward=Stage(
            schema="(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, SymInt[] shape, "
            "float eps, float offset, ScalarType? dtype, bool keeps) -> (Tensor, Tensor?, Tensor?)",
            reference=partial(_forward, centers),
            describe=partial(_describe, centers),
        ),
        backward=Backward(
            schema="(Tensor upstream, Tensor? sum_upstream, Tensor x, Tensor? weight, Tensor? stats, "
            "SymInt[] shape, float eps, float offset, bool needs_input, bool needs_weight, "
            "ScalarType? bias_dtype) -> (Tensor?, Tensor?, Tensor?)",
            reference=partial(_backward, centers),
            describe=partial(_describe_backward, centers),
            save=_save,
            spread=lambda dx, dweight, dbias: (dx, dx, dweight, dbias),
        ),
        results=1 + has_residual,
        kernels=kernel_family(
            name, tiled="kernport.kernels.norms.tiled:Tiled", looped="kernport.kernels.norms.looped:Looped"
        ),
        samples=samples.SAMPLES[name],
        error_samples=samples.ERROR_SAMPLES[name],
        traffic=lambda input, *others: (forward_passes * input.nbytes, backward_passes * input.nbytes),
        **fields,
    )


def _native_layer_norm(
    input: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensors:
    """The mean and rstd are float32, as on a GPU."""
    options = tuple(shape), eps, 0.0, None, True
    output, _, stats = run_forward("layer_norm", (input, None, weight, bias), options)
    return output, *(
        column.contiguous().view(*input.shape[: -len(shape)], *[1] * len(shape)) for column in stats.T
    )


def _native_layer_norm_backward(
    upstream: Tensor, input: Tensor, shape: Sequence[int], mean: Tensor, rstd: Tensor, weight: Tensor | None,
    bias: Tensor | None, needs: Sequence[bool],
) -> Any:  # fmt: skip
    needs_input, needs_weight, needs_bias = needs
    stats = torch.stack([mean.flatten(), rstd.flatten()], 1).float()
    bias_dtype = bias.dtype if needs_bias and bias is not None else None
    options = tuple(shape), 0.0, 0.0, needs_input, needs_weight, bias_dtype
    return run_backward("layer_norm", (upstream, None, input, weight, stats), options)


def _parameter(x: Tensor) -> Tensor:
    return another_like(x, x.shape[-1])


layer_norm = define(
    _spec(
        "layer_norm",
        _layer_norm,
        _layer_norm_arguments,
        aten=[AtenOp(name="layer_norm", arguments=partial(_from_aten, ("weight", "bias", "eps")))],
        lowerings=[
            Lowering(name="native_layer_norm", call=_native_layer_norm),
            Lowering(name="native_layer_norm_backward", call=_native_layer_norm_backward),
        ],
        example=lambda x, dim: (x, (x.shape[-1],), _parameter(x), _parameter(x), 1e-5),
        benchmarks=[
            Benchmark(shape=(4096, 1024), dtype=torch.float32, wall_time=True),
            Benchmark(shape=(4096, 4096), dtype=torch.float32),
            Benchmark(shape=(4096, 16384), dtype=torch.float32),
            Benchmark(shape=(16384, 4096)),
        ],
    )
)
rms_norm = define(
    _spec(
        "rms_norm",
        _rms_norm,
        _rms_norm_arguments,
        aten=[
            AtenOp(
                name="rms_norm",
                arguments=partial(_from_aten, ("weight", "eps")),
                same_strides=lambda named: suggest_memory_format(named["input"]) == torch.contiguous_format,
            )
        ],
        example=lambda x, dim: (x, (x.shape[-1],), _parameter(x), 1e-6),
        benchmarks=[Benchmark(shape=(16384, 4096)), Benchmark(shape=(262144, 128))],
    )
)
add_rms_norm = define(
    _spec(
        "add_rms_norm",
        _add_rms_norm,
        _add_rms_norm_arguments,
        example=lambda x, dim: (x, another_like(x), _parameter(x), 1e-6),
        benchmarks=[Benchmark(shape=(16384, 4096))],
    )
)
