"""rope. The forward saves `cos` and `sin` for the backward, which is the transposed rotation."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from kernport.records import (
    Backward,
    Benchmark,
    OpSpec,
    Options,
    Problem,
    Stage,
    Tensors,
    kernel_family,
)
from kernport.specs.catalog import define
from kernport.specs.rope import samples
from kernport.specs.rope.problems import (
    check_tables,
    check_tensors,
    example,
    rope_problem,
    rotated_halves,
    staged,
    traffic,
    with_layout,
)

_SCHEMA = "(Tensor q, Tensor k, Tensor cos, Tensor sin, bool q_by_token, bool k_by_token) -> (Tensor, Tensor)"


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotary position embedding, as transformers' `apply_rotary_pos_emb`: the halves of a head pair up.

    `q` and `k` are [batch, heads, tokens, head size], each with its own heads, and keep their dtypes.
    `cos` and `sin` are [batch, tokens, head size], or have a batch of 1, or none.
    """
    _check(q, k, cos, sin)
    return rotated_halves(q, cos, sin), rotated_halves(k, cos, sin)


def _check(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
    check_tensors("rope", q, k, cos, sin)
    if q.shape[-1] % 2:
        raise RuntimeError(f"rope expects an even head size, but got {q.shape[-1]}")
    check_tables("rope", q, cos, cos.shape[-1:] == q.shape[-1:], q.shape[-1])


def _stage(
    transposed: bool, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_by_token: bool, k_by_token: bool
) -> tuple[Tensor, Tensor]:
    if transposed:
        sin = -sin.roll(sin.shape[-1] // 2, -1)
    q, k = _rope(q, k, cos, sin)
    return with_layout(q, q_by_token), with_layout(k, k_by_token)


def _describe(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_by_token: bool, k_by_token: bool) -> Problem:
    _check(q, k, cos, sin)
    layouts = dict.fromkeys(("READS", "WRITES", "TABLES"), "halves")
    return rope_problem(q, k, cos, sin, q_by_token, k_by_token, q.shape[-1] // 2, layouts)


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    _, _, cos, sin = tensors
    return (cos, sin), options


rope = define(
    OpSpec(
        name="rope",
        reference=_rope,
        arguments=staged,
        forward=Stage(schema=_SCHEMA, reference=partial(_stage, False), describe=_describe),
        backward=Backward(schema=_SCHEMA, reference=partial(_stage, True), describe=_describe, save=_save),
        constants=("cos", "sin"),
        kernels=kernel_family("rope", blocks="kernport.kernels.rope.blocks:Rotary"),
        samples=samples.SAMPLES,
        error_samples=samples.ERROR_SAMPLES,
        benchmarks=[Benchmark(shape=(4, 4096, 32, 128))],
        small_shape=(1, 8, 8, 128),
        traffic=traffic,
        example=example,
    )
)
