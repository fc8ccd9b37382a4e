"""The inputs on which every backend's batch_norm, instance_norm and weight_norm are checked."""

import math
from collections.abc import Callable
from typing import Any

import torch

from kernport.records import MakeTensor, Sample
from kernport.specs.sampling import error, sample, shifted, with_values

_Input = Callable[[MakeTensor], torch.Tensor]


def _channels_last(make: MakeTensor, samples: int, channels: int, *plane: int) -> torch.Tensor:
    return make(samples, *plane, channels).movedim(-1, 1)


def _with_all(
    name: str, input: _Input, training: bool = True, *, wide: bool = False, **fields: Any
) -> Sample:
    """With running statistics and both parameters, which are float32 if `wide`."""

    def arguments(make: MakeTensor) -> tuple[Any, ...]:
        x = input(make)
        mean, variance, weight, bias = (make(x.shape[1]) for _ in range(4))
        vectors = mean, variance.abs_().add_(0.5), weight, bias
        return x, *(vector.float() if wide else vector for vector in vectors), training, 0.3

    return sample(name, arguments, **fields)


def _strided_vectors(make: MakeTensor) -> tuple[Any, ...]:
    return make(3, 5, 9), make(10)[::2], make(15).abs_()[::3], make(10)[::2], None, True


_SHARED = [
    _with_all("odd planes", lambda make: shifted(make, 3, 5, 7, 7), upstream="broadcast"),
    _with_all("channels last", lambda make: _channels_last(make, 2, 24, 3, 4), wide=True),
    _with_all("cropped and far from zero", lambda make: (make(2, 3, 3, 6, 6) + 100)[..., 1:5, 1:5]),
    _with_all(
        "special values",
        lambda make: with_values(make(2, 4, 6), ((..., 0, slice(None)), 3), ((0, 1, 2), math.nan)),
    ),
    _with_all("evaluation", lambda make: make(2, 6, 4, 8), False, wide=True),
    _with_all("frozen", lambda make: _channels_last(make, 2, 5, 3, 3), False, frozen=("weight", "bias")),
    sample("strided statistics", _strided_vectors, upstream="strided"),
]

SAMPLES = {
    "batch_norm": [
        *_SHARED,
        _with_all("no planes", lambda make: make(37, 10), frozen=("input",)),
        _with_all("long channels", lambda make: make(2, 3, 8501)),
        _with_all("one huge channel", lambda make: make(3, 1, 152, 152) + 10, wide=True),
        _with_all("many samples", lambda make: make(4200, 16) + 10),
        sample("no samples", lambda make: (make(0, 4, 3), None, None, None, None, True)),
    ],
    "instance_norm": [
        *_SHARED,
        _with_all("long planes", lambda make: make(2, 2, 17001), frozen=("bias",)),
        _with_all("huge planes", lambda make: make(2, 1, 260, 260) + 10, wide=True),
        sample("no parameters", lambda make: (make(2, 9, 5).transpose(1, 2),)),
    ],
    "weight_norm": [
        sample("linear", lambda make: (make(9, 40), make(9, 1)), upstream="broadcast"),
        sample("channels last", lambda make: (_channels_last(make, 6, 4, 3, 3), make(6, 1, 1, 1))),
        sample("last dim", lambda make: (shifted(make, 5, 7, 12), make(1, 1, 24)[..., ::2], 2)),
        sample("middle dim", lambda make: (make(5, 6, 7), make(1, 6, 1), -2), upstream="transposed"),
        sample("a slice of zeros", lambda make: (with_values(make(3, 8), (1, 0)), make(3, 1))),
        sample("frozen direction", lambda make: (make(5, 16), make(1, 16), 1), frozen=("v",)),
        sample("long rows", lambda make: (make(3, 17001), make(3, 1)), frozen=("g",)),
        sample("whole tensor", lambda make: (make(260, 260) + 2, make(), -1), upstream="broadcast"),
    ],
}

_SHAPE_ERRORS = [
    error("short weight", lambda make: (make(2, 4, 3), None, None, make(3), None, True)),
    error("long statistics", lambda make: (make(2, 4, 3), make(5), make(5), None, None, True)),
    error("nothing to evaluate with", lambda make: (make(2, 4, 3), None, None, None, None, False)),
    error("one value a channel", lambda make: (make(1, 4, 1), None, None, None, None, True)),
    error("no channels", lambda make: (make(4), None, None, None, None, True)),
]
if torch.__version__ >= "2.11":  # 2.7 takes it
    _SHAPE_ERRORS.append(error("only a mean", lambda make: (make(2, 4, 3), make(4), None, None, None, True)))
ERROR_SAMPLES = {
    "batch_norm": _SHAPE_ERRORS,
    "instance_norm": _SHAPE_ERRORS,
    "weight_norm": [
        error("short g", lambda make: (make(4, 8), make(3, 1))),
        error("g of another dim", lambda make: (make(4, 8, 3), make(1, 3, 1), 1)),
        error("dim out of range", lambda make: (make(4, 8), make(4, 1), 2)),
    ],
}
