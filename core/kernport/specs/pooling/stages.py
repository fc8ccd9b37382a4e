"""What the pooling specs share."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernport.records import FLOAT_DTYPES, Kernel, Options, kernel_family
from kernport.specs.common import has_gpu_kernels
from kernport.specs.images import as_pair, in_layout

Size = int | list[int] | tuple[int, ...]

_SCHEDULES = "kernport.kernels.pooling.schedules"


def window_options(input: Any, kernel_size: Any, stride: Any, *others: Any) -> Options | None:
    """The arguments as pairs. The stride defaults to the kernel's size."""
    has_stride = stride is not None and not (isinstance(stride, (list, tuple)) and not stride)
    pairs = tuple([as_pair(value) for value in (kernel_size, stride if has_stride else kernel_size, *others)])
    return pairs if isinstance(input, Tensor) and None not in pairs else None


def takes_dtype(input: Tensor, integers: tuple[torch.dtype, ...]) -> bool:
    """PyTorch pools integers only on the CPU."""
    return input.is_floating_point() or (input.dtype in integers and not has_gpu_kernels(input.device))


def pool_kernels(op: str, integers: tuple[torch.dtype, ...] = ()) -> list[Kernel]:
    gathered, reduced = f"{_SCHEDULES}:Gathered", f"{_SCHEDULES}:Reduced"
    return [
        *kernel_family(
            op, stages="forward", dtypes=(*FLOAT_DTYPES, *integers), reduced=reduced, gathered=gathered
        ),
        *kernel_family(op, stages="backward", gathered=gathered),
    ]


def as_images(tensor: Tensor, channels_last: bool) -> Tensor:
    """For examples. Missing dims are added in front."""
    images = tensor[(None,) * (4 - tensor.dim())]
    return in_layout(images, channels_last).detach().requires_grad_(tensor.requires_grad)


def window_example(
    tensor: Tensor, dim: int, window: int = 3, stride: int = 2, channels_last: bool = False
) -> tuple[Any, ...]:
    """Windows that overlap are padded, as in ResNet and Inception."""
    return as_images(tensor, channels_last), window, stride, window // 2 if stride < window else 0


def pool_traffic(reference: Callable[..., Any]) -> Callable[..., tuple[int, int]]:
    def traffic(input: Tensor, *others: Any) -> tuple[int, int]:
        pooled = reference(torch.empty_like(input, device="meta"), *others)
        moved = input.nbytes + math.prod(pooled.shape) * input.itemsize
        return moved, moved

    return traffic
