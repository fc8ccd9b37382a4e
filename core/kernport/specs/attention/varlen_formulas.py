"""varlen_attention's stages in plain PyTorch, one sequence at a time. `stats` is as in formulas.py."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kernport.records import Tensors
from kernport.specs.attention.formulas import exponentials, repeat_kv, saved_lse, scale_of
from kernport.specs.common import widened

NAME = "varlen_attention"


class Scoring(NamedTuple):
    """The options that both stages start with."""

    causal: bool
    scale: float | None
    window: int | None
    softcap: float | None


def lengths_of(name: str, cu_seqlens: Tensor, total: int) -> list[int]:
    """And last, the count of the tokens that are in no sequence."""
    if cu_seqlens.is_meta:
        return [total, 0]
    bounds = cu_seqlens.tolist()
    lengths = [end - start for start, end in pairwise([*bounds, total])]
    if bounds[0] != 0 or min(lengths) < 0:
        raise IndexError(f"{NAME} expects {name} to rise from 0 to at most {total}, but got {bounds}")
    return lengths


def _spans(query: Tensor, key: Tensor, cu_q: Tensor, cu_k: Tensor | None) -> Iterator[tuple[slice, slice]]:
    """Of each sequence's queries and keys. The last two pair the tokens that are left over with none."""
    *q_lengths, q_rest = lengths_of("cu_seqlens", cu_q, query.shape[0])
    *k_lengths, k_rest = lengths_of("cu_seqlens_k", cu_q if cu_k is None else cu_k, key.shape[0])
    pairs = [pair for pair in zip(q_lengths, k_lengths, strict=True) if cu_q.is_meta or any(pair)]
    q_start = k_start = 0
    for n_queries, n_keys in *pairs, (q_rest, 0), (0, k_rest):
        yield slice(q_start, q_start := q_start + n_queries), slice(k_start, k_start := k_start + n_keys)


def _by_heads(*tensors: Tensor) -> list[Tensor]:
    return [widened(tensor).transpose(0, 1) for tensor in tensors]


def _joined(like: Tensor, pieces: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(pieces), 1).transpose(0, 1).to(like.dtype).contiguous()


def _scores(q: Tensor, k: Tensor, sinks: Tensor | None, key_mask: Tensor | None, scoring: Scoring) -> Tensors:
    """With one more column, for the sinks; and the slope of the cap."""
    scores = q @ repeat_kv(q, k).mT * scale_of(q, scoring.scale)
    slope: Tensor | int = 1
    if scoring.softcap is not None:
        ratio = (scores / scoring.softcap).tanh()
        scores, slope = scoring.softcap * ratio, 1 - ratio.square()
    n_queries, n_keys = scores.shape[1:]
    keys = torch.arange(n_keys, device=q.device)
    behind = torch.arange(n_keys - n_queries, n_keys, device=q.device)[:, None] - keys
    if scoring.causal:
        scores = scores.where(behind >= 0, -math.inf)
    if scoring.window is not None:
        scores = scores.where(behind.abs() < scoring.window, -math.inf)
    if key_mask is not None:
        scores = scores.where(key_mask, -math.inf)
    if sinks is None:
        return F.pad(scores, (0, 1), value=-math.inf), slope
    return torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand(-1, n_queries, 1)], -1), slope


def _without_autocast(tensor: Tensor) -> Any:
    return torch.autocast("cpu" if tensor.is_meta else tensor.device.type, enabled=False)


def forward(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, cu_q: Tensor, cu_k: Tensor | None,
    key_mask: Tensor | None, *options: Any,
) -> Tensors:  # fmt: skip
    *settings, _, keeps = options
    scoring, outputs, stats = Scoring(*settings), [], []
    with _without_autocast(query):
        for queries, keys in _spans(query, key, cu_q, cu_k):
            q, k, v = _by_heads(query[queries], key[keys], value[keys])
            scores, _ = _scores(q, k, sinks, None if key_mask is None else key_mask[keys], scoring)
            weights, row_max, row_sum = exponentials(scores)
            outputs.append((weights / row_sum)[..., :-1] @ repeat_kv(q, v))
            stats.append(saved_lse(query, None, scoring.scale, row_max, row_sum.detach()))
    valid = query.new_ones((), dtype=torch.int32)
    return _joined(query, outputs), torch.cat(stats, -1) if keeps else None, valid


def backward(
    upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, cu_q: Tensor,
    cu_k: Tensor | None, key_mask: Tensor | None, output: Tensor, stats: Tensor | None, *options: Any,
) -> Tensors:  # fmt: skip
    """The sinks' gradient is [queries, heads], which autograd sums."""
    *settings, _, needs = options
    scoring, pieces = Scoring(*settings), []
    with _without_autocast(query):
        for queries, keys in _spans(query, key, cu_q, cu_k):
            dy, q, k, v = _by_heads(upstream[queries], query[queries], key[keys], value[keys])
            scores, slope = _scores(q, k, sinks, None if key_mask is None else key_mask[keys], scoring)
            weights, _, row_sum = exponentials(scores)
            p, dp = weights / row_sum, F.pad(dy @ repeat_kv(q, v).mT, (0, 1))
            ds = p * (dp - (p * dp).sum(-1, keepdim=True))
            dqk = ds[..., :-1] * slope * scale_of(q, scoring.scale)
            dk, dv = (x.unflatten(0, (k.shape[0], -1)).sum(1) for x in (dqk.mT @ q, p[..., :-1].mT @ dy))
            pieces.append((dqk @ repeat_kv(q, k), dk, dv, ds[..., -1]))
    *by_tokens, dsinks = zip(*pieces, strict=True)
    gradients = *map(_joined, (query, key, value), by_tokens), torch.cat(dsinks, 1).t()
    return tuple(gradient if needed else None for gradient, needed in zip(gradients, needs, strict=True))
