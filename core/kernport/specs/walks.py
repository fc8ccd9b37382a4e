"""What the specs of the reductions and the indexing ops share."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for
from torch.utils._pytree import tree_leaves

from kernport.dispatch.interception import is_eager
from kernport.records import FLOAT_DTYPES, Options, Problem, TensorInfo, Tensors, Walk, axes_of

REAL_DTYPES = (*FLOAT_DTYPES, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
IRREGULAR = "PyTorch reads these arguments in a way of its own"
TOO_MANY_AXES = "its dims do not merge into three runs of rows and three of columns"

SQUARE = (8192, 8192)

Staged = tuple[Tensors, Options] | str
Layouts = Mapping[str, TensorInfo | None]


def as_integer(value: Any) -> int | None:
    """Such as NumPy's. None for what PyTorch would not take as a dim."""
    if type(value) is int:
        return value
    return operator.index(value) if hasattr(value, "__index__") and not isinstance(value, bool) else None


def as_scalar_tensor(input: Any, value: Any) -> Tensor | None:
    """In the input's dtype and on its device, so that a new value needs no new plan.

    None where the cast might not be the one that PyTorch makes, or refuses.
    """
    if not isinstance(input, Tensor):
        return None
    if isinstance(value, Tensor):
        is_elsewhere = not value.is_cpu and value.device != input.device
        if value.dim() or is_elsewhere or (value.is_complex() and not input.is_complex()):
            return None
        is_ready = input.is_cpu and value.dtype == input.dtype
        if is_ready or value.requires_grad or not (value.is_cpu and is_eager((value,))):
            if value.dtype != input.dtype and _overflows(value, input.dtype):
                return None
            return value.to(input.device, input.dtype)
        value = value.item()  # to check its range, and because a graph cannot capture a copy to the device
    return input.new_full((), value) if _holds(input.dtype, value) else None


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    if dtype == torch.bool:
        return 0, 1
    info = (torch.finfo if dtype.is_floating_point or dtype.is_complex else torch.iinfo)(dtype)
    return info.min, info.max


def _holds(dtype: torch.dtype, value: Any) -> bool:
    if dtype == torch.bool or dtype.is_complex:
        return isinstance(value, (int, float, complex))
    if not isinstance(value, (int, float)):
        return False
    least, most = _limits(dtype)
    return least <= value <= most or (dtype.is_floating_point and not math.isfinite(value))


def _overflows(value: Tensor, dtype: torch.dtype) -> bool:
    """It waits for the device as PyTorch does, but only for a narrowing cast, and never in a graph."""
    is_widened = value.is_floating_point() <= dtype.is_floating_point and all(
        _holds(dtype, limit) for limit in _limits(value.dtype)
    )
    if is_widened or value.is_meta or not is_eager((value,)):
        return False
    is_capturing = getattr(torch.get_device_module(value.device), "is_current_stream_capturing", bool)
    return not is_capturing() and not _holds(dtype, value.item())


def broadcast_shape(*shapes: Sequence[int]) -> list[int] | None:
    """`torch.broadcast_shapes` takes a second to import what it needs."""
    found = []
    for back in range(max(map(len, shapes)), 0, -1):
        sizes = {shape[-back] for shape in shapes if len(shape) >= back} - {1}
        if len(sizes) > 1:
            return None
        found.append(sizes.pop() if sizes else 1)
    return found


def by_position(*names: str) -> Callable[..., dict[str, Any] | None]:
    """For an ATen op that has the op's arguments, in this order."""
    return lambda *args, **kwargs: dict(zip(names, args, strict=False)) | kwargs


def has_plain_strides(tensor: Tensor) -> bool:
    """Contiguous even along dims of one, by whose strides PyTorch tells a memory format."""
    return tensor.stride() == make_contiguous_strides_for(tensor.shape)


def if_plain(*names: str) -> Callable[[dict[str, Any]], bool]:
    """`same_strides` for an ATen op that lays its result out as these arguments are."""
    return lambda named: all(
        has_plain_strides(x) for x in tree_leaves([named[name] for name in names]) if isinstance(x, Tensor)
    )


def refused(reference: Callable[..., Any], *arguments: Any) -> str:
    """For arguments that look wrong: PyTorch raises its own error, or else it gets the call."""
    reference(*arguments)
    return IRREGULAR


def walking_problem(
    inputs: Mapping[str, Tensor | None],
    outputs: Layouts,
    find_scalars: Callable[[Layouts], dict[str, Any]],
    *,
    flat: Sequence[str] = (),
    **fields: Any,
) -> Problem | str:
    """`find_scalars` gets the layouts, and gives a `walk` among others. Strided inputs are copied only if
    some walk has too many axes, but those named as `flat` always."""
    strided = [name for name, tensor in inputs.items() if tensor is not None and not tensor.is_contiguous()]
    for copied in [name for name in strided if name in flat], strided:
        layouts = {name: _layout(tensor, name in copied) for name, tensor in inputs.items()} | dict(outputs)
        scalars = find_scalars(layouts)
        walks = [
            walk
            for value in scalars.values()
            for walk in (value if isinstance(value, tuple) else [value])
            if isinstance(walk, Walk)
        ]
        if all(walk.fits for walk in walks):
            problem = Problem(sizes=scalars["walk"].sizes, tensors=layouts, outputs=tuple(outputs.values()))
            return replace(problem, scalars=scalars, copied=tuple(copied), **fields)
    return TOO_MANY_AXES


def copying_problem(
    inputs: Mapping[str, Tensor],
    shape: Sequence[int],
    virtual: Mapping[str, Any] | None = None,
    **scalars: Any,
) -> Problem | str:
    """The inputs broadcast to `shape`, and the result is like the first. `virtual` has further strides."""
    y = TensorInfo.dense(shape, next(iter(inputs.values())).dtype)

    def find_scalars(layouts: Layouts) -> dict[str, Any]:
        strides = {name: strides_in(layouts, name, shape) for name in (*inputs, "y")}
        return {"walk": Walk.over(axes_of(shape, **strides, **(virtual or {}))), **scalars}

    return walking_problem(inputs, {"y": y}, find_scalars)


def strides_in(layouts: Layouts, name: str, shape: Sequence[int] | None = None) -> tuple[int, ...]:
    """A tensor's strides once it is broadcast to `shape`. An absent one has zeros."""
    info = layouts[name]
    if shape is None:
        assert info
        return info.strides
    own = [stride * (size > 1) for size, stride in zip(info.shape, info.strides, strict=True)] if info else []
    return (*[0] * len(shape), *own)[len(own) :]


def _layout(tensor: Tensor | None, is_copied: bool) -> TensorInfo | None:
    if tensor is None:
        return None
    return TensorInfo.dense(tensor.shape, tensor.dtype) if is_copied else TensorInfo.of(tensor)
