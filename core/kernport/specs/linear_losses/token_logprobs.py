"""token_logprobs.

The upstream gradient differs from token to token, so no gradient can be computed early. The forward saves
`stats`, a float32 [tokens, 6] of token_stats.py, and the head's output for as many of the first classes as
the option `held_bytes` allows. The backward recomputes the others.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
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
from kernport.specs.common import NOT_FLOATING, as_matrix, dense_like, is_floating
from kernport.specs.cross_entropy.problems import target_check
from kernport.specs.linear_losses import heads, samples, token_stats
from kernport.specs.linear_losses.heads import Head
from kernport.specs.linear_losses.ignored import find_kept
from kernport.specs.linear_losses.token_stats import TokenStats
from kernport.specs.linear_losses.transforms import Transform, checked_transform
from kernport.specs.precision import lowered
from kernport.specs.validity import VALID

MAX_HELD_BYTES = 2**32

_NAME = "token_logprobs"
_TENSORS_SCHEMA = "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target"
_SETTINGS_SCHEMA = "int ignore_index, float logit_scale, float softcap, float temperature, SymInt[] shard"
_HELD_MULTIPLE = 64
"""Of classes, which aligns the rows for the fastest GEMM kernels."""
# With fewer classes than a step, the GEMMs would be bound by the traffic of the float32 input gradient.
_CHUNK_LOGITS, _CHUNK_STEP, _MAX_STEPS = 2**26, 4096, 8


class TokenLogprobs(NamedTuple):
    """Each has the target's shape, or is None if it was not asked for."""

    logprobs: Tensor
    entropy: Any = None
    top1: Any = None
    mean_logit: Any = None


class Settings(NamedTuple):
    """The options that both stages begin with."""

    ignore_index: int
    logit_scale: float
    softcap: float
    temperature: float
    shard: Sequence[int]
    """(first class, vocabulary size), or empty if the weight has the whole vocabulary."""

    @property
    def transform(self) -> Transform:
        return Transform(self.logit_scale, self.softcap, self.temperature)

    def classes(self, weight: Tensor) -> Sequence[int]:
        return self.shard or (0, weight.shape[0])

    def scalars(self, weight: Tensor) -> dict[str, Any]:
        first_class, n_classes = self.classes(weight)
        own = {"ignore_index": self.ignore_index, "first_class": first_class, "n_classes": n_classes}
        return own | self.transform.scalars()


def _token_logprobs(
    input: Tensor, linear_weight: Tensor, target: Tensor,
    *, linear_bias: Tensor | None = None, temperature: float = 1.0, logit_scale: float = 1.0,
    softcap: float | None = None, ignore_index: int = -100,
    entropy: bool = False, top1: bool = False, mean_logit: bool = False,
    low_memory: bool = False, max_targets: int | None = None,
) -> TokenLogprobs:  # fmt: skip
    """Each target's log-probability under `linear(input, linear_weight, linear_bias)`, in float32.

    The logits are multiplied by `logit_scale`, soft-capped, and divided by `temperature`. The named tuple has
    `logprobs`, and where asked each token's `entropy`, whether its target is the `top1` class, and its
    `mean_logit`. An ignored token gives 0. `low_memory` and `max_targets` are as in `linear_cross_entropy`.
    """
    transform = checked_transform(_NAME, logit_scale, softcap, temperature)
    check_call(input, linear_weight, linear_bias, target)
    counted = target != ignore_index
    raw = F.linear(input.where(counted[..., None], 0), linear_weight, linear_bias)
    logits = transform.apply(raw)
    log_probs = logits.log_softmax(-1)
    logprobs = -F.nll_loss(
        as_matrix(log_probs), target.long().flatten(), ignore_index=ignore_index, reduction="none"
    )
    logprobs = logprobs.view(target.shape).where(counted, 0)
    return TokenLogprobs(
        logprobs,
        -(log_probs.exp() * log_probs.clamp(min=-1e30)).sum(-1).where(counted, -0.0) if entropy else None,
        (raw.argmax(-1) == target) & counted & ~logprobs.isnan() if top1 else None,
        logits.mean(-1).where(counted, 0) if mean_logit else None,
    )


def check_call(input: Tensor, linear_weight: Tensor, bias: Tensor | None, target: Any) -> None:
    heads.check_head(_NAME, input, linear_weight, bias)
    if not (isinstance(target, Tensor) and target.dtype in (torch.int64, torch.int32)):
        found = target.dtype if isinstance(target, Tensor) else type(target).__name__
        raise TypeError(f"{_NAME} expects target to be an int64 or int32 tensor, but got {found}")
    heads.check_target(_NAME, input, target)


