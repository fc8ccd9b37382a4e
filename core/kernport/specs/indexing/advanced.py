"""Advanced indexing: index and index_put, and nonzero, which turns their masks into indices."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, are_deterministic_algorithms_enabled

from kernport.dispatch.interception import is_eager
from kernport.records import (
    AtenOp,
    Benchmark,
    Formula,
    OpSpec,
    Options,
    Stage,
    TensorInfo,
    Tensors,
    kernel_family,
)
from kernport.specs.catalog import define
from kernport.specs.indexing import lowerings, samples
from kernport.specs.indexing.compaction import compaction_problem
from kernport.specs.indexing.problems import (
    GATHER_SCHEDULES,
    INDEX_DTYPES,
    SCATTER_SCHEDULES,
    Indexing,
    broadcast_zeros,
    checked_stage,
    gather_problem,
    random_index,
    scatter_problem,
)
from kernport.specs.walks import (
    IRREGULAR,
    REAL_DTYPES,
    SQUARE,
    Staged,
    as_scalar_tensor,
    broadcast_shape,
    by_position,
    if_plain,
    refused,
)

Indices = Sequence[Tensor | None]


def _nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """The coordinates of the elements that are not zero, in order, as `torch.nonzero`."""
    return torch.nonzero(input, as_tuple=as_tuple)  # type: ignore[call-overload]


def _is_aten_index(index: Any) -> bool:
    """Whether ATen's op accepts it. Only Python's subscripts take a list or a 0-d bool."""
    return isinstance(index, Tensor) and (index.dim() > 0 or index.dtype != torch.bool)


def _index(input: Tensor, indices: Indices) -> Tensor:
    """`input[indices]`, where None stands for a whole dim."""
    if not all(item is None or _is_aten_index(item) for item in indices):
        return input[tuple(slice(None) if item is None else item for item in indices)]
    selected: Tensor = torch.ops.aten.index.Tensor(input, list(indices))
    return selected


def _index_put(input: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    """A copy with `values` written or added at `indices`, as `torch.index_put`. None is a whole dim."""
    written: Tensor = torch.ops.aten.index_put.default(input, list(indices), values, accumulate)
    return written


def _nonzero_arguments(input: Tensor, *, as_tuple: bool = False) -> Staged:
    if not isinstance(input, Tensor) or type(as_tuple) is not bool:
        return IRREGULAR
    input = input.detach()
    return (input.reshape(1) if as_tuple and not input.dim() else input,), (as_tuple,)


def _coordinates(ndim: int, count: int) -> TensorInfo:
    """Column-major, as in PyTorch."""
    return TensorInfo(shape=(count, ndim), strides=(1, max(count, 1)), dtype=torch.int64)


def _integer_indices(input: Any, indices: Any) -> list[Tensor | None] | str:
    """The indices on the input's device, with each mask replaced by its nonzero coordinates."""
    if not (isinstance(input, Tensor) and isinstance(indices, (list, tuple))):
        return IRREGULAR
    found: list[Tensor | None] = []
    for index in indices:
        if index is None:
            found.append(None)
            continue
        if not isinstance(index, Tensor):
            return IRREGULAR
        if index.dtype != torch.bool:
            found.append(index)
        elif not index.dim() or index.shape != input.shape[len(found) : len(found) + index.dim()]:
            return IRREGULAR
        elif index.is_meta or not is_eager((index,)):
            return "it is traced, and a mask's positions depend on values"
        else:
            found += nonzero(index if input.is_cpu else index.to(input.device), as_tuple=True)
    return [index.to(input.device) if index is not None and index.is_cpu else index for index in found]


def _staged(tensors: Tensors, indices: Any, *options: Any) -> Staged:
    positions = _integer_indices(tensors[0], indices)
    if isinstance(positions, str):
        return positions
    dims = tuple([dim for dim, index in enumerate(positions) if index is not None])
    if not dims or len(positions) > tensors[0].dim():
        return IRREGULAR
    return (*tensors, *[positions[dim] for dim in dims]), (dims, *options)


