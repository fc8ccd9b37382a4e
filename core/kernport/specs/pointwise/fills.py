"""Copies, casts, fills and `arange`, which take only a shape, a dtype and a layout from their input."""

import math
from typing import Any

import torch
from torch import Tensor

from kernport.records import Benchmark, Lowering
from kernport.specs.pointwise.declaring import Operand, pointwise
from kernport.specs.pointwise.definition import POSITION
from kernport.specs.sampling import error, integers, sample
from kernport.specs.walks import REAL_DTYPES, SQUARE


@pointwise(
    "pointwise.fills",
    aten=[],
    parameters=["src"],
    widens=False,
    lowerings=[Lowering(name="_foreach_copy_", call=lambda *args: _copy_each(*args))],
    samples=[
        sample("transposed", lambda make: (make(70, 48), make(48, 70).t())),
        sample("broadcast", lambda make: (make(5, 67), make(5, 1))),
        sample("from float32", lambda make: (make(5, 67), make(5, 67).float())),
        sample("from int64", lambda make: (make(300), integers(make, torch.int64, 300) * 1001)),
        sample("to int8", lambda make: (integers(make, torch.int8, 300), make(300)), frozen=("src",)),
        sample("to bool", lambda make: (make(300) > 0, make(300).round()), frozen=("src",)),
    ],
    error_samples=[error("a larger source", lambda make: (make(3), make(2, 3)))],
    benchmarks=[Benchmark(shape=SQUARE, dtype=torch.float32)],
    example=lambda tensor, dim: (torch.empty_like(tensor, dtype=torch.bfloat16), tensor),
    traffic=lambda input, src: (input.nbytes + src.nbytes,) * 2,
)
def copy(input: Tensor, src: Tensor) -> Tensor:
    """`src` in the shape, dtype and layout of `input`. With `out=input`, it is `input.copy_(src)`."""
    return input.clone().copy_(src)


@pointwise(
    "pointwise.fills:copy",
    aten=[],
    parameters=["value"],
    widens=False,
    lowerings=[
        *(Lowering(name=f"fill_.{kind}", call=lambda *args: _fill(*args)) for kind in ("Scalar", "Tensor")),
        Lowering(name="zero_", call=lambda input: _fill(input, 0)),
        Lowering(name="_foreach_zero_", call=lambda inputs: _zero_each(inputs)),
    ],
    variants=[{"value": -3}],
    traffic=lambda input, *_: (input.nbytes,) * 2,
)
def fill(input: Tensor, value: Operand) -> Tensor:
    """As `torch.fill`. With `out=input`, it is `input.fill_(value)`."""
    return torch.fill(input, value)


@pointwise(
    "pointwise.fills",
    aten=[],
    parameters=["start", "step"],
    extras=lambda *_: (POSITION,),
    differentiable=False,
    lowerings=[Lowering(name="arange.start_out", call=lambda *args, out: _arange(out, *args))],
    variants=[{"start": -20, "step": 3}],
    traffic=lambda input, *_: (input.nbytes, 0),
)
def arange_like(input: Tensor, start: Operand = 0, step: Operand = 1) -> Tensor:
    """`start`, `start + step`, and so on in row-major order, in the shape, dtype and layout of `input`."""
    wide = torch.promote_types(input.dtype, torch.float32) if input.is_floating_point() else torch.int64
    first, stride = (torch.as_tensor(x, device=input.device).to(wide) for x in (start, step))
    positions = torch.arange(input.numel(), dtype=wide, device=input.device).view(input.shape)
    return torch.empty_like(input).copy_(first + stride * positions)


def _fill(input: Tensor, value: Any) -> Tensor:
    """Unlike other ops, it may write a tensor that is expanded."""
    target = (
        input[tuple(slice(None if stride else 1) for stride in input.stride())]
        if 0 in input.stride()
        else input
    )
    if input.dtype in REAL_DTYPES:
        fill(target, value, out=target)
    else:  # no kernel computes in it, but its bits can be copied
        target.copy_(
            value if isinstance(value, Tensor) else torch.full((), value, dtype=input.dtype, device="cpu")
        )
    return input


def _zero_each(inputs: list[Tensor]) -> None:
    fill(inputs, 0, out=inputs)


def _copy_each(inputs: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> Any:
    if len({tensor.device for tensor in (*inputs, *sources)}) > 1:
        return NotImplemented
    copy(inputs, sources, out=inputs)
    return None


def _arange(out: Tensor, start: float, end: float, step: float = 1) -> Tensor:
    if not (math.isfinite(start) and math.isfinite(end)):
        raise RuntimeError(f"unsupported range: {start} -> {end}")
    if out.dtype == torch.int64 and any(value % 1 for value in (start, end, step)):
        # PyTorch's releases disagree on what fractions mean here. The result is a constant, so it is asked.
        values = torch.arange(start, end, step, dtype=out.dtype, device="cpu")
        return (out if out.numel() == len(values) else out.resize_(len(values))).copy_(values)
    if step == 0 or (end - start) * step < 0:
        raise RuntimeError(
            "step must be nonzero" if step == 0 else "upper bound and lower bound inconsistent with step sign"
        )
    is_whole = all(isinstance(value, int) for value in (start, end, step))
    count = int(-((start - end) // step)) if is_whole else math.ceil((end - start) / step)
    if out.numel() != count:
        out.resize_(count)
    result: Tensor = arange_like(out, start, step, out=out)
    return result
