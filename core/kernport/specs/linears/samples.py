"""Samples for linears and gated_mlp, and the calls that benchmarks time."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from kernport.records import MakeTensor
from kernport.specs.common import another_like
from kernport.specs.sampling import error, sample, shifted

Shapes = Sequence[tuple[int, int]]


def _scaled(make: MakeTensor, rows: int, columns: int) -> Tensor:
    return make(rows, columns) / (2 * math.sqrt(max(1, columns)))


def _adapters(make: Callable[[int, int], Tensor], shapes: Shapes, ranks: Sequence[int]) -> dict[str, Any]:
    """A rank of 0 is no adapter."""
    pairs = list(zip(shapes, ranks, strict=False))
    return {
        "lora_a": [make(rank, columns) if rank else None for (_, columns), rank in pairs],
        "lora_b": [make(rows, rank) if rank else None for (rows, _), rank in pairs],
        "lora_scale": 1.5,
    } if any(ranks) else {}  # fmt: skip


def projections(
    make: MakeTensor, x: Tensor, *features: int, ranks: Sequence[int] = (), biases: bool = False
) -> tuple[Any, ...]:
    shapes, scaled = [(count, x.shape[-1]) for count in features], partial(_scaled, make)
    others = {"biases": [make(count) for count in features]} if biases else {}
    return x, [scaled(*shape) for shape in shapes], others | _adapters(scaled, shapes, ranks)


def mlp(
    make: MakeTensor, x: Tensor, width: int, activation: str = "silu", ranks: Sequence[int] = (),
    biases: bool = False,
) -> tuple[Any, ...]:  # fmt: skip
    shapes, scaled = [(width, x.shape[-1])] * 2 + [(x.shape[-1], width)], partial(_scaled, make)
    others = {"biases": [make(rows) for rows, _ in shapes]} if biases else {}
    return x, *[scaled(*shape) for shape in shapes], activation, others | _adapters(scaled, shapes, ranks)


def _after_dropout(make: MakeTensor) -> tuple[Any, ...]:
    x, weights, adapters = projections(make, make(2, 70, 32), 40, 16, ranks=(8, 16))
    return x, weights, {"lora_rows": [make(2, 70, 8).float(), make(2, 70, 16)], "lora_b": adapters["lora_b"]}


def _with_float32_adapters(*arguments: Any) -> tuple[Any, ...]:
    *others, keywords = arguments
    return *others, keywords | {
        name: [each.float() for each in keywords[name]] for name in ("lora_a", "lora_b")
    }


_BASES = "gate_weight", "up_weight", "down_weight"

LINEARS = [
    sample("q, k and v", lambda make: projections(make, make(2, 130, 72), 264, 24, 24, biases=True)),
    sample(
        "float32 adapters on frozen weights",
        lambda make: _with_float32_adapters(*projections(make, make(250, 264), 72, 16, 16, ranks=(16, 8, 8))),
        frozen=("weights",),
    ),
    sample(
        "adapters on some, and a frozen input",
        lambda make: projections(make, make(129, 16), 264, 8, 40, ranks=(72, 0, 8), biases=True),
        frozen=("input",),
        upstream="broadcast",
    ),
    sample("rows after a dropout", _after_dropout, frozen=("weights",)),
    sample(
        "strided and misaligned",
        lambda make: projections(make, shifted(make, 3, 19, 5).mT, 7, 1, ranks=(3, 1)),
        upstream="transposed",
    ),
    sample("a vector and a transposed weight", lambda make: (make(8), [make(8, 5).T])),
    sample("no tokens", lambda make: projections(make, make(0, 8), 8, ranks=(2,))),
]
LINEARS_ERRORS = [
    error("four layers", lambda make: projections(make, make(2, 8), 8, 8, 8, 8)),
    error("another width", lambda make: (make(2, 8), [make(4, 7)])),
    error("another dtype", lambda make: (make(2, 8), [make(4, 8).double()])),
    error("half an adapter", lambda make: (make(2, 8), [make(4, 8)], {"lora_a": [make(2, 8)]})),
]
GATED_MLP = [
    sample("several tiles", lambda make: mlp(make, make(2, 130, 72), 264)),
    sample(
        "float32 adapters on frozen weights",
        lambda make: _with_float32_adapters(*mlp(make, make(130, 40), 136, "gelu_tanh", ranks=(16, 8, 72))),
        frozen=_BASES,
    ),
    sample(
        "an adapter on one, and a frozen input",
        lambda make: mlp(make, make(9, 16), 24, "gelu", ranks=(0, 8, 0)),
        frozen=("input", "down_weight"),
        upstream="broadcast",
    ),
    sample("biases", lambda make: mlp(make, make(17, 16), 40, "quick_gelu", biases=True)),
    sample(
        "strided and misaligned",
        lambda make: mlp(make, shifted(make, 3, 19, 5).mT, 7, ranks=(3, 1, 2)),
        upstream="transposed",
    ),
    sample("no tokens", lambda make: mlp(make, make(0, 8), 8)),
]
GATED_MLP_ERRORS = [
    error("gate and up differ", lambda make: (make(2, 8), make(4, 8), make(6, 8), make(8, 4))),
    error("another width", lambda make: (make(2, 8), make(4, 8), make(4, 8), make(8, 6))),
    error("unknown activation", lambda make: mlp(make, make(2, 8), 4, "tanh")),
]


def _layers(x: Tensor, shapes: Shapes, rank: int) -> tuple[list[Tensor], dict[str, Any]]:
    """Under LoRA the weights are frozen."""

    def make(rows: int, columns: int) -> Tensor:
        return another_like(x, rows, columns, scale=max(1, columns) ** -0.5)

    weights = [make(*shape).requires_grad_(x.requires_grad and not rank) for shape in shapes]
    return weights, _adapters(make, shapes, [rank] * len(shapes))


def linears_example(x: Tensor, dim: int, rank: int = 0) -> tuple[Any, ...]:
    """The projections of an attention with four queries to a key."""
    hidden = x.shape[-1]
    return x, *_layers(x, [(hidden, hidden), *[(max(1, hidden // 4), hidden)] * 2], rank)


def gated_mlp_example(x: Tensor, dim: int, width: int = 256, rank: int = 0) -> tuple[Any, ...]:
    weights, adapters = _layers(x, [(width, x.shape[-1])] * 2 + [(x.shape[-1], width)], rank)
    return x, *weights, adapters
