"""rope. The forward saves `cos` and `sin` for the backward, which is the transposed rotation."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kernport.dispatch.interception import wants_gradient
from kernport.records import (
    Backward,
    Benchmark,
    OpSpec,
    Options,
    Problem,
    Stage,
    TensorInfo,
    Tensors,
    kernel_family,
)
from kernport.specs.catalog import define
from kernport.specs.common import (
    NOT_FLOATING,
    another_like,
    check_floating,
    check_same_shape,
    is_floating,
    settled,
)
from kernport.specs.rope import samples

_SCHEMA = "(Tensor q, Tensor k, Tensor cos, Tensor sin, bool q_by_token, bool k_by_token) -> (Tensor, Tensor)"


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotary position embedding, as transformers' `apply_rotary_pos_emb`: the halves of a head pair up.

    `q` and `k` are [batch, heads, tokens, head size], each with its own heads, and keep their dtypes.
    `cos` and `sin` are [batch, tokens, head size], or have a batch of 1, or none.
    """
    _check(q, k, cos, sin)
    return _rotated(q, cos, sin), _rotated(k, cos, sin)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x1, x2 = x.chunk(2, -1)
    return (x * cos.unsqueeze(-3) + torch.cat([-x2, x1], -1) * sin.unsqueeze(-3)).to(x.dtype)


def _check(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
    check_floating("rope", q=q, k=k, cos=cos, sin=sin)
    check_same_shape("rope", cos=cos, sin=sin)
    if q.dim() != 4 or k.dim() != 4 or q.shape[0] != k.shape[0] or q.shape[2:] != k.shape[2:]:
        raise RuntimeError(
            "rope expects q and k as [batch, heads, tokens, head size], differing only in heads, "
            f"but got {list(q.shape)} and {list(k.shape)}"
        )
    batch, _, tokens, head_dim = q.shape
    if head_dim % 2:
        raise RuntimeError(f"rope expects an even head size, but got {head_dim}")
    fits_batch = cos.dim() == 2 or (cos.dim() == 3 and (cos.shape[0] == 1 or cos.shape[0] == batch))
    if not fits_batch or cos.shape[-2:] != q.shape[2:]:
        raise RuntimeError(
            f"rope expects cos and sin as [{batch} or 1, {tokens}, {head_dim}], or without the batch, "
            f"but got {list(cos.shape)}"
        )


def _arguments(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensors, Options] | str:
    if not is_floating(q, k, cos, sin):
        return NOT_FLOATING
    if wants_gradient(cos, sin):
        return "cos or sin requires a gradient"
    return (q, k, cos, sin), (_is_token_major(q), _is_token_major(k))


def _is_token_major(x: Tensor) -> bool:
    """Whether it is a transposed view of [batch, tokens, heads, head size], as a projection's output is.

    Its result and its gradient then get that layout too, so that no view of them needs a copy.
    """
    return settled(x.dim() == 4 and not x.is_contiguous() and 0 < x.stride(1) < x.stride(2))


def _stage(
    transposed: bool, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_by_token: bool, k_by_token: bool
) -> tuple[Tensor, Tensor]:
    if transposed:
        sin = -sin.roll(sin.shape[-1] // 2, -1)
    q, k = _rope(q, k, cos, sin)
    return _with_layout(q, q_by_token), _with_layout(k, k_by_token)


def _with_layout(x: Tensor, by_token: bool) -> Tensor:
    # A copy, not a view of one: autograd forbids changing a custom function's views in place.
    return x.transpose(1, 2).contiguous().transpose(1, 2).clone() if by_token else x.contiguous()


def _describe(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_by_token: bool, k_by_token: bool) -> Problem:
    _check(q, k, cos, sin)
    batch, q_heads, tokens, head_dim = q.shape
    inputs = {"q": q, "k": k, "cos": cos, "sin": sin}
    copied = tuple(name for name, tensor in inputs.items() if tensor.stride(-1) != 1)
    infos = {
        name: TensorInfo.dense(tensor.shape, tensor.dtype) if name in copied else TensorInfo.of(tensor)
        for name, tensor in inputs.items()
    }
    for name in "cos", "sin":  # viewed as [batch, 1 head, tokens, head size]
        *outer, token_stride, _ = infos[name].strides
        strides = (outer[0] if outer and cos.shape[0] > 1 else 0, 0, token_stride, 1)
        infos[name] = replace(infos[name], shape=(batch, 1, tokens, head_dim), strides=strides)
    outputs = {
        f"{name}_out": TensorInfo.dense(x.shape, x.dtype, (0, 2, 1, 3) if by_token else (0, 1, 2, 3))
        for name, x, by_token in (("q", q, q_by_token), ("k", k, k_by_token))
    }
    return Problem(
        sizes={
            "batch": batch,
            "q_heads": q_heads,
            "k_heads": k.shape[1],
            "tokens": tokens,
            "half": head_dim // 2,
        },
        tensors=infos | outputs,
        outputs=tuple(outputs.values()),
        copied=copied,
    )


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    _, _, cos, sin = tensors
    return (cos, sin), options


def _example(q: Tensor, dim: int) -> Tensors:
    """The tensor is q as [batch, tokens, heads, head size]; k has a quarter of its heads."""
    if q.dim() != 4:
        raise ValueError("rope's example needs the shape [batch, tokens, heads, head size]")
    batch, tokens, heads, head_dim = q.shape
    k = another_like(q, batch, tokens, max(1, heads // 4), head_dim)
    angles = another_like(q.detach(), 1, tokens, head_dim)
    return q.transpose(1, 2), k.transpose(1, 2), angles.cos(), angles.sin()


rope = define(
    OpSpec(
        name="rope",
        reference=_rope,
        arguments=_arguments,
        forward=Stage(schema=_SCHEMA, reference=partial(_stage, False), describe=_describe),
        backward=Backward(schema=_SCHEMA, reference=partial(_stage, True), describe=_describe, save=_save),
        constants=("cos", "sin"),
        kernels=kernel_family("rope", blocks="kernport.kernels.rope.blocks:Rotary"),
        samples=samples.SAMPLES,
        error_samples=samples.ERROR_SAMPLES,
        benchmarks=[Benchmark(shape=(4, 4096, 32, 128))],
        small_shape=(1, 8, 8, 128),
        traffic=lambda q, k, cos, sin: (2 * (q.nbytes + k.nbytes + cos.nbytes),) * 2,
        example=_example,
    )
)
