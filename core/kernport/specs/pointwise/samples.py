"""Few samples for each pointwise op, since they share one engine, and many for the ops that try that."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kernport.records import MakeTensor, Sample
from kernport.specs.images import channels_last
from kernport.specs.sampling import error, integers, sample, shifted

_SPECIAL = (0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, math.inf, -math.inf, math.nan)
_SHAPES = (5, 67), (67,), (5, 1)


def _nonzero_integers(make: MakeTensor, dtype: torch.dtype, *shape: int) -> Tensor:
    values = integers(make, dtype, *shape)
    return values + (values == 0)


def _special_values(make: MakeTensor, count: int) -> list[Tensor]:
    """Every combination of them."""
    return [make().new_tensor(_SPECIAL).view(-1, *[1] * at) for at in range(count)]


def samples_for(
    names: Sequence[str], dtypes: Sequence[torch.dtype], variants: Sequence[Mapping[str, Any]],
    frozen: Sequence[str],
) -> list[Sample]:  # fmt: skip
    """For an op whose first arguments are tensors of these names. A variant has the others."""
    shapes, found = _SHAPES[: len(names)], []

    def add(name: str, tensors: Any, keywords: Mapping[str, Any], frozen: Sequence[str]) -> None:
        label = ", ".join([name, *(f"{key}={value}" for key, value in keywords.items())])
        found.append(sample(label, lambda make: (*tensors(make), dict(keywords)), frozen=tuple(frozen)))

    if dtypes[0].is_floating_point:
        for keywords in variants:
            add("broadcast", lambda make: [make(*shape) for shape in shapes], keywords, frozen)
        add("special values", lambda make: _special_values(make, len(names)), variants[0], names)
    if torch.int32 in dtypes:
        whole = [each for each in variants if not any(isinstance(value, float) for value in each.values())]
        for keywords in whole[:1] if len(names) == 1 else whole:
            add(
                "int32",
                lambda make: [_nonzero_integers(make, torch.int32, *s) for s in shapes],
                keywords,
                names,
            )
    return found


def _lists(make: MakeTensor, count: int) -> list[list[Tensor]]:
    shapes = [(8 * size,) for size in range(1, 19)] + [(3, 5), (7,), (2, 1100)]
    return [[*(make(*shape) for shape in shapes), make(6, 9).t(), shifted(make, 16)] for _ in range(count)]


LAYOUTS = [
    sample("no elements", lambda make: (make(0, 8), make(8))),
    sample("0-d", lambda make: (make(), make())),
    sample("odd count", lambda make: (make(5, 1027), make(5, 1027)), upstream="broadcast"),
    sample("odd slice", lambda make: (make(3, 512)[:, :301], make(3, 512)[:, 16:317]), upstream="strided"),
    sample("storage offset", lambda make: (shifted(make, 3, 640), make(3, 640))),
    sample("transposed", lambda make: (make(2, 48, 70), make(70, 2, 48).permute(1, 2, 0))),
    sample("channels last", lambda make: (channels_last(make, 2, 16, 6, 5), make(16, 1, 1))),
    sample("nine axes", lambda make: (make(*[2] * 9), make(*[2] * 9).permute(*range(8, -1, -1)))),
    sample("a number", lambda make: (make(4, 33), -0.75)),
    sample("mixed dtypes", lambda make: (integers(make, torch.int64, 4, 33), make(33)), frozen=("other",)),
    sample("bytes", lambda make: (integers(make, torch.uint8, 300), integers(make, torch.int8, 300))),
    sample("bools", lambda make: (make(300) > 0, make(300) > 0)),
    sample("lists", lambda make: tuple(_lists(make, 2)), frozen=("input", "other")),
]
ERRORS = [
    error("shapes that do not broadcast", lambda make: (make(2, 3), make(4))),
    error("a string", lambda make: (make(2, 3), "1")),
]
