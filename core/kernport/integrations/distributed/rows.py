"""Norms, gated activations and softmaxes. A sharding that keeps each row whole needs no collective."""

from collections.abc import Callable, Collection
from typing import Any

from torch.distributed.tensor import Placement, Replicate

from kernport.dispatch.operator import Operator
from kernport.integrations.distributed.shards import guarding, joined, local, replicated, share_a_mesh
from kernport.records import Options, Tensors


def _normalized_dims(ndim: int, options: Options) -> Collection[int]:
    return range(ndim - len(options[0]), ndim)


def _softmax_dim(ndim: int, options: Options) -> Collection[int]:
    return [options[0] % max(ndim, 1)]


def _no_dims(ndim: int, options: Options) -> Collection[int]:
    return ()


WHOLE_DIMS: dict[str, Callable[[int, Options], Collection[int]]] = {
    "add_rms_norm": _normalized_dims,
    "layer_norm": _normalized_dims,
    "rms_norm": _normalized_dims,
    "log_softmax": _softmax_dim,
    "softmax": _softmax_dim,
    "geglu": _no_dims,
    "swiglu": _no_dims,
}
"""The dims of a row. These ops' first two tensors have the results' shape, and the others are parameters."""


def call(operator: Operator[..., Any], token: str, tensors: Tensors, options: Options) -> Any:
    first, inputs, parameters = tensors[0], tensors[:2], tensors[2:]
    if not share_a_mesh(tensors) or any(other is not None and other.shape != first.shape for other in inputs):
        return NotImplemented
    mesh, whole = first.device_mesh, WHOLE_DIMS[operator.spec.name](first.dim(), options)
    placements = [_keeping_whole(placement, whole) for placement in first.placements]
    shards = (
        *[local(tensor, placements) for tensor in inputs],
        *[local(tensor, replicated(mesh), placements) for tensor in parameters],
    )
    results = operator.call_staged(token, shards, options)
    if isinstance(results, tuple):  # add_rms_norm saves its sum
        normed, total = (joined(result, mesh, placements, first.shape) for result in results)
        return guarding(normed, [total, *parameters]), total
    result = joined(results, mesh, placements, first.shape)
    return guarding(result, [result] if operator.spec.name.endswith("softmax") else tensors)


def _keeping_whole(placement: Any, dims: Collection[int]) -> Placement:
    splits_rows_apart = not (placement.is_replicate() or placement.is_partial() or placement.dim in dims)
    return placement if splits_rows_apart else Replicate()
