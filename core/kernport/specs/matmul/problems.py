"""Every product as `a` [batches, rows, depth] times `b` [batches, depth, columns], into `y`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernport.records import Problem, TensorInfo

_SCALARS = {"alpha": 1.0, "beta": 1.0, "allows_tf32": False, "fast_accumulation": False, "limit": None}
_MULTIPLIES_AN_ELEMENT = 400

TILED = "kernport.kernels.matmul.tiled:Tiled"


def as_batch(info: TensorInfo) -> TensorInfo:
    """With three dims. One of length 1 gets stride 0, whatever it had."""
    shape = (1, 1, 1, *info.shape)[-3:]
    strides = (0, 0, 0, *info.strides)[-3:]
    return replace(info, shape=shape, strides=tuple(s * (n > 1) for n, s in zip(shape, strides, strict=True)))


def product_problem(
    a: Tensor, b: Tensor, terms: Mapping[str, Tensor | None], dtype: torch.dtype, **scalars: Any
) -> Problem:
    """The `terms` broadcast to the result: a `bias`, and the scales, which the kernels get contiguous."""
    inputs = {"a": a, "b": b, **terms}
    scales = {name: term for name, term in terms.items() if name != "bias" and term is not None}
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
    # Any dtype of the device's serves for these.
    others = [name for name in tensors if name not in ("a", "b")]
    return Problem(
        sizes=sizes, tensors=tensors, outputs=(y,), scalars=_SCALARS | scalars, accumulators=others
    )


def product_work(a: Tensor, b: Tensor, *_: Any, **__: Any) -> tuple[torch.device, int]:
    """For `enable()`: the elements that take as long to read as the product takes."""
    multiplies = a.numel() * b.shape[-1] if b.dim() > 1 else 0
    return a.device, a.numel() + b.numel() + multiplies // _MULTIPLIES_AN_ELEMENT
