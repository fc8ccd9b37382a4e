"""The stages in plain PyTorch, and what the forward saves for the backward.

It saves the inputs, the output, and `stats`: the LSE (logsumexp) of each row of scores, as fp32 [batch *
heads, 1 or 2, queries]. Where `folds_scale`, that is one term, divided by the scale. Otherwise it is two, the
row max and the log of the row sum, because a mask's -1e9 would absorb the latter.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from kernport.records import Tensors
from kernport.specs.common import settled, widened

_LOWEST = torch.finfo(torch.float32).min

_FUSES_GQA_ON_CPU = torch.__version__ >= "2.9"


def scale_of(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(max(1, query.shape[-1])) if scale is None else scale


def folds_scale(query: Tensor, mask: Tensor | None, scale: float | None) -> bool:
    """Whether the scale can fold into the exponent: the row max of QK^T must be that of the scores, and the
    dtype must be able to spare a few bits of fp32.
    """
    is_ordinary = scale is None or 1e-9 < scale < 1e9
    return query.dtype.itemsize == 2 and is_ordinary and (mask is None or mask.dtype == torch.bool)


def mask_gradient_dtype(mask: Tensor, scores: Sequence[int]) -> torch.dtype:
    """That gradient has the scores' shape. Autograd sums it over a broadcast, and only then rounds it."""
    is_broadcast = settled(mask.numel() != math.prod(scores))
    return torch.promote_types(mask.dtype, torch.float32) if is_broadcast else mask.dtype


def interleaves_heads(tensor: Tensor) -> bool:
    """Whether its memory order is a projection's, [batch, rows, heads, head dim]. The outputs follow it."""
    return tensor.dim() == 4 and min(tensor.shape[1:3]) > 1 and 0 < tensor.stride(1) < tensor.stride(2)


def output_interleaves(query: Tensor, key: Tensor) -> bool:
    """With GQA, the output is contiguous where PyTorch may lack a fused kernel."""
    is_fused = query.dtype != torch.float32 and _FUSES_GQA_ON_CPU
    return interleaves_heads(query) and (is_fused or not _is_gqa(query, key))


def _in_layout_of(tensor: Tensor, values: Tensor, interleaved: bool = True) -> Tensor:
    if interleaved and interleaves_heads(tensor):
        return values.to(tensor.dtype).transpose(1, 2).contiguous().transpose(1, 2)
    return values.to(tensor.dtype).contiguous()


def _is_gqa(query: Tensor, key: Tensor) -> bool:
    return settled(query.dim() > 2 and query.shape[-3] != key.shape[-3])


def repeat_kv(query: Tensor, kv: Tensor) -> Tensor:
    if not _is_gqa(query, kv):
        return widened(kv)
    return widened(kv).repeat_interleave(query.shape[-3] // kv.shape[-3], -3)


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    scores = widened(query) @ repeat_kv(query, key).mT * scale_of(query, scale)
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is None:
        return scores
    return scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask


def exponentials(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """exp(scores - row max), the row max and the row sum. A fully masked row has a sum of 1."""
    padded = F.pad(scores.detach(), (0, 1), value=_LOWEST)
    row_max = padded.amax(-1, keepdim=True)
    weights = (scores - row_max).exp()
    row_sum = weights.sum(-1, keepdim=True)
    return weights, row_max, row_sum.where(row_sum != 0, 1)


def saved_lse(
    query: Tensor, mask: Tensor | None, scale: float | None, row_max: Tensor, row_sum: Tensor
) -> Tensor:
    terms = [row_max, row_sum.log()]
    if folds_scale(query, mask, scale):
        terms = [((row_max + terms[1]) / scale_of(query, scale)).clamp(min=_LOWEST)]
    stats = torch.cat([term.mT for term in terms], -2)
    return stats.float().unsqueeze(0).flatten(0, -3)


def forward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float | None,
    allows_tf32: bool, keeps: bool, result_dtype: torch.dtype,
) -> Tensors:  # fmt: skip
    output = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=_is_gqa(query, key)
    )
    output = _in_layout_of(query, output, output_interleaves(query, key))
    if not keeps or output.requires_grad:  # then PyTorch's own backward follows
        return output, None
    _, row_max, row_sum = exponentials(_scores(query.detach(), key.detach(), mask, causal, scale).detach())
    return output, saved_lse(query, mask, scale, row_max, row_sum)


def backward(
    upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None,
    output: Tensor, stats: Tensor | None, causal: bool, scale: float | None, allows_tf32: bool,
    needs: Sequence[bool],
) -> Tensors:  # fmt: skip
    needs_query, needs_key, needs_value, needs_mask = needs
    weights, _, row_sum = exponentials(_scores(query, key, mask, causal, scale))
    p, dy = weights / row_sum, widened(upstream)
    dp = dy @ repeat_kv(query, value).mT
    ds = p * (dp - (p * dp).sum(-1, keepdim=True))
    dqk = ds * scale_of(query, scale)

    def sum_over_group(kv: Tensor, gradient: Tensor) -> Tensor:
        if _is_gqa(query, kv):
            gradient = gradient.unflatten(-3, (kv.shape[-3], -1)).sum(-3)
        return _in_layout_of(kv, gradient)

    return (
        _in_layout_of(query, dqk @ repeat_kv(query, key)) if needs_query else None,
        sum_over_group(key, dqk.mT @ widened(query)) if needs_key else None,
        sum_over_group(value, p.mT @ dy) if needs_value else None,
        ds.to(mask_gradient_dtype(mask, ds.shape)).contiguous() if needs_mask and mask is not None else None,
    )