def _index_put_arguments(input: Tensor, indices: Indices, values: Any, accumulate: bool = False) -> Staged:
    if not (isinstance(input, Tensor) and isinstance(values, Tensor) and type(accumulate) is bool):
        return IRREGULAR
    if values.is_cpu and not input.is_cpu and values.dim() == 0 and values.dtype == input.dtype:
        if any(isinstance(index, Tensor) and index.dtype == torch.bool for index in indices):
            return "PyTorch fills through a mask without waiting for the device"
        values = as_scalar_tensor(input, values)
    # PyTorch's accumulation is deterministic on a GPU too.
    ordered = accumulate or are_deterministic_algorithms_enabled()
    return _staged((input, values), indices, accumulate, ordered, False)


def _with_nones(indices: Sequence[Tensor], dims: Sequence[int]) -> Indices:
    by_dim = dict(zip(dims, indices, strict=True))
    return [by_dim.get(dim) for dim in range(dims[-1] + 1)]


def _index_stage(input: Tensor, *others: Any) -> Tensor:
    *indices, dims = others
    return _index(input, _with_nones(indices, dims))


def _index_put_stage(input: Tensor, values: Tensor, *others: Any) -> Tensor:
    *indices, dims, accumulate, _ordered, _overwrites = others
    return _index_put(input, _with_nones(indices, dims), values, accumulate)


def _advanced_indexing(input: Tensor, indices: Sequence[Tensor], dims: Sequence[int]) -> Indexing | None:
    """NumPy's rule: the indices' dims replace the indexed dims if those are adjacent, and else come first."""
    common = broadcast_shape(*(index.shape for index in indices))
    if common is None or any(index.dtype not in INDEX_DTYPES for index in indices):
        return None
    whole = [dim for dim in range(input.dim()) if dim not in dims]
    first = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    sizes = [input.shape[dim] for dim in whole]
    return Indexing(
        shape=[*sizes[:first], *common, *sizes[first:]],
        table_dims=[*whole[:first], *[None] * len(common), *whole[first:]],
        indexed_dims=dims,
        first_index_dim=first,
        last_index_dim=first + len(common) - 1,
        wraps=True,
    )


def _describe_index(verify: Any, input: Tensor, *others: Any) -> Any:
    *indices, dims = others
    if indexing := _advanced_indexing(input, indices, dims):
        return gather_problem(verify, input, indices, indexing)
    return refused(_index_stage, input, *others)


def _describe_index_put(verify: Any, input: Tensor, values: Tensor, *others: Any) -> Any:
    *indices, dims, accumulates, ordered, overwrites = others
    indexing = _advanced_indexing(input, indices, dims)
    if not (
        indexing
        and values.dtype == input.dtype
        and broadcast_shape(values.shape, indexing.shape) == indexing.shape
    ):
        return refused(_index_put_stage, input, values, *others)
    return scatter_problem(
        verify,
        input,
        values,
        indices,
        indexing,
        accumulates=accumulates,
        ordered=ordered,
        overwrites=overwrites,
    )


def _save_index(tensors: Tensors, options: Options, *_: Any) -> tuple[Tensors, Options]:
    (input, *indices), (dims,) = tensors, options
    return tuple(indices), (dims, input.shape)


def _save_index_put(tensors: Tensors, options: Options, *_: Any) -> tuple[Tensors, Options]:
    (_input, _values, *indices), (dims, accumulate, _ordered, _overwrites) = tensors, options
    return tuple(indices), (dims, accumulate)


def _index_gradients(call: Any, _: Any, upstream: Tensor, *saved: Any) -> Tensors:
    *indices, dims, shape = saved
    return (call(index_put, broadcast_zeros(upstream, shape), _with_nones(indices, dims), upstream, True),)


def _index_put_gradients(call: Any, needs_grad: Any, upstream: Tensor, *saved: Any) -> Tensors:
    *tensors, dims, accumulate = saved
    indices, dinput = _with_nones(tensors, dims), upstream
    needs_input, needs_values, *_ = needs_grad
    if needs_input and not accumulate:
        dinput = call(index_put, upstream, indices, upstream.new_zeros(()))
    return dinput, call(index, upstream, indices) if needs_values else None


