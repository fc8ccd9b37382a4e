"""linear_cross_entropy. Its forward hands on what cross_entropy's does, and heads.py's early gradients."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernport.records import Backward, Benchmark, OpSpec, Options, Problem, Stage, Tensors, kernel_family
from kernport.specs.catalog import define
from kernport.specs.common import (
    NOT_FLOATING,
    as_matrix,
    check_result_dtype,
    is_floating,
    loss_dtype,
    wants_gradient,
)
from kernport.specs.cross_entropy import formulas, problems
from kernport.specs.cross_entropy.problems import SETTINGS_SCHEMA
from kernport.specs.linear_losses import heads, samples

_NAME = "linear_cross_entropy"
_TENSORS_SCHEMA = "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, Tensor? weight"


def _linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    dtype: torch.dtype | None = None,
    low_memory: bool = False,
) -> Tensor:
    """`cross_entropy` of `linear(input, linear_weight, linear_bias)`, without holding all the logits.

    `input` is [..., hidden], with a target for each token. `low_memory` holds far fewer logits still, and
    computes them twice. So does any value of PyTorch's `options`.
    """
    if is_floating(linear_weight) and linear_weight.dim() > 2:  # PyTorch's form with further dims of classes
        if input.dim() == 1:
            raise RuntimeError(
                f"{_NAME} expects a batch of inputs for a linear weight of {linear_weight.dim()} dims"
            )
        bias = None if linear_bias is None else linear_bias.flatten()
        logits = F.linear(input, linear_weight.flatten(0, -2), bias).unflatten(-1, linear_weight.shape[:-1])
    else:
        heads.check_head(_NAME, input, linear_weight, linear_bias)
        logits = F.linear(input, linear_weight, linear_bias)
    if is_floating(target) and ignore_index is not None:
        raise RuntimeError("ignore_index cannot be specified when target contains probabilities")
    loss = partial(
        formulas.plain_cross_entropy, weight=weight, reduction=reduction, label_smoothing=label_smoothing,
        ignore_index=-100 if ignore_index is None else ignore_index, softcap=softcap, z_loss=z_loss,
        dtype=dtype,
    )  # fmt: skip
    if input.dim() <= 2 or linear_weight.dim() > 2:
        return loss(logits, target)
    if not is_floating(target):
        _check_target(input, target)
    losses = loss(logits.flatten(0, -2), target.flatten(0, input.dim() - 2))
    return losses.view(input.shape[:-1]) if reduction == "none" else losses


def _check_target(input: Tensor, target: Tensor) -> None:
    if target.shape != input.shape[:-1]:
        # PyTorch's types: a wrong batch size is a ValueError.
        error = ValueError if target.dim() == input.dim() - 1 else RuntimeError
        raise error(
            f"{_NAME} expects one target a token, {list(input.shape[:-1])}, but got {list(target.shape)}"
        )


def _arguments(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    dtype: torch.dtype | None = None,
    low_memory: bool = False,
) -> tuple[Tensors, Options] | str:
    if not is_floating(input, linear_weight):
        return NOT_FLOATING
    ignore_index = -100 if ignore_index is None else ignore_index
    settings = problems.settings_of(target, weight, reduction, ignore_index, label_smoothing, softcap, z_loss)
    if isinstance(settings, str):
        return settings
    if linear_weight.dim() > 2:
        return "the linear weight has further dims of classes"
    if input.dim() == 1 and target.shape == (1,):
        target = target[0]
    head = heads.autocast_head(input, linear_weight, linear_bias)
    # Early gradients need one scale for all tokens. A weighted mean and its z-loss would have two.
    has_one_scale = reduction == "sum" or (reduction == "mean" and (weight is None or not z_loss))
    early = heads.choose_early(*head) if has_one_scale and not low_memory and options is None else heads.LATE
    dtype = loss_dtype(input, input) if dtype is None else check_result_dtype(dtype)
    return (*head, target.long(), weight), (*settings, dtype, wants_gradient(*head), early)


def _check(
    input: Tensor, linear_weight: Tensor, bias: Tensor | None, target: Tensor, weight: Tensor | None
) -> None:
    heads.check_head(_NAME, input, linear_weight, bias)
    _check_target(input, target)
    if weight is not None and weight.shape != linear_weight.shape[:1]:
        raise RuntimeError(
            f"{_NAME} expects [{linear_weight.shape[0]}] class weights, but got {list(weight.shape)}"
        )


def _forward(
    input: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    *options: Any,
) -> Tensors:
    settings, early = options[:5], options[-1]
    _check(input, linear_weight, bias, target, weight)
    logits, target_rows = as_matrix(F.linear(input, linear_weight, bias)), target.flatten()
    loss, *kept = formulas.forward_reference(logits, target_rows, weight, *options[:-1])
    gradients: Tensors = (None,) * 4
    if any(early):
        ones = logits.new_ones(())
        gradient = formulas.logit_gradient(ones, logits.detach(), target_rows, weight, "sum", *settings[1:])
        gradients = heads.early_reference(gradient, input.detach(), linear_weight.detach(), early)
    return loss.view(target.shape).clone() if settings[0] == "none" else loss, *kept, *gradients


def _backward(
    upstream: Tensor, input: Tensor, linear_weight: Tensor, bias: Tensor | None, target: Tensor,
    weight: Tensor | None, stats: Tensor | None, totals: Tensor, *rest: Any,
) -> Tensors:  # fmt: skip
    early, (*settings, shard, needs, _), head = rest[:4], rest[4:], (input, linear_weight, bias)
    if heads.can_finish(early, needs) and not torch.is_grad_enabled():
        divisor = totals[0].where(totals[1] > 0, 1) if settings[0] == "mean" else 1
        dx, *others = heads.finished_reference(upstream / divisor, early, head, needs)
        return None if dx is None else dx.masked_fill(target[..., None] == settings[1], 0), *others
    settings.append(formulas.shard_of(shard, stats, totals))
    gradient = formulas.logit_gradient(upstream, F.linear(*head), target, weight, *settings)
    return heads.head_gradients(gradient, head, needs)


def _describe(
    input: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    *options: Any,
) -> Problem:
    *settings, dtype, keeps, early = options
    _check(input, linear_weight, bias, target, weight)
    return heads.head_problem(
        {"x": input, "w": linear_weight, "bias": bias, "target": target, "weight": weight},
        problems.forward_outputs(target, settings[0], dtype, keeps)
        | heads.early_outputs(input, linear_weight, early),
        scalars=problems.scalars_of(*settings),
        verify=partial(problems.verify_targets, 3, linear_weight.shape[0], settings[1]),
    )


def _describe_backward(upstream: Tensor, *rest: Any) -> Problem | str:
    saved, early, (*settings, shard, needs, overwrite) = rest[:7], rest[7:11], rest[11:]
    inputs = dict(zip(("x", "w", "bias", "target", "weight", "stats", "totals"), saved, strict=True))
    scalars = problems.backward_scalars(settings, shard, inputs["w"].shape[0])
    return heads.head_backward_problem(upstream, inputs, early, needs, overwrite, scalars)


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    early = outputs[4:] if heads.can_finish(outputs[4:7], needs) else (None,) * 4
    return (*tensors, *outputs[1:3], *early), (*options[:5], (), tuple(needs[:3]), True)


def _example(hidden: Tensor, dim: int, classes: int = 32000, **keywords: Any) -> Tensors:
    target = torch.randint(classes, hidden.shape[:-1], device=hidden.device)
    return hidden, heads.example_head(hidden, classes), target, keywords


linear_cross_entropy = define(
    OpSpec(
        name=_NAME,
        reference=_linear_cross_entropy,
        arguments=_arguments,
        forward=Stage(
            schema=f"({_TENSORS_SCHEMA}, {SETTINGS_SCHEMA}, ScalarType dtype, bool keeps, bool[] early) "
            "-> (Tensor, Tensor?, Tensor, Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
            reference=_forward,
            describe=_describe,
        ),
        backward=Backward(
            schema=f"(Tensor upstream, {_TENSORS_SCHEMA}, Tensor? stats, Tensor totals, "
            f"{heads.EARLY_SCHEMA}, {SETTINGS_SCHEMA}, SymInt[] shard, bool[] needs, bool overwrite) "
            "-> (Tensor?, Tensor?, Tensor?)",
            reference=_backward,
            describe=_describe_backward,
            save=_save,
            overwrites=True,
        ),
        results=1,
        constants=("weight",),
        kernels=[
            *kernel_family(
                _NAME, stages="forward", chunked="kernport.kernels.linear_losses.cross_entropy:Chunked"
            ),
            *kernel_family(
                _NAME,
                stages="backward",
                scaled="kernport.kernels.linear_losses.scaled:Scaled",
                recomputed="kernport.kernels.linear_losses.cross_entropy:Recomputed",
            ),
        ],
        samples=samples.CROSS_ENTROPY_SAMPLES,
        error_samples=samples.CROSS_ENTROPY_ERROR_SAMPLES,
        benchmarks=[
            Benchmark(shape=(8192, 4096), variant={"classes": 128256}),
            Benchmark(shape=(8192, 4096), variant={"classes": 128256, "low_memory": True}),
        ],
        example=_example,
    )
)
