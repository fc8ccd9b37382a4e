"""Online softmax with one accumulator (running max and sum of exp) per run of adjacent columns.

A run of one vector lies within one thread. So the loop needs no barrier, and rescales once per vector.
"""

import triton
import triton.language as tl

from kernport.kernels.rows import row_tensors, rows_interleave
from kernport.kernels.softmaxes.formulas import exp_for_sum
from kernport.records import Config, Launch


@triton.jit
def online_softmax_step(x: tl.tensor, maxes: tl.tensor, sum_exps: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The accumulators, each [rows, runs], updated with the block `x`."""
    runs = tl.reshape(x, [x.shape[0], maxes.shape[1], x.shape[1] // maxes.shape[1]])
    new_maxes = tl.maximum(maxes, tl.max(runs, 2))
    rescaled = sum_exps * exp_for_sum(maxes - new_maxes)
    return new_maxes, rescaled + tl.sum(exp_for_sum(runs - new_maxes[:, :, None]), 2)


@triton.jit
def run_sums(values: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """The sum of each `RUN` adjacent columns, as [rows, runs]."""
    return tl.sum(tl.reshape(values, [values.shape[0], values.shape[1] // RUN, RUN]), 2)


def choose_run(launch: Launch, config: Config, vector: int) -> int:
    """The `RUN` argument: one vector, or the whole block where that adds no barrier to the loop.

    It adds none on a scratchpad, with a single block, or with one row per thread.
    """
    block_n: int = config.meta["BLOCK_N"]
    if not launch.memory_model.has_threads or launch.sizes["width"] <= block_n:
        return block_n
    threads = (config.num_warps or launch.profile.max_warps) * launch.profile.warp_size
    if rows_interleave(launch) and config.meta["BLOCK_ROWS"] >= threads:
        return block_n
    x = row_tensors(launch)[0]
    return min(block_n, vector, 16 // x.dtype.itemsize) if x.aligned else 1