def _arguments(
    input: Tensor, linear_weight: Tensor, target: Tensor,
    *, linear_bias: Tensor | None = None, temperature: float = 1.0, logit_scale: float = 1.0,
    softcap: float | None = None, ignore_index: int = -100,
    entropy: bool = False, top1: bool = False, mean_logit: bool = False,
    low_memory: bool = False, max_targets: int | None = None,
) -> tuple[Tensors, Options] | str:  # fmt: skip
    if not (is_floating(input, linear_weight) and isinstance(target, Tensor)):
        return NOT_FLOATING
    transform = checked_transform(_NAME, logit_scale, softcap, temperature)
    head = lowered(input, linear_weight, linear_bias)
    keeps = wants_gradient(*head)
    held_bytes = MAX_HELD_BYTES if keeps and not low_memory else 0
    asked = bool(entropy), bool(top1), bool(mean_logit)
    return (*head, target), (operator.index(ignore_index), *transform, (), keeps, held_bytes, asked)


def present(results: Tensors, options: Options) -> TokenLogprobs:
    """The kernels are bound by memory, so they compute all results."""
    logprobs, *others = results
    return TokenLogprobs(
        logprobs, *[each if is_asked else None for each, is_asked in zip(others, options[-1], strict=True)]
    )


def _chunk_classes(input: Tensor) -> int:
    """No config changes it, because the backward must recompute the forward's very logits."""
    steps = _CHUNK_LOGITS // (_CHUNK_STEP * max(1, heads.count_tokens(input)))
    return _CHUNK_STEP * min(max(steps, 1), _MAX_STEPS)


def _held_classes(input: Tensor, weight: Tensor, held_bytes: int) -> int:
    aligned, chunk = weight.shape[0] // _HELD_MULTIPLE * _HELD_MULTIPLE, _chunk_classes(input)
    most = held_bytes // max(1, heads.count_tokens(input) * input.dtype.itemsize)
    return aligned if aligned <= most else most // chunk * chunk


def _chunked(problem: Problem, input: Tensor) -> Problem:
    return replace(problem, sizes={**problem.sizes, "chunk": _chunk_classes(input)})


def _raw_logits(x: Tensor, w: Tensor, bias: Tensor | None, counted: Tensor) -> tuple[Head, Tensor]:
    head = Head(x.where(counted[..., None], 0), w, bias)
    return head, F.linear(*head)


def _forward(x: Tensor, w: Tensor, bias: Tensor | None, target: Tensor, *options: Any) -> Tensors:
    *leading, keeps, held_bytes, _asked = options
    settings = Settings(*leading)
    check_call(x, w, bias, target)
    (first_class, n_classes), counted = settings.classes(w), target != settings.ignore_index
    if not target.is_meta:  # for PyTorch's own error on a target out of range
        F.nll_loss(
            x.new_zeros(()).expand(target.numel(), n_classes),
            target.long().flatten(),
            ignore_index=settings.ignore_index,
            reduction="none",  # a mean would copy the expanded input
        )
    _, raw = _raw_logits(x, w, bias, counted)
    stats = token_stats.row_stats(raw, target, settings.transform, first_class)
    held = as_matrix(raw.detach())[:, : _held_classes(x, w, held_bytes)]
    return (
        *(each.contiguous() for each in token_stats.results(stats, counted, n_classes, settings.transform)),
        as_matrix(torch.stack([*stats], -1).detach().float()) if keeps else None,
        held.contiguous() if held.shape[1] else None,
        target.new_ones((), dtype=torch.int32),
    )


def _backward(
    d_logprobs: Tensor, d_entropy: Tensor, d_top1: Tensor | None, d_mean: Tensor,
    x: Tensor, w: Tensor, bias: Tensor | None, target: Tensor, stats: Tensor, logits: Tensor | None,
    *options: Any,
) -> Tensors:  # fmt: skip
    *leading, needs, _overwrite = options
    settings = Settings(*leading)
    counted = target != settings.ignore_index
    head, raw = _raw_logits(x, w, bias, counted)
    if settings.shard:
        rows = TokenStats(*stats.view(*target.shape, -1).unbind(-1))
    else:  # anew, for a second derivative
        rows = token_stats.row_stats(raw, target, settings.transform)
    dlogits = token_stats.logit_gradient(
        (d_logprobs, d_entropy, d_mean), raw, target, rows, settings.transform, *settings.classes(w)
    )
    return heads.head_gradients(dlogits.where(counted[..., None], 0), head, needs)


