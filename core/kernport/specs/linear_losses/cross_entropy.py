"""linear_cross_entropy. Its forward saves what cross_entropy's does, and what heads.py describes."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernport.dispatch.interception import has_subclass, wants_gradient
from kernport.records import Backward, Benchmark, OpSpec, Options, Problem, Stage, Tensors, kernel_family
from kernport.specs.catalog import define
from kernport.specs.common import NOT_FLOATING, as_matrix, is_autocast, is_floating
from kernport.specs.cross_entropy import formulas, problems
from kernport.specs.cross_entropy.problems import SETTINGS_SCHEMA, split_settings
from kernport.specs.linear_losses import heads, samples
from kernport.specs.linear_losses.heads import NO_EARLY_GRADIENTS, EarlyGradients, Head
from kernport.specs.linear_losses.ignored import find_kept
from kernport.specs.precision import lowered

_NAME = "linear_cross_entropy"
_TENSORS_SCHEMA = "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, Tensor? weight"
_EXTRAS = "logits", "CASTS_WEIGHT"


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
    max_targets: int | None = None,
) -> Tensor:
    """`cross_entropy` of `linear(input, linear_weight, linear_bias)`, without holding all the logits.

    `input` is [..., hidden], with a target for each token. `low_memory` holds far fewer logits still, and
    computes them twice. So does any value of PyTorch's `options`. Ignored tokens cost no matmul;
    `max_targets`, a bound on the number of the others, saves the wait for that count.
    """
    if is_floating(linear_weight) and linear_weight.dim() > 2:  # PyTorch's K-dimensional form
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
        heads.check_target(_NAME, input, target)
    losses = loss(logits.flatten(0, -2), target.flatten(0, input.dim() - 2))
    return losses.view(input.shape[:-1]) if reduction == "none" else losses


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
    max_targets: int | None = None,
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
    x, bias = lowered(input, linear_bias)
    head = x, linear_weight, bias
    # Early gradients need one scale for all tokens. A weighted mean and its z-loss would have two.
    has_one_scale = reduction == "sum" or (reduction == "mean" and (weight is None or not z_loss))
    is_frugal = low_memory or options is not None
    early = heads.NOT_EARLY if is_frugal else heads.choose_early(Head(*head), has_one_scale=has_one_scale)
    if heads.casts_weight(x, linear_weight) and not is_autocast(linear_weight):
        return "the input and the weight have different dtypes"
    if not (early[1] and heads.casts_weight(x, linear_weight)) or has_subclass((*head, target)):
        head = x, *lowered(linear_weight), bias
    dtype = heads.result_dtype(input, dtype)
    return (*head, target.long(), weight), (*settings, dtype, wants_gradient(*head), early)


def _check(
    input: Tensor, linear_weight: Tensor, bias: Tensor | None, target: Tensor, weight: Tensor | None
) -> None:
    heads.check_head(_NAME, input, linear_weight, bias, heads.casts_weight(input, linear_weight))
    heads.check_target(_NAME, input, target)
    if weight is not None and weight.shape != linear_weight.shape[:1]:
        raise RuntimeError(
            f"{_NAME} expects [{linear_weight.shape[0]}] class weights, but got {list(weight.shape)}"
        )


def _forward(
    input: Tensor, linear_weight: Tensor, bias: Tensor | None, target: Tensor, weight: Tensor | None,
    reduction: str, ignore_index: int, smoothing: float, softcap: float, z_loss: float,
    dtype: torch.dtype, keeps: bool, early: Sequence[bool],
) -> Tensors:  # fmt: skip
    _check(input, linear_weight, bias, target, weight)
    logits = as_matrix(F.linear(input, heads.as_operand(input, linear_weight), bias))
    flat_target = target.flatten()
    loss, stats, totals, valid = formulas.forward_reference(
        logits, flat_target, weight, reduction, ignore_index, smoothing, softcap, z_loss, dtype, keeps
    )
    gradients = NO_EARLY_GRADIENTS
    if any(early[:3]):
        dlogits = formulas.logit_gradient(
            logits.new_ones(()), logits.detach(), flat_target, weight,
            "sum", ignore_index, smoothing, softcap, z_loss,
        )  # fmt: skip
        gradients = heads.early_reference(dlogits, input.detach(), linear_weight.detach(), early)
    loss = loss.view(target.shape).clone() if reduction == "none" else loss
    return loss, stats, totals, valid, *gradients, heads.held_reference(logits, early)


def _backward(
    upstream: Tensor, input: Tensor, linear_weight: Tensor, bias: Tensor | None, target: Tensor,
    weight: Tensor | None, stats: Tensor | None, totals: Tensor, logits: Tensor | None,
    early_dx: Tensor | None, early_dw: Tensor | None, early_dbias: Tensor | None, tail: Tensor | None,
    *options: Any,
) -> Tensors:  # fmt: skip
    settings, (shard, needs, _overwrite) = split_settings(options)
    head, early = Head(input, linear_weight, bias), EarlyGradients(early_dx, early_dw, early_dbias, tail)
    if heads.covers(early, *needs) and not torch.is_grad_enabled():
        weight_sum, _ = formulas.mean_divisors(totals) if settings.reduction == "mean" else (1, 1)
        dx, dw, dbias = heads.scale_early_gradients(upstream / weight_sum, early, head, needs)
        is_ignored = target[..., None] == settings.ignore_index
        return None if dx is None else dx.masked_fill(is_ignored, 0), dw, dbias
    logits = F.linear(input, heads.as_operand(input, linear_weight), bias)
    dlogits = formulas.logit_gradient(
        upstream, logits, target, weight, *settings, formulas.shard_of(shard, stats, totals)
    )
    return heads.head_gradients(dlogits, head, needs)


def _describe(
    x: Tensor, w: Tensor, bias: Tensor | None, target: Tensor, weight: Tensor | None, *options: Any
) -> Problem:
    settings, (dtype, keeps, early) = split_settings(options)
    _check(x, w, bias, target, weight)
    inputs = {"x": x, "w": w, "bias": bias, "target": target, "weight": weight}
    outputs = problems.forward_outputs(target, settings.reduction, dtype, keeps)
    return heads.head_problem(
        inputs,
        outputs | heads.early_outputs(x, w, early) | {"logits": heads.held_logits(x, w, early)},
        _EXTRAS,
        scalars=problems.scalars_of(settings) | {"CASTS_WEIGHT": heads.casts_weight(x, w)},
        verify=problems.target_check(inputs, w.shape[0], settings.ignore_index),
    )


def _describe_backward(
    upstream: Tensor, x: Tensor, w: Tensor, bias: Tensor | None, target: Tensor,
    weight: Tensor | None, stats: Tensor | None, totals: Tensor, logits: Tensor | None,
    early_dx: Tensor | None, early_dw: Tensor | None, early_dbias: Tensor | None, tail: Tensor | None,
    *options: Any,
) -> Problem | str:  # fmt: skip
    settings, (shard, needs, overwrite) = split_settings(options)
    inputs = {"x": x, "w": w, "bias": bias, "target": target, "weight": weight}
    saved = inputs | {"stats": stats, "totals": totals, "logits": logits}
    early = EarlyGradients(early_dx, early_dw, early_dbias, tail)
    scalars = problems.backward_scalars(settings, shard, w.shape[0]) | {
        "CASTS_WEIGHT": heads.casts_weight(x, w)
    }
    return heads.head_backward_problem(
        {"upstream": upstream}, saved, early, needs, overwrite, scalars, _EXTRAS
    )


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    *settings, _dtype, _keeps, _early = options
    _loss, stats, totals, _valid, *gradients, logits = outputs
    needs_dx, needs_dw, needs_dbias, *_ = needs
    early = EarlyGradients(*gradients)
    if not heads.covers(early, needs_dx, needs_dw, needs_dbias):
        early = NO_EARLY_GRADIENTS
    return (*tensors, stats, totals, logits, *early), (*settings, (), (needs_dx, needs_dw, needs_dbias), True)


def _skipping_ignored(spec: OpSpec[..., Any], function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(function)
    def linear_cross_entropy(input: Tensor, linear_weight: Tensor, target: Tensor, **options: Any) -> Tensor:
        ignore_index = options.get("ignore_index")
        kept = find_kept(
            input,
            linear_weight,
            target,
            -100 if ignore_index is None else ignore_index,
            options.get("max_targets"),
        )
        if kept is None:
            return function(input, linear_weight, target, **options)
        loss = function(kept.gather(input), linear_weight, kept.gather(target), **options)
        return kept.scatter(loss) if loss.dim() else loss

    return linear_cross_entropy


linear_cross_entropy = define(
    OpSpec(
        name=_NAME,
        reference=_linear_cross_entropy,
        arguments=_arguments,
        forward=Stage(
            schema=f"({_TENSORS_SCHEMA}, {SETTINGS_SCHEMA}, ScalarType dtype, bool keeps, bool[] early) "
            "-> (Tensor, Tensor?, Tensor, Tensor, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
            reference=_forward,
            describe=_describe,
        ),
        backward=Backward(
            schema=f"(Tensor upstream, {_TENSORS_SCHEMA}, Tensor? stats, Tensor totals, Tensor? logits, "
            f"{heads.EARLY_SCHEMA}, {SETTINGS_SCHEMA}, SymInt[] shard, bool[] needs, bool overwrite) "
            "-> (Tensor?, Tensor?, Tensor?)",
            reference=_backward,
            describe=_describe_backward,
            save=_save,
            overwrites=True,
        ),
        results=1,
        wrap=_skipping_ignored,
        constants=("weight",),
        kernels=[
            *kernel_family(
                _NAME, stages="forward", chunked="kernport.kernels.linear_losses.cross_entropy:Chunked"
            ),
            *kernel_family(
                _NAME,
                stages="backward",
                scaled="kernport.kernels.linear_losses.scaled:Scaled",
                held="kernport.kernels.linear_losses.cross_entropy:Held",
                recomputed="kernport.kernels.linear_losses.cross_entropy:Recomputed",
            ),
        ],
        samples=samples.CROSS_ENTROPY_SAMPLES,
        error_samples=samples.CROSS_ENTROPY_ERROR_SAMPLES,
        benchmarks=[
            Benchmark(shape=(8192, 4096), variant={"classes": 128256}),
            Benchmark(shape=(8192, 4096), variant={"classes": 128256, "low_memory": True}),
        ],
        example=heads.example_call,
    )
)
