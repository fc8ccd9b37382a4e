"""The schedule for depthwise convolution: one input channel per group."""

from collections.abc import Mapping

from kernport.kernels.chains import Chain
from kernport.kernels.convolution.bias import add_bias_gradient
from kernport.kernels.convolution.direct import MAX_UNROLL, TAPS_PER_PROGRAM, depthwise_fprop, depthwise_wgrad
from kernport.kernels.convolution.geometry import Geometry
from kernport.kernels.convolution.packing import Operand, grouped, packed, permuted, vector_width
from kernport.kernels.convolution.split_k import add_reduction, plan_split_k
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule
from kernport.tuning import ConfigKey, powers_of_two
from kernport.tuning.sizes import ceil_div, next_power_of_two

_MAX_FILTERS = 8


class Depthwise(Schedule):
    config_keys = powers_of_two("BLOCK_CHANNELS", "BLOCK_PIXELS") | {"PARTS_PER_CORE": ConfigKey()}

    def cannot(self, launch: Launch) -> str | None:
        sizes = launch.sizes
        if sizes["channels"] > 1 or sizes["filters"] > _MAX_FILTERS:
            return f"a group has several channels, or over {_MAX_FILTERS} filters"
        return None

    def configs(self, launch: Launch) -> list[Config]:
        all_channels = next_power_of_two(launch.tensor("weight").shape[0])
        block_channels = min(all_channels, 8 if launch.scalars["planar"] else 64)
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
        elements, n_acc = launch.tile_elements(config), TAPS_PER_PROGRAM if launch.kernel.backward else 1
        # The addresses, and one tap's values. In NCHW, a scratchpad pads each of those to a block.
        return launch.memory_model.footprint(
            held=4 * (n_acc + 1) * elements,
            live=12 * elements,
            intermediates=(160 if launch.scalars["planar"] else 12) * elements,
            loaded=launch.dtypes[0].itemsize * (n_acc + 1) * elements,
        )

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        chain, geometry, nchw = Chain(launch, config, bind), Geometry.of(launch), launch.scalars["planar"]

        def operand(name: str) -> Operand:
            return packed(chain, name, grouped(launch.tensor(name), geometry.groups), nchw=nchw)

        if not launch.kernel.backward:
            _add_fprop(chain, geometry, operand("x"), "y")
            return chain.runner()
        dy = operand("dy")
        if chain.has("dx"):
            _add_fprop(chain, geometry.transposed(), dy, "dx")
        if chain.has("dweight"):
            _add_wgrad(chain, geometry, dy, operand("x"))
        if chain.has("dbias"):
            add_bias_gradient(chain, dy, geometry)
        return chain.runner()


def _vector(chain: Chain, geometry: Geometry, x: Operand) -> int:
    return 1 if x.nchw else vector_width(chain.info(x.name), geometry.groups)


def _add_fprop(chain: Chain, geometry: Geometry, x: Operand, result: str) -> None:
    meta, bias = chain.config.meta, chain.launch.tensors.get("bias")
    weight = packed(chain, "weight", permuted(grouped(chain.info("weight"), 1), 1, 2, 0, 3, 4))
    channel_blocks = ceil_div(geometry.groups * geometry.filters, meta["BLOCK_CHANNELS"])
    col_taps = ceil_div(geometry.cols.taps, geometry.cols.period)
    chain.add(
        depthwise_fprop,
        ceil_div(geometry.pixels, meta["BLOCK_PIXELS"]) * geometry.phases * channel_blocks,
        [x.name, weight.name, "bias", result],
        **geometry.arguments(),
        bias_stride=bias.strides[0] if bias else 0,
        CHANNELS=geometry.channels,
        FILTERS=geometry.filters,
        NCHW=x.nchw,
        VECTOR=_vector(chain, geometry, x),
        UNROLLED=min(col_taps, MAX_UNROLL.value),
    )


def _add_wgrad(chain: Chain, geometry: Geometry, dy: Operand, x: Operand) -> None:
    meta, all_channels = chain.config.meta, geometry.groups * geometry.filters
    tiles = ceil_div(all_channels, meta["BLOCK_CHANNELS"]) * ceil_div(geometry.taps, TAPS_PER_PROGRAM)
    programs = chain.launch.profile.cores * meta["PARTS_PER_CORE"]
    shape, n_steps = (1, geometry.taps, all_channels), ceil_div(geometry.pixels, meta["BLOCK_PIXELS"])
    partials, n_splits, steps_per_split = plan_split_k(
        chain, shape, n_steps=n_steps, n_tiles=tiles, programs=programs
    )
    chain.add(
        depthwise_wgrad,
        n_splits * tiles,
        [dy.name, x.name, partials],
        **geometry.arguments(),
        steps_per_split=steps_per_split,
        FILTERS=geometry.filters,
        NCHW=x.nchw,
        VECTOR=_vector(chain, geometry, x),
    )
    add_reduction(chain, partials, "dweight", all_channels, (0, 1, geometry.taps))
