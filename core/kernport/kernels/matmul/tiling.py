"""The cost model that picks a GEMM's tile and split-K factor."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

from kernport.tuning.sizes import ceil_div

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


@lru_cache(maxsize=256)
def choose_tiling(
    batches: int, m: int, n: int, k: int, *, cores: int, least: int, max_tile_elements: int
) -> Tiling:
    """Large tiles load the least per multiply-add, but may leave cores idle in the last wave."""

    memory = _COST_PER_DRAM_ELEMENT * batches * k * (m + n) // cores

    def count_tiles(block_m: int, block_n: int) -> int:
        return batches * ceil_div(m, block_m) * ceil_div(n, block_n)

    def time(tiling: Tiling) -> int:
        block_m, block_n, splits = tiling
        step = block_m * block_n + _COST_PER_LOADED_ELEMENT * (block_m + block_n) + _COST_PER_K
        waves = ceil_div(count_tiles(block_m, block_n) * splits, cores)
        reduction = _COST_PER_LAUNCH + _COST_PER_PARTIAL_ELEMENT * splits * batches * m * n // cores
        compute = waves * step * (ceil_div(k, splits) + _TILE_OVERHEAD)
        # When memory-bound, most of the compute is hidden, and split-K gains nothing.
        return max(compute, memory + compute // 8) + reduction * (splits > 1)

    sides = [least << doubling for doubling in range((_MAX_BLOCK // least).bit_length())]
    candidates = [
        Tiling(block_m, block_n, splits)
        for block_m, block_n in product(sides, sides)
        if block_m * block_n <= max(max_tile_elements, least**2)
        for splits in (1, max(1, cores // count_tiles(block_m, block_n)))
    ]
    return min(candidates, key=time)
