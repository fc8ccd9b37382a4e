"""Samples of the ops that take indices. No index repeats where the writes would race, as in PyTorch."""

from math import nan

import torch
from torch import Tensor

from kernport.records import MakeTensor
from kernport.specs.sampling import error, integers, sample, shifted, with_values


def _index(make: MakeTensor, bound: int, *shape: int, step: int = 7, least: int = 0) -> Tensor:
    """Scattered, from the last on. They repeat after `bound`, or sooner where `step` divides it."""
    count = torch.arange(torch.Size(shape).numel(), device=make().device).view(shape)
    return (count * step - 1) % bound + least


def _mostly_one(make: MakeTensor, bound: int, count: int) -> Tensor:
    """One segment of several chunks, which starts and ends mid-chunk."""
    index = _index(make, bound, count)
    return index.where(index % 4 == 0, 2)


INDEX_SELECT = [
    sample("rows, some twice", lambda make: (make(9, 48), 0, _index(make, 9, 12))),
    sample(
        "columns, by int32", lambda make: (make(5, 11), -1, _index(make, 11, 6).int()), upstream="transposed"
    ),
    sample(
        "a middle dim of bools", lambda make: ((make(7, 4, 3) > 0).permute(2, 1, 0), 1, _index(make, 4, 9))
    ),
]
INDEX_SELECT_ERRORS = [error("a matrix of indices", lambda make: (make(4, 8), 0, _index(make, 4, 2, 2)))]
GATHER = [
    sample("along rows", lambda make: (make(5, 33), 1, _index(make, 33, 5, 40))),
    sample(
        "a smaller, broadcast index",
        lambda make: (make(6, 5, 16), 1, _index(make, 5, 4, 3, 1).expand(4, 3, 8)),
    ),
]
GATHER_ERRORS = [error("too large an index tensor", lambda make: (make(4, 8), 1, _index(make, 8, 5, 2)))]
SCATTER = [
    sample("along rows", lambda make: (make(5, 33), 1, _index(make, 33, 5, 9), make(5, 9))),
    sample("a number, transposed", lambda make: (make(6, 11).t(), 0, _index(make, 11, 1, 4), nan)),
    sample("added", lambda make: (make(3, 6), 1, _index(make, 6, 3, 10), make(3, 10), {"reduce": "add"})),
    sample(
        "added in many rows",
        lambda make: (make(70, 33), 1, _index(make, 33, 70, 40), make(40, 70).t(), {"reduce": "add"}),
    ),
    sample(
        "integers added",
        lambda make: (
            integers(make, torch.int64, 3, 6), 1, _index(make, 6, 2, 10), integers(make, torch.int64, 3, 12),
            {"reduce": "add"},
        ),
    ),
    sample(
        "bools added",
        lambda make: (make(2, 9) > 2, 1, _index(make, 9, 2, 12), make(2, 12) > 2, {"reduce": "add"}),
    ),
]  # fmt: skip
SCATTER_ERRORS = [
    error("too small a source", lambda make: (make(4, 8), 1, _index(make, 8, 4, 3), make(4, 2)))
]
SCATTER_ADD = [
    sample(
        "transposed",
        lambda make: (make(6, 3).t(), 1, _index(make, 6, 3, 10), make(3, 10)),
        upstream="transposed",
    ),
    sample(
        "whole rows",
        lambda make: (make(5, 48), 0, _index(make, 5, 12, 1).expand(12, 48), make(12, 48)),
    ),
    sample(
        "within rows", lambda make: (make(3, 3, 70), 2, _index(make, 70, 3, 3, 90), shifted(make, 3, 3, 90))
    ),
    sample("all to one place", lambda make: (make(5), 0, _index(make, 5, 1).expand(70), make(70))),
    sample(
        "counts",
        lambda make: (
            integers(make, torch.int64, 8),
            0,
            _index(make, 8, 50),
            integers(make, torch.int64, 60),
        ),
    ),
    sample("bools", lambda make: (make(2, 9) > 2, 1, _index(make, 9, 2, 12), make(2, 12) > 2)),
]
INDEX_ADD = [
    sample(
        "rows, some twice", lambda make: (make(9, 48), 0, _index(make, 9, 12), make(12, 48), {"alpha": -1.5})
    ),
    sample(
        "int16 columns",
        lambda make: (
            integers(make, torch.int16, 3, 5),
            1,
            _index(make, 5, 8).int(),
            integers(make, torch.int16, 3, 8),
            {"alpha": 3},
        ),
    ),
    sample(
        "one place, from a broadcast index",
        lambda make: (make(5), 0, _index(make, 5, 1).expand(40), make(40), {"alpha": 0.5}),
    ),
]
INDEX_ADD_ERRORS = [error("another width", lambda make: (make(4, 8), 0, _index(make, 4, 3), make(3, 7)))]
INDEX = [
    sample("rows, from the end", lambda make: (make(9, 48), [_index(make, 9, 2, 5, least=-4)])),
    sample(
        "adjacent",
        lambda make: (make(2, 5, 4, 3), [None, _index(make, 5, 2, 1), _index(make, 4, 3, least=-2)]),
    ),
    sample("apart", lambda make: (make(3, 5, 4), [_index(make, 3, 4).int(), None, _index(make, 4, 4)])),
]
INDEX_ERRORS = [error("no common shape", lambda make: (make(4, 8), [_index(make, 4, 2), _index(make, 8, 3)]))]
INDEX_PUT = [
    sample("broadcast values", lambda make: (make(9, 48), [_index(make, 9, 5, least=-4)], make(48))),
    sample("apart", lambda make: (make(3, 5, 4), [_index(make, 3, 3), None, _index(make, 4, 3)], make(3, 5))),
    sample("a long run added", lambda make: (make(5, 4), [_mostly_one(make, 3, 110)], make(110, 4), True)),
    sample(
        "one place, from a broadcast column",
        lambda make: (make(5, 4), [_index(make, 5, 1).expand(40)], make(40, 1), True),
    ),
]
INDEX_PUT_ERRORS = [error("too many values", lambda make: (make(4, 8), [_index(make, 4, 2)], make(3, 8)))]
EMBEDDING = [
    sample("a batch", lambda make: (_index(make, 9, 2, 5), make(13, 48))),
    sample(
        "padded, by int32",
        lambda make: (_index(make, 5, 4, 3).int().t(), make(7, 5).t(), -1),
        upstream="transposed",
    ),
    sample(
        "a frequent token, scaled",
        lambda make: (_mostly_one(make, 5, 110), make(5, 4), {"scale_grad_by_freq": True, "padding_idx": 0}),
    ),
    sample("one token", lambda make: (_index(make, 4, 1)[0], make(4, 3)), upstream="broadcast"),
]
EMBEDDING_ERRORS = [
    error("padding past the end", lambda make: (_index(make, 4, 3), make(4, 8), 4)),
    error("floats as tokens", lambda make: (make(3), make(4, 8))),
    error("a weight of three dims", lambda make: (_index(make, 4, 3), make(4, 2, 2))),
]
NONZERO = [
    sample("special values", lambda make: (with_values(make(7, 9).relu(), ((0, 1), nan), ((0, 2), -0.0)),)),
    sample("several tiles, as a tuple", lambda make: (make(3, 1700) > 3, {"as_tuple": True})),
    sample("five dims, permuted", lambda make: (make(2, 3, 2, 3, 4).relu().permute(4, 2, 0, 3, 1),)),
    sample("none", lambda make: (make(4, 5) * 0,)),
]