def _describe(x: Tensor, w: Tensor, bias: Tensor | None, target: Tensor, *options: Any) -> Problem:
    *leading, keeps, held_bytes, _asked = options
    settings = Settings(*leading)
    check_call(x, w, bias, target)
    inputs, tokens = {"x": x, "w": w, "bias": bias, "target": target}, target.numel()
    per_token = TensorInfo.dense(target.shape, torch.float32)
    held = _held_classes(x, w, held_bytes)
    outputs = {
        "logprobs": per_token,
        "entropy": per_token,
        "top1": TensorInfo.dense(target.shape, torch.bool),
        "mean_logit": per_token,
        "stats": TensorInfo.dense([tokens, len(TokenStats._fields)], torch.float32) if keeps else None,
        "logits": TensorInfo.dense([tokens, held], x.dtype) if held else None,
        "valid": VALID,
    }
    scalars = settings.scalars(w)
    verify = target_check(inputs, scalars["n_classes"], settings.ignore_index, valid_position=-1)
    return _chunked(heads.head_problem(inputs, outputs, scalars=scalars, verify=verify), x)


def _describe_backward(
    d_logprobs: Tensor, d_entropy: Tensor, d_top1: Tensor | None, d_mean: Tensor,
    x: Tensor, w: Tensor, bias: Tensor | None, target: Tensor, stats: Tensor, logits: Tensor | None,
    *options: Any,
) -> Problem:  # fmt: skip
    *leading, needs, overwrite = options
    upstream = {"dlogprobs": d_logprobs, "dentropy": d_entropy, "dtop1": None, "dmean_logit": d_mean}
    head = {"x": x, "w": w, "bias": bias}
    problem = heads.head_problem(
        upstream | head | {"target": target, "stats": stats, "logits": logits},
        {f"d{name}": dense_like(head[name], needed) for name, needed in zip(head, needs, strict=True)},
        scalars=Settings(*leading).scalars(w) | {"OVERWRITE": overwrite},
    )
    return _chunked(problem, x)


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    *settings, _keeps, _held_bytes, _asked = options
    *_results, stats, logits, _valid = outputs
    return (*tensors, stats, logits), (*settings, tuple(needs[: len(Head._fields)]), True)


def _skipping_ignored(
    spec: OpSpec[..., Any], function: Callable[..., TokenLogprobs]
) -> Callable[..., TokenLogprobs]:
    @wraps(function)
    def token_logprobs(input: Tensor, linear_weight: Tensor, target: Tensor, **options: Any) -> TokenLogprobs:
        kept = find_kept(
            input, linear_weight, target, options.get("ignore_index", -100), options.get("max_targets")
        )
        if kept is None:
            return function(input, linear_weight, target, **options)
        results = function(kept.gather(input), linear_weight, kept.gather(target), **options)
        return TokenLogprobs._make([None if each is None else kept.scatter(each) for each in results])

    return token_logprobs


token_logprobs = define(
    OpSpec(
        name=_NAME,
        reference=_token_logprobs,
        arguments=_arguments,
        forward=Stage(
            schema=f"({_TENSORS_SCHEMA}, {_SETTINGS_SCHEMA}, bool keeps, int held_bytes, bool[] asked) "
            "-> (Tensor, Tensor, Tensor, Tensor, Tensor?, Tensor?, Tensor)",
            reference=_forward,
            describe=_describe,
        ),
        backward=Backward(
            schema="(Tensor dlogprobs, Tensor dentropy, Tensor? dtop1, Tensor dmean_logit, "
            f"{_TENSORS_SCHEMA}, Tensor stats, Tensor? logits, {_SETTINGS_SCHEMA}, bool[] needs, "
            "bool overwrite) -> (Tensor?, Tensor?, Tensor?)",
            reference=_backward,
            describe=_describe_backward,
            save=_save,
            overwrites=True,
        ),
        results=4,
        present=present,
        wrap=_skipping_ignored,
        kernels=[
            *kernel_family(
                _NAME, stages="forward", chunked="kernport.kernels.linear_losses.token_logprobs:Forward"
            ),
            *kernel_family(
                _NAME, stages="backward", chunked="kernport.kernels.linear_losses.token_logprobs:Backward"
            ),
        ],
        samples=samples.LOGPROB_SAMPLES,
        error_samples=samples.LOGPROB_ERROR_SAMPLES,
        benchmarks=[
            Benchmark(shape=(8192, 2048), variant={"classes": 151936, "entropy": True}),
            Benchmark(shape=(8192, 2048), variant={"classes": 151936, "entropy": True, "low_memory": True}),
        ],
        example=heads.example_call,
    )
)
