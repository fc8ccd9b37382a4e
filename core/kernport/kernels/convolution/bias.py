"""The bias's gradient: each filter's sum of `dy` over every pixel."""

import triton
import triton.language as tl

from kernport.kernels.chains import Chain
from kernport.kernels.convolution.addressing import block_of, channel_offsets, load_where, pixel_offsets
from kernport.kernels.convolution.geometry import Geometry
from kernport.kernels.convolution.packing import Operand, plain_tile, vector_of
from kernport.kernels.convolution.parts import finish_gradient, split_sum, store_part
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.tuning.sizes import ceil_div, next_power_of_two

_MOST_ELEMENTS = 4096


@triton.jit(do_not_specialize=["n_tiles", "n_images", "plane", "depth", "steps_a_part"])
def sum_pixels(
    dy_ptr: tl.tensor, parts_ptr: tl.tensor,
    n_tiles: tl.tensor, n_images: tl.tensor, plane: tl.tensor, depth: tl.tensor, steps_a_part: tl.tensor,
    PLANAR: tl.constexpr, VECTOR: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, BLOCK_PIXELS: tl.constexpr,
    ANY_MASKS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """It writes [parts, filters]."""
    plane = known_multiple(tl.cast(plane, INDEX), VECTOR if PLANAR else 1)
    depth = known_multiple(depth, 1 if PLANAR else VECTOR)
    across = tl.cdiv(depth, BLOCK_CHANNELS)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        kept, start = block_of(tile % across, BLOCK_CHANNELS, True), tile // across * steps_a_part
        sums = tl.zeros([BLOCK_PIXELS, BLOCK_CHANNELS], tl.float32)
        for step in range(start, tl.minimum(start + steps_a_part, tl.cdiv(n_images * plane, BLOCK_PIXELS))):
            pixels = block_of(tl.cast(step, INDEX), BLOCK_PIXELS, False)
            at = pixel_offsets(pixels, plane, depth, PLANAR) + channel_offsets(kept, plane, PLANAR)
            mask = (pixels < n_images * plane) & (kept < depth)
            sums += load_where(dy_ptr, at, mask, ANY_MASKS).to(tl.float32)
        store_part(parts_ptr + tile // across * depth, sums, kept, depth)


def add_bias_gradient(chain: Chain, dy: Operand, geometry: Geometry) -> None:
    depth = geometry.groups * dy.channels
    elements = plain_tile(chain.launch, _MOST_ELEMENTS)
    block_channels = min(next_power_of_two(depth), 4 if dy.planar else 64)
    across, block_pixels = ceil_div(depth, block_channels), elements // block_channels
    programs = chain.launch.memory_model.programs(chain.launch.cores, 8)
    shape, n_steps = (geometry.groups, 1, dy.channels), ceil_div(geometry.pixels, block_pixels)
    parts, n_parts, steps_a_part = split_sum(chain, shape, n_steps=n_steps, n_tiles=across, programs=programs)
    chain.add(
        sum_pixels,
        n_parts * across,
        [dy.name, parts],
        n_images=geometry.images,
        plane=geometry.plane,
        depth=depth,
        steps_a_part=steps_a_part,
        PLANAR=dy.planar,
        VECTOR=vector_of(chain.info(dy.name), geometry.plane if dy.planar else depth),
        BLOCK_CHANNELS=block_channels,
        BLOCK_PIXELS=block_pixels,
    )
    finish_gradient(chain, parts, "dbias", geometry.filters, (geometry.filters, 0, 1))
