"""The schedule for any convolution: matrix products on operands whose channels come in whole vectors."""

from collections.abc import Mapping
from dataclasses import replace

from kernport.kernels.chains import Chain
from kernport.kernels.convolution.bias import add_bias_gradient
from kernport.kernels.convolution.geometry import Geometry
from kernport.kernels.convolution.packing import (
    Operand,
    add_copy,
    grouped,
    is_dense,
    packed,
    permuted,
    vector_of,
)
from kernport.kernels.convolution.parts import finish_weight, split_sum
from kernport.kernels.convolution.products import convolve, correlate
from kernport.kernels.convolution.tiling import (
    AXES,
    LEAST_VECTOR,
    Extents,
    convolution_extents,
    correlation_extents,
    cut,
    default_config,
    padded_channels,
    stage_extents,
)
from kernport.kernels.dots import rounds_to_tf32
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule, TensorInfo
from kernport.tuning import ConfigKey, powers_of_two
from kernport.tuning.sizes import ceil_div

__all__ = ["Implicit"]

# Without registers, a gathered element's address, its masks and their parts are tiles too.
_GATHER_BYTES = 32


class Implicit(Schedule):
    """conv2d in both directions. It takes any call.

    A vendor's subclass may replace `add_product` or `add_correlation`, and keep the packing around them.
    `reads_planes` and `writes_planes` then say which of their operands may be planar.
    """

    config_keys = powers_of_two(*AXES) | {"PARTS_PER_CORE": ConfigKey()}

    def configs(self, launch: Launch) -> list[Config]:
        return [default_config(launch)]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return dict(zip(AXES, stage_extents(launch), strict=True))

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return config.meta["BLOCK_M"], config.meta["BLOCK_N"]

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        operands = sum(self.tile(launch, config)) * config.meta["BLOCK_K"]
        return launch.memory_model.footprint(
            held=4 * launch.tile_elements(config),
            live=0,
            intermediates=_GATHER_BYTES * operands,
            loaded=operands * launch.dtypes[0].itemsize,
        )

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        chain, geometry, weight = Chain(launch, config, bind), Geometry.of(launch), launch.tensor("weight")
        if not launch.kernel.backward:
            self._add_convolution(chain, *self._source(chain, geometry), grouped(weight, 1), "y")
            return chain.runner()
        view = grouped(launch.tensor("dy"), geometry.groups)
        dy = self._operand(chain, "dy", view, shifted=chain.has("dx") and not geometry.is_pointwise)
        if chain.has("dx"):
            by_channel = permuted(grouped(weight, geometry.groups, 0), 2, 0, 1, 3, 4)
            self._add_convolution(chain, geometry.transposed(), dy, by_channel, "dx")
        if chain.has("dbias"):
            exact = packed(chain, "dy", view, planar=launch.scalars["planar"]) if dy.is_rounded else dy
            add_bias_gradient(chain, exact, geometry)
        if chain.has("dweight"):
            finish_weight(chain, self.add_correlation(chain, *self._source(chain, geometry), dy))
        return chain.runner()

    def reads_planes(self, plane: int) -> bool:
        """Whether the products take a planar image that no tap shifts."""
        return plane % LEAST_VECTOR == 0

    def writes_planes(self, chain: Chain, geometry: Geometry) -> bool:
        """Whether `add_product` can. If not, a further pass does, which beats storing single elements."""
        return geometry.phases == 1 and geometry.plane % 2 == 0

    def add_product(self, chain: Chain, geometry: Geometry, x: Operand, weight: Operand, y: Operand) -> None:
        """Adds the launch that convolves `x` into `y`, with the chain's `bias` if it has one.

        The weight is [groups * filters, taps, channels]. In a backward, `x` is the upstream gradient, `y` the
        input's, and the weight [filters, taps, groups * channels], all as `geometry` counts them.
        """
        launch, info, bias = chain.launch, chain.info(y.name), chain.launch.tensors.get("bias")
        tap_stride = x.channels * (geometry.groups if launch.kernel.backward else 1)
        filter_stride = geometry.taps * tap_stride
        filters, pixels, terms = _blocks(chain, convolution_extents(launch, geometry))
        across = geometry.phases * geometry.groups * ceil_div(geometry.filters, filters)
        chain.add(
            convolve,
            ceil_div(geometry.pixels, pixels) * across,
            [x.name, weight.name, "bias", y.name],
            **geometry.arguments(),
            channels=x.channels,
            filters=geometry.filters,
            bias_stride=bias.strides[0] if bias else 0,
            group_stride=x.channels if launch.kernel.backward else geometry.filters * filter_stride,
            filter_stride=filter_stride,
            tap_stride=tap_stride,
            X_PLANAR=x.planar,
            Y_PLANAR=y.planar,
            CHANNEL_VECTOR=vector_of(info, x.channels),
            FILTER_VECTOR=1 if y.planar else vector_of(info, geometry.filters),
            PLANE_VECTOR=vector_of(info, geometry.plane) if x.planar or y.planar else 1,
            BLOCK_FILTERS=filters,
            BLOCK_PIXELS=pixels,
            BLOCK_TERMS=terms,
            TF32=rounds_to_tf32(launch),
            ROUNDED=x.is_rounded,
        )

    def add_correlation(self, chain: Chain, geometry: Geometry, x: Operand, dy: Operand) -> str:
        """Adds the launch that sums the weight's gradient, and gives the name of the parts that it leaves.

        They come from `split_sum`, each as [groups * filters, taps, `x.channels`].
        """
        launch, dweight = chain.launch, chain.info("dweight")
        _, n_terms, n_pixels = extents = correlation_extents(launch, geometry)
        filters, terms, pixels = _blocks(chain, extents)
        tiles = geometry.groups * ceil_div(geometry.filters, filters) * ceil_div(n_terms, terms)
        programs = launch.cores * chain.config.meta["PARTS_PER_CORE"]
        shape, n_steps = (dweight.shape[0], geometry.taps, x.channels), ceil_div(n_pixels, pixels)
        parts, n_parts, steps_a_part = split_sum(
            chain, shape, n_steps=n_steps, n_tiles=tiles, programs=programs
        )
        chain.add(
            correlate,
            n_parts * tiles,
            [dy.name, x.name, parts],
            **geometry.arguments(),
            channels=x.channels,
            filters=geometry.filters,
            padded_filters=dy.channels,
            steps_a_part=steps_a_part,
            X_PLANAR=x.planar,
            DY_PLANAR=dy.planar,
            CHANNEL_VECTOR=vector_of(dweight, x.channels),
            FILTER_VECTOR=vector_of(dweight, dy.channels),
            PLANE_VECTOR=vector_of(dweight, geometry.plane) if x.planar or dy.planar else 1,
            BLOCK_FILTERS=filters,
            BLOCK_TERMS=terms,
            BLOCK_PIXELS=pixels,
            TF32=rounds_to_tf32(launch),
            ROUNDED=x.is_rounded and dy.is_rounded,
        )
        return parts

    def _operand(self, chain: Chain, name: str, view: TensorInfo, *, shifted: bool) -> Operand:
        _, _, channels, height, width = view.shape
        padded = padded_channels(view, channels)
        if not shifted and padded == channels and self.reads_planes(height * width) and is_dense(view, True):
            return Operand(name=name, planar=True, channels=channels)
        # Each tap would round the same element again.
        rounded = shifted and rounds_to_tf32(chain.launch)
        return packed(chain, name, view, padded=padded, rounded=rounded)

    def _source(self, chain: Chain, geometry: Geometry) -> tuple[Geometry, Operand]:
        """The input. If it must be packed, then without the pixels that a stride skips."""
        view = grouped(chain.info("x"), geometry.groups)
        if (thinned := geometry.thinned()) and not is_dense(view, planar=False):
            *outer, row_stride, col_stride = view.strides
            strides = *outer, row_stride * geometry.rows.stride, col_stride * geometry.cols.stride
            shape = *view.shape[:3], thinned.rows.size, thinned.cols.size
            geometry, view = thinned, replace(view, shape=shape, strides=strides)
        return geometry, self._operand(chain, "x", view, shifted=not geometry.is_pointwise)

    def _add_convolution(
        self, chain: Chain, geometry: Geometry, x: Operand, weights: TensorInfo, result: str
    ) -> None:
        y = Operand(name=result, planar=chain.launch.scalars["planar"], channels=geometry.filters)
        weight = packed(chain, "weight", weights, padded=x.channels, rounded=x.is_rounded)
        if not y.planar or self.writes_planes(chain, geometry):
            self.add_product(chain, geometry, x, weight, y)
            return
        images, depth, height, width = chain.info(result).shape
        layout = TensorInfo.dense([images, height, width, depth], weights.dtype)
        staged = replace(y, name=chain.scratch(layout), planar=False)
        self.add_product(chain, geometry, x, weight, staged)
        add_copy(chain, staged.name, grouped(permuted(layout, 0, 3, 1, 2), geometry.groups), y)


def _blocks(chain: Chain, extents: Extents) -> Extents:
    return cut(chain.launch, [chain.config.meta[axis] for axis in AXES], extents)
