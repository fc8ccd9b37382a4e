"""Samples. The reductions share their kernels, so sum covers the layouts and the others their values."""

from math import inf, nan

import torch
from torch import Tensor

from kernport.records import MakeTensor
from kernport.specs.sampling import error, integers, sample, shifted, with_values

# Long enough for a split reduction, and with an unaligned tail.
_LONG = 33_001


def _nonzero_mean(make: MakeTensor, *shape: int) -> Tensor:
    """Shifted, so that a full sum is far from 0 and its relative error is meaningful."""
    return make(*shape) + 0.5


def _special(make: MakeTensor) -> Tensor:
    places = ((0, slice(1, None, 2)), nan), ((1, 2), inf), ((2, 3), -inf), (3, -inf), (4, inf), (5, 0.0)
    return with_values(make(7, 6), *places)


SUM = [
    sample("rows", lambda make: (make(5, 70), 1)),
    sample("columns, kept", lambda make: (make(37, 24), 0, True)),
    sample("whole, long", lambda make: (_nonzero_mean(make, _LONG),)),
    sample("long columns", lambda make: (make(4200, 6), 0)),
    sample("rows with loose ends", lambda make: (make(3, 515), -1)),
    sample("three runs of each", lambda make: (make(2, 3, 2, 3, 4, 5), (0, 2, 4))),
    sample("transposed and sliced", lambda make: (make(6, 9, 20).transpose(0, 2)[::2, 1:], (-1, 0))),
    sample("broadcast", lambda make: (make(1, 9).expand(7, 9), 0)),
    sample("unaligned, to float32", lambda make: (shifted(make, 4, 32), 1, {"dtype": torch.float32})),
    sample("special values", lambda make: (_special(make), 1)),
    sample("int8", lambda make: (integers(make, torch.int8, 4, 50) * 9, 1)),
    sample("bool", lambda make: (make(30, 4) > 0, 0)),
    sample("0-d", lambda make: (make(), 0)),
    sample("no terms", lambda make: (make(2, 0), 1)),
]
MOE_SUM = [
    sample("top 2", lambda make: (make(5, 2, 64),)),
    sample("top 6, odd and sliced", lambda make: (make(3, 6, 41)[..., :37],)),
]
MOE_SUM_ERRORS = [error("a matrix", lambda make: (make(4, 8),))]
MEAN = [
    sample("rows", lambda make: (make(5, 70), 1), upstream="strided"),
    sample("two outer dims, kept", lambda make: (make(5, 7, 12), (0, 1), True)),
    sample("whole, long", lambda make: (_nonzero_mean(make, _LONG),)),
    sample("no terms", lambda make: (make(2, 0), 1)),
]
PROD = [
    sample("zeros", lambda make: (with_values(make(5, 7) / 2, ((0, 2), 0), ((1, slice(2)), 0)), 1)),
    sample("columns, kept", lambda make: (make(6, 20) / 2, 0, True)),
    sample("whole, long", lambda make: (with_values(make(_LONG).sign(), (0, 3), (9000, 0.5), (-1, 1.5)),)),
    sample("int32", lambda make: (integers(make, torch.int32, 4, 30) | 1, 1)),
]
LOGICAL = [
    sample("bool rows", lambda make: (with_values(make(6, 48) > 0, (0, False), (1, True)), 1)),
    sample(
        "columns, kept",
        lambda make: (with_values(make(3, 40).relu(), ((0, 0), nan), ((1, 0), -0.0)), 0, True),
    ),
    sample("all but the last", lambda make: (with_values(make(_LONG) < inf, (-1, False)),)),
    sample("only the last", lambda make: (with_values(make(_LONG) * 0, (-1, 1)),)),
    sample("uint8, two dims", lambda make: (integers(make, torch.uint8, 2, 9, 2), (0, 2))),
]
COUNT = [
    sample("special values", lambda make: (_special(make), 1)),
    sample("int8 rows", lambda make: (integers(make, torch.int8, 3, 32) * 64, 1)),
    sample("int64 columns", lambda make: (integers(make, torch.int64, 30, 8) << 32, 0)),
    sample("whole, long", lambda make: (make(_LONG).relu(),)),
]
ARG_EXTREMES = [
    sample("ties", lambda make: (make(5, 70).clamp(-1, 1), 1)),
    sample("columns, kept", lambda make: (make(37, 24).clamp(-2, 2), 0, True)),
    sample("long, with ties", lambda make: (make(_LONG).clamp(-7, 7), 0)),
    sample("whole, transposed", lambda make: (make(9, 12).clamp(-3, 3).t(),)),
    sample("special values", lambda make: (_special(make), -1)),
    sample("uint8", lambda make: (integers(make, torch.uint8, 4, 50), 1)),
]
OF_BOOLS = sample("bool", lambda make: (make(6, 3) > 0, 1))
AMAX = [
    sample("ties", lambda make: (make(5, 70).clamp(-1, 1), 1)),
    sample("two outer dims, kept", lambda make: (make(5, 7, 12), (0, 1), True)),
    sample("whole, long", lambda make: (make(_LONG).clamp(-7, 7),)),
    sample("special values", lambda make: (_special(make), 1)),
    sample("negative int64", lambda make: (integers(make, torch.int64, 4, 9) - 2**40, 1)),
]
VAR_MEAN = [
    sample("rows", lambda make: (make(5, 70), 1)),
    sample("columns, no correction", lambda make: (make(37, 24), 0, {"correction": 0, "keepdim": True})),
    sample("whole, long", lambda make: (_nonzero_mean(make, _LONG),)),
    sample("channels", lambda make: (make(3, 10, 4, 5), (0, 2, 3), False)),
]
VECTOR_NORM = [
    sample("rows, one of zeros", lambda make: (with_values(make(5, 70), (2, 0)), 2, 1)),
    sample("order 1, columns", lambda make: (make(37, 24), 1, 0, True)),
    sample("whole, long", lambda make: (make(_LONG),)),
    sample("order inf, ties", lambda make: (make(5, 20).clamp(-3, 3), inf, 1)),
    sample("order 3.5, to float32", lambda make: (make(9, 20), 3.5, 1, {"dtype": torch.float32})),
]
VECTOR_NORM_ERRORS = [
    error("integers", lambda make: (make(4, 8).long(),)),
    error("order inf of no terms", lambda make: (make(2, 0), inf, 1)),
]

