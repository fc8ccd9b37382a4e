"""Which rank gets which classes and tokens of a loss on DTensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from kernport.integrations.distributed.shards import replicated, to_local
from kernport.specs.cross_entropy.formulas import class_dim
from kernport.specs.linear_losses.ignored import Kept, can_count, find_kept
from kernport.tuning.sizes import ceil_div


class Layout(NamedTuple):
    mesh: Any
    class_axis: int | None
    """The dim of the mesh that shards the vocabulary."""
    shards_tokens: list[bool]
    """For each dim of the mesh."""
    first_class: int
    n_classes: int


class Local(NamedTuple):
    """This rank's part of a call."""

    layout: Layout
    head: list[Any]
    """The logits, or else the hidden states, the weight and the bias."""
    target: Any
    by_target: list[Placement]
    """The placements of a result for each token."""
    kept: Kept | None
    """If the ignored tokens were dropped."""


def local_part(head: Sequence[Any], target: Any, ignore_index: int) -> Local:
    input, *parameters = head
    # `dim` is the vocabulary's dim in `classes`. `row_dim` is the dim of `input` that the target lacks.
    classes, dim = (parameters[0], 0) if parameters else (input, class_dim(input))
    row_dim = input.dim() - 1 if parameters else dim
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
        shards: list[Any] = [
            to_local(input, by_token, work),
            *[to_local(tensor, by_class, work) for tensor in parameters],
        ]
    else:
        shards = [to_local(input, work)]
    by_target = [Shard(p.dim - (p.dim > row_dim)) if p.is_shard() else p for p in by_token]
    if not isinstance(target, DTensor):
        target = DTensor.from_local(target, mesh, replicated(mesh))

    first_class = 0
    if class_axis is not None:
        first_class = mesh.get_local_rank(class_axis) * ceil_div(n_classes, mesh.size(class_axis))
    layout = Layout(
        mesh, class_axis, [placement.is_shard() for placement in by_token], first_class, n_classes
    )
    target, kept = to_local(target, by_target), None
    # Ranks that share their tokens must drop alike, so it does not depend on the size of a rank's weight.
    if parameters and can_count(target):
        kept = find_kept(shards[0], shards[1], target, ignore_index, int((target != ignore_index).sum()))
    if kept:
        shards[0], target = kept.gather(shards[0]), kept.gather(target)
    return Local(layout, shards, target, by_target, kept)


def all_gather(columns: Sequence[Tensor], layout: Layout) -> tuple[Tensor, ...]:
    """Each from [tokens] to [ranks, tokens], in one collective."""
    placements = [Shard(0) if axis == layout.class_axis else Replicate() for axis in range(layout.mesh.ndim)]
    return DTensor.from_local(torch.stack([*columns])[None], layout.mesh, placements).full_tensor().unbind(1)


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
