"""Avoids inf - inf = NaN in formulas that subtract a shift or a correction."""

import triton
import triton.language as tl


@triton.jit
def finite_part(x: tl.tensor) -> tl.tensor:
    """`x`, with 0 in place of infinities and NaN."""
    return tl.where(tl.abs(x) < float("inf"), x, 0.0)
