"""The inputs on which every backend's fused linear losses are checked.

Up to 512 tokens, the forward holds the logits, and at these hidden sizes it computes the gradients for more.
It leaves a tail while the tokens number at most four times the hidden size; beyond that, it accumulates the
weight gradient in float32. token_logprobs holds the logits of whole groups of 64 classes, and recomputes the
rest.
"""

import math
from typing import Any

import torch

from kernport.records import MakeTensor
from kernport.specs.sampling import error, labels, sample

_TEACHER = ("teacher_input", "teacher_weight")


def _head(make: MakeTensor, *shape: int, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
    return make(*shape) / 2, make(classes, shape[-1]) / (2 * shape[-1] ** 0.5)


def _call(make: MakeTensor, *shape: int, classes: int = 21, **keywords: Any) -> tuple[Any, ...]:
    keywords |= {
        name: make(classes).abs() / 2 + 0.1 for name in ("linear_bias", "weight") if name in keywords
    }
    return (
        *_head(make, *shape, classes=classes),
        labels(make, classes, *shape[:-1]),
        _all_kept(shape, keywords),
    )


def _all_kept(shape: tuple[int, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """The kernels then see the ignored tokens, as they do in a CUDA graph."""
    return {"max_targets": math.prod(shape[:-1])} | keywords


def _strided(make: MakeTensor) -> tuple[Any, ...]:
    return make(2, 6, 16)[:, :-1], make(16, 24).t() / 8, labels(make, 24, 2, 6)[:, 1:]


def _models(make: MakeTensor, *shape: int, classes: int = 21, **keywords: Any) -> tuple[Any, ...]:
    if "labels" in keywords:
        keywords["labels"] = labels(make, classes, *shape[:-1])
    keywords |= {name: make(classes) for name in ("student_bias", "teacher_bias") if name in keywords}
    return (
        *_head(make, *shape, classes=classes),
        *_head(make, *shape[:-1], 24, classes=classes),
        _all_kept(shape, keywords),
    )


_OPTIONS: dict[str, Any] = {"linear_bias": True, "weight": True, "label_smoothing": 0.1, "softcap": 4.0}
_MODEL_OPTIONS: dict[str, Any] = {
    "student_bias": True, "teacher_bias": True, "student_softcap": 3.0, "teacher_logit_scale": 1.5,
    "labels": True,
}  # fmt: skip
_EVERY_RESULT: dict[str, Any] = {"entropy": True, "top1": True, "mean_logit": True}

CROSS_ENTROPY_SAMPLES = (
    sample("one token", lambda make: _call(make, 16)),
    sample("no tokens", lambda make: _call(make, 0, 16, reduction="sum")),
    sample("few tokens", lambda make: _call(make, 5, 16, classes=1027, z_loss=0.01, **_OPTIONS)),
    sample("unreduced", lambda make: _call(make, 3, 7, 16, reduction="none"), upstream="transposed"),
    sample(
        "recomputed", lambda make: _call(make, 5, 16, classes=1027, z_loss=0.01, low_memory=True, **_OPTIONS)
    ),
    sample(
        "unreduced and recomputed",
        lambda make: _call(make, 3, 7, 16, reduction="none", low_memory=True),
        upstream="transposed",
    ),
    sample("float32 loss", lambda make: _call(make, 5, 16, dtype=torch.float32)),
    sample("strided", _strided),
    sample("a tail", lambda make: _call(make, 515, 136, **_OPTIONS)),
    sample("many tokens", lambda make: _call(make, 2, 300, 16, reduction="sum", z_loss=0.01)),
    sample("frozen head", lambda make: _call(make, 520, 16), frozen=("linear_weight",)),
    sample("frozen input", lambda make: _call(make, 520, 136), frozen=("input",)),
    sample("low memory", lambda make: _call(make, 520, 16, low_memory=True), frozen=("input",)),
    sample(
        "no label counts",
        lambda make: (*_head(make, 520, 16, classes=8), labels(make, 8, 520) * 0 - 100, {"max_targets": 520}),
    ),
)
CROSS_ENTROPY_ERROR_SAMPLES = (
    error("other hidden size", lambda make: (make(4, 16), make(8, 15), labels(make, 8, 4))),
    error("other batch", lambda make: (make(4, 16), make(8, 16), labels(make, 8, 3))),
    error("other dtypes", lambda make: (make(4, 16), make(8, 16).double(), labels(make, 8, 4))),
    error("short bias", lambda make: (*_call(make, 4, 16)[:3], {"linear_bias": make(20)})),
    error("short weight", lambda make: (*_call(make, 4, 16)[:3], {"weight": make(20)})),
)

JSD_SAMPLES = (
    sample("one token", lambda make: _models(make, 16), frozen=_TEACHER),
    sample("no tokens", lambda make: _models(make, 0, 16)),
    sample("both models learn", lambda make: _models(make, 2, 3, 16, classes=1027, beta=0.3, labels=True)),
    sample(
        "transformed",
        lambda make: _models(
            make, 7, 16, student_logit_scale=0.5, teacher_softcap=2.0, entropy=True, **_MODEL_OPTIONS
        ),
    ),
    sample(
        "low memory", lambda make: _models(make, 45, 16, low_memory=True, temperature=0.7, **_MODEL_OPTIONS)
    ),
    sample(
        "early gradient of a bias",
        lambda make: _models(make, 520, 16, entropy=True, dtype=torch.float32, **_MODEL_OPTIONS),
        frozen=(*_TEACHER, "teacher_bias"),
    ),
    sample(
        "both models learn, recomputed",
        lambda make: _models(make, 2, 3, 16, classes=1027, beta=0.3, labels=True, low_memory=True),
    ),
    sample("forward KL", lambda make: _models(make, 45, 16, beta=0.0, temperature=0.5, labels=True)),
    sample("reverse KL", lambda make: _models(make, 45, 16, beta=1.0), frozen=("student_input", *_TEACHER)),
    sample("a tail", lambda make: _models(make, 515, 136, temperature=2.0, labels=True), frozen=_TEACHER),
    sample("many tokens", lambda make: _models(make, 520, 16), frozen=_TEACHER),
)
JSD_ERROR_SAMPLES = (
    error("other classes", lambda make: (make(4, 16), make(8, 16), make(4, 16), make(9, 16))),
    error("other tokens", lambda make: (make(4, 16), make(8, 16), make(5, 16), make(8, 16))),
    error("temperature of zero", lambda make: _models(make, 4, 16, temperature=0.0)),
)

LOGPROB_SAMPLES = (
    sample("one token", lambda make: _call(make, 16, classes=64)),
    sample("no tokens", lambda make: _call(make, 0, 16, entropy=True)),
    sample(
        "every result",
        lambda make: _call(make, 3, 7, 16, classes=130, **_EVERY_RESULT),
        upstream="transposed",
    ),
    sample("wide", lambda make: _call(make, 5, 16, classes=9001, temperature=0.7, **_EVERY_RESULT)),
    sample(
        "transformed",
        lambda make: _call(
            make,
            9,
            16,
            classes=200,
            linear_bias=True,
            logit_scale=3.0,
            softcap=2.0,
            temperature=1.5,
            **_EVERY_RESULT,
        ),
    ),
    sample("strided", _strided),
    sample(
        "low memory",
        lambda make: _call(make, 9, 16, classes=200, low_memory=True, linear_bias=True, entropy=True),
    ),
    sample("frozen head", lambda make: _call(make, 70, 16, classes=64), frozen=("linear_weight",)),
    sample("frozen input", lambda make: _call(make, 5, 16, classes=70), frozen=("input",)),
)
LOGPROB_ERROR_SAMPLES = (
    *CROSS_ENTROPY_ERROR_SAMPLES[:4],
    error("probabilities", lambda make: (make(4, 16), make(8, 16), make(4))),
    error("temperature of zero", lambda make: _call(make, 4, 16, temperature=0.0)),
)
