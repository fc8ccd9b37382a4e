"""Cross entropy where each rank has some of the classes. Ranks exchange five numbers a token, and no logits.

The forward kernel gives each row's statistics over the rank's own classes. Merged, they are what the op's
forward would have handed its backward, which then needs only to know where the shard lies.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from kernport.dispatch.operator import Operator
from kernport.records import Options, Tensors, as_tuple
from kernport.specs.cross_entropy.formulas import class_dim
from kernport.specs.linear_losses.heads import LATE

_NO_TARGET = -(2**31)


class Layout(NamedTuple):
    mesh: Any
    class_axis: int | None
    shards_tokens: list[bool]
    """For each dim of the mesh."""
    first_class: int
    n_classes: int


class _ShardedLoss(torch.autograd.Function):
    """`head` is the logits, or else the hidden states, the weight and the bias."""

    @staticmethod
    def forward(
        ctx: Any, operator: Operator[..., Any], token: str, layout: Layout, options: Options,
        target: Tensor, weight: Tensor | None, *head: Any,
    ) -> Tensor:  # fmt: skip
        reduction, ignore_index, smoothing, _, z_loss, dtype = options[:6]
        flat, weight = target.flatten(), None if weight is None else weight.float()
        parts = _gathered(_own_part(operator, token, layout, options, target, weight, head), layout)
        peak, log_total, picked, spread, all_weights = _merged(*parts.unbind(1))

        counted = flat != ignore_index
        weights = counted.float()
        if weight is not None:
            weights = weights * weight[flat.clamp(0, layout.n_classes - 1)]
        losses, mass = weights * ((peak - picked) + log_total), weights
        if smoothing:
            losses = (1 - smoothing) * losses + smoothing / layout.n_classes * spread
            mass = (1 - smoothing) * mass + smoothing / layout.n_classes * all_weights
        z_losses = z_loss * (peak + log_total).square() if z_loss else torch.zeros_like(peak)
        terms = torch.stack([losses, z_losses, weights, counted.float()]).where(counted, 0)
        sums = terms.sum(1) if reduction == "none" else _summed(terms.sum(1), layout)
        if reduction == "none":
            loss = (terms[0] + terms[1]).view(target.shape)
        else:
            loss = sums[0] / sums[2] + sums[1] / sums[3] if reduction == "mean" else sums[0] + sums[1]

        assert operator.spec.backward is not None
        kept = torch.stack([peak, log_total, mass, picked], 1), sums[2:].clone()
        needs = [tensor is not None and tensor.requires_grad for tensor in head]
        saved, backward_options = operator.spec.backward.save(
            (*head, target, weight), options, (loss, *kept, *[None] * 5), needs
        )
        ctx.save_for_backward(*saved)
        shard = layout.first_class, layout.n_classes
        ctx.call = operator, token, (*backward_options[:5], shard, backward_options[6], False)
        return loss.to(dtype, copy=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Tensors:
        operator, token, options = ctx.call
        gradients = operator.run_stage(operator.spec.backward, token, (upstream, *ctx.saved_tensors), options)
        return (None,) * 6 + as_tuple(gradients)


sharded_loss: Any = _ShardedLoss.apply


def _own_part(
    operator: Operator[..., Any], token: str, layout: Layout, options: Options,
    target: Tensor, weight: Tensor | None, head: Tensors,
) -> Tensor:  # fmt: skip
    """[5, tokens], in the order in which `_merged` takes them."""
    _, ignore_index, smoothing, softcap = options[:4]
    width = len(head[1]) if len(head) > 1 else head[0].shape[class_dim(head[0])]
    own = target - layout.first_class
    is_here = (own >= 0) & (own < width)
    # Every row needs its statistics, so class 0 stands in for a target elsewhere. A stray one stays stray.
    is_stray = ((target < 0) | (target >= layout.n_classes)) & (target != ignore_index)
    own = own.where(is_here, target.clamp(min=_NO_TARGET + 1).where(is_stray, 0))
    weight = (
        weight[layout.first_class : layout.first_class + width] if smoothing and weight is not None else None
    )
    # With a smoothing of 1, a row's loss is the mean over its classes.
    settings = "none", _NO_TARGET, 1.0 if smoothing else 0.0, softcap, 0.0, torch.float32, True
    means, stats = operator.run_stage(
        operator.spec.forward, token, (*head, own, weight), (*settings, LATE if len(head) > 1 else False)
    )[:2]
    peak, log_total, mass, picked = stats.unbind(1)
    return torch.stack(
        [peak, log_total, picked.where(is_here.flatten(), 0), width * means.flatten(), width * mass]
    )


def _merged(peaks: Tensor, log_totals: Tensor, picked: Tensor, spreads: Tensor, weights: Tensor) -> Tensors:
    """From [ranks, tokens] to [tokens]. A spread is the classes' weighted sum of -log(probability)."""
    peak = peaks.amax(0)
    below = (peaks - peak + log_totals).where(peaks != -math.inf, -math.inf)
    log_total = below.logsumexp(0)
    return peak, log_total, picked.sum(0), (spreads + weights * (log_total - below)).sum(0), weights.sum(0)


def _gathered(part: Tensor, layout: Layout) -> Tensor:
    placements = [Shard(0) if axis == layout.class_axis else Replicate() for axis in range(layout.mesh.ndim)]
    return DTensor.from_local(part[None], layout.mesh, placements).full_tensor()


def _summed(sums: Tensor, layout: Layout) -> Tensor:
    placements = [Partial() if shards else Replicate() for shards in layout.shards_tokens]
    return DTensor.from_local(sums, layout.mesh, placements).full_tensor()
