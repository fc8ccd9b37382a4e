"""The bias's gradient: `dy` summed over all pixels, for each filter."""

import triton
import triton.language as tl

from kernport.kernels.chains import Chain
from kernport.kernels.convolution.addressing import block_of, channel_offsets, masked_load, pixel_offsets
from kernport.kernels.convolution.geometry import Geometry
from kernport.kernels.convolution.packing import Operand, copy_tile_elements, vector_width
from kernport.kernels.convolution.split_k import add_reduction, plan_split_k, store_partial
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.tuning.sizes import ceil_div, next_power_of_two

_MAX_ELEMENTS = 4096


@triton.jit(do_not_specialize=["n_tiles", "n_images", "hw", "all_channels", "steps_per_split"])
def bias_grad(
    dy_ptr: tl.tensor, partials_ptr: tl.tensor,
    n_tiles: tl.tensor, n_images: tl.tensor, hw: tl.tensor, all_channels: tl.tensor,
    steps_per_split: tl.tensor,
    NCHW: tl.constexpr, VECTOR: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, BLOCK_PIXELS: tl.constexpr,
    ANY_MASKS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Writes partials of [splits, filters]."""
    hw = known_multiple(tl.cast(hw, INDEX), VECTOR if NCHW else 1)
    all_channels = known_multiple(all_channels, 1 if NCHW else VECTOR)
    channel_blocks = tl.cdiv(all_channels, BLOCK_CHANNELS)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        offs_f, start = (
            block_of(tile % channel_blocks, BLOCK_CHANNELS, True),
            tile // channel_blocks * steps_per_split,
        )
        acc = tl.zeros([BLOCK_PIXELS, BLOCK_CHANNELS], tl.float32)
        for step in range(start, tl.minimum(start + steps_per_split, tl.cdiv(n_images * hw, BLOCK_PIXELS))):
            pixels = block_of(tl.cast(step, INDEX), BLOCK_PIXELS, False)
            offs = pixel_offsets(pixels, hw, all_channels, NCHW) + channel_offsets(offs_f, hw, NCHW)
            mask = (pixels < n_images * hw) & (offs_f < all_channels)
            acc += masked_load(dy_ptr, offs, mask, ANY_MASKS).to(tl.float32)
        store_partial(partials_ptr + tile // channel_blocks * all_channels, acc, offs_f, all_channels)


def add_bias_gradient(chain: Chain, dy: Operand, geometry: Geometry) -> None:
    all_channels = geometry.groups * dy.channels
    elements = copy_tile_elements(chain.launch, _MAX_ELEMENTS)
    block_channels = min(next_power_of_two(all_channels), 4 if dy.nchw else 64)
    channel_blocks, block_pixels = ceil_div(all_channels, block_channels), elements // block_channels
    programs = chain.launch.memory_model.programs(chain.launch.cores, 8)
    shape, n_steps = (geometry.groups, 1, dy.channels), ceil_div(geometry.pixels, block_pixels)
    partials, n_splits, steps_per_split = plan_split_k(
        chain, shape, n_steps=n_steps, n_tiles=channel_blocks, programs=programs
    )
    chain.add(
        bias_grad,
        n_splits * channel_blocks,
        [dy.name, partials],
        n_images=geometry.images,
        hw=geometry.hw,
        all_channels=all_channels,
        steps_per_split=steps_per_split,
        NCHW=dy.nchw,
        VECTOR=vector_width(chain.info(dy.name), geometry.hw if dy.nchw else all_channels),
        BLOCK_CHANNELS=block_channels,
        BLOCK_PIXELS=block_pixels,
    )
    add_reduction(chain, partials, "dbias", geometry.filters, (geometry.filters, 0, 1))
