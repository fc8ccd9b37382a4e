"""A call as its kernels see it: [groups, channels, rows, columns], normalized over the last two.

The tensors `x`, `dy` and `out` have those four axes. A group is one sample of instance_norm. `first` and
`second` are the mean and the variance that a forward saves, or dbias and dweight. `interleaved` means
channels-last.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from kernport.records import Axis, Problem, TensorInfo, axes_of
from kernport.records.walk import merged
from kernport.symbolic.numbers import as_float

RUNNING = "running_mean", "running_var"

_FULL_SIZE = "x", "dy", "out"
SCHEDULES: dict[str, Any] = {
    name: f"kernport.kernels.batch_norm.schedules:{name.title()}" for name in ("tiled", "looped", "split")
}
"""The schedules that compute the statistics."""


def channel_problem(
    inputs: Mapping[str, Tensor | None],
    outputs: Mapping[str, TensorInfo | None],
    *,
    channel_dim: int | None,
    group_dim: int | None = None,
    **scalars: Any,
) -> Problem | str:
    """Every other dim is reduced. `x` and `dy` are copied only if those do not coalesce into two axes."""
    strided = [name for name, t in inputs.items() if t is not None and not t.is_contiguous()]
    flat = [name for name in strided if name not in (*_FULL_SIZE, *RUNNING)]
    for full_size in [], ["dy"], ["x", "dy"]:
        copied = [*flat, *(name for name in full_size if name in strided)]
        layouts = {name: _layout(tensor, name in copied) for name, tensor in inputs.items()} | dict(outputs)
        if axes := _four_axes(layouts, group_dim, channel_dim):
            break
    else:
        return "the result's dims do not merge into rows and columns"
    group, channel, row, col = axes
    interleaved = channel.size > 1 and (col.size == 1 or 0 < channel.strides["x"] < col.strides["x"])
    strides = {name: tuple(axis.strides[name] for axis in axes) for name in col.strides}
    in_memory = (group, row, col, channel) if interleaved else axes
    for name in strides:
        shape, steps = zip(*((axis.size, axis.strides[name]) for axis in in_memory), strict=True)
        layouts[name] = replace(layouts[name], shape=shape, strides=steps)  # type: ignore[type-var]
    divisor = row.size * col.size if scalars["CENTERS"] else 1
    return Problem(
        sizes={"groups": group.size, "channels": channel.size, "rows": row.size, "width": col.size},
        tensors=layouts,
        outputs=tuple(outputs.values()),
        scalars={"strides": strides, "interleaved": interleaved, "divisor": as_float(divisor), **scalars},
        copied=tuple(copied),
    )


def _four_axes(
    layouts: Mapping[str, TensorInfo | None], group_dim: int | None, channel_dim: int | None
) -> Sequence[Axis] | None:
    full_size = {name: info for name in _FULL_SIZE if (info := layouts.get(name))}
    dims = axes_of(full_size["x"].shape, **{name: info.strides for name, info in full_size.items()})
    others = [axis for dim, axis in enumerate(dims) if dim not in (group_dim, channel_dim)]
    reduced = merged(sorted(others, key=lambda axis: -axis.strides["x"]))
    if len(reduced) > 2:
        return None
    unit = Axis(size=1, strides=dict.fromkeys(full_size, 0))
    kept = [unit if dim is None or dims[dim].size == 1 else dims[dim] for dim in (group_dim, channel_dim)]
    return [*kept, *[unit] * (2 - len(reduced)), *reduced]


def _layout(tensor: Tensor | None, is_copied: bool) -> TensorInfo | None:
    if tensor is None:
        return None
    return TensorInfo.dense(tensor.shape, tensor.dtype) if is_copied else TensorInfo.of(tensor)
