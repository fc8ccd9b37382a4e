"""The problem of an op whose result has one entry for each marked element, and of its backward."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from kernport.records import Problem, TensorInfo, Walk, axes_of, merged
from kernport.records.walk import MAX_AXES
from kernport.specs.walks import Layouts, strides_in, walking_problem


def compacting_problem(
    inputs: Mapping[str, Tensor], shape: Sequence[int], layout_for: Callable[[int], TensorInfo]
) -> Problem | str:
    """The inputs end with `mask`, and broadcast to `shape`."""
    outputs = {"y": layout_for(math.prod(shape))}
    return walking_problem(inputs, outputs, partial(_scalars, list(inputs), shape), counted=layout_for)


def expanding_problem(upstream: Tensor, mask: Tensor, shape: Sequence[int]) -> Problem | str:
    inputs, outputs = {"dy": upstream, "mask": mask}, {"dx": TensorInfo.dense(shape, upstream.dtype)}
    return walking_problem(inputs, outputs, partial(_scalars, ["mask"], shape), flat=["dy"])


def _scalars(names: Sequence[str], shape: Sequence[int], layouts: Layouts) -> dict[str, Any]:
    axes = merged(axes_of(shape, **{name: strides_in(layouts, name, shape) for name in names}))
    return {"walk": Walk(rows=axes[:-MAX_AXES], cols=axes[-MAX_AXES:])}
