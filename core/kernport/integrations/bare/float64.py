"""PyTorch's own Python code that computes in float64 on the device, for which there are no kernels."""

from typing import Any

from torch import Tensor, _tensor_str
from torch.amp.grad_scaler import GradScaler

from kernport.backends.device_runtime import has_operator_library

_format_values: Any = _tensor_str._tensor_str
_unscale = GradScaler.unscale_


def _format_on_host(tensor: Tensor, indent: int) -> Any:
    return _format_values(tensor if has_operator_library(tensor.device) else tensor.cpu(), indent)


def _unscale_in_float32(scaler: GradScaler, optimizer: Any) -> None:
    """As PyTorch does for MPS. The scale is a power of two by default, so its reciprocal is still exact."""
    scale = scaler._scale
    if scale is None or has_operator_library(scale.device):
        return _unscale(scaler, optimizer)
    vars(scale)["double"] = scale.float
    try:
        return _unscale(scaler, optimizer)
    finally:
        del vars(scale)["double"]


_REPLACEMENTS = [
    (_tensor_str, "_tensor_str", _format_values, _format_on_host),
    (GradScaler, "unscale_", _unscale, _unscale_in_float32),
]


def avoid_float64(enabled: bool) -> None:
    """What someone else has replaced stays as it is."""
    for owner, name, stock, ours in _REPLACEMENTS:
        if getattr(owner, name) in (stock, ours):
            setattr(owner, name, ours if enabled else stock)
