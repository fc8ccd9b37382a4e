"""linear_jsd.

The forward saves its inputs, `totals` as jsd does, the early gradients of heads.py, and `stats`, a float32
[rows, 2, 4]. For the student and then the teacher, with the logits divided by the temperature, it holds:

- the row max;
- the log of the sum of exp(logit - row max);
- delta: the row sum of the gradient of the model's log-probabilities;
- the other model's log-probability of this model's dominant class, or 1 where that is not saved.

In KL(A || B), the gradient of A's log-probabilities is taken to be the terms themselves, because the
softmax's backward cancels the rest.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kernport.dispatch.interception import wants_gradient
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
from kernport.specs.common import NOT_FLOATING, another_like, as_constant, is_floating, loss_dtype, widened
from kernport.specs.divergences.jensen_shannon import (
    check_jsd_settings,
    count_labeled,
    jsd_gradients,
    plain_jsd,
)
from kernport.specs.linear_losses import heads, samples
from kernport.specs.linear_losses.heads import NO_EARLY_GRADIENTS, EarlyGradients, Head
from kernport.specs.precision import lowered

_TENSORS_SCHEMA = "Tensor input, Tensor weight, Tensor teacher_input, Tensor teacher_weight, Tensor? labels"
_SETTINGS_SCHEMA = "float beta, int ignore_index, float temperature"


class _Inputs(NamedTuple):
    """The fields have the names by which kernels know these tensors."""

    x: Tensor
    w: Tensor
    teacher_x: Tensor
    teacher_w: Tensor
    labels: Tensor | None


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
    inputs = _Inputs(student_input, student_weight, teacher_input, teacher_weight, labels)
    _check(inputs, beta, temperature)
    student, teacher = (logits.log_softmax(-1) for logits in _scaled_logits(inputs, temperature))
    loss = plain_jsd(student, teacher, beta, labels, ignore_index)
    return loss.to(loss_dtype(student_input, student_input))


def _check(inputs: _Inputs, beta: float, temperature: float) -> None:
    heads.check_head("linear_jsd", inputs.x, inputs.w)
    heads.check_head("linear_jsd", inputs.teacher_x, inputs.teacher_w)
    student = *inputs.x.shape[:-1], inputs.w.shape[0]
    teacher = *inputs.teacher_x.shape[:-1], inputs.teacher_w.shape[0]
    if student != teacher:
        raise RuntimeError(
            f"linear_jsd expects logits of one shape, but gets {list(student)} and {list(teacher)}"
        )
    if not temperature > 0:
        raise ValueError(f"linear_jsd expects a positive temperature, but got {temperature}")
    check_jsd_settings("linear_jsd", inputs.x.shape[:-1], beta, inputs.labels)


def _scaled_logits(inputs: _Inputs, temperature: float) -> list[Tensor]:
    """The student's and the teacher's."""
    models = (inputs.x, inputs.w), (inputs.teacher_x, inputs.teacher_w)
    return [widened(F.linear(x, w)) / temperature for x, w in models]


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
    x, w, *teacher = lowered(student_input, student_weight, teacher_input, teacher_weight)
    early = heads.NOT_EARLY if low_memory or wants_gradient(*teacher) else heads.choose_early(x, w, None)
    dtype, keeps = loss_dtype(student_input, student_input), wants_gradient(x, w, *teacher)
    return (x, w, *teacher, labels), (float(beta), ignore_index, float(temperature), dtype, keeps, early)


def _logit_gradients(
    scale: Tensor, logits: Sequence[Tensor], labels: Tensor | None,
    beta: float, ignore_index: int, temperature: float,
) -> tuple[list[Tensor], list[Tensor]]:  # fmt: skip
    """Both models' gradients of their logits, and both models' deltas."""
    log_q, log_p = (scaled.log_softmax(-1) for scaled in logits)
    gradients = jsd_gradients(scale, log_q, log_p, labels, beta, ignore_index, normalized=True)
    deltas = [gradient.sum(-1, keepdim=True) for gradient in gradients]
    dlogits = [
        (gradient - log_probs.exp() * delta) / temperature
        for gradient, log_probs, delta in zip(gradients, (log_q, log_p), deltas, strict=True)
    ]
    return dlogits, deltas


def _forward(
    x: Tensor, w: Tensor, teacher_x: Tensor, teacher_w: Tensor, labels: Tensor | None,
    beta: float, ignore_index: int, temperature: float, dtype: torch.dtype, keeps: bool,
    early: Sequence[bool],
) -> Tensors:  # fmt: skip
    inputs = _Inputs(x, w, teacher_x, teacher_w, labels)
    _check(inputs, beta, temperature)
    student, teacher = _scaled_logits(inputs, temperature)
    loss = plain_jsd(student.log_softmax(-1), teacher.log_softmax(-1), beta, labels, ignore_index)
    student, teacher = student.detach(), teacher.detach()
    stats, gradients = None, NO_EARLY_GRADIENTS
    if keeps:
        (dlogits, _), deltas = _logit_gradients(
            student.new_ones(()), (student, teacher), labels, beta, ignore_index, temperature
        )
        columns = []
        for own, other, delta in zip((student, teacher), (teacher, student), deltas, strict=True):
            row_max = paired = delta
            if own.shape[-1]:
                row_max, argmax = own.max(-1, keepdim=True)
                paired = other.log_softmax(-1).gather(-1, argmax)
            columns += [row_max, (own - row_max).logsumexp(-1, keepdim=True), delta, paired]
        stats = torch.cat(columns, -1).float().view(-1, 2, 4)
        gradients = heads.early_reference(dlogits, x.detach(), w.detach(), early)
    return loss.to(dtype), stats, count_labeled(student, labels, ignore_index).float().view(1), *gradients


def _covers(early: EarlyGradients, needs: Sequence[bool]) -> bool:
    """Only the student has early gradients."""
    needs_dx, needs_dw, *teacher_needs = needs
    return heads.covers(early, needs_dx, needs_dw) and not any(teacher_needs)


def _backward(
    upstream: Tensor, x: Tensor, w: Tensor, teacher_x: Tensor, teacher_w: Tensor, labels: Tensor | None,
    stats: Tensor | None, totals: Tensor,
    early_dx: Tensor | None, early_dw: Tensor | None, early_dbias: Tensor | None, tail: Tensor | None,
    beta: float, ignore_index: int, temperature: float, needs: Sequence[bool], overwrite: bool,
) -> Tensors:  # fmt: skip
    needs_dx, needs_dw, *teacher_needs = needs
    early = EarlyGradients(early_dx, early_dw, early_dbias, tail)
    scale = widened(upstream) / totals.squeeze(0).clamp(min=1)
    if _covers(early, needs) and not torch.is_grad_enabled():
        return *heads.scale_early_gradients(scale, early, Head(x, w), (needs_dx, needs_dw)), None, None
    logits = _scaled_logits(_Inputs(x, w, teacher_x, teacher_w, labels), temperature)
    (dlogits, teacher_dlogits), _ = _logit_gradients(scale, logits, labels, beta, ignore_index, temperature)
    return (
        *heads.head_gradients(dlogits, Head(x, w), (needs_dx, needs_dw)),
        *heads.head_gradients(teacher_dlogits, Head(teacher_x, teacher_w), teacher_needs),
    )


def _scalars(beta: float, ignore_index: int, temperature: float) -> dict[str, Any]:
    return {"REDUCTION": "mean", "beta": beta, "ignore_index": ignore_index, "temperature": temperature}


def _describe(
    x: Tensor, w: Tensor, teacher_x: Tensor, teacher_w: Tensor, labels: Tensor | None,
    beta: float, ignore_index: int, temperature: float, dtype: torch.dtype, keeps: bool,
    early: Sequence[bool],
) -> Problem:  # fmt: skip
    inputs = _Inputs(x, w, teacher_x, teacher_w, labels)
    _check(inputs, beta, temperature)
    return heads.head_problem(
        inputs._asdict(),
        {
            "loss": TensorInfo.dense((), dtype),
            "stats": TensorInfo.dense([x.shape[:-1].numel(), 2, 4], torch.float32) if keeps else None,
            "totals": TensorInfo.dense([1], torch.float32),
            **heads.early_outputs(x, w, early),
        },
        scalars=_scalars(beta, ignore_index, temperature),
    )


def _describe_backward(
    upstream: Tensor, x: Tensor, w: Tensor, teacher_x: Tensor, teacher_w: Tensor, labels: Tensor | None,
    stats: Tensor | None, totals: Tensor,
    early_dx: Tensor | None, early_dw: Tensor | None, early_dbias: Tensor | None, tail: Tensor | None,
    beta: float, ignore_index: int, temperature: float, needs: Sequence[bool], overwrite: bool,
) -> Problem | str:  # fmt: skip
    saved = _Inputs(x, w, teacher_x, teacher_w, labels)._asdict() | {"stats": stats, "totals": totals}
    early = EarlyGradients(early_dx, early_dw, early_dbias, tail)
    scalars = _scalars(beta, ignore_index, temperature)
    return heads.head_backward_problem(upstream, saved, early, needs, overwrite, scalars)


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    *settings, _dtype, _keeps, _early = options
    _loss, stats, totals, *gradients = outputs
    needs_dx, needs_dw, needs_teacher_dx, needs_teacher_dw, *_ = needs
    needs = needs_dx, needs_dw, needs_teacher_dx, needs_teacher_dw
    early = EarlyGradients(*gradients)
    if not _covers(early, needs):
        early = NO_EARLY_GRADIENTS
    return (*tensors, stats, totals, *early), (*settings, needs, True)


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
