"""Outputs that are written over an input. A compiler may take two pointers to lead to different memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernport.records import Bind, Grid, Launch, Runner, TensorInfo

__all__ = ["through_its_input"]


def through_its_input(launch: Launch, bind: Bind, output: str) -> Bind:
    """For a function whose last tensor is that output. Where it is `reused`, the function gets None for it,
    and must write through the input's pointer."""
    return _WithoutLast(bind) if output in launch.reused else bind


class _WithoutLast:
    def __init__(self, bind: Bind) -> None:
        self._bind = bind

    def allocator(self, layout: TensorInfo) -> Callable[[], torch.Tensor]:
        return self._bind.allocator(layout)

    def __call__(
        self, function: Any, grid: Grid, tensors: Sequence[TensorInfo | None], /, **scalars: Any
    ) -> Runner:
        run = self._bind(function, grid, [*tensors[:-1], None], **scalars)
        return lambda *tensors: run(*tensors[:-1], None)
