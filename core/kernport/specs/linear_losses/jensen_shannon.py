"""linear_jsd.

The forward saves its inputs, `totals` as jsd does, what heads.py describes, and `stats`, a float32
[rows, 2, 4]. For the student and then the teacher, of the transformed logits, it holds:

- the row max;
- the log of the sum of exp(logit - row max);
- delta: the row sum of the gradient of the model's log-probabilities;
- the other model's log-probability of this model's dominant class, or 1 where that is not saved.

In KL(A || B), the gradient of A's log-probabilities is taken to be the terms themselves, because the
softmax's backward cancels the rest.
"""

import operator
from collections.abc import Callable, Sequence
from functools import wraps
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
from kernport.specs.common import (
    NOT_FLOATING,
    another_like,
    as_constant,
    is_floating,
    widened,
)
from kernport.specs.divergences.jensen_shannon import (
    check_jsd_settings,
    count_labeled,
    jsd_gradients,
    plain_jsd,
)
from kernport.specs.linear_losses import heads, samples
from kernport.specs.linear_losses.heads import NO_EARLY_GRADIENTS, EarlyGradients, Head
from kernport.specs.linear_losses.ignored import find_kept
from kernport.specs.linear_losses.transforms import Transform, checked_transform
from kernport.specs.precision import lowered

_NAME = "linear_jsd"
_TENSORS_SCHEMA = (
    "Tensor input, Tensor weight, Tensor teacher_input, Tensor teacher_weight, Tensor? bias, "
    "Tensor? teacher_bias, Tensor? labels"
)
_SETTINGS_SCHEMA = (
    "float beta, int ignore_index, float temperature, float logit_scale, float softcap, "
    "float teacher_logit_scale, float teacher_softcap"
)
_EXTRAS = (
    "bias", "teacher_bias", "dbias", "dteacher_bias", "entropy", "entropy_upstream", "logits",
    "teacher_logits", "logit_scale", "softcap", "teacher_logit_scale", "teacher_softcap",
)  # fmt: skip


class _Inputs(NamedTuple):
    """The fields have the names by which kernels know these tensors."""

    x: Tensor
    w: Tensor
    teacher_x: Tensor
    teacher_w: Tensor
    bias: Tensor | None
    teacher_bias: Tensor | None
    labels: Tensor | None

    def heads(self) -> tuple[Head, Head]:
        return Head(self.x, self.w, self.bias), Head(self.teacher_x, self.teacher_w, self.teacher_bias)


class _Settings(NamedTuple):
    beta: float
    ignore_index: int
    temperature: float
    logit_scale: float
    softcap: float
    teacher_logit_scale: float
    teacher_softcap: float

    def transforms(self) -> tuple[Transform, Transform]:
        return (
            Transform(self.logit_scale, self.softcap, self.temperature),
            Transform(self.teacher_logit_scale, self.teacher_softcap, self.temperature),
        )

    def scalars(self) -> dict[str, Any]:
        student, teacher = self.transforms()
        own = {"REDUCTION": "mean", "beta": self.beta, "ignore_index": self.ignore_index}
        return own | student.scalars() | teacher.scalars("teacher_")


class _Saved(NamedTuple):
    """The arguments of the backward."""

    upstream: Tensor
    inputs: _Inputs
    stats: Tensor | None
    totals: Tensor
    logits: Tensor | None
    teacher_logits: Tensor | None
    early: EarlyGradients
    settings: _Settings
    needs: Sequence[bool]
    """For the fields of `inputs` before the labels."""
    overwrite: bool


def _saved(
    upstream: Tensor, entropy_upstream: Tensor | None, x: Tensor, w: Tensor, teacher_x: Tensor,
    teacher_w: Tensor, bias: Tensor | None, teacher_bias: Tensor | None, labels: Tensor | None,
    stats: Tensor | None, totals: Tensor, logits: Tensor | None, teacher_logits: Tensor | None,
    early_dx: Tensor | None, early_dw: Tensor | None, early_dbias: Tensor | None, tail: Tensor | None,
    *options: Any,
) -> _Saved:  # fmt: skip
    *settings, needs, overwrite = options
    return _Saved(
        upstream, _Inputs(x, w, teacher_x, teacher_w, bias, teacher_bias, labels), stats,
        totals, logits, teacher_logits, EarlyGradients(early_dx, early_dw, early_dbias, tail),
        _Settings(*settings), needs, overwrite,
    )  # fmt: skip


