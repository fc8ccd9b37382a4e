"""A call's arguments as a stage's tensors and options, and back.

The options are a *form*, the numbers, and the default dtype. A form has a word for each argument, and then,
after `>`, one for each tensor that is written: `0|float|=None>0` is `clamp(x, 0.5, None, out=x)`. A word is
a tensor's place, the type of the next number, or a constant. So a number's value is no part of a kernel.

The tensors and numbers of several calls of one form may follow each other. That is the foreach form.
"""

import ast
import math
from collections.abc import Iterator, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernport.dispatch.interception import is_eager
from kernport.records import Options, Tensors
from kernport.specs.walks import IRREGULAR, Staged

# A plan's key takes -0.0 for 0.0, so the form must tell them apart.
_NEGATIVE_ZERO = "-"


def staged(values: Sequence[Any], are_choices: Sequence[bool], outs: Sequence[Tensor] = ()) -> Staged:
    tensors: list[Tensor] = []
    scalars, words = [], []
    for value, is_choice in zip(values, are_choices, strict=True):
        word = None
        if is_choice or value is None:
            if not _is_literal(value):
                return IRREGULAR
            words.append(f"={value!r}")
            continue
        if isinstance(value, Tensor):
            device = _other_device((*values, *outs)) if value.is_cpu and not value.dim() else None
            if device is None or value.requires_grad or not is_eager((value,)):
                words.append(_place(tensors, value if device is None else value.to(device)))
                continue
            word, value = str(value.dtype), value.item()  # "torch.bool", since "bool" is Python's
        if type(value) not in (bool, int, float):
            if not isinstance(value, Real):
                return IRREGULAR
            value = int(value) if isinstance(value, Integral) else float(value)
        word = word or type(value).__name__
        if value == 0 and math.copysign(1, value) < 0:
            word += _NEGATIVE_ZERO
        words.append(word)
        scalars.append(value if value == value else math.nan)  # one NaN, which a key finds by identity
    form = "|".join(words)
    if outs:
        form += ">" + "|".join([_place(tensors, out) for out in outs])
    return (tuple(tensors), (form, tuple(scalars), torch.get_default_dtype())) if tensors else IRREGULAR


def _is_literal(value: Any) -> bool:
    """Whether its `repr` can stand in a form, and in a kernel's source."""
    if isinstance(value, str):
        return "|" not in value and ">" not in value
    return value is None or (type(value) in (bool, int, float) and math.isfinite(value))


def _other_device(values: Sequence[Any]) -> torch.device | None:
    """A 0-d CPU tensor may go with tensors of any device."""
    for value in values:
        if isinstance(value, Tensor) and not value.is_cpu:
            return value.device
    return None


def _place(tensors: list[Tensor], tensor: Tensor) -> str:
    """A kernel gets each tensor once, because a compiler may assume that its pointers do not alias."""
    for place, other in enumerate(tensors):
        if other is tensor:
            return str(place)
    tensors.append(tensor)
    return str(len(tensors) - 1)


def joined(calls: Sequence[tuple[Tensors, Options]]) -> tuple[Tensors, Options]:
    """Calls of one form, as one."""
    form, _, default = calls[0][1]
    scalars = tuple([scalar for _, (_, scalars, _) in calls for scalar in scalars])
    return tuple([tensor for tensors, _ in calls for tensor in tensors]), (form, scalars, default)


class Argument(NamedTuple):
    value: Any
    place: int | None = None
    """A tensor's, within its call."""
    dtype: torch.dtype | None = None
    """None for a constant."""
    rank: int = 0
    """In type promotion: 2 for a tensor with dims, 1 for one without, and 0 for a Python number."""


class Call(NamedTuple):
    arguments: list[Argument]
    tensors: Tensors
    outs: tuple[int, ...]
    """Places among those."""
    default: torch.dtype

    @property
    def values(self) -> list[Any]:
        return [argument.value for argument in self.arguments]


def unstaged(tensors: Tensors, form: str, scalars: Sequence[Any], default: torch.dtype) -> Iterator[Call]:
    read, _, written = form.partition(">")
    words, outs = read.split("|"), tuple([int(word) for word in written.split("|") if word])
    count = 1 + max([*(int(word) for word in words if word.isdigit()), *outs])
    numbers, python_types = iter(scalars), {"float": default, "int": torch.int64, "bool": torch.bool}

    def argument(word: str, own: Tensors) -> Argument:
        if word.isdigit():
            tensor = own[int(word)]
            return Argument(tensor, int(word), tensor.dtype, 2 if tensor.dim() else 1)
        if word.startswith("="):
            return Argument(ast.literal_eval(word[1:]))
        name = word.removesuffix(_NEGATIVE_ZERO)
        if name in python_types:
            return Argument(next(numbers), dtype=python_types[name])
        return Argument(next(numbers), dtype=getattr(torch, name.removeprefix("torch.")), rank=1)

    for first in range(0, len(tensors), count):
        own = tensors[first : first + count]
        yield Call([argument(word, own) for word in words], own, outs, default)
