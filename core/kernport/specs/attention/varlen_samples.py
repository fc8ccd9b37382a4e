"""The inputs on which every backend's varlen_attention is checked."""

import math
import random
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from kernport.records import MakeTensor
from kernport.specs.common import another_like
from kernport.specs.sampling import error, sample, shifted, with_values


def example(
    query: Tensor, dim: int, shared_heads: int = 0, shortest: int = 16, longest: int = 64
) -> tuple[Any, ...]:
    """Causal, over documents of random lengths."""
    query = (
        query.unflatten(1, (-1, math.gcd(query.shape[1], 128))) if query.dim() == 2 else query.flatten(0, -3)
    )
    (n_tokens, heads, width), bounds, draw = query.shape, [0], random.Random(0)
    while bounds[-1] < n_tokens:
        bounds.append(min(n_tokens, bounds[-1] + draw.randint(shortest, longest)))
    key, value = (another_like(query, n_tokens, shared_heads or heads, width) for _ in range(2))
    return query, key, value, query.new_tensor(bounds, dtype=torch.int32), {"is_causal": True}


def _bounds(make: MakeTensor, *lengths: int) -> Tensor:
    return make().new_tensor([0, *accumulate(lengths)], dtype=torch.int32)


def packed(
    make: MakeTensor, *lengths: int, heads: int = 1, kv_heads: int = 1, width: int = 16, spare: int = 0
) -> tuple[Tensor, ...]:
    """Their scores have unit variance, as a model's have. `spare` tokens are in no sequence."""
    n = sum(lengths) + spare
    query, key, value = make(n, heads, width) / 2, make(n, kv_heads, width) / 2, make(n, kv_heads, width)
    return query, key, value, _bounds(make, *lengths)


def _projected(make: MakeTensor) -> tuple[Any, ...]:
    query, key, value = (make(40, 8, 24) / 2).split([4, 2, 2], 1)
    return query, key, value, _bounds(make, 40).long(), {"is_causal": True, "sinks": make(4).float()}


def _padded(make: MakeTensor) -> tuple[Any, ...]:
    """On the right, on the left, with holes, and throughout."""
    hidden = slice(66, 75), slice(75, 142), slice(150, 160, 3), slice(165, None)
    mask = with_values(make(170).new_ones(170, dtype=torch.bool), *((each, False) for each in hidden))
    return *packed(make, 75, 70, 20, 5), {"is_causal": True, "key_mask": mask}


def _crossed(make: MakeTensor) -> tuple[Any, ...]:
    bounds = _bounds(make, 3, 70, 2, 0), _bounds(make, 90, 20, 0, 4)
    return make(77, 1, 40) / 2, make(117, 1, 40) / 2, make(117, 1, 5), *bounds, {"is_causal": True}


def _capped(make: MakeTensor) -> tuple[Any, ...]:
    keywords = {"softcap": 1.5, "scale": -0.3, "sinks": with_values(make(4)[::2], (0, -math.inf))}
    return *packed(make, 9, 35, heads=2, kv_heads=2, spare=3), keywords


SAMPLES = [
    sample("causal", lambda make: (*packed(make, 1, 0, 150, 2, 64, 0), {"is_causal": True})),
    sample("heads of a fused projection", _projected, upstream="transposed"),
    sample("sliding", lambda make: (*packed(make, 230, 5), {"is_causal": True, "window": 140})),
    sample("both ways", lambda make: (*packed(make, 7, 100), {"window": 20}), frozen=("key",)),
    sample("padded", _padded),
    sample("other keys", _crossed),
    sample("capped", _capped, upstream="broadcast"),
    sample("wide heads", lambda make: (*packed(make, 20, 17, width=256), {"scale": 0.06, "softcap": 30.0})),
    sample(
        "misaligned",
        lambda make: (shifted(make, 9, 1, 7), make(7, 1, 9).permute(2, 1, 0) / 4, *packed(make, 4, 5)[2:]),
        frozen=("query",),
    ),
    sample("no tokens", lambda make: packed(make, 0, 0)),
]

ERROR_SAMPLES = [
    error("a batch", lambda make: (*[make(1, 5, 2, 8)] * 3, _bounds(make, 5))),
    error("uneven groups", lambda make: packed(make, 5, heads=4, kv_heads=3)),
    error("more keys", lambda make: (make(4, 1, 16), *packed(make, 5)[1:])),
    error("float lengths", lambda make: (*packed(make, 5)[:3], make(2))),
    error("a list of lengths", lambda make: (*packed(make, 5)[:3], [0, 5])),
    error("no window", lambda make: (*packed(make, 5), {"window": 0})),
    error("no cap", lambda make: (*packed(make, 5), {"softcap": 0.0})),
    error("few sinks", lambda make: (*packed(make, 5, heads=2), {"sinks": make(1)})),
    error("additive mask", lambda make: (*packed(make, 5), {"key_mask": make(5)})),
]
