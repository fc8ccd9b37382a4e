"""The problem of an op whose result has one entry for each marked element."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from kernport.ops.walking import Layouts, strides_in, walking_problem
from kernport.records import Problem, TensorInfo, Walk, axes_of, merged
from kernport.records.walk import MAX_AXES


def compacting_problem(
    inputs: Mapping[str, Tensor], shape: Sequence[int], layout_for: Callable[[int], TensorInfo]
) -> Problem | str:
    """The inputs end with `mask`, and broadcast to `shape`."""

    def scalars(layouts: Layouts) -> dict[str, Any]:
        axes = merged(axes_of(shape, **{name: strides_in(layouts, name, shape) for name in inputs}))
        return {"walk": Walk(rows=axes[:-MAX_AXES], cols=axes[-MAX_AXES:])}

    return walking_problem(inputs, {"y": layout_for(math.prod(shape))}, scalars, counted=layout_for)
