"""Tensors that a vendor's torch stores in a format of its own, which a pointer and strides do not describe.

Nothing here is on the warm path of a device that has no such formats.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernport.backends.device_runtime import runtime_of
from kernport.backends.runtime import Runtime
from kernport.errors import NoKernelError
from kernport.records import Grid, TensorInfo

FormatReader = Callable[[Sequence[Any]], tuple[str | None, ...]]
"""Gives each value's internal format, or None."""


def format_reader(device: torch.device) -> FormatReader | None:
    """None on a device whose tensors are all strided."""
    runtime = runtime_of(device)
    if runtime is None or type(runtime).internal_format is Runtime.internal_format:
        return None
    return lambda values: tuple(
        runtime.internal_format(value) if isinstance(value, torch.Tensor) and value.device == device else None
        for value in values
    )


def internal_formats(tensors: Sequence[torch.Tensor | None]) -> tuple[str | None, ...]:
    """Empty on a device that has none."""
    read = next((format_reader(tensor.device) for tensor in tensors if tensor is not None), None)
    return read(tensors) if read else ()


def on_strided_copies(launch: Callable[..., None], device: torch.device) -> Callable[..., None]:
    """For a kernel that has no reference to fall back on. It may write any tensor, so all are copied back."""
    if not (read := format_reader(device)):
        return launch

    def run(grid: Grid, *values: Any) -> None:
        formatted = {id(value): value for value, name in zip(values, read(values), strict=True) if name}
        if len({tensor.untyped_storage().data_ptr() for tensor in formatted.values()}) < len(formatted):
            raise NoKernelError(
                "it got two views of one tensor that is in an internal format; cast that first"
            )
        copies = {key: TensorInfo.of(x).empty(device).copy_(x.detach()) for key, x in formatted.items()}
        launch(grid, *(copies.get(id(value), value) for value in values))
        for key, copy in copies.items():
            with torch.inference_mode():  # a kernel's writes bump no version, and no tensor refuses them
                formatted[key].data.copy_(copy)

    return run
