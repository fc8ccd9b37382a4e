"""swiglu and geglu, in one pass each way. Every activation here is x * share(x)."""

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
from kernport.kernels.rows import all_tensors
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.records import Bind, Config, Launch, Runner

__all__ = ["share_and_slope"]

_SQRT_8_OVER_PI = tl.constexpr(1.5957691216057308)
_CUBIC = tl.constexpr(0.044715)


@triton.jit
def _sigmoid_and_slope(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """By symmetry, so that the slope needs no 1 - sigmoid, which cancels."""
    decay = tl.exp2(tl.abs(z) * -1.4426950408889634)
    larger = 1.0 / (1.0 + decay)
    return tl.where(z < 0, decay * larger, larger), decay * larger * larger


@triton.jit
def share_and_slope(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The share of x that passes, and that share's derivative."""
    if ACTIVATION == "silu":
        share, slope = _sigmoid_and_slope(x)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh z) / 2 is the sigmoid of 2 z
        share, slope = _sigmoid_and_slope(x * (_SQRT_8_OVER_PI + _SQRT_8_OVER_PI * _CUBIC * x * x))
        slope *= _SQRT_8_OVER_PI + 3 * _SQRT_8_OVER_PI * _CUBIC * x * x
    else:
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return share, slope


@triton.jit(do_not_specialize=VARY_WITH_SIZE)
def gated_forward(
    gate_ptr: tl.tensor, up_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    gate_group_stride: tl.tensor, gate_row_stride: tl.tensor,
    up_group_stride: tl.tensor, up_row_stride: tl.tensor,
    ACTIVATION: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, PEEL: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    for turn in range(count_turns(n_tiles, PERSISTENT)):
        group, rows, block = locate_block(
            pick_tile(turn, n_tiles, False, INDEX), n_blocks, n_rows, BLOCK_ROWS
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
    for turn in range(count_turns(n_tiles, PERSISTENT)):
        group, rows, block = locate_block(pick_tile(turn, n_tiles, True, INDEX), n_blocks, n_rows, BLOCK_ROWS)
        index = group * n_rows + rows
        dy_rows = dy_ptr + row_starts(group, rows, dy_group_stride, dy_row_stride, VECTOR, PEEL)
        gate_rows = gate_ptr + row_starts(group, rows, gate_group_stride, gate_row_stride, VECTOR, PEEL)
        up_rows = up_ptr + row_starts(group, rows, up_group_stride, up_row_stride, VECTOR, PEEL)
        for piece in tl.static_range(1 + PEEL):
            cols, _, mask = piece_columns(index * width, block, width, piece, BLOCK_N, VECTOR, PEEL, INDEX)
            mask &= rows < n_rows
            at = dense_starts(index, width, VECTOR, PEEL) + cols
            dy, gate = load_wide(dy_rows + cols, mask), load_wide(gate_rows + cols, mask)
            share, slope = share_and_slope(gate, ACTIVATION)
            up = load_wide(up_rows + cols, mask)  # the compiler drops it if only `dup` is wanted
            if dgate_ptr is not None:
                tl.store(dgate_ptr + at, dy * up * (share + gate * slope), mask)
            if y_ptr is not None:
                tl.store(y_ptr + at, gate * share * up, mask)
            if dup_ptr is not None:
                tl.store(dup_ptr + at, dy * gate * share, mask)


class Gated(Blockwise):
    def tile_elements(self, launch: Launch) -> int:
        return 2048

    def live_tiles(self, launch: Launch) -> int:
        return 7 if launch.kernel.backward else 6

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        grid, arguments = block_grid(launch, config)
        function = gated_backward if launch.kernel.backward else gated_forward
        return bind(function, grid, all_tensors(launch), **arguments)
