"""Casts several small contiguous tensors in one launch, each spread over all the programs."""

import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from kernport.kernels.rows import index_type
from kernport.records import Bind, Launch, Runner, TensorInfo
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two

_MAX_PAIRS = 6
_BYTES_PER_ELEMENT = 32


@triton.jit
def _copy(
    source: tl.tensor, target: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, INDEX: tl.constexpr
) -> None:
    if source is not None:
        for block in range(tl.program_id(0), tl.cdiv(count, BLOCK), tl.num_programs(0)):
            offsets = tl.cast(block, INDEX) * BLOCK + tl.arange(0, BLOCK)
            values = tl.load(source + offsets, offsets < count).to(tl.float32)
            tl.store(target + offsets, values, offsets < count)


@triton.jit
def copy_pairs(
    source0: tl.tensor, target0: tl.tensor, source1: tl.tensor, target1: tl.tensor,
    source2: tl.tensor, target2: tl.tensor, source3: tl.tensor, target3: tl.tensor,
    source4: tl.tensor, target4: tl.tensor, source5: tl.tensor, target5: tl.tensor,
    count0: tl.tensor, count1: tl.tensor, count2: tl.tensor, count3: tl.tensor, count4: tl.tensor,
    count5: tl.tensor, BLOCK: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    _copy(source0, target0, count0, BLOCK, INDEX)
    _copy(source1, target1, count1, BLOCK, INDEX)
    _copy(source2, target2, count2, BLOCK, INDEX)
    _copy(source3, target3, count3, BLOCK, INDEX)
    _copy(source4, target4, count4, BLOCK, INDEX)
    _copy(source5, target5, count5, BLOCK, INDEX)


def bind_copies(launch: Launch, bind: Bind, pairs: Sequence[tuple[TensorInfo, TensorInfo]]) -> Runner:
    """The runner takes each source and then its target."""
    if not pairs:
        return lambda: None
    model, absent = launch.memory_model, [None] * 2 * (_MAX_PAIRS - len(pairs))
    counts = [math.prod(source.shape) for source, _ in pairs]
    block = clamp_to_power_of_two(launch.profile.budget_bytes // _BYTES_PER_ELEMENT, 1, 1024)
    copy = (bind.using(num_warps=4, num_stages=None) if model.has_threads else bind)(
        copy_pairs,
        (min(ceil_div(max(counts), block), model.programs(launch.profile.cores, 4)),),
        [*(info for pair in pairs for info in pair), *absent],
        **{f"count{at}": count for at, count in enumerate([*counts, *[0] * (len(absent) // 2)])},
        BLOCK=block,
        INDEX=index_type(launch),
    )

    def run(*tensors: Any) -> None:
        copy(*tensors, *absent)

    return run
