"""The formulas of copies, casts and fills. The compiler drops the load of an operand that goes unused."""

import triton
import triton.language as tl


@triton.jit
def copy(old: tl.tensor, new: tl.tensor) -> tl.tensor:
    return new


@triton.jit
def arange_like(old: tl.tensor, start: tl.tensor, step: tl.tensor, position: tl.tensor) -> tl.tensor:
    return start + step * position
