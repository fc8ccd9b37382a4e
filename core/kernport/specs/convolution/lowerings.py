"""ATen's convolutions on conv2d's kernels: in 1 to 3 dims, plain or transposed, and their backward."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import suggest_memory_format

from kernport.records import Lowering, Options
from kernport.specs.lowering import run_backward, run_forward
from kernport.specs.precision import allows_tf32

Sizes = Sequence[int]


class _Window(NamedTuple):
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    groups: int

    @classmethod
    def of(cls, weight: Tensor, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int) -> "_Window":
        """One number stands for every dim."""
        stride, padding, dilation = (_per_dim(sizes, weight) for sizes in (stride, padding, dilation))
        return cls(stride, padding, dilation, groups)

    def in_2d(self, input: Tensor) -> Options:
        """conv2d's options. A 1-d convolution is one row high."""
        stride, padding, dilation = (1, *self.stride), (0, *self.padding), (1, *self.dilation)
        return stride[-2:], padding[-2:], dilation[-2:], self.groups, allows_tf32(input, "conv")

    def depth_taps(self, padded: Tensor, weight: Tensor) -> Tensor:
        """A view [N, C, D, H, W, taps] of an input whose depth is padded."""
        reach = self.dilation[0] * (weight.shape[2] - 1) + 1
        return padded.unfold(2, reach, self.stride[0])[..., :: self.dilation[0]]

    def pad_depth(self, input: Tensor) -> Tensor:
        return F.pad(input, (0, 0, 0, 0, self.padding[0], self.padding[0])) if self.padding[0] else input


def _per_dim(sizes: Sizes, weight: Tensor) -> Sizes:
    return [*sizes] * (weight.dim() - 2) if len(sizes) == 1 else sizes


def _as_2d(input: Tensor, weight: Tensor, window: _Window) -> tuple[Tensor, Tensor]:
    """In 3-d, the output's depth joins the batch, and the taps along the depth join the channels."""
    if weight.dim() == 5:
        taps = window.depth_taps(window.pad_depth(input), weight).permute(0, 2, 1, 5, 3, 4)
        return taps.flatten(2, 3).flatten(0, 1), weight.flatten(1, 2)
    return (input.unsqueeze(2), weight.unsqueeze(2)) if weight.dim() == 3 else (input, weight)


def _forward(input: Tensor, weight: Tensor, bias: Tensor | None, window: _Window) -> Tensor:
    output: Tensor = run_forward("conv2d", (*_as_2d(input, weight, window), bias), window.in_2d(input))
    if weight.dim() == 5:
        return torch.unflatten(output, 0, (len(input), -1)).transpose(1, 2).contiguous()
    return output.squeeze(2).contiguous() if weight.dim() == 3 else output


def _backward(
    upstream: Tensor, input: Tensor, weight: Tensor, window: _Window, needs: Sequence[bool]
) -> tuple[Any, Any, Any]:
    if not any(needs):
        return None, None, None
    if weight.dim() != 4:
        upstream = upstream.unsqueeze(2) if weight.dim() == 3 else upstream.transpose(1, 2).flatten(0, 1)
    tensors, options = (upstream, *_as_2d(input, weight, window)), (*window.in_2d(input), *needs)
    dx, dweight, dbias = run_backward("conv2d", tensors, options)
    if weight.dim() == 5 and dx is not None:
        padded, pad = window.pad_depth(torch.zeros_like(input)), window.padding[0]
        by_tap = (
            dx.unflatten(0, (len(input), -1)).unflatten(2, (input.shape[1], -1)).permute(3, 0, 2, 1, 4, 5)
        )
        for target, part in zip(window.depth_taps(padded, weight).unbind(-1), by_tap, strict=True):
            target.add_(part)
        dx = padded.narrow(2, pad, input.shape[2]).contiguous()
    dx = None if dx is None else dx.reshape(input.shape)
    return dx, None if dweight is None else dweight.reshape(weight.shape), dbias


def _overhang(window: _Window, output_padding: Sizes) -> list[int]:
    """For `F.pad`: the positions past the input that an output padding of a stride or more implies."""
    return [
        end for extra, step in zip(output_padding, window.stride, strict=True) for end in (extra // step, 0)
    ][::-1]


def _padded(input: Tensor, padding: list[int]) -> Tensor:
    return F.pad(input, padding) if any(padding) else input


def _convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, dilation: Sizes,
    transposed: bool, output_padding: Sizes, groups: int,
) -> Any:  # fmt: skip
    window = _Window.of(weight, stride, padding, dilation, groups)
    fits = all(len(sizes) == weight.dim() - 2 for sizes in window[:3])
    if not (fits and 3 <= input.dim() == weight.dim() <= 5 and input.numel() and weight.numel()):
        return NotImplemented
    if min(dilation) < 1:  # PyTorch leaves this check to each device
        raise RuntimeError(f"dilation should be greater than zero, but got {list(dilation)}")
    if min(*stride, groups) < 1 or min(padding) < 0:
        return NotImplemented
    if not transposed:
        return _forward(input, weight, bias, window)
    # A transposed convolution is the plain one's input gradient.
    extras = _per_dim(output_padding, weight)
    axes = list(zip(input.shape[2:], weight.shape[2:], *window[:3], extras, strict=True))
    size = [
        (n - 1) * step - 2 * pad + gap * (taps - 1) + extra + 1 for n, taps, step, pad, gap, extra in axes
    ]
    shape = len(input), weight.shape[1] * groups, *size
    is_valid = (
        all(0 <= extra < max(step, gap) for _, _, step, _, gap, extra in axes)
        and min(shape) > 0
        and (input.shape[1], input.dtype) == (len(weight), weight.dtype)
        and len(weight) % groups == 0
        and (bias is None or (bias.shape, bias.dtype) == (shape[1:2], input.dtype))
    )
    if not is_valid:
        return NotImplemented
    layout = suggest_memory_format(input) if input.dim() == 4 else torch.contiguous_format
    like = torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=layout)
    output, _, _ = _backward(
        _padded(input, _overhang(window, extras)), like, weight, window, (True, False, False)
    )
    return output if bias is None else output.add_(bias.view(-1, *[1] * len(size)))


def _convolution_backward(
    upstream: Tensor, input: Tensor, weight: Tensor, stride: Sizes, padding: Sizes, dilation: Sizes,
    transposed: bool, output_padding: Sizes, groups: int, needs: Sequence[bool],
) -> Any:  # fmt: skip
    if not (upstream.numel() and input.numel()):
        return NotImplemented
    window = _Window.of(weight, stride, padding, dilation, groups)
    if not transposed:
        return _backward(upstream, input, weight, window, needs)
    (needs_input, needs_weight, needs_bias), dx = needs, None
    if needs_input:
        dx = _forward(upstream, weight, None, window)[tuple(map(slice, input.shape))]
    padded = _padded(input, _overhang(window, _per_dim(output_padding, weight)))
    _, dweight, _ = _backward(padded, upstream, weight, window, (False, needs_weight, False))
    return dx, dweight, upstream.sum([0, *range(2, upstream.dim())]) if needs_bias else None


LOWERINGS = [
    # PyTorch's own `convolution` checks the arguments, and ends in the overrideable op.
    *(Lowering(name=name, call=_convolution) for name in ("convolution", "convolution_overrideable")),
    Lowering(name="convolution_backward_overrideable", call=_convolution_backward),
    Lowering(
        name="convolution_backward",
        call=lambda upstream, input, weight, _bias_sizes, *others: _convolution_backward(
            upstream, input, weight, *others
        ),
    ),
]
