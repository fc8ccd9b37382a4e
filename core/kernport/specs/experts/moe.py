"""moe_experts.

The kernels' rows are the (token, expert) pairs, stably sorted by expert. The forward saves only `h`, the
first projection of those rows.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernport.dispatch.interception import wants_gradient
from kernport.records import (
    Backward,
    Benchmark,
    Kernel,
    OpSpec,
    Options,
    Problem,
    Stage,
    TensorInfo,
    Tensors,
    kernel_family,
)
from kernport.specs.catalog import define
from kernport.specs.common import NOT_FLOATING, NOTHING_KEPT, dense_like, is_floating
from kernport.specs.experts import formulas, samples
from kernport.specs.experts.gate import GATE_SCHEMA, checked_gate
from kernport.specs.experts.layer import (
    NAME,
    Layer,
    check_layer,
    has_transposed_gradient,
    raise_for_stray,
    unpacked,
)
from kernport.specs.precision import allows_tf32, lowered
from kernport.specs.validity import VALID, is_invalid

_TENSORS_SCHEMA = (
    "Tensor input, Tensor gate_up_weight, Tensor down_weight, Tensor expert_index, Tensor expert_weight, "
    "Tensor? gate_up_bias, Tensor? down_bias"
)
_WIDE = "wide_gate_up", "wide_down"
"""The float32 weights that autocast has cast. Nothing reads them, but they get the gradients, uncast."""
_STRIDED = ("x", "gate_up", "down")
"""The tensors that the kernels take in any layout."""


def _moe_experts(
    input: Tensor, gate_up_weight: Tensor, down_weight: Tensor, expert_index: Tensor, expert_weight: Tensor,
    *, gate_up_bias: Tensor | None = None, down_bias: Tensor | None = None, activation: str = "silu",
    alpha: float = 1.0, limit: float | None = None, up_offset: float = 0.0, interleaved: bool = False,
) -> Tensor:  # fmt: skip
    """For each token of `input` [tokens, hidden], the weighted sum of the gated MLPs that it is routed to.

    The weights are [experts, 2 * width, hidden] and [experts, hidden, width], in any layout; `expert_index`
    and `expert_weight` are [tokens, top_k]. An index equal to the count of experts is skipped.

    The first projection's halves, or its even and odd columns if `interleaved`, are `gate` and `up`. They
    give `activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`, with "silu", "gelu" or
    "gelu_tanh". "silu" is `gate * sigmoid(alpha * gate)`.
    """
    gate = checked_gate(activation, alpha, limit, up_offset, interleaved)
    x, gate_up, down, *biases = lowered(input, gate_up_weight, down_weight, gate_up_bias, down_bias)
    tensors = x, gate_up, down, expert_index, expert_weight, *biases, None, None
    y: Tensor = formulas.forward(*tensors, *gate, False, False)[0]
    return y


def _arguments(
    input: Tensor, gate_up_weight: Tensor, down_weight: Tensor, expert_index: Tensor, expert_weight: Tensor,
    *, gate_up_bias: Tensor | None = None, down_bias: Tensor | None = None, activation: str = "silu",
    alpha: float = 1.0, limit: float | None = None, up_offset: float = 0.0, interleaved: bool = False,
) -> tuple[Tensors, Options] | str:  # fmt: skip
    biases = [bias for bias in (gate_up_bias, down_bias) if bias is not None]
    if not (
        is_floating(input, gate_up_weight, down_weight, expert_weight, *biases)
        and isinstance(expert_index, Tensor)
    ):
        return NOT_FLOATING
    gate = checked_gate(activation, alpha, limit, up_offset, interleaved)
    x, gate_up, down, *biases = lowered(input, gate_up_weight, down_weight, gate_up_bias, down_bias)
    keeps = wants_gradient(x, gate_up, down, expert_weight, *biases)
    wide = [
        given if cast is not given and given.dtype == torch.float32 and wants_gradient(given) else None
        for given, cast in ((gate_up_weight, gate_up), (down_weight, down))
    ]
    tensors = x, gate_up, down, expert_index, expert_weight, *biases, *wide
    return tensors, (*gate, allows_tf32(x, "matmul"), keeps)


def _problem(
    layer: Layer, inputs: dict[str, Any], outputs: dict[str, TensorInfo | None], **fields: Any
) -> Problem | str:
    (experts, hidden, width), index = layer.down.shape, layer.index_
    if index.numel() >= 2**30:
        return "the kernels take fewer than 2^30 pairs of a token and an expert"
    strided = *_STRIDED, *_WIDE
    copied = [name for name, x in inputs.items() if not (x is None or name in strided or x.is_contiguous())]
    infos = {name: None if x is None else TensorInfo.of(x) for name, x in inputs.items()}
    infos |= {name: dense_like(inputs[name]) for name in copied}
    sizes = {"rows": index.numel(), "experts": experts, "hidden": hidden, "width": width}
    return Problem(
        sizes={**sizes, "top_k": index.shape[1]},
        tensors=infos | outputs,
        outputs=tuple(outputs.values()),
        copied=tuple(copied),
        accumulators=("weight", "dweight", *(f"d{name}" for name in _WIDE)),
        **fields,
    )


def _verify(inputs: Tensors, outputs: Tensors) -> None:
    """As for a stray label, it raises on the CPU and asserts asynchronously on a device."""
    if is_invalid(outputs[-1], f"{NAME}: an expert_index is out of bounds"):
        layer = Layer(*inputs[: -len(_WIDE)])
        raise_for_stray(layer.index_.cpu(), layer.down.shape[0])


def _describe(*arguments: Any) -> Problem | str:
    layer, wide, gate, (tf32, keeps) = unpacked(arguments, len(_WIDE))
    check_layer(layer)
    h = TensorInfo.dense([layer.index_.numel(), layer.gate_up.shape[1]], layer.x.dtype)
    outputs = {"y": TensorInfo.dense(layer.x.shape, layer.x.dtype), "h": h if keeps else None, "valid": VALID}
    inputs, scalars = layer.by_name() | dict(zip(_WIDE, wide, strict=True)), gate.scalars()
    return _problem(
        layer, inputs, outputs, scalars=scalars | {"allows_tf32": tf32}, verify=_verify,
        extras=dict.fromkeys(_WIDE, False),
    )  # fmt: skip


def _gradient_layout(x: Tensor, is_wide: bool) -> TensorInfo:
    return TensorInfo.dense(
        x.shape, torch.float32 if is_wide else x.dtype, (0, 2, 1) if has_transposed_gradient(x) else ()
    )


def _describe_backward(dy: Tensor, *arguments: Any) -> Problem | str:
    layer, (h,), gate, (tf32, needs, overwrite) = unpacked(arguments, 1)
    if h is None:
        return NOTHING_KEPT
    leaves = {name: tensor for name, tensor in layer.by_name().items() if name != "index"}
    leaves |= dict(zip(_WIDE, (layer.gate_up, layer.down), strict=True))
    outputs = {
        f"d{name}": _gradient_layout(x, name in _WIDE) if needed else None
        for (name, x), needed in zip(leaves.items(), needs, strict=True)
    }
    scalars = gate.scalars() | {"allows_tf32": tf32, "OVERWRITE": overwrite}
    return _problem(layer, {"dy": dy, **layer.by_name(), "h": h}, outputs, scalars=scalars)


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    (*settings, _keeps), (_, h, _) = options, outputs
    wanted = [tensor is not None and bool(needs[at]) for at, tensor in enumerate(tensors)]
    dx, dgate_up, ddown, _index, *others, dwide_gate_up, dwide_down = wanted
    weights = dgate_up and not dwide_gate_up, ddown and not dwide_down
    return (*tensors[: -len(_WIDE)], h), (*settings, (dx, *weights, *others, dwide_gate_up, dwide_down), True)


moe_experts = define(
    OpSpec(
        name=NAME,
        reference=_moe_experts,
        arguments=_arguments,
        forward=Stage(
            schema=f"({_TENSORS_SCHEMA}, Tensor? wide_gate_up, Tensor? wide_down, {GATE_SCHEMA}, "
            "bool allows_tf32, bool keeps) -> (Tensor, Tensor?, Tensor)",
            reference=formulas.forward,
            describe=_describe,
            reads_values=True,
        ),
        backward=Backward(
            schema=f"(Tensor upstream, {_TENSORS_SCHEMA}, Tensor? h, {GATE_SCHEMA}, bool allows_tf32, "
            f"bool[] needs, bool overwrite) -> ({', '.join(['Tensor?'] * 8)})",
            reference=formulas.backward,
            describe=_describe_backward,
            reads_values=True,
            save=_save,
            spread=lambda dx, dgate_up, ddown, *others: (dx, dgate_up, ddown, None, *others),
            overwrites=True,
        ),
        results=1,
        kernels=[
            Kernel(
                name=f"{NAME}_gemv", op=NAME, code="kernport.kernels.experts.gemv:Gemv", needs_threads=True
            ),
            *kernel_family(
                NAME, stages="forward", uses_dot=True, tiled="kernport.kernels.experts.moe:Forward"
            ),
            *kernel_family(
                NAME, stages="backward", uses_dot=True, tiled="kernport.kernels.experts.moe:Backward"
            ),
        ],
        samples=samples.MOE,
        error_samples=samples.MOE_ERRORS,
        benchmarks=[
            Benchmark(shape=(8192, 2048), variant={"width": 768, "experts": 128, "top_k": 8}),
            Benchmark(
                shape=(8192, 2880), variant={"width": 2880, "experts": 32, "top_k": 4, "gpt_oss": True}
            ),
        ],
        small_shape=(8, 256),
        example=samples.moe_example,
    )
)
