"""sort and topk. NaN is the largest value, -0 equals 0, and of equal values the lower index comes first."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernport.records import (
    Benchmark,
    Formula,
    Kernel,
    Lowering,
    Needless,
    OpSpec,
    Options,
    Problem,
    Stage,
    TensorInfo,
    Tensors,
)
from kernport.specs.catalog import define
from kernport.specs.indexing.along_dim import scatter
from kernport.specs.indexing.problems import broadcast_zeros
from kernport.specs.rows import ordered_problem, wrap_dim
from kernport.specs.sorting import samples
from kernport.specs.walks import IRREGULAR, REAL_DTYPES, Staged, as_integer

_MERGED = "kernport.kernels.sorting.schedules:Merged"
_RADIX = "kernport.kernels.sorting.radix_schedules:Radix"
_SELECTED = "kernport.kernels.sorting.radix_schedules:Selected"
_FILTERED = "kernport.kernels.sorting.schedules:Filtered"


def _sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Any:
    """The sorted `values` and their `indices`, as `torch.sort`. It is stable whatever `stable` says."""
    if isinstance(input, Tensor) and input.is_floating_point() and not input.is_cpu:
        # ATen's radix sort puts a NaN first if its sign bit is set.
        keys = input.detach().masked_fill(input.isnan(), torch.nan)
        indices = torch.argsort(keys, dim=dim, descending=descending, stable=True)
        values = input.gather(dim, indices)
    else:
        values, indices = torch.sort(input, dim=dim, descending=descending, stable=True)
    return torch.return_types.sort((values.contiguous(), indices.contiguous()))


def _topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """The `k` largest or smallest `values` and their `indices`, as `torch.topk`.

    They are in order whatever `sorted` says, and a tie goes to the lower index.
    """
    if isinstance(_topk_arguments(input, k, dim, largest, sorted), str):
        return torch.topk(input, k, dim, largest, sorted)
    return torch.return_types.topk(_leading(input, int(dim), largest, as_integer(k)))


def _leading(input: Tensor, dim: int, descending: bool, k: Any) -> Tensors:
    """`torch.topk` leaves the order of ties open, so this is the start of a stable sort."""
    shape = _result_shape(input, dim, k)
    return tuple(part[tuple(map(slice, shape))].contiguous() for part in _sort(input, dim, descending))


def _result_shape(input: Tensor, dim: int, k: int | None) -> list[int]:
    dim = wrap_dim(dim, input.dim())
    if k is not None and not 0 <= k <= (input.shape[dim] if input.dim() else 1):
        raise RuntimeError("selected index k out of range")
    return [k if at == dim and k is not None else size for at, size in enumerate(input.shape)]


def _sort_arguments(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Staged:
    axis = as_integer(dim)
    if not isinstance(input, Tensor) or axis is None or not isinstance(descending, bool):
        return IRREGULAR
    return (input,), (axis, descending)


def _topk_arguments(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Staged:
    staged, count = _sort_arguments(input, dim, largest), k if isinstance(k, torch.SymInt) else as_integer(k)
    if isinstance(staged, str) or count is None or not isinstance(sorted, bool):
        return IRREGULAR
    if input.dtype == torch.bool or input.is_complex():
        return IRREGULAR
    if count == 0 and input.dim():
        return Needless("an empty result needs no kernel")
    return staged[0], (*staged[1], count)


def _describe(input: Tensor, dim: int, descending: bool, k: int | None = None) -> Problem:
    shape = _result_shape(input, dim, k)
    outputs = {
        "values": TensorInfo.dense(shape, input.dtype),
        "indices": TensorInfo.dense(shape, torch.int64),
    }
    problem = ordered_problem(
        {"x": input},
        outputs,
        ("x", *outputs),
        dim=wrap_dim(dim, input.dim()),
        scalars={"descending": descending},
    )
    if k is None:
        return problem
    kept, tensors = k if shape else 1, dict(problem.tensors)
    for name in outputs:
        tensors[name] = (view := tensors[name]) and replace(view, shape=(*view.shape[:2], kept))
    return replace(problem, sizes={**problem.sizes, "k": kept}, tensors=tensors)


def _save(tensors: Tensors, options: Options, outputs: Tensors, _: Any) -> tuple[Tensors, Options]:
    return (outputs[1],), (tensors[0].shape, options[0])


def _gradients(
    call: Any, _: Any, upstream: Tensor, __: Any, indices: Tensor, shape: Any, dim: int
) -> Tensors:
    return (call(scatter, broadcast_zeros(upstream, shape), dim, indices, upstream),)


def _lowered_sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Tensors:
    """ATen's results keep the input's order of dims in memory, so the op gets the dims in that order."""
    dim = wrap_dim(dim, input.dim())
    if input.is_contiguous():
        return tuple(sort(input, dim, descending))
    strides = torch.empty_like(input, device="meta").stride()
    order = sorted(range(input.dim()), key=lambda at: -strides[at])
    results = sort(input.permute(order), order.index(dim), descending)
    return tuple(result.as_strided(input.shape, strides) for result in results)


def _lowered_topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, _: bool = True) -> Tensors:
    shape = _result_shape(input, dim, k)
    if 0 in shape:
        return input.new_empty(shape), input.new_empty(shape, dtype=torch.int64)
    return tuple(topk(input, k, dim, largest))


def _traffic(input: Tensor, dim: int, k: int) -> tuple[int, int]:
    results = input.numel() // input.shape[dim] * k * (input.itemsize + torch.int64.itemsize)
    return (input.nbytes + results,) * 2


_SCATTERED = Formula(save=_save, gradients=_gradients)

sort = define(
    OpSpec(
        name="sort",
        reference=_sort,
        arguments=_sort_arguments,
        forward=Stage(
            schema="(Tensor input, int dim, bool descending) -> (Tensor, Tensor)",
            reference=lambda input, dim, descending: tuple(_sort(input, dim, descending)),
            describe=_describe,
        ),
        formula=_SCATTERED,
        present=lambda outputs, _: torch.return_types.sort(outputs),
        kernels=[
            Kernel(name="sort_radix", op="sort", code=_RADIX, dtypes=REAL_DTYPES, needs_threads=True),
            Kernel(name="sort_merged", op="sort", code=_MERGED, dtypes=REAL_DTYPES),
        ],
        lowerings=[Lowering(name=name, call=_lowered_sort) for name in ("sort", "sort.stable")],
        samples=samples.SORT,
        error_samples=samples.SORT_ERRORS,
        benchmarks=[
            Benchmark(shape=(4096, 1024), dtype=torch.float32),
            Benchmark(shape=(64, 128256), dtype=torch.float32),
        ],
        traffic=lambda input, dim: _traffic(input, dim, input.shape[dim]),
        example=lambda tensor, dim: (tensor, dim),
    )
)
topk = define(
    OpSpec(
        name="topk",
        reference=_topk,
        arguments=_topk_arguments,
        forward=Stage(
            schema="(Tensor input, int dim, bool largest, SymInt k) -> (Tensor, Tensor)",
            reference=_leading,
            describe=_describe,
        ),
        formula=_SCATTERED,
        present=lambda outputs, _: torch.return_types.topk(outputs),
        kernels=[
            Kernel(name="topk_selected", op="topk", code=_SELECTED, dtypes=REAL_DTYPES, needs_threads=True),
            Kernel(name="topk_filtered", op="topk", code=_FILTERED, dtypes=REAL_DTYPES),
            Kernel(name="topk_radix", op="topk", code=_RADIX, dtypes=REAL_DTYPES, needs_threads=True),
            Kernel(name="topk_merged", op="topk", code=_MERGED, dtypes=REAL_DTYPES),
        ],
        lowerings=[Lowering(name="topk", call=_lowered_topk)],
        samples=samples.TOPK,
        error_samples=samples.TOPK_ERRORS,
        benchmarks=[
            Benchmark(shape=(32768, 128), dtype=torch.float32, variant={"k": 8}),
            Benchmark(shape=(1024, 128256), variant={"k": 50}),
        ],
        traffic=lambda input, k, dim: _traffic(input, dim, k),
        example=lambda tensor, dim, k=8: (tensor, min(k, tensor.shape[dim]), dim),
    )
)
