"""index_select, gather, scatter, scatter_add and index_add: one index, along one dim."""

from typing import Any, cast

import torch
from torch import Tensor, are_deterministic_algorithms_enabled

from kernport.records import AtenOp, Benchmark, Formula, OpSpec, Options, Stage, Tensors, kernel_family
from kernport.specs.catalog import define
from kernport.specs.indexing import lowerings, samples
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
from kernport.specs.rows import wrap_dim
from kernport.specs.walks import (
    IRREGULAR,
    REAL_DTYPES,
    SQUARE,
    Staged,
    as_integer,
    as_scalar_tensor,
    by_position,
    refused,
)


def _index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices along `dim` that `index` names, as `torch.index_select`."""
    return torch.index_select(input, dim, index)


def _gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """One element for each of `index`, as `torch.gather`."""
    return torch.gather(input, dim, index, sparse_grad=sparse_grad)


def _scatter(
    input: Tensor, dim: int, index: Tensor, src: Any = None, *, value: float | None = None,
    reduce: str | None = None,
) -> Tensor:  # fmt: skip
    """A copy with `src`, a tensor or a number, written or added where `index` says. As `torch.scatter`."""
    if (src is None) == (value is None):
        raise TypeError("scatter expects either src or value")
    if src is None:
        reduction: dict[str, Any] = {} if reduce is None else {"reduce": reduce}
        return torch.scatter(input, dim, index, value=cast(float, value), **reduction)
    if reduce is None:
        return torch.scatter(input, dim, index, src)
    if reduce == "add" and isinstance(src, Tensor):
        return torch.scatter_add(input, dim, index, src)
    return torch.scatter(input, dim, index, src, reduce=reduce)


def _scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """A copy with `src` added where `index` says, as `torch.scatter_add`."""
    return torch.scatter_add(input, dim, index, src)


def _index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    """A copy with `alpha * source` added to the slices that `index` names, as `torch.index_add`."""
    return torch.index_add(input, dim, index, source, alpha=alpha)


def _staged(dim: Any, tensors: Tensors, *options: Any) -> Staged:
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            return IRREGULAR
    dim = as_integer(dim)
    return IRREGULAR if dim is None else (tensors, (dim, *options))


def _staged_scatter(dim: Any, tensors: Tensors, option: Any) -> Staged:
    """Only the lowering of an in-place op turns on the last option, `overwrites`."""
    return _staged(dim, tensors, option, are_deterministic_algorithms_enabled(), False)


def _gather_arguments(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Staged:
    return "its gradient is to be sparse" if sparse_grad else _staged(dim, (input, index))


def _scatter_arguments(
    input: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None, reduce: str | None = None
) -> Staged:
    if value is not None:
        if isinstance(value, Tensor):
            return IRREGULAR
        src = value if src is None else None
    if reduce not in (None, "add"):
        return "only a sum has a kernel"
    if not isinstance(src, Tensor) and isinstance(index, Tensor):
        scalar = as_scalar_tensor(input, src)
        src = None if scalar is None else scalar.expand(index.shape)
    return _staged_scatter(dim, (input, src, index), reduce is not None)


def _index_add_arguments(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Staged:
    if not isinstance(alpha, (int, float)):
        return IRREGULAR
    return _staged_scatter(dim, (input, source, index), alpha)


def _scatter_stage(
    input: Tensor, src: Tensor, index: Tensor, dim: int, accumulates: bool, *_: bool
) -> Tensor:
    return _scatter(input, dim, index, src, reduce="add" if accumulates else None)


def _index_add_stage(
    input: Tensor, source: Tensor, index: Tensor, dim: int, alpha: float, *_: bool
) -> Tensor:
    return torch.index_add(input, dim, index, source, alpha=alpha)


def _by_slices(input: Tensor, index: Tensor, dim: int) -> Indexing | None:
    dim = wrap_dim(dim, input.dim())
    if index.dtype not in INDEX_DTYPES or index.dim() > 1 or not (input.dim() or index.numel() == 1):
        return None
    return Indexing(
        shape=[index.numel() if at == dim else size for at, size in enumerate(input.shape)],
        table_dims=[None if at == dim else at for at in range(input.dim())],
        indexed_dims=[dim],
        first_index_dim=dim,
        last_index_dim=dim,
    )


def _by_elements(input: Tensor, index: Tensor, dim: int) -> Indexing | None:
    dim = wrap_dim(dim, input.dim())
    if index.dtype not in INDEX_DTYPES or not _fits_within(index, input, but=dim):
        return None
    return Indexing(
        shape=index.shape,
        table_dims=[None if at == dim else at for at in range(index.dim())],
        indexed_dims=[dim],
        first_index_dim=0,
        last_index_dim=index.dim() - 1,
    )


def _fits_within(index: Tensor, other: Tensor, but: int | None = None) -> bool:
    sizes, limits = index.shape or (1,), other.shape or (1,)
    return len(sizes) == len(limits) and all(sizes[at] <= limits[at] for at in range(len(sizes)) if at != but)


def _describe_index_select(verify: Any, input: Tensor, index: Tensor, dim: int) -> Any:
    if indexing := _by_slices(input, index, dim):
        return gather_problem(verify, input, [index], indexing)
    return refused(_index_select, input, dim, index)


def _describe_gather(verify: Any, input: Tensor, index: Tensor, dim: int) -> Any:
    if indexing := _by_elements(input, index, dim):
        return gather_problem(verify, input, [index], indexing)
    return refused(_gather, input, dim, index)


def _describe_scatter(verify: Any, input: Tensor, src: Tensor, index: Tensor, *options: Any) -> Any:
    dim, accumulates, ordered, overwrites = options
    indexing = _by_elements(input, index, dim)
    if not (indexing and src.dtype == input.dtype and _fits_within(index, src)):
        return refused(_scatter_stage, input, src, index, *options)
    return scatter_problem(
        verify, input, src, [index], indexing, accumulates=accumulates, ordered=ordered, overwrites=overwrites
    )


def _is_valid_alpha(dtype: torch.dtype, alpha: float) -> bool:
    """Whether PyTorch's cast of `alpha` to the dtype keeps its value."""
    if dtype.is_floating_point or dtype.is_complex:
        return abs(alpha) <= torch.finfo(dtype).max
    if dtype == torch.bool or isinstance(alpha, (bool, float)):
        return alpha == 1
    return torch.iinfo(dtype).min <= alpha <= torch.iinfo(dtype).max


