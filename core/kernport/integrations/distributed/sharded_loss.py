"""Vocab-parallel cross entropy. The ranks exchange five numbers a token, and no logits.

The forward kernel computes each row's statistics over the rank's own classes. They are merged as in an online
softmax, into what the unsharded forward would have saved. The backward kernel then only needs to know where
the shard lies in the vocabulary.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor, Partial, Replicate

from kernport.dispatch.operator import Operator
from kernport.integrations.distributed.vocabulary import Layout, all_gather
from kernport.records import Options, Tensors, as_tuple
from kernport.specs.cross_entropy.formulas import RowStats, class_dim
from kernport.specs.cross_entropy.problems import Settings, split_settings
from kernport.specs.linear_losses.heads import NO_EARLY_GRADIENTS, NOT_EARLY

_NO_TARGET = -(2**31)
"""An `ignore_index` that no target equals."""


class _Partials(NamedTuple):
    """What the ranks exchange for each token, each over its own classes."""

    row_max: Tensor
    log_sum: Tensor
    target_logit: Tensor
    """0 on the ranks that do not have the target."""
    smoothing_loss: Tensor
    """The classes' weighted sum of -log(probability)."""
    class_weight_sum: Tensor


class _ShardedLoss(torch.autograd.Function):
    """`input` is the logits, or else the hidden states, whose head's weight and bias are the `parameters`."""

    @staticmethod
    def forward(
        ctx: Any, operator: Operator[..., Any], token: str, layout: Layout, options: Options,
        target: Tensor, weight: Tensor | None, input: Tensor, *parameters: Any,
    ) -> Tensor:  # fmt: skip
        settings, (dtype, *_) = split_settings(options)
        weight = None if weight is None else weight.float()
        local = _local_partials(operator, token, layout, settings, target, weight, input, parameters)
        merged = _merge(_Partials(*all_gather(local, layout)))
        loss, stats, totals = _loss_epilogue(merged, layout, settings, target, weight)

        assert operator.spec.backward is not None
        head = input, *parameters
        needs = [tensor is not None and tensor.requires_grad for tensor in head]
        valid, early = None, (*NO_EARLY_GRADIENTS, None) if parameters else ()
        saved, backward_options = operator.spec.backward.save(
            (*head, target, weight), options, (loss, stats, totals, valid, *early), needs
        )
        ctx.save_for_backward(*saved)
        # The ops' backwards differ in one option: cross_entropy's `classes_last`, or the other's `needs`.
        _, (_shard, op_specific, _overwrite) = split_settings(backward_options)
        shard, overwrite = (layout.first_class, layout.n_classes), False
        ctx.call = operator, token, (*settings, shard, op_specific, overwrite)
        return loss.to(dtype, copy=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Tensors:
        operator, token, options = ctx.call
        gradients = operator.run_stage(operator.spec.backward, token, (upstream, *ctx.saved_tensors), options)
        return (None,) * 6 + as_tuple(gradients)  # the arguments before `input` have none


sharded_loss: Any = _ShardedLoss.apply


def _local_partials(
    operator: Operator[..., Any], token: str, layout: Layout, settings: Settings,
    target: Tensor, weight: Tensor | None, input: Tensor, parameters: Tensors,
) -> _Partials:  # fmt: skip
    linear_weight, _ = parameters or (None, None)
    width = input.shape[class_dim(input)] if linear_weight is None else len(linear_weight)
    local_target = target - layout.first_class
    is_local = (local_target >= 0) & (local_target < width)
    # Every row needs its statistics, so class 0 stands in for a target on another rank. A target that is out
    # of range stays so, for the forward to report.
    out_of_range = ((target < 0) | (target >= layout.n_classes)) & (target != settings.ignore_index)
    local_target = local_target.where(is_local, target.clamp(min=_NO_TARGET + 1).where(out_of_range, 0))
    if weight is not None:
        weight = weight[layout.first_class : layout.first_class + width] if settings.smoothing else None
    # With a smoothing of 1, a row's loss is the mean over its classes.
    unreduced = Settings(
        reduction="none", ignore_index=_NO_TARGET, smoothing=1.0 if settings.smoothing else 0.0,
        softcap=settings.softcap, z_loss=0.0,
    )  # fmt: skip
    dtype, keeps, early_or_overwrite = torch.float32, True, NOT_EARLY if parameters else False
    tensors = input, *parameters, local_target, weight
    means, stats, *_ = operator.run_stage(
        operator.spec.forward, token, tensors, (*unreduced, dtype, keeps, early_or_overwrite)
    )
    rows = RowStats(*stats.unbind(1))
    return _Partials(
        row_max=rows.row_max,
        log_sum=rows.log_sum,
        target_logit=rows.target_logit.where(is_local.flatten(), 0),
        smoothing_loss=width * means.flatten(),
        class_weight_sum=width * rows.target_mass,
    )


def _merge(ranks: _Partials) -> _Partials:
    """From [ranks, tokens] to [tokens]."""
    row_max = ranks.row_max.amax(0)
    rescaled = (ranks.row_max - row_max + ranks.log_sum).where(ranks.row_max != -math.inf, -math.inf)
    log_sum = rescaled.logsumexp(0)
    return _Partials(
        row_max=row_max,
        log_sum=log_sum,
        target_logit=ranks.target_logit.sum(0),
        smoothing_loss=(ranks.smoothing_loss + ranks.class_weight_sum * (log_sum - rescaled)).sum(0),
        class_weight_sum=ranks.class_weight_sum.sum(0),
    )


def _loss_epilogue(
    rows: _Partials, layout: Layout, settings: Settings, target: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The forward stage's `loss`, `stats` and `totals`."""
    reduction, ignore_index, smoothing, _softcap, z_loss = settings
    counted = target.flatten() != ignore_index
    weights = counted.float()
    if weight is not None:
        weights = weights * weight[target.flatten().clamp(0, layout.n_classes - 1)]
    losses, target_mass = weights * ((rows.row_max - rows.target_logit) + rows.log_sum), weights
    if smoothing:
        losses = (1 - smoothing) * losses + smoothing / layout.n_classes * rows.smoothing_loss
        target_mass = (1 - smoothing) * target_mass + smoothing / layout.n_classes * rows.class_weight_sum
    z_losses = z_loss * (rows.row_max + rows.log_sum).square() if z_loss else torch.zeros_like(losses)
    terms = torch.stack([losses, z_losses, weights, counted.float()]).where(counted, 0)
    sums = terms.sum(1) if reduction == "none" else _all_reduce(terms.sum(1), layout)
    loss_sum, z_loss_sum, weight_sum, count = sums.unbind()
    if reduction == "none":
        losses, z_losses, _weights, _counts = terms.unbind()
        loss = (losses + z_losses).view(target.shape)
    else:
        loss = loss_sum / weight_sum + z_loss_sum / count if reduction == "mean" else loss_sum + z_loss_sum
    stats = RowStats(rows.row_max, rows.log_sum, target_mass, rows.target_logit)
    return loss, torch.stack([*stats], 1), torch.stack([weight_sum, count])


def _all_reduce(sums: Tensor, layout: Layout) -> Tensor:
    placements = [Partial() if shards else Replicate() for shards in layout.shards_tokens]
    return DTensor.from_local(sums, layout.mesh, placements).full_tensor()
