"""The tile of the implicit products.

`BLOCK_M` runs along a product's filters, `BLOCK_N` along its pixels (in the weight's gradient, its terms) and
`BLOCK_K` along what it sums. The two products of a backward each cut that tile down to their own extents.
"""

import math
from collections.abc import Sequence

from kernport.kernels.convolution.geometry import Geometry
from kernport.kernels.convolution.packing import vector_of
from kernport.kernels.dots import rounds_to_tf32
from kernport.records import Config, Launch, TensorInfo
from kernport.tuning.sizes import ceil_div, next_power_of_two

AXES = ("BLOCK_M", "BLOCK_N", "BLOCK_K")
# Asynchronous copies also come in 8 bytes, which spares an RGB image half its padding.
LEAST_VECTOR = 4

_STEP_BYTES = 128
_LONGEST_STEP = 128
_STAGE_BYTES = 40 * 1024
_SHORT_SUM = 256
_NARROW = 64
# Beside operands that pass through registers.
_SUMS_A_LANE = 32

Extents = tuple[int, ...]


def padded_channels(info: TensorInfo, channels: int) -> int:
    return channels + -channels % (LEAST_VECTOR if channels <= LEAST_VECTOR else vector_of(info, 0))


def convolution_extents(launch: Launch, geometry: Geometry) -> Extents:
    terms = geometry.taps * padded_channels(launch.tensor("x"), geometry.channels)
    return geometry.filters, geometry.pixels, terms


def correlation_extents(launch: Launch, geometry: Geometry) -> Extents:
    filters, pixels, terms = convolution_extents(launch, geometry)
    return filters, terms, pixels


def stage_extents(launch: Launch) -> Extents:
    """The longest along each axis, among the stage's products."""
    geometry = Geometry.of(launch)
    products = {
        "y": convolution_extents(launch, geometry),
        "dx": convolution_extents(launch, geometry.transposed()),
        "dweight": correlation_extents(launch, geometry),
    }
    wanted = [extents for name, extents in products.items() if launch.tensors.get(name)]
    return tuple(map(max, zip(*wanted or [products["y"]], strict=True)))


def cut(launch: Launch, blocks: Sequence[int], extents: Extents) -> Extents:
    return tuple(
        max(launch.least_tile, min(block, next_power_of_two(extent)))
        for block, extent in zip(blocks, extents, strict=True)
    )


def default_config(launch: Launch) -> Config:
    """Two programs to a core, so that the one's stores overlap the other's products."""
    extents, itemsize = stage_extents(launch), launch.dtypes[0].itemsize
    side = 128 if itemsize == 2 or rounds_to_tf32(launch) else _NARROW
    step = _STEP_BYTES // itemsize
    filters, pixels, terms = cut(launch, (side, side, step), extents)
    tiles = launch.sizes["groups"] * math.prod(map(ceil_div, extents, (filters, pixels)))
    if 2 * tiles <= launch.cores and not launch.kernel.backward:
        filters, pixels = min(filters, _NARROW), min(pixels, _NARROW)
    if extents[2] < _SHORT_SUM and 0 < extents[2] % terms <= terms // 2:
        terms = max(launch.least_tile, terms // 2)  # the last step would be mostly padding
    elif 2 * tiles <= launch.cores or pixels < side:
        # Too few programs or pixels to hide a load's latency, so each step has more bytes in flight.
        while 2 * terms * (filters + pixels) * itemsize <= _STAGE_BYTES and terms < min(
            _LONGEST_STEP, extents[2]
        ):
            terms *= 2
    meta = dict(zip(AXES, (filters, pixels, terms), strict=True))
    profile = launch.profile
    is_crowded = not profile.dots_read_shared and filters * pixels > 4 * profile.warp_size * _SUMS_A_LANE
    meta |= {"PARTS_PER_CORE": 2, "PROGRAMS_PER_CORE": 0}
    return Config(meta=meta, num_warps=8 if is_crowded else 4, num_stages=3)
