"""The schedule for groups of one channel."""

from collections.abc import Mapping

from kernport.kernels.chains import Chain
from kernport.kernels.convolution.bias import add_bias_gradient
from kernport.kernels.convolution.geometry import Geometry
from kernport.kernels.convolution.packing import Operand, grouped, packed, permuted, vector_of
from kernport.kernels.convolution.parts import finish_gradient, split_sum
from kernport.kernels.convolution.windows import MOST_UNROLLED, TAPS_A_PROGRAM, slide, sum_taps
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule
from kernport.tuning import ConfigKey, powers_of_two
from kernport.tuning.sizes import ceil_div, next_power_of_two

_MOST_FILTERS = 8


class Depthwise(Schedule):
    config_keys = powers_of_two("BLOCK_CHANNELS", "BLOCK_PIXELS") | {"PARTS_PER_CORE": ConfigKey()}

    def cannot(self, launch: Launch) -> str | None:
        sizes = launch.sizes
        if sizes["channels"] > 1 or sizes["filters"] > _MOST_FILTERS:
            return f"a group has several channels, or over {_MOST_FILTERS} filters"
        return None

    def configs(self, launch: Launch) -> list[Config]:
        depth = next_power_of_two(launch.tensor("weight").shape[0])
        block_channels = min(depth, 8 if launch.scalars["planar"] else 64)
        meta = {"BLOCK_CHANNELS": block_channels, "BLOCK_PIXELS": 2048 // block_channels}
        return [Config(meta={**meta, "PARTS_PER_CORE": 8, "PROGRAMS_PER_CORE": 0}, num_warps=4, num_stages=1)]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        extents = {
            "BLOCK_PIXELS": Geometry.of(launch).pixels,
            "BLOCK_CHANNELS": launch.tensor("weight").shape[0],
        }
        return extents if launch.scalars["planar"] else dict(reversed(extents.items()))

    def inner_axis(self, launch: Launch) -> str | None:
        return "BLOCK_PIXELS" if launch.scalars["planar"] else "BLOCK_CHANNELS"

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return config.meta["BLOCK_PIXELS"], config.meta["BLOCK_CHANNELS"]

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        elements, sums = launch.tile_elements(config), TAPS_A_PROGRAM if launch.kernel.backward else 1
        # The addresses, and a tap's values. Across planes, a scratchpad pads each of those to a block.
        return launch.memory_model.footprint(
            held=4 * (sums + 1) * elements,
            live=12 * elements,
            intermediates=(160 if launch.scalars["planar"] else 12) * elements,
            loaded=launch.dtypes[0].itemsize * (sums + 1) * elements,
        )

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        chain, geometry, planar = Chain(launch, config, bind), Geometry.of(launch), launch.scalars["planar"]

        def operand(name: str) -> Operand:
            return packed(chain, name, grouped(launch.tensor(name), geometry.groups), planar=planar)

        if not launch.kernel.backward:
            _add_slide(chain, geometry, operand("x"), "y")
            return chain.runner()
        dy = operand("dy")
        if chain.has("dx"):
            _add_slide(chain, geometry.transposed(), dy, "dx")
        if chain.has("dweight"):
            _add_weight_gradient(chain, geometry, dy, operand("x"))
        if chain.has("dbias"):
            add_bias_gradient(chain, dy, geometry)
        return chain.runner()


def _vector(chain: Chain, geometry: Geometry, x: Operand) -> int:
    return 1 if x.planar else vector_of(chain.info(x.name), geometry.groups)


def _add_slide(chain: Chain, geometry: Geometry, x: Operand, result: str) -> None:
    meta, bias = chain.config.meta, chain.launch.tensors.get("bias")
    weight = packed(chain, "weight", permuted(grouped(chain.info("weight"), 1), 1, 2, 0, 3, 4))
    across = ceil_div(geometry.groups * geometry.filters, meta["BLOCK_CHANNELS"])
    col_taps = ceil_div(geometry.cols.taps, geometry.cols.period)
    chain.add(
        slide,
        ceil_div(geometry.pixels, meta["BLOCK_PIXELS"]) * geometry.phases * across,
        [x.name, weight.name, "bias", result],
        **geometry.arguments(),
        bias_stride=bias.strides[0] if bias else 0,
        CHANNELS=geometry.channels,
        FILTERS=geometry.filters,
        PLANAR=x.planar,
        VECTOR=_vector(chain, geometry, x),
        UNROLLED=min(col_taps, MOST_UNROLLED.value),
    )


def _add_weight_gradient(chain: Chain, geometry: Geometry, dy: Operand, x: Operand) -> None:
    meta, depth = chain.config.meta, geometry.groups * geometry.filters
    tiles = ceil_div(depth, meta["BLOCK_CHANNELS"]) * ceil_div(geometry.taps, TAPS_A_PROGRAM)
    programs = chain.launch.profile.cores * meta["PARTS_PER_CORE"]
    shape, n_steps = (1, geometry.taps, depth), ceil_div(geometry.pixels, meta["BLOCK_PIXELS"])
    parts, n_parts, steps_a_part = split_sum(chain, shape, n_steps=n_steps, n_tiles=tiles, programs=programs)
    chain.add(
        sum_taps,
        n_parts * tiles,
        [dy.name, x.name, parts],
        **geometry.arguments(),
        steps_a_part=steps_a_part,
        FILTERS=geometry.filters,
        PLANAR=x.planar,
        VECTOR=_vector(chain, geometry, x),
    )
    finish_gradient(chain, parts, "dweight", depth, (0, 1, geometry.taps))
