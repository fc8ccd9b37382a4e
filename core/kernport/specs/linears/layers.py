"""What the stages of linears and gated_mlp share: the input, and then three layers' tensors.

A layer's tensors keep their own dtypes, as do their gradients. The products are in the input's.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from kernport.records import Problem, TensorInfo, Tensors
from kernport.records.layer import MAX_LAYERS, Layer
from kernport.specs.common import check_floating, dense_like, is_autocast
from kernport.specs.precision import lowered

Optionals = Sequence[Tensor | None] | None


NAMES = [f"{field}{at}" for at in range(MAX_LAYERS) for field in Layer._fields]
LAYERS_SCHEMA = ", ".join(f"Tensor? {name}" for name in NAMES)
CASTS = [f"cast{at}" for at in range(MAX_LAYERS)]
"""The forward's copies of the weights in the input's dtype, where their own differs."""
CASTS_SCHEMA = ", ".join(f"Tensor? {name}" for name in CASTS)


def results_schema(required: int, optional: int) -> str:
    return f"({', '.join(['Tensor'] * required + ['Tensor?'] * optional)})"


def staged(
    op: str, input: Tensor, weights: Sequence[Tensor], biases: Optionals, lora_a: Optionals, lora_b: Optionals
) -> Tensors:
    """The input as autocast gives it to a product, and the layers' tensors."""
    if isinstance(weights, Tensor) or not 1 <= len(weights) <= MAX_LAYERS:
        raise ValueError(f"{op} expects a sequence of 1 to {MAX_LAYERS} weights")
    check_floating(op, input=input)
    tensors: list[Any] = [None] * len(NAMES)
    for field, (name, given) in enumerate(
        (("weights", weights), ("biases", biases), ("lora_a", lora_a), ("lora_b", lora_b))
    ):
        if given is not None and (isinstance(given, Tensor) or len(given) != len(weights)):
            raise ValueError(
                f"{op} expects {name} to have a tensor or None for each of {len(weights)} layers"
            )
        tensor: Any
        for at, tensor in enumerate(given or ()):
            if tensor is None and field:
                continue
            check_floating(op, **{f"{name}[{at}]": tensor})
            tensors[at * len(Layer._fields) + field] = tensor
            if field < 2 and tensor.dtype != input.dtype and not (is_autocast(input) and is_autocast(tensor)):
                raise RuntimeError(
                    f"{op} expects {name} in the input's dtype, {input.dtype}, but got {tensor.dtype}"
                )
    return *lowered(input), *tensors


def layers_in(values: Sequence[Any], count: int | None = None) -> list[Layer]:
    """From values in the order of `NAMES`: the first `count` layers, or those that have a weight."""
    size = len(Layer._fields)
    layers = [Layer(*values[at * size : (at + 1) * size]) for at in range(MAX_LAYERS)]
    return layers[:count] if count else [layer for layer in layers if layer.weight is not None]


def padded(values: Sequence[Any], count: int = MAX_LAYERS) -> list[Any]:
    return [*values, *[None] * (count - len(values))]


def check_layers(op: str, shape: Sequence[int], layers: Sequence[Layer], has_rows: bool = False) -> None:
    """`shape` is that of their input."""
    for weight, bias, lora_a, lora_b in layers:
        if not shape or weight.dim() != 2 or weight.shape[1] != shape[-1]:
            raise RuntimeError(
                f"{op} expects a weight of [features, the last size of {list(shape)}], "
                f"but got {list(weight.shape)}"
            )
        if bias is not None and bias.shape != weight.shape[:1]:
            raise RuntimeError(f"{op} expects a bias of [{weight.shape[0]}], but got {list(bias.shape)}")
        if lora_a is None and lora_b is None:
            continue
        if lora_a is None or lora_b is None or lora_b.dim() != 2:
            raise RuntimeError(f"{op} expects an adapter to have two matrices")
        rank = lora_b.shape[1]
        expected = [[*shape[:-1], rank] if has_rows else [rank, shape[-1]], [weight.shape[0], rank]]
        if (found := [list(lora_a.shape), list(lora_b.shape)]) != expected:
            raise RuntimeError(f"{op} expects an adapter of the shapes {expected}, but got {found}")


def matrix(shape: Sequence[int], width: int, dtype: torch.dtype) -> TensorInfo:
    """`width` values for each row of a tensor of this shape."""
    return TensorInfo.dense([math.prod(shape[:-1]), width], dtype)


def rows_layout(x: Tensor, layers: Sequence[Layer]) -> TensorInfo | None:
    """For the scaled products with `lora_a`, side by side."""
    ranks = [layer.lora_b.shape[1] for layer in layers if layer.lora_b is not None]
    return matrix(x.shape, sum(ranks), x.dtype) if ranks else None


def cast_layouts(x: Tensor, layers: Sequence[Layer]) -> dict[str, TensorInfo | None]:
    casts = [
        None if weight.dtype == x.dtype else TensorInfo.dense(weight.shape, x.dtype) for weight, *_ in layers
    ]
    return dict(zip_longest(CASTS, casts))


def gradient_layouts(
    shape: Sequence[int], dtype: torch.dtype, tensors: Tensors, needs: Sequence[bool]
) -> dict[str, TensorInfo | None]:
    needs_input, *others = needs
    return {"dx": TensorInfo.dense(shape, dtype) if needs_input else None} | {
        f"d{name}": dense_like(tensor, is_needed)
        for name, tensor, is_needed in zip(NAMES, tensors, others, strict=True)
    }


def wanted(tensors: Tensors, needs: Sequence[bool]) -> tuple[bool, ...]:
    return tuple([tensor is not None and bool(needs[at]) for at, tensor in enumerate(tensors)])


def problem_of(
    inputs: Mapping[str, Tensor | None], outputs: Mapping[str, TensorInfo | None], **scalars: Any
) -> Problem:
    """The kernels get all tensors contiguous, and see those with leading dims as matrices."""
    copied = [name for name, x in inputs.items() if not (x is None or x.is_contiguous())]
    infos = {name: None if x is None else TensorInfo.of(x) for name, x in inputs.items()} | dict(outputs)
    tensors = {
        name: info
        and replace(matrix(info.shape, info.shape[-1], info.dtype), aligned=info.aligned or name in copied)
        for name, info in infos.items()
    }
    ((_, first), *others), weight = tensors.items(), tensors["weight0"]
    assert first
    assert weight
    return Problem(
        sizes={"rows": first.shape[0], "hidden": weight.shape[1], "width": weight.shape[0]},
        tensors=tensors,
        outputs=tuple(outputs.values()),
        scalars=scalars,
        copied=tuple(copied),
        accumulators=[name for name, info in others if info and info.dtype == torch.float32],
    )
