"""jsd. The forward saves its inputs and `totals`: the number of rows that are not ignored, in float32."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernport.records import (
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
    NOT_FLOATING,
    as_constant,
    as_gradient_of,
    check_floating,
    check_same_shape,
    dense_like,
    is_floating,
    loss_dtype,
    widened,
)
from kernport.specs.divergences import samples
from kernport.specs.rows import ordered_problem

# A log-probability of -inf is clamped to this, because 0 * inf would give NaN.
_MIN_LOG_PROB = -1e30


def plain_jsd(
    input: Tensor, target: Tensor, beta: float = 0.5, labels: Tensor | None = None, ignore_index: int = -100
) -> Tensor:
    """The generalised Jensen-Shannon divergence of log-probabilities: the student's, then the teacher's.

    With P the teacher, Q the student and M = beta P + (1 - beta) Q, a row along the last dim has
    beta KL(P || M) + (1 - beta) KL(Q || M). A `beta` of 0 gives KL(P || Q), and 1 gives KL(Q || P).
    The result is the mean over the rows whose entry in `labels` is not `ignore_index`.
    """
    _check(input, target, beta, labels)
    log_q, log_p = _mask_ignored_rows(input, target, labels, ignore_index)
    if beta in (0, 1):
        terms = _kl_terms(log_q, log_p) if beta else _kl_terms(log_p, log_q)
    else:
        student, teacher = _mixture_terms(log_q, log_p, beta)
        terms = student + teacher
    return (terms.sum() / count_labeled(terms, labels, ignore_index)).to(loss_dtype(input, target))


def check_jsd_settings(op: str, rows: Sequence[int], beta: float, labels: Any) -> None:
    if not 0 <= beta <= 1:
        raise ValueError(f"{op} expects beta between 0 and 1, but got {beta}")
    if labels is None:
        return
    if not isinstance(labels, Tensor) or labels.dtype not in (torch.int64, torch.int32):
        found = labels.dtype if isinstance(labels, Tensor) else type(labels).__name__
        raise TypeError(f"{op} expects labels to be an int64 or int32 tensor, but got {found}")
    if labels.shape != rows:
        raise RuntimeError(f"{op} expects one label a row, {list(rows)}, but got {list(labels.shape)}")


def _check(input: Tensor, target: Tensor, beta: float, labels: Tensor | None) -> None:
    check_floating("jsd", input=input, target=target)
    check_same_shape("jsd", input=input, target=target)
    if input.dim() == 0:
        raise RuntimeError("jsd expects a distribution along the last dim, but got 0-d tensors")
    check_jsd_settings("jsd", input.shape[:-1], beta, labels)


def _mask_ignored_rows(
    input: Tensor, target: Tensor, labels: Tensor | None, ignore_index: int
) -> list[Tensor]:
    """Both inputs in float32 or wider. Ignored rows are zeroed, so they have no loss and no gradient."""
    dtype = widened(input.new_empty(0, dtype=torch.promote_types(input.dtype, target.dtype))).dtype
    pair = [input.to(dtype), target.to(dtype)]
    return pair if labels is None else [logs.where(labels[..., None] != ignore_index, 0) for logs in pair]


def count_labeled(rows: Tensor, labels: Tensor | None, ignore_index: int) -> Tensor:
    """The number of rows that are not ignored, in the dtype of `rows`."""
    if labels is None:
        return rows.new_full((), math.prod(rows.shape[:-1]))
    return (labels != ignore_index).sum().to(rows.dtype)


def _kl_terms(log_p: Tensor, log_q: Tensor) -> Tensor:
    p = log_p.exp()
    return p * (log_p - log_q).masked_fill(p == 0, 0)


def _mixture_terms(log_q: Tensor, log_p: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """The student's and the teacher's summand of each term. Each is also the gradient of that input."""
    # Clamping zeroes the gradient, so skip the classes with a NaN, whose gradients must be NaN too.
    is_number = ~(log_q + log_p).isnan()
    log_q, log_p = (x.masked_fill(is_number & (x < _MIN_LOG_PROB), _MIN_LOG_PROB) for x in (log_q, log_p))
    log_max = torch.maximum(log_q, log_p).detach()
    q, p = (log_q - log_max).exp(), (log_p - log_max).exp()
    log_m, max_prob = (beta * p + (1 - beta) * q).log(), log_max.exp()
    return (1 - beta) * max_prob * q * (log_q - log_max - log_m), beta * max_prob * p * (
        log_p - log_max - log_m
    )


def jsd_gradients(
    upstream: Tensor, input: Tensor, target: Tensor, labels: Tensor | None, beta: float, ignore_index: int,
    *, normalized: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Of the summed loss, in float32 or wider. `normalized` omits the term that a log_softmax cancels."""
    log_q, log_p = _mask_ignored_rows(input, target, labels, ignore_index)
    if beta == 0:
        student, teacher = -log_p.exp(), _kl_terms(log_p, log_q) + (0 if normalized else log_p.exp())
    elif beta == 1:
        student, teacher = _kl_terms(log_q, log_p) + (0 if normalized else log_q.exp()), -log_q.exp()
    else:
        student, teacher = _mixture_terms(log_q, log_p, beta)
    scale = upstream if labels is None else upstream.where(labels[..., None] != ignore_index, 0)
    return scale * student, scale * teacher


