"""The cost model that picks a GEMM's tile and split-K factor."""

import math
from functools import cache, lru_cache
from itertools import product
from typing import NamedTuple

from kernport.symbolic.numbers import guarded

# Costs are in one core's multiply-adds. The ratios are an H100's, and only their magnitude matters.
_COST_PER_LOADED_ELEMENT = 64
_COST_PER_K = 4096
_TILE_OVERHEAD = 128  # prologue and epilogue, in elements of K
_COST_PER_LAUNCH = 16_000_000
_COST_PER_PARTIAL_ELEMENT = 1500
_COST_PER_DRAM_ELEMENT = 470
_MAX_BLOCK = 256


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    splits: int


@guarded
@lru_cache(maxsize=256)
def choose_tiling(
    batches: int, m: int, n: int, k: int, *, cores: int, least: int, max_tile_elements: int
) -> Tiling:
    """Large tiles load the least per multiply-add, but may leave cores idle in the last wave.

    It runs for each new count of tokens, so the loop makes no call.
    """
    memory = _COST_PER_DRAM_ELEMENT * batches * k * (m + n) // cores
    best, least_time = (least, least, 1), math.inf
    for block_m, block_n, step in _tiles(least, max_tile_elements):
        tiles = batches * -(-m // block_m) * -(-n // block_n)
        for splits in (1, cores // tiles) if 2 * tiles <= cores else (1,):
            waves = -(-tiles * splits // cores)
            time = waves * step * (-(-k // splits) + _TILE_OVERHEAD)
            if time < memory + time // 8:  # memory-bound: most compute is hidden, and split-K gains nothing
                time = memory + time // 8
            if splits > 1:
                time += _COST_PER_LAUNCH + _COST_PER_PARTIAL_ELEMENT * splits * batches * m * n // cores
            if time < least_time:
                best, least_time = (block_m, block_n, splits), time
    return Tiling(*best)


@cache
def _tiles(least: int, max_tile_elements: int) -> list[tuple[int, int, int]]:
    """Each tile's M and N, and its cost per element of K."""
    sides = [least << doubling for doubling in range((_MAX_BLOCK // least).bit_length())]
    return [
        (block_m, block_n, block_m * block_n + _COST_PER_LOADED_ELEMENT * (block_m + block_n) + _COST_PER_K)
        for block_m, block_n in product(sides, sides)
        if block_m * block_n <= max(max_tile_elements, least**2)
    ]
