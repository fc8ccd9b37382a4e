"""mlp_activation: the activation of one projection, plain or gated. The forward saves its input.

With `needs_y` the backward also recomputes the result, so that the next layer need not save it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kernport.errors import unknown_name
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
from kernport.specs.catalog import define
from kernport.specs.common import NOT_FLOATING, as_gradient_of, check_floating, is_floating, widened
from kernport.specs.gated import samples
from kernport.specs.gated.activations import ACTIVATIONS, share_and_slope

_NAME = "mlp_activation"


def _mlp_activation(input: Tensor, activation: str = "gelu", gated: bool = False) -> Tensor:
    """`activation(input)`: "gelu", "gelu_tanh", "quick_gelu", "silu" or "squared_relu".

    If `gated`, the halves of the last dim are the gate and the up projection, and this is
    `activation(gate) * up`. Their gradients are written side by side, so none is copied.
    """
    return _forward(input, activation, gated)


def _check(input: Tensor, activation: str, gated: bool) -> None:
    check_floating(_NAME, input=input)
    if activation not in ACTIVATIONS:
        raise unknown_name("activation", activation, ACTIVATIONS)
    if gated and (input.dim() == 0 or input.shape[-1] % 2):
        raise RuntimeError(
            f"{_NAME} expects a gated input with an even last dim, but got {list(input.shape)}"
        )


def _arguments(input: Tensor, activation: str = "gelu", gated: bool = False) -> tuple[Tensors, Options] | str:
    return ((input,), (activation, bool(gated))) if is_floating(input) else NOT_FLOATING


def _halves(input: Tensor) -> Sequence[Tensor]:
    return torch.unflatten(input, -1, (2, input.shape[-1] // 2)).unbind(-2)


def _forward(input: Tensor, activation: str, gated: bool) -> Tensor:
    _check(input, activation, gated)
    if not gated:
        return ACTIVATIONS[activation](input).contiguous()
    gate, up = _halves(input)
    return (ACTIVATIONS[activation](gate) * up).contiguous()


def _backward(upstream: Tensor, input: Tensor, activation: str, gated: bool, needs_y: bool) -> Tensors:
    dy, wide = widened(upstream), widened(input)
    x, up = _halves(wide) if gated else (wide, None)
    if activation == "squared_relu":
        value, derivative = x.relu() * x.relu(), 2 * x.relu()
    else:
        share, slope = share_and_slope(x, activation)
        value, derivative = x * share, share + x * slope
    dx = dy * derivative if up is None else torch.cat([dy * up * derivative, dy * value], -1)
    return as_gradient_of(input, dx), _forward(input, activation, gated) if needs_y else None


def _problem(
    inputs: dict[str, Tensor], outputs: dict[str, TensorInfo | None], activation: str, gated: bool
) -> Problem:
    """Each tensor is contiguous rows. Without a gate, it is one row."""
    x = inputs["x"]
    rows, width = (math.prod(x.shape[:-1]), x.shape[-1] // 2) if gated else (1, x.numel())
    copied = tuple(name for name, tensor in inputs.items() if not tensor.is_contiguous())
    infos = {
        name: TensorInfo.dense(tensor.shape, tensor.dtype) if name in copied else TensorInfo.of(tensor)
        for name, tensor in inputs.items()
    }

    def as_rows(name: str, info: TensorInfo) -> TensorInfo:
        size = 2 * width if gated and name in ("x", "dx") else width
        return replace(info, shape=(1, rows, size), strides=(0, size, 1))

    return Problem(
        sizes={"groups": 1, "rows": rows, "width": width},
        tensors={name: info and as_rows(name, info) for name, info in (infos | outputs).items()},
        outputs=tuple(outputs.values()),
        copied=copied,
        scalars={"ACTIVATION": activation, "GATED": gated},
    )


def _result_layout(input: Tensor, gated: bool) -> TensorInfo:
    return TensorInfo.dense((*input.shape[:-1], input.shape[-1] // 2) if gated else input.shape, input.dtype)


def _describe(input: Tensor, activation: str, gated: bool) -> Problem:
    _check(input, activation, gated)
    return _problem({"x": input}, {"y": _result_layout(input, gated)}, activation, gated)


def _describe_backward(
    upstream: Tensor, input: Tensor, activation: str, gated: bool, needs_y: bool
) -> Problem:
    outputs = {"dx": _result_layout(input, False), "y": _result_layout(input, gated) if needs_y else None}
    return _problem({"dy": upstream, "x": input}, outputs, activation, gated)


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    return tensors, (*options, False)


def _example(input: Tensor, dim: int, activation: str = "gelu", gated: bool = False) -> Tensors:
    return input, activation, gated


def _traffic(input: Tensor, activation: str, gated: bool) -> tuple[int, int]:
    result = input.nbytes // (1 + gated)
    return input.nbytes + result, 2 * input.nbytes + result


mlp_activation = define(
    OpSpec(
        name=_NAME,
        reference=_mlp_activation,
        arguments=_arguments,
        forward=Stage(
            schema="(Tensor input, str activation, bool gated) -> Tensor",
            reference=_forward,
            describe=_describe,
        ),
        backward=Backward(
            schema="(Tensor upstream, Tensor input, str activation, bool gated, bool needs_y) "
            "-> (Tensor, Tensor?)",
            reference=_backward,
            describe=_describe_backward,
            save=_save,
        ),
        kernels=kernel_family(_NAME, blocks="kernport.kernels.gated.projected:Projected"),
        samples=samples.PROJECTED_SAMPLES,
        error_samples=samples.PROJECTED_ERROR_SAMPLES,
        benchmarks=[
            Benchmark(shape=(8192, 28672), variant={"activation": "silu", "gated": True}),
            Benchmark(shape=(8192, 16384), variant={"activation": "squared_relu"}),
        ],
        traffic=_traffic,
        example=_example,
    )
)