def _linear_jsd(
    student_input: Tensor, student_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor,
    beta: float = 0.5, labels: Tensor | None = None, ignore_index: int = -100, temperature: float = 1.0,
    *, low_memory: bool = False, student_bias: Tensor | None = None, teacher_bias: Tensor | None = None,
    student_logit_scale: float = 1.0, teacher_logit_scale: float = 1.0,
    student_softcap: float | None = None, teacher_softcap: float | None = None,
    dtype: torch.dtype | None = None, entropy: bool = False, max_targets: int | None = None,
) -> Any:  # fmt: skip
    """`jsd` of each model's `log_softmax(linear(input, weight, bias) / temperature)`, without all the logits.

    The inputs are [..., hidden], and the models may differ in hidden size. Each model's logits are first
    scaled, and then soft-capped. With `entropy` the result is a pair: the loss, and the student's entropy for
    each token, which has no gradient. `low_memory`, `dtype` and `max_targets` are as in
    `linear_cross_entropy`.
    """
    inputs = _Inputs(
        student_input, student_weight, teacher_input, teacher_weight, student_bias, teacher_bias, labels
    )
    settings = _settings(
        beta,
        ignore_index,
        temperature,
        student_logit_scale,
        student_softcap,
        teacher_logit_scale,
        teacher_softcap,
    )
    _check(inputs, settings)
    student, teacher = (logits.log_softmax(-1) for logits in _logits(inputs, settings))
    loss = plain_jsd(student, teacher, beta, labels, ignore_index).to(
        heads.result_dtype(student_input, dtype)
    )
    return (loss, _entropy(student, labels, ignore_index)) if entropy else loss


def _settings(
    beta: Any, ignore_index: Any, temperature: Any, logit_scale: Any, softcap: Any, teacher_logit_scale: Any,
    teacher_softcap: Any,
) -> _Settings:  # fmt: skip
    student = checked_transform(_NAME, logit_scale, softcap, temperature, "student_")
    teacher = checked_transform(_NAME, teacher_logit_scale, teacher_softcap, temperature, "teacher_")
    return _Settings(
        float(as_constant("beta", beta)), operator.index(ignore_index), student.temperature,
        student.logit_scale, student.softcap, teacher.logit_scale, teacher.softcap,
    )  # fmt: skip


def _check(inputs: _Inputs, settings: _Settings) -> None:
    for head in inputs.heads():
        heads.check_head(_NAME, *head)
    student = *inputs.x.shape[:-1], inputs.w.shape[0]
    teacher = *inputs.teacher_x.shape[:-1], inputs.teacher_w.shape[0]
    if student != teacher:
        raise RuntimeError(
            f"{_NAME} expects logits of one shape, but gets {list(student)} and {list(teacher)}"
        )
    check_jsd_settings(_NAME, inputs.x.shape[:-1], settings.beta, inputs.labels)


def _logits(inputs: _Inputs, settings: _Settings) -> list[Tensor]:
    """The student's and the teacher's."""
    models = zip(inputs.heads(), settings.transforms(), strict=True)
    return [transform.apply(F.linear(*head)) for head, transform in models]


def _entropy(log_probs: Tensor, labels: Tensor | None, ignore_index: int) -> Tensor:
    entropy: Tensor = torch.special.entr(log_probs.detach().exp()).sum(-1)
    return entropy if labels is None else entropy.where(labels != ignore_index, 0)


def _arguments(
    student_input: Tensor, student_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor,
    beta: float = 0.5, labels: Tensor | None = None, ignore_index: int = -100, temperature: float = 1.0,
    *, low_memory: bool = False, student_bias: Tensor | None = None, teacher_bias: Tensor | None = None,
    student_logit_scale: float = 1.0, teacher_logit_scale: float = 1.0,
    student_softcap: float | None = None, teacher_softcap: float | None = None,
    dtype: torch.dtype | None = None, entropy: bool = False, max_targets: int | None = None,
) -> tuple[Tensors, Options] | str:  # fmt: skip
    if not is_floating(student_input, student_weight, teacher_input, teacher_weight):
        return NOT_FLOATING
    settings = _settings(
        beta,
        ignore_index,
        temperature,
        student_logit_scale,
        student_softcap,
        teacher_logit_scale,
        teacher_softcap,
    )
    tensors = lowered(
        student_input, student_weight, teacher_input, teacher_weight, student_bias, teacher_bias
    )
    student, teacher = _Inputs(*tensors, labels).heads()  # type: ignore[call-arg]
    early = heads.NOT_EARLY if low_memory else heads.choose_early(student, *teacher)
    options = (
        *settings,
        heads.result_dtype(student_input, dtype),
        wants_gradient(*tensors),
        early,
        bool(entropy),
    )
    return (*tensors, labels), options


