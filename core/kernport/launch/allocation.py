"""The functions that make a call's outputs and scratch."""

from collections.abc import Callable

import torch

from kernport.backends.device_runtime import has_operator_library
from kernport.records import TensorInfo

DeviceAllocator = Callable[[TensorInfo, torch.device], Callable[[], torch.Tensor]]


def counted_allocator(
    layout_for: Callable[[int], TensorInfo], device: torch.device, allocator: DeviceAllocator
) -> Callable[[int], torch.Tensor]:
    return lambda count: allocator(layout_for(count), device)()


def poison_for(dtype: torch.dtype) -> float:
    """Makes an unwritten element show as NaN, or as an integer that is seldom right."""
    return torch.nan if dtype.is_floating_point or dtype.is_complex else 113


def poisoning_allocator(layout: TensorInfo, device: torch.device) -> Callable[[], torch.Tensor]:
    poison = poison_for(layout.dtype)
    if has_operator_library(device):
        return lambda: layout.empty(device).fill_(poison)

    def allocate() -> torch.Tensor:
        fresh, span = layout.empty(device), (layout.span,)
        fresh.as_strided(span, (1,)).copy_(torch.full(span, poison, dtype=layout.dtype, device="cpu"))
        return fresh

    return allocate