def _describe_index_add(verify: Any, input: Tensor, source: Tensor, index: Tensor, *options: Any) -> Any:
    dim, alpha, ordered, overwrites = options
    indexing = _by_slices(input, index, dim)
    takes_alpha = _is_valid_alpha(input.dtype, alpha)
    if not (
        indexing and takes_alpha and source.dtype == input.dtype and list(source.shape) == indexing.shape
    ):
        return refused(_index_add_stage, input, source, index, *options)
    return scatter_problem(
        verify,
        input,
        source,
        [index],
        indexing,
        accumulates=True,
        alpha=alpha,
        ordered=ordered,
        overwrites=overwrites,
    )


def _save_gather(tensors: Tensors, options: Options, *_: Any) -> tuple[Tensors, Options]:
    input, index = tensors
    return (index,), (input.shape, *options)


def _save_scatter(tensors: Tensors, options: Options, *_: Any) -> tuple[Tensors, Options]:
    (_input, source, index), (dim, accumulates_or_alpha, _ordered, _overwrites) = tensors, options
    return (index,), (source.shape, dim, accumulates_or_alpha)


def _index_select_gradients(
    call: Any, _: Any, upstream: Tensor, index: Tensor, shape: Any, dim: int
) -> Tensors:
    return (call(index_add, broadcast_zeros(upstream, shape), dim, index, upstream),)