def _logit_gradients(
    scale: Tensor, logits: Sequence[Tensor], labels: Tensor | None, settings: _Settings
) -> tuple[list[Tensor], list[Tensor]]:
    """Both models' gradients of their heads' outputs, and both models' deltas."""
    log_q, log_p = (each.log_softmax(-1) for each in logits)
    gradients = jsd_gradients(
        scale, log_q, log_p, labels, settings.beta, settings.ignore_index, normalized=True
    )
    deltas = [gradient.sum(-1, keepdim=True) for gradient in gradients]
    models = zip(settings.transforms(), gradients, (log_q, log_p), deltas, logits, strict=True)
    return [
        transform.chain(gradient - log_probs.exp() * delta, own)
        for transform, gradient, log_probs, delta, own in models
    ], deltas


def _split(arguments: Sequence[Any]) -> tuple[_Inputs, _Settings, Sequence[Any]]:
    """The forward's arguments, checked."""
    n_inputs, n_settings = len(_Inputs._fields), len(_Settings._fields)
    inputs, settings = _Inputs(*arguments[:n_inputs]), _Settings(*arguments[n_inputs : n_inputs + n_settings])
    _check(inputs, settings)
    return inputs, settings, arguments[n_inputs + n_settings :]


def _forward(*arguments: Any) -> Tensors:
    inputs, settings, (dtype, keeps, early, has_entropy) = _split(arguments)
    labels, ignore_index = inputs.labels, settings.ignore_index
    raw = [F.linear(*head) for head in inputs.heads()]
    student, teacher = (
        transform.apply(each) for transform, each in zip(settings.transforms(), raw, strict=True)
    )
    log_q = student.log_softmax(-1)
    loss = plain_jsd(log_q, teacher.log_softmax(-1), settings.beta, labels, ignore_index)
    student, teacher = student.detach(), teacher.detach()
    stats, gradients = None, NO_EARLY_GRADIENTS
    if keeps:
        (dlogits, _), deltas = _logit_gradients(student.new_ones(()), (student, teacher), labels, settings)
        columns = []
        for own, other, delta in zip((student, teacher), (teacher, student), deltas, strict=True):
            row_max = paired = delta
            if own.shape[-1]:
                row_max, argmax = own.max(-1, keepdim=True)
                paired = other.log_softmax(-1).gather(-1, argmax)
            columns += [row_max, (own - row_max).logsumexp(-1, keepdim=True), delta, paired]
        stats = torch.cat(columns, -1).float().view(-1, 2, 4)
        gradients = heads.early_reference(dlogits, inputs.x.detach(), inputs.w.detach(), early)
    return (
        loss.to(dtype),
        _entropy(log_q, labels, ignore_index) if has_entropy else None,
        stats,
        count_labeled(student, labels, ignore_index).float().view(1),
        *gradients,
        *(heads.held_reference(each, early) for each in raw),
    )


def _by_model(needs: Sequence[bool]) -> tuple[Sequence[bool], Sequence[bool]]:
    x, w, teacher_x, teacher_w, bias, teacher_bias = needs
    return (x, w, bias), (teacher_x, teacher_w, teacher_bias)


def _covers(early: EarlyGradients, needs: Sequence[bool]) -> bool:
    """Only the student has early gradients."""
    student, teacher = _by_model(needs)
    return heads.covers(early, *student) and not any(teacher)


def _backward(*arguments: Any) -> Tensors:
    saved = _saved(*arguments)
    inputs, settings = saved.inputs, saved.settings
    (student, teacher), (needs, teacher_needs) = inputs.heads(), _by_model(saved.needs)
    scale = widened(saved.upstream) / saved.totals.squeeze(0).clamp(min=1)
    if _covers(saved.early, saved.needs) and not torch.is_grad_enabled():
        dx, dw, dbias = heads.scale_early_gradients(scale, saved.early, student, needs)
        return dx, dw, None, None, dbias, None
    (dlogits, teacher_dlogits), _ = _logit_gradients(
        scale, _logits(inputs, settings), inputs.labels, settings
    )
    dx, dw, dbias = heads.head_gradients(dlogits, student, needs)
    teacher_dx, teacher_dw, teacher_dbias = heads.head_gradients(teacher_dlogits, teacher, teacher_needs)
    return dx, dw, teacher_dx, teacher_dw, dbias, teacher_dbias


