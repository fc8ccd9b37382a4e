"""rotary_embedding: RoPE's other forms. It is an op of its own, because a plugin's `rope` kernel knows none.

The forward saves `cos` and `sin` for the backward, which is the transposed rotation.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from kernport.errors import unknown_name
from kernport.records import Backward, Benchmark, OpSpec, Options, Problem, Stage, Tensors, kernel_family
from kernport.specs.catalog import define
from kernport.specs.rope import samples
from kernport.specs.rope.problems import (
    check_tables,
    check_tensors,
    example,
    is_token_major,
    rope_problem,
    staged,
    traffic,
    with_layout,
)

_NAME = "rotary_embedding"
_SCHEMA = (
    "(Tensor q, Tensor? k, Tensor cos, Tensor sin, bool q_by_token, bool k_by_token, "
    "str pairs, bool per_pair, bool contiguous) -> (Tensor, Tensor?)"
)
_LAYOUTS = {
    "halves": ("halves", "halves"),
    "interleaved": ("interleaved", "interleaved"),
    "deinterleaved": ("interleaved", "halves"),
}
"""Where a pair's elements lie in the input, and in the result."""


def _rotary_embedding(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, *,
    pairs: str = "halves", per_pair: bool = False, contiguous: bool = False,
) -> tuple[Tensor, ...]:  # fmt: skip
    """As `rope`, for the start of each head that `cos` and `sin` cover. The rest is copied.

    `pairs` is "halves" of that part, "interleaved" neighbours, or "deinterleaved": neighbours, which the
    result has in its halves. The tables have an entry for each element of the result, or with `per_pair` for
    each pair. The results keep their inputs' order of dims, unless `contiguous`. For a `k` of None,
    the tuple has only q.
    """
    _count_pairs(q, k, cos, sin, pairs, per_pair)
    by_token = is_token_major(q), k is not None and is_token_major(k)
    return _present(_stage(False, q, k, cos, sin, *by_token, pairs, per_pair, contiguous), ())


def _present(results: Tensors, options: Options) -> Tensors:
    return results[:1] if results[1] is None else results


def _count_pairs(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, pairs: str, per_pair: bool) -> int:
    if pairs not in _LAYOUTS:
        raise unknown_name("pairs", pairs, _LAYOUTS)
    check_tensors(_NAME, q, q if k is None else k, cos, sin)
    width = cos.shape[-1] if cos.dim() else 0
    rotated, limit = (2 * width, q.shape[-1] // 2) if per_pair else (width, q.shape[-1])
    fits = 0 < width <= limit and rotated % 2 == 0
    check_tables(
        _NAME, q, cos, fits, "at most half the head size" if per_pair else "even and at most the head size"
    )
    return rotated // 2


def _arguments(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, *,
    pairs: str = "halves", per_pair: bool = False, contiguous: bool = False,
) -> tuple[Tensors, Options] | str:  # fmt: skip
    found = staged(q, k, cos, sin)
    return (
        found if isinstance(found, str) else (found[0], (*found[1], pairs, bool(per_pair), bool(contiguous)))
    )


def _layouts(transposed: bool, pairs: str, per_pair: bool) -> dict[str, str]:
    input, result = _LAYOUTS[pairs]
    reads, writes = (result, input) if transposed else (input, result)
    return {"READS": reads, "WRITES": writes, "TABLES": "per_pair" if per_pair else result}


def _split(x: Tensor, layout: str) -> Sequence[Tensor]:
    if layout == "per_pair":
        return x, x
    return x.chunk(2, -1) if layout == "halves" else (x[..., 0::2], x[..., 1::2])


def _stage(
    transposed: bool, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor,
    q_by_token: bool, k_by_token: bool, pairs: str, per_pair: bool, contiguous: bool,
) -> Tensors:  # fmt: skip
    size = 2 * _count_pairs(q, k, cos, sin, pairs, per_pair)
    reads, writes, tables = _layouts(transposed, pairs, per_pair).values()
    (cos1, cos2), (sin1, sin2) = _split(cos.unsqueeze(-3), tables), _split(sin.unsqueeze(-3), tables)
    if transposed:
        sin1, sin2 = -sin2, -sin1

    def rotated(x: Tensor, by_token: bool) -> Tensor:
        x1, x2 = _split(x[..., :size], reads)
        both = torch.stack([x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2], -2 if writes == "halves" else -1)
        result = torch.cat([both.flatten(-2).to(x.dtype), x[..., size:]], -1)
        return with_layout(result, by_token and not contiguous)

    return rotated(q, q_by_token), None if k is None else rotated(k, k_by_token)


def _describe(
    transposed: bool, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor,
    q_by_token: bool, k_by_token: bool, pairs: str, per_pair: bool, contiguous: bool,
) -> Problem:  # fmt: skip
    count = _count_pairs(q, k, cos, sin, pairs, per_pair)
    by_token = q_by_token and not contiguous, k_by_token and not contiguous
    return rope_problem(q, k, cos, sin, *by_token, count, _layouts(transposed, pairs, per_pair))


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    _, _, cos, sin = tensors
    return (cos, sin), (*options[:-1], False)  # a gradient has its input's layout


rotary_embedding = define(
    OpSpec(
        name=_NAME,
        reference=_rotary_embedding,
        arguments=_arguments,
        forward=Stage(schema=_SCHEMA, reference=partial(_stage, False), describe=partial(_describe, False)),
        backward=Backward(
            schema=_SCHEMA, reference=partial(_stage, True), describe=partial(_describe, True), save=_save
        ),
        present=_present,
        constants=("cos", "sin"),
        kernels=kernel_family(_NAME, blocks="kernport.kernels.rope.blocks:Rotary"),
        samples=samples.ROTARY_SAMPLES,
        error_samples=samples.ROTARY_ERROR_SAMPLES,
        benchmarks=[
            Benchmark(shape=(4, 4096, 32, 128), variant={"width": 64, "pairs": "interleaved"}),
            Benchmark(shape=(4, 4096, 16, 256), variant={"width": 64}),
        ],
        small_shape=(1, 8, 8, 128),
        traffic=traffic,
        example=example,
    )
)
