"""The layout of a pointwise result, by the rules of ATen's TensorIterator, and the walk over it."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from kernport.records import Axis, TensorInfo, Walk, axes_of, merged

_CHANNELS_LAST = (0, 2, 3, 1)

Strides = Sequence[int]


def expanded_strides(tensor: Tensor, shape: Sequence[int]) -> Strides:
    sizes = zip(tensor.shape, tensor.stride(), shape[len(shape) - tensor.dim() :], strict=True)
    own = [stride if size == wanted else 0 for size, stride, wanted in sizes]
    return (*[0] * (len(shape) - len(own)), *own)


def is_dense(tensor: Tensor) -> bool:
    """Whether it is contiguous in some order of its dims."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def result_layout(
    operands: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, *, has_numbers: bool
) -> TensorInfo:
    first = operands[0] if operands else None
    if first is not None and not has_numbers and all(tuple(x.shape) == tuple(shape) for x in operands):
        if all(x.is_contiguous() for x in operands):
            return TensorInfo.dense(shape, dtype)
        if all(x.is_contiguous(memory_format=torch.channels_last) for x in operands):
            return TensorInfo.dense(shape, dtype, _CHANNELS_LAST)
        if is_dense(first) and all(x.stride() == first.stride() for x in operands):
            return TensorInfo(shape=tuple(shape), strides=tuple(first.stride()), dtype=dtype)
    return TensorInfo.dense(
        shape, dtype, order_in_memory(shape, [expanded_strides(x, shape) for x in operands])
    )


def order_in_memory(shape: Sequence[int], operands: Sequence[Strides]) -> list[int]:
    """Outermost first. The first operand that moves along both of two dims orders them."""

    def is_outer(dim: int, other: int) -> bool | None:
        for strides in operands:
            if strides[dim] and strides[other]:
                if strides[dim] != strides[other]:
                    return strides[dim] > strides[other]
                if shape[dim] > shape[other]:
                    return True
        return None

    # That order is partial, so only this very insertion sort gives PyTorch's result.
    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for at in reversed(range(start)):
            if (swaps := is_outer(order[at], order[moving])) is False:
                break
            if swaps:
                order[at], order[moving], moving = order[moving], order[at], at
    return order[::-1]


def walk_along(result: str, shape: Sequence[int], strides: Mapping[str, Strides]) -> Walk:
    """In the result's memory order, so that stores coalesce. If an input runs along another axis, that one
    becomes the innermost of the rows, so that a square tile coalesces its loads too."""
    axes = merged(sorted(axes_of(shape, **strides), key=lambda axis: axis.strides[result], reverse=True))
    *rows, cols = axes or [Axis(size=1, strides=dict.fromkeys(strides, 1))]
    transposed = [name for name, stride in cols.strides.items() if stride > 1]
    rows.sort(key=lambda axis: any(axis.strides[name] == 1 for name in transposed))
    return Walk(rows=tuple(rows), cols=(cols,))


def preserved_layout(tensor: Tensor, shape: Sequence[int]) -> TensorInfo:
    """That of `torch.empty_like` of the tensor's slice of this shape."""
    if tuple(shape) == tuple(tensor.shape) and is_dense(tensor):
        return TensorInfo(shape=tuple(shape), strides=tuple(tensor.stride()), dtype=tensor.dtype)
    return TensorInfo.dense(shape, tensor.dtype, order_in_memory(shape, [tensor.stride()]))