def _describe(*arguments: Any) -> Problem:
    inputs, settings, (dtype, keeps, early, has_entropy) = _split(arguments)
    x, w = inputs.x, inputs.w
    outputs = {
        "loss": TensorInfo.dense((), dtype),
        "entropy": TensorInfo.dense(x.shape[:-1], torch.float32) if has_entropy else None,
        "stats": TensorInfo.dense([heads.count_tokens(x), 2, 4], torch.float32) if keeps else None,
        "totals": TensorInfo.dense([1], torch.float32),
        **heads.early_outputs(x, w, early),
        "logits": heads.held_logits(x, w, early),
        "teacher_logits": heads.held_logits(inputs.teacher_x, w, early),
    }
    return heads.head_problem(inputs._asdict(), outputs, _EXTRAS, scalars=settings.scalars())


def _describe_backward(*arguments: Any) -> Problem | str:
    saved = _saved(*arguments)
    upstream = {"upstream": saved.upstream, "entropy_upstream": None}  # the entropy has no gradient
    kept = {name: getattr(saved, name) for name in ("stats", "totals", "logits", "teacher_logits")}
    return heads.head_backward_problem(
        upstream, saved.inputs._asdict() | kept, saved.early, saved.needs, saved.overwrite,
        saved.settings.scalars(), _EXTRAS,
    )  # fmt: skip


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    *settings, _dtype, _keeps, _early, _has_entropy = options
    _loss, _entropy, stats, totals, *gradients, logits, teacher_logits = outputs
    needs, early = tuple(needs[: len(tensors) - 1]), EarlyGradients(*gradients)
    if not _covers(early, needs):
        early = NO_EARLY_GRADIENTS
    return (*tensors, stats, totals, logits, teacher_logits, *early), (*settings, needs, True)


def _present(results: Tensors, options: Options) -> Any:
    loss, entropy = results
    return loss if entropy is None else (loss, entropy.detach())


def _skipping_ignored(spec: OpSpec[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def linear_jsd(
        student_input: Tensor, student_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor,
        beta: float = 0.5, labels: Tensor | None = None, ignore_index: int = -100, *others: Any,
        **options: Any,
    ) -> Any:  # fmt: skip
        kept = find_kept(student_input, student_weight, labels, ignore_index, options.get("max_targets"))
        if (
            kept
            and labels is not None
            and is_floating(teacher_input)
            and teacher_input.shape[:-1] == kept.shape
        ):
            student_input, teacher_input, labels = map(kept.gather, (student_input, teacher_input, labels))
        else:
            kept = None
        result = function(
            student_input,
            student_weight,
            teacher_input,
            teacher_weight,
            beta,
            labels,
            ignore_index,
            *others,
            **options,
        )
        return (result[0], kept.scatter(result[1])) if kept and isinstance(result, tuple) else result

    return linear_jsd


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
        name=_NAME,
        reference=_linear_jsd,
        arguments=_arguments,
        forward=Stage(
            schema=f"({_TENSORS_SCHEMA}, {_SETTINGS_SCHEMA}, ScalarType dtype, bool keeps, bool[] early, "
            f"bool entropy) -> (Tensor, Tensor?, Tensor?, Tensor{', Tensor?' * 6})",
            reference=_forward,
            describe=_describe,
        ),
        backward=Backward(
            schema=f"(Tensor upstream, Tensor? entropy_upstream, {_TENSORS_SCHEMA}, Tensor? stats, "
            f"Tensor totals, Tensor? logits, Tensor? teacher_logits, {heads.EARLY_SCHEMA}, "
            f"{_SETTINGS_SCHEMA}, bool[] needs, bool overwrite) "
            "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
            reference=_backward,
            describe=_describe_backward,
            save=_save,
            overwrites=True,
        ),
        results=2,
        present=_present,
        wrap=_skipping_ignored,
        kernels=[
            *kernel_family(
                _NAME, stages="forward", chunked="kernport.kernels.linear_losses.jensen_shannon:Chunked"
            ),
            *kernel_family(
                _NAME,
                stages="backward",
                scaled="kernport.kernels.linear_losses.scaled:Scaled",
                held="kernport.kernels.linear_losses.jensen_shannon:Held",
                recomputed="kernport.kernels.linear_losses.jensen_shannon:Recomputed",
            ),
        ],
        samples=samples.JSD_SAMPLES,
        error_samples=samples.JSD_ERROR_SAMPLES,
        benchmarks=[Benchmark(shape=(4096, 2048), variant={"classes": 128256})],
        example=_example,
    )
)
