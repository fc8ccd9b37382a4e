"""histc, and ATen's bincount in terms of it."""

import math
from typing import Any

import torch
from torch import Tensor

from kernport.records import (
    Benchmark,
    Lowering,
    OpSpec,
    Problem,
    Stage,
    TensorInfo,
    Tensors,
    Walk,
    axes_of,
    kernel_family,
)
from kernport.specs.catalog import define
from kernport.specs.common import as_constant, widened
from kernport.specs.reductions import samples
from kernport.specs.walks import IRREGULAR, REAL_DTYPES, SQUARE, Staged, as_integer, walk_problem

_DTYPES = tuple(dtype for dtype in REAL_DTYPES if dtype != torch.bool)
_FLOAT_MAX = torch.finfo(torch.float32).max


def _histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """The counts in `bins` equal bins from `min` to `max`, or over the data's range. As `torch.histc`."""
    min, max = as_constant("min", min), as_constant("max", max)
    if isinstance(input, Tensor) and input.is_floating_point():
        return torch.histc(widened(input.detach()), bins, min, max).to(input.dtype)
    if isinstance(input, Tensor) and input.dtype in _DTYPES and (input.is_cpu or input.is_meta):
        # Only PyTorch's GPU kernel takes integers. It truncates the range.
        return torch.histc(input.double(), bins, int(min), int(max)).long().to(input.dtype)
    return torch.histc(input, bins, min, max)


def _arguments(input: Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> Staged:
    low, high, n_bins = as_constant("min", min), as_constant("max", max), as_integer(bins)
    if not (isinstance(input, Tensor) and input.dtype in _DTYPES) or n_bins is None:
        return IRREGULAR
    limit = _FLOAT_MAX if input.is_floating_point() else 2**63 - 1
    if not (isinstance(low, (int, float)) and isinstance(high, (int, float))):
        return IRREGULAR
    if not (abs(low) <= limit and abs(high) <= limit):
        raise RuntimeError(f"torch.histc: range of [{low}, {high}] is not finite in {input.dtype}")
    cast = float if input.is_floating_point() else int
    return (input.detach(),), (n_bins, cast(low), cast(high))


def _range_dtype(input: Tensor) -> torch.dtype:
    return torch.float32 if input.is_floating_point() else torch.int64


def _forward(input: Tensor, bins: int, min: float, max: float) -> Tensors:
    """The second output is the data's range, which only a kernel fills."""
    return _histc(input, bins, min, max), input.new_empty(
        2, dtype=_range_dtype(input)
    ) if min == max else None


def _verify_range(_: Tensors, outputs: Tensors) -> None:
    """It synchronizes, as PyTorch does to find the range."""
    low, high = outputs[1].tolist()
    if not (math.isfinite(low) and math.isfinite(high)):
        raise RuntimeError(f"torch.histc: range of [{low}, {high}] is not finite")


def _describe(input: Tensor, bins: int, min: float, max: float) -> Problem | str:
    if bins <= 0:
        raise RuntimeError(f"torch.histc: bins must be > 0, but got {bins}")
    if max < min:
        raise RuntimeError("torch.histc: max must be larger than min")
    found = TensorInfo.dense([2], _range_dtype(input)) if min == max else None
    return walk_problem(
        {"x": input},
        {"y": TensorInfo.dense([bins], input.dtype), "range": found},
        lambda _: {"walk": Walk.over(axes_of([input.numel()], x=[1])), "min": min, "max": max},
        flat=("x",),
        sizes={"width": input.numel(), "bins": bins},
        accumulators=("range",),
        verify=_verify_range if found and input.is_floating_point() else None,
    )


def _lowered(*args: Any) -> Tensor:
    return histc(*args)


def _bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    if minlength < 0:
        raise RuntimeError("minlength should be >= 0")
    if input.dim() == 1 and not input.numel():
        return input.new_zeros(minlength, dtype=torch.int64)
    if input.dim() != 1 or input.is_floating_point() or input.dtype not in _DTYPES or input.min().item() < 0:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    bins = max(int(input.max()) + 1, minlength)
    if weights is None:
        return histc(input.long(), bins, 0, bins)
    if weights.shape != input.shape:
        raise RuntimeError("weights should be 1-d and have the same length as input")
    if weights.dtype != torch.float32:  # PyTorch sums all others in float64
        return NotImplemented
    return weights.new_zeros(bins).index_add_(0, input.long(), weights)


def _example(tensor: Tensor, dim: int, bins: int = 128) -> tuple[Any, ...]:
    return tensor, bins, -4, 4


histc = define(
    OpSpec(
        name="histc",
        reference=_histc,
        arguments=_arguments,
        forward=Stage(
            schema="(Tensor input, int bins, Scalar min, Scalar max) -> (Tensor, Tensor?)",
            reference=_forward,
            describe=_describe,
        ),
        results=1,
        kernels=kernel_family(
            "histc",
            stages="forward",
            dtypes=_DTYPES,
            privatized="kernport.kernels.reductions.histogram:Privatized",
        ),
        lowerings=[
            Lowering(name="histc", call=_lowered),
            Lowering(name="bincount", call=_bincount),
        ],
        samples=samples.HISTC,
        error_samples=samples.HISTC_ERRORS,
        benchmarks=[
            Benchmark(shape=SQUARE, dtype=torch.float32),
            Benchmark(shape=SQUARE, dtype=torch.float32, variant={"bins": 4096}),
        ],
        traffic=lambda input, *_: (input.nbytes, 0),
        example=_example,
    )
)
