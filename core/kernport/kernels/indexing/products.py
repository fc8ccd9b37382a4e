"""kron: each of the result's dims is two axes, one of each factor."""

import triton
import triton.language as tl

from kernport.kernels.rows import all_tensors
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.kernels.walks import (
    VARY_WITH_SIZE,
    Walking,
    bind_walk,
    deposit,
    fetch,
    place,
    shape_tile,
    strides_of,
    tile_columns,
    tile_rows,
    walk_arguments,
    widen,
)
from kernport.records import Bind, Config, Launch, Runner


@triton.jit(do_not_specialize=VARY_WITH_SIZE)
def multiply_tiles(
    a_ptr: tl.tensor, b_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    rows0: tl.tensor, rows1: tl.tensor, cols0: tl.tensor, cols1: tl.tensor,
    a_r0: tl.tensor, a_r1: tl.tensor, a_r2: tl.tensor, a_c0: tl.tensor, a_c1: tl.tensor, a_c2: tl.tensor,
    b_r0: tl.tensor, b_r1: tl.tensor, b_r2: tl.tensor, b_c0: tl.tensor, b_c1: tl.tensor, b_c2: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr, INDEX: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    for turn in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(turn, n_tiles, False, INDEX)
        rows, row_mask = tile_rows(tile // n_blocks, n_rows, BLOCK_ROWS)
        cols, col_mask = tile_columns(tile % n_blocks, width, BLOCK_N, VECTOR)
        at = place(rows, cols, rows0, rows1, cols0, cols1, a_r0, a_r1, a_r2, a_c0, a_c1, a_c2, 1)
        a = fetch(a_ptr + at, row_mask, col_mask, a_r0, a_c0, "")
        at = place(rows, cols, rows0, rows1, cols0, cols1, b_r0, b_r1, b_r2, b_c0, b_c1, b_c2, 1)
        b = fetch(b_ptr + at, row_mask, col_mask, b_r0, b_c0, "")
        at = place(rows, cols, None, None, None, None, width, None, None, 1, None, None, VECTOR)
        deposit(y_ptr + at, widen(a) * widen(b), row_mask, col_mask)


class Product(Walking):
    """`RUN` is the most columns of a tile. Its rows share the divisions that place them."""

    def elements(self, launch: Launch) -> int:
        return 4096

    def element_bytes(self, launch: Launch) -> int:
        return 64

    def configs(self, launch: Launch) -> list[Config]:
        return [config.with_meta(RUN=512) for config in super().configs(launch)]

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return shape_tile(launch, self.walk(launch), config.meta["BLOCK"], config.meta["RUN"])

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        walk = self.walk(launch)
        arguments = walk_arguments(launch, walk) | strides_of(walk, "a") | strides_of(walk, "b")
        return bind_walk(
            launch, config, bind, multiply_tiles, walk, all_tensors(launch), arguments, config.meta["RUN"]
        )
