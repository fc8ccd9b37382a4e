"""Sizes and memory formats of images, for the ops that take them."""

from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from kernport.records import MakeTensor
from kernport.specs.walks import as_integer


def as_side(side: Any) -> int | torch.SymInt | None:
    """A traced size stays symbolic. That of `torch.jit.trace` is a tensor, which is left to PyTorch."""
    if isinstance(side, Tensor):
        return None
    return side if isinstance(side, torch.SymInt) else as_integer(side)


def as_pair(value: Any) -> tuple[int, int] | None:
    """The height's and the width's, from an integer or a list of one or two. None for anything else."""
    if type(value) is int:
        return value, value
    values = value if isinstance(value, (tuple, list)) else [value]
    if not 1 <= len(values) <= 2:
        return None
    first, last = as_integer(values[0]), as_integer(values[-1])
    return None if first is None or last is None else (first, last)


def is_channels_last(tensor: Tensor) -> bool:
    return bool(suggest_memory_format(tensor) == torch.channels_last)


def in_layout(tensor: Tensor, channels_last: bool) -> Tensor:
    """Without `memory_format`, which vmap refuses."""
    return tensor.movedim(1, 3).contiguous().movedim(3, 1) if channels_last else tensor.contiguous()


def channels_last(make: MakeTensor, n: int, c: int, height: int, width: int) -> Tensor:
    """For samples."""
    return make(n, height, width, c).permute(0, 3, 1, 2)
