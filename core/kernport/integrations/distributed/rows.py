"""Norms, gated activations and softmaxes. A sharding that keeps each row whole needs no collective."""

from collections.abc import Callable, Collection
from typing import Any

from torch.distributed.tensor import Placement, Replicate

from kernport.dispatch.operator import Operator
from kernport.integrations.distributed.shards import (
    from_local,
    replicated,
    share_a_mesh,
    to_local,
    with_version_check,
)
from kernport.records import Options, Tensors


def _normalized_dims(ndim: int, options: Options) -> Collection[int]:
    normalized_shape, *_ = options
    return range(ndim - len(normalized_shape), ndim)


def _softmax_dim(ndim: int, options: Options) -> Collection[int]:
    dim, *_ = options
    return [dim % max(ndim, 1)]


def _no_dims(ndim: int, options: Options) -> Collection[int]:
    return ()


ROW_DIMS: dict[str, Callable[[int, Options], Collection[int]]] = {
    "add_rms_norm": _normalized_dims,
    "layer_norm": _normalized_dims,
    "rms_norm": _normalized_dims,
    "log_softmax": _softmax_dim,
    "softmax": _softmax_dim,
    "geglu": _no_dims,
    "swiglu": _no_dims,
}
"""The dims that make up a row of each op."""

_MAX_INPUTS = 2
"""These ops' leading tensors have the results' shape. The others are parameters."""


def call(operator: Operator[..., Any], token: str, tensors: Tensors, options: Options) -> Any:
    first, inputs, parameters = tensors[0], tensors[:_MAX_INPUTS], tensors[_MAX_INPUTS:]
    if not share_a_mesh(tensors) or any(other is not None and other.shape != first.shape for other in inputs):
        return NotImplemented
    mesh, row_dims = first.device_mesh, ROW_DIMS[operator.spec.name](first.dim(), options)
    placements = [_keeping_whole(placement, row_dims) for placement in first.placements]
    shards = (
        *[to_local(tensor, placements) for tensor in inputs],
        *[to_local(tensor, replicated(mesh), placements) for tensor in parameters],
    )
    results = operator.call_staged(token, shards, options)
    if isinstance(results, tuple):  # add_rms_norm saves its sum
        normed, total = (from_local(result, mesh, placements, first.shape) for result in results)
        return with_version_check(normed, [total, *parameters]), total
    result = from_local(results, mesh, placements, first.shape)
    return with_version_check(result, [result] if operator.spec.name.endswith("softmax") else tensors)


def _keeping_whole(placement: Any, dims: Collection[int]) -> Placement:
    keeps_rows_whole = not (placement.is_replicate() or placement.is_partial() or placement.dim in dims)
    return placement if keeps_rows_whole else Replicate()
