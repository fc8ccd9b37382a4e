"""conv2d. The forward saves the input and the weight.

The output and the gradients are channels-last if the input or the weight is, as in PyTorch. Otherwise they
are NCHW, which the problem's scalar `planar` says.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import suggest_memory_format

from kernport.records import (
    FLOAT_DTYPES,
    AtenOp,
    Backward,
    Benchmark,
    OpSpec,
    Options,
    Problem,
    Stage,
    TensorInfo,
    Tensors,
    dtype_name,
    kernel_family,
)
from kernport.records.untimed import library_by_default
from kernport.specs.catalog import define
from kernport.specs.common import NOT_FLOATING, another_like, is_floating, settled
from kernport.specs.convolution import samples
from kernport.specs.convolution.lowerings import LOWERINGS
from kernport.specs.images import as_pair
from kernport.specs.precision import allows_tf32, lowered
from kernport.specs.walks import IRREGULAR, Staged, as_integer, by_position, refused

Pair = Sequence[int]

_SAME = ()
"""The `padding` option that stands for "same"."""
_PARAMETERS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
# About as many multiply-adds as take the time of moving one element.
_MACS_PER_ELEMENT = 256
_MAX_SIDE = 2**30


def _conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Pair = 1,
    padding: int | Pair | str = 0,
    dilation: int | Pair = 1,
    groups: int = 1,
) -> Tensor:
    """As `torch.nn.functional.conv2d`."""
    return F.conv2d(input, weight, bias, stride, padding, dilation, groups)


def _arguments(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
    groups: Any = 1,
) -> Staged:  # fmt: skip
    if not is_floating(input, weight) or not (bias is None or is_floating(bias)):
        return NOT_FLOATING
    padding = {"same": _SAME, "valid": (0, 0)}.get(padding) if isinstance(padding, str) else as_pair(padding)
    stride, dilation, groups = as_pair(stride), as_pair(dilation), as_integer(groups)
    if stride is None or padding is None or dilation is None or groups is None:
        return IRREGULAR
    if input.dtype not in FLOAT_DTYPES:  # PyTorch has other rules for its layout
        return f"no kernel takes {dtype_name(input.dtype)}"
    tensors = lowered(input, weight, bias)
    return tensors, (stride, padding, dilation, groups, allows_tf32(tensors[0], "conv"))


def _batched(images: Tensor) -> Tensor:
    return images.unsqueeze(0) if images.dim() == 3 else images


def _is_channels_last(images: Tensor) -> bool:
    # The first test is for speed: it settles most contiguous tensors.
    is_possible = images.stride(-3) <= images.stride(-1)
    return settled(is_possible and suggest_memory_format(_batched(images)) == torch.channels_last)


def _is_nchw(input: Tensor, weight: Tensor) -> bool:
    return not (_is_channels_last(input) or _is_channels_last(weight))


def _in_layout(images: Tensor, nchw: bool) -> Tensor:
    """A tracer must be told the kernels' layout, which a device's library need not choose."""
    dense = _batched(images).contiguous(
        memory_format=torch.contiguous_format if nchw else torch.channels_last
    )
    return dense.squeeze(0) if images.dim() == 3 else dense


def _layout(shape: Sequence[int], dtype: torch.dtype, nchw: bool) -> TensorInfo:
    dims = list(range(len(shape)))
    return TensorInfo.dense(shape, dtype, dims if nchw else [*dims[:-3], *dims[-2:], dims[-3]])


def _resolve_padding(weight: Tensor, padding: Pair, dilation: Pair) -> tuple[Pair, Pair]:
    """The symmetric padding, and the extra that "same" adds at the far side for a window of even length."""
    if padding:
        return padding, (0, 0)
    totals = [step * (taps - 1) for step, taps in zip(dilation, weight.shape[2:], strict=True)]
    return [total // 2 for total in totals], [total % 2 for total in totals]


def _same_strides(named: dict[str, Any]) -> bool:
    """Only some of PyTorch's backends preserve channels-last."""
    staged = _arguments(**named)
    if isinstance(staged, str) or named["input"].dim() not in (3, 4) or named["weight"].dim() != 4:
        return True  # no kernel takes it
    (input, weight, bias), (stride, padding, dilation, groups, _) = staged
    if _is_nchw(input, weight):
        return True
    images, (symmetric, extra) = _batched(input), _resolve_padding(weight, padding, dilation)
    if any(extra):  # PyTorch pads a copy first
        return False
    backend = torch._C._select_conv_backend(
        images, weight, bias, stride, symmetric, dilation, False, (0, 0), groups
    )
    return bool(
        torch._C._conv_determine_backend_memory_format(images, weight, backend) == torch.channels_last
    )


