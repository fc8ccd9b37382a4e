"""The problems of stream compaction (one output per selected element) and of its backward."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from kernport.records import Problem, TensorInfo, Walk, axes_of, merged
from kernport.records.walk import MAX_AXES
from kernport.specs.walks import Layouts, broadcast_strides, walk_problem


def compaction_problem(
    inputs: Mapping[str, Tensor], shape: Sequence[int], layout_for: Callable[[int], TensorInfo]
) -> Problem | str:
    """The inputs end with `mask`, and broadcast to `shape`."""
    outputs = {"y": layout_for(math.prod(shape))}
    return walk_problem(inputs, outputs, partial(_scalars, list(inputs), shape), counted=layout_for)


def expansion_problem(upstream: Tensor, mask: Tensor, shape: Sequence[int]) -> Problem | str:
    inputs, outputs = {"dy": upstream, "mask": mask}, {"dx": TensorInfo.dense(shape, upstream.dtype)}
    return walk_problem(inputs, outputs, partial(_scalars, ["mask"], shape), flat=["dy"])


def _scalars(names: Sequence[str], shape: Sequence[int], layouts: Layouts) -> dict[str, Any]:
    axes = merged(axes_of(shape, **{name: broadcast_strides(layouts, name, shape) for name in names}))
    return {"walk": Walk(rows=axes[:-MAX_AXES], cols=axes[-MAX_AXES:])}
