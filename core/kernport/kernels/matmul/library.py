"""The vendor's GEMM into a given result, for a fused op's products."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

_torch: Any = torch  # `out_dtype` is newer than the oldest PyTorch that this runs on


def gemm(out: Tensor, a: Tensor, b: Tensor, accumulate: bool = False) -> None:
    """With a float32 `out`, the result is never rounded to the operands' dtype."""
    if out.dtype != a.dtype and _has_out_dtype(out.device, a.dtype):
        _torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(accumulate), out=out)
    elif out.is_cpu and len(out) < 4:  # on some CPUs, MKL sums so few rows with twice the error
        out.copy_(torch.addmm(out.double(), a.double(), b.double(), beta=int(accumulate)))
    elif accumulate:
        out.addmm_(a.to(out.dtype), b.to(out.dtype))
    else:
        torch.mm(a.to(out.dtype), b.to(out.dtype), out=out)


@cache
def _has_out_dtype(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this device has GEMMs into float32. If not, the operands are upcast, which is slower."""
    operand = torch.zeros(16, 16, dtype=dtype, device=device)
    out = torch.zeros(16, 16, device=device).float()
    try:
        _torch.addmm(out, operand, operand, out_dtype=out.dtype, out=out)
    except (RuntimeError, TypeError):
        return False
    return True
