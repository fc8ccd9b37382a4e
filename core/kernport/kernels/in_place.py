"""In-place outputs, which overwrite an input.

A compiler may assume that two pointer arguments do not alias, so such a kernel must get only one of them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernport.records import Bind, Grid, Launch, Runner, TensorInfo

__all__ = ["through_its_input"]


def through_its_input(launch: Launch, bind: Bind, output: str) -> Bind:
    """Wraps `bind` for a Triton function whose last tensor is the stage's output named `output`.

    If this call writes that output in place (it is in `launch.reused`), the function gets None for it, and
    must store through the input's pointer. Otherwise `bind` is returned as it is. Either way the runner takes
    all the tensors.
    """
    return _WithoutLast(bind) if output in launch.reused else bind


class _WithoutLast:
    def __init__(self, bind: Bind) -> None:
        self._bind = bind

    def using(self, **changes: Any) -> Bind:
        return _WithoutLast(self._bind.using(**changes))

    def allocator(self, layout: TensorInfo) -> Callable[[], torch.Tensor]:
        return self._bind.allocator(layout)

    def __call__(
        self, function: Any, grid: Grid, tensors: Sequence[TensorInfo | None], /, **scalars: Any
    ) -> Runner:
        run = self._bind(function, grid, [*tensors[:-1], None], **scalars)
        return lambda *tensors: run(*tensors[:-1], None)
