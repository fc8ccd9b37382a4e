"""cumsum and cumprod. Results are contiguous, as ATen's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernport.records import (
    Backward,
    Benchmark,
    Formula,
    Lowering,
    OpSpec,
    Problem,
    Stage,
    Tensors,
    kernel_family,
)
from kernport.specs.catalog import define
from kernport.specs.common import is_autocast, widened
from kernport.specs.rows import row_problem
from kernport.specs.scans import samples
from kernport.specs.walks import IRREGULAR, REAL_DTYPES, SQUARE, Staged, as_integer

_SCHEDULES: dict[str, Any] = {
    "split": "kernport.kernels.scans.schedules:Split",
    "looped": "kernport.kernels.scans.schedules:Looped",
}


def _cumsum(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.cumsum`. Floats accumulate in float32 with compensation, and integers and bools exactly."""
    return torch.cumsum(input, dim, dtype=dtype)


def _cumprod(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.cumprod`. fp16 and bf16 accumulate in float32."""
    return torch.cumprod(input, dim, dtype=dtype)


def _arguments(input: Tensor, dim: int, *, dtype: Any = None) -> Staged:
    int_dim = as_integer(dim)
    if not isinstance(input, Tensor) or int_dim is None or dtype is torch.bool:
        return IRREGULAR
    if dtype is None:
        dtype = input.dtype if input.is_floating_point() or input.is_complex() else torch.int64
        if is_autocast(input) and not input.is_cpu:
            dtype = torch.float32
    return ((input,), (int_dim, dtype)) if isinstance(dtype, torch.dtype) else IRREGULAR


def _describe(x: Tensor, dim: int, dtype: torch.dtype) -> Problem:
    return row_problem({"x": x}, {"y": dtype}, dim)


def _forward(scan: Callable[..., Tensor]) -> Stage:
    return Stage(
        schema="(Tensor input, int dim, ScalarType dtype) -> Tensor",
        reference=lambda input, dim, dtype: scan(input, dim, dtype=dtype).contiguous(),
        describe=_describe,
    )


def _as_dtype(gradient: Tensor, dtype: torch.dtype) -> Tensor:
    return (gradient if dtype.is_complex else gradient.real).to(dtype)


def _reversed_cumsum(upstream: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return _as_dtype(widened(upstream).flip(dim).cumsum(dim).flip(dim), dtype).contiguous()


def _cumprod_gradients(
    call: Any, _: Any, upstream: Tensor, input: Tensor, output: Tensor, dim: int
) -> Tensors:
    if torch.is_grad_enabled() or output.is_complex():  # only PyTorch's has a derivative at a zero
        gradient = torch.ops.aten.cumprod_backward(upstream, input.to(output.dtype), dim, output)
        return (_as_dtype(gradient, input.dtype),)

    def later_sums(products: Tensor, counts: Tensor) -> Any:
        return call(cumsum, (upstream * products).where(counts, 0).flip(dim), dim).flip(dim)

    # PyTorch's waits for the device to learn of zeros. Past the first of them the gradient is 0, and at it
    # the gradient is that for a factor of 1.
    x = widened(input.to(output.dtype))
    zeros = call(cumsum, x == 0, dim)
    is_first = (x == 0) & (zeros == 1)
    at_first = later_sums(call(cumprod, x.masked_fill(is_first, 1), dim), zeros == 1)
    gradient = torch.where(
        zeros == 0, later_sums(widened(output), zeros == 0) / x, at_first.where(is_first, 0)
    )
    return (gradient.to(input.dtype),)


def _lower_cumsum(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return cumsum(input, dim, dtype=dtype)


def _lower_cumprod(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return cumprod(input, dim, dtype=dtype)


cumsum = define(
    OpSpec(
        name="cumsum",
        reference=_cumsum,
        arguments=_arguments,
        forward=_forward(torch.cumsum),
        backward=Backward(
            schema="(Tensor upstream, int dim, ScalarType dtype) -> Tensor",
            reference=_reversed_cumsum,
            describe=_describe,
            save=lambda tensors, options, *_: ((), (options[0], tensors[0].dtype)),
        ),
        kernels=[
            *kernel_family("cumsum", stages="forward", dtypes=REAL_DTYPES, **_SCHEDULES),
            *kernel_family("cumsum", stages="backward", **_SCHEDULES),
        ],
        lowerings=[Lowering(name="cumsum", call=_lower_cumsum)],
        samples=samples.CUMSUM,
        error_samples=samples.ERRORS,
        benchmarks=[
            Benchmark(shape=SQUARE),
            Benchmark(shape=SQUARE, dim=0),
            Benchmark(shape=(2**20, 64)),
            Benchmark(shape=(2**26,), dtype=torch.float32),
        ],
        traffic=lambda input, *_: (2 * input.nbytes,) * 2,
        example=lambda tensor, dim: (tensor, dim),
    )
)
cumprod = define(
    OpSpec(
        name="cumprod",
        reference=_cumprod,
        arguments=_arguments,
        forward=_forward(torch.cumprod),
        formula=Formula(
            save=lambda tensors, options, outputs, _: ((*tensors, *outputs), options[:1]),
            gradients=_cumprod_gradients,
        ),
        kernels=kernel_family("cumprod", stages="forward", dtypes=REAL_DTYPES, **_SCHEDULES),
        lowerings=[Lowering(name="cumprod", call=_lower_cumprod)],
        samples=samples.CUMPROD,
        error_samples=samples.ERRORS,
        benchmarks=[Benchmark(shape=SQUARE)],
        traffic=lambda input, *_: (2 * input.nbytes, 4 * input.nbytes),
        example=lambda tensor, dim: (tensor, dim),
    )
)
