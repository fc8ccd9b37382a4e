"""The problems of ops that copy each input, a piece, to a region of the output."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor

from kernport.records import Axis, Problem, TensorInfo, Walk, axes_of, merged
from kernport.specs.walks import Layouts, broadcast_strides, walk_problem

Shapes = Sequence[Sequence[int]]


def pieces_problem(
    pieces: Sequence[Tensor],
    y: TensorInfo,
    shapes: Shapes,
    starts: Sequence[int],
    find_walks: Callable[[Shapes], Sequence[Walk]],
) -> Problem | str:
    """`find_walks` gets each piece's strides, once it is broadcast to its entry of `shapes`."""
    inputs = {f"x{number}": piece for number, piece in enumerate(pieces)}

    def scalars(layouts: Layouts) -> dict[str, Any]:
        strides = [broadcast_strides(layouts, *named) for named in zip(inputs, shapes, strict=True)]
        walks = tuple(find_walks(strides))
        largest = max(walks, key=lambda walk: walk.n_rows * walk.width)
        return {"walk": largest, "pieces": walks, "starts": starts}

    return walk_problem(inputs, {"y": y}, scalars, takes_empty=0 not in y.shape)


def concatenation_problem(
    pieces: Sequence[Tensor], shapes: Shapes, y: TensorInfo, dim: int, order: Sequence[int]
) -> Problem | str:
    """`order` lists y's dims, the outermost in memory first.

    Pieces that are contiguous from `dim` inwards get the same rows, so that one launch can copy them all.
    """
    cut = order.index(dim)

    def find_walks(strides: Shapes) -> list[Walk]:
        outer = axes_of(y.shape, y=y.strides, **{f"x{at}": own for at, own in enumerate(strides)})
        rows = merged(outer[at] for at in order[:cut])
        walks = []
        for number, (shape, own) in enumerate(zip(shapes, strides, strict=True)):
            axes = axes_of(shape, x=own, y=y.strides)
            cols = merged(axes[at] for at in order[cut:])
            walk = Walk(rows=tuple(_for_piece(axis, number) for axis in rows), cols=cols)
            walks.append(
                walk if walk.fits and walk.has_contiguous_rows else Walk.over(axes[at] for at in order)
            )
        return walks

    starts = [0, *accumulate(shape[dim] * y.strides[dim] for shape in shapes[:-1])]
    return pieces_problem(pieces, y, shapes, starts, find_walks)


def _for_piece(axis: Axis, number: int) -> Axis:
    return Axis(size=axis.size, strides={"x": axis.strides[f"x{number}"], "y": axis.strides["y"]})
