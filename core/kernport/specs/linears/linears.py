"""linears: the projections of one input, such as q, k and v.

The forward saves the input once, the weights that it has cast, and the adapters' rank-sized `rows`.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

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
from kernport.records.layer import MAX_LAYERS
from kernport.specs.catalog import define
from kernport.specs.common import as_constant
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
    padded,
    problem_of,
    results_schema,
    rows_layout,
    staged,
    wanted,
)

_NAME = "linears"
_RESULTS = [f"y{at}" for at in range(MAX_LAYERS)]
_SAVED = ["x", *NAMES, "rows", *CASTS]


def _linears(
    input: Tensor, weights: Sequence[Tensor], biases: Optionals = None, *, lora_a: Optionals = None,
    lora_b: Optionals = None, lora_scale: float = 1.0, lora_rows: Optionals = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`linear(input, weight, bias) + lora_scale * input @ lora_a.T @ lora_b.T`, for up to three layers.

    Each sequence has an entry for each layer, or None for a bias or an adapter that it lacks. `lora_rows`
    can stand for `input @ lora_a.T`, as after a dropout. The products are in the input's dtype or autocast's,
    also for wider adapters.
    """
    tensors, options = _arguments(
        input, weights, biases, lora_a=lora_a, lora_b=lora_b, lora_scale=lora_scale, lora_rows=lora_rows
    )
    return tuple(_checked(*tensors, *options).results(tensors[0]))


def _arguments(
    input: Tensor, weights: Sequence[Tensor], biases: Optionals = None, *, lora_a: Optionals = None,
    lora_b: Optionals = None, lora_scale: float = 1.0, lora_rows: Optionals = None,
) -> tuple[Tensors, Options]:  # fmt: skip
    has_rows = lora_rows is not None
    if has_rows and lora_a is not None:
        raise ValueError(f"{_NAME} expects lora_a or lora_rows, but got both")
    tensors = staged(_NAME, input, weights, biases, lora_rows if has_rows else lora_a, lora_b)
    return tensors, (float(as_constant("lora_scale", lora_scale)), has_rows)


def _checked(x: Tensor, *others: Any) -> Projections:
    layers, (scale, has_rows) = layers_in(others), others[-2:]
    check_layers(_NAME, x.shape, layers, has_rows)
    return Projections(layers, x.dtype, scale, has_rows)


def _forward(x: Tensor, *others: Any) -> Tensors:
    group = _checked(x, *others)
    results = [y.contiguous() for y in group.results(x)]
    return *padded(results), group.kept_rows(x), *kept_casts(x, group.layers)


def _backward(*arguments: Any) -> Tensors:
    upstream, (x, *tensors) = [dy for dy in arguments[:MAX_LAYERS] if dy is not None], arguments[MAX_LAYERS:]
    scale, has_rows, (needs_input, *needs) = arguments[-3:]
    group = Projections(layers_in(tensors), upstream[0].dtype, scale, has_rows)
    dx = group.input_gradient(upstream) if needs_input else None
    return all_gradients(dx, group.gradients(upstream, x, layers_in(needs, len(upstream))))


def _describe(x: Tensor, *others: Any) -> Problem:
    layers, _, scale, has_rows = _checked(x, *others)
    results = [TensorInfo.dense([*x.shape[:-1], layer.weight.shape[0]], x.dtype) for layer in layers]
    outputs = (
        dict(zip_longest(_RESULTS, results)) | {"rows": rows_layout(x, layers)} | cast_layouts(x, layers)
    )
    return problem_of(
        {"x": x, **dict(zip(NAMES, others, strict=False))}, outputs, scale=scale, has_rows=has_rows
    )


def _describe_backward(*arguments: Any) -> Problem:
    *tensors, scale, has_rows, needs = arguments
    inputs = dict(zip([*(f"d{name}" for name in _RESULTS), *_SAVED], tensors, strict=True))
    dy, shape = inputs["dy0"], inputs["weight0"].shape
    outputs = gradient_layouts([*dy.shape[:-1], shape[1]], dy.dtype, tuple(map(inputs.get, NAMES)), needs)
    return problem_of(inputs, outputs, scale=scale, has_rows=has_rows)


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    (x, *others), (rows, *casts), (_, has_rows) = tensors, outputs[MAX_LAYERS:], options
    needs_input, *needs_others = needs = wanted(tensors, needs)
    reads_input = any(
        layer.weight or (not has_rows and (layer.lora_a or layer.lora_b)) for layer in layers_in(needs_others)
    )
    saved = x if reads_input else None, *others, rows, *(casts if needs_input else padded([]))
    return saved, (*options, needs)


linears = define(
    OpSpec(
        name=_NAME,
        reference=_linears,
        arguments=_arguments,
        forward=Stage(
            schema=f"(Tensor input, {LAYERS_SCHEMA}, float scale, bool has_rows) "
            f"-> {results_schema(1, 2 * MAX_LAYERS)}",
            reference=_forward,
            describe=_describe,
        ),
        backward=Backward(
            schema=f"(Tensor dy0, Tensor? dy1, Tensor? dy2, Tensor? input, {LAYERS_SCHEMA}, Tensor? rows, "
            f"{CASTS_SCHEMA}, float scale, bool has_rows, bool[] needs) "
            f"-> {results_schema(0, 1 + len(NAMES))}",
            reference=_backward,
            describe=_describe_backward,
            save=_save,
        ),
        results=MAX_LAYERS,
        present=lambda results, options: tuple([y for y in results if y is not None]),
        constants=("lora_scale",),
        kernels=kernel_family(_NAME, chained="kernport.kernels.linears.linears:Linears"),
        samples=samples.LINEARS,
        error_samples=samples.LINEARS_ERRORS,
        benchmarks=[Benchmark(shape=(8192, 4096)), Benchmark(shape=(8192, 4096), variant={"rank": 16})],
        small_shape=(8, 256),
        example=samples.linears_example,
    )
)
