"""A running maximum and sum of exponentials, kept for each run of neighbouring columns.

A run of one vector lies in one thread. So the loop has no barrier, and rescales once a vector.
"""

import triton
import triton.language as tl

from kernport.kernels.rows import row_tensors, rows_interleave
from kernport.kernels.softmaxes.formulas import exp_for_sum
from kernport.records import Config, Launch

__all__ = ["run_sums"]


@triton.jit
def online_softmax_step(x: tl.tensor, peaks: tl.tensor, totals: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The peaks and totals, each [rows, runs], after one more block."""
    runs = tl.reshape(x, [x.shape[0], peaks.shape[1], x.shape[1] // peaks.shape[1]])
    raised = tl.maximum(peaks, tl.max(runs, 2))
    return raised, totals * exp_for_sum(peaks - raised) + tl.sum(exp_for_sum(runs - raised[:, :, None]), 2)


@triton.jit
def run_sums(values: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """The sum of each `RUN` neighbouring columns: [rows, runs]."""
    return tl.sum(tl.reshape(values, [values.shape[0], values.shape[1] // RUN, RUN]), 2)


def choose_run(launch: Launch, config: Config, vector: int) -> int:
    """The `RUN` argument: one vector, or the whole block where no barrier is at stake.

    That is so in a scratchpad, with one block, or with a row a thread.
    """
    block_n: int = config.meta["BLOCK_N"]
    if not launch.memory_model.has_threads or launch.sizes["width"] <= block_n:
        return block_n
    threads = (config.num_warps or launch.profile.max_warps) * launch.profile.warp_size
    if rows_interleave(launch) and config.meta["BLOCK_ROWS"] >= threads:
        return block_n
    x = row_tensors(launch)[0]
    return min(block_n, vector, 16 // x.dtype.itemsize) if x.aligned else 1
