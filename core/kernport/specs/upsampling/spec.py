"""upsample_nearest2d and upsample_bicubic2d_aa. They are linear, so a backward saves no tensor."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ParamSpec

import torch
from torch import Tensor

from kernport.records import (
    FLOAT_DTYPES,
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
from kernport.specs.catalog import define
from kernport.specs.common import as_constant, has_gpu_kernels, is_autocast
from kernport.specs.images import as_side, in_layout, is_channels_last
from kernport.specs.lowering import run_backward
from kernport.specs.upsampling import pixel_scales, samples
from kernport.specs.upsampling.pixel_scales import Scale
from kernport.specs.walks import IRREGULAR, Staged, by_position, refused

P = ParamSpec("P")
FindScalars = Callable[..., dict[str, Any]]

_HALF_DTYPES = torch.float16, torch.bfloat16


def _aten(name: str, *arguments: Any) -> Tensor:
    result: Tensor = getattr(torch.ops.aten, name).default(*arguments)
    return result


def _upsample_nearest2d(
    input: Tensor, output_size: Sequence[int], scales_h: Scale = None, scales_w: Scale = None
) -> Tensor:
    """An [N, C, H, W] input at another height and width, as `F.interpolate(mode="nearest")`.

    A scale, in outputs per input, takes the place of the sizes' ratio.
    """
    return _aten("upsample_nearest2d", input, output_size, scales_h, scales_w)


def _upsample_bicubic2d_aa(
    input: Tensor,
    output_size: Sequence[int],
    align_corners: bool = False,
    scales_h: Scale = None,
    scales_w: Scale = None,
) -> Tensor:
    """An [N, C, H, W] input at another height and width, as `F.interpolate(mode="bicubic", antialias=True)`.

    A scale, in outputs per input, takes the place of the sizes' ratio. fp16 and bf16 work on the CPU too.
    """
    if isinstance(input, Tensor) and input.numel() == 0:  # PyTorch's CUDA kernel fails to launch on none
        return _upsample_nearest2d(input, output_size)
    if isinstance(input, Tensor) and input.is_cpu and input.dtype in _HALF_DTYPES:
        wide = _upsample_bicubic2d_aa(input.float(), output_size, align_corners, scales_h, scales_w)
        return wide.to(input.dtype)
    return _aten("_upsample_bicubic2d_aa", input, output_size, align_corners, scales_h, scales_w)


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
    if not (isinstance(input, Tensor) and isinstance(output_size, (list, tuple))):
        return IRREGULAR
    size = tuple([as_side(side) for side in output_size])
    for scale in scales:
        if not (scale is None or isinstance(scale, (int, float))):
            for name, given in zip(("scales_h", "scales_w"), scales, strict=True):
                as_constant(name, given)  # ATen's op would drop a gradient
            return IRREGULAR
    if any(side is None for side in size):
        return IRREGULAR
    # Autocast runs both in float32, except on the CPU.
    dtype = torch.float32 if is_autocast(input) and not input.is_cpu else input.dtype
    return (input,), (size, dtype, *flags, *scales)


def _forward(
    resize: Callable[..., Tensor], input: Tensor, size: Sequence[int], dtype: torch.dtype, *others: Any
) -> Tensor:
    return in_layout(resize(input.to(dtype), size, *others).to(dtype), is_channels_last(input))


def _backward(
    transpose: str, upstream: Tensor, shape: Sequence[int], dtype: torch.dtype, permutes: bool, *others: Any
) -> Tensor:
    if upstream.numel() == 0:
        gradient = upstream.reshape(shape)
    elif upstream.is_meta:  # PyTorch's bicubic takes no symbolic sizes here
        gradient = upstream.new_empty(shape)
    else:
        wide = upstream.float() if upstream.is_cpu and upstream.dtype in _HALF_DTYPES else upstream
        gradient = _aten(transpose, wide, upstream.shape[2:], shape, *others)
    return in_layout(gradient.to(dtype), permutes and is_channels_last(upstream))


def _save(always_permutes: bool, tensors: Tensors, options: Options, *_: Any) -> tuple[Tensors, Options]:
    """With `permutes`, the gradient is channels-last if the upstream one is."""
    (input,), (_size, _dtype, *others) = tensors, options
    return (), (tuple(input.shape), input.dtype, always_permutes or is_channels_last(input), *others)


def _problem(
    names: tuple[str, str], find_scalars: FindScalars, source: Tensor, size: Sequence[int],
    dtype: torch.dtype, channels_last: bool, others: Sequence[Any],
) -> Problem | str:  # fmt: skip
    if max(*size, *source.shape[2:]) >= 2**30:
        return "a side is too long for 32-bit indices"
    *_, scales_h, scales_w = others
    if any(scale and scale > 0 and not 2**-30 < scale < 2**30 for scale in (scales_h, scales_w)):
        return IRREGULAR
    result = TensorInfo.dense((*source.shape[:2], *size), dtype, (0, 2, 3, 1) if channels_last else range(4))
    scalars = find_scalars(has_gpu_kernels(source.device), source, tuple(size), *others)
    return Problem(
        sizes=dict(zip(("images", "channels", "height", "width"), result.shape, strict=True)),
        tensors=dict(zip(names, (TensorInfo.of(source), result), strict=True)),
        outputs=(result,),
        # With one channel, the two layouts are the same.
        scalars={**scalars, "channels_last": channels_last and source.size(1) > 1},
    )


def _describe(
    resize: Callable[..., Tensor], find_scalars: FindScalars, input: Tensor,
    size: Sequence[int], dtype: torch.dtype, *others: Any,
) -> Problem | str:  # fmt: skip
    if input.dim() != 4 or len(size) != 2 or min(*input.shape[1:], *size) < 1:
        return refused(resize, input, size, *others)
    return _problem(("x", "y"), find_scalars, input, size, dtype, is_channels_last(input), others)


def _describe_backward(
    find_scalars: FindScalars, upstream: Tensor, shape: Sequence[int], dtype: torch.dtype,
    permutes: bool, *others: Any,
) -> Problem | str:  # fmt: skip
    channels_last = permutes and is_channels_last(upstream)
    return _problem(("dy", "dx"), find_scalars, upstream, shape[2:], dtype, channels_last, others)


def _output_size(input: Tensor, size: Any, factors: Any) -> Sequence[int] | None:
    """The size that the `vec` overload asks for. None where PyTorch would raise."""
    if input.dim() != 4 or (size is None) == (factors is None) or len(size or factors or ()) != 2:
        return None
    if factors and not all(0 < factor < 2**30 for factor in factors):
        return None
    return size or [int(side * factor) for side, factor in zip(input.shape[2:], factors, strict=True)]


def _aten_ops(name: str, flags: Sequence[str], elements_per_core: int) -> list[AtenOp]:
    """`F.interpolate` calls the composite `vec`, through which the backward reaches a kernel too."""
    named = by_position("input", "output_size", *flags, "scales_h", "scales_w")

    def from_vec(input: Tensor, size: Any, *others: Any) -> dict[str, Any] | None:
        *flag_values, factors = others
        size = _output_size(input, size, factors)
        return size and named(input, size, *flag_values, *(factors or ()))

    def work(input: Tensor, size: Sequence[int] | None, *_: Any, **__: Any) -> tuple[torch.device, int]:
        return input.device, max(input.numel(), math.prod([*input.shape[:2], *size]) if size else 0)

    def work_of_vec(input: Tensor, size: Any, *others: Any) -> tuple[torch.device, int]:
        *_, factors = others
        return work(input, _output_size(input, size, factors))

    return [
        AtenOp(name=f"{name}.vec", arguments=from_vec, work=work_of_vec, elements_per_core=elements_per_core),
        AtenOp(name=name, arguments=named, work=work, elements_per_core=elements_per_core),
    ]


def _backward_lowering(name: str, aten_name: str, flags: Sequence[str]) -> Lowering:
    def call(upstream: Tensor, size: Sequence[int], shape: Sequence[int], *others: Any) -> Any:
        if list(upstream.shape) != [*shape[:2], *size] or len(shape) != 4:
            return NotImplemented
        with_scales = (*others, None, None)[: len(flags) + 2]
        return run_backward(name, (upstream,), (tuple(shape), upstream.dtype, True, *with_scales))

    return Lowering(name=f"{aten_name}_backward", call=call)


def _example(
    tensor: Tensor, dim: int, size: int | None = None, channels_last: bool = False
) -> tuple[Any, ...]:
    """Doubles the size, unless `size` names a square. Missing dims are added in front."""
    images = tensor[(None,) * (4 - tensor.dim())]
    images = in_layout(images, channels_last).detach().requires_grad_(tensor.requires_grad)
    return images, (size, size) if size else (2 * images.size(2), 2 * images.size(3))


def _traffic(input: Tensor, output_size: Sequence[int], *_: Any) -> tuple[int, int]:
    moved = input.nbytes + math.prod([*input.shape[:2], *output_size]) * input.itemsize
    return moved, moved


def _spec(
    name: str, aten_name: str, reference: Callable[P, Tensor], flags: Sequence[str],
    forward_scalars: FindScalars, backward_scalars: FindScalars,
    *, always_permutes: bool, elements_per_core: int, **fields: Any,
) -> OpSpec[P, Tensor]:  # fmt: skip
    others = ", ".join([*(f"bool {flag}" for flag in flags), "float? scales_h", "float? scales_w"])
    return OpSpec(
        name=name,
        reference=reference,
        forward=Stage(
            schema=f"(Tensor input, SymInt[] size, ScalarType dtype, {others}) -> Tensor",
            reference=partial(_forward, reference),
            describe=partial(_describe, reference, forward_scalars),
        ),
        backward=Backward(
            schema=f"(Tensor upstream, SymInt[] shape, ScalarType dtype, bool permutes, {others}) -> Tensor",
            reference=partial(_backward, f"{aten_name}_backward"),
            describe=partial(_describe_backward, backward_scalars),
            save=partial(_save, always_permutes),
        ),
        aten=_aten_ops(aten_name, flags, elements_per_core),
        lowerings=[_backward_lowering(name, aten_name, flags)],
        error_samples=samples.ERRORS,
        small_shape=(2, 4, 16, 16),
        example=_example,
        traffic=_traffic,
        **fields,
    )


_FEATURES, _PHOTOS = (64, 128, 56, 56), (32, 3, 1024, 1024)

upsample_nearest2d = define(
    _spec(
        "upsample_nearest2d",
        "upsample_nearest2d",
        _upsample_nearest2d,
        (),
        pixel_scales.nearest,
        pixel_scales.nearest_backward,
        always_permutes=True,
        elements_per_core=125_000,
        arguments=_nearest_arguments,
        kernels=[
            *kernel_family(
                "upsample_nearest2d",
                stages="forward",
                dtypes=(*FLOAT_DTYPES, torch.uint8),
                pick="kernport.kernels.upsampling.nearest:Pick",
            ),
            *kernel_family(
                "upsample_nearest2d", stages="backward", boxes="kernport.kernels.upsampling.nearest:Boxes"
            ),
        ],
        samples=samples.NEAREST,
        benchmarks=[
            Benchmark(shape=_FEATURES),
            Benchmark(shape=_FEATURES, variant={"channels_last": True}),
            Benchmark(shape=_FEATURES, variant={"size": 84}),
            Benchmark(shape=(64, 128, 55, 55), variant={"size": 111}),
        ],
    )
)
upsample_bicubic2d_aa = define(
    _spec(
        "upsample_bicubic2d_aa",
        "_upsample_bicubic2d_aa",
        _upsample_bicubic2d_aa,
        ["align_corners"],
        pixel_scales.bicubic,
        pixel_scales.bicubic_backward,
        always_permutes=False,
        elements_per_core=16_000,  # each costs PyTorch's kernel far more than a copy
        arguments=_bicubic_arguments,
        kernels=kernel_family(
            "upsample_bicubic2d_aa", separable="kernport.kernels.upsampling.separable:Separable"
        ),
        samples=samples.BICUBIC,
        benchmarks=[
            Benchmark(shape=_PHOTOS, variant={"size": 224}),
            Benchmark(shape=_PHOTOS, variant={"size": 224, "channels_last": True}),
            Benchmark(shape=(64, 3, 512, 512), dtype=torch.float32, variant={"size": 256}),
            Benchmark(shape=_FEATURES),
        ],
    )
)
