"""upsample_nearest2d and upsample_bicubic2d_aa. Both are linear, so a backward needs only the input's layout.

PyTorch's CPU and CUDA kernels have special cases of their own, and each direction has others. A problem's
`scales` (inputs per output, for the height and the width) have those of the tensor's device applied.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernport.ops.catalog import define
from kernport.ops.common import dense_in_order, is_autocast
from kernport.ops.samples import upsampling as samples
from kernport.ops.walking import IRREGULAR, Staged, as_integer, by_position, kernels_for, refused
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
)

Scale = float | None

_HALVES = torch.float16, torch.bfloat16
# Up to this height plus width, the CPU's nearest forward is its channels-last kernel, whatever the layout.
_CPU_SMALL_RESULT = 128
# A filter this narrow sees one pixel, and so leaves a dim as it is.
_ONE_PIXEL = 0.5


def _upsample_nearest2d(
    input: Tensor, output_size: Sequence[int], scales_h: Scale = None, scales_w: Scale = None
) -> Tensor:
    """An [N, C, H, W] input at another height and width, as `F.interpolate(mode="nearest")`.

    A scale, in outputs per input, takes the place of the sizes' ratio.
    """
    return torch.ops.aten.upsample_nearest2d.default(input, output_size, scales_h, scales_w)


def _upsample_bicubic2d_aa(
    input: Tensor,
    output_size: Sequence[int],
    align_corners: bool = False,
    scales_h: Scale = None,
    scales_w: Scale = None,
) -> Tensor:
    """An [N, C, H, W] input at another height and width, as `F.interpolate(mode="bicubic", antialias=True)`.

    A scale, in outputs per input, takes the place of the sizes' ratio. Half types work on the CPU too.
    """
    if isinstance(input, Tensor) and input.is_cpu and input.dtype in _HALVES:
        return _upsample_bicubic2d_aa(input.float(), output_size, align_corners, scales_h, scales_w).to(input.dtype)
    return torch.ops.aten._upsample_bicubic2d_aa.default(input, output_size, align_corners, scales_h, scales_w)


def _nearest_arguments(
    input: Tensor, output_size: Sequence[int], scales_h: Scale = None, scales_w: Scale = None
) -> Staged:
    return _staged(input, output_size, (), scales_h, scales_w)


def _bicubic_arguments(
    input: Tensor,
    output_size: Sequence[int],
    align_corners: bool = False,
    scales_h: Scale = None,
    scales_w: Scale = None,
) -> Staged:
    if not isinstance(align_corners, int):
        return IRREGULAR
    return _staged(input, output_size, (bool(align_corners),), scales_h, scales_w)


def _staged(input: Any, output_size: Any, flags: tuple[bool, ...], *scales: Any) -> Staged:
    if isinstance(output_size, int):
        output_size = output_size, output_size
    if not (isinstance(input, Tensor) and isinstance(output_size, list | tuple)):
        return IRREGULAR
    size = tuple([side if isinstance(side, torch.SymInt) else as_integer(side) for side in output_size])
    for scale in scales:
        if not (scale is None or isinstance(scale, int | float)):
            return IRREGULAR
    if any(side is None for side in size):
        return IRREGULAR
    # Autocast runs both in float32, except on the CPU.
    dtype = torch.float32 if is_autocast(input) and not input.is_cpu else input.dtype
    return (input,), (size, dtype, *flags, *scales)


def _is_channels_last(tensor: Tensor) -> bool:
    """As ATen's `suggest_memory_format`: C, W, H and N lie ever further apart, with or without gaps."""
    if tensor.dim() != 4 or tensor.stride(1) == 0:
        return False
    least = tensor.stride(1)
    for dim in 1, 3, 2, 0:
        if tensor.size(dim) == 0 or tensor.stride(dim) < least or (dim == 0 and least == tensor.stride(1)):
            return False
        least = tensor.stride(dim) * tensor.size(dim)
    return True


def _laid_out(tensor: Tensor, channels_last: bool) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)