def _forward(
    input: Tensor, weight: Tensor, bias: Tensor | None,
    stride: Pair, padding: Pair, dilation: Pair, groups: int, tf32: bool,
) -> Tensor:  # fmt: skip
    output = F.conv2d(input, weight, bias, stride, padding or "same", dilation, groups)
    return _in_layout(output, _is_nchw(input, weight))


def _backward(
    upstream: Tensor, input: Tensor, weight: Tensor,
    stride: Pair, padding: Pair, dilation: Pair, groups: int, tf32: bool,
    needs_input: bool, needs_weight: bool, needs_bias: bool,
) -> Tensors:  # fmt: skip
    nchw, (padding, (extra_rows, extra_cols)) = (
        _is_nchw(input, weight),
        _resolve_padding(weight, padding, dilation),
    )
    x = _batched(F.pad(input, (0, extra_cols, 0, extra_rows)) if extra_rows or extra_cols else input)
    dx, dweight, dbias = torch.ops.aten.convolution_backward.default(
        _batched(upstream), x, weight, weight.shape[:1], stride, padding, dilation, False, (0, 0), groups,
        (needs_input, needs_weight, needs_bias),
    )  # fmt: skip
    if needs_input and (extra_rows or extra_cols):
        dx = dx[..., : input.shape[-2], : input.shape[-1]]
    return (
        _in_layout(dx if input.dim() == 4 else dx.squeeze(0), nchw) if needs_input else None,
        _in_layout(dweight, nchw) if needs_weight else None,
        dbias if needs_bias else None,
    )


