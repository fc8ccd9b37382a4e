"""The out-of-place forms of `Tensor.uniform_`, `normal_`, `exponential_`, `bernoulli_` and `random_`.

Each forward can also write over its input, which only the lowerings of those in-place ops ask for.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ParamSpec

import torch
from torch import Generator, Tensor

from kernport.records import (
    FLOAT_DTYPES,
    Benchmark,
    OpSpec,
    Problem,
    Stage,
    TensorInfo,
    Tensors,
    kernel_family,
)
from kernport.specs.catalog import define
from kernport.specs.common import as_constant
from kernport.specs.random import distributions, lowerings, samples
from kernport.specs.random.layouts import drawing_problem, in_order, memory_order
from kernport.specs.random.seeds import draw_seed, why_not_drawn
from kernport.specs.validity import VALID, is_invalid
from kernport.specs.walks import IRREGULAR, REAL_DTYPES, SQUARE, Staged, as_integer

P = ParamSpec("P")


def _uniform(
    input: Tensor, low: float = 0.0, high: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """`torch.empty_like(input).uniform_(low, high)`. The values lie in [low, high) after rounding too."""
    return torch.empty_like(input).uniform_(low, high, generator=generator)


def _normal(
    input: Tensor, *, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """`torch.empty_like(input).normal_(mean, std)`."""
    return torch.empty_like(input).normal_(mean, std, generator=generator)


def _exponential(input: Tensor, lambd: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """`torch.empty_like(input).exponential_(lambd)`."""
    return torch.empty_like(input).exponential_(lambd, generator=generator)


def _bernoulli(
    input: Tensor, p: Tensor | float | None = None, *, generator: Generator | None = None
) -> Tensor:
    """`torch.empty_like(input).bernoulli_(p)`. Without `p`, the input holds the probabilities."""
    p = input if p is None else p
    return torch.empty_like(input).bernoulli_(p.detach() if isinstance(p, Tensor) else p, generator=generator)


def _random(
    input: Tensor, low: int = 0, high: int | None = None, *, generator: Generator | None = None
) -> Tensor:
    """`torch.empty_like(input).random_(low, high)`: integers in [low, high), or up to the dtype's largest."""
    return torch.empty_like(input).random_(low, high, generator=generator)


def _staged(input: Tensor, generator: Any, *options: Any, operands: Tensors = ()) -> Staged:
    input = input.detach() if input.requires_grad else input
    return (input, *operands, draw_seed(input.device, generator)), (*options, False)


def _why_not(op: str, input: Any, dtypes: tuple[torch.dtype, ...], *numbers: Any) -> str | None:
    are_numbers = all(isinstance(number, (int, float)) for number in numbers)
    return why_not_drawn(op, input, dtypes) if are_numbers else IRREGULAR


def _uniform_arguments(input: Any, low: Any = 0.0, high: Any = 1.0, *, generator: Any = None) -> Staged:
    low, high = as_constant("low", low), as_constant("high", high)
    if reason := _why_not("uniform", input, FLOAT_DTYPES, low, high):
        return reason
    limit = torch.finfo(input.dtype).max
    if not (-limit <= low <= high <= limit and high - low <= limit):
        return IRREGULAR
    return _staged(input, generator, 1.0 * low, 1.0 * high)


def _normal_arguments(input: Any, *, mean: Any = 0.0, std: Any = 1.0, generator: Any = None) -> Staged:
    mean, std = as_constant("mean", mean), as_constant("std", std)
    if reason := _why_not("normal", input, FLOAT_DTYPES, mean, std):
        return reason
    return _staged(input, generator, 1.0 * mean, 1.0 * std) if std >= 0 else IRREGULAR


def _exponential_arguments(input: Any, lambd: Any = 1.0, *, generator: Any = None) -> Staged:
    lambd = as_constant("lambd", lambd)
    if reason := _why_not("exponential", input, FLOAT_DTYPES, lambd):
        return reason
    return _staged(input, generator, 1.0 * lambd) if lambd > 0 else IRREGULAR


def _bernoulli_arguments(input: Any, p: Any = None, *, generator: Any = None) -> Staged:
    p = input if p is None else p
    if not isinstance(p, Tensor):
        if reason := _why_not("bernoulli", input, REAL_DTYPES, p):
            return reason
        return _staged(input, generator, 1.0 * p, operands=(None,)) if 0 <= p <= 1 else IRREGULAR
    if reason := _why_not("bernoulli", input, REAL_DTYPES) or _why_not("bernoulli", p, FLOAT_DTYPES):
        return reason
    chances = p.detach().to(input.device).expand(input.shape)
    return _staged(input, generator, 0.0, operands=(chances,))


