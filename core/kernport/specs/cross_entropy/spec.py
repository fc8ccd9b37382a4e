"""cross_entropy's spec."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernport.dispatch.interception import wants_gradient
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
from kernport.specs.catalog import define
from kernport.specs.common import (
    ATEN_REDUCTIONS,
    NOT_FLOATING,
    NOTHING_KEPT,
    check_result_dtype,
    is_floating,
    loss_dtype,
    settled,
)
from kernport.specs.cross_entropy import samples
from kernport.specs.cross_entropy.formulas import (
    class_dim,
    forward_reference,
    logit_gradient,
    plain_cross_entropy,
    shapes_agree,
    shard_of,
)
from kernport.specs.cross_entropy.problems import (
    SETTINGS_SCHEMA,
    backward_scalars,
    forward_outputs,
    scalars_of,
    settings_of,
    split_settings,
    target_check,
)
from kernport.specs.rows import ordered_problem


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


def _backward(
    upstream: Tensor, input: Tensor, target: Tensor, weight: Tensor | None, stats: Tensor | None,
    totals: Tensor, *options: Any,
) -> Tensor:  # fmt: skip
    settings, (shard, classes_last, _overwrite) = split_settings(options)
    dim = class_dim(input)
    gradient = logit_gradient(
        upstream, input.movedim(dim, -1), target, weight, *settings, shard_of(shard, stats, totals)
    ).to(input.dtype)
    return gradient.contiguous().movedim(-1, dim) if classes_last else gradient.movedim(-1, dim).contiguous()


def _describe(input: Tensor, target: Tensor, weight: Tensor | None, *options: Any) -> Problem | str:
    settings, (dtype, keeps, _overwrite) = split_settings(options)
    dim = class_dim(input)
    takes_dtype = weight is None or weight.dtype in (input.dtype, torch.float32) or dtype != input.dtype
    if not (takes_dtype and shapes_agree(input, target, weight)):
        forward_reference(input, target, weight, *options)  # raises PyTorch's own error
        return "the target or the class weights have an unusual shape or dtype"
    inputs = {"x": input, "target": target, "weight": weight}
    return ordered_problem(
        inputs,
        forward_outputs(target, settings.reduction, dtype, keeps),
        by_rows=("x",),
        dim=dim,
        scalars=scalars_of(settings),
        verify=target_check(inputs, input.shape[dim], settings.ignore_index),
    )


def _describe_backward(
    upstream: Tensor, input: Tensor, target: Tensor, weight: Tensor | None, stats: Tensor | None,
    totals: Tensor, *options: Any,
) -> Problem | str:  # fmt: skip
    if stats is None:
        return NOTHING_KEPT
    settings, (shard, classes_last, overwrite) = split_settings(options)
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
    if overwrite and "x" not in problem.copied and _is_non_overlapping(input):
        return describe({"dx": TensorInfo.of(input)}, reused={"dx": "x"})
    return problem


def _is_non_overlapping(tensor: Tensor) -> bool:
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < extent:
            return False
        extent += stride * (size - 1)
    return True


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    input, target, weight = tensors
    *settings, _dtype, _keeps, overwrite = options
    _loss, stats, totals, _valid = outputs
    # The gradient of transposed logits is transposed too, so that their producer gets a contiguous one.
    classes_last = settled(input.dim() > 2 and input.stride(1) == 1 and not input.is_contiguous())
    return (input, target, weight, stats, totals), (*settings, (), classes_last, overwrite)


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
        kernels=kernel_family("cross_entropy", streamed="kernport.kernels.cross_entropy.streamed:Streamed"),
        aten=[AtenOp(name="cross_entropy_loss", arguments=_from_aten)],
        samples=samples.SAMPLES,
        error_samples=samples.ERROR_SAMPLES,
        benchmarks=[Benchmark(shape=(8192, 32000)), Benchmark(shape=(4096, 128256))],
        traffic=lambda logits, *others: (logits.nbytes, 2 * logits.nbytes),
        example=_example,
    )
)
