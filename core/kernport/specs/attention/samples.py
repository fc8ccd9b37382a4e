"""The inputs on which every backend's attention is checked."""

import math
from typing import Any

import torch
from torch import Tensor

from kernport.records import MakeTensor
from kernport.specs.common import another_like
from kernport.specs.sampling import error, sample, shifted, with_values


def example(
    query: Tensor, dim: int, causal: bool = False, shared_heads: int = 0, keys: int = 0, window: int = 0
) -> tuple[Any, ...]:
    """With a `window`, a bool mask makes it sliding-window attention over that many keys."""
    *batch, n_queries, width = query.shape
    shape = *batch[:-1], *([shared_heads] if shared_heads else batch[-1:]), keys or n_queries, width
    mask = query.new_ones(n_queries, shape[-2], dtype=torch.bool).tril().triu(1 - window) if window else None
    keywords = {"is_causal": causal, "enable_gqa": bool(shared_heads)}
    return query, another_like(query, *shape), another_like(query, *shape), mask, keywords


def _inputs(
    make: MakeTensor, query: tuple[int, ...], key: tuple[int, ...], width: int = 0
) -> tuple[Tensor, ...]:
    """Their scores have unit variance, as a model's have."""
    return make(*query) / 2, make(*key) / 2, make(*key[:-1], width or key[-1])


def _projected(make: MakeTensor) -> tuple[Any, ...]:
    query, key, value = (make(1, 40, 8, 24) / 2).transpose(1, 2).split([4, 2, 2], 1)
    return query, key, value, {"is_causal": True, "enable_gqa": True}


def _band(make: MakeTensor) -> Tensor:
    """A banded mask, with one fully masked row."""
    return with_values(make(70, 272).new_ones(70, 272, dtype=torch.bool).tril(200).triu(135), (3, False))


SAMPLES = [
    sample("causal", lambda make: (*_inputs(make, (1, 1, 150, 16), (1, 1, 170, 16)), {"is_causal": True})),
    sample("heads of a fused projection", _projected, upstream="transposed"),
    sample("wide values", lambda make: (*_inputs(make, (19, 40), (70, 40), 256), {"scale": -0.1})),
    sample("narrow odd values", lambda make: (*_inputs(make, (70, 24), (70, 24), 5), {"is_causal": True})),
    sample("band", lambda make: (*_inputs(make, (1, 2, 70, 16), (1, 2, 272, 16)), _band(make))),
    sample(
        "bias",
        lambda make: (*_inputs(make, (2, 9, 16), (2, 35, 16)), with_values(make(9, 35) / 2, (2, -math.inf))),
        upstream="broadcast",
    ),
    sample(
        "decoding",
        lambda make: (
            *_inputs(make, (1, 3, 1, 32), (1, 1, 300, 32)),
            make(1, 1, 1, 300) > -2,
            {"enable_gqa": True},
        ),
        frozen=("key", "value"),
    ),
    sample(
        "broadcast and misaligned",
        lambda make: (shifted(make, 2, 1, 5, 7), make(7, 11).t() / 4, make(2, 11, 3)),
        frozen=("query",),
    ),
    sample("no keys", lambda make: _inputs(make, (1, 2, 3, 16), (1, 2, 0, 16))),
]

ERROR_SAMPLES = [
    error("narrower keys", lambda make: (make(2, 3, 8), make(2, 5, 4), make(2, 5, 8))),
    error("fewer values", lambda make: (make(1, 2, 3, 8), make(1, 2, 5, 8), make(1, 2, 4, 8))),
    error("fewer heads", lambda make: _inputs(make, (4, 3, 8), (2, 5, 8))),
    error("uneven groups", lambda make: (*_inputs(make, (4, 3, 8), (3, 5, 8)), {"enable_gqa": True})),
    error("groups without heads", lambda make: (*_inputs(make, (3, 8), (5, 8)), {"enable_gqa": True})),
    error("short mask", lambda make: (*_inputs(make, (2, 3, 8), (2, 5, 8)), make(3, 4))),
    error("integer mask", lambda make: (*_inputs(make, (2, 3, 8), (2, 5, 8)), make(3, 5).long())),
    error("other dtype", lambda make: (make(3, 8), make(5, 8).double(), make(5, 8))),
    error("a vector", lambda make: (make(8), make(5, 8), make(5, 8))),
]
