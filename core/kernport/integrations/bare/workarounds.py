"""PyTorch's own Python code that expects float64, or a fused transformer layer, of every accelerator."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, partialmethod
from typing import Any

from torch import Tensor, _tensor_str
from torch.amp.grad_scaler import GradScaler
from torch.backends import mha

from kernport.backends.device_runtime import has_operator_library
from kernport.integrations.bare.forms import Call


def _format_on_host(format_values: Call, tensor: Tensor, indent: int) -> Any:
    return format_values(tensor if has_operator_library(tensor.device) else tensor.cpu(), indent)


def _unscale_in_float32(scaler: GradScaler, unscale: Call, has_library: Call, optimizer: Any) -> Any:
    """As PyTorch does for MPS. The scale is a power of two by default, so its reciprocal is still exact."""
    scale = scaler._scale
    if scale is None or has_library(scale.device):
        return unscale(scaler, optimizer)
    vars(scale)["double"] = scale.float
    try:
        return unscale(scaler, optimizer)
    finally:
        del vars(scale)["double"]


def _replace(undo: ExitStack, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, wrap(getattr(owner, name)))


def apply_workarounds(undo: ExitStack, has_library: Call = has_operator_library) -> None:
    _replace(undo, _tensor_str, "_tensor_str", lambda stock: partial(_format_on_host, stock))
    _replace(
        undo, GradScaler, "unscale_", lambda stock: partialmethod(_unscale_in_float32, stock, has_library)
    )
    undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
    mha.set_fastpath_enabled(False)
