"""The table, and one pruner that fits every kernel to the unified buffer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from kernport import Config, Launch
from kernport.tuning import fill_scratchpad, load_layers

ONE_CORE = 1
"""As `num_warps`: a vector core has no warps."""

ALIGNMENT_BYTES = 32
_FLOATS_A_BLOCK = ALIGNMENT_BYTES // 4
# The planner also keeps masks, indices and the scratch of reductions, which no footprint counts.
_WITH_MASKS = 1.5
# A row's maximum or its mask each take a whole block. A row with stored statistics has twice as many such.
_BYTES_A_ROW = 16 * ALIGNMENT_BYTES
_L0C_BYTES = 128 * 1024


@cache
def table(soc: str) -> Mapping[str, Sequence[Config]]:
    return load_layers(Path(__file__).parent / "tables", soc, "ascend")


def prune(launch: Launch, configs: Sequence[Config]) -> list[Config]:
    return fill_scratchpad(launch, configs, _made_legal, alignment_bytes=ALIGNMENT_BYTES, fits=fits)


def fits(launch: Launch, config: Config) -> bool:
    if launch.kernel.uses_dot:
        return _fits_cube(launch, config)
    return buffer_bytes(launch, config) <= launch.profile.budget_bytes


def _fits_cube(launch: Launch, config: Config) -> bool:
    """A cube core reads its operands into L1 in either order, and sums in L0C. What else the kernel
    computes is shared between the unified buffers of its two vector cores."""
    footprint = launch.footprint(config)
    return (
        4 * launch.tile_elements(config) <= _L0C_BYTES
        and _WITH_MASKS * (footprint.held + footprint.temporary) <= launch.profile.budget_bytes
        and launch.fits_on_chip(config)
    )


def buffer_bytes(launch: Launch, config: Config) -> int:
    """The kernel's own account, with what Ascend's planner adds to it."""
    footprint, (*outer, last) = launch.footprint(config), launch.tile(config)
    computed = _WITH_MASKS * (footprint.held + footprint.temporary)
    moved = (config.num_stages or 1) * footprint.loaded
    has_statistics = "stats" in launch.tensors
    # Each run of a tile is padded to whole blocks, and along a stride each element is a run. In a square
    # tile, the planner takes the statistics' stride for the tile's.
    run = 1 if _is_strided(launch) or (has_statistics and last in outer) else last
    computed *= max(1, _FLOATS_A_BLOCK / run)
    moved *= max(1, launch.elements_in(ALIGNMENT_BYTES) // run)
    return int(computed) + moved + _BYTES_A_ROW * (1 + has_statistics) * math.prod(outer)


def _is_strided(launch: Launch) -> bool:
    strides = [info.strides for info in launch.tensors.values() if info and info.strides]
    # A product's tile turns to follow a transposed matrix.
    return any(of_one[-1] > 1 and not ("depth" in launch.sizes and 1 in of_one) for of_one in strides)


def _made_legal(launch: Launch, config: Config) -> Config:
    """One program a vector core, which loops over its tiles. Two stages stand for double buffering."""
    stages = min(config.num_stages or 2, 2) if launch.footprint(config).loaded else 1
    return replace(config.with_meta(PROGRAMS_PER_CORE=1), num_warps=ONE_CORE, num_stages=stages, options={})
