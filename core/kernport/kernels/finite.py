"""Keeps infinite values infinite, where a formula would subtract them from themselves."""

import triton
import triton.language as tl


@triton.jit
def finite_part(x: tl.tensor) -> tl.tensor:
    """For a shift or a correction."""
    return tl.where(tl.abs(x) < float("inf"), x, 0.0)
