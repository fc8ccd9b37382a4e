"""The checks and layouts that rope and rotary_embedding share."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernport.dispatch.interception import wants_gradient
from kernport.records import Options, Problem, TensorInfo, Tensors
from kernport.specs.common import (
    NOT_FLOATING,
    another_like,
    check_floating,
    check_same_shape,
    is_floating,
    settled,
)


def check_tensors(op: str, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
    check_floating(op, q=q, k=k, cos=cos, sin=sin)
    check_same_shape(op, cos=cos, sin=sin)
    if q.dim() != 4 or k.dim() != 4 or q.shape[0] != k.shape[0] or q.shape[2:] != k.shape[2:]:
        raise RuntimeError(
            f"{op} expects q and k as [batch, heads, tokens, head size], differing only in heads, "
            f"but got {list(q.shape)} and {list(k.shape)}"
        )


def check_tables(op: str, q: Tensor, cos: Tensor, fits_width: bool, width: object) -> None:
    batch, _, tokens, _ = q.shape
    fits_batch = cos.dim() == 2 or (cos.dim() == 3 and (cos.shape[0] == 1 or cos.shape[0] == batch))
    if not (fits_batch and cos.shape[-2] == tokens and fits_width):
        raise RuntimeError(
            f"{op} expects cos and sin as [{batch} or 1, {tokens}, {width}], or without the batch, "
            f"but got {list(cos.shape)}"
        )


def staged(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor) -> tuple[Tensors, Options] | str:
    if not is_floating(q, q if k is None else k, cos, sin):
        return NOT_FLOATING
    if wants_gradient(cos, sin):
        return "cos or sin requires a gradient"
    return (q, k, cos, sin), (is_token_major(q), k is not None and is_token_major(k))


def is_token_major(x: Tensor) -> bool:
    """Whether it is a transposed view of [batch, tokens, heads, head size], as a projection's output is.

    Its result and its gradient then get that layout too, so that no view of them needs a copy.
    """
    return settled(x.dim() == 4 and not x.is_contiguous() and 0 < x.stride(1) < x.stride(2))


def rotated_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x1, x2 = x.chunk(2, -1)
    return (x * cos.unsqueeze(-3) + torch.cat([-x2, x1], -1) * sin.unsqueeze(-3)).to(x.dtype)


def with_layout(x: Tensor, by_token: bool) -> Tensor:
    # A copy, not a view of one: autograd forbids changing a custom function's views in place.
    return x.transpose(1, 2).contiguous().transpose(1, 2).clone() if by_token else x.contiguous()


def heads_layout(x: Tensor, by_token: bool) -> TensorInfo:
    return TensorInfo.dense(x.shape, x.dtype, (0, 2, 1, 3) if by_token else (0, 1, 2, 3))


def strided_layouts(
    heads: dict[str, Tensor], cos: Tensor, sin: Tensor
) -> tuple[dict[str, TensorInfo], tuple[str, ...]]:
    """The tables are viewed as [batch, 1 head, tokens, width]. It also names the tensors that need a copy."""
    (batch, _, tokens, _), inputs = next(iter(heads.values())).shape, {**heads, "cos": cos, "sin": sin}
    copied = tuple(name for name, tensor in inputs.items() if tensor.stride(-1) != 1)
    infos = {
        name: TensorInfo.dense(tensor.shape, tensor.dtype) if name in copied else TensorInfo.of(tensor)
        for name, tensor in inputs.items()
    }
    for name in "cos", "sin":
        *outer, token_stride, _ = infos[name].strides
        strides = (outer[0] if outer and cos.shape[0] > 1 else 0, 0, token_stride, 1)
        infos[name] = replace(infos[name], shape=(batch, 1, tokens, cos.shape[-1]), strides=strides)
    return infos, copied


def rope_problem(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, q_by_token: bool, k_by_token: bool, pairs: int,
    layouts: dict[str, str],
) -> Problem:  # fmt: skip
    batch, q_heads, tokens, _ = q.shape
    infos, copied = strided_layouts({"q": q} if k is None else {"q": q, "k": k}, cos, sin)
    outputs = {
        "q_out": heads_layout(q, q_by_token),
        "k_out": None if k is None else heads_layout(k, k_by_token),
    }
    return Problem(
        sizes={
            "batch": batch,
            "q_heads": q_heads,
            "k_heads": 0 if k is None else k.shape[1],
            "tokens": tokens,
            "half": pairs,
        },
        tensors={name: infos.get(name) for name in ("q", "k", "cos", "sin")} | outputs,
        outputs=tuple(outputs.values()),
        copied=copied,
        scalars=layouts,
    )


def example(q: Tensor, dim: int, width: int | None = None, **keywords: Any) -> Tensors:
    """The tensor is q as [batch, tokens, heads, head size]; k has a quarter of its heads."""
    if q.dim() != 4:
        raise ValueError("rope's example needs the shape [batch, tokens, heads, head size]")
    batch, tokens, heads, head_dim = q.shape
    k = another_like(q, batch, tokens, max(1, heads // 4), head_dim)
    angles = another_like(q.detach(), 1, tokens, min(width or head_dim, head_dim))
    tensors = q.transpose(1, 2), k.transpose(1, 2), angles.cos(), angles.sin()
    return (*tensors, keywords) if keywords else tensors


def traffic(q: Tensor, k: Tensor, cos: Tensor, *others: Any) -> tuple[int, int]:
    moved = 2 * (q.nbytes + k.nbytes + cos.nbytes)
    return moved, moved
