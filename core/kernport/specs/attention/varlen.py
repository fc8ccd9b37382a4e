"""varlen_attention: attention within each of the sequences that are packed into one run of tokens."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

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
from kernport.specs.attention import varlen_formulas, varlen_samples
from kernport.specs.attention.formulas import folds_scale, scale_of
from kernport.specs.attention.problems import MAX_HEAD_DIM
from kernport.specs.attention.varlen_formulas import NAME, Scoring, lengths_of
from kernport.specs.catalog import define
from kernport.specs.common import NOTHING_KEPT, as_constant, check_floating, dense_like
from kernport.specs.cross_entropy.formulas import is_valid_softcap
from kernport.specs.precision import allows_tf32, lowered
from kernport.specs.validity import VALID, is_invalid

_MAX_TOKENS = 2**29
"""A position plus a window must fit in int32."""
_INPUTS = "q", "k", "v", "sinks", "cu_q", "cu_k", "mask"
_BY_ROWS = "dy", "q", "k", "v", "y", "dq", "dk", "dv"


def _varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_mask: Tensor | None = None,
) -> Tensor:
    """Attention within each packed sequence, on [tokens, heads, head dim], also with fewer KV heads.

    Sequence `i` is the tokens from `cu_seqlens[i]` to `cu_seqlens[i + 1]`, and its keys are those of
    `cu_seqlens_k` if that is given. Its last query is aligned with its last key. A query sees the keys that
    are less than `window` away, and True in `key_mask`. Scores become `softcap * tanh(scores / softcap)`, and
    `sinks` [heads] are one more score each, whose value is zero. A query that sees no key gives zeros.
    """
    tensors, options = _arguments(
        query, key, value, cu_seqlens, cu_seqlens_k,
        is_causal=is_causal, scale=scale, window=window, softcap=softcap, sinks=sinks, key_mask=key_mask,
    )  # fmt: skip
    output: Tensor = _forward(*tensors, *options)[0]
    return output


def _arguments(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, cu_seqlens_k: Tensor | None = None, *,
    is_causal: bool = False, scale: float | None = None, window: int | None = None,
    softcap: float | None = None, sinks: Tensor | None = None, key_mask: Tensor | None = None,
) -> tuple[Tensors, Options]:  # fmt: skip
    check_floating(NAME, query=query, key=key, value=value)
    if sinks is not None:
        check_floating(NAME, sinks=sinks)
    if not isinstance(cu_seqlens, Tensor):
        raise TypeError(f"{NAME} expects cu_seqlens to be a tensor, but got {type(cu_seqlens).__name__}")
    for name, optional in ("cu_seqlens_k", cu_seqlens_k), ("key_mask", key_mask):
        if not (optional is None or isinstance(optional, Tensor)):
            raise TypeError(
                f"{NAME} expects {name} to be a tensor or None, but got {type(optional).__name__}"
            )
    if window is not None and (window := operator.index(window)) < 1:
        raise ValueError(f"{NAME} expects window to be positive or None, but got {window}")
    if softcap is not None and not is_valid_softcap(softcap := float(as_constant("softcap", softcap))):
        raise ValueError(f"softcap must be positive or None, and a normal float32, but got {softcap}")
    query, key, value = lowered(query, key, value)
    scoring = bool(is_causal), None if scale is None else float(as_constant("scale", scale)), window, softcap
    options = *scoring, allows_tf32(query, "matmul"), wants_gradient(query, key, value, sinks)
    return (query, key, value, sinks, cu_seqlens, cu_seqlens_k, key_mask), options


def _check(query: Tensor, key: Tensor, value: Tensor, sinks: Any, cu_q: Tensor, cu_k: Any, mask: Any) -> None:
    q, k, v = query.shape, key.shape, value.shape
    if not (len(q) == len(k) == len(v) == 3 and q[2] == k[2] and k[:2] == v[:2]):
        raise RuntimeError(
            f"{NAME} expects [queries, heads, D], [keys, KV heads, D] and [keys, KV heads, Dv], "
            f"but got {list(q)}, {list(k)} and {list(v)}"
        )
    if not (k[1] and q[1] and q[1] % k[1] == 0):
        raise RuntimeError(
            f"{NAME} expects the {q[1]} heads to be a positive multiple of the {k[1]} KV heads"
        )
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(f"{NAME} expects one dtype, but got {query.dtype}, {key.dtype} and {value.dtype}")
    for name, cu in ("cu_seqlens", cu_q), ("cu_seqlens_k", cu_k):
        if cu is not None and not (cu.dim() == 1 and cu.shape[0] and cu.dtype in (torch.int32, torch.int64)):
            raise RuntimeError(
                f"{NAME} expects {name} to be a vector of int32 or int64 that starts with 0, "
                f"but got {cu.dtype} {list(cu.shape)}"
            )
    if cu_k is None and q[0] != k[0]:
        raise RuntimeError(f"{NAME} expects cu_seqlens_k, because it got {q[0]} queries and {k[0]} keys")
    if cu_k is not None and cu_k.shape != cu_q.shape:
        raise RuntimeError(f"{NAME} expects as many sequences of keys as of queries")
    if sinks is not None and sinks.shape != q[1:2]:
        raise RuntimeError(f"{NAME} expects a sink for each of {q[1]} heads, but got {list(sinks.shape)}")
    if mask is not None and (mask.shape != k[:1] or mask.dtype != torch.bool):
        raise RuntimeError(
            f"{NAME} expects key_mask to be bool [{k[0]}], but got {mask.dtype} {list(mask.shape)}"
        )
    for tensor in key, value, sinks, cu_q, cu_k, mask:
        if tensor is not None and tensor.device != query.device:
            raise RuntimeError(f"{NAME} expects one device, but got {query.device} and {tensor.device}")


def _forward(*arguments: Any) -> Tensors:
    _check(*arguments[: len(_INPUTS)])
    return varlen_formulas.forward(*arguments)


def _verify(inputs: Tensors, outputs: Tensors) -> None:
    if is_invalid(outputs[-1], f"{NAME}: cu_seqlens does not rise from 0 to at most the count of tokens"):
        query, key, _, _, cu_q, cu_k, _ = inputs
        lengths_of("cu_seqlens", cu_q, query.shape[0])
        lengths_of("cu_seqlens_k", cu_k, key.shape[0])


def _describe(*arguments: Any) -> Problem | str:
    tensors, (*settings, tf32, keeps) = arguments[: len(_INPUTS)], arguments[len(_INPUTS) :]
    _check(*tensors)
    (query, _, value, *_), scoring = tensors, Scoring(*settings)
    n_queries, heads, _ = query.shape
    lse_terms = 1 if folds_scale(query, None, scoring.scale) else 2
    outputs = {
        "y": TensorInfo.dense([n_queries, heads, value.shape[2]], query.dtype),
        "stats": TensorInfo.dense([heads, lse_terms, n_queries], torch.float32) if keeps else None,
        "valid": VALID,
    }
    problem = _problem(dict(zip(_INPUTS, tensors, strict=True)), outputs, scoring, tf32)
    return problem if isinstance(problem, str) else replace(problem, verify=_verify)


def _describe_backward(*arguments: Any) -> Problem | str:
    *tensors, causal, scale, window, softcap, tf32, needs = arguments
    inputs = dict(zip(("dy", *_INPUTS, "y", "stats"), tensors, strict=True))
    if inputs["stats"] is None:
        return NOTHING_KEPT
    outputs = {f"d{name}": dense_like(inputs[name], needs[index]) for index, name in enumerate("qkv")}
    outputs["dsinks"] = TensorInfo.dense(inputs["q"].shape[:2], torch.float32, (1, 0)) if needs[3] else None
    return _problem(inputs, outputs, Scoring(causal, scale, window, softcap), tf32)


def _problem(
    inputs: Mapping[str, Any], outputs: Mapping[str, TensorInfo | None], scoring: Scoring, tf32: bool
) -> Problem | str:
    """As in problems.py, with one batch item. Its stride is a token's, so a sequence's start can index it."""
    query, key, value = (inputs[name] for name in "qkv")
    if not (query.numel() and key.numel() and value.numel()):
        return "a tensor is empty"
    if max(key.shape[2], value.shape[2]) > MAX_HEAD_DIM:
        return f"a head is wider than {MAX_HEAD_DIM}"
    if max(query.shape[0], key.shape[0], inputs["cu_q"].shape[0]) >= _MAX_TOKENS:
        return "the kernels take fewer than 2^29 tokens and sequences"
    copied = [name for name, x in inputs.items() if x is not None and not _is_addressable(name, x)]
    tensors = {
        name: None if tensor is None else dense_like(tensor) if name in copied else TensorInfo.of(tensor)
        for name, tensor in inputs.items()
    } | dict(outputs)
    for name, info in tensors.items():
        if info and name in _BY_ROWS:
            (n_rows, heads, width), (row_stride, head_stride, _) = info.shape, info.strides
            strides = row_stride, head_stride if heads > 1 else 0, row_stride, 1
            tensors[name] = replace(info, shape=(1, heads, n_rows, width), strides=strides)
    if mask := tensors["mask"]:
        tensors["mask"] = replace(mask, shape=(1, 1, 1, 1, *mask.shape), strides=(0, 0, 0, 0, 1))
    scale = scale_of(query, scoring.scale)
    softcap = scoring.softcap / abs(scale) if scoring.softcap and scale else None
    if softcap and not 2**-100 < softcap < 2**100:
        return "the softcap, divided by the scale, is too near an end of float32's range"
    reach = scoring.window and min(scoring.window, _MAX_TOKENS) - 1
    return Problem(
        sizes={
            "batch": 1,
            "sequences": inputs["cu_q"].shape[0] - 1,
            "heads": query.shape[1],
            "group": query.shape[1] // key.shape[1],
            "queries": query.shape[0],
            "keys": key.shape[0],
            "k_width": key.shape[2],
            "v_width": value.shape[2],
        },
        tensors=tensors,
        outputs=tuple(outputs.values()),
        scalars={
            "CAUSAL": scoring.causal,
            "FOLDED": folds_scale(query, None, scoring.scale),
            "allows_tf32": tf32,
            "scale": scale,
            "left": reach,
            "right": 0 if scoring.causal else reach,
            "softcap": softcap,
        },
        copied=tuple(copied),
        accumulators=("stats", "sinks", "dsinks"),
    )


def _is_addressable(name: str, tensor: Tensor) -> bool:
    return tensor.stride(2) == 1 and tensor.stride(0) > 0 if name in _BY_ROWS else tensor.is_contiguous()


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    return (*tensors, *outputs[:2]), (*options[:-1], tuple(needs[:4]))


_TENSORS = (
    "Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor cu_q, Tensor? cu_k, Tensor? key_mask"
)
_OPTIONS = "bool causal, float? scale, int? window, float? softcap, bool allows_tf32"
_CODE = "kernport.kernels.attention.varlen"

varlen_attention = define(
    OpSpec(
        name=NAME,
        reference=_varlen_attention,
        arguments=_arguments,
        forward=Stage(
            schema=f"({_TENSORS}, {_OPTIONS}, bool keeps) -> (Tensor, Tensor?, Tensor)",
            reference=_forward,
            describe=_describe,
            reads_values=True,
        ),
        backward=Backward(
            schema=f"(Tensor upstream, {_TENSORS}, Tensor output, Tensor? stats, {_OPTIONS}, bool[] needs) "
            "-> (Tensor?, Tensor?, Tensor?, Tensor?)",
            reference=varlen_formulas.backward,
            describe=_describe_backward,
            save=_save,
            reads_values=True,
        ),
        results=1,
        kernels=[
            *kernel_family(NAME, stages="forward", uses_dot=True, tiled=f"{_CODE}:VarlenTiled"),
            *kernel_family(NAME, stages="backward", uses_dot=True, tiled=f"{_CODE}:VarlenBackward"),
        ],
        samples=varlen_samples.SAMPLES,
        error_samples=varlen_samples.ERROR_SAMPLES,
        example=varlen_samples.example,
        benchmarks=[
            Benchmark(shape=(8192, 16, 128), variant={"shared_heads": 8, "shortest": 128, "longest": 1024}),
            Benchmark(shape=(16384, 16, 128), variant={"shared_heads": 8, "shortest": 512, "longest": 4096}),
        ],
        small_shape=(128, 4, 64),
    )
)