def _gather_gradients(call: Any, _: Any, upstream: Tensor, index: Tensor, shape: Any, dim: int) -> Tensors:
    return (call(scatter, broadcast_zeros(upstream, shape), dim, index, upstream, reduce="add"),)


def _scatter_gradients(
    call: Any, needs_grad: Any, upstream: Tensor, index: Tensor, shape: Any, dim: int, accumulates: bool
) -> Tensors:
    needs_input, needs_src, *_ = needs_grad
    dinput = upstream if accumulates or not needs_input else call(scatter, upstream, dim, index, 0)
    if not needs_src:
        return (dinput,)
    if not index.numel():
        return dinput, upstream.new_zeros(shape)
    dsrc = call(gather, upstream, dim, index)
    if index.dim() == len(shape) and index.shape != shape:  # the rest of src was not read
        padding = [end for size, used in zip(shape, index.shape, strict=True) for end in (size - used, 0)]
        return dinput, torch.nn.functional.pad(dsrc, padding[::-1])
    return dinput, dsrc.reshape(shape)


def _index_add_gradients(
    call: Any, needs_grad: Any, upstream: Tensor, index: Tensor, shape: Any, dim: int, alpha: float
) -> Tensors:
    _, needs_source, *_ = needs_grad
    if not needs_source:
        return (upstream,)
    dsource = call(index_select, upstream, dim, index).reshape(shape)
    return upstream, dsource if alpha == 1 else dsource * alpha


def _slices_example(tensor: Tensor, dim: int) -> tuple[Any, ...]:
    return tensor, dim, random_index(tensor, tensor.shape[dim], tensor.shape[dim])


def _elements_example(tensor: Tensor, dim: int) -> tuple[Any, ...]:
    return tensor, dim, random_index(tensor, tensor.shape[dim], *tensor.shape)


def _with_source(input: Tensor, dim: int, index: Tensor) -> tuple[Any, ...]:
    return input, dim, index, input.detach().flip(0).requires_grad_(input.requires_grad)


def _selected(input: Tensor, dim: int, index: Tensor) -> tuple[torch.device, int]:
    slices = input.shape[dim] if -input.dim() <= dim < input.dim() else 1
    return input.device, input.numel() // max(slices, 1) * index.numel()


def _scatter_forward() -> Stage:
    """Plans are cached by stage, so each op has its own."""
    schema = (
        "(Tensor input, Tensor src, Tensor index, int dim, bool accumulates, bool ordered, bool overwrites)"
    )
    return checked_stage(schema, _scatter_stage, _describe_scatter)


_IN_ORDER = by_position("input", "dim", "index", "src")

