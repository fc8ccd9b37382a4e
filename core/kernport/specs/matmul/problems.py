"""Every matmul as a batched GEMM: `a` [batches, M, K] times `b` [batches, K, N], into `y`.

The problem's sizes call M, N and K `rows`, `columns` and `depth`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernport.records import Problem, TensorInfo

_SCALARS = {"alpha": 1.0, "beta": 1.0, "allows_tf32": False, "fast_accumulation": False, "limit": None}
_MACS_PER_ELEMENT = 400

TILED = "kernport.kernels.matmul.tiled:Tiled"


def as_batch(info: TensorInfo) -> TensorInfo:
    """The layout with three dims. A dim of length 1 gets stride 0."""
    shape = (1, 1, 1, *info.shape)[-3:]
    strides = (0, 0, 0, *info.strides)[-3:]
    return replace(info, shape=shape, strides=tuple(s * (n > 1) for n, s in zip(shape, strides, strict=True)))


def matmul_problem(
    a: Tensor, b: Tensor, epilogue: Mapping[str, Tensor | None], dtype: torch.dtype, **scalars: Any
) -> Problem:
    """The `epilogue` inputs broadcast to the output: a `bias`, and scales, which kernels get contiguous."""
    inputs = {"a": a, "b": b, **epilogue}
    scales = {name: tensor for name, tensor in epilogue.items() if name != "bias" and tensor is not None}
    copied = [name for name, scale in scales.items() if not scale.is_contiguous()]
    layouts = {
        name: None
        if x is None
        else TensorInfo.dense(x.shape, x.dtype)
        if name in copied
        else TensorInfo.of(x)
        for name, x in inputs.items()
    }
    problem = problem_of(layouts, [*a.shape[:-1], b.shape[-1]], dtype, **scalars)
    return replace(problem, copied=tuple(copied))


def problem_of(
    inputs: Mapping[str, TensorInfo | None], shape: Sequence[int], dtype: torch.dtype, **scalars: Any
) -> Problem:
    y = TensorInfo.dense(shape, dtype)
    tensors = {name: info and as_batch(info) for name, info in {**inputs, "y": y}.items()}
    a, b = tensors["a"], tensors["b"]
    assert a
    assert b
    sizes = {"batches": a.shape[0], "rows": a.shape[1], "columns": b.shape[2], "depth": a.shape[2]}
    # These may have any dtype that the device supports.
    others = [name for name in tensors if name not in ("a", "b")]
    return Problem(
        sizes=sizes, tensors=tensors, outputs=(y,), scalars=_SCALARS | scalars, accumulators=others
    )


def matmul_work(a: Tensor, b: Tensor, *_: Any, **__: Any) -> tuple[torch.device, int]:
    """For `enable()`: the call's cost, as the number of elements that take as long to read."""
    macs = a.numel() * b.shape[-1] if b.dim() > 1 else 0
    return a.device, a.numel() + b.numel() + macs // _MACS_PER_ELEMENT
