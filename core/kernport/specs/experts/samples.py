"""Samples for grouped_mm and moe_experts, and the call that benchmarks time."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from kernport.records import MakeTensor
from kernport.specs.sampling import Arguments, error, sample, shifted

GPT_OSS: dict[str, Any] = {"alpha": 1.702, "limit": 7.0, "up_offset": 1.0, "interleaved": True}


def _ends(make: MakeTensor, *sizes: int) -> Tensor:
    return torch.tensor([*accumulate(sizes)], dtype=torch.int32, device=make().device)


GROUPED_MM = [
    sample("ragged rows", lambda make: (make(200, 72), make(4, 40, 72).mT, _ends(make, 3, 0, 150, 47))),
    sample("rows in no group", lambda make: (make(70, 64), make(3, 64, 136), _ends(make, 0, 33, 5))),
    sample("a long group", lambda make: (make(300, 136), make(2, 264, 136).mT, _ends(make, 290, 10))),
    sample("ragged columns", lambda make: (make(3, 19, 33), make(33, 50), _ends(make, 17, 0, 30))),
    sample("ragged K", lambda make: (make(150, 24).mT, make(150, 40), _ends(make, 130, 0, 13))),
    sample("one of each", lambda make: (make(1, 1), make(1, 1, 1), _ends(make, 1))),
    sample(
        "strided and misaligned",
        lambda make: (shifted(make, 21, 35), make(2, 35, 34)[..., ::2], _ends(make, 9, 0, 12, 0)[::2]),
        upstream="transposed",
    ),
    sample(
        "one frozen matrix for all",
        lambda make: (make(40, 32), make(32, 16).expand(9, -1, -1), _ends(make, *range(9))),
        frozen=("mat2",),
        upstream="broadcast",
    ),
    sample("no rows", lambda make: (make(0, 8), make(2, 8, 8), _ends(make, 0, 0))),
]

GROUPED_MM_ERRORS = [
    error("no offsets", lambda make: (make(4, 8), make(2, 8, 8))),
    error("offsets for two stacks", lambda make: (make(2, 4, 8), make(2, 8, 8), _ends(make, 2, 2))),
    error("int64 offsets", lambda make: (make(4, 8), make(2, 8, 8), _ends(make, 2, 2).long())),
    error("too few offsets", lambda make: (make(4, 8), make(2, 8, 8), _ends(make, 4))),
    error("another K", lambda make: (make(4, 8), make(2, 7, 8), _ends(make, 2, 2))),
    error("a bias", lambda make: (make(4, 8), make(2, 8, 8), _ends(make, 2, 2), make(8))),
]


def _scattered(pairs: Tensor, experts: int) -> Tensor:
    """Uneven, and with none for some experts."""
    return pairs * pairs * 7 // 3 % experts


def layer(
    tokens: int, hidden: int, width: int, experts: int, top_k: int,
    *, route: Callable[[Tensor, int], Tensor] = _scattered, biases: bool = False, transposed: bool = False,
    gain: float = 1.0, **options: Any,
) -> Arguments:  # fmt: skip
    """`route` gives the experts of the numbered pairs."""

    def arguments(make: MakeTensor) -> tuple[Any, ...]:
        def weight(rows: int, columns: int, scale: float) -> Tensor:
            values = make(experts, columns, rows).mT if transposed else make(experts, rows, columns)
            return values.mul(scale / columns**0.5)

        pairs = torch.arange(tokens * top_k, device=make().device).view(tokens, top_k)
        named = (
            {"gate_up_bias": make(experts, 2 * width), "down_bias": make(experts, hidden)} if biases else {}
        )
        weights = weight(2 * width, hidden, gain), weight(hidden, width, 1)
        return (
            make(tokens, hidden),
            *weights,
            route(pairs, experts),
            make(tokens, top_k).sigmoid(),
            named | options,
        )

    return arguments


def _changed(arguments: Arguments, **changes: Callable[[Tensor], Any]) -> Arguments:
    names = "input", "gate_up", "down", "index", "weight", "options"
    return lambda make: tuple(
        changes[name](value) if name in changes else value
        for name, value in zip(names, arguments(make), strict=True)
    )


def _with_gaps(tensor: Tensor) -> Tensor:
    return torch.stack([tensor, tensor], -1)[..., 0]


_WEIGHTS = "gate_up_weight", "down_weight"
_ALL = "input", *_WEIGHTS, "expert_weight", "gate_up_bias", "down_bias"
_SMALL = layer(9, 16, 8, 3, 2)

MOE = [
    sample("uneven groups", layer(37, 72, 40, 5, 2)),
    sample("one expert for all, twice", layer(70, 32, 136, 3, 2, route=lambda pairs, _: pairs * 0 + 1)),
    sample("gpt-oss", layer(21, 40, 24, 4, 3, biases=True, transposed=True, gain=5.0, **GPT_OSS)),
    sample("odd sizes", layer(11, 19, 21, 3, 1, activation="gelu_tanh"), upstream="transposed"),
    sample(
        "another rank's experts",
        layer(13, 24, 16, 2, 4, route=lambda pairs, experts: (pairs % 5).clamp(max=experts), biases=True),
    ),
    sample("frozen experts", layer(17, 32, 16, 3, 2, activation="gelu", limit=1.0), frozen=_WEIGHTS),
    sample("only down trains", layer(17, 16, 16, 3, 2), frozen=("input", "gate_up_weight", "expert_weight")),
    sample(
        "strided, with float32 routing weights",
        _changed(
            layer(10, 24, 12, 3, 2, transposed=True),
            input=_with_gaps,
            index=lambda index: _with_gaps(index.int()),
            weight=lambda weight: _with_gaps(weight.float()),
        ),
        upstream="broadcast",
    ),
    sample("one token", layer(1, 16, 8, 4, 2)),
    sample("no tokens", layer(0, 16, 8, 2, 2)),
    sample("decoding", layer(1, 264, 20, 4, 3, route=lambda pairs, _: 2 * pairs, biases=True), frozen=_ALL),
    sample("decoding a batch", layer(9, 136, 40, 6, 2, biases=True, **GPT_OSS), frozen=_ALL),
    sample("prefill", layer(40, 32, 24, 2, 2), frozen=_ALL),
]

MOE_ERRORS = [
    error("float indices", _changed(_SMALL, index=Tensor.float)),
    error("a batch dim", _changed(_SMALL, input=lambda x: x[None])),
    error("too few routing weights", _changed(_SMALL, weight=lambda weight: weight[:, :1])),
    error("a transposed weight", _changed(_SMALL, down=lambda down: down.mT)),
    error("too few experts", _changed(_SMALL, gate_up=lambda gate_up: gate_up[1:])),
    error("two dtypes", _changed(_SMALL, down=Tensor.double)),
    error("an unknown activation", layer(9, 16, 8, 3, 2, activation="relu")),
    error("a negative limit", layer(9, 16, 8, 3, 2, limit=-1.0)),
]


def moe_example(
    input: Tensor, dim: int, width: int = 0, experts: int = 8, top_k: int = 2, skewed: bool = False,
    gpt_oss: bool = False,
) -> tuple[Any, ...]:  # fmt: skip
    """With a `skewed` routing, a tenth of the experts get half of the pairs."""
    hidden, trains = input.shape[-1], input.requires_grad
    x, width = input.detach().flatten(0, -2).requires_grad_(trains), width or hidden // 2

    def leaf(*shape: int) -> Tensor:
        return x.new_empty(experts, *shape).normal_(std=max(hidden, 1) ** -0.5).requires_grad_(trains)

    scores, n_popular = torch.rand(len(x), experts, device=x.device), max(1, experts // 10)
    if skewed:  # half of each token's experts are drawn from the popular ones
        popular = scores[:, :n_popular]
        scores[:, :n_popular] = torch.where(popular.argsort(1) < top_k // 2, popular + 1, -1)
    weight, index = scores.topk(top_k)
    routing = index, weight.softmax(1).to(x.dtype).requires_grad_(trains)
    if not gpt_oss:
        return x, leaf(2 * width, hidden), leaf(hidden, width), *routing
    options = {"gate_up_bias": leaf(2 * width), "down_bias": leaf(hidden), **GPT_OSS}
    return x, leaf(hidden, 2 * width).mT, leaf(width, hidden).mT, *routing, options