index_select = define(
    OpSpec(
        name="index_select",
        reference=_index_select,
        arguments=lambda input, dim, index: _staged(dim, (input, index)),
        forward=checked_stage(
            "(Tensor input, Tensor index, int dim)",
            lambda input, index, dim: torch.index_select(input, dim, index),
            _describe_index_select,
        ),
        formula=Formula(save=_save_gather, gradients=_index_select_gradients),
        results=1,
        sums_in_any_order=True,
        kernels=kernel_family("index_select", stages="forward", dtypes=REAL_DTYPES, **GATHER_SCHEDULES),
        aten=[AtenOp(name="index_select", arguments=_IN_ORDER, work=_selected)],
        lowerings=lowerings.INDEX_SELECT,
        samples=samples.INDEX_SELECT,
        error_samples=samples.INDEX_SELECT_ERRORS,
        benchmarks=[Benchmark(shape=SQUARE, dim=0)],
        traffic=lambda input, dim, index: (2 * input.nbytes, 2 * input.nbytes),
        example=_slices_example,
    )
)
gather = define(
    OpSpec(
        name="gather",
        reference=_gather,
        arguments=_gather_arguments,
        forward=checked_stage(
            "(Tensor input, Tensor index, int dim)",
            lambda input, index, dim: torch.gather(input, dim, index),
            _describe_gather,
        ),
        formula=Formula(save=_save_gather, gradients=_gather_gradients),
        results=1,
        sums_in_any_order=True,
        kernels=kernel_family("gather", stages="forward", dtypes=REAL_DTYPES, **GATHER_SCHEDULES),
        aten=[
            AtenOp(
                name="gather",
                arguments=_IN_ORDER,
                work=lambda input, dim, index, **_: (input.device, index.numel()),
            )
        ],
        lowerings=lowerings.GATHER,
        samples=samples.GATHER,
        error_samples=samples.GATHER_ERRORS,
        benchmarks=[Benchmark(shape=SQUARE)],
        traffic=lambda input, dim, index: (2 * input.nbytes + index.nbytes,) * 2,
        example=_elements_example,
    )
)
scatter = define(
    OpSpec(
        name="scatter",
        reference=_scatter,
        arguments=_scatter_arguments,
        forward=_scatter_forward(),
        formula=Formula(save=_save_scatter, gradients=_scatter_gradients),
        results=1,
        sums_in_any_order=True,
        kernels=kernel_family("scatter", stages="forward", dtypes=REAL_DTYPES, **SCATTER_SCHEDULES),
        aten=[AtenOp(name=f"scatter.{overload}", arguments=_IN_ORDER) for overload in ("src", "value")],
        lowerings=lowerings.SCATTER,
        samples=samples.SCATTER,
        error_samples=samples.SCATTER_ERRORS,
        benchmarks=[Benchmark(shape=SQUARE)],
        traffic=lambda input, dim, index, src: (3 * input.nbytes + index.nbytes,) * 2,
        example=lambda tensor, dim: _with_source(*_elements_example(tensor, dim)),
    )
)
scatter_add = define(
    OpSpec(
        name="scatter_add",
        reference=_scatter_add,
        arguments=lambda input, dim, index, src: _staged_scatter(dim, (input, src, index), True),
        forward=_scatter_forward(),
        formula=Formula(save=_save_scatter, gradients=_scatter_gradients),
        results=1,
        sums_in_any_order=True,
        kernels=kernel_family("scatter_add", stages="forward", dtypes=REAL_DTYPES, **SCATTER_SCHEDULES),
        lowerings=lowerings.SCATTER_ADD,
        samples=samples.SCATTER_ADD,
        error_samples=samples.SCATTER_ERRORS,
        benchmarks=[Benchmark(shape=SQUARE)],
        traffic=lambda input, dim, index, src: (3 * input.nbytes + index.nbytes,) * 2,
        example=lambda tensor, dim: _with_source(*_elements_example(tensor, dim)),
    )
)
index_add = define(
    OpSpec(
        name="index_add",
        reference=_index_add,
        arguments=_index_add_arguments,
        forward=checked_stage(
            "(Tensor input, Tensor source, Tensor index, int dim, Scalar alpha, bool ordered, "
            "bool overwrites)",
            _index_add_stage,
            _describe_index_add,
        ),
        formula=Formula(save=_save_scatter, gradients=_index_add_gradients),
        results=1,
        sums_in_any_order=True,
        kernels=kernel_family("index_add", stages="forward", dtypes=REAL_DTYPES, **SCATTER_SCHEDULES),
        aten=[AtenOp(name="index_add", arguments=by_position("input", "dim", "index", "source"))],
        lowerings=lowerings.INDEX_ADD,
        samples=samples.INDEX_ADD,
        error_samples=samples.INDEX_ADD_ERRORS,
        benchmarks=[Benchmark(shape=SQUARE, dim=0)],
        traffic=lambda input, dim, index, source: (3 * input.nbytes, 2 * input.nbytes),
        example=lambda tensor, dim: _with_source(*_slices_example(tensor, dim)),
    )
)
