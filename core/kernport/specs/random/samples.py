"""Samples for the random ops."""

import math

import torch

from kernport.records import MakeTensor
from kernport.specs.sampling import error, sample, shifted, with_values

FILLS = {
    "uniform": [
        sample("no rows", lambda make: (make(0, 8),)),
        sample("0-d", lambda make: (make(),)),
        sample("odd count", lambda make: (make(5, 1027), -2.5, 0.3)),
        sample("permuted", lambda make: (make(3, 4, 5).permute(2, 0, 1), 1.0, 1.0625)),
        sample("equal bounds", lambda make: (make(9), 0.3, 0.3)),
    ],
    "normal": [
        sample("odd count", lambda make: (make(5, 1027),)),
        sample("column slice", lambda make: (make(6, 100)[:, :71], {"mean": -3.0, "std": 0.02})),
        sample("a std of 0", lambda make: (make(9), {"mean": 2.0, "std": 0.0})),
    ],
    "exponential": [
        sample("odd count", lambda make: (make(5, 1027),)),
        sample("broadcast", lambda make: (make(1, 7).expand(3, 7), 40.0)),
    ],
    "bernoulli": [
        sample("a number", lambda make: (make(5, 1027), 0.3)),
        sample("bools", lambda make: (make(3, 50) > 0, 0.9)),
        sample("own probabilities", lambda make: (with_values(make(3, 700).sigmoid(), (0, 0), (1, 1)).t(),)),
        sample("broadcast probabilities", lambda make: (make(2, 5, 16).long(), make(5, 1).sigmoid())),
        sample("one probability", lambda make: (make(40), make().sigmoid())),
    ],
    "random": [
        sample("odd count", lambda make: (make(5, 1027), -7, 93)),
        sample("bounds that round", lambda make: (make(300), 2051, 2100)),
        sample("bytes", lambda make: (make(3, 50).to(torch.uint8),)),
        sample("bools", lambda make: (make(3, 50) > 0,)),
        sample("all of int32", lambda make: (make(50).int(), -(2**31))),
        sample("a wide range", lambda make: (make(50).long(), -(2**62) - 5, 2**63 - 9)),
        sample("all of int64", lambda make: (make(50).long(), -(2**63))),
    ],
}
FILL_ERRORS = {
    "uniform": [
        error("reversed bounds", lambda make: (make(4), 1.0, 0.0)),
        error("an infinite bound", lambda make: (make(4), 0.0, math.inf)),
        error("integers", lambda make: (make(4).long(),)),
    ],
    "normal": [error("a negative std", lambda make: (make(4), {"std": -1.0}))],
    "exponential": [error("a rate of 0", lambda make: (make(4), 0.0))],
    "bernoulli": [
        error("a number over 1", lambda make: (make(4), 1.5)),
        error("a NaN", lambda make: (make(4), math.nan)),
        error("another shape", lambda make: (make(4), make(3).sigmoid())),
    ],
    "random": [
        error("an empty range", lambda make: (make(4), 3, 3)),
        error("a bound past the dtype", lambda make: (make(4).to(torch.uint8), 0, 257)),
    ],
}

DROPOUT = [
    sample("no rows", lambda make: (make(0, 8),)),
    sample("0-d", lambda make: (make(), 0.1)),
    sample("odd count", lambda make: (make(5, 1027), 0.1), upstream="broadcast"),
    sample("column slice", lambda make: (make(6, 100)[:, :72], 0.7), upstream="transposed"),
    sample("permuted", lambda make: (make(3, 4, 5).permute(2, 0, 1),), upstream="strided"),
    sample("storage offset", lambda make: (shifted(make, 3, 64),)),
    sample("special values", lambda make: (make().new_tensor([math.inf, 0, math.nan] * 8),)),
    sample("all dropped", lambda make: (make(9), 1.0)),
]
DROPOUT_ERRORS = [
    error("a probability over 1", lambda make: (make(4), 1.5)),
    error("integers", lambda make: (make(4).long(),)),
]

MULTINOMIAL = [
    sample("no rows", lambda make: (make(0, 8), 2)),
    sample("one class", lambda make: (make(3, 1).exp(), 1)),
    sample("one sample", lambda make: (make(5, 1027).softmax(1), 1)),
    sample("a few from one row", lambda make: (make(1, 300).exp(), 2, True)),
    sample("1-d, with zeros", lambda make: (make(300).relu(), 70, True)),
    sample("transposed", lambda make: (make(90, 3).exp().t(), 5, True)),
    sample("equal rows", lambda make: (make(1, 5).exp().expand(40, 5), 2, True)),
    sample("without replacement", lambda make: (make(3, 200).relu(), 9)),
    sample("all of a column slice", lambda make: (make(4, 30).exp()[:, :21], 21)),
    sample("extreme weights", lambda make: (_extreme_weights(make), 12, True)),
    sample("extreme weights, no replacement", lambda make: (_extreme_weights(make), 3)),
]
MULTINOMIAL_ERRORS = [
    error("3-d", lambda make: (make(2, 2, 2).exp(), 1)),
    error("integers", lambda make: (make(4).long().abs(), 1)),
    error("no samples", lambda make: (make(4).exp(), 0)),
    error("too many samples", lambda make: (make(4).exp(), 5)),
]


def _extreme_weights(make: MakeTensor) -> torch.Tensor:
    """A row whose sum overflows, and one of subnormals."""
    info = torch.finfo(make().dtype)
    return make().new_tensor([[info.max, -0.0, info.max / 2, info.max], [0, *[info.tiny / 8] * 3]])
