"""The tile of the implicit GEMMs.

`BLOCK_M` runs along the filters. In fprop and dgrad, `BLOCK_N` runs along the pixels and `BLOCK_K` along rsc;
wgrad swaps those two. Dgrad and wgrad share a config, and each clamps it to its own extents.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kernport.kernels.convolution.geometry import Geometry
from kernport.kernels.convolution.packing import vector_width
from kernport.kernels.dots import rounds_to_tf32
from kernport.records import Config, Launch, TensorInfo
from kernport.tuning.sizes import ceil_div, next_power_of_two

AXES = ("BLOCK_M", "BLOCK_N", "BLOCK_K")
# Asynchronous copies also come in 8 bytes, which spares an RGB image half its padding.
MIN_VECTOR = 4

_STEP_BYTES = 128
_MAX_BLOCK_K = 128
_STAGE_BYTES = 40 * 1024
_SMALL_K = 256
_NARROW = 64
# Where the operands also pass through registers.
_ACC_PER_THREAD = 32


class Extents(NamedTuple):
    """The sizes of a GEMM, or of its tile."""

    m: int
    n: int
    k: int


def padded_channels(info: TensorInfo, channels: int) -> int:
    return channels + -channels % (MIN_VECTOR if channels <= MIN_VECTOR else vector_width(info, 0))


def fprop_extents(launch: Launch, geometry: Geometry) -> Extents:
    rsc = geometry.taps * padded_channels(launch.tensor("x"), geometry.channels)
    return Extents(geometry.filters, geometry.pixels, rsc)


def wgrad_extents(launch: Launch, geometry: Geometry) -> Extents:
    filters, pixels, rsc = fprop_extents(launch, geometry)
    return Extents(filters, rsc, pixels)


def stage_extents(launch: Launch) -> Extents:
    """The largest M, N and K among the stage's GEMMs."""
    geometry = Geometry.of(launch)
    gemms = {
        "y": fprop_extents(launch, geometry),
        "dx": fprop_extents(launch, geometry.transposed()),
        "dweight": wgrad_extents(launch, geometry),
    }
    wanted = [extents for name, extents in gemms.items() if launch.tensors.get(name)]
    return Extents._make(map(max, zip(*wanted or [gemms["y"]], strict=True)))


def clamp_blocks(launch: Launch, blocks: Sequence[int], extents: Extents) -> Extents:
    return Extents._make(
        max(launch.least_tile, min(block, next_power_of_two(extent)))
        for block, extent in zip(blocks, extents, strict=True)
    )


def default_config(launch: Launch) -> Config:
    """Sized for two programs per core, so that one's stores overlap the other's dots."""
    extents, itemsize = stage_extents(launch), launch.dtypes[0].itemsize
    side = 128 if itemsize == 2 or rounds_to_tf32(launch) else _NARROW
    step = _STEP_BYTES // itemsize
    block_m, block_n, block_k = clamp_blocks(launch, (side, side, step), extents)
    tiles = launch.sizes["groups"] * math.prod(map(ceil_div, extents, (block_m, block_n)))
    if 2 * tiles <= launch.cores and not launch.kernel.backward:
        block_m, block_n = min(block_m, _NARROW), min(block_n, _NARROW)
    if extents.k < _SMALL_K and 0 < extents.k % block_k <= block_k // 2:
        block_k = max(launch.least_tile, block_k // 2)  # the last step would be mostly padding
    elif 2 * tiles <= launch.cores or block_n < side:
        # Too few programs or pixels to hide a load's latency, so each step has more bytes in flight.
        limit = min(_MAX_BLOCK_K, extents.k)
        while 2 * block_k * (block_m + block_n) * itemsize <= _STAGE_BYTES and block_k < limit:
            block_k *= 2
    meta = dict(zip(AXES, (block_m, block_n, block_k), strict=True))
    profile = launch.profile
    needs_more_warps = (
        not profile.dots_read_shared and block_m * block_n > 4 * profile.warp_size * _ACC_PER_THREAD
    )
    meta |= {"PARTS_PER_CORE": 2, "PROGRAMS_PER_CORE": 0}
    return Config(meta=meta, num_warps=8 if needs_more_warps else 4, num_stages=3)
