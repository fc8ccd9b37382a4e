"""A resampling problem's scalars: the float32 scales with which PyTorch maps outputs to inputs.

Its CPU and GPU kernels have different special cases, and so do forward and backward. A device's `Runtime`
says which it follows. `scales` are inputs per output, for the height and the width; the user's `given` ones
are outputs per input.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, channels_last

Scale = float | None

# Up to this height plus width, the CPU's nearest forward uses its channels-last kernel for any layout.
_CPU_SMALL_RESULT = 128
# A filter this narrow sees one pixel, and so leaves a dim as it is.
_ONE_PIXEL = 0.5


def _in_float32(numerator: float, denominator: float = 1) -> float:
    return float(np.float32(numerator) / np.float32(denominator))


def _scale(n_inputs: int, n_outputs: int, given: Scale) -> float:
    return _in_float32(1 / given) if given and given > 0 else _in_float32(n_inputs, n_outputs)


def nearest(on_gpu: bool, input: Tensor, size: Sequence[int], *given: Scale) -> dict[str, Any]:
    if on_gpu:
        exact: tuple[int, ...] = (1,)
    else:
        is_channels_last = input.size(1) > 3 and input.is_contiguous(memory_format=channels_last)
        exact = (1, 2) if is_channels_last or sum(size) <= _CPU_SMALL_RESULT else ()
    return {"scales": _nearest_scales(input.shape[2:], size, given, exact)}


def _nearest_scales(
    inputs: Sequence[int], outputs: Sequence[int], given: Sequence[Scale], exact: Sequence[int]
) -> tuple[float, ...]:
    """A side that grows by one of the `exact` factors ignores its given scale."""
    return tuple(
        _scale(n_inputs, n_outputs, None if n_outputs / n_inputs in exact else scale)
        for n_inputs, n_outputs, scale in zip(inputs, outputs, given, strict=True)
    )


def nearest_backward(on_gpu: bool, upstream: Tensor, size: Sequence[int], *given: Scale) -> dict[str, Any]:
    """The CPU's is the exact adjoint. The GPU rounds with the inverse scale, at times to another pixel."""
    outputs = tuple(upstream.shape[2:])
    scales = _nearest_scales(size, outputs, given, (1, 2))
    inverses = [
        _in_float32(scale) if scale and scale > 0 and outputs != size else _in_float32(n_outputs, n_inputs)
        for n_inputs, n_outputs, scale in zip(size, outputs, given, strict=True)
    ]
    inverses = inverses if on_gpu else [_in_float32(1, scale) for scale in scales]
    return {"scales": scales, "inverses": tuple(inverses), "is_adjoint": not on_gpu}


def _filter_scalars(
    inputs: Sequence[int], outputs: Sequence[int], kept: Sequence[bool], align_corners: bool, *given: Scale
) -> dict[str, Any]:
    """`supports` are the filter's radii, in input pixels."""
    scales = []
    for n_inputs, n_outputs, is_kept, scale in zip(inputs, outputs, kept, given, strict=True):
        if is_kept:
            scales.append(1.0)
        elif align_corners:
            scales.append(_in_float32(n_inputs - 1, n_outputs - 1) if n_outputs > 1 else 0.0)
        else:
            scales.append(_scale(n_inputs, n_outputs, scale))
    supports = [
        _ONE_PIXEL if is_kept else 2 * max(scale, 1.0) for scale, is_kept in zip(scales, kept, strict=True)
    ]
    return {"scales": tuple(scales), "supports": tuple(supports)}


def bicubic(on_gpu: bool, input: Tensor, size: Sequence[int], *others: Any) -> dict[str, Any]:
    """Only the CPU skips a dim that keeps its size."""
    kept = [not on_gpu and old == new for old, new in zip(input.shape[2:], size, strict=True)]
    return _filter_scalars(input.shape[2:], size, kept, *others)


def bicubic_backward(on_gpu: bool, upstream: Tensor, size: Sequence[int], *others: Any) -> dict[str, Any]:
    """Only the GPU copies a gradient that keeps both sizes."""
    return _filter_scalars(size, upstream.shape[2:], [on_gpu and upstream.shape[2:] == size] * 2, *others)
