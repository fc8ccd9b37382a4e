"""swiglu and geglu: an activation of `gate`, times `up`. The forward saves both inputs for the backward.

With `needs_y` the backward also recomputes the result, so that the next layer need not save it.
"""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import torch
import torch.nn.functional as F
from torch import Tensor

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
from kernport.specs.common import (
    NOT_FLOATING,
    another_like,
    as_gradient_of,
    check_floating,
    check_same_shape,
    dense_like,
    is_floating,
    widened,
)
from kernport.specs.gated import samples
from kernport.specs.gated.activations import ACTIVATIONS, share_and_slope
from kernport.specs.rows import elementwise_problem

P = ParamSpec("P")

_GELUS = {"tanh": "gelu_tanh", "none": "gelu"}


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, for tensors of one shape."""
    _check("swiglu", gate, up)
    return F.silu(gate) * up


def _geglu(gate: Tensor, up: Tensor, approximate: str = "tanh") -> Tensor:
    """`gelu(gate, approximate) * up`, for tensors of one shape. `approximate` is "tanh" or "none"."""
    _check("geglu", gate, up)
    return F.gelu(gate, approximate=approximate) * up


def _check(op: str, gate: Tensor, up: Tensor) -> None:
    check_floating(op, gate=gate, up=up)
    check_same_shape(op, gate=gate, up=up)


def _swiglu_arguments(gate: Tensor, up: Tensor) -> tuple[Tensors, Options] | str:
    return ((gate, up), ("silu",)) if is_floating(gate, up) else NOT_FLOATING


def _geglu_arguments(gate: Tensor, up: Tensor, approximate: str = "tanh") -> tuple[Tensors, Options] | str:
    if approximate not in _GELUS:
        return "the approximation is unknown"
    return ((gate, up), (_GELUS[approximate],)) if is_floating(gate, up) else NOT_FLOATING


def _forward(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    _check("swiglu" if activation == "silu" else "geglu", gate, up)
    return (ACTIVATIONS[activation](gate) * up).contiguous()


def _backward(
    upstream: Tensor,
    gate: Tensor,
    up: Tensor,
    activation: str,
    needs_gate: bool,
    needs_up: bool,
    needs_y: bool,
) -> Tensors:
    dy, x = widened(upstream), widened(gate)
    share, slope = share_and_slope(x, activation)
    return (
        as_gradient_of(gate, dy * up * (share + x * slope)) if needs_gate else None,
        as_gradient_of(up, dy * x * share) if needs_up else None,
        _forward(gate, up, activation) if needs_y else None,
    )


def _result_layout(gate: Tensor, up: Tensor) -> TensorInfo:
    return TensorInfo.dense(gate.shape, torch.promote_types(gate.dtype, up.dtype))


def _describe(gate: Tensor, up: Tensor, activation: str) -> Problem:
    _check("swiglu" if activation == "silu" else "geglu", gate, up)
    return elementwise_problem(
        {"gate": gate, "up": up},
        {"y": _result_layout(gate, up)},
        by_rows=("gate", "up", "y"),
        scalars={"ACTIVATION": activation},
    )


def _describe_backward(
    upstream: Tensor,
    gate: Tensor,
    up: Tensor,
    activation: str,
    needs_gate: bool,
    needs_up: bool,
    needs_y: bool,
) -> Problem:
    return elementwise_problem(
        {"dy": upstream, "gate": gate, "up": up},
        {
            "dgate": dense_like(gate, needs_gate),
            "dup": dense_like(up, needs_up),
            "y": _result_layout(gate, up) if needs_y else None,
        },
        by_rows=("dy", "gate", "up", "dgate", "dup", "y"),
        scalars={"ACTIVATION": activation},
    )


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    needs_gate, needs_up, *_ = needs
    return tensors, (*options, needs_gate, needs_up, False)


def _spec(name: str, reference: Callable[P, Tensor], arguments: Callable[..., Any]) -> OpSpec[P, Tensor]:
    return OpSpec(
        name=name,
        reference=reference,
        arguments=arguments,
        forward=Stage(
            schema="(Tensor gate, Tensor up, str activation) -> Tensor",
            reference=_forward,
            describe=_describe,
        ),
        backward=Backward(
            schema="(Tensor upstream, Tensor gate, Tensor up, str activation, "
            "bool needs_gate, bool needs_up, bool needs_y) -> (Tensor?, Tensor?, Tensor?)",
            reference=_backward,
            describe=_describe_backward,
            save=_save,
        ),
        kernels=kernel_family(name, blocks="kernport.kernels.gated.blocks:Gated"),
        samples=samples.SAMPLES[name],
        error_samples=samples.ERROR_SAMPLES[name],
        benchmarks=[Benchmark(shape=(8192, 14336))],
        traffic=lambda gate, *others: (3 * gate.nbytes, 5 * gate.nbytes),
        example=lambda gate, dim: (gate, another_like(gate)),
    )


swiglu = define(_spec("swiglu", _swiglu, _swiglu_arguments))
geglu = define(_spec("geglu", _geglu, _geglu_arguments))
