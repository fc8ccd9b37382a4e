"""The bounds of a tile's inner loop: `start <= full_start <= full_stop <= stop`.

Everything outside `start` and `stop` is masked out, and nothing between `full_start` and `full_stop` is. So
only the `MASKED` steps at the two edges pay for masking. Causal and windowed bounds are computed, and a
mask's come from `find_mask_bounds`.

A packed sequence has few steps, so a second loop would spend much of its time on filling the pipeline. There,
all the steps go in the first loop, and those outside the *inner* bounds branch to their masking.
"""

import triton
import triton.language as tl


@triton.jit
def bounds_in_steps(
    start: tl.tensor, full_start: tl.tensor, full_stop: tl.tensor, stop: tl.tensor, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Converts bounds in rows, which need not be ordered, to ordered bounds in steps of `BLOCK_N`."""
    start = start // BLOCK_N
    stop = tl.maximum(start, tl.cdiv(stop, BLOCK_N))
    full_start = tl.minimum(tl.maximum(start, tl.cdiv(full_start, BLOCK_N)), stop)
    return start, full_start, tl.minimum(tl.maximum(full_start, full_stop // BLOCK_N), stop), stop


@triton.jit
def count_steps(
    start: tl.tensor, full_start: tl.tensor, full_stop: tl.tensor, stop: tl.tensor, MASKED: tl.constexpr
) -> tl.tensor:
    """The trip count of the masked loop, or of the unmasked one.

    With `SKIP_EMPTY`, callers branch around an empty loop, because a GPU's assembler serializes the dots of a
    loop that might not run. A scratchpad's compiler cannot place an accumulator that crosses such a branch.
    """
    return full_start - start + stop - full_stop if MASKED else full_stop - full_start


@triton.jit
def step_start(
    index: tl.tensor, start: tl.tensor, full_start: tl.tensor, full_stop: tl.tensor,
    MASKED: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The first row of the loop's step `index`."""
    if MASKED:
        return (start + index + tl.where(start + index < full_start, 0, full_stop - full_start)) * BLOCK_N
    else:
        return (full_start + index) * BLOCK_N
