"""ATen's pooling ops on a device with no operator library. Its 1-d pools call the 2-d ones."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from kernport.records import Lowering, Options, Tensors
from kernport.specs.catalog import built_in
from kernport.specs.common import widened
from kernport.specs.images import in_layout, is_channels_last
from kernport.specs.lowering import run_backward

Ints = Sequence[int]


def _pool(op: str, *arguments: Any) -> Any:
    return built_in[op].function(*arguments)


def _gradient(op: str, upstream: Tensor, input: Tensor, *arguments: Any, saved: Tensors = ()) -> Any:
    """The op's backward stage, for the forward's `input` and other `arguments`."""
    spec = built_in[op].spec
    staged = spec.arguments(input, *arguments)
    if isinstance(staged, str) or spec.backward is None:
        return NotImplemented
    if upstream.dtype != input.dtype:
        raise RuntimeError(f"expected dtype {input.dtype} for `grad_output` but got dtype {upstream.dtype}")
    if not upstream.numel():
        return torch.zeros_like(input)
    _, options = spec.backward.save(*staged, (None, None, None), (True,))
    return run_backward(op, (upstream, *saved), options)


def _max_pool2d(
    input: Tensor, kernel_size: Ints, stride: Ints = (), padding: Ints = (0,), dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> Any:  # fmt: skip
    return _pool("max_pool2d", input, kernel_size, stride, padding, dilation, ceil_mode, True)


def _max_pool2d_backward(upstream: Tensor, input: Tensor, *others: Any) -> Any:
    *window, indices = others
    if indices.dtype != torch.int64:
        raise RuntimeError(f"expected dtype torch.int64 for `indices` but got dtype {indices.dtype}")
    saved = None, in_layout(indices, is_channels_last(input))
    return _gradient("max_pool2d", upstream, input, *window, saved=saved)


def _scattered(sides: int, upstream: Tensor, input: Tensor, *others: Any) -> Tensor:
    """The backward of a maximum whose forward is one of PyTorch's decompositions."""
    values, indices = widened(upstream).flatten(-sides), others[-1].flatten(-sides)
    sums = values.new_zeros(input.shape).flatten(-sides).scatter_add(-1, indices, values)
    return sums.view(input.shape).to(input.dtype).contiguous(memory_format=suggest_memory_format(input))


def _split_fixed(
    kernel_size: Ints, stride: Ints = (), padding: Ints = (0,), ceil_mode: bool = False,
    count_include_pad: bool = True, divisor: int | None = None,
) -> tuple[Options, Options]:  # fmt: skip
    """A box's average is separable: the arguments for each plane, and those for the depth."""
    triples = [[*given] * (3 // len(given)) for given in (kernel_size, stride or kernel_size, padding)]
    depth = [(triple[0], neutral) for triple, neutral in zip(triples, (1, 1, 0), strict=True)]
    flags = ceil_mode, count_include_pad
    return (*(triple[1:] for triple in triples), *flags, divisor and 1), (*depth, *flags, divisor)


def _average_volumes(op: str, input: Tensor, result: Tensor, split: Sequence[Options]) -> Any:
    """In float32 between the two steps. `result` is a meta tensor."""
    if not input.is_floating_point():
        return NotImplemented
    planes = _pool(op, widened(input).flatten(-4, -3), *split[0])
    pooled = _pool(op, planes.reshape(*input.shape[:-2], -1), *split[1])
    return pooled.reshape(result.shape).to(input.dtype).contiguous()


def _volumes_gradient(op: str, upstream: Tensor, input: Tensor, split: Sequence[Options]) -> Tensor:
    if not upstream.numel():
        return input.new_zeros(input.shape)
    lines = widened(upstream).flatten(-2)
    like = partial(torch.empty, dtype=lines.dtype, device="meta")
    planes = _gradient(op, lines, like(*input.shape[:-2], lines.size(-1)), *split[1])
    planes = planes.unflatten(-1, upstream.shape[-2:]).flatten(-4, -3)
    gradient: Tensor = _gradient(op, planes, like(input.shape).flatten(-4, -3), *split[0])
    return gradient.view(input.shape).to(input.dtype)


def _avg_pool3d(input: Tensor, *window: Any) -> Any:
    result = torch.ops.aten.avg_pool3d(torch.empty_like(input, device="meta"), *window)  # checks them too
    return _average_volumes("avg_pool2d", input, result, _split_fixed(*window))


def _avg_pool3d_backward(upstream: Tensor, input: Tensor, *window: Any) -> Tensor:
    return _volumes_gradient("avg_pool2d", upstream, input, _split_fixed(*window))


def _split_adaptive(output_size: Ints) -> tuple[Options, Options]:
    return (output_size[1:],), ((output_size[0], None),)


def _adaptive_avg_pool3d(input: Tensor, output_size: Ints) -> Any:
    result = torch.ops.aten._adaptive_avg_pool3d(torch.empty_like(input, device="meta"), output_size)
    return _average_volumes("adaptive_avg_pool2d", input, result, _split_adaptive(output_size))


def _adaptive_avg_pool2d_backward(upstream: Tensor, input: Tensor) -> Any:
    return _gradient("adaptive_avg_pool2d", upstream, input, upstream.shape[-2:])


def _adaptive_avg_pool3d_backward(upstream: Tensor, input: Tensor) -> Tensor:
    return _volumes_gradient("adaptive_avg_pool2d", upstream, input, _split_adaptive(upstream.shape[-3:]))


MAXIMUM = [
    Lowering(name="max_pool2d_with_indices", call=_max_pool2d),
    Lowering(name="max_pool2d_with_indices_backward", call=_max_pool2d_backward),
    Lowering(name="max_pool3d_with_indices_backward", call=partial(_scattered, 3)),
    Lowering(name="adaptive_max_pool2d_backward", call=partial(_scattered, 2)),
    Lowering(name="adaptive_max_pool3d_backward", call=partial(_scattered, 3)),
]
AVERAGE = [
    Lowering(name="avg_pool2d", call=partial(_pool, "avg_pool2d")),
    Lowering(name="avg_pool2d_backward", call=partial(_gradient, "avg_pool2d")),
    Lowering(name="avg_pool3d", call=_avg_pool3d),
    Lowering(name="avg_pool3d_backward", call=_avg_pool3d_backward),
]
ADAPTIVE = [
    Lowering(name="_adaptive_avg_pool2d", call=partial(_pool, "adaptive_avg_pool2d")),
    Lowering(name="_adaptive_avg_pool2d_backward", call=_adaptive_avg_pool2d_backward),
    Lowering(name="_adaptive_avg_pool3d", call=_adaptive_avg_pool3d),
    Lowering(name="_adaptive_avg_pool3d_backward", call=_adaptive_avg_pool3d_backward),
]
