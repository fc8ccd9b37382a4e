"""cross_entropy.

The forward hands its backward the inputs and two float32 tensors. `stats` is [rows, 4]: the largest capped
logit, the logarithm of the sum of exp(logit - largest), the total weight of the row's smoothed target, and
the target's capped logit. `totals` is the sum of the counted targets' weights, and their count. Ignored rows'
`stats` mean nothing.

A backward may get the logits of only one shard of the classes. Its kernel's scalars `first_class` and
`n_classes` then say which of how many, and `target`, `weight`, `stats` and `totals` are those of the whole.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kernport.ops.catalog import define
from kernport.ops.common import (
    ATEN_REDUCTIONS,
    NOT_FLOATING,
    NOTHING_KEPT,
    check_result_dtype,
    is_floating,
    loss_dtype,
    wants_gradient,
    widened,
)
from kernport.ops.rows import ordered_problem
from kernport.ops.samples import class_losses as samples
from kernport.ops.validity import VALID, is_invalid
from kernport.records import (
    AtenOp,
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

SETTINGS_SCHEMA = "str reduction, int ignore_index, float smoothing, float softcap, float z_loss"
"""The options that every stage begins with. A `softcap` of 0 is none."""


class _Shard(NamedTuple):
    first_class: int
    n_classes: int
    stats: Tensor
    totals: Tensor


def plain_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    softcap: float | None = None,
    z_loss: float = 0.0,
    dtype: torch.dtype | None = None,
    overwrite_input: bool = False,
) -> Tensor:
    """As `torch.nn.functional.cross_entropy`. Half-precision logits may have float32 class weights.

    `softcap` first turns the logits into `softcap * tanh(logits / softcap)`. `z_loss` adds that multiple of
    each counted row's squared logsumexp, reduced without the class weights. `dtype` is the loss's, whatever
    autocast says. With `overwrite_input`, the backward may write the gradient over the logits.
    """
    if softcap is not None and not softcap > 0:
        raise ValueError(f"softcap must be positive or None, but got {softcap}")
    if dtype is not None:
        check_result_dtype(dtype)
        input = input.to(torch.promote_types(input.dtype, dtype))
    if is_floating(input) and (dtype or softcap or z_loss or getattr(weight, "dtype", None) == torch.float32):
        dtype, input = dtype or loss_dtype(input, input), _capped(widened(input), softcap)
        if weight is not None and is_floating(weight):
            weight = weight.to(input.dtype)
        target = target.to(input.dtype) if is_floating(target) else target
    if size_average is not None or reduce is not None:
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce)
    loss = F.cross_entropy(
        input, target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )
    if z_loss:
        squares = input.logsumexp(class_dim(input)).square()
        counted = (
            torch.ones_like(squares, dtype=torch.bool) if is_floating(target) else target != ignore_index
        )
        squares = squares.where(counted.view(squares.shape), 0)
        if reduction != "none":
            squares = squares.sum() / (counted.sum() if reduction == "mean" else 1)
        loss = loss + z_loss * squares
    return loss.to(dtype) if dtype else loss


def _capped(logits: Tensor, softcap: float | None) -> Tensor:
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def class_dim(input: Tensor) -> int:
    return 1 if input.dim() > 1 else 0


def settings_of(
    target: Any,
    weight: Any,
    reduction: str,
    ignore_index: int,
    smoothing: float,
    softcap: float | None,
    z_loss: float,
) -> Options | str:
    """The options of `SETTINGS_SCHEMA`, or why no kernel has these."""
    if not isinstance(target, Tensor) or target.dtype not in (torch.int64, torch.uint8):
        return "the target holds no class indices"
    if weight is not None and (not is_floating(weight) or wants_gradient(weight)):
        return "the class weights are no floating-point constants"
    if (
        reduction not in ("none", "mean", "sum")
        or not 0 <= smoothing <= 1
        or (softcap is not None and not softcap > 0)
    ):
        return "reduction, label_smoothing or softcap is out of range"
    if not isinstance(ignore_index, int):
        return "ignore_index is no int"
    return reduction, ignore_index, float(smoothing), float(softcap or 0), float(z_loss)


def scalars_of(
    reduction: str, ignore_index: int, smoothing: float, softcap: float, z_loss: float
) -> dict[str, Any]:
    return {
        "REDUCTION": reduction,
        "ignore_index": ignore_index,
        "smoothing": float(smoothing),
        "softcap": float(softcap),
        "z_loss": float(z_loss),
    }


def backward_scalars(settings: Sequence[Any], shard: Sequence[int], width: int) -> dict[str, Any]:
    """`shard` is the first class and the count of all, or empty where the call has them all."""
    first_class, n_classes = shard or (0, width)
    return scalars_of(*settings) | {"first_class": first_class, "n_classes": n_classes}


def _arguments(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    softcap: float | None = None,
    z_loss: float = 0.0,
    dtype: torch.dtype | None = None,
    overwrite_input: bool = False,
) -> tuple[Tensors, Options] | str:
    if not is_floating(input):
        return NOT_FLOATING
    if size_average is not None or reduce is not None:
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce)
    settings = settings_of(target, weight, reduction, ignore_index, label_smoothing, softcap, z_loss)
    if isinstance(settings, str):
        return settings
    if input.dim() == 1 and target.shape == (1,):
        target = target[0]
    dtype = loss_dtype(input, input) if dtype is None else check_result_dtype(dtype)
    return (input, target.long(), weight), (*settings, dtype, wants_gradient(input), bool(overwrite_input))


def _from_aten(
    input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1, ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> dict[str, Any]:  # fmt: skip
    named = {"input": input, "target": target, "weight": weight, "ignore_index": ignore_index}
    return named | {"reduction": ATEN_REDUCTIONS.get(reduction), "label_smoothing": label_smoothing}


def _smoothed_targets(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float,
    shard: _Shard | None = None,
) -> Tensor:  # fmt: skip
    """For logits with the classes last: each class's weight in the row's loss, 0 in an ignored row."""
    first, n_classes = shard[:2] if shard else (0, logits.shape[-1])
    classes = first + torch.arange(logits.shape[-1], device=logits.device)
    shares = (classes == target[..., None]).to(logits.dtype) * (1 - smoothing) + smoothing / n_classes
    return (shares if weight is None else shares * weight[classes]).where(
        target[..., None] != ignore_index, 0
    )


def _totals(logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    counted = target != ignore_index
    weights = counted if weight is None else weight[target.where(counted, 0).flatten()] * counted.flatten()
    return torch.stack([weights.sum(dtype=logits.dtype), counted.sum(dtype=logits.dtype)])


def _shapes_agree(input: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    dim = class_dim(input)
    if input.dim() == 0 or target.shape != input.shape[:dim] + input.shape[dim + 1 :]:
        return False
    return weight is None or weight.shape == (input.shape[dim],)


def forward_reference(
    input: Tensor, target: Tensor, weight: Tensor | None, reduction: str, ignore_index: int,
    smoothing: float, softcap: float, z_loss: float, dtype: torch.dtype, keeps: bool, overwrite: bool = False,
) -> Tensors:  # fmt: skip
    if input.is_meta and _shapes_agree(input, target, weight):
        # Under tracing, PyTorch's decomposition of nll_loss fails inside another op's Meta kernel.
        loss = input.new_empty(target.shape if reduction == "none" else (), dtype=dtype)
    else:
        loss = plain_cross_entropy(
            input, target, weight, None, ignore_index, None, reduction, smoothing,
            softcap=softcap or None, z_loss=z_loss, dtype=None if dtype == input.dtype else dtype,
        )  # fmt: skip
    logits, stats = input.detach().movedim(class_dim(input), -1), None
    if keeps:
        logits = _capped(widened(logits), softcap)
        mass = _smoothed_targets(logits, target, weight, ignore_index, smoothing).sum(-1)
        peak = picked = mass
        if logits.shape[-1]:
            peak = logits.amax(-1)
            picked = logits.gather(-1, target.where(target != ignore_index, 0)[..., None]).squeeze(-1)
        stats = torch.stack([peak, (logits - peak[..., None]).logsumexp(-1), mass, picked], -1)
        stats = stats.float().view(-1, 4)
    totals = _totals(widened(logits.new_empty(0)), target, weight, ignore_index).float()
    return loss.contiguous(), stats, totals, target.new_ones((), dtype=torch.int32)


def logit_gradient(
    upstream: Tensor, logits: Tensor, target: Tensor, weight: Tensor | None,
    reduction: str, ignore_index: int, smoothing: float, softcap: float, z_loss: float,
    shard: _Shard | None = None,
) -> Tensor:  # fmt: skip
    """For logits with the classes last. It is float32 or wider."""
    logits = _capped(widened(logits), softcap)
    scale = z_scale = upstream.to(logits.dtype)[..., None]
    if reduction == "mean":
        totals = shard.totals if shard else _totals(logits, target, weight, ignore_index)
        totals = totals.where(totals[1] > 0, 1)
        scale, z_scale = scale / totals[0], scale / totals[1]
    shares = _smoothed_targets(logits, target, weight, ignore_index, smoothing, shard)
    if shard:
        peak, log_total, mass, _ = shard.stats.view(*target.shape, 4).split(1, -1)
        probabilities, log_sum = (logits - peak - log_total).exp(), peak + log_total
    else:
        probabilities, mass = logits.softmax(-1), shares.sum(-1, keepdim=True)
        log_sum = logits.logsumexp(-1, keepdim=True) if z_loss else mass
    factor = scale * mass + z_scale * 2 * z_loss * log_sum if z_loss else scale * mass
    gradient: Tensor = probabilities * factor - scale * shares
    if softcap:
        gradient = gradient * (1 - (logits / softcap).square())
    return gradient.where(target[..., None] != ignore_index, 0)


def shard_of(shard: Sequence[int], stats: Tensor | None, totals: Tensor) -> _Shard | None:
    return _Shard(shard[0], shard[1], stats, totals) if shard and stats is not None else None


def _backward(
    upstream: Tensor, input: Tensor, target: Tensor, weight: Tensor | None, stats: Tensor | None,
    totals: Tensor, *options: Any,
) -> Tensor:  # fmt: skip
    *settings, shard, classes_last, _ = options
    dim, settings = class_dim(input), [*settings, shard_of(shard, stats, totals)]
    gradient = logit_gradient(upstream, input.movedim(dim, -1), target, weight, *settings).to(input.dtype)
    return gradient.contiguous().movedim(-1, dim) if classes_last else gradient.movedim(-1, dim).contiguous()


def forward_outputs(target: Tensor, reduction: str, dtype: torch.dtype, keeps: bool) -> dict[str, Any]:
    return {
        "loss": TensorInfo.dense(target.shape if reduction == "none" else (), dtype),
        "stats": TensorInfo.dense([target.numel(), 4], torch.float32) if keeps else None,
        "totals": TensorInfo.dense([2], torch.float32),
        "valid": VALID,
    }


def verify_targets(
    position: int, n_classes: int, ignore_index: int, inputs: Tensors, outputs: Tensors
) -> None:
    """Fails as PyTorch does: at once on the CPU, and without waiting on a device that can assert."""
    target, valid = inputs[position], outputs[3]
    if is_invalid(valid, "cross entropy: a target is out of bounds"):
        stray = target[((target < 0) | (target >= n_classes)) & (target != ignore_index)]
        raise IndexError(f"Target {int(stray[0])} is out of bounds.")


def _describe(input: Tensor, target: Tensor, weight: Tensor | None, *options: Any) -> Problem | str:
    *settings, dtype, keeps, _ = options
    dim = class_dim(input)
    takes_dtype = weight is None or weight.dtype in (input.dtype, torch.float32) or dtype != input.dtype
    if not (takes_dtype and _shapes_agree(input, target, weight)):
        forward_reference(input, target, weight, *options)  # raises PyTorch's own error
        return "the target or the class weights have an unusual shape or dtype"
    return ordered_problem(
        {"x": input, "target": target, "weight": weight},
        forward_outputs(target, settings[0], dtype, keeps),
        by_rows=("x",),
        dim=dim,
        scalars=scalars_of(*settings),
        verify=partial(verify_targets, 1, input.shape[dim], settings[1]),
    )


def _describe_backward(
    upstream: Tensor, input: Tensor, target: Tensor, weight: Tensor | None, stats: Tensor | None,
    totals: Tensor, *options: Any,
) -> Problem | str:  # fmt: skip
    if stats is None:
        return NOTHING_KEPT
    *settings, shard, classes_last, overwrite = options
    dim, order = class_dim(input), list(range(input.dim()))
    if classes_last:
        order.append(order.pop(dim))
    describe = partial(
        ordered_problem,
        {
            "upstream": upstream,
            "x": input,
            "target": target,
            "weight": weight,
            "stats": stats,
            "totals": totals,
        },
        by_rows=("x", "dx"),
        dim=dim,
        scalars=backward_scalars(settings, shard, input.shape[dim]),
    )
    problem = describe({"dx": TensorInfo.dense(input.shape, input.dtype, order)})
    if overwrite and "x" not in problem.copied and _has_no_shared_elements(input):
        return describe({"dx": TensorInfo.of(input)}, reused={"dx": "x"})
    return problem


def _has_no_shared_elements(tensor: Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return False
        reach += stride * (size - 1)
    return True


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    input = tensors[0]
    # The gradient of transposed logits is transposed too, so that their producer gets a contiguous one.
    classes_last = bool(input.dim() > 2 and input.stride(1) == 1 and not input.is_contiguous())
    return (*tensors, *outputs[1:3]), (*options[:5], (), classes_last, options[-1])


def _example(logits: Tensor, dim: int) -> Tensors:
    """The classes are the last dim."""
    target = torch.randint(logits.shape[-1], logits.shape[:-1], device=logits.device)
    return logits.movedim(-1, 1) if logits.dim() > 2 else logits, target


cross_entropy = define(
    OpSpec(
        name="cross_entropy",
        reference=plain_cross_entropy,
        arguments=_arguments,
        forward=Stage(
            schema=f"(Tensor input, Tensor target, Tensor? weight, {SETTINGS_SCHEMA}, ScalarType dtype, "
            "bool keeps, bool overwrite) -> (Tensor, Tensor?, Tensor, Tensor)",
            reference=forward_reference,
            describe=_describe,
        ),
        backward=Backward(
            schema="(Tensor upstream, Tensor input, Tensor target, Tensor? weight, Tensor? stats, "
            f"Tensor totals, {SETTINGS_SCHEMA}, SymInt[] shard, bool classes_last, bool overwrite) -> Tensor",
            reference=_backward,
            describe=_describe_backward,
            save=_save,
            overwrites=True,
        ),
        results=1,
        constants=("weight",),
        kernels=kernel_family(["cross_entropy"], streamed="kernport.kernels.class_losses.streamed:Streamed"),
        aten=[AtenOp(name="cross_entropy_loss", arguments=_from_aten)],
        samples=samples.SAMPLES,
        error_samples=samples.ERROR_SAMPLES,
        benchmarks=[Benchmark(shape=(8192, 32000)), Benchmark(shape=(4096, 128256))],
        traffic=lambda logits, *others: (logits.nbytes, 2 * logits.nbytes),
        example=_example,
    )
)
