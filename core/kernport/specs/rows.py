"""Views an op along one dim as rows: every tensor becomes [groups, rows, width], with its own strides.

Two batch axes are enough to address a middle dim, a transposed matrix or a slice like `logits[:, :-1]`
without a copy.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from kernport.records import Problem, TensorInfo

STATISTICS = ("stats", "totals")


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
    return operator.index(dim % rank)  # a plain int, also in a traced plan


def row_problem(inputs: Mapping[str, torch.Tensor], outputs: Mapping[str, torch.dtype], dim: int) -> Problem:
    """The problem of an op along `dim`, on tensors of one shape. The outputs are contiguous."""
    input_infos = [TensorInfo.of(tensor) for tensor in inputs.values()]
    shape = input_infos[0].shape
    dim = wrap_dim(dim, len(shape))
    if any(info.shape != shape for info in input_infos):
        shapes = [info.shape for info in input_infos]
        raise RuntimeError(f"{' and '.join(inputs)} must have one shape, not {shapes}")
    output_infos = [TensorInfo.dense(shape, dtype) for dtype in outputs.values()]

    copied = [] if _addressable(input_infos + output_infos, dim) else _not_contiguous(inputs)
    infos = {name: _as_launched(tensor, name in copied) for name, tensor in inputs.items()}
    sizes, views = _as_rows(infos | dict(zip(outputs, output_infos, strict=True)), dim, in_order=False)
    return Problem(sizes=sizes, tensors=views, outputs=tuple(output_infos), copied=tuple(copied))


def ordered_problem(
    inputs: Mapping[str, torch.Tensor | None],
    outputs: Mapping[str, TensorInfo | None],
    by_rows: Sequence[str],
    *,
    dim: int | None = None,
    last_dims: int = 1,
    **fields: Any,
) -> Problem:
    """A problem whose rows keep their logical order, so that a flat tensor can hold one value per row.

    The tensors named in `by_rows` have one shape. A row runs along `dim` with any stride, or else is the
    contiguous `last_dims`. All other tensors are contiguous and flat. `fields` go to the `Problem`.
    """
    present = {name: tensor for name, tensor in inputs.items() if tensor is not None}
    strided = {name: tensor for name, tensor in present.items() if name in by_rows}
    copied = _not_contiguous({name: tensor for name, tensor in present.items() if name not in by_rows})
    if dim is None:
        copied += [name for name, tensor in strided.items() if not _last_dims_contiguous(tensor, last_dims)]

    def layouts() -> dict[str, TensorInfo]:
        infos = {name: _as_launched(tensor, name in copied) for name, tensor in strided.items()}
        infos |= {name: info for name, info in outputs.items() if info and name in by_rows}
        if dim is None:
            return {name: _flatten_last_dims(info, last_dims) for name, info in infos.items()}
        return infos

    axis = len(next(iter(layouts().values())).shape) - 1 if dim is None else dim
    if not _addressable(list(layouts().values()), axis):
        copied += [name for name in _not_contiguous(strided) if name not in copied]
    sizes, views = _as_rows(layouts(), axis, in_order=True)
    others = {name: _as_launched(tensor, name in copied) for name, tensor in present.items()} | dict(outputs)
    return Problem(
        sizes=sizes,
        tensors={name: views.get(name) or flat(others.get(name)) for name in (*inputs, *outputs)},
        outputs=tuple(outputs.values()),
        copied=tuple(copied),
        accumulators=STATISTICS,
        **fields,
    )


def elementwise_problem(
    inputs: Mapping[str, torch.Tensor | None],
    outputs: Mapping[str, TensorInfo | None],
    by_rows: Sequence[str],
    **fields: Any,
) -> Problem:
    """Rows as long as the strides allow: one for contiguous tensors, many for chunks of a projection."""
    tensors = [tensor for name in by_rows if (tensor := inputs.get(name)) is not None]
    depths = range(1, tensors[0].dim() + 1)
    last_dims = max((n for n in depths if all(_last_dims_contiguous(t, n) for t in tensors)), default=1)
    return ordered_problem(inputs, outputs, by_rows, last_dims=last_dims, **fields)


def flat(info: TensorInfo | None) -> TensorInfo | None:
    return info and replace(info, shape=(math.prod(info.shape),), strides=(1,))


def _not_contiguous(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    return [name for name, tensor in tensors.items() if not tensor.is_contiguous()]


def _as_launched(tensor: torch.Tensor, is_copied: bool) -> TensorInfo:
    return TensorInfo.dense(tensor.shape, tensor.dtype) if is_copied else TensorInfo.of(tensor)


def _last_dims_contiguous(tensor: torch.Tensor, last_dims: int) -> bool:
    shape, strides = tensor.shape[-last_dims:], tensor.stride()[-last_dims:]
    steps = zip(shape, strides, TensorInfo.dense(shape, tensor.dtype).strides, strict=True)
    return tensor.is_contiguous() or all(size == 1 or stride == dense for size, stride, dense in steps)


def _flatten_last_dims(info: TensorInfo, last_dims: int) -> TensorInfo:
    shape = (*info.shape[:-last_dims], math.prod(info.shape[-last_dims:]))
    return replace(info, shape=shape, strides=(*info.strides[:-last_dims], 1))


def _addressable(infos: list[TensorInfo], dim: int) -> bool:
    return len(_batch_axes(infos, dim)) <= 2


def _as_rows(
    infos: Mapping[str, TensorInfo], dim: int, *, in_order: bool
) -> tuple[dict[str, int], dict[str, TensorInfo]]:
    """The sizes, and each tensor's view."""
    batch, shape = _batch_axes(list(infos.values()), dim), next(iter(infos.values())).shape
    # A tile spans adjacent rows, so `rows` is the axis with the smaller stride in the first input.
    if not in_order and len(batch) == 2 and 0 < batch[0].strides[0] < batch[1].strides[0]:
        batch.reverse()
    singleton = _Axis(1, (0,) * len(infos))
    groups, rows = [singleton, singleton, *batch][-2:]
    width = shape[dim] if shape else 1
    views = {
        name: replace(
            info,
            shape=(groups.size, rows.size, width),
            strides=(groups.strides[index], rows.strides[index], info.strides[dim] if width > 1 else 1),
        )
        for index, (name, info) in enumerate(infos.items())
    }
    return {"groups": groups.size, "rows": rows.size, "width": width}, views


def _batch_axes(infos: list[TensorInfo], dim: int) -> list[_Axis]:
    """The dims other than `dim`, with adjacent ones coalesced wherever every tensor's strides allow it."""
    axes: list[_Axis] = []
    for index, size in enumerate(infos[0].shape):
        if index == dim or size == 1:
            continue
        strides = tuple(info.strides[index] for info in infos)
        if axes and axes[-1].strides == tuple(stride * size for stride in strides):
            size *= axes.pop().size
        axes.append(_Axis(size, strides))
    return axes
