"""Helpers shared by the specs."""

from typing import Any

import torch
from torch._C import _is_any_autocast_enabled
from torch.autograd.forward_ad import unpack_dual

from kernport.backends.device_runtime import runtime_of
from kernport.backends.runtime import builds_gpu_kernels
from kernport.dispatch.interception import constant_while_tracing, wants_gradient
from kernport.records import FLOAT_DTYPES, TensorInfo

NOT_FLOATING = "an input is not a floating-point tensor"
NOTHING_KEPT = "the forward saved nothing for it, because no input required a gradient then"
ATEN_REDUCTIONS = {0: "none", 1: "mean", 2: "sum"}


def is_floating(*values: Any) -> bool:
    for value in values:  # noqa: SIM110 - on the warm path, where a generator costs twice as much
        if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
            return False
    return True


def settled(condition: Any) -> bool:
    """A Python bool, even from symbolic sizes, on which torch 2.7's Dynamo cannot trace `bool()`."""
    return True if condition else False  # noqa: SIM210


def is_autocast(input: Any) -> bool:
    """Whether autocast is on for this tensor's device, and would touch its dtype."""
    if not (_is_any_autocast_enabled() and isinstance(input, torch.Tensor)):
        return False
    return input.dtype in FLOAT_DTYPES and not input.is_meta and torch.is_autocast_enabled(input.device.type)


@constant_while_tracing
def has_gpu_kernels(device: torch.device) -> bool:
    """Whether PyTorch's ops on this device behave as ATen's GPU kernels do, where the CPU's differ."""
    runtime = None if device.type in ("cpu", "meta") else runtime_of(device)
    return runtime.has_gpu_kernels if runtime else builds_gpu_kernels(device.type)


def loss_dtype(input: torch.Tensor, other: torch.Tensor) -> torch.dtype:
    """Autocast gives every loss in float32, on the CPU too."""
    dtype = torch.promote_types(input.dtype, other.dtype)
    return torch.promote_types(dtype, torch.float32) if is_autocast(input) else dtype


def as_constant(name: str, value: Any) -> Any:
    """A scalar option as a number. Raises for a tensor that would silently lose its gradient."""
    if type(value) is float or not isinstance(value, torch.Tensor):
        return value
    if wants_gradient(value) or unpack_dual(value).tangent is not None:
        raise TypeError(f"{name} gets no gradient, so it must be a number or a tensor that requires none")
    return float(value.detach())


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Upcast to the compute dtype: fp32, or float64 if it already is."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    """Flattens all dims but the last; a vector becomes one row."""
    return tensor.unsqueeze(0).flatten(0, -2)


def as_gradient_of(tensor: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """A formula's result, in the dtype and layout that a kernel gives it."""
    return gradient.to(tensor.dtype).contiguous()


def dense_like(tensor: torch.Tensor | None, wanted: bool = True) -> TensorInfo | None:
    return TensorInfo.dense(tensor.shape, tensor.dtype) if wanted and tensor is not None else None


def check_same_shape(op: str, **tensors: torch.Tensor) -> None:
    first, *others = tensors.values()
    if any(other.shape != first.shape for other in others):
        shapes = " and ".join(str(list(tensor.shape)) for tensor in tensors.values())
        raise RuntimeError(f"{op} expects {' and '.join(tensors)} to have one shape, but got {shapes}")


def check_floating(op: str, **tensors: Any) -> None:
    for name, value in tensors.items():
        if not is_floating(value):
            found = value.dtype if isinstance(value, torch.Tensor) else type(value).__name__
            raise TypeError(f"{op} expects {name} to be a floating-point tensor, but got {found}")


def check_result_dtype(dtype: Any) -> torch.dtype:
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch.dtype or None, but got {dtype!r}")
    return dtype


def another_like(tensor: torch.Tensor, *shape: int, scale: float = 1.0) -> torch.Tensor:
    """For examples: random values that need a gradient if `tensor` does."""
    values = tensor.new_empty(shape or tensor.shape)
    return (values.normal_(std=scale) if is_floating(values) else values).requires_grad_(tensor.requires_grad)
