"""The functions that make a call's outputs and scratch."""

from collections.abc import Callable

import torch

from kernport.records import TensorInfo

DeviceAllocator = Callable[[TensorInfo, torch.device], Callable[[], torch.Tensor]]


def counted_allocator(
    layout_for: Callable[[int], TensorInfo], device: torch.device, allocator: DeviceAllocator
) -> Callable[[int], torch.Tensor]:
    return lambda count: allocator(layout_for(count), device)()


def poisoning_allocator(layout: TensorInfo, device: torch.device) -> Callable[[], torch.Tensor]:
    """Makes an unwritten element show as NaN, or as an integer that is seldom right."""
    poison = torch.nan if layout.dtype.is_floating_point or layout.dtype.is_complex else 113
    return lambda: layout.empty(device).fill_(poison)