def _forward(
    resize: Callable[..., Tensor], input: Tensor, size: Sequence[int], dtype: torch.dtype, *others: Any
) -> Tensor:
    return _laid_out(resize(input.to(dtype), size, *others).to(dtype), _is_channels_last(input))


def _backward(
    transpose: str, upstream: Tensor, shape: Sequence[int], dtype: torch.dtype, permutes: bool, *others: Any
) -> Tensor:
    wide = upstream.float() if upstream.is_cpu and upstream.dtype in _HALVES else upstream
    gradient = getattr(torch.ops.aten, transpose).default(wide, upstream.shape[2:], shape, *others)
    return _laid_out(gradient.to(dtype), permutes and _is_channels_last(upstream))


def _save(always_permutes: bool, tensors: Tensors, options: Options, *_: Any) -> tuple[Tensors, Options]:
    """With `permutes`, the gradient is channels-last if the upstream one is."""
    (input,) = tensors
    return (), (tuple(input.shape), input.dtype, always_permutes or _is_channels_last(input), *options[2:])


def _in_float32(numerator: float, denominator: float = 1) -> float:
    return float(np.float32(numerator) / np.float32(denominator))


def _is_given(scale: Scale) -> bool:
    return scale is not None and scale > 0


def _scale(n_inputs: int, n_outputs: int, given: Scale) -> float:
    return _in_float32(1 / given) if given and _is_given(given) else _in_float32(n_inputs, n_outputs)


def _nearest_scalars(
    on_cuda: bool, input: Tensor, size: Sequence[int], *given: Scale
) -> dict[str, Any]:
    if on_cuda:
        exact = (1,)
    else:
        is_permuted = input.size(1) > 3 and input.is_contiguous(memory_format=torch.channels_last)
        exact = (1, 2) if is_permuted or sum(size) <= _CPU_SMALL_RESULT else ()
    return {"scales": _nearest_scales(input.shape[2:], size, given, exact)}


def _nearest_scales(
    inputs: Sequence[int], outputs: Sequence[int], given: Sequence[Scale], exact: Sequence[int]
) -> tuple[float, ...]:
    """A side that grows by one of the `exact` factors ignores its given scale."""
    return tuple(
        _scale(n_inputs, n_outputs, None if n_outputs / n_inputs in exact else scale)
        for n_inputs, n_outputs, scale in zip(inputs, outputs, given, strict=True)
    )


def _nearest_backward_scalars(
    on_cuda: bool, upstream: Tensor, size: Sequence[int], *given: Scale
) -> dict[str, Any]:
    """The CPU retraces its forward. CUDA rounds anew with the inverse scale, and at times to another pixel."""
    outputs = tuple(upstream.shape[2:])
    scales = _nearest_scales(size, outputs, given, (1, 2))
    inverses = [
        _in_float32(scale) if scale and _is_given(scale) and outputs != size else _in_float32(n_outputs, n_inputs)
        for n_inputs, n_outputs, scale in zip(size, outputs, given, strict=True)
    ]
    inverses = inverses if on_cuda else [_in_float32(1, scale) for scale in scales]
    return {"scales": scales, "inverses": tuple(inverses), "is_adjoint": not on_cuda}


def _filter_scalars(
    inputs: Sequence[int], outputs: Sequence[int], kept: Sequence[bool], align_corners: bool, *given: Scale
) -> dict[str, Any]:
    """`supports` are how many inputs the filter reaches to either side."""
    scales = []
    for n_inputs, n_outputs, is_kept, scale in zip(inputs, outputs, kept, given, strict=True):
        if is_kept:
            scales.append(1.0)
        elif align_corners:
            scales.append(_in_float32(n_inputs - 1, n_outputs - 1) if n_outputs > 1 else 0.0)
        else:
            scales.append(_scale(n_inputs, n_outputs, scale))
    supports = [_ONE_PIXEL if is_kept else 2 * max(scale, 1.0) for scale, is_kept in zip(scales, kept, strict=True)]
    return {"scales": tuple(scales), "supports": tuple(supports)}


