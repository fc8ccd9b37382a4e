"""ATen's indexing ops for a device with no operator library.

An in-place op writes straight into its tensor, so that updating a KV cache costs only what changes.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_alias_of  # type: ignore[attr-defined]

from kernport.records import Lowering, Options, Tensors
from kernport.specs.catalog import built_in
from kernport.specs.common import widened
from kernport.specs.lowering import run_backward, run_forward
from kernport.specs.pointwise.overlap import safe_to_read
from kernport.specs.rows import wrap_dim
from kernport.specs.walks import as_scalar_tensor, broadcast_shape

Indices = Sequence[Tensor | None]

_COMBINE = {"prod": torch.mul, "amax": torch.maximum, "amin": torch.minimum}


def _moves_nothing(op: str, tensors: Tensors, options: Options) -> Any:
    """For a call with an empty tensor, which gets no kernel: the layout of its result, or None to decline."""
    problem = built_in[op].spec.forward.describe(*tensors, *options)
    if isinstance(problem, str):
        return None
    if math.prod(problem.sizes.values()):
        raise IndexError("index is out of bounds for dimension with size 0")
    return problem.outputs[0]


def _gather(op: str, *args: Any, **kwargs: Any) -> Any:
    staged = built_in[op].spec.arguments(*args, **kwargs)
    if isinstance(staged, str):
        return NotImplemented
    tensors, options = staged
    if all(tensor.numel() for tensor in tensors):
        return run_forward(op, tensors, options)[0]
    layout = _moves_nothing(op, tensors, options)
    return tensors[0].new_empty(layout.shape) if layout else NotImplemented


def _scatter(op: str, input: Tensor, *args: Any, in_place: bool, ordered: bool = False, **kwargs: Any) -> Any:
    staged = built_in[op].spec.arguments(input, *args, **kwargs)
    if isinstance(staged, str):
        return NotImplemented
    (_, *others), (*options, is_ordered, _) = staged
    if not (input.numel() and all(tensor.numel() for tensor in others)):
        if not _moves_nothing(op, *staged):
            return NotImplemented
        return input if in_place else input.clone()
    # `copy_` raises PyTorch's error for a tensor whose elements share memory.
    overwrites = in_place and torch._debug_has_internal_overlap(input) != 1
    if overwrites:
        others = [safe_to_read(tensor, input) for tensor in others]
        others = [tensor.clone() if tensor is input else tensor for tensor in others]
    # ATen has counted the change in the version of `input`, which `data` does not share.
    result, _ = run_forward(op, (input.data, *others), (*options, ordered or is_ordered, overwrites))
    if not in_place:
        return result
    return input if _is_alias_of(result, input) else input.copy_(result)


def _scatter_elements(op: str, input: Tensor, dim: int, index: Tensor, src: Any, **how: Any) -> Any:
    if not index.numel() and getattr(src, "dtype", input.dtype) == input.dtype:  # it may have any shape
        wrap_dim(dim, input.dim())
        return input if how["in_place"] else input.clone()
    return _scatter(op, input, dim, index, src, **how)


def _index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor, *, in_place: bool) -> Any:
    dim, sizes = wrap_dim(dim, input.dim()), input.shape or (1,)
    shape = (*sizes[:dim], index.numel(), *sizes[dim + 1 :])
    if index.dtype != torch.int64 or index.dim() > 1 or (source.shape or (1,)) != shape:
        return NotImplemented
    spread = index.reshape(-1, *[1] * (len(shape) - dim - 1)).expand(shape)
    return _scatter_elements("scatter", input, dim, spread, source, in_place=in_place)


def _scatter_mean(input: Tensor, dim: int, index: Tensor, src: Tensor, include_self: bool) -> Tensor:
    total = input.scatter_reduce(dim, index, src, "sum", include_self=include_self)
    counts = torch.full_like(input, include_self, dtype=torch.int32).scatter_(dim, index, 1, reduce="add")
    rounding = None if input.is_floating_point() else "floor"
    return total.div(counts.clamp_(min=1), rounding_mode=rounding).to(input.dtype)


def _running_products(index: Tensor, src: Tensor) -> Tensor:
    """A segmented scan along the first dim of a sorted index, in steps that double."""
    products = widened(src).clone() if src.is_floating_point() else src.clone()
    for bit in range((len(index) - 1).bit_length()):
        step = 1 << bit
        products[step:] *= products[:-step].masked_fill(index[step:] != index[:-step], 1)
    return products.to(src.dtype)


def _scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    scatter = partial(_scatter_elements, "scatter", in_place=False)
    if reduce == "mean":
        return _scatter_mean(input, dim, index, src, include_self)
    if reduce == "sum":
        return scatter(input if include_self else input.scatter(dim, index, 0), dim, index, src, reduce="add")
    checked = scatter(input, dim, index, src) if reduce in _COMBINE else NotImplemented
    if checked is NotImplemented or not index.numel():
        return checked
    # In a fixed order the last write wins, so each result is put last. A NaN sorts last too.
    index, src = torch.atleast_1d(index, src)
    src = src.as_strided(index.shape, src.stride())
    keys = (
        index if reduce == "prod" else src if "max" in reduce else -src if src.is_floating_point() else ~src
    )
    order = keys.argsort(dim=dim, stable=True)
    index, src = index.gather(dim, order), src.gather(dim, order)
    if reduce == "prod":
        src = _running_products(index.transpose(0, dim), src.transpose(0, dim)).transpose(0, dim)
    base = torch.ones_like(input) if reduce == "prod" and include_self else input
    last = scatter(base, dim, index, src, ordered=True)
    return _COMBINE[reduce](input, last) if include_self else last


def _with_bool_masks(indices: Indices) -> Indices:
    return [index.bool() if index is not None and index.dtype == torch.uint8 else index for index in indices]


def _index_put(
    input: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Any:
    indices = _with_bool_masks(indices)
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) == 1 and not (accumulate or values.dim()) and values.dtype == input.dtype:
        ((first, mask),) = given
        after = first + mask.dim()
        if mask.dtype == torch.bool and mask.shape == input.shape[first:after]:  # no sync for its positions
            mask = mask.to(input.device).reshape([*mask.shape, *[1] * (input.dim() - after)])
            return _masked_fill(input, mask, values)
    if values.is_cpu and not values.dim():
        values = values.to(input.device)
    return _scatter("index_put", input, indices, values, accumulate, in_place=True)


def _masked_fill(input: Tensor, mask: Tensor, value: Any) -> Any:
    value = as_scalar_tensor(input, value)
    if value is None or mask.dtype != torch.bool:
        return NotImplemented
    if broadcast_shape(input.shape, mask.shape) != list(input.shape):
        raise RuntimeError(f"a mask of shape {list(mask.shape)} does not broadcast to {list(input.shape)}")
    if _is_alias_of(value, input):
        value = value.clone()
    torch.where(mask, value, input.data, out=input.data)
    return input


def _masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Any:
    if mask.dtype != torch.bool:
        raise RuntimeError(
            f"masked_scatter_ only supports boolean masks, but got mask with dtype {mask.dtype}"
        )
    target = input if input.dim() else input[None]
    positions = mask.expand(input.shape).reshape(target.shape).nonzero().unbind(1)
    if source.numel() < len(positions[0]):
        raise RuntimeError("Number of elements of source < number of ones in mask")
    written = _scatter("index_put", target, positions, source.flatten()[: len(positions[0])], in_place=True)
    return written if written is NotImplemented else input


def _embedding_backward(upstream: Tensor, indices: Tensor, n_rows: int, *options: Any) -> Tensor:
    if not upstream.numel():
        return upstream.new_zeros(n_rows, upstream.shape[-1])
    upstream = upstream.reshape(*indices.shape, upstream.shape[-1])
    gradient: Tensor = run_backward("embedding", (upstream, indices), (n_rows, *options))[0]
    return gradient


def _both_forms(call: Any, name: str, *overloads: str) -> list[Lowering]:
    return [
        Lowering(name=f"{name}{'_' * in_place}{overload}", call=partial(call, in_place=in_place))
        for overload in overloads or [""]
        for in_place in (False, True)
    ]


INDEX_SELECT = [Lowering(name="index_select", call=partial(_gather, "index_select"))]
GATHER = [Lowering(name="gather", call=lambda *args, sparse_grad=False: _gather("gather", *args))]
INDEX = [
    Lowering(name="index.Tensor", call=lambda x, indices: _gather("index", x, _with_bool_masks(indices)))
]
EMBEDDING = [
    Lowering(name="embedding", call=lambda weight, indices, *_: _gather("embedding", indices, weight)),
    Lowering(name="embedding_dense_backward", call=_embedding_backward),
]
SCATTER = [
    *_both_forms(
        partial(_scatter_elements, "scatter"), "scatter", ".src", ".value", ".reduce", ".value_reduce"
    ),
    *_both_forms(_index_copy, "index_copy"),
    Lowering(name="scatter_reduce.two", call=_scatter_reduce),
]
SCATTER_ADD = _both_forms(partial(_scatter_elements, "scatter_add"), "scatter_add")
INDEX_ADD = _both_forms(partial(_scatter, "index_add"), "index_add")
INDEX_PUT = [
    *(Lowering(name=name, call=_index_put) for name in ("index_put_", "_index_put_impl_")),
    Lowering(name="masked_scatter_", call=_masked_scatter),
]
MASKED_FILL = [Lowering(name=f"masked_fill_.{form}", call=_masked_fill) for form in ("Scalar", "Tensor")]
