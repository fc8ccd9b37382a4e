"""linear_jsd.

The forward hands its backward the inputs, `totals` as jsd does, the early gradients of heads.py, and `stats`:
float32, [rows, 2, 4]. For the student and then the teacher, they are the largest logit over the temperature,
the logarithm of the sum of exp(that - largest), the row's sum of the slopes in its log-probabilities, and the
other model's log-probability of a dominant class, or 1 where that is not kept. In KL(A || B), A's
slopes are the terms themselves: the softmax cancels the rest.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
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
    another_like,
    as_constant,
    is_floating,
    loss_dtype,
    wants_gradient,
    widened,
)
from kernport.specs.divergences.jensen_shannon import (
    check_jsd_settings,
    count_labeled,
    jsd_gradients,
    plain_jsd,
)
from kernport.specs.linear_losses import heads, samples

_NAMES = ("x", "w", "teacher_x", "teacher_w", "labels")
_TENSORS_SCHEMA = "Tensor input, Tensor weight, Tensor teacher_input, Tensor teacher_weight, Tensor? labels"
_SETTINGS_SCHEMA = "float beta, int ignore_index, float temperature"


def _linear_jsd(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    beta: float = 0.5,
    labels: Tensor | None = None,
    ignore_index: int = -100,
    temperature: float = 1.0,
    *,
    low_memory: bool = False,
) -> Tensor:
    """`jsd` of each model's `log_softmax(linear(input, weight) / temperature)`, never holding all logits.

    The inputs are [..., hidden], and the models may differ in hidden size. `low_memory` holds far fewer
    logits still, and computes them twice.
    """
    tensors = student_input, student_weight, teacher_input, teacher_weight
    _check(*tensors, labels, beta, ignore_index, temperature)
    student, teacher = (logits.log_softmax(-1) for logits in _tempered_logits(tensors, temperature))
    loss = plain_jsd(student, teacher, beta, labels, ignore_index)
    return loss.to(loss_dtype(student_input, student_input))


def _check(
    input: Tensor, weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor, labels: Tensor | None,
    beta: float, ignore_index: int, temperature: float,
) -> None:  # fmt: skip
    heads.check_head("linear_jsd", input, weight)
    heads.check_head("linear_jsd", teacher_input, teacher_weight)
    student, teacher = (
        (*input.shape[:-1], weight.shape[0]),
        (*teacher_input.shape[:-1], teacher_weight.shape[0]),
    )
    if student != teacher:
        raise RuntimeError(
            f"linear_jsd expects logits of one shape, but gets {list(student)} and {list(teacher)}"
        )
    if not temperature > 0:
        raise ValueError(f"linear_jsd expects a positive temperature, but got {temperature}")
    check_jsd_settings("linear_jsd", input.shape[:-1], beta, labels)


def _tempered_logits(tensors: Tensors, temperature: float) -> list[Tensor]:
    return [widened(F.linear(*head)) / temperature for head in (tensors[:2], tensors[2:4])]


def _arguments(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    beta: float = 0.5,
    labels: Tensor | None = None,
    ignore_index: int = -100,
    temperature: float = 1.0,
    *,
    low_memory: bool = False,
) -> tuple[Tensors, Options] | str:
    if not is_floating(student_input, student_weight, teacher_input, teacher_weight):
        return NOT_FLOATING
    beta, temperature = as_constant("beta", beta), as_constant("temperature", temperature)
    ignore_index = operator.index(ignore_index)
    x, w, *teacher = heads.autocast_head(student_input, student_weight, teacher_input, teacher_weight)
    early = heads.LATE if low_memory or wants_gradient(*teacher) else heads.choose_early(x, w, None)
    dtype, keeps = loss_dtype(student_input, student_input), wants_gradient(x, w, *teacher)
    return (x, w, *teacher, labels), (float(beta), ignore_index, float(temperature), dtype, keeps, early)


def _logit_gradients(
    scale: Tensor,
    logits: Sequence[Tensor],
    labels: Tensor | None,
    beta: float,
    ignore_index: int,
    temperature: float,
) -> list[tuple[Tensor, Tensor]]:
    """For each model: the gradient of its logits, and the row sums of that of its log-probabilities."""
    student, teacher = (tempered.log_softmax(-1) for tempered in logits)
    slopes = jsd_gradients(scale, student, teacher, labels, beta, ignore_index, normalized=True)
    sums = [slope.sum(-1, keepdim=True) for slope in slopes]
    return [
        ((slope - logs.exp() * row_sum) / temperature, row_sum)
        for slope, logs, row_sum in zip(slopes, (student, teacher), sums, strict=True)
    ]


def _forward(*arguments: Any) -> Tensors:
    tensors, labels, (*settings, dtype, keeps, early) = arguments[:4], arguments[4], arguments[5:]
    beta, ignore_index, temperature = settings
    _check(*arguments[:8])
    logits = _tempered_logits(tensors, temperature)
    loss = plain_jsd(logits[0].log_softmax(-1), logits[1].log_softmax(-1), beta, labels, ignore_index)
    logits = [tempered.detach() for tempered in logits]
    stats, gradients = None, (None,) * 4
    if keeps:
        models, columns = _logit_gradients(logits[0].new_ones(()), logits, labels, *settings), []
        for own, other, (_, row_sum) in zip(logits, logits[::-1], models, strict=True):
            peak = paired = row_sum
            if own.shape[-1]:
                peak, position = own.max(-1, keepdim=True)
                paired = other.log_softmax(-1).gather(-1, position)
            columns += [peak, (own - peak).logsumexp(-1, keepdim=True), row_sum, paired]
        stats = torch.cat(columns, -1).float().view(-1, 2, 4)
        gradients = heads.early_reference(models[0][0], tensors[0].detach(), tensors[1].detach(), early)
    return (
        loss.to(dtype),
        stats,
        count_labeled(logits[0], labels, ignore_index).float().view(1),
        *gradients,
    )


def _backward(upstream: Tensor, *rest: Any) -> Tensors:
    tensors, (labels, _, totals), early, (*settings, needs, _) = rest[:4], rest[4:7], rest[7:11], rest[11:]
    scale = widened(upstream) / totals[0].clamp(min=1)
    if heads.can_finish((*early[:2], None, None), needs) and not torch.is_grad_enabled():
        return *heads.finished_reference(scale, early, tensors[:2], needs), None, None
    student, teacher = _logit_gradients(scale, _tempered_logits(tensors, settings[2]), labels, *settings)
    return (
        *heads.head_gradients(student[0], tensors[:2], needs[:2]),
        *heads.head_gradients(teacher[0], tensors[2:], needs[2:]),
    )


def _scalars(beta: float, ignore_index: int, temperature: float) -> dict[str, Any]:
    return {"REDUCTION": "mean", "beta": beta, "ignore_index": ignore_index, "temperature": temperature}


def _describe(*arguments: Any) -> Problem:
    (input, weight), (*settings, dtype, keeps, early) = arguments[:2], arguments[5:]
    _check(*arguments[:8])
    return heads.head_problem(
        dict(zip(_NAMES, arguments, strict=False)),
        {
            "loss": TensorInfo.dense((), dtype),
            "stats": TensorInfo.dense([input.shape[:-1].numel(), 2, 4], torch.float32) if keeps else None,
            "totals": TensorInfo.dense([1], torch.float32),
            **heads.early_outputs(input, weight, early),
        },
        scalars=_scalars(*settings),
    )


def _describe_backward(upstream: Tensor, *rest: Any) -> Problem | str:
    saved, early, (*settings, needs, overwrite) = rest[:7], rest[7:11], rest[11:]
    inputs = dict(zip((*_NAMES, "stats", "totals"), saved, strict=True))
    return heads.head_backward_problem(upstream, inputs, early, needs, overwrite, _scalars(*settings))


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    early = outputs[3:] if heads.can_finish((*outputs[3:5], None, None), needs) else (None,) * 4
    return (*tensors, *outputs[1:3], *early), (*options[:3], tuple(needs[:4]), True)


def _example(hidden: Tensor, dim: int, classes: int = 32000, **keywords: Any) -> Tensors:
    """The teacher is frozen, and twice as wide."""
    teacher = another_like(hidden.detach(), *hidden.shape[:-1], 2 * hidden.shape[-1])
    return (
        hidden,
        heads.example_head(hidden, classes),
        teacher,
        heads.example_head(teacher, classes),
        keywords,
    )


linear_jsd = define(
    OpSpec(
        name="linear_jsd",
        reference=_linear_jsd,
        arguments=_arguments,
        forward=Stage(
            schema=f"({_TENSORS_SCHEMA}, {_SETTINGS_SCHEMA}, ScalarType dtype, bool keeps, bool[] early) "
            "-> (Tensor, Tensor?, Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
            reference=_forward,
            describe=_describe,
        ),
        backward=Backward(
            schema=f"(Tensor upstream, {_TENSORS_SCHEMA}, Tensor? stats, Tensor totals, "
            f"{heads.EARLY_SCHEMA}, {_SETTINGS_SCHEMA}, bool[] needs, bool overwrite) "
            "-> (Tensor?, Tensor?, Tensor?, Tensor?)",
            reference=_backward,
            describe=_describe_backward,
            save=_save,
            overwrites=True,
        ),
        results=1,
        kernels=[
            *kernel_family(
                "linear_jsd",
                stages="forward",
                chunked="kernport.kernels.linear_losses.jensen_shannon:Chunked",
            ),
            *kernel_family(
                "linear_jsd",
                stages="backward",
                scaled="kernport.kernels.linear_losses.scaled:Scaled",
                recomputed="kernport.kernels.linear_losses.jensen_shannon:Recomputed",
            ),
        ],
        samples=samples.JSD_SAMPLES,
        error_samples=samples.JSD_ERROR_SAMPLES,
        benchmarks=[Benchmark(shape=(4096, 2048), variant={"classes": 128256})],
        example=_example,
    )
)
