"""pad, in all of its modes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernport.records import (
    Benchmark,
    Formula,
    Lowering,
    Needless,
    OpSpec,
    Problem,
    Stage,
    TensorInfo,
    Tensors,
    Walk,
    kernel_family,
)
from kernport.records.walk import MAX_AXES, PaddedAxis
from kernport.specs.catalog import define
from kernport.specs.common import as_constant, has_gpu_kernels
from kernport.specs.indexing import shape_samples as samples
from kernport.specs.pointwise.layouts import preserved_layout
from kernport.specs.walks import (
    IRREGULAR,
    REAL_DTYPES,
    SQUARE,
    Layouts,
    Staged,
    as_integer,
    as_scalar_tensor,
    broadcast_strides,
    suggested_order,
    walk_problem,
)

_MODES = "constant", "reflect", "replicate", "circular"
_ATEN_MODES = {"reflect": "reflection", "replicate": "replication"}
# Shorter rows are joined into a tile's columns, so that few lanes idle.
_LONG_ROW = 512


def _pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """As `torch.nn.functional.pad`. A negative amount crops."""
    return F.pad(input, pad, mode, as_constant("value", value))


def _arguments(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Staged:
    value = as_constant("value", value)
    if not (isinstance(input, Tensor) and isinstance(pad, (list, tuple)) and mode in _MODES):
        return IRREGULAR
    amounts: Any = tuple(map(as_integer, pad))
    if None in amounts or len(amounts) % 2 or len(amounts) > 2 * input.dim():
        return IRREGULAR
    if mode != "constant":
        has_rank = 1 <= len(amounts) // 2 <= 3 and input.dim() - len(amounts) // 2 in (1, 2)
        if value or not has_rank:
            return IRREGULAR
    if mode == "circular" and min(amounts) < 0:  # only this mode crops before it pads
        for dim, (before, after) in enumerate(_by_dim(amounts, input.dim())):
            input = input.narrow(dim, max(-before, 0), input.shape[dim] + min(before, 0) + min(after, 0))
        amounts = tuple(max(amount, 0) for amount in amounts)
    if not value and (mode != "constant" or not isinstance(value, float) or math.copysign(1, value) > 0):
        return (input, None), (amounts, mode)
    filler = as_scalar_tensor(input, value)
    return IRREGULAR if filler is None else ((input, filler), (amounts, mode))


def _staged_pad(input: Tensor, value: Tensor | None, pad: Sequence[int], mode: str) -> Tensor:
    result = F.pad(input, pad, mode)
    if value is None:
        return result
    return result.masked_fill_(F.pad(torch.zeros_like(input, dtype=torch.bool), pad, value=True), value)


def _by_dim(pad: Sequence[int], ndim: int) -> list[tuple[int, int]]:
    """The amounts before and after each dim."""
    return [(0, 0)] * (ndim - len(pad) // 2) + list(zip(pad[-2::-2], pad[::-2], strict=True))


def _find_fault(length: int, before: int, after: int, mode: str) -> str | None:
    if mode == "constant":
        return "It crops more than there is" if length + min(before, 0) + min(after, 0) < 0 else None
    if mode == "reflect" and max(before, after) >= length > 0:
        return "Padding size should be less than the corresponding input dimension"
    if mode == "circular" and max(before, after) > length:
        return "Padding value causes wrapping around more than once"
    return "The input is too small" if length + before + after < min(length, 1) else None


def _result(input: Tensor, shape: Sequence[int], pad: Sequence[int], mode: str) -> TensorInfo:
    if mode == "constant" and max(pad, default=0) <= 0:  # ATen clones a slice
        return preserved_layout(input, shape)
    is_contiguous = mode == "circular" or (
        mode != "constant" and (len(pad) == 2 or has_gpu_kernels(input.device))
    )
    return TensorInfo.dense(shape, input.dtype, () if is_contiguous else suggested_order(input))


def _coalesced(axes: Sequence[PaddedAxis], mode: str) -> list[PaddedAxis]:
    """An unpadded axis joins the one before it, unless that one repeats or mirrors its slices."""
    found: list[PaddedAxis] = []
    for axis in axes:
        if axis.before is None and axis.size == 1:
            continue
        last = found[-1] if found and axis.before is None else None
        if (
            last
            and last.strides["x"] == axis.size * axis.strides["x"]
            and (last.before is None or mode in ("constant", "circular"))
        ):
            before = None if last.before is None else last.before * axis.size
            found[-1] = replace(
                axis, size=last.size * axis.size, length=last.length * axis.size, before=before
            )
        else:
            found.append(axis)
    return found


def _walk(axes: Sequence[PaddedAxis]) -> Walk:
    cut = min(max(len(axes) - 1, 0), MAX_AXES)
    while cut > max(1, len(axes) - MAX_AXES) and math.prod(axis.size for axis in axes[cut:]) < _LONG_ROW:
        cut -= 1
    return Walk(rows=tuple(axes[:cut]), cols=tuple(axes[cut:]))


def _describe(input: Tensor, value: Tensor | None, pad: Sequence[int], mode: str) -> Problem | str:
    amounts = _by_dim(pad, input.dim())
    for dim, (length, pair) in enumerate(zip(input.shape, amounts, strict=True)):
        if fault := _find_fault(length, *pair, mode):
            raise RuntimeError(
                f"{fault}, but got: padding {pair} at dimension {dim} of input {list(input.shape)}"
            )
    shape = [length + sum(pair) for length, pair in zip(input.shape, amounts, strict=True)]
    if 0 in shape:
        return Needless("the result is empty")
    y = _result(input, shape, pad, mode)

    def find_scalars(layouts: Layouts) -> dict[str, Any]:
        strides = broadcast_strides(layouts, "x")
        axes = [
            PaddedAxis(
                size=shape[dim],
                strides={"x": strides[dim], "y": y.strides[dim]},
                length=input.shape[dim],
                before=amounts[dim][0] if any(amounts[dim]) else None,
            )
            for dim in sorted(range(len(shape)), key=y.strides.__getitem__, reverse=True)
        ]
        return {"walk": _walk(_coalesced(axes, mode)), "mode": mode}

    return walk_problem({"x": input, "value": value}, {"y": y}, find_scalars)


def _folded(upstream: Tensor, pad: Sequence[int], mode: str) -> Tensor:
    """Dim by dim, adds the gradient of each edge to that of its source. The order is fixed."""
    for dim, (before, after) in enumerate(_by_dim(pad, upstream.dim())):
        if before <= 0 and after <= 0:
            continue
        before, after = max(before, 0), max(after, 0)
        length = upstream.shape[dim] - before - after
        head, body, tail = upstream.split([before, length, after], dim)
        upstream = body.clone(memory_format=torch.contiguous_format)
        if mode == "reflect":
            edges = (1, head.flip(dim)), (length - 1 - after, tail.flip(dim))
        elif mode == "replicate":
            edges = (0, head.sum(dim, keepdim=True)), (length - 1, tail.sum(dim, keepdim=True))
        else:
            edges = (length - before, head), (0, tail)
        for start, edge in edges:
            upstream.narrow(dim, start, edge.shape[dim]).add_(edge)
    return upstream.contiguous()


def _input_gradient(run_pad: Any, upstream: Tensor, pad: Sequence[int], mode: str) -> Tensor:
    if mode == "constant":
        gradient: Tensor = run_pad(upstream, [-amount for amount in pad])
        return gradient
    if min(pad) < 0 or not any(pad):
        upstream = run_pad(upstream, [max(-amount, 0) for amount in pad])
    return _folded(upstream, pad, mode)


def _gradients(call: Any, _: Any, upstream: Tensor, amounts: Sequence[int], mode: str) -> Tensors:
    return (_input_gradient(partial(call, pad), upstream, amounts, mode),)


def _lower_constant(input: Tensor, amounts: Sequence[int], value: float = 0) -> Tensor:
    return pad(input, amounts, value=value)


def _edge_lowerings(mode: str, rank: int) -> list[Lowering]:
    name = f"{_ATEN_MODES[mode]}_pad{rank}d"
    return [
        Lowering(name=name, call=lambda input, amounts: pad(input, amounts, mode)),
        Lowering(
            name=f"{name}_backward",
            call=lambda upstream, _, amounts: _input_gradient(pad, upstream, amounts, mode),
        ),
    ]


pad = define(
    OpSpec(
        name="pad",
        reference=_pad,
        arguments=_arguments,
        forward=Stage(
            schema="(Tensor input, Tensor? value, SymInt[] pad, str mode) -> Tensor",
            reference=_staged_pad,
            describe=_describe,
        ),
        formula=Formula(save=lambda tensors, options, *_: ((), options), gradients=_gradients),
        kernels=kernel_family(
            "pad", stages="forward", dtypes=REAL_DTYPES, gather="kernport.kernels.indexing.padding:Padding"
        ),
        lowerings=[
            Lowering(name="constant_pad_nd", call=_lower_constant),
            *(each for mode in _ATEN_MODES for rank in (1, 2, 3) for each in _edge_lowerings(mode, rank)),
        ],
        samples=samples.PAD,
        error_samples=samples.PAD_ERRORS,
        benchmarks=[Benchmark(shape=SQUARE), Benchmark(shape=(64, 256, 56, 56))],
        traffic=lambda input, *_: (2 * input.nbytes,) * 2,
        example=lambda tensor, dim: (tensor, (1, 1, 1, 1)[: 2 * tensor.dim()]),
    )
)
