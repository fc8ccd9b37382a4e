"""Sees an op along one dim as rows: every tensor becomes [groups, rows, width], with strides of its own.

Two batch axes address a middle dim, a transposed matrix and a slice like `logits[:, :-1]` in place.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from kernport.records import Problem, TensorInfo


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """One for each tensor."""


def wrap_dim(dim: int, ndim: int) -> int:
    rank = max(ndim, 1)
    if not -rank <= dim < rank:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})"
        )
    return dim % rank


def row_problem(inputs: Mapping[str, torch.Tensor], outputs: Mapping[str, torch.dtype], dim: int) -> Problem:
    """For tensors that all have one shape. The outputs are contiguous."""
    read = [TensorInfo.of(tensor) for tensor in inputs.values()]
    shape = read[0].shape
    dim = wrap_dim(dim, len(shape))
    if any(info.shape != shape for info in read):
        raise RuntimeError(f"{' and '.join(inputs)} must have one shape, not {[info.shape for info in read]}")
    written = [TensorInfo.dense(shape, dtype) for dtype in outputs.values()]

    batch = _batch_axes(read + written, dim)
    copies_inputs = len(batch) > 2
    if copies_inputs:
        read = [
            info if tensor.is_contiguous() else TensorInfo.dense(shape, info.dtype)
            for info, tensor in zip(read, inputs.values(), strict=True)
        ]
        batch = _batch_axes(read + written, dim)
    infos = read + written
    # A tile spans neighbouring rows, so they lie along the axis with the shorter steps in the first input.
    if len(batch) == 2 and 0 < batch[0].strides[0] < batch[1].strides[0]:
        batch.reverse()
    unit = _Axis(1, (0,) * len(infos))
    groups, rows = [unit, unit, *batch][-2:]
    width = shape[dim] if shape else 1
    views = [
        replace(
            info,
            shape=(groups.size, rows.size, width),
            strides=(groups.strides[index], rows.strides[index], info.strides[dim] if width > 1 else 1),
        )
        for index, info in enumerate(infos)
    ]
    return Problem(
        sizes={"groups": groups.size, "rows": rows.size, "width": width},
        tensors=dict(zip([*inputs, *outputs], views, strict=True)),
        outputs=tuple(written),
        copies_inputs=copies_inputs,
    )


def _batch_axes(infos: list[TensorInfo], dim: int) -> list[_Axis]:
    """The dims other than `dim`, with neighbours merged wherever every tensor allows it."""
    axes: list[_Axis] = []
    for index, size in enumerate(infos[0].shape):
        if index == dim or size == 1:
            continue
        strides = tuple(info.strides[index] for info in infos)
        if axes and axes[-1].strides == tuple(stride * size for stride in strides):
            size *= axes.pop().size
        axes.append(_Axis(size, strides))
    return axes
