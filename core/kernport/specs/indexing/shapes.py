"""select_scatter, flip, kron and conj_physical."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernport.records import (
    AtenOp,
    Benchmark,
    Formula,
    Lowering,
    Needless,
    OpSpec,
    Problem,
    Stage,
    TensorInfo,
    Tensors,
    Walk,
    axes_of,
    kernel_family,
    merged,
)
from kernport.specs.catalog import define
from kernport.specs.common import another_like
from kernport.specs.indexing import shape_samples as samples
from kernport.specs.indexing.pieces import Shapes, pieces_problem
from kernport.specs.indexing.problems import broadcast_zeros
from kernport.specs.pointwise.layouts import preserved_layout
from kernport.specs.reductions.sums import sum as sum_over
from kernport.specs.rows import wrap_dim
from kernport.specs.walks import (
    IRREGULAR,
    REAL_DTYPES,
    SQUARE,
    Layouts,
    Staged,
    as_integer,
    broadcast_strides,
    by_position,
    copy_problem,
    if_plain,
    refused,
    walk_problem,
)

# If kron's second factor has a shorter last dim, that dim alone cannot fill a tile's width.
_LONG_RUN = 256


def _select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """A copy with `src` as its slice `index` along `dim`, as `torch.select_scatter`."""
    return torch.select_scatter(input, src, dim, index)


def _flip(input: Tensor, dims: Sequence[int]) -> Tensor:
    """A copy that is reversed along `dims`, as `torch.flip`."""
    return torch.flip(input, dims)  # type: ignore[arg-type]


def _kron(input: Tensor, other: Tensor) -> Tensor:
    """The Kronecker product, as `torch.kron`, for any strides."""
    return torch.kron(*(_row_major(x) if isinstance(x, Tensor) else x for x in (input, other)))


def _row_major(tensor: Tensor) -> Tensor:
    """`contiguous` alone would keep the stride of a dim of size 1, on which `torch.kron` can fail too."""
    return tensor.clone(memory_format=torch.contiguous_format) if 1 in tensor.shape else tensor.contiguous()


def _conj_physical(input: Tensor) -> Tensor:
    """The complex conjugate, as `torch.conj_physical`. A real tensor is returned as it is."""
    return torch.conj_physical(input)


def _select_scatter_arguments(input: Tensor, src: Tensor, dim: int, index: int) -> Staged:
    int_dim, int_index = as_integer(dim), as_integer(index)
    is_regular = isinstance(input, Tensor) and isinstance(src, Tensor) and int_dim is not None
    return ((input, src), (int_dim, int_index)) if is_regular and int_index is not None else IRREGULAR


def _flip_arguments(input: Tensor, dims: Sequence[int]) -> Staged:
    if not (isinstance(input, Tensor) and isinstance(dims, (list, tuple))):
        return IRREGULAR
    int_dims = tuple(map(as_integer, dims))
    return IRREGULAR if None in int_dims else ((input,), (int_dims,))


def _kron_arguments(input: Tensor, other: Tensor) -> Staged:
    if not (isinstance(input, Tensor) and isinstance(other, Tensor)):
        return IRREGULAR
    if input.dtype != other.dtype:
        if not (input.dim() or other.dim()) or input.device != other.device:
            return IRREGULAR
        dtype = torch.promote_types(input.dtype, other.dtype)
        input, other = input.to(dtype), other.to(dtype)
    return (input, other), ()


def _conj_arguments(input: Tensor) -> Staged:
    if isinstance(input, Tensor) and input.is_complex():
        return (input,), ()
    return Needless("a real tensor is its own conjugate")


def _describe_select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Problem | str:
    dim, shape = wrap_dim(dim, input.dim()), input.shape
    casts_plainly = src.dtype == input.dtype or (src.is_floating_point() and input.is_floating_point())
    if not (
        shape
        and -shape[dim] <= index < shape[dim]
        and src.shape == shape[:dim] + shape[dim + 1 :]
        and casts_plainly
    ):
        return refused(_select_scatter, input, src, dim, index)
    y = TensorInfo.dense(shape, input.dtype)
    shapes, regions = (shape, src.shape), (y.strides, y.strides[:dim] + y.strides[dim + 1 :])

    def find_walks(strides: Shapes) -> list[Walk]:
        return [Walk.over(axes_of(shapes[at], x=strides[at], y=regions[at])) for at in (0, 1)]

    return pieces_problem((input, src), y, shapes, [0, index % shape[dim] * y.strides[dim]], find_walks)


def _describe_flip(input: Tensor, dims: Sequence[int]) -> Problem | str:
    """A copy that starts at the far end of each flipped dim of the result, and has negative strides there."""
    shape, flipped = input.shape, [wrap_dim(dim, input.dim()) for dim in dims]
    if repeated := [dim for dim in flipped if flipped.count(dim) > 1]:
        raise RuntimeError(f"dim {repeated[0]} appears multiple times in the list of dims")
    y = preserved_layout(input, shape)
    steps = [-stride if dim in flipped else stride for dim, stride in enumerate(y.strides)]
    start = sum((1 - size) * step for size, step in zip(shape, steps, strict=True) if step < 0)

    def find_walks(strides: Shapes) -> list[Walk]:
        axes = axes_of(shape, x=strides[0], y=steps)
        return [Walk.over(sorted(axes, key=lambda axis: -abs(axis.strides["y"])))]

    return pieces_problem([input], y, [shape], [start], find_walks)


def _interleaved(first: Sequence[int], second: Sequence[int], filler: int = 1) -> list[int]:
    ndim = max(len(first), len(second))
    padded = [(*[filler] * (ndim - len(values)), *values) for values in (first, second)]
    return [value for pair in zip(*padded, strict=True) for value in pair]


def _describe_kron(input: Tensor, other: Tensor) -> Problem | str:
    pairs = _interleaved(input.shape, other.shape)

    def scalars(layouts: Layouts) -> dict[str, Any]:
        a = _interleaved(broadcast_strides(layouts, "a"), [0] * other.dim(), 0)
        b = _interleaved([0] * input.dim(), broadcast_strides(layouts, "b"), 0)
        axes = axes_of(pairs, a=a, b=b, y=TensorInfo.dense(pairs, input.dtype).strides)
        cut = max(len(axes) - (1 if pairs and pairs[-1] >= _LONG_RUN else 2), 0)
        a_walk, b_walk = (Walk(rows=merged(axes[first:cut:2]), cols=merged(axes[cut:])) for first in (0, 1))
        # A program holds rows of one factor, and loops over the other's, which `laps` walks.
        if a_walk.n_rows > b_walk.n_rows:
            return {"walk": a_walk, "laps": b_walk, "held": "a"}
        return {"walk": b_walk, "laps": a_walk, "held": "b"}

    shape = [math.prod(pairs[at : at + 2]) for at in range(0, len(pairs), 2)]
    return walk_problem({"a": input, "b": other}, {"y": TensorInfo.dense(shape, input.dtype)}, scalars)


def _select_scatter_gradients(call: Any, needs_grad: Any, upstream: Tensor, dim: int, index: int) -> Tensors:
    dsrc, (needs_input, *_) = upstream.select(dim, index), needs_grad
    if not needs_input:
        return None, dsrc
    return call(select_scatter, upstream, broadcast_zeros(upstream, dsrc.shape), dim, index), dsrc


def _flip_gradients(call: Any, _: Any, upstream: Tensor, dims: Sequence[int]) -> Tensors:
    return (call(flip, upstream, dims),)


def _lower_flip(input: Tensor, dims: Sequence[int]) -> Tensor:
    return flip(input, dims)


def _kron_gradients(call: Any, needs_grad: Any, upstream: Tensor, *factors: Tensor) -> Tensors:
    pairs = _interleaved(factors[0].shape, factors[1].shape)

    def gradient_of(which: int) -> Tensor:
        other = factors[1 - which].reshape([1 if at % 2 == which else size for at, size in enumerate(pairs)])
        products = upstream.reshape(pairs) * other.conj()
        gradient: Tensor = call(
            sum_over, products, tuple(range(1 - which, len(pairs), 2)), dtype=products.dtype
        )
        return gradient.reshape(factors[which].shape)

    return tuple([gradient_of(which) if needs_grad[which] else None for which in (0, 1)])


def _conj_gradients(call: Any, _: Any, upstream: Tensor) -> Tensors:
    return (call(conj_physical, upstream.resolve_conj()),)


def _complex_example(tensor: Tensor, dim: int) -> tuple[Any, ...]:
    return (tensor.detach().to(torch.complex64).requires_grad_(tensor.requires_grad),)


select_scatter = define(
    OpSpec(
        name="select_scatter",
        reference=_select_scatter,
        arguments=_select_scatter_arguments,
        forward=Stage(
            schema="(Tensor input, Tensor src, int dim, SymInt index) -> Tensor",
            reference=lambda input, *others: torch.select_scatter(input.contiguous(), *others),
            describe=_describe_select_scatter,
        ),
        formula=Formula(save=lambda tensors, options, *_: ((), options), gradients=_select_scatter_gradients),
        kernels=kernel_family(
            "select_scatter",
            stages="forward",
            dtypes=REAL_DTYPES,
            pieces="kernport.kernels.indexing.copies:Pieces",
        ),
        aten=[
            AtenOp(
                name="select_scatter",
                arguments=by_position("input", "src", "dim", "index"),
                same_strides=if_plain("input"),
            )
        ],
        samples=samples.SELECT_SCATTER,
        error_samples=samples.SELECT_SCATTER_ERRORS,
        benchmarks=[Benchmark(shape=SQUARE)],
        traffic=lambda input, *_: (2 * input.nbytes,) * 2,
        example=lambda tensor, dim: (tensor, another_like(tensor.select(dim, 0)), dim, 0),
    )
)
flip = define(
    OpSpec(
        name="flip",
        reference=_flip,
        arguments=_flip_arguments,
        forward=Stage(
            schema="(Tensor input, int[] dims) -> Tensor", reference=_flip, describe=_describe_flip
        ),
        formula=Formula(
            save=lambda tensors, options, *_: ((), options),
            gradients=_flip_gradients,
        ),
        kernels=kernel_family(
            "flip", stages="forward", dtypes=REAL_DTYPES, pieces="kernport.kernels.indexing.copies:Pieces"
        ),
        lowerings=[Lowering(name="flip", call=_lower_flip)],
        samples=samples.FLIP,
        error_samples=samples.FLIP_ERRORS,
        benchmarks=[Benchmark(shape=SQUARE)],
        traffic=lambda input, *_: (2 * input.nbytes,) * 2,
        example=lambda tensor, dim: (tensor, (dim,)),
    )
)
kron = define(
    OpSpec(
        name="kron",
        reference=_kron,
        arguments=_kron_arguments,
        forward=Stage(
            schema="(Tensor input, Tensor other) -> Tensor", reference=_kron, describe=_describe_kron
        ),
        formula=Formula(save=lambda tensors, *_: (tensors, ()), gradients=_kron_gradients),
        kernels=kernel_family(
            "kron", stages="forward", dtypes=REAL_DTYPES, product="kernport.kernels.indexing.kron:Product"
        ),
        aten=[
            AtenOp(
                name="kron",
                arguments=by_position("input", "other"),
                same_strides=if_plain("input", "other"),
                work=lambda input, other: (input.device, input.numel() * other.numel()),
            )
        ],
        samples=samples.KRON,
        benchmarks=[Benchmark(shape=(90, 90))],
        small_shape=(8, 8),
        traffic=lambda input, other: (input.nbytes * other.numel(),) * 2,
        example=lambda tensor, dim: (tensor, another_like(tensor, *(min(size, 90) for size in tensor.shape))),
    )
)
conj_physical = define(
    OpSpec(
        name="conj_physical",
        reference=_conj_physical,
        arguments=_conj_arguments,
        forward=Stage(
            schema="(Tensor input) -> Tensor",
            reference=lambda input: torch.conj_physical(input).contiguous(),
            describe=lambda input: copy_problem({"x": input}, input.shape),
        ),
        formula=Formula(save=lambda *_: ((), ()), gradients=_conj_gradients),
        kernels=kernel_family(
            "conj_physical",
            stages="forward",
            dtypes=(torch.complex64,),
            copy="kernport.kernels.indexing.copies:Conjugate",
        ),
        aten=[AtenOp(name="_conj_physical", arguments=by_position("input"), same_strides=if_plain("input"))],
        samples=samples.CONJ_PHYSICAL,
        benchmarks=[Benchmark(shape=(4096, 4096), dtype=torch.complex64)],
        traffic=lambda input: (2 * input.nbytes,) * 2,
        example=_complex_example,
    )
)
