"""Tiles that are runs of a walk's elements, because a draw depends on an element's flat number."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from kernport.kernels.rows import limited_grid
from kernport.kernels.tiles import known_multiple
from kernport.kernels.walks import WalkSchedule, strided_offsets, walk_arguments
from kernport.records import Bind, Config, Launch, Runner, TensorInfo
from kernport.tuning.sizes import ceil_div

VARY_WITH_SIZE = ["n_tiles", "count"]


@triton.jit
def run_offsets(
    index: tl.tensor, width: tl.tensor,
    rows0: tl.tensor, rows1: tl.tensor, cols0: tl.tensor, cols1: tl.tensor,
    r0: tl.tensor, r1: tl.tensor, r2: tl.tensor, c0: tl.tensor, c1: tl.tensor, c2: tl.tensor,
    VECTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`width` is None where the walk is one row, as for dense tensors, which then need no division."""
    rows, cols = index, index
    if width is not None:
        rows, cols = index // known_multiple(width, VECTOR), index % known_multiple(width, VECTOR)
    return strided_offsets(rows, cols, rows0, rows1, cols0, cols1, r0, r1, r2, c0, c1, c2, VECTOR)


@triton.jit
def load_run(pointers: tl.tensor, index: tl.tensor, count: tl.tensor, is_full: tl.tensor) -> tl.tensor:
    """A full tile takes no mask, and so stays vectorized at any count."""
    if pointers.numel == 1:
        return tl.load(pointers)
    else:
        return tl.load(pointers) if is_full else tl.load(pointers, index < count, 0)


@triton.jit
def store_run(
    pointers: tl.tensor, values: tl.tensor, index: tl.tensor, count: tl.tensor, is_full: tl.tensor
) -> None:
    if is_full:
        tl.store(pointers, values)
    else:
        tl.store(pointers, values, index < count)


class Runs(WalkSchedule):
    def default_block(self, launch: Launch) -> int:
        return 1024

    def intermediate_bytes(self, launch: Launch) -> int:
        return 192

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return (max(config.meta["BLOCK"], 4),)  # one counter's words

    def bind_runs(
        self, launch: Launch, config: Config, bind: Bind, function: Any,
        tensors: Sequence[TensorInfo | None], operands: Sequence[str], **arguments: Any,
    ) -> Runner:  # fmt: skip
        walk, (block,) = self.walk(launch), self.tile(launch, config)
        count = walk.n_rows * walk.width
        grid, loop = limited_grid(launch, config, ceil_div(count, block))
        strides = walk_arguments(launch, walk, *operands) | (
            {} if walk.rows else {"width": None, "VECTOR": 1}
        )
        return bind(function, grid, tensors, **strides, **loop, **arguments, count=count, BLOCK=block)
