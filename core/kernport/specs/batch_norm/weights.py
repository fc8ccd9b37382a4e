"""weight_norm: batch norm's kernels, without the mean.

The forward saves `v`, `g`, and the squared norms: float32, [1, channels].
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernport.dispatch.interception import wants_gradient
from kernport.records import (
    AtenOp,
    Backward,
    Benchmark,
    OpSpec,
    Options,
    Problem,
    Stage,
    TensorInfo,
    Tensors,
    kernel_family,
)
from kernport.specs.batch_norm import samples
from kernport.specs.batch_norm.problems import SCHEDULES, channel_problem
from kernport.specs.catalog import define
from kernport.specs.common import (
    NOT_FLOATING,
    NOTHING_KEPT,
    another_like,
    as_gradient_of,
    dense_like,
    is_autocast,
    is_floating,
    widened,
)
from kernport.specs.walks import IRREGULAR, Staged, as_integer, by_position, if_plain, refused

_WHOLE = -1


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """As `torch._weight_norm`: `g * v / norm(v)`, over every dim but `dim`. With -1, over all of them."""
    # For these two dims, PyTorch would read past the end of `g`.
    if is_floating(v, g) and v.dim() and dim in (0, v.dim() - 1) and g.numel() != v.shape[dim]:
        raise RuntimeError(
            f"weight_norm expects g to have {v.shape[dim]} elements, one for each slice of v along dim "
            f"{dim}, but got the shape {list(g.shape)}"
        )
    return torch._weight_norm(v, g, dim)


def _arguments(v: Tensor, g: Tensor, dim: int = 0) -> Staged:
    if not is_floating(v, g):
        return NOT_FLOATING
    number = as_integer(dim)
    if number is None or not -v.dim() <= number < v.dim() or not _has_shape_of_norms(v, g, number):
        return IRREGULAR
    if v.dtype != torch.float32 and number not in (0, v.dim() - 1) and is_autocast(v):
        return "autocast widens some of the steps that PyTorch takes for this dim"
    return (v, g), (number, wants_gradient(v, g))


def _kept_dim(v: Tensor, dim: int) -> int | None:
    return None if dim == _WHOLE else dim % v.dim()


def _norms_shape(v: Tensor, dim: int) -> list[int]:
    kept = _kept_dim(v, dim)
    return [size if at == kept else 1 for at, size in enumerate(v.shape)]


def _has_shape_of_norms(v: Tensor, g: Tensor, dim: int) -> bool:
    if dim == _WHOLE:
        return g.numel() == 1 and g.dim() <= v.dim()
    return g.dim() == v.dim() and g.numel() == g.shape[dim] == v.shape[dim]


def _sums(values: Tensor, dim: int) -> Tensor:
    return values.sum_to_size(_norms_shape(values, dim))


def _forward(v: Tensor, g: Tensor, dim: int, keeps: bool) -> Tensors:
    output = _weight_norm(v, g, dim).contiguous()
    if not keeps or output.requires_grad:
        return output, None
    return output, _sums(widened(v.detach()).square(), dim).flatten()[None].contiguous()


def _backward(
    upstream: Tensor, v: Tensor, g: Tensor, squares: Tensor | None, dim: int, needs_v: bool, needs_g: bool
) -> Tensors:
    x, dy = widened(v), widened(upstream)
    inverse_norm = torch.rsqrt(_sums(x.square(), dim))
    dg = _sums(dy * x, dim) * inverse_norm
    return (
        as_gradient_of(v, (dy - x * inverse_norm * dg) * (g * inverse_norm)) if needs_v else None,
        as_gradient_of(g, dg.reshape(g.shape)) if needs_g else None,
    )


def _problem(
    inputs: dict[str, Tensor | None], outputs: dict[str, TensorInfo | None], kept: int | None
) -> Problem | str:
    return channel_problem(
        inputs, outputs, channel_dim=kept, CENTERS=False, GIVEN=False, eps=0.0, momentum=0.0
    )


def _describe(v: Tensor, g: Tensor, dim: int, keeps: bool) -> Problem | str:
    if g.dtype != v.dtype:
        return refused(_weight_norm, v, g, dim)
    squares = TensorInfo.dense([1, g.numel()], torch.float32) if keeps else None
    return _problem({"x": v, "weight": g}, {"out": dense_like(v), "second": squares}, _kept_dim(v, dim))


def _describe_backward(
    upstream: Tensor, v: Tensor, g: Tensor, squares: Tensor | None, dim: int, needs_v: bool, needs_g: bool
) -> Problem | str:
    if squares is None:
        return NOTHING_KEPT
    inputs: dict[str, Tensor | None] = {"dy": upstream, "x": v, "weight": g, "variance": squares}
    return _problem(
        inputs, {"out": dense_like(v, needs_v), "second": dense_like(g, needs_g)}, _kept_dim(v, dim)
    )


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    (dim, _), (_, squares), (needs_v, needs_g, *_) = options, outputs, needs
    return (*tensors, squares), (dim, needs_v, needs_g)


def _example(v: Tensor, dim: int) -> tuple[Any, ...]:
    """As for the other ops' examples, -1 is the last dim."""
    return v, another_like(v, *_norms_shape(v, dim % v.dim())), dim % v.dim()


weight_norm = define(
    OpSpec(
        name="weight_norm",
        reference=_weight_norm,
        arguments=_arguments,
        forward=Stage(
            schema="(Tensor v, Tensor g, int dim, bool keeps) -> (Tensor, Tensor?)",
            reference=_forward,
            describe=_describe,
        ),
        backward=Backward(
            schema="(Tensor upstream, Tensor v, Tensor g, Tensor? squares, int dim, bool needs_v, "
            "bool needs_g) -> (Tensor?, Tensor?)",
            reference=_backward,
            describe=_describe_backward,
            save=_save,
        ),
        results=1,
        falls_back_whole=True,
        kernels=kernel_family("weight_norm", **SCHEDULES),
        aten=[
            AtenOp(name="_weight_norm", arguments=by_position("v", "g", "dim"), same_strides=if_plain("v"))
        ],
        samples=samples.SAMPLES["weight_norm"],
        error_samples=samples.ERROR_SAMPLES["weight_norm"],
        example=_example,
        traffic=lambda v, *others: (2 * v.nbytes, 3 * v.nbytes),
        benchmarks=[
            Benchmark(shape=(8192, 8192), dim=0),
            Benchmark(shape=(8192, 8192)),
            Benchmark(shape=(1024, 1024, 3, 3), dim=0, dtype=torch.float32),
            Benchmark(shape=(1024, 512, 16), dim=1, dtype=torch.float32),
        ],
    )
)
