"""Fused swiglu and geglu, as one elementwise pass in each direction.

The forward reads two tensors and writes one. The backward recomputes the activation, so it reads three and
writes two.
"""

import triton
import triton.language as tl

from kernport.kernels.blocks import (
    VARY_WITH_SIZE,
    Blockwise,
    block_grid,
    dense_starts,
    load_wide,
    locate_block,
    piece_columns,
    row_starts,
)
from kernport.kernels.gated import share_and_slope
from kernport.kernels.rows import all_tensors
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.records import Bind, Config, Launch, Runner


@triton.jit(do_not_specialize=VARY_WITH_SIZE)
def gated_forward(
    gate_ptr: tl.tensor, up_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    gate_group_stride: tl.tensor, gate_row_stride: tl.tensor,
    up_group_stride: tl.tensor, up_row_stride: tl.tensor,
    ACTIVATION: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, PEEL: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        group, rows, block = locate_block(
            pick_tile(trip, n_tiles, False, INDEX), n_blocks, n_rows, BLOCK_ROWS
        )
        index = group * n_rows + rows
        gate_rows = gate_ptr + row_starts(group, rows, gate_group_stride, gate_row_stride, VECTOR, PEEL)
        up_rows = up_ptr + row_starts(group, rows, up_group_stride, up_row_stride, VECTOR, PEEL)
        for piece in tl.static_range(1 + PEEL):
            cols, _, mask = piece_columns(index * width, block, width, piece, BLOCK_N, VECTOR, PEEL, INDEX)
            mask &= rows < n_rows
            gate, up = load_wide(gate_rows + cols, mask), load_wide(up_rows + cols, mask)
            share, _ = share_and_slope(gate, ACTIVATION)
            tl.store(y_ptr + dense_starts(index, width, VECTOR, PEEL) + cols, gate * share * up, mask)


@triton.jit(do_not_specialize=VARY_WITH_SIZE)
def gated_backward(
    dy_ptr: tl.tensor, gate_ptr: tl.tensor, up_ptr: tl.tensor, dgate_ptr: tl.tensor, dup_ptr: tl.tensor,
    y_ptr: tl.tensor, n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    dy_group_stride: tl.tensor, dy_row_stride: tl.tensor,
    gate_group_stride: tl.tensor, gate_row_stride: tl.tensor,
    up_group_stride: tl.tensor, up_row_stride: tl.tensor,
    ACTIVATION: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, PEEL: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        group, rows, block = locate_block(pick_tile(trip, n_tiles, True, INDEX), n_blocks, n_rows, BLOCK_ROWS)
        index = group * n_rows + rows
        dy_rows = dy_ptr + row_starts(group, rows, dy_group_stride, dy_row_stride, VECTOR, PEEL)
        gate_rows = gate_ptr + row_starts(group, rows, gate_group_stride, gate_row_stride, VECTOR, PEEL)
        up_rows = up_ptr + row_starts(group, rows, up_group_stride, up_row_stride, VECTOR, PEEL)
        for piece in tl.static_range(1 + PEEL):
            cols, _, mask = piece_columns(index * width, block, width, piece, BLOCK_N, VECTOR, PEEL, INDEX)
            mask &= rows < n_rows
            offsets = dense_starts(index, width, VECTOR, PEEL) + cols
            dy, gate = load_wide(dy_rows + cols, mask), load_wide(gate_rows + cols, mask)
            share, slope = share_and_slope(gate, ACTIVATION)
            up = load_wide(up_rows + cols, mask)  # the compiler drops it if only `dup` is wanted
            if dgate_ptr is not None:
                tl.store(dgate_ptr + offsets, dy * up * (share + gate * slope), mask)
            if y_ptr is not None:
                tl.store(y_ptr + offsets, gate * share * up, mask)
            if dup_ptr is not None:
                tl.store(dup_ptr + offsets, dy * gate * share, mask)


class Gated(Blockwise):
    def tile_elements(self, launch: Launch) -> int:
        return 2048

    def live_tiles(self, launch: Launch) -> int:
        return 7 if launch.kernel.backward else 6

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        grid, arguments = block_grid(launch, config)
        function = gated_backward if launch.kernel.backward else gated_forward
        return bind(function, grid, all_tensors(launch), **arguments)