def _random_arguments(input: Any, low: Any = 0, high: Any = None, *, generator: Any = None) -> Staged:
    if reason := _why_not("random", input, REAL_DTYPES):
        return reason
    dtype = input.dtype
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        least, most, end = max(info.min, -(2**63)), min(info.max, 2**63 - 1), int(2 / info.eps) + 1
    else:
        least, most = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        end = int(most) + 1
    low, high = as_integer(low), end if high is None else as_integer(high)
    if low is None or high is None or not least <= low <= high - 1 <= most:
        return IRREGULAR
    return _staged(input, generator, low, high - 1)


def _forward(values: Callable[..., Tensor], input: Tensor, *arguments: Any) -> Tensor:
    *arguments, in_place = arguments  # type: ignore[assignment]
    draws = input.new_empty(input.numel()) if input.is_meta else values(input, *arguments).to(input.dtype)
    result = in_order(draws, input.shape, memory_order(input))
    return input.copy_(result) if in_place else result


def _describe(
    scalars: Callable[..., dict[str, Any]], x: Tensor, seed: Tensor, *options: Any, **operands: Tensor | None
) -> Problem | str:
    *parameters, in_place = options
    order = memory_order(x)
    y = TensorInfo.of(x) if in_place else TensorInfo.dense(x.shape, x.dtype, order)
    outputs: dict[str, TensorInfo | None] = {"y": y}
    if "p" in operands:
        outputs["valid"] = None if operands["p"] is None else VALID
    problem = drawing_problem({**operands, "seed": seed}, outputs, order, scalars(x.dtype, *parameters))
    if isinstance(problem, str):
        return problem
    # No kernel reads the input, so it stays out of the walk and is never copied.
    tensors = {"x": TensorInfo.of(x), **problem.tensors}
    return replace(problem, tensors=tensors, reused={"y": "x"} if in_place else {})


def _bernoulli_forward(
    input: Tensor, chances: Tensor | None, *arguments: Any
) -> tuple[Tensor, Tensor | None]:
    valid = None if chances is None else input.new_ones((), dtype=VALID.dtype)
    return _forward(distributions.bernoulli_values, input, chances, *arguments), valid


def _describe_bernoulli(x: Tensor, p: Tensor | None, seed: Tensor, *options: Any) -> Problem | str:
    problem = _describe(distributions.bernoulli_scalars, x, seed, *options, p=p)
    return problem if isinstance(problem, str) or p is None else replace(problem, verify=_verify_chances)


def _verify_chances(inputs: Tensors, outputs: Tensors) -> None:
    if is_invalid(outputs[1], distributions.BAD_PROBABILITY):
        raise RuntimeError(distributions.BAD_PROBABILITY)


def _stage(parameters: str, values: Callable[..., Tensor], scalars: Callable[..., dict[str, Any]]) -> Stage:
    return Stage(
        schema=f"(Tensor input, Tensor seed, {parameters}, bool in_place) -> Tensor",
        reference=partial(_forward, values),
        describe=partial(_describe, scalars),
    )


def _fill(
    name: str, reference: Callable[P, Tensor], dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES, **fields: Any
) -> Callable[P, Tensor]:
    kernels = kernel_family(
        name, stages="forward", dtypes=dtypes, philox="kernport.kernels.random.fills:Fill"
    )
    benchmarks = [Benchmark(shape=SQUARE), Benchmark(shape=SQUARE, dtype=torch.float32)]
    return define(
        OpSpec(
            name=name,
            reference=reference,
            is_random=True,
            kernels=kernels,
            lowerings=lowerings.OF_FILLS[name],
            samples=samples.FILLS[name],
            error_samples=samples.FILL_ERRORS[name],
            benchmarks=benchmarks,
            traffic=lambda input, *_: (input.nbytes, 0),
            **fields,
        )
    )


uniform = _fill(
    "uniform",
    _uniform,
    arguments=_uniform_arguments,
    forward=_stage("float low, float high", distributions.uniform_values, distributions.uniform_scalars),
)
normal = _fill(
    "normal",
    _normal,
    arguments=_normal_arguments,
    forward=_stage("float mean, float std", distributions.normal_values, distributions.normal_scalars),
)
exponential = _fill(
    "exponential",
    _exponential,
    arguments=_exponential_arguments,
    forward=_stage("float lambd", distributions.exponential_values, distributions.exponential_scalars),
)
bernoulli = _fill(
    "bernoulli",
    _bernoulli,
    REAL_DTYPES,
    arguments=_bernoulli_arguments,
    forward=Stage(
        schema="(Tensor input, Tensor? chances, Tensor seed, float p, bool in_place) -> (Tensor, Tensor?)",
        reference=_bernoulli_forward,
        describe=_describe_bernoulli,
    ),
    results=1,
    example=lambda tensor, dim: (tensor, 0.9),
)
random = _fill(
    "random",
    _random,
    REAL_DTYPES,
    arguments=_random_arguments,
    forward=_stage("int low, int last", distributions.random_values, distributions.random_scalars),
    example=lambda tensor, dim: (tensor, 0, 100),
)
