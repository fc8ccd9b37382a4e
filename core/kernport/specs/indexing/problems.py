"""The problem of any op that reads or writes through indices.

It steps through the `values`, which are the result of a read or the source of a write. Along each of their
dims, the indexed `table` either moves in step or is left to the indices.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernport.records import Axis, Problem, Stage, TensorInfo, Tensors, Walk, axes_of, bypass, merged
from kernport.specs.validity import VALID, is_invalid
from kernport.specs.walks import Layouts, strides_in, walking_problem

INDEX_DTYPES = (torch.int64, torch.int32)
# The schedules that read through indices, and those that write.
TAKE: dict[str, Any] = {"take": "kernport.kernels.indexing.moves:Take"}
PUT: dict[str, Any] = {
    "put": "kernport.kernels.indexing.moves:Put",
    "sorted": "kernport.kernels.indexing.runs:Sorted",
}


@dataclass(frozen=True, kw_only=True)
class Indexing:
    shape: Sequence[int]
    """Of the values."""
    table_dims: Sequence[int | None]
    """For each of those dims, the table's that moves in step."""
    indexed_dims: Sequence[int]
    """The table's, one for each index."""
    first_index_dim: int
    last_index_dim: int
    """The indices broadcast to the values' dims from the first to the last."""
    wraps: bool = False
    """Whether a negative index counts from the end."""


def checked_stage(schema: str, reference: Callable[..., Tensor], describe: Callable[..., Any]) -> Stage:
    """Its second output is `valid`, which only a kernel fills.

    `describe` gets the function that verifies it, then the arguments.
    """

    def with_validity(input: Tensor, *others: Any) -> Tensors:
        return reference(input, *others).contiguous(), input.new_empty((), dtype=VALID.dtype)

    def describe_checked(*arguments: Any) -> Any:
        options = [argument for argument in arguments if not isinstance(argument, Tensor)]
        return describe(partial(_verify, bypass.bypassing(reference), options), *arguments)

    return Stage(schema=f"{schema} -> (Tensor, Tensor)", reference=with_validity, describe=describe_checked)


def _verify(reference: Callable[..., Any], options: Sequence[Any], inputs: Tensors, outputs: Tensors) -> None:
    if is_invalid(outputs[1], "an index is out of bounds"):
        reference(*(tensor.cpu() for tensor in inputs), *options)  # raises PyTorch's error, with the index
        raise IndexError("an index is out of bounds")


def read_problem(verify: Any, input: Tensor, indices: Sequence[Tensor], indexing: Indexing) -> Problem | str:
    outputs = {"y": TensorInfo.dense(indexing.shape, input.dtype), "valid": VALID}
    scalars = partial(_scalars, indexing, "x", "y")
    return walking_problem({"x": input, **_named(indices)}, outputs, scalars, verify=verify)


def write_problem(
    verify: Any, input: Tensor, source: Tensor, indices: Sequence[Tensor], indexing: Indexing, **how: Any
) -> Problem | str:
    """`how` is `accumulates`, `alpha`, and whether repeated indices must be `ordered`."""

    def scalars(layouts: Layouts) -> dict[str, Any]:
        copy = Walk.over(axes_of(input.shape, x=strides_in(layouts, "x"), y=strides_in(layouts, "y")))
        return _scalars(indexing, "y", "source", layouts) | {"copy": copy, "alpha": 1, **how}

    outputs = {"y": TensorInfo.dense(input.shape, input.dtype), "valid": VALID}
    return walking_problem({"x": input, "source": source, **_named(indices)}, outputs, scalars, verify=verify)


def _named(indices: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"index{number}": index for number, index in enumerate(indices)}


def _scalars(indexing: Indexing, table_name: str, values_name: str, layouts: Layouts) -> dict[str, Any]:
    shape, table = indexing.shape, layouts[table_name]
    assert table
    sizes, steps = table.shape or (1,), table.strides or (1,)
    before, after = indexing.first_index_dim, indexing.last_index_dim + 1
    indices = [
        (
            *[0] * before,
            *strides_in(layouts, f"index{number}", shape[before:after]),
            *[0] * (len(shape) - after),
        )
        for number in range(len(indexing.indexed_dims))
    ]
    # A dim is keyed if the place in the table depends on an index there. The others make up a slice.
    is_keyed = [
        along is None or any(index[dim] for index in indices) for dim, along in enumerate(indexing.table_dims)
    ]
    keyed_shape = [size if keyed else 1 for size, keyed in zip(shape, is_keyed, strict=True)]
    dense = TensorInfo.dense(keyed_shape, torch.int64).strides
    key = [stride * keyed for stride, keyed in zip(dense, is_keyed, strict=True)]
    moving = [0 if along is None else steps[along] for along in indexing.table_dims]
    values = strides_in(layouts, values_name, shape)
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
        # A key already has its row's place in the table, so only the values keep rows from merging.
        rows, cols = axes_of(shape, values=values), axes_of(shape, table=moving, values=values)
        scalars["slices"] = Walk(rows=_where(rows, is_keyed, True), cols=_where(cols, is_keyed, False))
    return scalars


def _where(axes: Sequence[Axis], flags: Sequence[bool], wanted: bool) -> tuple[Axis, ...]:
    return merged(axis for axis, flag in zip(axes, flags, strict=True) if flag == wanted)


def zeros_as(like: Tensor, shape: Sequence[int]) -> Tensor:
    """In one element of memory."""
    return like.new_zeros(()).expand(shape)


def random_index(like: Tensor, bound: int, *shape: int) -> Tensor:
    """For examples."""
    return torch.randint(bound, shape, device=like.device)