def _arguments(
    input: Tensor, target: Tensor, beta: float = 0.5, labels: Tensor | None = None, ignore_index: int = -100
) -> tuple[Tensors, Options] | str:
    if not is_floating(input, target):
        return NOT_FLOATING
    beta, ignore_index = as_constant("beta", beta), operator.index(ignore_index)
    return (input, target, labels), (float(beta), ignore_index, loss_dtype(input, target))


def _forward(
    input: Tensor, target: Tensor, labels: Tensor | None, beta: float, ignore_index: int, dtype: torch.dtype
) -> Tensors:
    loss = plain_jsd(input.to(dtype), target, beta, labels, ignore_index)
    return loss, count_labeled(input.detach()[..., :0].float(), labels, ignore_index).view(1)


def _backward(
    upstream: Tensor, input: Tensor, target: Tensor, labels: Tensor | None, totals: Tensor,
    beta: float, ignore_index: int, needs_input: bool, needs_target: bool,
) -> Tensors:  # fmt: skip
    scale = widened(upstream) / totals.squeeze(0).clamp(min=1)
    student, teacher = jsd_gradients(scale, input, target, labels, beta, ignore_index)
    return (
        as_gradient_of(input, student) if needs_input else None,
        as_gradient_of(target, teacher) if needs_target else None,
    )


def _describe(
    input: Tensor, target: Tensor, labels: Tensor | None, beta: float, ignore_index: int, dtype: torch.dtype
) -> Problem:
    _check(input, target, beta, labels)
    return ordered_problem(
        {"x": input, "target": target, "labels": labels},
        {"loss": TensorInfo.dense((), dtype), "totals": TensorInfo.dense([1], torch.float32)},
        by_rows=("x", "target"),
        scalars={"beta": beta, "ignore_index": ignore_index},
    )


def _describe_backward(
    upstream: Tensor, input: Tensor, target: Tensor, labels: Tensor | None, totals: Tensor,
    beta: float, ignore_index: int, needs_input: bool, needs_target: bool,
) -> Problem:  # fmt: skip
    return ordered_problem(
        {"upstream": upstream, "x": input, "target": target, "labels": labels, "totals": totals},
        {"dx": dense_like(input, needs_input), "dtarget": dense_like(target, needs_target)},
        by_rows=("x", "target", "dx", "dtarget"),
        scalars={"beta": beta, "ignore_index": ignore_index},
    )


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    beta, ignore_index, _dtype = options
    _loss, totals = outputs
    needs_input, needs_target, *_ = needs
    return (*tensors, totals), (beta, ignore_index, needs_input, needs_target)


jsd = define(
    OpSpec(
        name="jsd",
        reference=plain_jsd,
        arguments=_arguments,
        forward=Stage(
            schema="(Tensor input, Tensor target, Tensor? labels, float beta, int ignore_index, "
            "ScalarType dtype) -> (Tensor, Tensor)",
            reference=_forward,
            describe=_describe,
        ),
        backward=Backward(
            schema="(Tensor upstream, Tensor input, Tensor target, Tensor? labels, Tensor totals, "
            "float beta, int ignore_index, bool needs_input, bool needs_target) -> (Tensor?, Tensor?)",
            reference=_backward,
            describe=_describe_backward,
            save=_save,
        ),
        results=1,
        kernels=kernel_family("jsd", blocks="kernport.kernels.divergences.jensen_shannon:Jsd"),
        samples=samples.JSD_SAMPLES,
        error_samples=samples.JSD_ERROR_SAMPLES,
        benchmarks=[Benchmark(shape=(4096, 32000), dtype=torch.float32)],
        traffic=lambda input, *others: (2 * input.nbytes, 3 * input.nbytes),
        example=lambda logits, dim: samples.distributions(logits),
    )
)
