"""gated_mlp: its three layers are the gate, up and down projections.

The forward saves `gate` and `up`. The backward recomputes the down projection's input from those. With
`skips_down` the forward only fills what it saves, for a checkpoint's recomputation that ends with it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernport.backends.scope import current_token
from kernport.dispatch.interception import wants_gradient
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
from kernport.records.layer import MAX_LAYERS
from kernport.specs.catalog import built_in, define
from kernport.specs.common import NOTHING_KEPT, as_constant, as_matrix, widened
from kernport.specs.gated.activations import ACTIVATIONS, share_and_slope
from kernport.specs.linears import samples
from kernport.specs.linears.formulas import Projections, all_gradients, kept_casts
from kernport.specs.linears.layers import (
    CASTS,
    CASTS_SCHEMA,
    LAYERS_SCHEMA,
    NAMES,
    Optionals,
    cast_layouts,
    check_layers,
    gradient_layouts,
    layers_in,
    matrix,
    problem_of,
    results_schema,
    rows_layout,
    staged,
    wanted,
)

GATES = "silu", "gelu", "gelu_tanh", "quick_gelu"

_NAME = "gated_mlp"
_KEPT = ["gate", "up", "rows", "down_rows", *CASTS]


def _gated_mlp(
    input: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, activation: str = "silu", *,
    biases: Optionals = None, lora_a: Optionals = None, lora_b: Optionals = None, lora_scale: float = 1.0,
) -> Tensor:  # fmt: skip
    """`down(activation(gate(input)) * up(input))`, with "silu", "gelu", "gelu_tanh" or "quick_gelu".

    The three layers' biases and LoRA adapters are as in `linears`.
    """
    (x, *tensors), (_, scale, *_) = _arguments(
        input, gate_weight, up_weight, down_weight, activation,
        biases=biases, lora_a=lora_a, lora_b=lora_b, lora_scale=lora_scale,
    )  # fmt: skip
    gate_up, down = _checked(x, tensors, scale)
    gate, up = gate_up.results(x)
    return down.results(ACTIVATIONS[activation](gate) * up)[0]


def _arguments(
    input: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, activation: str = "silu", *,
    biases: Optionals = None, lora_a: Optionals = None, lora_b: Optionals = None, lora_scale: float = 1.0,
) -> tuple[Tensors, Options]:  # fmt: skip
    if activation not in GATES:
        raise unknown_name("activation", activation, GATES)
    tensors = staged(_NAME, input, (gate_weight, up_weight, down_weight), biases, lora_a, lora_b)
    scale = float(as_constant("lora_scale", lora_scale))
    return tensors, (activation, scale, wants_gradient(*tensors), False)


def _checked(x: Tensor, tensors: Sequence[Any], scale: float) -> tuple[Projections, Projections]:
    gate, up, down = layers_in(tensors)
    check_layers(_NAME, x.shape, [gate, up])
    if gate.weight.shape != up.weight.shape:
        shapes = f"{list(gate.weight.shape)} and {list(up.weight.shape)}"
        raise RuntimeError(f"{_NAME} expects gate_weight and up_weight to have one shape, but got {shapes}")
    check_layers(_NAME, [*x.shape[:-1], gate.weight.shape[0]], [down])
    return Projections([gate, up], x.dtype, scale), Projections([down], x.dtype, scale)


def _forward(x: Tensor, *arguments: Any) -> Tensors:
    activation, scale, keeps, _skips_down = arguments[-4:]
    gate_up, down = _checked(x, arguments, scale)
    gate, up = gate_up.results(x)
    activated = ACTIVATIONS[activation](gate) * up
    matrices = [as_matrix(each.detach()).contiguous() for each in (activated, gate, up)]
    return (
        down.results(activated)[0].contiguous(),
        *(matrices if keeps else (matrices[0], None, None)),
        gate_up.kept_rows(x),
        down.kept_rows(activated),
        *kept_casts(x, layers_in(arguments)),
    )


def _backward(dy: Tensor, x: Tensor, *arguments: Any) -> Tensors:
    activation, scale, (needs_input, *needs) = arguments[-3:]
    (gate_up, down), (*needs_gate_up, needs_down) = _checked(x, arguments, scale), layers_in(needs)
    kept = arguments[len(NAMES) : len(NAMES) + 2]
    if torch.is_grad_enabled() or kept[0] is None:  # anew, for a second derivative
        kept = tuple(gate_up.results(x))
    gate, up = (widened(each).view(*x.shape[:-1], each.shape[-1]) for each in kept)
    (share, slope), dactivated = share_and_slope(gate, activation), widened(down.input_gradient([dy]))
    upstream = [(dactivated * each).to(x.dtype) for each in (up * (share + gate * slope), gate * share)]
    return all_gradients(
        gate_up.input_gradient(upstream) if needs_input else None,
        gate_up.gradients(upstream, x, needs_gate_up)
        + down.gradients([dy], (gate * share * up).to(x.dtype), [needs_down]),
    )


def _describe(x: Tensor, *arguments: Any) -> Problem:
    activation, scale, keeps, skips_down = arguments[-4:]
    gate_up, down = (group.layers for group in _checked(x, arguments, scale))
    features, width = down[0].weight.shape
    wide = matrix(x.shape, width, x.dtype)
    outputs = {
        "y": TensorInfo.dense([*x.shape[:-1], features], x.dtype),
        "activated": wide,  # scratch, but the launch's limits must count it
        **dict.fromkeys(("gate", "up"), wide if keeps else None),
        "rows": rows_layout(x, gate_up),
        "down_rows": rows_layout(x, down),
        **cast_layouts(x, layers_in(arguments)),
    }
    inputs = {"x": x, **dict(zip(NAMES, arguments, strict=False))}
    return problem_of(
        inputs, outputs, ACTIVATION=activation, scale=scale, has_rows=False, skips_down=skips_down
    )


def _describe_backward(*arguments: Any) -> Problem | str:
    *tensors, activation, scale, needs = arguments
    inputs = dict(zip(["dy", "x", *NAMES, *_KEPT], tensors, strict=True))
    if inputs["gate"] is None:
        return NOTHING_KEPT
    outputs = gradient_layouts(inputs["x"].shape, inputs["x"].dtype, tuple(map(inputs.get, NAMES)), needs)
    return problem_of(inputs, outputs, ACTIVATION=activation, scale=scale, has_rows=False)


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    (_y, _activated, *kept), (activation, scale, *_) = outputs, options
    return (*tensors, *kept), (activation, scale, wanted(tensors, needs))


def saving_only(*arguments: Any, **keywords: Any) -> Any:
    """As the op, but the result has no values."""
    tensors, options = _arguments(*arguments, **keywords)
    return built_in[_NAME].call_staged(current_token(), tensors, (*options[:-1], True))


gated_mlp = define(
    OpSpec(
        name=_NAME,
        reference=_gated_mlp,
        arguments=_arguments,
        forward=Stage(
            schema=f"(Tensor input, {LAYERS_SCHEMA}, str activation, float scale, bool keeps, "
            f"bool skips_down) -> {results_schema(2, 4 + MAX_LAYERS)}",
            reference=_forward,
            describe=_describe,
        ),
        backward=Backward(
            schema=f"(Tensor upstream, Tensor input, {LAYERS_SCHEMA}, Tensor? gate, Tensor? up, "
            f"Tensor? rows, Tensor? down_rows, {CASTS_SCHEMA}, str activation, float scale, bool[] needs) "
            f"-> {results_schema(0, 1 + len(NAMES))}",
            reference=_backward,
            describe=_describe_backward,
            save=_save,
        ),
        results=1,
        constants=("lora_scale",),
        kernels=kernel_family(_NAME, chained="kernport.kernels.linears.gated_mlp:GatedMLP"),
        samples=samples.GATED_MLP,
        error_samples=samples.GATED_MLP_ERRORS,
        benchmarks=[
            Benchmark(shape=(8192, 2048), variant={"width": 8192}),
            Benchmark(shape=(8192, 4096), variant={"width": 14336, "rank": 16}),
        ],
        small_shape=(8, 256),
        example=samples.gated_mlp_example,
    )
)
