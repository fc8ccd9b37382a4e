"""kl_div. The forward saves the target, and also the input if the target needs a gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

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
from kernport.specs.catalog import define
from kernport.specs.common import (
    ATEN_REDUCTIONS,
    NOT_FLOATING,
    as_gradient_of,
    check_same_shape,
    dense_like,
    is_floating,
    loss_dtype,
    widened,
)
from kernport.specs.divergences import samples
from kernport.specs.rows import elementwise_problem
from kernport.specs.walks import if_plain
from kernport.symbolic.numbers import as_float


def _kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """As `torch.nn.functional.kl_div`, without its warning about "mean"."""
    if size_average is None and reduce is None and reduction == "mean":
        return torch.kl_div(input, target, 1, log_target=log_target)
    return torch.nn.functional.kl_div(input, target, size_average, reduce, reduction, log_target)


def _arguments(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> tuple[Tensors, Options] | str:
    if not is_floating(input, target):
        return NOT_FLOATING
    if size_average is not None or reduce is not None:
        if reduction == "batchmean":
            return "it mixes batchmean with the deprecated size_average or reduce"
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce)
    if reduction not in ("none", "mean", "sum", "batchmean") or not isinstance(log_target, bool):
        return "reduction or log_target is unknown"
    if input.shape != target.shape:
        if torch.broadcast_shapes(input.shape, target.shape) != input.shape or input.dim() == 0:
            return "the input is broadcast"
        target = target.expand_as(input)
    return (input, target), (reduction, log_target, loss_dtype(input, target))


def _from_aten(
    input: Tensor, target: Tensor, reduction: int = 1, *, log_target: bool = False
) -> dict[str, Any]:
    return {
        "input": input,
        "target": target,
        "reduction": ATEN_REDUCTIONS.get(reduction),
        "log_target": log_target,
    }


def _same_strides(named: dict[str, Any]) -> bool:
    return named["reduction"] != "none" or if_plain("input", "target")(named)


def _forward(input: Tensor, target: Tensor, reduction: str, log_target: bool, dtype: torch.dtype) -> Tensor:
    return _kl_div(input.to(dtype), target.to(dtype), reduction=reduction, log_target=log_target).contiguous()


def _divisor(target: Tensor, reduction: str) -> int:
    if reduction == "batchmean" and target.dim():
        return target.shape[0]
    return target.numel() if reduction == "mean" else 1


def _backward(
    upstream: Tensor, input: Tensor | None, target: Tensor,
    reduction: str, log_target: bool, input_dtype: torch.dtype | None,
) -> Tensors:  # fmt: skip
    scale, wide_target = widened(upstream) / _divisor(target, reduction), widened(target)
    prob = wide_target.exp() if log_target else wide_target
    dx = dtarget = None
    if input_dtype:
        dx = (-scale * prob).to(input_dtype).contiguous()
    if input is not None:
        derivative = (
            prob * (wide_target - input + 1)
            if log_target
            else wide_target.log() + wide_target / wide_target - input
        )
        dtarget = as_gradient_of(target, scale * derivative)
    return dx, dtarget


def _scalars(target: Tensor, reduction: str, log_target: bool) -> dict[str, Any]:
    divisor = as_float(_divisor(target, reduction))
    return {"REDUCES": reduction != "none", "LOG_TARGET": log_target, "divisor": divisor}


def _describe(input: Tensor, target: Tensor, reduction: str, log_target: bool, dtype: torch.dtype) -> Problem:
    check_same_shape("kl_div", input=input, target=target)
    reduces = reduction != "none"
    return elementwise_problem(
        {"x": input, "target": target},
        {"loss": TensorInfo.dense(() if reduces else input.shape, dtype)},
        by_rows=("x", "target") if reduces else ("x", "target", "loss"),
        scalars=_scalars(target, reduction, log_target),
    )


def _describe_backward(
    upstream: Tensor, input: Tensor | None, target: Tensor,
    reduction: str, log_target: bool, input_dtype: torch.dtype | None,
) -> Problem:  # fmt: skip
    return elementwise_problem(
        {"upstream": upstream, "x": input, "target": target},
        {
            "dx": TensorInfo.dense(target.shape, input_dtype) if input_dtype else None,
            "dtarget": dense_like(target, input is not None),
        },
        by_rows=("x", "target", "dx", "dtarget", *["upstream"] * (reduction == "none")),
        scalars=_scalars(target, reduction, log_target),
    )


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    input, target = tensors
    reduction, log_target, _dtype = options
    needs_input, needs_target, *_ = needs
    input_dtype = input.dtype if needs_input else None
    return (input if needs_target else None, target), (reduction, log_target, input_dtype)


def _example(logits: Tensor, dim: int) -> Tensors:
    student, teacher = samples.distributions(logits)
    return student, teacher.exp(), {"reduction": "batchmean"}


kl_div = define(
    OpSpec(
        name="kl_div",
        reference=_kl_div,
        arguments=_arguments,
        aten=[AtenOp(name="kl_div", arguments=_from_aten, same_strides=_same_strides)],
        forward=Stage(
            schema="(Tensor input, Tensor target, str reduction, bool log_target, ScalarType dtype) "
            "-> Tensor",
            reference=_forward,
            describe=_describe,
        ),
        backward=Backward(
            schema="(Tensor upstream, Tensor? input, Tensor target, str reduction, bool log_target, "
            "ScalarType? input_dtype) -> (Tensor?, Tensor?)",
            reference=_backward,
            describe=_describe_backward,
            save=_save,
        ),
        kernels=kernel_family("kl_div", blocks="kernport.kernels.divergences.kullback_leibler:KlDiv"),
        samples=samples.KL_SAMPLES,
        error_samples=samples.KL_ERROR_SAMPLES,
        benchmarks=[Benchmark(shape=(4096, 32000), dtype=torch.float32)],
        traffic=lambda input, *others: (2 * input.nbytes, 2 * input.nbytes),
        example=_example,
    )
)
