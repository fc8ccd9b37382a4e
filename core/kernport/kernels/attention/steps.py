"""Which steps a tile takes. Four bounds tell: `start <= low <= high <= stop`.

Its rows see nothing outside `start` and `stop`, and everything between `low` and `high`. So only the steps at
the two edges pay for comparisons. Causal bounds are computed, and those of a mask come from a survey.
"""

import triton
import triton.language as tl


@triton.jit
def in_steps(
    start: tl.tensor, low: tl.tensor, high: tl.tensor, stop: tl.tensor, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """From rows, whose bounds need not be in order."""
    start = start // BLOCK_N
    stop = tl.maximum(start, tl.cdiv(stop, BLOCK_N))
    low = tl.minimum(tl.maximum(start, tl.cdiv(low, BLOCK_N)), stop)
    return start, low, tl.minimum(tl.maximum(low, high // BLOCK_N), stop), stop


@triton.jit
def count_steps(
    start: tl.tensor, low: tl.tensor, high: tl.tensor, stop: tl.tensor, EDGE: tl.constexpr
) -> tl.tensor:
    """With `GUARDS`, callers skip a loop of none: where it might not run, a GPU's assembler serializes its
    products. A scratchpad's compiler cannot place sums that pass through such a branch."""
    return low - start + stop - high if EDGE else high - low


@triton.jit
def find_step(
    index: tl.tensor, start: tl.tensor, low: tl.tensor, high: tl.tensor,
    EDGE: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Its first row."""
    if EDGE:
        return (start + index + tl.where(start + index < low, 0, high - low)) * BLOCK_N
    else:
        return (low + index) * BLOCK_N
