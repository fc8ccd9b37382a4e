"""Tensors between two margins of poison. They show a stray access on hardware, where nothing guards it."""

from collections.abc import Callable
from functools import partial

import torch

from kernport.records import TensorInfo

_MARGIN_BYTES = 64 * 1024
_POISON = 0xFF  # NaN in every float dtype, so a stray read or an unwritten element spoils the result


class Fences:
    def __init__(self) -> None:
        self._buffers: list[torch.Tensor] = []

    def allocate(self, layout: TensorInfo, device: torch.device | str) -> torch.Tensor:
        size = 2 * _MARGIN_BYTES + layout.span * layout.dtype.itemsize
        poison = torch.full((size,), _POISON, dtype=torch.uint8, device="cpu")  # the device may have no fill
        self._buffers.append(poison.to(device))
        start = _MARGIN_BYTES // layout.dtype.itemsize
        return self._buffers[-1].view(layout.dtype).as_strided(layout.shape, layout.strides, start).detach()

    def allocator(self, layout: TensorInfo, device: torch.device) -> Callable[[], torch.Tensor]:
        return partial(self.allocate, layout, device)

    def around(self, values: torch.Tensor) -> torch.Tensor:
        return self.allocate(TensorInfo.dense(values.shape, values.dtype), values.device).copy_(values)

    def are_intact(self) -> bool:
        margins = [
            end for buffer in self._buffers for end in (buffer[:_MARGIN_BYTES], buffer[-_MARGIN_BYTES:])
        ]
        return not margins or int(torch.cat([margin.cpu() for margin in margins]).min()) == _POISON
