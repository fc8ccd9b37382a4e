"""The 2-norm of many tensors, in one read. Each block leaves a partial sum, so the order is fixed."""

from typing import Any

import torch
import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide
from kernport.kernels.optimizers.batches import Batched, Batches, Segment
from kernport.kernels.walks import tail_columns, tile_columns
from kernport.records import Bind, Config, Launch, Runner, TensorInfo
from kernport.tuning.sizes import ceil_div


@triton.jit
def _squares(scale_ptr: tl.tensor, x_ptr: tl.tensor, cols: tl.tensor, mask: tl.tensor) -> tl.tensor:
    x = load_wide(x_ptr + cols, mask)
    if scale_ptr is not None:
        x *= 1 / tl.load(scale_ptr)
    return tl.sum(tl.sum(x * x, 1), 0)


@triton.jit
def sum_squares(
    scale_ptr: tl.tensor, partial_ptr: tl.tensor, x_ptr: tl.tensor, size: tl.tensor, block: tl.tensor,
    BLOCK: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    cols, mask = tile_columns(block, size, BLOCK, VECTOR)
    total = _squares(scale_ptr, x_ptr, cols, mask)
    if VECTOR > 1:  # noqa: SIM102 - decided at compile time
        if (block == 0) & (size % VECTOR != 0):
            tail, tail_mask = tail_columns(block, size, VECTOR)
            total += _squares(scale_ptr, x_ptr, tail, tail_mask)
    tl.store(partial_ptr, total)


@triton.jit(do_not_specialize=["n_partials"])
def finish_norm(
    partials_ptr: tl.tensor, norm_ptr: tl.tensor, n_partials: tl.tensor, BLOCK: tl.constexpr
) -> None:
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n_partials, BLOCK):
        at = start + tl.arange(0, BLOCK)
        sums += load_wide(partials_ptr + at, at < n_partials)
    tl.store(norm_ptr, tl.sqrt(tl.sum(sums)))


_SEGMENT = Segment(sum_squares, ("scale", "partials"), ("x",), per_block="partials")


class TotalNorm(Batched):
    def default_block(self, launch: Launch) -> int:
        return 8192

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        numbers = range(launch.scalars["count"])
        n_partials = sum(ceil_div(launch.tensor(f"x{at}").shape[0], config.meta["BLOCK"]) for at in numbers)
        partials = TensorInfo.dense([max(n_partials, 1)], torch.float32)
        batches, allocate = Batches(launch, config, bind, partials=partials), bind.allocator(partials)
        steps = batches.bind_segments(_SEGMENT, numbers)
        steps.append(batches.bind_small(finish_norm, ["partials", "norm"], 8, n_partials=n_partials))

        def run(*tensors: Any) -> None:
            tensors = (*tensors, None, allocate())
            for step in steps:
                step(tensors)

        return run
