"""Argument checks that many specs share, and the problems of ops that run on a `Walk`."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for, suggest_memory_format
from torch.utils._pytree import tree_leaves

from kernport.dispatch.interception import is_eager
from kernport.records import FLOAT_DTYPES, Options, Problem, TensorInfo, Tensors, Walk, axes_of
from kernport.symbolic.numbers import lifted

REAL_DTYPES = (*FLOAT_DTYPES, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
IRREGULAR = "PyTorch reads these arguments in a way of its own"
TOO_MANY_AXES = "its dims do not merge into three runs of rows and three of columns"

SQUARE = (8192, 8192)

_broadcast_shapes = lifted(np.broadcast_shapes)

Staged = tuple[Tensors, Options] | str
Layouts = Mapping[str, TensorInfo | None]


def as_integer(value: Any) -> int | None:
    """An int from any integer type, such as NumPy's. None for what PyTorch would not take as a dim."""
    if type(value) is int:
        return value
    return operator.index(value) if hasattr(value, "__index__") and not isinstance(value, bool) else None


def as_scalar_tensor(input: Any, value: Any) -> Tensor | None:
    """A 0-d tensor of the input's dtype and device, so that a new value needs no new plan.

    None where PyTorch might cast the value differently, or reject it.
    """
    if not isinstance(input, Tensor):
        return None
    if isinstance(value, Tensor):
        is_on_other_device = not value.is_cpu and value.device != input.device
        if value.dim() or is_on_other_device or (value.is_complex() and not input.is_complex()):
            return None
        is_ready = input.is_cpu and value.dtype == input.dtype
        if is_ready or value.requires_grad or not (value.is_cpu and is_eager((value,))):
            if value.dtype != input.dtype and _overflows(value, input.dtype):
                return None
            return value.to(input.device, input.dtype)
        value = value.item()  # to check its range, and because a graph cannot capture a copy to the device
    return input.new_full((), value) if is_representable(input.dtype, value) else None


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    if dtype == torch.bool:
        return 0, 1
    info = (torch.finfo if dtype.is_floating_point or dtype.is_complex else torch.iinfo)(dtype)
    return info.min, info.max


def is_representable(dtype: torch.dtype, value: Any) -> bool:
    if dtype == torch.bool or dtype.is_complex:
        return isinstance(value, (int, float, complex))
    if not isinstance(value, (int, float)):
        return False
    lowest, highest = _limits(dtype)
    return lowest <= value <= highest or (dtype.is_floating_point and not math.isfinite(value))


def _overflows(value: Tensor, dtype: torch.dtype) -> bool:
    """Syncs with the device as PyTorch does, but only for a narrowing cast, and never in graph capture."""
    is_widened = value.is_floating_point() <= dtype.is_floating_point and all(
        is_representable(dtype, limit) for limit in _limits(value.dtype)
    )
    if is_widened or value.is_meta or not is_eager((value,)):
        return False
    is_capturing = getattr(torch.get_device_module(value.device), "is_current_stream_capturing", bool)
    return not is_capturing() and not is_representable(dtype, value.item())


def broadcast_shape(*shapes: Sequence[int]) -> list[int] | None:
    """None if they do not broadcast. NumPy's, because torch's takes a second to import SymPy."""
    try:
        return list(_broadcast_shapes(*map(tuple, shapes)))
    except ValueError:
        return None


def by_position(*names: str) -> Callable[..., dict[str, Any] | None]:
    """`AtenOp.arguments` for an ATen op that takes the op's arguments in this order."""
    return lambda *args, **kwargs: dict(zip(names, args, strict=False)) | kwargs


def has_plain_strides(tensor: Tensor) -> bool:
    """Contiguous even along dims of size 1, from whose strides PyTorch infers a memory format."""
    return tensor.stride() == make_contiguous_strides_for(tensor.shape)


def suggested_order(tensor: Tensor) -> list[int]:
    """The dims, outermost in memory first, of a result that ATen gives this tensor's memory format."""
    dims = list(range(tensor.dim()))
    return dims if suggest_memory_format(tensor) == torch.contiguous_format else [0, *dims[2:], 1]


def if_plain(*names: str) -> Callable[[dict[str, Any]], bool]:
    """`same_strides` for an ATen op whose result inherits the layout of these arguments."""
    return lambda named: all(
        has_plain_strides(x) for x in tree_leaves([named[name] for name in names]) if isinstance(x, Tensor)
    )


def refused(reference: Callable[..., Any], *arguments: Any) -> str:
    """For arguments that look invalid: PyTorch raises its own error, or else the call falls back to it."""
    reference(*arguments)
    return IRREGULAR


def walk_problem(
    inputs: Mapping[str, Tensor | None],
    outputs: Layouts,
    find_scalars: Callable[[Layouts], dict[str, Any]],
    *,
    flat: Sequence[str] = (),
    **fields: Any,
) -> Problem | str:
    """The problem whose scalars `find_scalars` derives from the layouts. They must include a `walk`.

    Strided inputs are copied only if a walk has too many axes. Those named in `flat` always are.
    """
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


def copy_problem(
    inputs: Mapping[str, Tensor],
    shape: Sequence[int],
    virtual: Mapping[str, Any] | None = None,
    **scalars: Any,
) -> Problem | str:
    """An elementwise copy. The inputs broadcast to `shape`, and the result has the first one's dtype.

    `virtual` gives the strides of operands that have no memory, such as triu's mask.
    """
    y = TensorInfo.dense(shape, next(iter(inputs.values())).dtype)

    def find_scalars(layouts: Layouts) -> dict[str, Any]:
        strides = {name: broadcast_strides(layouts, name, shape) for name in (*inputs, "y")}
        return {"walk": Walk.over(axes_of(shape, **strides, **(virtual or {}))), **scalars}

    return walk_problem(inputs, {"y": y}, find_scalars)


def broadcast_strides(layouts: Layouts, name: str, shape: Sequence[int] | None = None) -> tuple[int, ...]:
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
