"""The matrix products, which the vendor's library does best."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

_torch: Any = torch  # `out_dtype` is newer than the oldest PyTorch that this runs on


def project(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """Writes the logits to `out`."""
    for classes in _aligned_parts(len(weight)):
        if bias is None:
            torch.mm(x, weight[classes].T, out=out[:, classes])
        else:
            torch.addmm(bias[classes], x, weight[classes].T, out=out[:, classes])


def input_gradient(total: Tensor, gradient: Tensor, weight: Tensor, *, adds: bool = False) -> None:
    """`gradient` is that of the logits. `total` may be float32 for half operands."""
    for step, classes in enumerate(_aligned_parts(len(weight))):
        part = gradient[:, classes]
        if part.is_cpu:  # with AMX, a bfloat16 product lets in a NaN from the padding after an odd row
            part = part.contiguous()
        _multiply(total, part, weight[classes], adds or step > 0)


def weight_gradient(total: Tensor, gradient: Tensor, x: Tensor, *, adds: bool = False) -> None:
    """As `input_gradient`, for the weight. With `adds`, both add to what `total` holds."""
    for classes in _aligned_parts(len(total)):
        _multiply(total[classes], gradient[:, classes].T, x, adds)


def _aligned_parts(n_classes: int) -> list[slice]:
    """A count like 50257 would get kernels that are seven times slower, so its few last classes go apart.

    They come first, so that adding the large part to theirs is the only rounding that matters.
    """
    whole = n_classes // 8 * 8
    return [slice(whole, n_classes), slice(whole)] if 0 < whole < n_classes else [slice(n_classes)]


def _multiply(total: Tensor, left: Tensor, right: Tensor, adds: bool) -> None:
    """A product for a float32 `total` is never rounded to the operands' dtype."""
    if total.dtype != left.dtype and _can_widen(total.device, left.dtype):
        _torch.addmm(total, left, right, out_dtype=total.dtype, beta=int(adds), out=total)
    elif total.is_cpu and len(total) < 4:  # on some CPUs, MKL sums so few rows with twice the error
        total.copy_(torch.addmm(total.double(), left.double(), right.double(), beta=int(adds)))
    elif adds:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))
    else:
        torch.mm(left.to(total.dtype), right.to(total.dtype), out=total)


@cache
def _can_widen(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this PyTorch has such a product here. Otherwise the operands are widened, which is slower."""
    operand, total = (
        torch.zeros(16, 16, dtype=dtype, device=device),
        torch.zeros(16, 16, device=device).float(),
    )
    try:
        _torch.addmm(total, operand, operand, out_dtype=total.dtype, out=total)
    except (RuntimeError, TypeError):
        return False
    return True
