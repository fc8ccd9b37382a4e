"""softmax and log_softmax. The forward saves only its output for the backward."""

import operator
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ParamSpec

import torch
from torch._C import _is_any_autocast_enabled

from kernport.records import (
    AtenOp,
    Backward,
    Benchmark,
    Lowering,
    OpSpec,
    Options,
    Problem,
    Stage,
    Tensors,
    kernel_family,
)
from kernport.specs.catalog import define
from kernport.specs.common import is_autocast
from kernport.specs.lowering import run_backward, run_forward
from kernport.specs.rows import row_problem
from kernport.specs.softmaxes.samples import ERROR_SAMPLES, SAMPLES

P = ParamSpec("P")

_SCHEDULES: dict[str, Any] = {
    "multi_row": "kernport.kernels.softmaxes.tiled:MultiRow",
    "single_row": "kernport.kernels.softmaxes.tiled:SingleRow",
    "split": "kernport.kernels.softmaxes.split:Split",
    "looped": "kernport.kernels.softmaxes.looped:Looped",
}


def _softmax(input: torch.Tensor, dim: int | None = None, dtype: torch.dtype | None = None) -> torch.Tensor:
    """exp(x) / sum(exp(x)) along `dim`, as `torch.softmax`. `dtype` casts in the same pass."""
    return torch.nn.functional.softmax(input, dim, dtype=dtype)


def _log_softmax(
    input: torch.Tensor, dim: int | None = None, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """x - log(sum(exp(x))) along `dim`, as `torch.log_softmax`. `dtype` casts in the same pass."""
    return torch.nn.functional.log_softmax(input, dim, dtype=dtype)


def _arguments(
    input: torch.Tensor, dim: int | None = None, dtype: torch.dtype | None = None
) -> tuple[Tensors, Options]:
    if type(dim) is not int or not (dtype is None or isinstance(dtype, torch.dtype)):
        dim, dtype = _canonical(input, dim, dtype)
    # Autocast runs these ops in float32 on accelerators, and leaves them alone on the CPU.
    if dtype is None and _is_any_autocast_enabled() and is_autocast(input) and not input.is_cpu:
        dtype = torch.float32
    return (input,), (dim, dtype)


def _canonical(input: torch.Tensor, dim: Any, dtype: Any) -> tuple[int, torch.dtype | None]:
    """Accepts whatever else PyTorch does, such as a NumPy integer, and raises its error for the rest."""
    if dim is None:
        if not torch.compiler.is_compiling():
            warnings.warn("Implicit dimension choice is deprecated. Pass dim=X.", UserWarning, stacklevel=4)
        dim = 0 if input.dim() in (0, 1, 3) else 1
    probe = torch.softmax(torch.zeros((1,) * input.dim(), device="cpu"), dim, dtype=dtype)
    return operator.index(dim), None if dtype is None else probe.dtype


def _from_aten(input: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> dict[str, Any]:
    return {"input": input, "dim": dim, "dtype": dtype}


def _describe(
    reference: Callable[..., torch.Tensor], input: torch.Tensor, dim: int, dtype: torch.dtype | None
) -> Problem | str:
    dtype = dtype or input.dtype
    if not dtype.is_floating_point:
        reference(input, dim, dtype)  # raises PyTorch's own error
        return "the result is not floating point"
    return row_problem({"x": input}, {"y": dtype}, dim)


def _describe_backward(upstream: torch.Tensor, output: torch.Tensor, dim: int, dtype: torch.dtype) -> Problem:
    return row_problem({"dy": upstream, "y": output}, {"dx": dtype}, dim)


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs_grad: Sequence[bool]
) -> tuple[Tensors, Options]:
    (input,), (dim, _) = tensors, options
    return outputs, (dim, input.dtype)


def _traffic(
    input: torch.Tensor, dim: int | None = None, dtype: torch.dtype | None = None
) -> tuple[int, int]:
    output_bytes = input.numel() * (dtype or input.dtype).itemsize
    return input.nbytes + output_bytes, 2 * output_bytes + input.nbytes


def _lowerings(name: str) -> list[Lowering]:
    def forward(input: torch.Tensor, dim: int, half_to_float: bool) -> Any:
        return run_forward(name, (input,), (dim, torch.float32 if half_to_float else None))

    def backward(upstream: torch.Tensor, output: torch.Tensor, dim: int, dtype: torch.dtype) -> Any:
        if upstream.shape != output.shape:
            return NotImplemented
        return run_backward(name, (upstream, output), (dim, dtype))

    return [Lowering(name=f"_{name}", call=forward), Lowering(name=f"_{name}_backward_data", call=backward)]


def _spec(
    name: str, reference: Callable[P, torch.Tensor], gradient: Any, benchmarks: Sequence[Benchmark]
) -> OpSpec[P, torch.Tensor]:
    forward = getattr(torch, name)

    def backward(upstream: torch.Tensor, output: torch.Tensor, dim: int, dtype: torch.dtype) -> Any:
        return gradient(upstream, output, dim, output.dtype).to(dtype).contiguous()

    return OpSpec(
        name=name,
        reference=reference,
        arguments=_arguments,
        forward=Stage(
            schema="(Tensor input, int dim, ScalarType? dtype) -> Tensor",
            reference=forward,
            describe=partial(_describe, forward),
        ),
        backward=Backward(
            schema="(Tensor upstream, Tensor output, int dim, ScalarType dtype) -> Tensor",
            reference=backward,
            describe=_describe_backward,
            save=_save,
        ),
        kernels=kernel_family(name, **_SCHEDULES),
        aten=[AtenOp(name=f"{name}.int", arguments=_from_aten)],
        lowerings=_lowerings(name),
        samples=SAMPLES,
        error_samples=ERROR_SAMPLES,
        benchmarks=benchmarks,
        traffic=_traffic,
        example=lambda tensor, dim: (tensor, dim),
    )


softmax = define(
    _spec(
        "softmax",
        _softmax,
        torch._softmax_backward_data,
        [Benchmark(shape=(32768, 1024)), Benchmark(shape=(4096, 32000))],
    )
)
log_softmax = define(
    _spec(
        "log_softmax",
        _log_softmax,
        torch._log_softmax_backward_data,
        [
            Benchmark(shape=(32768, 1024)),
            Benchmark(shape=(8192, 8192)),
            Benchmark(shape=(4096, 32000)),
            Benchmark(shape=(4096, 128256)),
            Benchmark(shape=(8, 262144)),
            Benchmark(shape=(64, 1024, 1024), dim=1),
        ],
    )
)
