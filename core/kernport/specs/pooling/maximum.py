"""max_pool2d. The backward gets PyTorch's indices if the caller did, and otherwise one byte per window."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernport.dispatch.interception import wants_gradient
from kernport.records import Backward, Benchmark, OpSpec, Options, Problem, Stage, Tensors
from kernport.specs.catalog import define
from kernport.specs.common import widened
from kernport.specs.images import in_layout, is_channels_last
from kernport.specs.pooling import lowerings, samples
from kernport.specs.pooling.problems import (
    POSITIONS,
    Pair,
    check_pooled,
    dense_image,
    fixed_sides,
    is_image,
    pool_problem,
    pooled_shape,
)
from kernport.specs.pooling.stages import (
    Size,
    pool_kernels,
    pool_traffic,
    takes_dtype,
    window_example,
    window_options,
)
from kernport.specs.walks import IRREGULAR, Staged, refused

_INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8
_WINDOW = "int[] kernel_size, int[] stride, int[] padding, int[] dilation, bool ceil_mode"


def _max_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """As `torch.nn.functional.max_pool2d`. The first of equal maxima wins, and the last NaN."""
    pool: Callable[..., Any] = F.max_pool2d
    return pool(input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def _arguments(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Staged:
    pairs = window_options(input, kernel_size, stride, padding, dilation)
    if pairs is None or type(ceil_mode) is not bool:
        return IRREGULAR
    return (input,), (*pairs, ceil_mode, bool(return_indices), wants_gradient(input))


def _extents(kernel_size: Pair, dilation: Pair) -> list[int]:
    return [(taps - 1) * gap + 1 for taps, gap in zip(kernel_size, dilation, strict=True)]


def _wanted(kernel_size: Pair, dilation: Pair, return_indices: bool, keeps: bool) -> tuple[bool, bool]:
    """Whether the forward gives indices, and whether positions."""
    is_small = math.prod(_extents(kernel_size, dilation)) <= POSITIONS
    return return_indices or (keeps and not is_small), keeps and is_small and not return_indices


def _forward(
    input: Tensor, kernel_size: Pair, stride: Pair, padding: Pair, dilation: Pair, ceil_mode: bool,
    *flags: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:  # fmt: skip
    results = _max_pool2d(input, kernel_size, stride, padding, dilation, ceil_mode, True)
    values, indices = (in_layout(result, is_channels_last(input)) for result in results)
    has_indices, has_positions = _wanted(kernel_size, dilation, *flags)
    if not has_positions:
        return values, indices if has_indices else None, None
    width, pitch = input.size(-1), _extents(kernel_size, dilation)[1]
    positions = (indices // width * pitch + indices % width).to(torch.uint8)
    return values, None, in_layout(positions, is_channels_last(input))


def _as_indices(
    positions: Tensor, width: int, kernel_size: Pair, stride: Pair, padding: Pair, dilation: Pair
) -> Tensor:
    pitch = _extents(kernel_size, dilation)[1]
    top, left = (
        torch.arange(count, device=positions.device) * step - pad
        for count, step, pad in zip(positions.shape[-2:], stride, padding, strict=True)
    )
    within = (positions - (top[:, None] * pitch + left)) % POSITIONS
    return (top[:, None] + within // pitch) * width + left + within % pitch


def _backward(
    upstream: Tensor, _: Any, kept: Tensor, shape: Sequence[int], channels_last: bool, *window: Any
) -> Tensor:
    indices = _as_indices(kept, shape[-1], *window[:-1]) if kept.dtype == torch.uint8 else kept
    wide = widened(upstream)
    gradient = torch.ops.aten.max_pool2d_with_indices_backward(wide, wide.new_empty(shape), *window, indices)
    return in_layout(gradient.to(upstream.dtype), channels_last)


def _save(tensors: Tensors, options: Options, outputs: Tensors, _: Any) -> tuple[Tensors, Options]:
    (input,), (_values, indices, positions) = tensors, outputs
    kept = positions if indices is None else indices
    return (kept,), (tuple(input.shape), is_channels_last(input), *options[:-2])


def _describe(
    input: Tensor, kernel_size: Pair, stride: Pair, padding: Pair, dilation: Pair, ceil_mode: bool,
    *flags: bool,
) -> Problem | str:  # fmt: skip
    window = kernel_size, stride, padding, dilation, ceil_mode
    if not (
        is_image(input.shape)
        and takes_dtype(input, _INTEGERS)
        and (sides := fixed_sides(input.shape, *window))
    ):
        return refused(_max_pool2d, input, *window)
    shape, channels_last = pooled_shape(input.shape, sides), is_channels_last(input)
    has_indices, has_positions = _wanted(kernel_size, dilation, *flags)
    outputs = {
        "y": dense_image(shape, input.dtype, channels_last),
        "indices": dense_image(shape, torch.int64, channels_last) if has_indices else None,
        "positions": dense_image(shape, torch.uint8, channels_last) if has_positions else None,
    }
    return pool_problem({"x": input}, outputs, sides, channels_last, is_max=True)


def _describe_backward(
    upstream: Tensor, _: Any, kept: Tensor, shape: Sequence[int], channels_last: bool, *window: Any
) -> Problem | str:
    if not (is_image(shape) and (sides := fixed_sides(shape, *window))):
        return refused(_max_pool2d, torch.empty(shape, device="meta"), *window)
    check_pooled(shape, sides, grad_output=upstream, indices=kept)
    if not kept.is_contiguous(
        memory_format=torch.channels_last if channels_last else torch.contiguous_format
    ):
        return "the indices do not have the input's memory format"
    inputs = {"dy": upstream, "unused": None, "positions" if kept.dtype == torch.uint8 else "indices": kept}
    outputs = {"dx": dense_image(shape, upstream.dtype, channels_last)}
    return pool_problem(inputs, outputs, sides, channels_last, is_max=True)


max_pool2d = define(
    OpSpec(
        name="max_pool2d",
        reference=_max_pool2d,
        arguments=_arguments,
        forward=Stage(
            schema=f"(Tensor input, {_WINDOW}, bool indices, bool keeps) -> (Tensor, Tensor?, Tensor?)",
            reference=_forward,
            describe=_describe,
        ),
        backward=Backward(
            schema=(
                f"(Tensor upstream, Tensor? unused, Tensor kept, SymInt[] shape, bool channels_last, "
                f"{_WINDOW}) -> Tensor"
            ),
            reference=_backward,
            describe=_describe_backward,
            save=_save,
        ),
        results=2,
        present=lambda outputs, options: tuple(outputs) if options[-2] else outputs[0],
        kernels=pool_kernels("max_pool2d", _INTEGERS),
        lowerings=lowerings.MAXIMUM,
        samples=samples.MAXIMUM,
        error_samples=samples.MAXIMUM_ERRORS,
        benchmarks=[
            Benchmark(shape=(128, 64, 112, 112)),
            Benchmark(shape=(128, 64, 112, 112), variant={"channels_last": True}),
            Benchmark(shape=(32, 64, 224, 224), dtype=torch.float32, variant={"window": 2}),
            Benchmark(shape=(128, 480, 28, 28), variant={"stride": 1}),
        ],
        small_shape=(2, 4, 16, 16),
        example=window_example,
        traffic=pool_traffic(_max_pool2d),
    )
)
