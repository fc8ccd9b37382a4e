"""cross_entropy and linear_cross_entropy on DTensors."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from kernport.dispatch.operator import Operator
from kernport.integrations.distributed.sharded_loss import sharded_loss
from kernport.integrations.distributed.shards import (
    from_local,
    replicated,
    share_a_mesh,
    with_version_check,
)
from kernport.integrations.distributed.vocabulary import local_part
from kernport.records import FLOAT_DTYPES, Options, Tensors
from kernport.specs.cross_entropy.formulas import class_dim
from kernport.specs.cross_entropy.problems import split_settings

OPS = ("cross_entropy", "linear_cross_entropy")
_NO_PARAMETERS: Tensors = None, None


def call(operator: Operator[..., Any], token: str, tensors: Tensors, options: Options) -> Any:
    *head, target, weight = tensors
    input, *parameters = head
    linear_weight, bias = parameters or _NO_PARAMETERS
    settings, (dtype, *_) = split_settings(options)
    if not share_a_mesh(head) or input.dtype not in FLOAT_DTYPES or dtype not in FLOAT_DTYPES:
        return NotImplemented
    row_dim = input.dim() - 1 if parameters else class_dim(input)
    if not _shapes_agree(input, linear_weight, bias, target, weight, row_dim):
        _raise_for_shapes(operator, tensors, options)
        return NotImplemented
    if isinstance(weight, DTensor):
        weight = weight.full_tensor()
    local, mesh = local_part(head, target, settings.ignore_index), input.device_mesh
    loss = sharded_loss(operator, token, local.layout, options, local.target, weight, *local.head)
    if settings.reduction == "none":
        loss = local.kept.scatter(loss) if local.kept else loss
        return with_version_check(from_local(loss, mesh, local.by_target, target.shape), head)
    return with_version_check(DTensor.from_local(loss, mesh, replicated(mesh)), head)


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
