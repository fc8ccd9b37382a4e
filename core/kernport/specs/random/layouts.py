"""Which element gets which draw. Draws follow memory order, so any dense tensor is filled as one run."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from kernport.records import Axis, Problem, TensorInfo, Walk, axes_of
from kernport.specs.pointwise.layouts import order_in_memory
from kernport.specs.walks import Layouts, broadcast_strides, walk_problem


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """Its dims, the outermost first, as `torch.empty_like` lays them out."""
    return tuple(order_in_memory(tensor.shape, [tensor.stride()]))


def in_order(draws: Tensor, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    """Flat draws as a dense tensor of this shape and memory order."""
    return draws.view([shape[dim] for dim in order]).permute([order.index(dim) for dim in range(len(order))])


def drawing_problem(
    inputs: Mapping[str, Tensor | None], outputs: Layouts, order: Sequence[int], scalars: Mapping[str, Any]
) -> Problem | str:
    """Its walk goes through the output `y`, and the operands that broadcast to it, in the given order."""
    y = outputs["y"]
    assert y

    def find_scalars(layouts: Mapping[str, TensorInfo | None]) -> dict[str, Any]:
        operands = [name for name in layouts if name not in ("seed", "valid")]
        axes = axes_of(y.shape, **{name: broadcast_strides(layouts, name, y.shape) for name in operands})
        walk = Walk.over(axes[dim] for dim in order)
        one_element = Walk(rows=(), cols=(Axis(size=1, strides=dict.fromkeys(operands, 1)),))
        return {"walk": walk if walk.cols else one_element, **scalars}

    return walk_problem(inputs, outputs, find_scalars)
