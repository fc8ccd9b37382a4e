"""cat and vstack."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from kernport.records import (
    AtenOp,
    Benchmark,
    Formula,
    Kernel,
    Lowering,
    OpSpec,
    Problem,
    Stage,
    TensorInfo,
    Tensors,
    kernel_family,
)
from kernport.specs.catalog import define
from kernport.specs.common import another_like
from kernport.specs.indexing import shape_samples as samples
from kernport.specs.indexing.pieces import concatenation_problem
from kernport.specs.rows import wrap_dim
from kernport.specs.walks import (
    IRREGULAR,
    REAL_DTYPES,
    Staged,
    as_integer,
    by_position,
    if_plain,
    refused,
    suggested_order,
)

_SCHEDULE = "kernport.kernels.indexing.concatenation:Concatenation"
_INTERLEAVED = "kernport.kernels.indexing.interleaving:Interleaved"


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """The tensors joined along `dim`, as `torch.cat`."""
    return torch.cat(tensors, dim)  # type: ignore[arg-type]


def _vstack(tensors: Sequence[Tensor]) -> Tensor:
    """The tensors one below the other, as `torch.vstack`. A vector is one row."""
    return torch.vstack(tensors)  # type: ignore[arg-type]


def _all_tensors(tensors: Any, *options: Any) -> Staged:
    is_regular = isinstance(tensors, (list, tuple)) and all(isinstance(tensor, Tensor) for tensor in tensors)
    return (tuple(tensors), options) if is_regular and tensors and None not in options else IRREGULAR


def _promoted(tensors: Sequence[Tensor]) -> torch.dtype:
    return reduce(torch.promote_types, (tensor.dtype for tensor in tensors))


def _is_skipped(shape: Sequence[int]) -> bool:
    """PyTorch lets an empty vector go with tensors of any shape."""
    return len(shape) == 1 and shape[0] == 0


def _describe_cat(*arguments: Any) -> Problem | str:
    *tensors, dim = arguments
    for number, tensor in enumerate(tensors):
        if not tensor.dim():
            raise RuntimeError(f"zero-dimensional tensor (at position {number}) cannot be concatenated")
    shapes = {number: x.shape for number, x in enumerate(tensors) if not _is_skipped(x.shape)}
    first = next(iter(shapes.values()), (0,))
    dim = wrap_dim(dim, len(first)) if shapes else 0
    for number, shape in shapes.items():
        if len(shape) != len(first):
            raise RuntimeError(
                f"Tensors must have same number of dimensions: got {len(first)} and {len(shape)}"
            )
        for at, (expected, size) in enumerate(zip(first, shape, strict=True)):
            if at != dim and size != expected:
                raise RuntimeError(
                    f"Sizes of tensors must match except in dimension {dim}. Expected size {expected} "
                    f"but got size {size} for tensor number {number} in the list."
                )
    order = suggested_order(tensors[0])
    if any(suggested_order(tensor) != order for tensor in tensors[1:]):
        order = list(range(len(first)))
    lengths = [0 if _is_skipped(tensor.shape) else tensor.shape[dim] for tensor in tensors]
    *regions, joined = ((*first[:dim], length, *first[dim + 1 :]) for length in (*lengths, sum(lengths)))
    y = TensorInfo.dense(joined, _promoted(tensors), order)
    return concatenation_problem(tensors, regions, y, dim, order)


def _lower_cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return cat(tensors, dim)


def _lower_roll(input: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    """PyTorch's decomposition would compute an index for each element of a dim, and gather."""
    if len(shifts) != max(len(dims), 1) or not input.numel():
        return NotImplemented
    rolled = input if dims else input.reshape(-1)
    for shift, dim in zip(shifts, dims or [0], strict=True):
        start = -shift % rolled.size(dim)
        rolled = cat(rolled.split([start, rolled.size(dim) - start], dim)[::-1], dim)
    return rolled if dims else rolled.view(input.shape)


def _as_rows(shape: Sequence[int]) -> tuple[int, ...]:
    return (*[1] * (2 - len(shape)), *shape)


