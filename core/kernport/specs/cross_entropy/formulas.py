"""cross_entropy and its stages in plain PyTorch. linear_cross_entropy's references build on these."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kernport.records import Tensors
from kernport.specs.common import check_result_dtype, is_floating, loss_dtype, widened


class RowStats(NamedTuple):
    """The columns of `stats`, from the soft-capped logits. The LSE is `row_max + log_sum`."""

    row_max: Tensor
    log_sum: Tensor
    """The log of the sum of exp(logit - row_max)."""
    target_mass: Tensor
    """The total weight of the row's smoothed target distribution."""
    target_logit: Tensor


class _Shard(NamedTuple):
    first_class: int
    n_classes: int
    stats: Tensor
    totals: Tensor


def plain_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    softcap: float | None = None,
    z_loss: float = 0.0,
    dtype: torch.dtype | None = None,
    overwrite_input: bool = False,
) -> Tensor:
    """As `torch.nn.functional.cross_entropy`. Half-precision logits may have float32 class weights.

    `softcap` first turns the logits into `softcap * tanh(logits / softcap)`. `z_loss` adds that multiple of
    each counted row's squared logsumexp, reduced without the class weights. `dtype` is the loss's, whatever
    autocast says. With `overwrite_input`, the backward may write the gradient over the logits.
    """
    if not is_valid_softcap(softcap):
        raise ValueError(f"softcap must be positive or None, and a normal float32, but got {softcap}")
    if dtype is not None:
        check_result_dtype(dtype)
        input = input.to(torch.promote_types(input.dtype, dtype))
    if is_floating(input) and (dtype or softcap or z_loss or getattr(weight, "dtype", None) == torch.float32):
        dtype, input = dtype or loss_dtype(input, input), _softcap(widened(input), softcap)
        if weight is not None and is_floating(weight):
            weight = weight.to(input.dtype)
        target = target.to(input.dtype) if is_floating(target) else target
    if size_average is not None or reduce is not None:
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce)
    loss = F.cross_entropy(
        input, target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )
    if z_loss:
        squares = input.logsumexp(class_dim(input)).square()
        counted = (
            torch.ones_like(squares, dtype=torch.bool) if is_floating(target) else target != ignore_index
        )
        squares = squares.where(counted.view(squares.shape), 0)
        if reduction != "none":
            squares = squares.sum() / (counted.sum() if reduction == "mean" else 1)
        loss = loss + z_loss * squares
    return loss.to(dtype) if dtype else loss


def is_valid_softcap(softcap: float | None) -> bool:
    """It and its reciprocal must be finite in float32, or the loss is NaN."""
    return softcap is None or 2.0**-126 <= softcap <= torch.finfo(torch.float32).max


def _softcap(logits: Tensor, softcap: float | None) -> Tensor:
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def class_dim(input: Tensor) -> int:
    return 1 if input.dim() > 1 else 0


def _smoothed_targets(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float,
    shard: _Shard | None = None,
) -> Tensor:  # fmt: skip
    """Each class's weight in the row's loss, or 0 in an ignored row. The classes are the last dim."""
    first, n_classes = (shard.first_class, shard.n_classes) if shard else (0, logits.shape[-1])
    classes = first + torch.arange(logits.shape[-1], device=logits.device)
    one_hot = (classes == target[..., None]).to(logits.dtype)
    smoothed = one_hot * (1 - smoothing) + smoothing / max(1, n_classes)
    weighted = smoothed if weight is None else smoothed * weight[classes]
    return weighted.where(target[..., None] != ignore_index, 0)


def _totals(logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    counted = target != ignore_index
    weights = counted.flatten()
    if weight is not None and weight.numel():
        weights = weight[target.where(counted, 0).flatten()] * weights
    return torch.stack([weights.sum(dtype=logits.dtype), counted.sum(dtype=logits.dtype)])


def mean_divisors(totals: Tensor) -> Tensors:
    """The targets' total weight and their count. Both are 1 if all are ignored, for a zero gradient."""
    _, count = totals.unbind()
    return totals.where(count > 0, 1).unbind()


def shapes_agree(input: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    dim = class_dim(input)
    if input.dim() == 0 or target.shape != input.shape[:dim] + input.shape[dim + 1 :]:
        return False
    return weight is None or weight.shape == (input.shape[dim],)


def forward_reference(
    input: Tensor, target: Tensor, weight: Tensor | None, reduction: str, ignore_index: int,
    smoothing: float, softcap: float, z_loss: float, dtype: torch.dtype, keeps: bool, overwrite: bool = False,
) -> Tensors:  # fmt: skip
    if input.is_meta and shapes_agree(input, target, weight):
        # Under tracing, PyTorch's decomposition of nll_loss fails inside another op's Meta kernel.
        loss = input.new_empty(target.shape if reduction == "none" else (), dtype=dtype)
    else:
        loss = plain_cross_entropy(
            input, target, weight, None, ignore_index, None, reduction, smoothing,
            softcap=softcap or None, z_loss=z_loss, dtype=None if dtype == input.dtype else dtype,
        )  # fmt: skip
    logits, stats = input.detach().movedim(class_dim(input), -1), None
    if keeps:
        logits = _softcap(widened(logits), softcap)
        target_mass = _smoothed_targets(logits, target, weight, ignore_index, smoothing).sum(-1)
        row_max = target_logit = target_mass
        if logits.shape[-1]:
            row_max = logits.amax(-1)
            target_logit = logits.gather(-1, target.where(target != ignore_index, 0)[..., None]).squeeze(-1)
        log_sum = (logits - row_max[..., None]).logsumexp(-1)
        stats = torch.stack([row_max, log_sum, target_mass, target_logit], -1).float().view(-1, 4)
    totals = _totals(widened(logits.new_empty(0)), target, weight, ignore_index).float()
    return loss.contiguous(), stats, totals, target.new_ones((), dtype=torch.int32)


def logit_gradient(
    upstream: Tensor, logits: Tensor, target: Tensor, weight: Tensor | None,
    reduction: str, ignore_index: int, smoothing: float, softcap: float, z_loss: float,
    shard: _Shard | None = None,
) -> Tensor:  # fmt: skip
    """The gradient of the logits, in float32 or wider. The classes are the last dim."""
    logits = _softcap(widened(logits), softcap)
    scale = z_scale = upstream.to(logits.dtype)[..., None]
    if reduction == "mean":
        totals = shard.totals if shard else _totals(logits, target, weight, ignore_index)
        weight_sum, count = mean_divisors(totals)
        scale, z_scale = scale / weight_sum, scale / count
    smoothed = _smoothed_targets(logits, target, weight, ignore_index, smoothing, shard)
    if shard:
        row_max, log_sum, target_mass, _ = shard.stats.view(*target.shape, 4).split(1, -1)
        probs, lse = (logits - row_max - log_sum).exp(), row_max + log_sum
    else:
        probs, target_mass = logits.softmax(-1), smoothed.sum(-1, keepdim=True)
        lse = logits.logsumexp(-1, keepdim=True) if z_loss else target_mass
    prob_scale = scale * target_mass + z_scale * 2 * z_loss * lse if z_loss else scale * target_mass
    gradient: Tensor = probs * prob_scale - scale * smoothed
    if softcap:
        gradient = gradient * (1 - (logits / softcap).square())
    return gradient.where(target[..., None] != ignore_index, 0)


def shard_of(shard: Sequence[int], stats: Tensor | None, totals: Tensor) -> _Shard | None:
    if not shard or stats is None:
        return None
    first_class, n_classes = shard
    return _Shard(first_class, n_classes, stats, totals)
