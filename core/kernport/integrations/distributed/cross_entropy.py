"""cross_entropy and linear_cross_entropy on DTensors: which rank gets which classes and tokens."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from kernport.dispatch.operator import Operator
from kernport.integrations.distributed.sharded_loss import Layout, sharded_loss
from kernport.integrations.distributed.shards import (
    from_local,
    replicated,
    share_a_mesh,
    to_local,
    with_version_check,
)
from kernport.records import FLOAT_DTYPES, Options, Tensors
from kernport.specs.cross_entropy.formulas import class_dim
from kernport.specs.cross_entropy.problems import split_settings
from kernport.tuning.sizes import ceil_div

OPS = ("cross_entropy", "linear_cross_entropy")
_NO_PARAMETERS: Tensors = None, None


def call(operator: Operator[..., Any], token: str, tensors: Tensors, options: Options) -> Any:
    *head, target, weight = tensors
    input, *parameters = head
    linear_weight, bias = parameters or _NO_PARAMETERS
    settings, (dtype, *_) = split_settings(options)
    if not share_a_mesh(head) or input.dtype not in FLOAT_DTYPES or dtype not in FLOAT_DTYPES:
        return NotImplemented
    # `dim` is the vocabulary's dim in `classes`. `row_dim` is the dim of `input` that the target lacks.
    classes, dim = (linear_weight, 0) if parameters else (input, class_dim(input))
    row_dim = input.dim() - 1 if parameters else dim
    if not _shapes_agree(input, linear_weight, bias, target, weight, row_dim):
        _raise_for_shapes(operator, tensors, options)
        return NotImplemented

    mesh, n_classes = input.device_mesh, classes.shape[dim]
    class_axis = _class_axis(classes, dim)
    by_token: list[Any] = [
        placement
        if type(placement) is Shard and placement.dim != row_dim and axis != class_axis
        else Replicate()
        for axis, placement in enumerate(input.placements)
    ]
    work = _with_shard(by_token, class_axis, dim)
    if parameters:
        by_class = _with_shard(replicated(mesh), class_axis, 0)
        shards = [
            to_local(input, by_token, work),
            *[to_local(tensor, by_class, work) for tensor in parameters],
        ]
    else:
        shards = [to_local(input, work)]
    by_target = [Shard(p.dim - (p.dim > row_dim)) if p.is_shard() else p for p in by_token]
    if not isinstance(target, DTensor):
        target = DTensor.from_local(target, mesh, replicated(mesh))
    if isinstance(weight, DTensor):
        weight = weight.full_tensor()

    first_class = 0
    if class_axis is not None:
        first_class = mesh.get_local_rank(class_axis) * ceil_div(n_classes, mesh.size(class_axis))
    layout = Layout(
        mesh, class_axis, [placement.is_shard() for placement in by_token], first_class, n_classes
    )
    loss = sharded_loss(operator, token, layout, options, to_local(target, by_target), weight, *shards)
    if settings.reduction == "none":
        return with_version_check(from_local(loss, mesh, by_target, target.shape), head)
    return with_version_check(DTensor.from_local(loss, mesh, replicated(mesh)), head)


def _class_axis(classes: DTensor, dim: int) -> int | None:
    """The dim of the mesh that keeps the classes sharded: the innermost one with no empty shard."""
    for axis in reversed(range(classes.device_mesh.ndim)):
        placement, ranks = classes.placements[axis], classes.device_mesh.size(axis)
        has_no_empty_shard = ceil_div(classes.shape[dim], ranks) * (ranks - 1) < classes.shape[dim]
        if type(placement) is Shard and placement.dim == dim and has_no_empty_shard:
            return axis
    return None


def _with_shard(placements: list[Placement], axis: int | None, dim: int) -> list[Placement]:
    return [Shard(dim) if position == axis else other for position, other in enumerate(placements)]


def _shapes_agree(input: Any, linear_weight: Any, bias: Any, target: Any, weight: Any, row_dim: int) -> bool:
    shape = input.shape
    if not shape or target.shape != shape[:row_dim] + shape[row_dim + 1 :]:
        return False
    classes = (shape[row_dim],)
    if linear_weight is not None:
        classes = linear_weight.shape[:1]
        if linear_weight.shape[1:] != shape[-1:] or (bias is not None and bias.shape != classes):
            return False
    return weight is None or weight.shape == classes


def _raise_for_shapes(operator: Operator[..., Any], tensors: Tensors, options: Options) -> None:
    """Raises the same error on every rank, with the global shapes in its message."""
    global_tensors = [
        None if t is None else torch.empty(t.shape, dtype=t.dtype, device="meta") for t in tensors
    ]
    operator.spec.forward.describe(*global_tensors, *options)
