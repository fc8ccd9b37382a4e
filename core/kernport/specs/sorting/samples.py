import math

import torch

from kernport.records import MakeTensor
from kernport.specs.sampling import error, integers, sample, shifted, with_values

_SPECIAL = (math.nan, 0.0, -math.inf, -0.0, math.inf, -math.nan, 0.0, 1e-40, -1e-40, -0.0, math.inf)


def _special(make: MakeTensor, width: int) -> torch.Tensor:
    places = [((..., at * (width // len(_SPECIAL))), value) for at, value in enumerate(_SPECIAL)]
    return with_values(make(2, width), *places)


def _extremes(make: MakeTensor, dtype: torch.dtype, width: int) -> torch.Tensor:
    """The limits of the dtype must not be mistaken for a tile's padding."""
    limits = torch.iinfo(dtype)
    places = (1, limits.max), (2, limits.min), (-2, limits.min), (-1, limits.max)
    return with_values(integers(make, dtype, width), *places)


SORT = [
    sample("no rows", lambda make: (make(0, 8),)),
    sample("0-d", lambda make: (make(), 0)),
    sample("short rows", lambda make: (make(5, 13),), upstream="broadcast"),
    sample("special values", lambda make: (_special(make, 22),)),
    sample("special values, descending", lambda make: (_special(make, 22), -1, True)),
    sample("middle dim", lambda make: (make(2, 7, 3), 1, True), upstream="transposed"),
    sample("strided", lambda make: (make(12, 6).t()[::2, 1::2],), upstream="strided"),
    sample("several tiles, with ties", lambda make: (shifted(make, 1100).round(), 0, True)),
    sample("int64", lambda make: (_extremes(make, torch.int64, 1100), {"stable": True})),
    sample("int16", lambda make: (_extremes(make, torch.int16, 4100), 0, True)),
    sample("int32", lambda make: (_extremes(make, torch.int32, 9), 0, True)),
    sample("uint8", lambda make: (_extremes(make, torch.uint8, 9),)),
    sample("bools", lambda make: (make(2, 9) > 0,)),
]
SORT_ERRORS = [
    error("dim out of range", lambda make: (make(2, 3), 2)),
    error("a list", lambda make: ([1.0],)),
]

TOPK = [
    sample("no elements kept", lambda make: (make(2, 8), 0)),
    sample("0-d", lambda make: (make(), 1)),
    sample("a router", lambda make: (make(5, 16), 2), upstream="broadcast"),
    sample("all, the smallest first", lambda make: (_special(make, 11), 11, -1, False)),
    sample("middle dim", lambda make: (make(2, 7, 3), 3, 1, {"sorted": False}), upstream="transposed"),
    sample("few of many, with ties", lambda make: (shifted(make, 2, 1030).round(), 3)),
    sample("few of many, special values", lambda make: (_special(make, 600).t(), 5, 0), upstream="strided"),
    sample("many of many", lambda make: (make(1100), 600)),
    sample("many of a long row, with ties", lambda make: (shifted(make, 8200).round(), 300)),
    sample("int64", lambda make: (_extremes(make, torch.int64, 600), 4, 0, False)),
    sample("int8", lambda make: (_extremes(make, torch.int8, 600), 3)),
    sample("most of the bytes", lambda make: (_extremes(make, torch.uint8, 1100), 700)),
]
TOPK_ERRORS = [
    error("k above the width", lambda make: (make(2, 3), 4)),
    error("negative k", lambda make: (make(2, 3), -1)),
    error("dim out of range", lambda make: (make(2, 3), 1, 2)),
    error("bools", lambda make: (make(2, 3) > 0, 1)),
]
