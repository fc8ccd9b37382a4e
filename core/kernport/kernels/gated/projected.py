"""mlp_activation, as one elementwise pass in each direction. A `GATED` row is the gate, and then up."""

import triton
import triton.language as tl

from kernport.kernels.blocks import (
    VARY_WITH_SIZE,
    block_grid,
    common_vector,
    dense_starts,
    load_wide,
    locate_block,
)
from kernport.kernels.gated import share_and_slope
from kernport.kernels.gated.blocks import Gated
from kernport.kernels.rows import all_tensors
from kernport.kernels.tiles import block_columns, count_turns, known_multiple, pick_tile
from kernport.records import Bind, Config, Launch, Runner


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The activation and its derivative."""
    if ACTIVATION == "squared_relu":
        positive = tl.where(x < 0, 0.0, x)
        value, derivative = positive * positive, 2 * positive
    else:
        share, slope = share_and_slope(x, ACTIVATION)
        value, derivative = x * share, share + x * slope
    return value, derivative


@triton.jit
def _locate(
    tile: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor, GATED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr, INDEX: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The tile's offsets in the input and in the result, and its mask."""
    _, rows, block = locate_block(tile, n_blocks, n_rows, BLOCK_ROWS)
    starts, cols = dense_starts(rows, width, VECTOR, False), block_columns(block, BLOCK_N, INDEX)
    return (
        starts * (1 + GATED) + cols,
        starts + cols,
        (rows < n_rows) & (cols < known_multiple(width, VECTOR)),
    )


@triton.jit(do_not_specialize=VARY_WITH_SIZE)
def projected_forward(
    x_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        x_offsets, y_offsets, mask = _locate(
            tile, n_blocks, n_rows, width, GATED, BLOCK_ROWS, BLOCK_N, VECTOR, INDEX
        )
        y, _ = _activate(load_wide(x_ptr + x_offsets, mask), ACTIVATION)
        if GATED:
            y *= load_wide(x_ptr + known_multiple(width, VECTOR) + x_offsets, mask)
        tl.store(y_ptr + y_offsets, y, mask)


@triton.jit(do_not_specialize=VARY_WITH_SIZE)
def projected_backward(
    dy_ptr: tl.tensor, x_ptr: tl.tensor, dx_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, True, INDEX)
        x_offsets, y_offsets, mask = _locate(
            tile, n_blocks, n_rows, width, GATED, BLOCK_ROWS, BLOCK_N, VECTOR, INDEX
        )
        dy = load_wide(dy_ptr + y_offsets, mask)
        y, derivative = _activate(load_wide(x_ptr + x_offsets, mask), ACTIVATION)
        if GATED:
            up_offsets = known_multiple(width, VECTOR) + x_offsets
            up = load_wide(x_ptr + up_offsets, mask)
            tl.store(dx_ptr + up_offsets, dy * y, mask)
            y, derivative = y * up, derivative * up
        tl.store(dx_ptr + x_offsets, dy * derivative, mask)
        if y_ptr is not None:
            tl.store(y_ptr + y_offsets, y, mask)


class Projected(Gated):
    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        grid, arguments = block_grid(launch, config)
        function = projected_backward if launch.kernel.backward else projected_forward
        return bind(function, grid, all_tensors(launch), **arguments | {"VECTOR": common_vector(launch)})
