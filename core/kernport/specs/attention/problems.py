"""A call as the kernels see it: tensors of [batch, heads, rows, head dim], and a mask with two batch axes.

Among the sizes, `k_width` and `v_width` are the head dims, and `group` is the size of a GQA group.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kernport.records import Problem, TensorInfo
from kernport.specs.attention.formulas import (
    folds_scale,
    interleaves_heads,
    mask_gradient_dtype,
    output_interleaves,
    scale_of,
)
from kernport.specs.common import NOTHING_KEPT

MAX_HEAD_DIM = 256


def describe(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float | None,
    allows_tf32: bool, keeps: bool, result_dtype: torch.dtype,
) -> Problem | str:  # fmt: skip
    lse_terms = 1 if folds_scale(query, mask, scale) else 2
    stats = TensorInfo.dense([math.prod(query.shape[:-2]), lse_terms, query.shape[-2]], torch.float32)
    y = _empty_like(query, value.shape[-1], output_interleaves(query, key))
    outputs = {"y": y, "stats": stats if keeps else None}
    inputs = {"q": query, "k": key, "v": value, "mask": mask}
    return _problem(inputs, outputs, scale, CAUSAL=causal, allows_tf32=allows_tf32)


def describe_backward(
    upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None,
    output: Tensor, stats: Tensor | None, causal: bool, scale: float | None, allows_tf32: bool,
    needs: Sequence[bool],
) -> Problem | str:  # fmt: skip
    if stats is None:
        return NOTHING_KEPT
    inputs = {"dy": upstream, "q": query, "k": key, "v": value, "mask": mask, "y": output, "stats": stats}
    *needs_qkv, needs_mask = needs
    gradients = {
        name: _empty_like(tensor, tensor.shape[-1], interleaves_heads(tensor)) if needed else None
        for name, tensor, needed in zip(("dq", "dk", "dv"), (query, key, value), needs_qkv, strict=True)
    }
    scores, outputs = (*query.shape[:-1], key.shape[-2]), {**gradients, "dmask": None}
    if needs_mask and mask is not None:
        outputs["dmask"] = TensorInfo.dense(scores, mask_gradient_dtype(mask, scores))
    return _problem(inputs, outputs, scale, CAUSAL=causal, allows_tf32=allows_tf32)


def _empty_like(tensor: Tensor, width: int, interleaved: bool) -> TensorInfo:
    order = (0, 2, 1, 3) if interleaved else ()
    return TensorInfo.dense((*tensor.shape[:-1], width), tensor.dtype, order)


def _problem(
    inputs: Mapping[str, Tensor | None], outputs: Mapping[str, TensorInfo | None], scale: float | None,
    **scalars: bool,
) -> Problem | str:  # fmt: skip
    query, key, value = (tensor for name in "qkv" if (tensor := inputs[name]) is not None)
    if not (query.numel() and key.numel() and value.numel()):
        return "a tensor is empty"
    tensors = {name: None if tensor is None else TensorInfo.of(tensor) for name, tensor in inputs.items()}
    tensors |= outputs
    copied = []
    for name, info in tensors.items():
        if info is None or name in ("stats", "dmask"):
            continue
        if name == "mask":
            tensors[name] = _as_mask(info, (*query.shape[:-1], key.shape[-2]))
            if tensors[name] is None:
                return "the mask's batch dims do not merge into two"
        elif rows := _as_rows(info):
            tensors[name] = rows
        else:
            tensors[name] = _as_rows(TensorInfo.dense(info.shape, info.dtype))
            copied.append(name)
    heads, kv_heads = (tensor.shape[-3] if tensor.dim() > 2 else 1 for tensor in (query, key))
    return Problem(
        sizes={
            "batch": math.prod(query.shape[:-3]),
            "heads": heads,
            "group": heads // kv_heads,
            "queries": query.shape[-2],
            "keys": key.shape[-2],
            "k_width": key.shape[-1],
            "v_width": value.shape[-1],
        },
        tensors=tensors,
        outputs=tuple(outputs.values()),
        scalars={
            **scalars,
            "scale": scale_of(query, scale),
            "FOLDED": folds_scale(query, inputs["mask"], scale),
        },
        copied=tuple(copied),
        accumulators=("stats", "dmask"),
    )


def _axes(info: TensorInfo, shape: Sequence[int]) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """Broadcast to `shape`: the sizes and strides of its merged batch dims, and of its last three."""
    shape = (1, *shape)
    strides = [stride if size > 1 else 0 for size, stride in zip(info.shape, info.strides, strict=True)]
    dims = list(zip(shape, [0] * (len(shape) - len(strides)) + strides, strict=True))
    merged: list[tuple[int, int]] = []
    for size, stride in dims[:-3]:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = merged[-1][0] * size, stride
        elif size > 1:
            merged.append((size, stride))
    return merged, dims[-3:]


def _with_axes(info: TensorInfo, axes: Sequence[tuple[int, int]]) -> TensorInfo:
    shape, strides = zip(*axes, strict=True)
    return replace(info, shape=shape, strides=strides)


def _as_rows(info: TensorInfo) -> TensorInfo | None:
    """None where it needs a copy: tensor cores want contiguous rows, and a copy is cheap beside the dots."""
    batch, (heads, (n_rows, row_stride), (width, step)) = _axes(info, info.shape)
    if len(batch) > 1 or (width > 1 and step != 1) or (n_rows > 1 and not row_stride):
        return None
    return _with_axes(info, [*(batch or [(1, 0)]), heads, (n_rows, row_stride or width), (width, 1)])


def _as_mask(info: TensorInfo, scores: Sequence[int]) -> TensorInfo | None:
    batch, others = _axes(info, scores)
    return None if len(batch) > 2 else _with_axes(info, [*[(1, 0)] * (2 - len(batch)), *batch, *others])
