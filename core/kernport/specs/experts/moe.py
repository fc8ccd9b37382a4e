"""moe_experts.

The kernels' rows are the (token, expert) pairs, stably sorted by expert. The forward saves only `h`, the
first projection of those rows.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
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
from kernport.specs.common import NOT_FLOATING, NOTHING_KEPT, check_floating, is_floating, widened
from kernport.specs.experts import samples
from kernport.specs.experts.gate import GATE_SCHEMA, Gate, checked_gate
from kernport.specs.precision import allows_tf32, lowered
from kernport.specs.validity import VALID, is_invalid

_NAME = "moe_experts"
_TENSORS_SCHEMA = (
    "Tensor input, Tensor gate_up_weight, Tensor down_weight, Tensor expert_index, Tensor expert_weight, "
    "Tensor? gate_up_bias, Tensor? down_bias"
)
_STRIDED = ("x", "gate_up", "down")
"""The tensors that the kernels take in any layout."""


class Layer(NamedTuple):
    """The tensors that both stages have, under the kernels' names."""

    x: Tensor
    gate_up: Tensor
    down: Tensor
    index_: Tensor
    weight: Tensor
    gate_up_bias: Any
    down_bias: Any

    def by_name(self) -> dict[str, Any]:
        return {name.rstrip("_"): tensor for name, tensor in zip(self._fields, self, strict=True)}


class _Groups(NamedTuple):
    """The references' sort. It reads the counts on the host."""

    pairs: Tensor
    """Those that are not skipped."""
    tokens: Tensor
    counts: list[int]

    def split(self, rows: Tensor) -> Sequence[Tensor]:
        return torch.split(rows, self.counts)

    def linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        biases = [None] * len(self.counts) if bias is None else bias.unbind()
        return torch.cat([*map(F.linear, self.split(rows), weight.unbind(), biases)])

    def wgrad(self, upstream: Tensor, rows: Tensor) -> Tensor:
        return torch.stack([a.mT @ b for a, b in zip(self.split(upstream), self.split(rows), strict=True)])

    def sums(self, rows: Tensor) -> Tensor:
        return torch.stack([each.sum(0) for each in self.split(rows)])

    def unsorted(self, rows: Tensor, index: Tensor) -> Tensor:
        """As [tokens, top_k, ...], with zeros for the skipped pairs."""
        zeros = rows.new_zeros(index.numel(), *rows.shape[1:])
        return zeros.index_copy(0, self.pairs, rows).view(*index.shape, *rows.shape[1:])


