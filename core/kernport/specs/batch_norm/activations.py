"""batch_norm and instance_norm. They share one stage, which uses given statistics or computes its own.

The forward saves the input, the weight, and the mean and biased variance that it used. Those two are float32:
[samples, channels] where instance_norm computed them, and otherwise [1, channels].
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import suggest_memory_format

from kernport.dispatch.interception import wants_gradient
from kernport.records import (
    AtenOp,
    Backward,
    Benchmark,
    Lowering,
    OpSpec,
    Options,
    Problem,
    Stage,
    TensorInfo,
    Tensors,
    kernel_family,
)
from kernport.specs.batch_norm import samples
from kernport.specs.batch_norm.problems import RUNNING, SCHEDULES, channel_problem
from kernport.specs.catalog import define
from kernport.specs.common import (
    NOT_FLOATING,
    NOTHING_KEPT,
    another_like,
    as_constant,
    dense_like,
    is_floating,
    widened,
)
from kernport.specs.lowering import run_backward, run_forward
from kernport.specs.walks import IRREGULAR, Staged, has_plain_strides, refused
from kernport.symbolic.numbers import as_float

P = ParamSpec("P")
R = TypeVar("R")

_NUMBERS = int, float


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.batch_norm`. In training it updates the running statistics in place."""
    return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.instance_norm`. With `use_input_stats` it updates any running statistics."""
    return F.instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


def _batch_norm_arguments(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Staged:
    if not is_floating(input):
        return NOT_FLOATING
    are_numbers = isinstance(momentum, _NUMBERS) and isinstance(eps, _NUMBERS)
    if input.dim() < 2:
        return "the input has no channels"
    if type(training) is not bool or not are_numbers:
        as_constant("eps", eps)  # torch 2.11 would judge a parameter's value first
        return IRREGULAR
    if wants_gradient(running_mean, running_var):
        return "the running statistics require a gradient"
    keeps = wants_gradient(input, weight, bias)
    if training:
        return (input, weight, bias, None, None, running_mean, running_var), (True, momentum, eps, keeps)
    return (input, weight, bias, running_mean, running_var, None, None), (False, 0.0, eps, keeps)


def _instance_norm_arguments(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Staged:
    return _batch_norm_arguments(
        input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
    )


def _from_aten(
    per_sample: bool, input: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any,
    training: bool, momentum: float, eps: float, cudnn_enabled: bool,
) -> dict[str, Any] | None:  # fmt: skip
    # ATen takes some calls that the function refuses.
    if not _is_plain_call(per_sample, input, training, eps):
        return None
    tensors = {"input": input, "weight": weight, "bias": bias, "running_mean": running_mean}
    flag = "use_input_stats" if per_sample else "training"
    return {**tensors, "running_var": running_var, flag: training, "momentum": momentum, "eps": eps}


def _same_strides(named: dict[str, Any]) -> bool:
    """For any other layout, PyTorch's own batch_norm kernels disagree on the output's strides."""
    x = named["input"]
    if x.is_contiguous():
        return has_plain_strides(x)
    return x.dim() in (4, 5) and has_plain_strides(x.movedim(1, -1))


def _is_plain_call(per_sample: bool, input: Tensor, training: bool, eps: float) -> bool:
    if input.dim() < 2 or not eps > 0:
        return False
    return not training or math.prod(input.shape[2:]) * (1 if per_sample else input.shape[0]) != 1


def _reduced_dims(x: Tensor, per_sample: bool) -> list[int]:
    return [*([] if per_sample else [0]), *range(2, x.dim())]


def _along_channels(values: Tensor, x: Tensor) -> Tensor:
    """Makes [channels] or [groups, channels] broadcast against x."""
    return values.reshape(*values.shape, *[1] * (x.dim() - 2))


def _input_statistics(x: Tensor, per_sample: bool) -> tuple[Tensor, Tensor]:
    """Unlike `var_mean`, this does not warn about an empty tensor."""
    dims = _reduced_dims(x, per_sample)
    mean = x.mean(dims, keepdim=True)
    return mean, (x - mean).square().mean(dims, keepdim=True)


def _format(x: Tensor, keeps_layout: bool = True) -> torch.memory_format:
    return suggest_memory_format(x) if keeps_layout else torch.contiguous_format


def _layout_like(x: Tensor, keeps_layout: bool = True) -> TensorInfo:
    if _format(x, keeps_layout) == torch.contiguous_format:
        return TensorInfo.dense(x.shape, x.dtype)
    return TensorInfo.dense(x.shape, x.dtype, [0, *range(2, x.dim()), 1])


def _forward(
    per_sample: bool, input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Any, variance: Any,
    running_mean: Tensor | None, running_var: Tensor | None,
    training: bool, momentum: float, eps: float, keeps: bool,
) -> Tensors:  # fmt: skip
    statistics: tuple[Any, Any] = (running_mean, running_var) if training else (mean, variance)
    function = _instance_norm if per_sample else _batch_norm
    output = function(input, *statistics, weight, bias, training, momentum, eps)
    output = output.contiguous(memory_format=_format(input, not per_sample))
    if not keeps or output.requires_grad:
        return output, None, None
    x = widened(input.detach())
    if training:
        return output, *(saved.flatten(1).contiguous() for saved in _input_statistics(x, per_sample))
    return output, *(saved.detach().reshape(1, x.shape[1]).to(x.dtype, copy=True) for saved in statistics)


def _backward(
    per_sample: bool, upstream: Tensor, input: Tensor, weight: Tensor | None, mean: Any, variance: Any,
    training: bool, eps: float, needs_input: bool, needs_weight: bool, bias_dtype: torch.dtype | None,
) -> Tensors:  # fmt: skip
    x, dy = widened(input), widened(upstream)
    if training:  # recomputed, so that double backward sees them
        mean, variance = _input_statistics(x, per_sample)
    else:
        mean, variance = _along_channels(mean, x), _along_channels(variance, x)
    rstd = torch.rsqrt(variance + eps)
    x_hat, dx, dweight, dbias = (x - mean) * rstd, None, None, None
    if needs_input:
        dx, dims = dy, _reduced_dims(x, per_sample)
        if training:
            dx = dy - dy.mean(dims, keepdim=True) - x_hat * (dy * x_hat).mean(dims, keepdim=True)
        dx = dx * (rstd if weight is None else rstd * _along_channels(weight, x))
        dx = dx.to(input.dtype).contiguous(memory_format=_format(input))
    if needs_weight and weight is not None:
        dweight = (dy * x_hat).sum(_reduced_dims(x, False)).to(weight.dtype)
    if bias_dtype:
        dbias = dy.sum(_reduced_dims(x, False)).to(bias_dtype)
    return dx, dweight, dbias


def _describe(per_sample: bool, input: Tensor, *others: Any) -> Problem | str:
    *vectors, training, momentum, eps, keeps = others
    named = dict(zip(("weight", "bias", "mean", "variance", *RUNNING), vectors, strict=True))
    present, running = [t for t in vectors if t is not None], [named[name] for name in RUNNING]
    statistics = running if training else [named["mean"], named["variance"]]
    is_ordinary = (
        _is_plain_call(per_sample, input, training, eps)
        and all(t.shape == input.shape[1:2] and t.dtype == present[0].dtype for t in present)
        and all(t.dtype in (input.dtype, torch.float32) for t in present)
        and sum(t is not None for t in statistics) in ((0, 2) if training else (2,))
    )
    if not is_ordinary:  # on copies: planning must not update the running statistics
        copies = [None if t is None else t.detach().clone() for t in vectors]
        return refused(_forward, per_sample, input, *copies, training, momentum, eps, False)
    if any(t is not None and t.stride(0) == 0 and len(t) > 1 for t in running):
        return "the channels' running statistics share memory"
    has_groups = per_sample and training
    saved = (
        TensorInfo.dense([input.shape[0] if has_groups else 1, input.shape[1]], torch.float32)
        if keeps
        else None
    )
    outputs = {"out": _layout_like(input, not per_sample), "first": saved, "second": saved}
    return _problem({"x": input, **named}, outputs, per_sample, training, eps, momentum)


def _describe_backward(
    per_sample: bool, upstream: Tensor, input: Tensor, weight: Tensor | None, mean: Tensor | None,
    variance: Tensor | None, training: bool, eps: float, needs_input: bool, needs_weight: bool,
    bias_dtype: torch.dtype | None,
) -> Problem | str:  # fmt: skip
    if mean is None:
        return NOTHING_KEPT
    outputs = {
        "out": _layout_like(input) if needs_input else None,
        "second": dense_like(weight, needs_weight),
        "first": TensorInfo.dense(input.shape[1:2], bias_dtype) if bias_dtype else None,
    }
    inputs = {"dy": upstream, "x": input, "weight": weight, "mean": mean, "variance": variance}
    return _problem(inputs, outputs, per_sample, training, eps)


def _problem(
    inputs: dict[str, Tensor | None], outputs: dict[str, TensorInfo | None], per_sample: bool, training: bool,
    eps: float, momentum: float = 0.0,
) -> Problem | str:  # fmt: skip
    return channel_problem(
        inputs,
        outputs,
        channel_dim=1,
        group_dim=0 if per_sample and training else None,
        CENTERS=True,
        GIVEN=not training,
        eps=as_float(eps),
        momentum=as_float(momentum),
    )


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    (input, weight, bias, *_), (training, _, eps, _) = tensors, options
    (_, mean, variance, *_), (needs_input, needs_weight, needs_bias, *_) = outputs, needs
    bias_dtype = bias.dtype if needs_bias else None
    return (input, weight, mean, variance), (training, eps, needs_input, needs_weight, bias_dtype)


def _native_batch_norm(
    input: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: bool,
    momentum: float, eps: float,
) -> Any:  # fmt: skip
    """Beside the output, the mean and rstd that it used."""
    staged = _batch_norm_arguments(input, running_mean, running_var, weight, bias, training, momentum, eps)
    if isinstance(staged, str):
        return NotImplemented
    tensors, (*options, _keeps) = staged
    output, mean, variance = run_forward("batch_norm", tensors, (*options, True))
    return output, mean[0], (variance[0] + eps).rsqrt()


def _native_batch_norm_backward(
    upstream: Tensor, input: Tensor, weight: Any, running_mean: Any, running_var: Any, mean: Any, rstd: Any,
    training: bool, eps: float, needs: Sequence[bool],
) -> Any:  # fmt: skip
    needs_input, needs_weight, needs_bias = needs
    if weight is None and (needs_weight or needs_bias):
        return NotImplemented
    # The kernel adds eps to the variance, and an rstd already holds it.
    mean, variance, eps = (mean, rstd.float() ** -2, 0.0) if training else (running_mean, running_var, eps)
    tensors = upstream, input, weight, *(each.float().contiguous()[None] for each in (mean, variance))
    options = training, eps, needs_input, needs_weight, weight.dtype if needs_bias else None
    return run_backward("batch_norm", tensors, options)


def _example(x: Tensor, dim: int, training: bool = True, channels_last: bool = False) -> tuple[Any, ...]:
    """With float32 parameters, as under autocast."""
    if channels_last:
        x = x.detach().movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_(x.requires_grad)
    weight = x.new_ones(x.shape[1], dtype=torch.float32).requires_grad_(x.requires_grad)
    return x, torch.zeros_like(weight), torch.ones_like(weight), weight, another_like(weight), training


def _spec(
    name: str, reference: Callable[P, R], arguments: Callable[..., Staged], **fields: Any
) -> OpSpec[P, R]:
    per_sample = name == "instance_norm"
    return OpSpec(
        name=name,
        reference=reference,
        arguments=arguments,
        forward=Stage(
            schema="(Tensor input, Tensor? weight, Tensor? bias, Tensor? mean, Tensor? variance, "
            "Tensor? running_mean, Tensor? running_var, bool training, float momentum, float eps, "
            "bool keeps) -> (Tensor, Tensor?, Tensor?)",
            reference=partial(_forward, per_sample),
            describe=partial(_describe, per_sample),
        ),
        backward=Backward(
            schema="(Tensor upstream, Tensor input, Tensor? weight, Tensor? mean, Tensor? variance, "
            "bool training, float eps, bool needs_input, bool needs_weight, ScalarType? bias_dtype) "
            "-> (Tensor?, Tensor?, Tensor?)",
            reference=partial(_backward, per_sample),
            describe=partial(_describe_backward, per_sample),
            save=_save,
        ),
        results=1,
        falls_back_whole=True,
        updates=RUNNING,
        keeps_versions=not per_sample,
        kernels=kernel_family(name, given="kernport.kernels.batch_norm.schedules:Given", **SCHEDULES),
        aten=[
            AtenOp(
                name=name,
                arguments=partial(_from_aten, per_sample),
                same_strides=None if per_sample else _same_strides,
            )
        ],
        samples=samples.SAMPLES[name],
        error_samples=samples.ERROR_SAMPLES[name],
        small_shape=(8, 16, 8, 8),
        example=_example,
        traffic=lambda input, *others: (2 * input.nbytes, 3 * input.nbytes),
        **fields,
    )


batch_norm = define(
    _spec(
        "batch_norm",
        _batch_norm,
        _batch_norm_arguments,
        lowerings=[
            Lowering(name="native_batch_norm", call=_native_batch_norm),
            Lowering(name="native_batch_norm_backward", call=_native_batch_norm_backward),
        ],
        benchmarks=[
            Benchmark(shape=(64, 128, 56, 56)),
            Benchmark(shape=(64, 128, 56, 56), variant={"channels_last": True}),
            Benchmark(shape=(64, 128, 56, 56), variant={"training": False}),
            Benchmark(shape=(64, 1024, 14, 14)),
            Benchmark(shape=(16384, 1024)),
        ],
    )
)
instance_norm = define(
    _spec(
        "instance_norm",
        _instance_norm,
        _instance_norm_arguments,
        benchmarks=[
            Benchmark(shape=(64, 128, 56, 56)),
            Benchmark(shape=(8, 64, 256, 256)),
            Benchmark(shape=(2, 32, 96, 96, 96)),
        ],
    )
)
