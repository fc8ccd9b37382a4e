"""The parameters that one call of an op updates, as plain tensors."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernport.specs.optimizers.total_norm import total_norm

_LONGEST_RUN = 64
_TRAITS = type, attrgetter("dtype"), attrgetter("device")


class Sharding(NamedTuple):
    mesh: Any
    dims: tuple[int, ...]
    """Those of the mesh along which ranks hold different elements."""


class Batch(NamedTuple):
    """Parameters of one group that agree in type, dtype, device and sharding."""

    group: int
    params: list[Tensor]
    grads: list[Tensor]
    """This rank's shards, as real numbers."""
    sharding: Sharding | None
    by_shape: bool
    is_whole: bool
    """Whether it is its group's only one, and of plain real tensors."""


def batches_of(number: int, params: list[Tensor], *, by_shape: bool) -> list[Batch]:
    """Each of the parameters has a gradient."""
    runs = [
        (run, sharding)
        for alike in _by_kind(params)
        for sharding, sharded in _by_sharding(alike).items()
        for run in (_runs_of_one_shape(sharded) if by_shape else [sharded])
    ]
    batches = []
    for run, sharding in runs:
        grads = list(map(_sharded_gradient if sharding else attrgetter("grad"), run))
        if any(map(attrgetter("is_sparse"), grads)):
            raise RuntimeError("AdamW does not support sparse gradients; use torch.optim.SparseAdam")
        shards = local(grads)
        batches.append(Batch(number, run, shards, sharding, by_shape, len(runs) == 1 and shards is grads))
    return batches


def _by_kind(params: list[Tensor]) -> Iterable[list[Tensor]]:
    if all(len(set(map(trait, params))) == 1 for trait in _TRAITS):  # as is usual, and found sooner
        return [params]
    kinds = defaultdict[tuple[Any, ...], list[Tensor]](list)
    for param in params:
        kinds[tuple(trait(param) for trait in _TRAITS)].append(param)
    return kinds.values()


def _sharded_gradient(param: Any) -> Any:
    """Placed as the parameter is. Sequence parallelism leaves a replicated norm's gradient partial."""
    grad = param.grad
    return grad if grad.placements == param.placements else grad.redistribute(placements=param.placements)


def _by_sharding(params: list[Any]) -> dict[Sharding | None, list[Tensor]]:
    if not hasattr(params[0], "device_mesh"):
        return {None: params}
    found = defaultdict[Sharding | None, list[Tensor]](list)
    for param in params:
        dims = tuple(dim for dim, placement in enumerate(param.placements) if not placement.is_replicate())
        found[Sharding(param.device_mesh, dims)].append(param)
    return found


def _runs_of_one_shape(params: list[Tensor]) -> Iterator[list[Tensor]]:
    """Their lengths are powers of two, so a few plans serve any choice of parameters."""
    shapes = defaultdict[torch.Size, list[Tensor]](list)
    for param in params:
        shapes[param.shape].append(param)
    for alike in shapes.values():
        cuts = [0]
        while rest := len(alike) - cuts[-1]:
            cuts.append(cuts[-1] + min(1 << rest.bit_length() - 1, _LONGEST_RUN))
        yield from (alike[start:end] for start, end in pairwise(cuts))


def local(tensors: list[Any]) -> list[Tensor]:
    """Views of this rank's shards, with a complex number as two real ones. The tensors are of one kind."""
    if hasattr(tensors[0], "device_mesh"):
        tensors = [tensor.to_local() for tensor in tensors]
    return [torch.view_as_real(x.resolve_conj()) for x in tensors] if tensors[0].is_complex() else tensors


def on_device(scalar: Tensor | None, device: torch.device, dtype: torch.dtype) -> Any:
    """Only a copy to the host waits."""
    return None if scalar is None else scalar.to(device, dtype, non_blocking=device.type != "cpu")


def gradient_norm(batches: Sequence[Batch], scale: Tensor | None) -> Tensor:
    """Of all ranks' gradients, over `scale`. A replicated element counts once."""
    lists = defaultdict[tuple[Any, ...], list[Tensor]](list)
    for at, (_, params, grads, sharding, by_shape, _) in enumerate(batches):
        if getattr(params[0], "_fsdp_flattened", False):
            raise RuntimeError(
                "max_grad_norm cannot see the other ranks' gradients under FullyShardedDataParallel; "
                "use fully_shard, or the model's own clip_grad_norm_"
            )
        lists[sharding, grads[0].device, grads[0].dtype, type(grads[0]), at if by_shape else None] += grads
    norms = defaultdict[Sharding | None, list[Tensor]](list)
    for (sharding, device, *_), grads in lists.items():
        norms[sharding].append(total_norm(grads, on_device(scale, device, torch.float32)))
    return _combined([_over_ranks(_combined(own), sharding) for sharding, own in norms.items()])


def _combined(norms: Sequence[Tensor]) -> Tensor:
    if len(norms) == 1:
        return norms[0]
    return total_norm([torch.stack([on_device(norm, norms[0].device, norm.dtype) for norm in norms])])


def _over_ranks(norm: Tensor, sharding: Sharding | None) -> Tensor:
    if not (sharding and sharding.dims):
        return norm
    from torch.distributed.tensor import DTensor, Partial, Replicate

    placements = [Partial() if dim in sharding.dims else Replicate() for dim in range(sharding.mesh.ndim)]
    return DTensor.from_local(norm.square(), sharding.mesh, placements).full_tensor().sqrt()