def _bicubic_scalars(on_cuda: bool, input: Tensor, size: Sequence[int], *others: Any) -> dict[str, Any]:
    """Only the CPU skips a dim that keeps its size."""
    kept = [not on_cuda and old == new for old, new in zip(input.shape[2:], size, strict=True)]
    return _filter_scalars(input.shape[2:], size, kept, *others)


def _bicubic_backward_scalars(
    on_cuda: bool, upstream: Tensor, size: Sequence[int], *others: Any
) -> dict[str, Any]:
    """Only CUDA copies a gradient that keeps both sizes."""
    return _filter_scalars(size, upstream.shape[2:], [on_cuda and upstream.shape[2:] == size] * 2, *others)


def _problem(
    names: tuple[str, str], find_scalars: Callable[..., dict[str, Any]], source: Tensor, size: Sequence[int],
    dtype: torch.dtype, channels_last: bool, others: Sequence[Any],
) -> Problem | str:  # fmt: skip
    if max(*size, *source.shape[2:]) >= 2**30:
        return "a side is too long for 32-bit indices"
    if any(_is_given(scale) and not 2**-30 < scale < 2**30 for scale in others[-2:]):
        return IRREGULAR
    result = dense_in_order((*source.shape[:2], *size), dtype, (0, 2, 3, 1) if channels_last else range(4))
    scalars = find_scalars(source.is_cuda, source, tuple(size), *others)
    return Problem(
        sizes=dict(zip(("images", "channels", "height", "width"), result.shape, strict=True)),
        tensors=dict(zip(names, (TensorInfo.of(source), result), strict=True)),
        outputs=(result,),
        # One channel lies alike in both layouts.
        scalars={**scalars, "channels_last": channels_last and source.size(1) > 1},
    )


def _describe(
    resize: Callable[..., Tensor], find_scalars: Callable[..., dict[str, Any]], input: Tensor,
    size: Sequence[int], dtype: torch.dtype, *others: Any,
) -> Problem | str:  # fmt: skip
    if input.dim() != 4 or len(size) != 2 or min(*input.shape[1:], *size) < 1:
        return refused(resize, input, size, *others)
    return _problem(("x", "y"), find_scalars, input, size, dtype, _is_channels_last(input), others)


def _describe_backward(
    find_scalars: Callable[..., dict[str, Any]], upstream: Tensor, shape: Sequence[int], dtype: torch.dtype,
    permutes: bool, *others: Any,
) -> Problem | str:  # fmt: skip
    channels_last = permutes and _is_channels_last(upstream)
    return _problem(("dy", "dx"), find_scalars, upstream, shape[2:], dtype, channels_last, others)


def _by_factors(input: Tensor, size: Any, factors: Any) -> Sequence[int] | None:
    """The size that an overload `vec` asks for. None where PyTorch would raise."""
    if input.dim() != 4 or (size is None) == (factors is None) or len(size or factors or ()) != 2:
        return None
    if factors and not all(0 < factor < 2**30 for factor in factors):
        return None
    return size or [int(side * factor) for side, factor in zip(input.shape[2:], factors, strict=True)]


def _aten_ops(name: str, *flags: str) -> list[AtenOp]:
    """`F.interpolate` calls the composite `vec`, through which the backward reaches a kernel too."""
    named = by_position("input", "output_size", *flags, "scales_h", "scales_w")

    def from_vec(input: Tensor, size: Any, *others: Any) -> dict[str, Any] | None:
        size = _by_factors(input, size, others[-1])
        return size and named(input, size, *others[:-1], *(others[-1] or ()))

    def work(input: Tensor, size: Sequence[int] | None, *_: Any, **__: Any) -> tuple[torch.device, int]:
        return input.device, max(input.numel(), math.prod([*input.shape[:2], *size]) if size else 0)

    def work_of_vec(input: Tensor, size: Any, *others: Any) -> tuple[torch.device, int]:
        return work(input, _by_factors(input, size, others[-1]))

    return [
        AtenOp(name=f"{name}.vec", arguments=from_vec, work=work_of_vec),
        AtenOp(name=name, arguments=named, work=work),
    ]


