"""Differentiable conversions between DTensors and local shards."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate


def share_a_mesh(tensors: Sequence[Any]) -> bool:
    present = [tensor for tensor in tensors if tensor is not None]
    return all(
        isinstance(tensor, DTensor) and tensor.device_mesh == present[0].device_mesh for tensor in present
    )


def to_local(
    tensor: DTensor | None, placements: Sequence[Placement], split_by: Sequence[Placement] = ()
) -> Tensor | None:
    """This rank's shard. Where `split_by` shards the work but not the tensor, its gradient is `Partial`."""
    if tensor is None:
        return None
    if tuple(tensor.placements) != tuple(placements):
        tensor = tensor.redistribute(placements=placements)
    gradient = [
        Partial() if own.is_replicate() and not work.is_replicate() else own
        for own, work in zip(placements, split_by or placements, strict=True)
    ]
    return tensor.to_local(grad_placements=gradient)


def from_local(shard: Tensor, mesh: Any, placements: Sequence[Placement], shape: Sequence[int]) -> DTensor:
    """`shape` is the global shape, which uneven shards do not determine."""
    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(shard, mesh, placements, shape=whole.shape, stride=whole.stride())


def with_version_check(result: DTensor, saved: Sequence[Any]) -> Any:
    """The result, whose backward raises if one of these DTensors has changed in place since.

    An op saves their local tensors, whose version counters miss such a change.
    """
    if not result.requires_grad or torch.compiler.is_dynamo_compiling():
        return result
    return _check_versions(result, [tensor for tensor in saved if tensor is not None])


class _VersionCheck(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, saved: list[Tensor]) -> Tensor:
        ctx.mark_dirty(result)  # or it would come back as a view, which forbids in-place changes
        ctx.save_for_backward(*saved)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        ctx.saved_tensors  # noqa: B018 - reading them checks their versions
        return upstream, None


_check_versions: Any = _VersionCheck.apply


def replicated(mesh: Any) -> list[Placement]:
    return [Replicate() for _ in range(mesh.ndim)]