def _describe_vstack(*tensors: Tensor) -> Problem | str:
    shapes = [_as_rows(tensor.shape) for tensor in tensors]
    if any(shape[1:] != shapes[0][1:] for shape in shapes):
        return refused(_vstack, tensors)
    y = TensorInfo.dense([sum(shape[0] for shape in shapes), *shapes[0][1:]], _promoted(tensors))
    return concatenation_problem(tensors, shapes, y, 0, range(len(y.shape)))


def _save_shapes(tensors: Tensors, options: Any, *_: Any) -> tuple[Tensors, Any]:
    return (), (*options, *[(tensor.shape, tensor.is_complex()) for tensor in tensors])


def _as_gradients(parts: Sequence[Tensor], pieces: Sequence[tuple[Any, bool]]) -> Tensors:
    pairs = zip(parts, pieces, strict=True)
    return tuple([(part if is_complex else part.real).reshape(shape) for part, (shape, is_complex) in pairs])


def _cat_gradients(call: Any, _: Any, upstream: Tensor, dim: int, *pieces: tuple[Any, bool]) -> Tensors:
    dim = dim % upstream.dim()
    parts = upstream.split([0 if _is_skipped(shape) else shape[dim] for shape, _ in pieces], dim)
    return _as_gradients(parts, pieces)


def _vstack_gradients(call: Any, _: Any, upstream: Tensor, *pieces: tuple[Any, bool]) -> Tensors:
    return _as_gradients(upstream.split([_as_rows(shape)[0] for shape, _ in pieces]), pieces)


cat = define(
    OpSpec(
        name="cat",
        reference=_cat,
        arguments=lambda tensors, dim=0: _all_tensors(tensors, as_integer(dim)),
        forward=Stage(
            schema="(Tensor[] tensors, int dim) -> Tensor",
            reference=lambda *arguments: torch.cat(arguments[:-1], arguments[-1]),
            describe=_describe_cat,
        ),
        formula=Formula(save=_save_shapes, gradients=_cat_gradients),
        kernels=[
            Kernel(
                name="cat_interleaved", op="cat", code=_INTERLEAVED, dtypes=REAL_DTYPES, needs_threads=True
            ),
            Kernel(name="cat_pieces", op="cat", code=_SCHEDULE, dtypes=REAL_DTYPES),
        ],
        lowerings=[
            Lowering(name="cat", call=_lower_cat),
            Lowering(name="roll", call=_lower_roll),
        ],
        samples=samples.CAT,
        error_samples=samples.CAT_ERRORS,
        benchmarks=[
            Benchmark(shape=(4096, 8192), dim=0),
            Benchmark(shape=(64, 512, 1024), dim=1),
            Benchmark(shape=(8, 32, 4096, 32)),
        ],
        traffic=lambda tensors, *_: (2 * sum(tensor.nbytes for tensor in tensors), 0),
        example=lambda tensor, dim: ([tensor, another_like(tensor)], dim),
    )
)
vstack = define(
    OpSpec(
        name="vstack",
        reference=_vstack,
        arguments=_all_tensors,
        forward=Stage(
            schema="(Tensor[] tensors) -> Tensor",
            reference=lambda *tensors: torch.vstack(tensors).contiguous(),
            describe=_describe_vstack,
        ),
        formula=Formula(save=_save_shapes, gradients=_vstack_gradients),
        kernels=kernel_family("vstack", stages="forward", dtypes=REAL_DTYPES, pieces=_SCHEDULE),
        aten=[
            AtenOp(
                name="vstack",
                arguments=by_position("tensors"),
                same_strides=if_plain("tensors"),
                work=lambda tensors: (tensors[0].device, min(map(Tensor.numel, tensors))),
            )
        ],
        samples=samples.VSTACK,
        error_samples=samples.VSTACK_ERRORS,
        benchmarks=[Benchmark(shape=(4096, 8192))],
        traffic=lambda tensors: (2 * sum(tensor.nbytes for tensor in tensors), 0),
        example=lambda tensor, dim: ([tensor, another_like(tensor)],),
    )
)
