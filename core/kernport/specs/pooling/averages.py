"""avg_pool2d and adaptive_avg_pool2d. They are linear, so a backward saves no tensor."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ParamSpec

import torch
import torch.nn.functional as F
from torch import Tensor

from kernport.records import Backward, Benchmark, Needless, OpSpec, Problem, Stage
from kernport.specs.catalog import define
from kernport.specs.common import widened
from kernport.specs.images import as_side, in_layout, is_channels_last
from kernport.specs.pooling import lowerings, samples
from kernport.specs.pooling.problems import (
    Pair,
    Side,
    adaptive_sides,
    check_pooled,
    dense_image,
    fixed_sides,
    is_image,
    pool_problem,
    pooled_shape,
)
from kernport.specs.pooling.stages import (
    Size,
    as_images,
    pool_kernels,
    pool_traffic,
    takes_dtype,
    window_example,
    window_options,
)
from kernport.specs.walks import IRREGULAR, Staged, as_integer, refused

P = ParamSpec("P")
Resolved = tuple[list[Side] | None, dict[str, Any]]
"""The windows, or None for bad arguments; and what `pool_problem` needs for the divisor."""


def _avg_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """As `torch.nn.functional.avg_pool2d`."""
    stride = () if stride is None else stride
    return F.avg_pool2d(input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def _adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """As `torch.nn.functional.adaptive_avg_pool2d`. A side of None keeps the input's."""
    return F.adaptive_avg_pool2d(input, output_size)  # type: ignore[arg-type]


def _fixed_arguments(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Staged:
    pairs = window_options(input, kernel_size, stride, padding)
    divisor = None if divisor_override is None else as_integer(divisor_override)
    if pairs is None or (divisor is None) != (divisor_override is None):
        return IRREGULAR
    if type(ceil_mode) is not bool or type(count_include_pad) is not bool:
        return IRREGULAR
    return (input,), (*pairs, ceil_mode, count_include_pad, divisor)


def _adaptive_arguments(input: Tensor, output_size: int | Sequence[int | None]) -> Staged:
    given = output_size if isinstance(output_size, (list, tuple)) else (output_size, output_size)
    if not isinstance(input, Tensor) or input.dim() not in (3, 4) or len(given) != 2 or output_size is None:
        return IRREGULAR
    height, width = [input.size(dim) if given[dim] is None else as_side(given[dim]) for dim in (-2, -1)]
    return IRREGULAR if height is None or width is None else ((input,), ((height, width),))


def _resolve_fixed(
    shape: Sequence[int], kernel_size: Pair, stride: Pair, padding: Pair, ceil_mode: bool,
    count_include_pad: bool, divisor: int | None,
) -> Resolved:  # fmt: skip
    sides = None if divisor == 0 else fixed_sides(shape, kernel_size, stride, padding, (1, 1), ceil_mode)
    return sides, {"counts_padding": count_include_pad, "divisor": divisor}


def _adaptive_transpose(upstream: Tensor, input: Tensor, output_size: Pair) -> Tensor:
    if upstream.numel() == 0:
        return torch.zeros_like(input)
    gradient: Tensor = torch.ops.aten._adaptive_avg_pool2d_backward(upstream, input)
    return gradient


def _backward(
    transpose: Callable[..., Tensor], upstream: Tensor, shape: Sequence[int], channels_last: bool,
    *options: Any,
) -> Tensor:  # fmt: skip
    """In NCHW: with padding, torch 2.11's channels-last CUDA kernel for `avg_pool2d` is wrong."""
    wide = widened(upstream).contiguous()
    return in_layout(transpose(wide, wide.new_empty(shape), *options).to(upstream.dtype), channels_last)


def _spec(
    name: str, reference: Callable[P, Tensor], transpose: Callable[..., Tensor],
    resolve: Callable[..., Resolved], schema: str, integers: tuple[torch.dtype, ...], **fields: Any,
) -> OpSpec[P, Tensor]:  # fmt: skip
    pool: Callable[..., Tensor] = reference

    def describe(input: Tensor, *options: Any) -> Problem | str:
        is_valid = is_image(input.shape) and takes_dtype(input, integers)
        sides, divisor = resolve(input.shape, *options) if is_valid else (None, {})
        if not sides:
            result = pool(input, *options)  # bad arguments raise PyTorch's error
            return IRREGULAR if result.numel() else Needless("an empty result needs no kernel")
        channels_last = is_channels_last(input)
        y = dense_image(pooled_shape(input.shape, sides), input.dtype, channels_last)
        return pool_problem({"x": input}, {"y": y}, sides, channels_last, **divisor)

    def describe_backward(
        upstream: Tensor, shape: Sequence[int], channels_last: bool, *options: Any
    ) -> Problem | str:
        sides, divisor = resolve(shape, *options) if is_image(shape) else (None, {})
        if not sides:
            return refused(pool, torch.empty(shape, device="meta"), *options)
        check_pooled(shape, sides, grad_output=upstream)
        dx = dense_image(shape, upstream.dtype, channels_last)
        return pool_problem({"dy": upstream}, {"dx": dx}, sides, channels_last, **divisor)

    return OpSpec(
        name=name,
        reference=reference,
        forward=Stage(
            schema=f"(Tensor input, {schema}) -> Tensor",
            reference=lambda input, *options: in_layout(pool(input, *options), is_channels_last(input)),
            describe=describe,
        ),
        backward=Backward(
            schema=f"(Tensor upstream, SymInt[] shape, bool channels_last, {schema}) -> Tensor",
            reference=partial(_backward, transpose),
            describe=describe_backward,
            save=lambda tensors, options, *_: (
                (),
                (tuple(tensors[0].shape), is_channels_last(tensors[0]), *options),
            ),
        ),
        kernels=pool_kernels(name, integers),
        small_shape=(2, 4, 16, 16),
        traffic=pool_traffic(pool),
        **fields,
    )


avg_pool2d = define(
    _spec(
        "avg_pool2d",
        _avg_pool2d,
        torch.ops.aten.avg_pool2d_backward,
        _resolve_fixed,
        "int[] kernel_size, int[] stride, int[] padding, bool ceil_mode, bool counts_padding, int? divisor",
        (torch.int64,),
        arguments=_fixed_arguments,
        lowerings=lowerings.AVERAGE,
        samples=samples.AVERAGE,
        error_samples=samples.AVERAGE_ERRORS,
        benchmarks=[
            Benchmark(shape=(128, 256, 56, 56), variant={"window": 2}),
            Benchmark(shape=(128, 288, 35, 35), variant={"stride": 1}),
            Benchmark(shape=(128, 288, 35, 35), variant={"stride": 1, "channels_last": True}),
        ],
        example=window_example,
    )
)
adaptive_avg_pool2d = define(
    _spec(
        "adaptive_avg_pool2d",
        _adaptive_avg_pool2d,
        _adaptive_transpose,
        lambda shape, output_size: (adaptive_sides(shape, output_size), {}),
        "SymInt[] output_size",
        (),
        arguments=_adaptive_arguments,
        lowerings=lowerings.ADAPTIVE,
        samples=samples.ADAPTIVE,
        error_samples=samples.ADAPTIVE_ERRORS,
        benchmarks=[
            Benchmark(shape=(512, 2048, 7, 7)),
            Benchmark(shape=(512, 2048, 7, 7), variant={"channels_last": True}),
            Benchmark(shape=(16, 2048, 64, 64), variant={"size": 6}),
        ],
        example=lambda tensor, dim, size=1, channels_last=False: (as_images(tensor, channels_last), size),
    )
)
