"""The Kronecker product.

A program holds a tile of one factor, expanded to the output's columns, and multiplies it by several rows of
the other. So it gathers far fewer elements than it writes.
"""

from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl

from kernport.kernels.rows import limited_grid
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.kernels.walks import (
    VARY_WITH_SIZE,
    WalkSchedule,
    load_operand,
    side_offsets,
    store_tile,
    stride_arguments,
    strided_offsets,
    tile_columns,
    tile_rows,
    tile_shape,
    walk_arguments,
    walk_grid,
    widen,
)
from kernport.records import Bind, Config, Launch, Runner
from kernport.tuning import ConfigKey
from kernport.tuning.sizes import ceil_div


@triton.jit(do_not_specialize=[*VARY_WITH_SIZE, "n_held_tiles", "n_steps", "steps_per_tile"])
def kron(
    held_ptr: tl.tensor, other_ptr: tl.tensor, y_ptr: tl.tensor, n_tiles: tl.tensor, n_blocks: tl.tensor,
    n_held_tiles: tl.tensor, n_steps: tl.tensor, steps_per_tile: tl.tensor,
    n_rows: tl.tensor, width: tl.tensor, rows0: tl.tensor, rows1: tl.tensor, cols0: tl.tensor,
    cols1: tl.tensor, steps0: tl.tensor, steps1: tl.tensor,
    held_r0: tl.tensor, held_r1: tl.tensor, held_r2: tl.tensor, held_c0: tl.tensor, held_c1: tl.tensor,
    other_r0: tl.tensor, other_r1: tl.tensor, other_r2: tl.tensor, other_c0: tl.tensor, other_c1: tl.tensor,
    y_r0: tl.tensor, y_r1: tl.tensor, y_r2: tl.tensor,
    step_r0: tl.tensor, step_r1: tl.tensor, step_r2: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr, INDEX: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """A step is one row of the other factor. `step_r0` to `step_r2` are y's strides along those rows."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        first_step, tile = tile // n_held_tiles * steps_per_tile, tile % n_held_tiles
        rows, row_mask = tile_rows(tile // n_blocks, n_rows, BLOCK_ROWS)
        cols, col_mask = tile_columns(tile % n_blocks, width, BLOCK_N, VECTOR)
        offsets = strided_offsets(
            rows, cols, rows0, rows1, cols0, cols1, held_r0, held_r1, held_r2, held_c0, held_c1, None, 1
        )
        held = widen(load_operand(held_ptr + offsets, row_mask, col_mask, held_r0, held_c0, ""))
        others = other_ptr + strided_offsets(
            rows, cols, None, None, cols0, cols1, None, None, None, other_c0, other_c1, None, 1
        )
        targets = y_ptr + strided_offsets(
            rows, cols, rows0, rows1, None, None, y_r0, y_r1, y_r2, 1, None, None, VECTOR
        )
        for i in range(tl.minimum(steps_per_tile, n_steps - first_step)):
            source, target = others, targets
            if other_r0 is not None:
                source += side_offsets(first_step + i, steps0, steps1, other_r0, other_r1, other_r2, 1)
            if step_r0 is not None:
                target += known_multiple(
                    side_offsets(first_step + i, steps0, steps1, step_r0, step_r1, step_r2, 1), VECTOR
                )
            store_tile(
                target,
                held * widen(load_operand(source, None, col_mask, None, other_c0, "")),
                row_mask,
                col_mask,
            )


class Product(WalkSchedule):
    config_keys = WalkSchedule.config_keys | {"RUN": ConfigKey(), "LAPS": ConfigKey()}

    def default_block(self, launch: Launch) -> int:
        return 4096

    def intermediate_bytes(self, launch: Launch) -> int:
        return 64

    def configs(self, launch: Launch) -> list[Config]:
        return [config.with_meta(RUN=2048, LAPS=8) for config in super().configs(launch)]

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        columns = config.meta["RUN"] // launch.tensor("y").dtype.itemsize
        walk, elements = self.walk(launch), config.meta["BLOCK"]
        return tile_shape(launch, walk, elements, max(columns, elements // walk.n_rows))

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        walk, steps, held = self.walk(launch), launch.scalars["laps"], launch.scalars["held"]
        other = "b" if held == "a" else "a"
        _, arguments = walk_grid(launch, config, walk, self.tile(launch, config))
        n_held_tiles, n_steps = arguments["n_tiles"], steps.n_rows
        groups = max(
            ceil_div(n_steps, config.meta["LAPS"]), min(n_steps, launch.profile.cores // n_held_tiles)
        )
        steps_per_tile = ceil_div(n_steps, groups)
        grid, loop_args = limited_grid(launch, config, n_held_tiles * ceil_div(n_steps, steps_per_tile))
        along_steps = walk_arguments(launch, steps, "y")
        arguments |= walk_arguments(launch, walk, "y") | loop_args | _renamed(along_steps, "rows", "steps")
        arguments |= _renamed(stride_arguments(walk, held), held, "held") | _renamed(along_steps, "y", "step")
        arguments |= _renamed(stride_arguments(steps, other), other, "other")
        arguments |= {"n_held_tiles": n_held_tiles, "n_steps": n_steps, "steps_per_tile": steps_per_tile}
        multiply = bind(kron, grid, [launch.tensors[name] for name in (held, other, "y")], **arguments)
        return multiply if held == "a" else lambda a, b, y: multiply(b, a, y)


def _renamed(arguments: Mapping[str, Any], old: str, new: str) -> dict[str, Any]:
    return {new + name.removeprefix(old): value for name, value in arguments.items() if name.startswith(old)}