def _example(
    tensor: Tensor, dim: int, size: int | None = None, channels_last: bool = False
) -> tuple[Any, ...]:
    """Twice the size, unless a square's is named. Missing dims are the first."""
    images = tensor.detach()[(None,) * (4 - tensor.dim())]
    images = _laid_out(images, channels_last).requires_grad_(tensor.requires_grad)
    return images, (size, size) if size else (2 * images.size(2), 2 * images.size(3))


def _traffic(input: Tensor, output_size: Sequence[int], *_: Any) -> tuple[int, int]:
    moved = input.nbytes + math.prod([*input.shape[:2], *output_size]) * input.itemsize
    return moved, moved


def _stages(
    aten_name: str, flags: str, resize: Callable[..., Tensor], find_scalars: Callable[..., dict[str, Any]],
    find_backward_scalars: Callable[..., dict[str, Any]], *, always_permutes: bool,
) -> dict[str, Any]:  # fmt: skip
    others = f"{flags}float? scales_h, float? scales_w"
    return {
        "forward": Stage(
            schema=f"(Tensor input, SymInt[] size, ScalarType dtype, {others}) -> Tensor",
            reference=partial(_forward, resize),
            describe=partial(_describe, resize, find_scalars),
        ),
        "backward": Backward(
            schema=f"(Tensor upstream, SymInt[] shape, ScalarType dtype, bool permutes, {others}) -> Tensor",
            reference=partial(_backward, f"{aten_name}_backward"),
            describe=partial(_describe_backward, find_backward_scalars),
            save=partial(_save, always_permutes),
        ),
        "small_shape": (2, 4, 16, 16),
        "example": _example,
        "traffic": _traffic,
    }


_FEATURES = 64, 128, 56, 56

upsample_nearest2d = define(
    OpSpec(
        name="upsample_nearest2d",
        reference=_upsample_nearest2d,
        arguments=_nearest_arguments,
        **_stages(
            "upsample_nearest2d", "", _upsample_nearest2d, _nearest_scalars, _nearest_backward_scalars,
            always_permutes=True,
        ),
        kernels=[
            *kernels_for("upsample_nearest2d", (*FLOAT_DTYPES, torch.uint8), pick="upsampling.nearest:Pick"),
            *kernels_for("upsample_nearest2d", FLOAT_DTYPES, True, boxes="upsampling.nearest:Boxes"),
        ],
        aten=_aten_ops("upsample_nearest2d"),
        samples=samples.NEAREST,
        error_samples=samples.ERRORS,
        benchmarks=[
            Benchmark(shape=_FEATURES),
            Benchmark(shape=_FEATURES, variant={"channels_last": True}),
            Benchmark(shape=_FEATURES, variant={"size": 84}),
            Benchmark(shape=(64, 128, 55, 55), variant={"size": 111}),
        ],
    )
)  # fmt: skip
upsample_bicubic2d_aa = define(
    OpSpec(
        name="upsample_bicubic2d_aa",
        reference=_upsample_bicubic2d_aa,
        arguments=_bicubic_arguments,
        **_stages(
            "_upsample_bicubic2d_aa", "bool align_corners, ", _upsample_bicubic2d_aa, _bicubic_scalars,
            _bicubic_backward_scalars, always_permutes=False,
        ),
        kernels=[
            *kernels_for("upsample_bicubic2d_aa", FLOAT_DTYPES, separable="upsampling.separable:Separable"),
            *kernels_for("upsample_bicubic2d_aa", FLOAT_DTYPES, True, separable="upsampling.separable:Separable"),
        ],
        aten=_aten_ops("_upsample_bicubic2d_aa", "align_corners"),
        samples=samples.BICUBIC,
        error_samples=samples.ERRORS,
        benchmarks=[
            Benchmark(shape=_FEATURES),
            Benchmark(shape=(32, 3, 1024, 1024), variant={"size": 224}),
            Benchmark(shape=(64, 3, 512, 512), dtype=torch.float32, variant={"size": 256}),
            Benchmark(shape=(32, 3, 1024, 1024), variant={"size": 224, "channels_last": True}),
        ],
    )
)  # fmt: skip
