"""The problem of every gather and scatter.

It traverses the `values`, which are a gather's output or a scatter's source. Along each of their dims, the
indexed `table` either advances with them or is addressed by the indices.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernport.records import Axis, Problem, Stage, TensorInfo, Tensors, Walk, axes_of, bypass, merged
from kernport.specs.validity import VALID, is_invalid
from kernport.specs.walks import Layouts, broadcast_strides, walk_problem

INDEX_DTYPES = (torch.int64, torch.int32)
# The gather and scatter schedules.
GATHER_SCHEDULES: dict[str, Any] = {"take": "kernport.kernels.indexing.gather_scatter:Take"}
SCATTER_SCHEDULES: dict[str, Any] = {
    "put": "kernport.kernels.indexing.gather_scatter:Put",
    "sorted": "kernport.kernels.indexing.segmented:Sorted",
}


@dataclass(frozen=True, kw_only=True)
class Indexing:
    shape: Sequence[int]
    """The values' shape."""
    table_dims: Sequence[int | None]
    """For each dim of the values, the table's dim that advances with it, if any."""
    indexed_dims: Sequence[int]
    """The table's dim that each index addresses."""
    first_index_dim: int
    last_index_dim: int
    """The indices broadcast to the values' dims from the first to the last."""
    wraps: bool = False
    """Whether a negative index counts from the end."""


def checked_stage(schema: str, reference: Callable[..., Tensor], describe: Callable[..., Any]) -> Stage:
    """A stage with bounds checks. Its second output is `valid`, which only a kernel fills.

    `describe` gets the function that verifies `valid`, then the arguments.
    """

    def with_validity(input: Tensor, *others: Any) -> Tensors:
        return reference(input, *others).contiguous(), input.new_empty((), dtype=VALID.dtype)

    def describe_checked(*arguments: Any) -> Any:
        options = [argument for argument in arguments if not isinstance(argument, Tensor)]
        return describe(partial(_verify, bypass.bypassing(reference), options), *arguments)

    return Stage(schema=f"{schema} -> (Tensor, Tensor)", reference=with_validity, describe=describe_checked)


def _verify(reference: Callable[..., Any], options: Sequence[Any], inputs: Tensors, outputs: Tensors) -> None:
    _, valid = outputs
    if is_invalid(valid, "an index is out of bounds"):
        reference(*(tensor.cpu() for tensor in inputs), *options)  # raises PyTorch's error, with the index
        raise IndexError("an index is out of bounds")


def gather_problem(
    verify: Any, input: Tensor, indices: Sequence[Tensor], indexing: Indexing
) -> Problem | str:
    outputs = {"y": TensorInfo.dense(indexing.shape, input.dtype), "valid": VALID}
    scalars = partial(indexing_scalars, indexing, "x", "y")
    return walk_problem({"x": input, **_named(indices)}, outputs, scalars, verify=verify)


def scatter_problem(
    verify: Any, input: Tensor, source: Tensor, indices: Sequence[Tensor], indexing: Indexing,
    *, overwrites: bool, **how: Any,
) -> Problem | str:  # fmt: skip
    """`how` has `accumulates`, `alpha`, and `ordered`: whether duplicate indices need a fixed order.

    `overwrites` lets the result be the input itself, where a walk can address that.
    """

    def scalars(layouts: Layouts) -> dict[str, Any]:
        copy = Walk.over(
            axes_of(input.shape, x=broadcast_strides(layouts, "x"), y=broadcast_strides(layouts, "y"))
        )
        return indexing_scalars(indexing, "y", "source", layouts) | {"copy": copy, "alpha": 1, **how}

    inputs = {"x": input, "source": source, **_named(indices)}
    if overwrites:
        outputs = {"y": TensorInfo.of(input), "valid": VALID}
        problem = walk_problem(inputs, outputs, scalars, verify=verify, reused={"y": "x"})
        if isinstance(problem, Problem) and "x" not in problem.copied:
            return problem
    outputs = {"y": TensorInfo.dense(input.shape, input.dtype), "valid": VALID}
    return walk_problem(inputs, outputs, scalars, verify=verify)


def _named(indices: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"index{number}": index for number, index in enumerate(indices)}


def indexing_scalars(
    indexing: Indexing, table_name: str, values_name: str, layouts: Layouts
) -> dict[str, Any]:
    shape, table = indexing.shape, layouts[table_name]
    assert table
    sizes, steps = table.shape or (1,), table.strides or (1,)
    before, after = indexing.first_index_dim, indexing.last_index_dim + 1
    indices = [
        (
            *[0] * before,
            *broadcast_strides(layouts, f"index{number}", shape[before:after]),
            *[0] * (len(shape) - after),
        )
        for number in range(len(indexing.indexed_dims))
    ]
    # A dim is keyed if the table's offset along it depends on an index. The other dims form a slice.
    is_keyed = [
        along is None or any(index[dim] for index in indices) for dim, along in enumerate(indexing.table_dims)
    ]
    keyed_shape = [size if keyed else 1 for size, keyed in zip(shape, is_keyed, strict=True)]
    dense = TensorInfo.dense(keyed_shape, torch.int64).strides
    key = [stride * keyed for stride, keyed in zip(dense, is_keyed, strict=True)]
    moving = [0 if along is None else steps[along] for along in indexing.table_dims]
    values = broadcast_strides(layouts, values_name, shape)
    scalars: dict[str, Any] = {
        "walk": Walk.over(
            axes_of(shape, table=moving, values=values, index=key if indices[1:] else indices[0])
        ),
        "keyed": tuple(Walk.over(axes_of(keyed_shape, table=moving, index=index)) for index in indices),
        "bounds": [sizes[dim] for dim in indexing.indexed_dims],
        "steps": [steps[dim] for dim in indexing.indexed_dims],
        "wraps": indexing.wraps,
    }
    if table_name == "y":
        # A key already holds its row's offset in the table, so only the values' strides keep rows from
        # coalescing.
        rows, cols = axes_of(shape, values=values), axes_of(shape, table=moving, values=values)
        scalars["slices"] = Walk(rows=_where(rows, is_keyed, True), cols=_where(cols, is_keyed, False))
    return scalars


def _where(axes: Sequence[Axis], flags: Sequence[bool], wanted: bool) -> tuple[Axis, ...]:
    return merged(axis for axis, flag in zip(axes, flags, strict=True) if flag == wanted)


def broadcast_zeros(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Zeros that take one element of memory."""
    return like.new_zeros(()).expand(shape)


def random_index(like: Tensor, bound: int, *shape: int) -> Tensor:
    """For an op's `example`."""
    return torch.randint(bound, shape, device=like.device)
