"""The implicit GEMM schedule, for any convolution. It packs operands so channels come in whole vectors."""

from collections.abc import Mapping
from dataclasses import replace

from kernport.kernels.chains import Chain
from kernport.kernels.convolution.bias import add_bias_gradient
from kernport.kernels.convolution.geometry import Geometry
from kernport.kernels.convolution.implicit_gemm import igemm_fprop, igemm_wgrad
from kernport.kernels.convolution.packing import (
    Operand,
    add_copy,
    grouped,
    is_dense,
    packed,
    permuted,
    vector_width,
)
from kernport.kernels.convolution.split_k import add_weight_reduction, plan_split_k
from kernport.kernels.convolution.tiling import (
    AXES,
    MIN_VECTOR,
    Extents,
    clamp_blocks,
    default_config,
    fprop_extents,
    padded_channels,
    stage_extents,
    wgrad_extents,
)
from kernport.kernels.dots import rounds_to_tf32
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule, TensorInfo
from kernport.tuning import ConfigKey, powers_of_two
from kernport.tuning.sizes import ceil_div

# On a scratchpad, each gathered element's address, masks and their intermediates are tiles too.
_GATHER_BYTES = 32


class Implicit(Schedule):
    """conv2d's forward and backward. It takes any call.

    A vendor's subclass may override `add_fprop` or `add_wgrad`, and keep the packing around them.
    `reads_nchw` and `writes_nchw` then say which of their operands may be NCHW.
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
            dgrad_weight = permuted(grouped(weight, geometry.groups, 0), 2, 0, 1, 3, 4)
            self._add_convolution(chain, geometry.transposed(), dy, dgrad_weight, "dx")
        if chain.has("dbias"):
            exact = packed(chain, "dy", view, nchw=launch.scalars["planar"]) if dy.is_rounded else dy
            add_bias_gradient(chain, exact, geometry)
        if chain.has("dweight"):
            add_weight_reduction(chain, self.add_wgrad(chain, *self._source(chain, geometry), dy))
        return chain.runner()

    def reads_nchw(self, hw: int) -> bool:
        """Whether the GEMMs can read an NCHW image of `hw` pixels that no tap shifts."""
        return hw % MIN_VECTOR == 0

    def writes_nchw(self, chain: Chain, geometry: Geometry) -> bool:
        """Whether `add_fprop` can write NCHW. If not, a transpose follows, which beats scalar stores."""
        return geometry.phases == 1 and geometry.hw % 2 == 0

    def add_fprop(self, chain: Chain, geometry: Geometry, x: Operand, weight: Operand, y: Operand) -> None:
        """Adds the launch that convolves `x` into `y`, with the chain's `bias` if it has one.

        The weight is [groups * filters, taps, channels]. In dgrad, `x` is the upstream gradient, `y` the
        input's, and the weight [filters, taps, groups * channels], all as `geometry` counts them.
        """
        launch, info, bias = chain.launch, chain.info(y.name), chain.launch.tensors.get("bias")
        tap_stride = x.channels * (geometry.groups if launch.kernel.backward else 1)
        filter_stride = geometry.taps * tap_stride
        filters, pixels, rsc = _blocks(chain, fprop_extents(launch, geometry))
        tiles_per_pixel_block = geometry.phases * geometry.groups * ceil_div(geometry.filters, filters)
        chain.add(
            igemm_fprop,
            ceil_div(geometry.pixels, pixels) * tiles_per_pixel_block,
            [x.name, weight.name, "bias", y.name],
            **geometry.arguments(),
            channels=x.channels,
            filters=geometry.filters,
            bias_stride=bias.strides[0] if bias else 0,
            group_stride=x.channels if launch.kernel.backward else geometry.filters * filter_stride,
            filter_stride=filter_stride,
            tap_stride=tap_stride,
            X_NCHW=x.nchw,
            Y_NCHW=y.nchw,
            CHANNEL_VECTOR=vector_width(info, x.channels),
            FILTER_VECTOR=1 if y.nchw else vector_width(info, geometry.filters),
            HW_VECTOR=vector_width(info, geometry.hw) if x.nchw or y.nchw else 1,
            BLOCK_FILTERS=filters,
            BLOCK_PIXELS=pixels,
            BLOCK_RSC=rsc,
            TF32=rounds_to_tf32(launch),
            ROUNDED=x.is_rounded,
        )

    def add_wgrad(self, chain: Chain, geometry: Geometry, x: Operand, dy: Operand) -> str:
        """Adds the wgrad launch, and returns the name of its split-K partials.

        They come from `plan_split_k`, each as [groups * filters, taps, `x.channels`].
        """
        launch, dweight = chain.launch, chain.info("dweight")
        _, n_rsc, n_pixels = extents = wgrad_extents(launch, geometry)
        filters, rsc, pixels = _blocks(chain, extents)
        tiles = geometry.groups * ceil_div(geometry.filters, filters) * ceil_div(n_rsc, rsc)
        programs = launch.cores * chain.config.meta["PARTS_PER_CORE"]
        shape, n_steps = (dweight.shape[0], geometry.taps, x.channels), ceil_div(n_pixels, pixels)
        partials, n_splits, steps_per_split = plan_split_k(
            chain, shape, n_steps=n_steps, n_tiles=tiles, programs=programs
        )
        chain.add(
            igemm_wgrad,
            n_splits * tiles,
            [dy.name, x.name, partials],
            **geometry.arguments(),
            channels=x.channels,
            filters=geometry.filters,
            padded_filters=dy.channels,
            steps_per_split=steps_per_split,
            X_NCHW=x.nchw,
            DY_NCHW=dy.nchw,
            CHANNEL_VECTOR=vector_width(dweight, x.channels),
            FILTER_VECTOR=vector_width(dweight, dy.channels),
            HW_VECTOR=vector_width(dweight, geometry.hw) if x.nchw or dy.nchw else 1,
            BLOCK_FILTERS=filters,
            BLOCK_RSC=rsc,
            BLOCK_PIXELS=pixels,
            TF32=rounds_to_tf32(launch),
            ROUNDED=x.is_rounded and dy.is_rounded,
        )
        return partials

    def _operand(self, chain: Chain, name: str, view: TensorInfo, *, shifted: bool) -> Operand:
        _, _, channels, height, width = view.shape
        padded = padded_channels(view, channels)
        if not shifted and padded == channels and self.reads_nchw(height * width) and is_dense(view, True):
            return Operand(name=name, nchw=True, channels=channels)
        # Each tap would round the same element again.
        rounded = shifted and rounds_to_tf32(chain.launch)
        return packed(chain, name, view, padded=padded, rounded=rounded)

    def _source(self, chain: Chain, geometry: Geometry) -> tuple[Geometry, Operand]:
        """The input operand. If it must be packed anyway, the pixels that a stride skips are left out."""
        view = grouped(chain.info("x"), geometry.groups)
        if (subsampled := geometry.subsampled()) and not is_dense(view, nchw=False):
            *outer, row_stride, col_stride = view.strides
            strides = *outer, row_stride * geometry.rows.stride, col_stride * geometry.cols.stride
            shape = *view.shape[:3], subsampled.rows.in_size, subsampled.cols.in_size
            geometry, view = subsampled, replace(view, shape=shape, strides=strides)
        return geometry, self._operand(chain, "x", view, shifted=not geometry.is_pointwise)

    def _add_convolution(
        self, chain: Chain, geometry: Geometry, x: Operand, weights: TensorInfo, result: str
    ) -> None:
        y = Operand(name=result, nchw=chain.launch.scalars["planar"], channels=geometry.filters)
        weight = packed(chain, "weight", weights, padded=x.channels, rounded=x.is_rounded)
        if not y.nchw or self.writes_nchw(chain, geometry):
            self.add_fprop(chain, geometry, x, weight, y)
            return
        images, all_channels, height, width = chain.info(result).shape
        layout = TensorInfo.dense([images, height, width, all_channels], weights.dtype)
        staged = replace(y, name=chain.scratch(layout), nchw=False)
        self.add_fprop(chain, geometry, x, weight, staged)
        add_copy(chain, staged.name, grouped(permuted(layout, 0, 3, 1, 2), geometry.groups), y)


def _blocks(chain: Chain, extents: Extents) -> Extents:
    return clamp_blocks(chain.launch, [chain.config.meta[axis] for axis in AXES], extents)
