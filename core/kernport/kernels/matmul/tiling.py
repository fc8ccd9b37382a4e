"""Chooses a product's tile, and into how many parts its depth is split, by an estimate of the time."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

from kernport.tuning.sizes import ceil_div

# Times are in multiply-adds of one core. The ratios are an H100's, and only their order of size matters.
_A_LOADED_ELEMENT = 64
_A_STEP_OF_DEPTH = 4096
_A_TILES_ENDS = 128  # in steps of depth
_A_LAUNCH = 16_000_000
_A_PARTS_ELEMENT = 1500
_AN_ELEMENT_FROM_MEMORY = 470
_LONGEST_SIDE = 256


class Tiling(NamedTuple):
    rows: int
    columns: int
    parts: int


@lru_cache(maxsize=256)
def choose_tiling(
    batches: int, rows: int, columns: int, depth: int, *, cores: int, least: int, most_elements: int
) -> Tiling:
    """Large tiles load the least for their work, but may leave cores idle in the last wave."""

    reading = _AN_ELEMENT_FROM_MEMORY * batches * depth * (rows + columns) // cores

    def count_tiles(height: int, width: int) -> int:
        return batches * ceil_div(rows, height) * ceil_div(columns, width)

    def time(tiling: Tiling) -> int:
        height, width, parts = tiling
        step = height * width + _A_LOADED_ELEMENT * (height + width) + _A_STEP_OF_DEPTH
        waves = ceil_div(count_tiles(height, width) * parts, cores)
        adding = _A_LAUNCH + _A_PARTS_ELEMENT * parts * batches * rows * columns // cores
        work = waves * step * (ceil_div(depth, parts) + _A_TILES_ENDS)
        # Memory's time hides most of the work, and then a split gains nothing.
        return max(work, reading + work // 8) + adding * (parts > 1)

    sides = [least << doubling for doubling in range((_LONGEST_SIDE // least).bit_length())]
    candidates = [
        Tiling(height, width, parts)
        for height, width in product(sides, sides)
        if height * width <= max(most_elements, least**2)
        for parts in (1, max(1, cores // count_tiles(height, width)))
    ]
    return min(candidates, key=time)
