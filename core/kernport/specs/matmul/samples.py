"""Sample calls to the matmul ops."""

from math import inf, nan
from typing import Any

import torch

from kernport.records import MakeTensor
from kernport.specs.sampling import error, sample, shifted, with_values

MM = [
    sample("ragged", lambda make: (make(19, 45), make(45, 23))),
    sample("several tiles", lambda make: (make(200, 72), make(72, 136)), frozen=("mat2",)),
    sample("both transposed", lambda make: (make(40, 24).t(), make(16, 40).t()), upstream="transposed"),
    sample("a long depth", lambda make: (make(4500, 5).t(), make(4500, 7)), frozen=("input", "mat2")),
    sample(
        "sliced, unaligned", lambda make: (make(9, 40)[:, ::2], shifted(make, 20, 8)), upstream="broadcast"
    ),
    sample("large, unaligned", lambda make: (make(257, 65), make(264, 65).t()), frozen=("input", "mat2")),
    sample("a depth of one", lambda make: (make(18, 1), make(1, 1).expand(1, 3))),
    sample(
        "a float32 result", lambda make: (make(8, 32), make(32, 16), torch.float32), frozen=("input", "mat2")
    ),
    sample(
        "special values",
        lambda make: (with_values(make(5, 17), ((1, 16), nan), ((3, 0), inf)), make(17, 6)),
        frozen=("input", "mat2"),
    ),
    sample("no depth", lambda make: (make(3, 0), make(0, 4))),
]
MM_ERRORS = [
    error("depths differ", lambda make: (make(4, 8), make(7, 4))),
    error("a vector", lambda make: (make(4, 8), make(8))),
    error("dtypes differ", lambda make: (make(4, 8), make(8, 4).double())),
]
BMM = [
    sample("ragged", lambda make: (make(3, 17, 9), make(3, 9, 5))),
    sample(
        "several tiles, one matrix broadcast",
        lambda make: (make(2, 40, 136).mT, make(72, 40).t().expand(2, 40, 72)),
        frozen=("input", "mat2"),
    ),
    sample("heads", lambda make: (make(7, 2, 16).transpose(0, 1), make(9, 2, 16).permute(1, 2, 0))),
    sample("a long depth", lambda make: (make(2, 3, 6000), make(2, 6000, 4)), frozen=("input", "mat2")),
]
BMM_ERRORS = [
    error("batches differ", lambda make: (make(2, 4, 8), make(3, 8, 4))),
    error("matrices", lambda make: (make(4, 8), make(8, 4))),
]
ADDMM = [
    sample("a linear layer", lambda make: (make(136), make(200, 24), make(136, 24).t()), frozen=("mat1",)),
    sample(
        "a full bias", lambda make: (make(11, 19).t(), make(19, 9), make(9, 11), {"beta": 0.5, "alpha": -2})
    ),
    sample("a column", lambda make: (make(6, 1), make(6, 16), make(16, 8)), frozen=("mat1", "mat2")),
    sample(
        "one value, a long depth",
        lambda make: (make(), make(3, 4500), make(4500, 9), {"alpha": 0.25}),
        frozen=("mat1", "mat2"),
    ),
    sample("an unread NaN", lambda make: (make(4, 8) * nan, make(4, 8), make(8, 8), {"beta": 0})),
]
ADDMM_ERRORS = [
    error("a bias of another width", lambda make: (make(5), make(4, 8), make(8, 4))),
    error("a bias of three dims", lambda make: (make(1, 4, 4), make(4, 8), make(8, 4))),
]
MV = [
    sample("ragged", lambda make: (make(37, 21), make(21))),
    sample("transposed, a strided vector", lambda make: (make(24, 136).t(), make(48)[::2])),
    sample("a long depth", lambda make: (make(2, 16400), make(16400)), frozen=("input", "vec")),
    sample("sliced", lambda make: (make(9, 20)[::2, ::2], make(1).expand(10)), upstream="broadcast"),
]
MV_ERRORS = [
    error("depths differ", lambda make: (make(4, 8), make(7))),
    error("two matrices", lambda make: (make(4, 8), make(8, 1))),
]


def _scaled(make: MakeTensor, a: Any, b: Any, *shapes: tuple[int, ...], **keywords: Any) -> tuple[Any, ...]:
    """With scales of these shapes."""
    return a, b, *(make(*shape).float().abs() / 8 + 0.1 for shape in shapes), keywords


SCALED_MM = [
    sample(
        "one scale each",
        lambda make: _scaled(make, make(16, 48), make(32, 48).t(), (), (), out_dtype=torch.float32),
    ),
    sample(
        "a scale for each row, a bias",
        lambda make: _scaled(
            make,
            make(200, 160),
            make(144, 160).t(),
            (200, 1),
            (1, 144),
            bias=make(144).bfloat16(),
            out_dtype=torch.bfloat16,
        ),
    ),
    sample(
        "ragged, row-major, mixed scales",
        lambda make: _scaled(make, make(7, 37), make(37, 9), (7, 1), (1,), out_dtype=torch.bfloat16),
    ),
    sample(
        "a long depth, fast sums",
        lambda make: _scaled(
            make, make(3, 4608), make(16, 4608).t(), (), (), out_dtype=torch.bfloat16, use_fast_accum=True
        ),
    ),
    sample(
        "an fp8 result",
        lambda make: _scaled(make, make(5, 32), make(16, 32).t(), (), (), out_dtype=make().dtype),
    ),
]
SCALED_MM_ERRORS = [
    error("depths differ", lambda make: _scaled(make, make(4, 16), make(32, 16), (), (), bias=None)),
    error(
        "scales for blocks", lambda make: _scaled(make, make(4, 32), make(32, 16), (4, 2), (2, 16), bias=None)
    ),
    error("no fp8", lambda make: _scaled(make, make(4, 16).half(), make(16, 16).half(), (), (), bias=None)),
]