def _output_size(input: Tensor, weight: Tensor, stride: Pair, padding: Pair, dilation: Pair) -> list[int]:
    if not padding:
        return list(input.shape[-2:])
    axes = zip(input.shape[-2:], weight.shape[2:], stride, padding, dilation, strict=True)
    return [(size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pad, gap in axes]


def _problem(
    inputs: dict[str, Tensor | None], outputs: dict[str, TensorInfo | None],
    stride: Pair, padding: Pair, dilation: Pair, groups: int, tf32: bool,
) -> Problem | str:  # fmt: skip
    x, weight = inputs["x"], inputs["weight"]
    assert x is not None
    assert weight is not None
    symmetric, _ = _resolve_padding(weight, padding, dilation)
    if max(*x.shape[-2:], *stride, *dilation) + 2 * max(symmetric) >= _MAX_SIDE:
        return "the kernels count rows and columns in 32 bits"
    infos = {name: None if tensor is None else TensorInfo.of(tensor) for name, tensor in inputs.items()}
    return Problem(
        sizes={
            "images": math.prod(x.shape[:-3]),
            "groups": groups,
            "channels": weight.shape[1],
            "filters": weight.shape[0] // groups,
        },
        tensors={name: info and _with_batch(info) for name, info in (infos | outputs).items()},
        outputs=tuple(outputs.values()),
        scalars={
            "result_size": _output_size(x, weight, stride, padding, dilation),
            "stride": stride,
            "padding": symmetric,
            "dilation": dilation,
            "planar": _is_nchw(x, weight),
            "allows_tf32": tf32,
        },
    )


def _with_batch(info: TensorInfo) -> TensorInfo:
    if len(info.shape) != 3:
        return info
    return replace(info, shape=(1, *info.shape), strides=(0, *info.strides))


def _describe(
    input: Tensor, weight: Tensor, bias: Tensor | None,
    stride: Pair, padding: Pair, dilation: Pair, groups: int, tf32: bool,
) -> Problem | str:  # fmt: skip
    ordinary = (
        input.dim() in (3, 4)
        and weight.dim() == 4
        and min(*stride, *dilation, *weight.shape, *input.shape[-3:], groups) > 0
        and (min(padding) >= 0 if padding else max(stride) == 1)
        and weight.shape[0] % groups == 0
        and weight.shape[1] * groups == input.shape[-3]
        and weight.dtype == input.dtype
        and (bias is None or (bias.shape, bias.dtype) == (weight.shape[:1], input.dtype))
        and min(size := _output_size(input, weight, stride, padding, dilation)) > 0
    )
    if not ordinary:
        return refused(_forward, input, weight, bias, stride, padding, dilation, groups, tf32)
    y = _layout([*input.shape[:-3], weight.shape[0], *size], input.dtype, _is_nchw(input, weight))
    inputs = {"x": input, "weight": weight, "bias": bias}
    return _problem(inputs, {"y": y}, stride, padding, dilation, groups, tf32)


def _describe_backward(
    upstream: Tensor, input: Tensor, weight: Tensor,
    stride: Pair, padding: Pair, dilation: Pair, groups: int, tf32: bool,
    needs_input: bool, needs_weight: bool, needs_bias: bool,
) -> Problem | str:  # fmt: skip
    nchw = _is_nchw(input, weight)
    outputs = {
        "dx": _layout(input.shape, input.dtype, nchw) if needs_input else None,
        "dweight": _layout(weight.shape, weight.dtype, nchw) if needs_weight else None,
        "dbias": TensorInfo.dense(weight.shape[:1], weight.dtype) if needs_bias else None,
    }
    inputs: dict[str, Tensor | None] = {"dy": upstream, "x": input, "weight": weight}
    return _problem(inputs, outputs, stride, padding, dilation, groups, tf32)


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    (input, weight, _), (needs_input, needs_weight, needs_bias, *_) = tensors, needs
    return (input, weight), (*options, needs_input, needs_weight, needs_bias)


def _work(input: Tensor, weight: Tensor, *others: Any) -> tuple[torch.device, int]:
    macs = weight.numel() // max(1, input.shape[-3]) if input.dim() >= 3 else 0
    return input.device, input.numel() * max(1, macs // _MACS_PER_ELEMENT)


def _example(
    x: Tensor, dim: int, filters: int = 0, size: int = 3, stride: int = 1, depthwise: bool = False,
    channels_last: bool = False,
) -> tuple[Any, ...]:  # fmt: skip
    if x.dim() < 3:
        raise ValueError(f"conv2d expects [batch, channels, height, width], but got {list(x.shape)}")
    groups = x.shape[-3] if depthwise else 1
    channels = x.shape[-3] // groups
    weight = another_like(
        x, filters or x.shape[-3], channels, size, size, scale=max(channels, 1) ** -0.5 / size
    )
    if channels_last:
        x, weight = (_in_layout(t.detach(), False).requires_grad_(t.requires_grad) for t in (x, weight))
    return x, weight, None, stride, size // 2, 1, groups


_OPTIONS = "SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups, bool allows_tf32"
_IMAGES = (64, 128, 56, 56)
_KERNELS = [
    *kernel_family("conv2d", depthwise="kernport.kernels.convolution.depthwise:Depthwise"),
    *kernel_family("conv2d", uses_dot=True, implicit="kernport.kernels.convolution.implicit:Implicit"),
]
_LIBRARY_OPS = "convolution", "_convolution", "convolution_overrideable", "_slow_conv2d_forward"

conv2d = define(
    OpSpec(
        name="conv2d",
        reference=_conv2d,
        arguments=_arguments,
        forward=Stage(
            schema=f"(Tensor input, Tensor weight, Tensor? bias, {_OPTIONS}) -> Tensor",
            reference=_forward,
            describe=_describe,
        ),
        backward=Backward(
            schema=f"(Tensor upstream, Tensor input, Tensor weight, {_OPTIONS}, "
            "bool needs_input, bool needs_weight, bool needs_bias) -> (Tensor?, Tensor?, Tensor?)",
            reference=_backward,
            describe=_describe_backward,
            save=_save,
        ),
        falls_back_whole=True,
        kernels=library_by_default(_KERNELS, *_LIBRARY_OPS),
        aten=[
            AtenOp(name=name, arguments=by_position(*_PARAMETERS), work=_work, same_strides=_same_strides)
            for name in ("conv2d", "conv2d.padding")
        ],
        lowerings=LOWERINGS,
        samples=samples.SAMPLES,
        error_samples=samples.ERROR_SAMPLES,
        benchmarks=[
            Benchmark(shape=_IMAGES),
            Benchmark(shape=_IMAGES, variant={"channels_last": True}),
            Benchmark(shape=(64, 256, 56, 56), variant={"filters": 64, "size": 1}),
            Benchmark(shape=(64, 3, 224, 224), variant={"filters": 64, "size": 7, "stride": 2}),
            Benchmark(shape=_IMAGES, variant={"depthwise": True}),
        ],
        small_shape=(1, 16, 8, 8),
        example=_example,
    )
)
