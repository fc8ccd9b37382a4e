"""cross_entropy and its stages in plain PyTorch. linear_cross_entropy's are made of these too."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kernport.records import (
    Tensors,
)
from kernport.specs.common import (
    check_result_dtype,
    is_floating,
    loss_dtype,
    widened,
)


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
    if softcap is not None and not softcap > 0:
        raise ValueError(f"softcap must be positive or None, but got {softcap}")
    if dtype is not None:
        check_result_dtype(dtype)
        input = input.to(torch.promote_types(input.dtype, dtype))
    if is_floating(input) and (dtype or softcap or z_loss or getattr(weight, "dtype", None) == torch.float32):
        dtype, input = dtype or loss_dtype(input, input), _capped(widened(input), softcap)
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


def _capped(logits: Tensor, softcap: float | None) -> Tensor:
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def class_dim(input: Tensor) -> int:
    return 1 if input.dim() > 1 else 0


def _smoothed_targets(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float,
    shard: _Shard | None = None,
) -> Tensor:  # fmt: skip
    """For logits with the classes last: each class's weight in the row's loss, 0 in an ignored row."""
    first, n_classes = shard[:2] if shard else (0, logits.shape[-1])
    classes = first + torch.arange(logits.shape[-1], device=logits.device)
    shares = (classes == target[..., None]).to(logits.dtype) * (1 - smoothing) + smoothing / max(1, n_classes)
    return (shares if weight is None else shares * weight[classes]).where(
        target[..., None] != ignore_index, 0
    )


def _totals(logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    counted = target != ignore_index
    weights = counted.flatten()
    if weight is not None and weight.numel():
        weights = weight[target.where(counted, 0).flatten()] * weights
    return torch.stack([weights.sum(dtype=logits.dtype), counted.sum(dtype=logits.dtype)])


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
        logits = _capped(widened(logits), softcap)
        mass = _smoothed_targets(logits, target, weight, ignore_index, smoothing).sum(-1)
        peak = picked = mass
        if logits.shape[-1]:
            peak = logits.amax(-1)
            picked = logits.gather(-1, target.where(target != ignore_index, 0)[..., None]).squeeze(-1)
        stats = torch.stack([peak, (logits - peak[..., None]).logsumexp(-1), mass, picked], -1)
        stats = stats.float().view(-1, 4)
    totals = _totals(widened(logits.new_empty(0)), target, weight, ignore_index).float()
    return loss.contiguous(), stats, totals, target.new_ones((), dtype=torch.int32)


def logit_gradient(
    upstream: Tensor, logits: Tensor, target: Tensor, weight: Tensor | None,
    reduction: str, ignore_index: int, smoothing: float, softcap: float, z_loss: float,
    shard: _Shard | None = None,
) -> Tensor:  # fmt: skip
    """For logits with the classes last. It is float32 or wider."""
    logits = _capped(widened(logits), softcap)
    scale = z_scale = upstream.to(logits.dtype)[..., None]
    if reduction == "mean":
        totals = shard.totals if shard else _totals(logits, target, weight, ignore_index)
        totals = totals.where(totals[1] > 0, 1)
        scale, z_scale = scale / totals[0], scale / totals[1]
    shares = _smoothed_targets(logits, target, weight, ignore_index, smoothing, shard)
    if shard:
        peak, log_total, mass, _ = shard.stats.view(*target.shape, 4).split(1, -1)
        probabilities, log_sum = (logits - peak - log_total).exp(), peak + log_total
    else:
        probabilities, mass = logits.softmax(-1), shares.sum(-1, keepdim=True)
        log_sum = logits.logsumexp(-1, keepdim=True) if z_loss else mass
    factor = scale * mass + z_scale * 2 * z_loss * log_sum if z_loss else scale * mass
    gradient: Tensor = probabilities * factor - scale * shares
    if softcap:
        gradient = gradient * (1 - (logits / softcap).square())
    return gradient.where(target[..., None] != ignore_index, 0)


def shard_of(shard: Sequence[int], stats: Tensor | None, totals: Tensor) -> _Shard | None:
    return _Shard(shard[0], shard[1], stats, totals) if shard and stats is not None else None
