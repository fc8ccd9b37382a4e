"""Shorthand for samples."""

from collections.abc import Callable
from typing import Any

import torch

from kernport.records import ErrorSample, MakeTensor, Sample

Arguments = Callable[[MakeTensor], tuple[Any, ...]]


def sample(name: str, arguments: Arguments, **fields: Any) -> Sample:
    return Sample(name=name, arguments=arguments, **fields)


def error(name: str, arguments: Arguments) -> ErrorSample:
    return ErrorSample(name=name, arguments=arguments)


def shifted(make: MakeTensor, *shape: int) -> torch.Tensor:
    """Contiguous, but misaligned by a storage offset of one element."""
    return make(torch.Size(shape).numel() + 1)[1:].view(shape)


def labels(make: MakeTensor, classes: int, *shape: int, ignore_index: int | None = -100) -> torch.Tensor:
    """The last class first, then scattered ones. Every fourth after the second is ignored."""
    count = torch.arange(torch.Size(shape).numel(), device=make().device).view(shape)
    scattered = (count * 7919 - 1) % classes
    return scattered if ignore_index is None else scattered.where(count % 4 != 2, ignore_index)


def with_values(tensor: torch.Tensor, *assignments: tuple[Any, float]) -> torch.Tensor:
    for index, value in assignments:
        tensor[index] = value
    return tensor


def integers(make: MakeTensor, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """Many ties and zeros. An unsigned type gets large values too."""
    return (3 * make(*shape).float()).long().to(dtype)