BAD_DIM = [error("dim out of range", lambda make: (make(4, 8), 2))]
BAD_DIMS = [*BAD_DIM, error("a dim twice", lambda make: (make(4, 8), (1, -1)))]
NO_EXTREME = [*BAD_DIM, error("no terms", lambda make: (make(2, 0), 1))]
OF_INTEGERS = error("integers", lambda make: (make(4, 8).long(), 1))
HISTC = [
    sample("the data's range", lambda make: (make(7, 45), 10)),
    sample(
        "edges and special values",
        lambda make: (make().new_tensor([-2, -1, -0.0, 0.5, 2, 2.5, -3, nan, inf, -inf]), 4, -2, 2),
    ),
    sample("several tiles, transposed", lambda make: (make(70, 61).t(), 128, -3, 2.5)),
    sample("many bins", lambda make: (make(3, 700), 600, -4, 4)),
    sample("more bins than fit on chip", lambda make: (make(700), 8200, -4, 4)),
    sample("a constant", lambda make: (make(1).expand(9), 5)),
    sample("expert ids", lambda make: (integers(make, torch.int32, 300), 8, 0, 7)),
    sample("the range of integers", lambda make: (integers(make, torch.int64, 90) * 2**33, 7)),
]
HISTC_ERRORS = [
    error("no bins", lambda make: (make(4), 0)),
    error("a reversed range", lambda make: (make(4), 3, 2, 1)),
    error("an infinite range", lambda make: (make(4), 3, 0, inf)),
]
