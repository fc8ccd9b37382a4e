"""token_logprobs' statistics of a row of logits, in plain PyTorch.

They are those of an online softmax, with the largest logit's term of 1 left out of the sum of exp. So a
probability of 1 - 1e-20 still has its log, its entropy and its gradient. A *gap* is a transformed logit minus
the largest. Statistics of different classes merge, whether of a kernel's blocks or of ranks.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kernport.specs.common import widened
from kernport.specs.linear_losses.transforms import Transform


class TokenStats(NamedTuple):
    """The columns of `stats`. The first three are the head's outputs before the transform."""

    row_max: Tensor
    earlier_max: Tensor
    """Of the classes before the target, which win a tie."""
    target_logit: Tensor
    """-inf if the target is not among these classes."""
    rest: Tensor
    """The sum of exp(gap), less 1."""
    weighted_gap: Tensor
    """The sum of exp(gap) * gap."""
    logit_sum: Tensor


def _gap(raw: Tensor, row_max: Tensor, transform: Transform) -> Tensor:
    if transform.softcap:
        return transform.apply(raw) - transform.apply(row_max)
    return transform.apply(raw - row_max)


def _gaps(raw: Tensor, row_max: Tensor, transform: Transform) -> Tensor:
    """Finite, so that a probability of 0 cancels them."""
    gaps = _gap(raw, row_max, transform)
    return gaps.where((raw != -math.inf) | (row_max != -math.inf), 0).clamp(min=-1e30)


def _is_first_max(values: Tensor, dim: int) -> Tensor:
    return torch.zeros_like(values, dtype=torch.bool).scatter(dim, values.argmax(dim, keepdim=True), True)


def row_stats(raw: Tensor, target: Tensor, transform: Transform, first_class: int = 0) -> TokenStats:
    raw = widened(raw)
    if not raw.shape[-1]:
        return TokenStats(*[raw.sum(-1)] * len(TokenStats._fields))
    classes, is_max = first_class + torch.arange(raw.shape[-1], device=raw.device), _is_first_max(raw, -1)
    row_max = raw.where(is_max, 0).sum(-1)
    gaps = _gaps(raw, row_max[..., None], transform).where(~is_max, 0)
    terms = gaps.exp().where(~is_max, 0)
    return TokenStats(
        row_max=row_max,
        earlier_max=raw.where(classes < target[..., None], -math.inf).amax(-1),
        target_logit=raw.where(classes == target[..., None], -math.inf).amax(-1),
        rest=terms.sum(-1),
        weighted_gap=(terms * gaps).sum(-1),
        logit_sum=transform.apply(raw).sum(-1),
    )


def merge(parts: TokenStats, transform: Transform) -> TokenStats:
    """Over the first dim."""
    row_max, is_max = parts.row_max.amax(0), _is_first_max(parts.row_max, 0)
    gaps = _gaps(parts.row_max, row_max, transform)
    factors = gaps.exp()
    return TokenStats(
        row_max=row_max,
        earlier_max=parts.earlier_max.amax(0),
        target_logit=parts.target_logit.amax(0),
        rest=(factors * (parts.rest + ~is_max)).sum(0),
        weighted_gap=(factors * (parts.weighted_gap + (1 + parts.rest) * gaps)).sum(0),
        logit_sum=parts.logit_sum.sum(0),
    )


def results(stats: TokenStats, counted: Tensor, n_classes: int, transform: Transform) -> tuple[Tensor, ...]:
    """The fields of `TokenLogprobs`."""
    # As in a softmax, an infinite largest logit gives NaN.
    log_sum = stats.rest.log1p() + 0 * transform.apply(stats.row_max.detach())
    target_gap = _gap(stats.target_logit, stats.row_max, transform)
    is_top1 = (stats.target_logit == stats.row_max) & (stats.earlier_max < stats.row_max)
    return (
        (target_gap - log_sum).where(counted, 0),
        (log_sum - stats.weighted_gap / (1 + stats.rest)).where(counted, 0),
        is_top1 & counted & ~log_sum.isnan(),
        (stats.logit_sum / n_classes).where(counted, 0),
    )


def logit_gradient(
    upstream: tuple[Tensor, Tensor, Tensor], raw: Tensor, target: Tensor, stats: TokenStats,
    transform: Transform, first_class: int, n_classes: int,
) -> Tensor:  # fmt: skip
    """Of the head's output, from those of the log-probability, the entropy and the mean logit."""
    raw = widened(raw)
    d_logprob, d_entropy, d_mean = (each.to(raw.dtype)[..., None] for each in upstream)
    row_max, rest, weighted_gap = (
        each[..., None] for each in (stats.row_max, stats.rest, stats.weighted_gap)
    )
    gaps, total = _gaps(raw, row_max, transform), 1 + rest
    terms = gaps.exp()
    is_target = first_class + torch.arange(raw.shape[-1], device=raw.device) == target[..., None]
    gradient = d_logprob * torch.where(is_target, rest - gaps.expm1(), -terms)
    gradient = (gradient - d_entropy * terms * (gaps - weighted_gap / total)) / total + d_mean / n_classes
    return transform.chain(gradient, transform.apply(raw))
