"""kl_div. Its special values are those of PyTorch's `xlogy(target, target) - target * input`."""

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
from kernport.kernels.partial_sums import bind_summed_loss
from kernport.kernels.rows import all_tensors
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.records import Bind, Config, Launch, Runner


@triton.jit(do_not_specialize=VARY_WITH_SIZE)
def kl_forward(
    x_ptr: tl.tensor, target_ptr: tl.tensor, out_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor,
    target_group_stride: tl.tensor, target_row_stride: tl.tensor,
    REDUCES: tl.constexpr, LOG_TARGET: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, PEEL: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """`out` gets each program's partial sum if it `REDUCES`, and otherwise every term."""
    acc = tl.zeros([BLOCK_ROWS, BLOCK_N], tl.float32)
    edge_acc = tl.zeros([BLOCK_ROWS, 2 * VECTOR], tl.float32)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        group, rows, block = locate_block(
            pick_tile(trip, n_tiles, False, INDEX), n_blocks, n_rows, BLOCK_ROWS
        )
        row_offsets = group * x_group_stride + rows * x_row_stride
        x_rows = x_ptr + row_starts(group, rows, x_group_stride, x_row_stride, VECTOR, PEEL)
        target_rows = target_ptr + row_starts(
            group, rows, target_group_stride, target_row_stride, VECTOR, PEEL
        )
        for piece in tl.static_range(1 + PEEL):
            cols, _, mask = piece_columns(row_offsets, block, width, piece, BLOCK_N, VECTOR, PEEL, INDEX)
            mask &= rows < n_rows
            x, target = load_wide(x_rows + cols, mask), load_wide(target_rows + cols, mask)
            if LOG_TARGET:
                terms = tl.exp(target) * (target - x)
            else:
                terms = target * (tl.log(tl.where(target == 0, 1.0, target)) - x)
            if not REDUCES:
                tl.store(
                    out_ptr + dense_starts(group * n_rows + rows, width, VECTOR, PEEL) + cols, terms, mask
                )
            elif piece == 0:
                acc += terms
            else:
                edge_acc += terms
    if REDUCES:
        tl.store(out_ptr + tl.program_id(0), tl.sum(acc) + (tl.sum(edge_acc) if PEEL else 0.0))


@triton.jit(do_not_specialize=VARY_WITH_SIZE)
def kl_backward(
    upstream_ptr: tl.tensor, x_ptr: tl.tensor, target_ptr: tl.tensor, dx_ptr: tl.tensor,
    dtarget_ptr: tl.tensor, n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    divisor: tl.tensor, upstream_group_stride: tl.tensor, upstream_row_stride: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor,
    target_group_stride: tl.tensor, target_row_stride: tl.tensor,
    REDUCES: tl.constexpr, LOG_TARGET: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, PEEL: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        group, rows, block = locate_block(pick_tile(trip, n_tiles, True, INDEX), n_blocks, n_rows, BLOCK_ROWS)
        index = group * n_rows + rows
        upstream_starts = row_starts(group, rows, upstream_group_stride, upstream_row_stride, VECTOR, PEEL)
        x_starts = row_starts(group, rows, x_group_stride, x_row_stride, VECTOR, PEEL)
        target_rows = target_ptr + row_starts(
            group, rows, target_group_stride, target_row_stride, VECTOR, PEEL
        )
        for piece in tl.static_range(1 + PEEL):
            cols, _, mask = piece_columns(index * width, block, width, piece, BLOCK_N, VECTOR, PEEL, INDEX)
            mask &= rows < n_rows
            offsets, target = (
                dense_starts(index, width, VECTOR, PEEL) + cols,
                load_wide(target_rows + cols, mask),
            )
            if REDUCES:
                scale = tl.load(upstream_ptr).to(tl.float32) / divisor
            else:
                scale = load_wide(upstream_ptr + upstream_starts + cols, mask)
            prob = tl.exp(target) if LOG_TARGET else target
            if dtarget_ptr is not None:
                x = load_wide(x_ptr + x_starts + cols, mask)
                derivative = prob * (target - x + 1.0) if LOG_TARGET else tl.log(target) + target / target - x
                tl.store(dtarget_ptr + offsets, scale * derivative, mask)
            if dx_ptr is not None:
                tl.store(dx_ptr + offsets, -scale * prob, mask)


class KlDiv(Blockwise):
    def live_tiles(self, launch: Launch) -> int:
        return 6

    def tile_elements(self, launch: Launch) -> int:
        return 4096 // launch.tensor("target").dtype.itemsize if launch.kernel.backward else 4096

    def writes_partials(self, launch: Launch) -> bool:
        return launch.scalars["REDUCES"] and not launch.kernel.backward

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        grid, arguments = block_grid(launch, config)
        if not self.writes_partials(launch):
            return bind(
                kl_backward if launch.kernel.backward else kl_forward, grid, all_tensors(launch), **arguments
            )
        return bind_summed_loss(launch, config, bind, kl_forward, grid, ("x", "target"), arguments, n_sums=1)
