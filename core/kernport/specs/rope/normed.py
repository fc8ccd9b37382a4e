"""rms_norm_rope: a QK norm and the rotation after it. The backward recomputes the norm's statistics."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kernport.dispatch.interception import wants_gradient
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
    as_constant,
    as_gradient_of,
    as_matrix,
    check_floating,
    dense_like,
    is_floating,
    widened,
)
from kernport.specs.rope import samples
from kernport.specs.rope.problems import (
    check_tables,
    check_tensors,
    example,
    heads_layout,
    is_token_major,
    rotated_halves,
    strided_layouts,
    with_layout,
)

_NAME = "rms_norm_rope"
_ARGUMENTS = "Tensor input, Tensor weight, Tensor cos, Tensor sin, float eps, float offset, bool by_token"


def _rms_norm_rope(
    input: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> Tensor:
    """`rms_norm` of each head of the queries or the keys, and then `rope`, with one rounding.

    `input` is [batch, heads, tokens, head size], and the result has its dtype. `weight` is [head size].
    """
    return _forward(input, weight, cos, sin, eps, weight_offset, is_token_major(input))


def _check(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> None:
    check_tensors(_NAME, x, x, cos, sin)
    check_floating(_NAME, weight=weight)
    if x.shape[-1] % 2 or weight.shape != x.shape[-1:]:
        raise RuntimeError(
            f"{_NAME} expects an even head size and a weight of that size, "
            f"but got {x.shape[-1]} and {list(weight.shape)}"
        )
    check_tables(_NAME, x, cos, cos.shape[-1:] == x.shape[-1:], x.shape[-1])


def _arguments(
    input: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> tuple[Tensors, Options] | str:
    if not is_floating(input, weight, cos, sin):
        return NOT_FLOATING
    if wants_gradient(cos, sin):
        return "cos or sin requires a gradient"
    numbers = float(as_constant("eps", eps)), float(as_constant("weight_offset", weight_offset))
    return (input, weight, cos, sin), (*numbers, is_token_major(input))


def _standardized(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rstd = torch.rsqrt(widened(x).square().mean(-1, keepdim=True) + eps)
    return x * rstd, rstd


def _forward(
    x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float, offset: float, by_token: bool
) -> Tensor:
    _check(x, weight, cos, sin)
    normed = _standardized(x, eps)[0] * (widened(weight) + offset)
    return with_layout(rotated_halves(normed, cos, sin).to(x.dtype), by_token)


def _backward(
    upstream: Tensor, x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float, offset: float,
    by_token: bool, needs_weight: bool,
) -> Tensors:  # fmt: skip
    x_hat, rstd = _standardized(x, eps)
    dy = rotated_halves(widened(upstream), cos, -sin.roll(sin.shape[-1] // 2, -1))
    wdy = dy * (widened(weight) + offset)
    dx = rstd * (wdy - x_hat * (wdy * x_hat).mean(-1, keepdim=True))
    dweight = as_gradient_of(weight, as_matrix(dy * x_hat).sum(0)) if needs_weight else None
    return with_layout(dx.to(x.dtype), by_token), dweight


def _problem(
    heads: dict[str, Tensor], weight: Tensor, cos: Tensor, sin: Tensor, eps: float, offset: float,
    outputs: dict[str, TensorInfo | None],
) -> Problem:  # fmt: skip
    (batch, n_heads, tokens, size), (infos, copied) = heads["x"].shape, strided_layouts(heads, cos, sin)
    is_dense, tables = weight.is_contiguous(), {name: infos.pop(name) for name in ("cos", "sin")}
    weights = replace(TensorInfo.of(weight), strides=(1,)) if is_dense else dense_like(weight)
    return Problem(
        sizes={"batch": batch, "heads": n_heads, "tokens": tokens, "half": size // 2},
        tensors={**infos, "weight": weights, **tables, **outputs},
        outputs=tuple(outputs.values()),
        copied=copied if is_dense else (*copied, "weight"),
        scalars={"eps": eps, "offset": offset},
    )


def _describe(
    x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float, offset: float, by_token: bool
) -> Problem:
    _check(x, weight, cos, sin)
    return _problem({"x": x}, weight, cos, sin, eps, offset, {"y": heads_layout(x, by_token)})


def _describe_backward(
    upstream: Tensor, x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float, offset: float,
    by_token: bool, needs_weight: bool,
) -> Problem:  # fmt: skip
    outputs = {"dx": heads_layout(x, by_token), "dweight": dense_like(weight, needs_weight)}
    return _problem({"dy": upstream, "x": x}, weight, cos, sin, eps, offset, outputs)


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    return tensors, (*options, bool(needs[1]))


def _example(tensor: Tensor, dim: int) -> Tensors:
    q, _, cos, sin = example(tensor, dim)
    return q, another_like(tensor, tensor.shape[-1]), cos, sin


rms_norm_rope = define(
    OpSpec(
        name=_NAME,
        reference=_rms_norm_rope,
        arguments=_arguments,
        forward=Stage(schema=f"({_ARGUMENTS}) -> Tensor", reference=_forward, describe=_describe),
        backward=Backward(
            schema=f"(Tensor upstream, {_ARGUMENTS}, bool needs_weight) -> (Tensor, Tensor?)",
            reference=_backward,
            describe=_describe_backward,
            save=_save,
        ),
        constants=("cos", "sin"),
        kernels=kernel_family(_NAME, heads="kernport.kernels.rope.normed:Normed"),
        samples=samples.NORMED_SAMPLES,
        error_samples=samples.NORMED_ERROR_SAMPLES,
        benchmarks=[Benchmark(shape=(4, 4096, 32, 128))],
        small_shape=(1, 8, 8, 128),
        traffic=lambda x, weight, cos, *others: (2 * (x.nbytes + cos.nbytes), 3 * x.nbytes + 2 * cos.nbytes),
        example=_example,
    )
)
