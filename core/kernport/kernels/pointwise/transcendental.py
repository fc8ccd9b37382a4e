"""The formulas that are Triton's own functions. The others are in `kernels.elementary`."""

import triton
import triton.language as tl


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    return tl.log(x)


@triton.jit
def log2(x: tl.tensor) -> tl.tensor:
    return tl.log2(x)


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(x)