def _sorted(index: Tensor, n_experts: int) -> _Groups:
    experts, pairs = index.flatten().sort(stable=True)
    if index.is_meta:
        counts = [index.numel(), *[0] * (n_experts - 1)]
    else:
        _raise_for_stray(index, n_experts)
        counts = experts.bincount(minlength=n_experts + 1).tolist()[:n_experts]
        pairs = pairs[: sum(counts)]
    return _Groups(pairs, pairs // max(1, index.shape[1]), counts)


def _raise_for_stray(index: Tensor, n_experts: int) -> None:
    if len(stray := index[(index < 0) | (index > n_experts)]):
        raise IndexError(
            f"Expert {int(stray[0])} is out of bounds: there are {n_experts}, and {n_experts} skips a pair."
        )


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
    y: Tensor = _forward(x, gate_up, down, expert_index, expert_weight, *biases, *gate, False, False)[0]
    return y


def _check(layer: Layer) -> None:
    x, gate_up, down, index, weight, *biases = layer
    named = {"input": x, "gate_up_weight": gate_up, "down_weight": down}
    named |= {name: bias for name, bias in zip(Layer._fields[-2:], biases, strict=True) if bias is not None}
    check_floating(_NAME, **named, expert_weight=weight)
    if not (isinstance(index, Tensor) and index.dtype in (torch.int64, torch.int32)):
        found = index.dtype if isinstance(index, Tensor) else type(index).__name__
        raise TypeError(f"{_NAME} expects expert_index to be an int64 or int32 tensor, but got {found}")
    if x.dim() != 2 or index.dim() != 2 or index.shape[0] != x.shape[0] or weight.shape != index.shape:
        raise RuntimeError(
            f"{_NAME} expects input as [tokens, hidden], and expert_index and expert_weight as "
            f"[tokens, top_k], but got {list(x.shape)}, {list(index.shape)} and {list(weight.shape)}"
        )
    if down.dim() != 3 or down.shape[0] == 0 or down.shape[1] != x.shape[1]:
        raise RuntimeError(
            f"{_NAME} expects down_weight as [experts, {x.shape[1]}, width], but got {list(down.shape)}. "
            "A transposed weight goes in as `weight.mT`"
        )
    experts, hidden, width = down.shape
    shapes = {
        "gate_up_weight": [experts, 2 * width, hidden],
        "gate_up_bias": [experts, 2 * width],
        "down_bias": [experts, hidden],
    }
    for name, tensor in named.items():
        if name in shapes and list(tensor.shape) != shapes[name]:
            raise RuntimeError(f"{_NAME} expects {name} as {shapes[name]}, but got {list(tensor.shape)}")
        if tensor.dtype != x.dtype:
            raise RuntimeError(f"{_NAME} expects {name} to be {x.dtype}, as input is, but got {tensor.dtype}")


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
    return (x, gate_up, down, expert_index, expert_weight, *biases), (*gate, allows_tf32(x, "matmul"), keeps)


def _unpacked(
    arguments: Sequence[Any], n_others: int = 0
) -> tuple[Layer, Sequence[Any], Gate, Sequence[Any]]:
    """The layer, the further tensors, the gate and the further options."""
    n_tensors = len(Layer._fields)
    gate_start = n_tensors + n_others
    gate_end = gate_start + len(Gate._fields)
    gate = Gate(*arguments[gate_start:gate_end])
    return Layer(*arguments[:n_tensors]), arguments[n_tensors:gate_start], gate, arguments[gate_end:]


def _forward(*arguments: Any) -> Tensors:
    layer, _, gate, (_tf32, keeps) = _unpacked(arguments)
    _check(layer)
    x, index, groups = layer.x, layer.index_, _sorted(layer.index_, layer.down.shape[0])
    h = groups.linear(x[groups.tokens], layer.gate_up, layer.gate_up_bias)
    outputs = groups.linear(gate.apply(h), layer.down, layer.down_bias)
    y = groups.unsorted(outputs * layer.weight.flatten()[groups.pairs, None], index).sum(1).to(x.dtype)
    kept = F.pad(h.detach(), (0, 0, 0, index.numel() - h.shape[0])) if keeps else None
    return y, kept, index.new_ones((), dtype=torch.int32)


def _backward(dy: Tensor, *arguments: Any) -> Tensors:
    layer, _, gate, (_tf32, needs, _overwrite) = _unpacked(arguments, 1)
    index, groups = layer.index_, _sorted(layer.index_, layer.down.shape[0])
    x, dy, weights = layer.x[groups.tokens], dy[groups.tokens], layer.weight.flatten()[groups.pairs, None]
    h = widened(groups.linear(x, layer.gate_up, layer.gate_up_bias))  # anew, for a second derivative
    activated, unweighted = gate.apply(h), groups.linear(dy, layer.down.mT)
    dh = gate.gradient(unweighted * widened(weights), h).to(x.dtype)

    def dweight() -> Tensor:
        dots = (unweighted * activated).sum(1)
        if layer.down_bias is not None:
            dots = dots + (widened(dy) * layer.down_bias[index.flatten()[groups.pairs]]).sum(1)
        return groups.unsorted(dots, index)

    formulas: dict[str, Callable[[], Tensor]] = {
        "x": lambda: groups.unsorted(groups.linear(dh, layer.gate_up.mT), index).sum(1),
        "gate_up": lambda: groups.wgrad(dh, x),
        "down": lambda: groups.wgrad(dy, (activated * weights).to(x.dtype)),
        "weight": dweight,
        "gate_up_bias": lambda: groups.sums(dh),
        "down_bias": lambda: groups.sums(widened(dy) * weights),
    }
    return tuple(
        _as_gradient(getattr(layer, name), formula()) if is_needed else None
        for (name, formula), is_needed in zip(formulas.items(), needs, strict=True)
    )


def _is_transposed(tensor: Tensor) -> bool:
    """Such a weight gets a transposed gradient, which saves autograd a copy."""
    return tensor.dim() == 3 and tensor.stride(1) == 1 and tensor.stride(2) != 1 and min(tensor.shape[1:]) > 1


def _as_gradient(tensor: Tensor, gradient: Tensor) -> Tensor:
    gradient = gradient.to(tensor.dtype)
    return gradient.mT.contiguous().mT if _is_transposed(tensor) else gradient.contiguous()


def _problem(
    layer: Layer, inputs: dict[str, Any], outputs: dict[str, TensorInfo | None], **fields: Any
) -> Problem | str:
    (experts, hidden, width), index = layer.down.shape, layer.index_
    if index.numel() >= 2**30:
        return "the kernels take fewer than 2^30 pairs of a token and an expert"
    copied = [name for name, x in inputs.items() if not (x is None or name in _STRIDED or x.is_contiguous())]
    infos = {
        name: None
        if x is None
        else TensorInfo.dense(x.shape, x.dtype)
        if name in copied
        else TensorInfo.of(x)
        for name, x in inputs.items()
    }
    return Problem(
        sizes={
            "rows": index.numel(),
            "experts": experts,
            "hidden": hidden,
            "width": width,
            "top_k": index.shape[1],
        },
        tensors=infos | outputs,
        outputs=tuple(outputs.values()),
        copied=tuple(copied),
        accumulators=("weight", "dweight"),
        **fields,
    )


def _verify(inputs: Tensors, outputs: Tensors) -> None:
    """As for a stray label, it raises on the CPU and asserts asynchronously on a device."""
    if is_invalid(outputs[-1], f"{_NAME}: an expert_index is out of bounds"):
        layer = Layer(*inputs)
        _raise_for_stray(layer.index_.cpu(), layer.down.shape[0])


def _describe(*arguments: Any) -> Problem | str:
    layer, _, gate, (tf32, keeps) = _unpacked(arguments)
    _check(layer)
    h = TensorInfo.dense([layer.index_.numel(), layer.gate_up.shape[1]], layer.x.dtype)
    outputs = {"y": TensorInfo.dense(layer.x.shape, layer.x.dtype), "h": h if keeps else None, "valid": VALID}
    return _problem(
        layer, layer.by_name(), outputs, scalars=gate.scalars() | {"allows_tf32": tf32}, verify=_verify
    )


def _describe_backward(dy: Tensor, *arguments: Any) -> Problem | str:
    layer, (h,), gate, (tf32, needs, overwrite) = _unpacked(arguments, 1)
    if h is None:
        return NOTHING_KEPT
    leaves = {name: tensor for name, tensor in layer.by_name().items() if name != "index"}
    outputs = {
        f"d{name}": TensorInfo.dense(x.shape, x.dtype, (0, 2, 1) if _is_transposed(x) else ())
        if needed
        else None
        for (name, x), needed in zip(leaves.items(), needs, strict=True)
    }
    scalars = gate.scalars() | {"allows_tf32": tf32, "OVERWRITE": overwrite}
    return _problem(layer, {"dy": dy, **layer.by_name(), "h": h}, outputs, scalars=scalars)


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    (*settings, _keeps), (_, h, _) = options, outputs
    wanted = [tensor is not None and bool(needs[at]) for at, tensor in enumerate(tensors)]
    del wanted[Layer._fields.index("index_")]
    return (*tensors, h), (*settings, tuple(wanted), True)


def _example(
    input: Tensor, dim: int, width: int = 0, experts: int = 8, top_k: int = 2, skewed: bool = False,
    gpt_oss: bool = False,
) -> tuple[Any, ...]:  # fmt: skip
    """With a `skewed` routing, a tenth of the experts get half of the pairs."""
    x, hidden = input.detach().flatten(0, -2), input.shape[-1]
    width, trains = width or hidden // 2, input.requires_grad

    def leaf(*shape: int) -> Tensor:
        return x.new_empty(shape).normal_(std=max(hidden, 1) ** -0.5).requires_grad_(trains)

    scores, n_popular = torch.rand(len(x), experts, device=x.device), max(1, experts // 10)
    if skewed:  # half of each token's experts are its best among the popular ones
        popular = scores[:, :n_popular]
        scores[:, :n_popular] = torch.where(popular.argsort(1) < top_k // 2, popular + 1, -1)
    weight, index = scores.topk(top_k)
    routing = index, weight.softmax(1).to(x.dtype).requires_grad_(trains)
    if not gpt_oss:
        return (
            x.requires_grad_(trains),
            leaf(experts, 2 * width, hidden),
            leaf(experts, hidden, width),
            *routing,
        )
    options = {
        "gate_up_bias": leaf(experts, 2 * width),
        "down_bias": leaf(experts, hidden),
        **samples.GPT_OSS,
    }
    return (
        x.requires_grad_(trains),
        leaf(experts, hidden, 2 * width).mT,
        leaf(experts, width, hidden).mT,
        *routing,
        options,
    )


moe_experts = define(
    OpSpec(
        name=_NAME,
        reference=_moe_experts,
        arguments=_arguments,
        forward=Stage(
            schema=f"({_TENSORS_SCHEMA}, {GATE_SCHEMA}, bool allows_tf32, bool keeps) "
            "-> (Tensor, Tensor?, Tensor)",
            reference=_forward,
            describe=_describe,
            reads_values=True,
        ),
        backward=Backward(
            schema=f"(Tensor upstream, {_TENSORS_SCHEMA}, Tensor? h, {GATE_SCHEMA}, bool allows_tf32, "
            "bool[] needs, bool overwrite) -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
            reference=_backward,
            describe=_describe_backward,
            reads_values=True,
            save=_save,
            spread=lambda dx, dgate_up, ddown, *others: (dx, dgate_up, ddown, None, *others),
            overwrites=True,
        ),
        results=1,
        kernels=[
            Kernel(
                name=f"{_NAME}_gemv", op=_NAME, code="kernport.kernels.experts.gemv:Gemv", needs_threads=True
            ),
            *kernel_family(
                _NAME, stages="forward", uses_dot=True, tiled="kernport.kernels.experts.moe:Forward"
            ),
            *kernel_family(
                _NAME, stages="backward", uses_dot=True, tiled="kernport.kernels.experts.moe:Backward"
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
        example=_example,
    )
)
