"""Samples of the scans."""

from collections.abc import Callable
from math import inf, nan

import torch
from torch import Tensor

from kernport.records import Sample
from kernport.specs.sampling import error, integers, sample, shifted, with_values


def _samples(values: Callable[[Tensor], Tensor], longest: int) -> list[Sample]:
    return [
        sample("short rows", lambda make: (values(make(37, 7)), -1), upstream="broadcast"),
        sample("a middle dim", lambda make: (values(make(2, 70, 24)), 1), upstream="transposed"),
        sample("one long row", lambda make: (values(shifted(make, longest)), 0)),
        sample("integers", lambda make: (integers(make, torch.int8, 9, 40).t(), 1)),
        sample("a scalar", lambda make: (make(), 0)),
    ]


CUMSUM = [
    *_samples(lambda x: x, 70_003),
    sample("long columns", lambda make: (make(4200, 8), 0)),
    sample("several blocks of a slice", lambda make: (make(5, 4200)[:, :4100], 1), upstream="strided"),
    sample("two long rows of integers", lambda make: (integers(make, torch.int64, 2, 36_000) << 40, 1)),
    sample("bools", lambda make: (make(3, 300) > 0, 1, {"dtype": torch.int32})),
    sample("to float32", lambda make: (make(4, 64), 1, {"dtype": torch.float32})),
    sample(
        "special values",
        lambda make: (
            with_values(make(3, 4200), ((0, 5), inf), ((1, 9), nan), ((2, 3), inf), ((2, -9), -inf)),
            1,
        ),
    ),
]
CUMPROD = [
    *_samples(lambda x: (x > 0).to(x.dtype) * 2 - 1, 70_003),
    sample("with a zero", lambda make: (with_values(make(3, 6), ((1, 2), 0)), 1)),
]
ERRORS = [
    error("dim out of range", lambda make: (make(4, 8), 2)),
    error("a result of bools", lambda make: (make(4, 8), 1, {"dtype": torch.bool})),
]
