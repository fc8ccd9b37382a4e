"""kron. A program holds a tile of one factor, spread over the result's columns, and multiplies it by several
rows of the other. So it gathers far fewer elements than it writes."""

from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl

from kernport.kernels.rows import limited_grid
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.kernels.walks import (
    VARY_WITH_SIZE,
    Walking,
    load_operand,
    offsets_of,
    shape_tile,
    side_offsets,
    store_tile,
    strides_of,
    tile_columns,
    tile_rows,
    walk_arguments,
    walk_grid,
    widen,
)
from kernport.records import Bind, Config, Launch, Runner
from kernport.tuning import ConfigKey
from kernport.tuning.sizes import ceil_div


@triton.jit(do_not_specialize=[*VARY_WITH_SIZE, "n_held_tiles", "n_laps", "laps_per_tile"])
def multiply_tiles(
    held_ptr: tl.tensor, other_ptr: tl.tensor, y_ptr: tl.tensor, n_tiles: tl.tensor, n_blocks: tl.tensor,
    n_held_tiles: tl.tensor, n_laps: tl.tensor, laps_per_tile: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    rows0: tl.tensor, rows1: tl.tensor, cols0: tl.tensor, cols1: tl.tensor,
    laps0: tl.tensor, laps1: tl.tensor,
    held_r0: tl.tensor, held_r1: tl.tensor, held_r2: tl.tensor, held_c0: tl.tensor, held_c1: tl.tensor,
    other_r0: tl.tensor, other_r1: tl.tensor, other_r2: tl.tensor, other_c0: tl.tensor, other_c1: tl.tensor,
    y_r0: tl.tensor, y_r1: tl.tensor, y_r2: tl.tensor,
    lap_r0: tl.tensor, lap_r1: tl.tensor, lap_r2: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr, INDEX: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """A lap is a row of the other factor, and `lap_r0` and so on are the result's strides along those."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        first_lap, tile = tile // n_held_tiles * laps_per_tile, tile % n_held_tiles
        rows, row_mask = tile_rows(tile // n_blocks, n_rows, BLOCK_ROWS)
        cols, col_mask = tile_columns(tile % n_blocks, width, BLOCK_N, VECTOR)
        at = offsets_of(
            rows, cols, rows0, rows1, cols0, cols1, held_r0, held_r1, held_r2, held_c0, held_c1, None, 1
        )
        held = widen(load_operand(held_ptr + at, row_mask, col_mask, held_r0, held_c0, ""))
        others = other_ptr + offsets_of(
            rows, cols, None, None, cols0, cols1, None, None, None, other_c0, other_c1, None, 1
        )
        targets = y_ptr + offsets_of(
            rows, cols, rows0, rows1, None, None, y_r0, y_r1, y_r2, 1, None, None, VECTOR
        )
        for count in range(tl.minimum(laps_per_tile, n_laps - first_lap)):
            source, target = others, targets
            if other_r0 is not None:
                source += side_offsets(first_lap + count, laps0, laps1, other_r0, other_r1, other_r2, 1)
            if lap_r0 is not None:
                target += known_multiple(
                    side_offsets(first_lap + count, laps0, laps1, lap_r0, lap_r1, lap_r2, 1), VECTOR
                )
            store_tile(
                target,
                held * widen(load_operand(source, None, col_mask, None, other_c0, "")),
                row_mask,
                col_mask,
            )


class Product(Walking):
    config_keys = Walking.config_keys | {"RUN": ConfigKey(), "LAPS": ConfigKey()}

    def elements(self, launch: Launch) -> int:
        return 4096

    def element_bytes(self, launch: Launch) -> int:
        return 64

    def configs(self, launch: Launch) -> list[Config]:
        return [config.with_meta(RUN=2048, LAPS=8) for config in super().configs(launch)]

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        columns = config.meta["RUN"] // launch.tensor("y").dtype.itemsize
        walk, elements = self.walk(launch), config.meta["BLOCK"]
        return shape_tile(launch, walk, elements, max(columns, elements // walk.n_rows))

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        walk, laps, held = self.walk(launch), launch.scalars["laps"], launch.scalars["held"]
        other = "b" if held == "a" else "a"
        _, arguments = walk_grid(launch, config, walk, self.tile(launch, config))
        n_held_tiles, n_laps = arguments["n_tiles"], laps.n_rows
        groups = max(ceil_div(n_laps, config.meta["LAPS"]), min(n_laps, launch.profile.cores // n_held_tiles))
        laps_per_tile = ceil_div(n_laps, groups)
        grid, loop_args = limited_grid(launch, config, n_held_tiles * ceil_div(n_laps, laps_per_tile))
        along_laps = walk_arguments(launch, laps, "y")
        arguments |= walk_arguments(launch, walk, "y") | loop_args | _renamed(along_laps, "rows", "laps")
        arguments |= _renamed(strides_of(walk, held), held, "held") | _renamed(along_laps, "y", "lap")
        arguments |= _renamed(strides_of(laps, other), other, "other")
        arguments |= {"n_held_tiles": n_held_tiles, "n_laps": n_laps, "laps_per_tile": laps_per_tile}
        multiply = bind(
            multiply_tiles, grid, [launch.tensors[name] for name in (held, other, "y")], **arguments
        )
        return multiply if held == "a" else lambda a, b, y: multiply(b, a, y)


def _renamed(arguments: Mapping[str, Any], old: str, new: str) -> dict[str, Any]:
    return {new + name.removeprefix(old): value for name, value in arguments.items() if name.startswith(old)}
