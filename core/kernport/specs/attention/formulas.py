"""The stages in plain PyTorch, and what the forward hands its backward.

That is the inputs, the result, and `stats`: float32, [heads of the whole batch, 1 or 2, queries]. Its planes
add up to the logarithm of each row's sum of exponentials. Where `folds_scale`, there is one, divided by the
scale. Otherwise the row's largest score has a plane to itself, because a mask's -1e9 would swallow the rest.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from kernport.records import Tensors
from kernport.specs.common import settled, widened

_LOWEST = torch.finfo(torch.float32).min

_FUSES_SHARED_HEADS_ON_CPU = torch.__version__ >= "2.9"


def scale_of(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(max(1, query.shape[-1])) if scale is None else scale


def folds_scale(query: Tensor, mask: Tensor | None, scale: float | None) -> bool:
    """Whether the largest product is the largest score, and the dtype can spare a few bits of float32."""
    is_ordinary = scale is None or 1e-9 < scale < 1e9
    return query.dtype.itemsize == 2 and is_ordinary and (mask is None or mask.dtype == torch.bool)


def mask_gradient_dtype(mask: Tensor, scores: Sequence[int]) -> torch.dtype:
    """That gradient has the scores' shape. Autograd sums it over a broadcast, and only then rounds it."""
    is_broadcast = settled(mask.numel() != math.prod(scores))
    return torch.promote_types(mask.dtype, torch.float32) if is_broadcast else mask.dtype


def interleaves_heads(tensor: Tensor) -> bool:
    """Whether it lies as a projection gives it, [batch, rows, heads, width]. Then so do the outputs."""
    return tensor.dim() == 4 and min(tensor.shape[1:3]) > 1 and 0 < tensor.stride(1) < tensor.stride(2)


def result_interleaves(query: Tensor, key: Tensor) -> bool:
    """Heads that share keys are contiguous where PyTorch may lack a fused kernel for them."""
    is_fused = query.dtype != torch.float32 and _FUSES_SHARED_HEADS_ON_CPU
    return interleaves_heads(query) and (is_fused or not _shares_heads(query, key))


def _laid_out_as(tensor: Tensor, values: Tensor, interleaved: bool = True) -> Tensor:
    if interleaved and interleaves_heads(tensor):
        return values.to(tensor.dtype).transpose(1, 2).contiguous().transpose(1, 2)
    return values.to(tensor.dtype).contiguous()


def _shares_heads(query: Tensor, key: Tensor) -> bool:
    return settled(query.dim() > 2 and query.shape[-3] != key.shape[-3])


def _for_each_head(query: Tensor, shared: Tensor) -> Tensor:
    if not _shares_heads(query, shared):
        return widened(shared)
    return widened(shared).repeat_interleave(query.shape[-3] // shared.shape[-3], -3)


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    scores = widened(query) @ _for_each_head(query, key).mT * scale_of(query, scale)
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is None:
        return scores
    return scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask


def _exponentials(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With the rows' peaks and totals. A row that sees no key has a total of 1."""
    padded = F.pad(scores.detach(), (0, 1), value=_LOWEST)
    peaks = padded.amax(-1, keepdim=True)
    exponentials = (scores - peaks).exp()
    totals = exponentials.sum(-1, keepdim=True)
    return exponentials, peaks, totals.where(totals != 0, 1)


def forward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float | None,
    allows_tf32: bool, keeps: bool, result_dtype: torch.dtype,
) -> Tensors:  # fmt: skip
    output = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=_shares_heads(query, key)
    )
    output = _laid_out_as(query, output, result_interleaves(query, key))
    if not keeps or output.requires_grad:  # then PyTorch's own backward follows
        return output, None
    _, peaks, totals = _exponentials(_scores(query.detach(), key.detach(), mask, causal, scale).detach())
    planes = [peaks, totals.log()]
    if folds_scale(query, mask, scale):
        planes = [((peaks + planes[1]) / scale_of(query, scale)).clamp(min=_LOWEST)]
    stats = torch.cat([plane.mT for plane in planes], -2)
    return output, stats.float().unsqueeze(0).flatten(0, -3)


def backward(
    upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None,
    output: Tensor, stats: Tensor | None, causal: bool, scale: float | None, allows_tf32: bool,
    needs: Sequence[bool],
) -> Tensors:  # fmt: skip
    exponentials, _, totals = _exponentials(_scores(query, key, mask, causal, scale))
    weights, dy = exponentials / totals, widened(upstream)
    dweights = dy @ _for_each_head(query, value).mT
    dscores = weights * (dweights - (weights * dweights).sum(-1, keepdim=True))
    dproducts = dscores * scale_of(query, scale)

    def pooled(shared: Tensor, gradient: Tensor) -> Tensor:
        if _shares_heads(query, shared):
            gradient = gradient.unflatten(-3, (shared.shape[-3], -1)).sum(-3)
        return _laid_out_as(shared, gradient)

    return (
        _laid_out_as(query, dproducts @ _for_each_head(query, key)) if needs[0] else None,
        pooled(key, dproducts.mT @ widened(query)) if needs[1] else None,
        pooled(value, weights.mT @ dy) if needs[2] else None,
        dscores.to(mask_gradient_dtype(mask, dscores.shape)).contiguous()
        if needs[3] and mask is not None
        else None,
    )