def _from_aten(input: Tensor, indices: Indices, *others: Any) -> dict[str, Any] | None:
    """A call with a mask is left to PyTorch, which turns it into indices with `nonzero`."""
    if any(index is not None and index.dtype == torch.bool for index in indices):
        return None
    return by_position("input", "indices", "values", "accumulate")(input, indices, *others)


def _selected(input: Tensor, indices: Indices) -> tuple[torch.device, int]:
    counts = {dim: index.numel() for dim, index in enumerate(indices) if index is not None}
    whole = math.prod([size for dim, size in enumerate(input.shape) if dim not in counts])
    return input.device, whole * max(counts.values(), default=0)


def _example(tensor: Tensor, dim: int) -> tuple[Any, ...]:
    rows = tensor.shape[0]
    return tensor, [random_index(tensor, rows, rows)]


nonzero = define(
    OpSpec(
        name="nonzero",
        reference=_nonzero,
        arguments=_nonzero_arguments,
        forward=Stage(
            schema="(Tensor input, bool as_tuple) -> Tensor",
            reference=lambda input, _: torch.nonzero(input),
            describe=lambda input, _: compaction_problem(
                {"mask": input}, input.shape, partial(_coordinates, input.dim())
            ),
            traceable=False,
        ),
        present=lambda coordinates, options: coordinates.unbind(1) if options[0] else coordinates,
        kernels=kernel_family(
            "nonzero",
            stages="forward",
            dtypes=REAL_DTYPES,
            compaction="kernport.kernels.indexing.compaction:Compaction",
        ),
        aten=[AtenOp(name="nonzero", arguments=by_position("input"))],
        samples=samples.NONZERO,
        benchmarks=[Benchmark(shape=SQUARE, dtype=torch.bool)],
        traffic=lambda input: (input.nbytes + 4 * input.dim() * input.numel(), 0),
    )
)
index = define(
    OpSpec(
        name="index",
        reference=_index,
        arguments=lambda input, indices: _staged((input,), indices),
        forward=checked_stage("(Tensor input, Tensor[] indices, int[] dims)", _index_stage, _describe_index),
        formula=Formula(save=_save_index, gradients=_index_gradients),
        results=1,
        kernels=kernel_family("index", stages="forward", dtypes=REAL_DTYPES, **GATHER_SCHEDULES),
        aten=[
            AtenOp(
                name="index.Tensor",
                arguments=_from_aten,
                work=_selected,
                same_strides=if_plain("input", "indices"),
            )
        ],
        lowerings=lowerings.INDEX,
        samples=samples.INDEX,
        error_samples=samples.INDEX_ERRORS,
        benchmarks=[Benchmark(shape=SQUARE)],
        traffic=lambda input, indices: (2 * input.nbytes, 2 * input.nbytes),
        example=_example,
    )
)
index_put = define(
    OpSpec(
        name="index_put",
        reference=_index_put,
        arguments=_index_put_arguments,
        forward=checked_stage(
            "(Tensor input, Tensor values, Tensor[] indices, int[] dims, bool accumulate, bool ordered, "
            "bool overwrites)",
            _index_put_stage,
            _describe_index_put,
        ),
        formula=Formula(save=_save_index_put, gradients=_index_put_gradients),
        results=1,
        kernels=kernel_family("index_put", stages="forward", dtypes=REAL_DTYPES, **SCATTER_SCHEDULES),
        aten=[AtenOp(name="index_put", arguments=_from_aten, same_strides=if_plain("input"))],
        lowerings=lowerings.INDEX_PUT,
        samples=samples.INDEX_PUT,
        error_samples=samples.INDEX_PUT_ERRORS,
        benchmarks=[Benchmark(shape=SQUARE)],
        traffic=lambda input, *_: (3 * input.nbytes, 2 * input.nbytes),
        example=lambda tensor, dim: (*_example(tensor, dim), tensor.detach().flip(0), True),
    )
)
