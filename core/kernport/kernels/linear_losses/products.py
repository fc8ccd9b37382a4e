"""The matrix products, which the vendor's library does best."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

_torch: Any = torch  # `out_dtype` is newer than the oldest PyTorch that this runs on


def project(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)


def multiply_into(total: Tensor, left: Tensor, right: Tensor, *, adds: bool = False) -> None:
    """`total` may be float32 for half operands. The product is then never rounded to their dtype."""
    if total.dtype != left.dtype and _can_widen(total.device, left.dtype):
        _torch.addmm(total, left, right, out_dtype=total.dtype, beta=int(adds), out=total)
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
