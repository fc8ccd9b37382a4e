"""Casts, with C's results on every device."""

import triton
import triton.language as tl

from kernport.kernels.walks import widen


@triton.jit
def convert(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """By way of a type that every device computes in, since not all have a cast between two narrow ones."""
    if x.dtype == DTYPE:
        return x
    elif tl.int1 == DTYPE:
        return widen(x) != 0
    elif DTYPE.is_floating():
        return widen(x).to(tl.float32).to(DTYPE)
    elif tl.int64 == DTYPE:
        return widen(x).to(DTYPE)
    else:
        return widen(x).to(tl.int32).to(DTYPE)
