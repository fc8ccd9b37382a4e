"""The inputs on which every backend's rotations are checked. The halves of `cos` and `sin` differ."""

import torch

from kernport.records import MakeTensor
from kernport.specs.sampling import error, sample, shifted


def _tables(make: MakeTensor, *shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    angles = make(*shape)
    return angles.cos(), angles.sin()


def _projected(make: MakeTensor, size: int, *table: int) -> tuple[torch.Tensor, ...]:
    """q and k as views of one fused projection."""
    q, k, _ = make(2, 7, 10, size).transpose(1, 2).split([6, 2, 2], 1)
    return q, k, *_tables(make, *table, 7, size)


SAMPLES = (
    sample("contiguous", lambda make: (make(2, 3, 19, 64), make(2, 3, 19, 64), *_tables(make, 1, 19, 64))),
    sample("no tokens", lambda make: (make(2, 3, 0, 8), make(2, 1, 0, 8), *_tables(make, 2, 0, 8))),
    sample("one token", lambda make: (make(3, 14, 1, 128), make(3, 2, 1, 128), *_tables(make, 3, 1, 128))),
    sample("grouped heads, own positions", lambda make: _projected(make, 32, 2)),
    sample("tables without a batch", lambda make: _projected(make, 80), upstream="broadcast"),
    sample("odd half", lambda make: _projected(make, 6, 1), upstream="strided"),
    sample("one pair", lambda make: _projected(make, 2, 2)),
    sample("large head", lambda make: (make(1, 1, 2, 5000), make(1, 1, 2, 5000), *_tables(make, 2, 5000))),
    sample("strided", lambda make: (make(1, 2, 16, 5).mT, shifted(make, 1, 1, 5, 16), *_tables(make, 5, 16))),
    sample(
        "float32 tables",
        lambda make: (make(1, 2, 5, 16), make(1, 1, 5, 16), make(5, 16).float(), make(16, 5).float().t()),
    ),
)

ERROR_SAMPLES = (
    error("odd head", lambda make: (make(1, 2, 5, 7), make(1, 2, 5, 7), *_tables(make, 5, 7))),
    error("half tables", lambda make: (make(1, 2, 5, 8), make(1, 2, 5, 8), *_tables(make, 5, 4))),
    error("other batch", lambda make: (make(3, 2, 5, 8), make(3, 2, 5, 8), *_tables(make, 2, 5, 8))),
    error("other tokens", lambda make: (make(1, 2, 5, 8), make(1, 2, 4, 8), *_tables(make, 5, 8))),
    error("no heads", lambda make: (make(1, 5, 8), make(1, 5, 8), *_tables(make, 5, 8))),
)


def _partly(make: MakeTensor, size: int, width: int, **keywords: object) -> tuple[object, ...]:
    return *_projected(make, size, 2)[:2], *_tables(make, 2, 7, width), keywords


ROTARY_SAMPLES = (
    sample("partial", lambda make: _partly(make, 80, 16)),
    sample("per pair", lambda make: _partly(make, 32, 16, per_pair=True), upstream="broadcast"),
    sample("interleaved", lambda make: _partly(make, 15, 6, pairs="interleaved"), upstream="strided"),
    sample(
        "contiguous", lambda make: _partly(make, 64, 16, pairs="interleaved", per_pair=True, contiguous=True)
    ),
    sample("deinterleaved", lambda make: _partly(make, 24, 24, pairs="deinterleaved")),
    sample("no keys", lambda make: (make(1, 3, 5, 8), None, *_tables(make, 5, 2))),
    sample("no tokens", lambda make: (make(2, 3, 0, 8), make(2, 1, 0, 8), *_tables(make, 2, 0, 4))),
    sample(
        "large head",
        lambda make: (
            make(1, 1, 2, 9000),
            make(1, 1, 2, 9000),
            *_tables(make, 2, 2100),
            {"pairs": "interleaved"},
        ),
    ),
)

ROTARY_ERROR_SAMPLES = (
    error("odd tables", lambda make: _partly(make, 8, 3)),
    error("wide tables", lambda make: _partly(make, 8, 6, per_pair=True)),
    error("unknown pairs", lambda make: _partly(make, 8, 8, pairs="thirds")),
)


def _normed(make: MakeTensor, size: int, *table: int) -> tuple[torch.Tensor, ...]:
    q, _, cos, sin = _projected(make, size, *table)
    return q, make(size), cos, sin


NORMED_SAMPLES = (
    sample("contiguous", lambda make: (make(2, 3, 19, 64), make(64), *_tables(make, 1, 19, 64))),
    sample("own positions", lambda make: (*_normed(make, 32, 2), 1e-5, {"weight_offset": 1.0})),
    sample("a frozen weight", lambda make: _normed(make, 80), frozen=("weight",), upstream="broadcast"),
    sample("odd half", lambda make: _normed(make, 6, 1), upstream="strided"),
    sample(
        "float32 weight and tables",
        lambda make: (make(1, 9, 1, 128), make(128).float(), *(x.float() for x in _tables(make, 1, 128))),
    ),
    sample("strided", lambda make: (make(1, 2, 16, 5).mT, make(32)[::2], *_tables(make, 5, 16))),
    sample("no tokens", lambda make: (make(2, 3, 0, 8), make(8), *_tables(make, 2, 0, 8))),
)

NORMED_ERROR_SAMPLES = (
    error("a weight for all heads", lambda make: (make(1, 2, 3, 8), make(16), *_tables(make, 3, 8))),
    error("narrow tables", lambda make: (make(1, 2, 3, 8), make(8), *_tables(make, 3, 4))),
)
