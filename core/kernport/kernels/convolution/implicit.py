"""The schedule for any convolution: matrix products on operands whose channels come in whole vectors.

`BLOCK_M` runs along a product's filters, `BLOCK_N` along its pixels (in the weight's gradient, its terms) and
`BLOCK_K` along what it sums. The two products of a backward each cut that tile down to their own extents.
"""

from collections.abc import Mapping
from dataclasses import replace

from kernport.kernels.convolution.depthwise import add_bias_gradient
from kernport.kernels.convolution.geometry import Geometry
from kernport.kernels.convolution.packing import Operand, add_copy, grouped, is_dense, packed, permuted, vector_of
from kernport.kernels.convolution.parts import finish, parts_of, split
from kernport.kernels.convolution.products import convolve, correlate
from kernport.kernels.convolution.steps import Steps
from kernport.kernels.dots import rounds_to_tf32
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule, TensorInfo
from kernport.tuning.sizes import ceil_div, next_power_of_two

_AXES = ("BLOCK_M", "BLOCK_N", "BLOCK_K")
# Asynchronous copies also come in 8 bytes, which spares an RGB image half its padding.
_LEAST_VECTOR = 4


def padded_channels(info: TensorInfo, channels: int) -> int:
    return channels + -channels % (_LEAST_VECTOR if channels <= _LEAST_VECTOR else vector_of(info, 0))


def _convolution_extents(launch: Launch, geometry: Geometry) -> tuple[int, int, int]:
    terms = geometry.taps * padded_channels(launch.tensor("x"), geometry.channels)
    return geometry.filters, geometry.pixels, terms


def _correlation_extents(launch: Launch, geometry: Geometry) -> tuple[int, int, int]:
    filters, pixels, terms = _convolution_extents(launch, geometry)
    return filters, terms, pixels


def _extents(launch: Launch) -> tuple[int, ...]:
    """The longest along each axis, among the stage's products."""
    geometry = Geometry.of(launch)
    products = {
        "y": _convolution_extents(launch, geometry),
        "dx": _convolution_extents(launch, geometry.transposed()),
        "dweight": _correlation_extents(launch, geometry),
    }
    wanted = [extents for name, extents in products.items() if launch.tensors.get(name)]
    return tuple(map(max, zip(*wanted or [products["y"]], strict=True)))


def _cut(launch: Launch, blocks: tuple[int, ...], extents: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(
        max(launch.least_tile, min(block, next_power_of_two(extent)))
        for block, extent in zip(blocks, extents, strict=True)
    )


class Implicit(Schedule):
    def configs(self, launch: Launch) -> list[Config]:
        is_half = launch.dtypes[0].itemsize == 2
        blocks = (128, 128, 64) if is_half else (64, 64, 32)
        meta = dict(zip(_AXES, _cut(launch, blocks, _extents(launch)), strict=True))
        return [Config(meta={**meta, "PARTS_PER_CORE": 2, "PROGRAMS_PER_CORE": 0}, num_warps=4, num_stages=3)]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return dict(zip(_AXES, _extents(launch), strict=True))

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return config.meta["BLOCK_M"], config.meta["BLOCK_N"]

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        operands = sum(self.tile(launch, config)) * config.meta["BLOCK_K"]
        loaded = operands * launch.dtypes[0].itemsize
        # Without registers, the gathered addresses and their masks are tiles too.
        temporary = 0 if launch.profile.register_bytes else loaded + 8 * operands
        return Footprint(held=4 * launch.tile_elements(config), temporary=temporary, loaded=loaded)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        steps, geometry = Steps(launch, config, bind), Geometry.of(launch)
        weight = launch.tensor("weight")
        if not launch.kernel.backward:
            x = image_operand(steps, "x", geometry.groups, shifted=not geometry.is_pointwise)
            self.add_convolution(steps, geometry, x, grouped(weight, 1), "y")
            return steps.runner()
        dy = image_operand(steps, "dy", geometry.groups, shifted=steps.has("dx") and not geometry.is_pointwise)
        if steps.has("dx"):
            by_channel = permuted(grouped(weight, geometry.groups, 0), 2, 0, 1, 3, 4)
            self.add_convolution(steps, geometry.transposed(), dy, by_channel, "dx")
        if steps.has("dbias"):
            add_bias_gradient(steps, dy, geometry)
        if steps.has("dweight"):
            x = image_operand(steps, "x", geometry.groups, shifted=not geometry.is_pointwise)
            self.add_correlation(steps, geometry, dy, x)
        return steps.runner()

    def add_convolution(
        self, steps: Steps, geometry: Geometry, x: Operand, weights: TensorInfo, result: str
    ) -> None:
        """`weights` is a view of the weight, whose groups are those of its first dim or are its second."""
        y = Operand(name=result, planar=steps.launch.scalars["planar"], channels=geometry.filters)
        weight = packed(steps, "weight", weights, padded=x.channels)
        tap_stride = weights.shape[1] * x.channels
        if not (y.planar and steps.config.meta.get("UNPACK", geometry.phases > 1 or geometry.plane % 2)):
            self.add_product(steps, geometry, x, weight, tap_stride, y)
            return
        # Stores of single elements from a product's tile cost more than one further pass.
        images, depth, height, width = steps.info(result).shape
        layout = TensorInfo.dense([images, height, width, depth], steps.info(result).dtype)
        staged = replace(y, name=steps.scratch(f"staged_{result}", layout), planar=False)
        self.add_product(steps, geometry, x, weight, tap_stride, staged)
        add_copy(steps, staged.name, grouped(permuted(layout, 0, 3, 1, 2), geometry.groups), y)

    def add_product(
        self, steps: Steps, geometry: Geometry, x: Operand, weight: Operand, tap_stride: int, to: Operand
    ) -> None:
        launch, y, y_planar, result = steps.launch, steps.info(to.name), to.planar, to.name
        bias = launch.tensors.get("bias")
        filter_stride = geometry.taps * tap_stride
        filters, pixels, terms = _blocks(steps, _convolution_extents(launch, geometry))
        across = geometry.phases * geometry.groups * ceil_div(geometry.filters, filters)
        has_runs = (x.planar or y_planar) and geometry.phases == 1
        steps.add(
            convolve,
            ceil_div(geometry.pixels, pixels) * across,
            [x.name, weight.name, bias and "bias", result],
            **geometry.arguments(),
            channels=x.channels,
            filters=geometry.filters,
            bias_stride=bias.strides[0] if bias else 0,
            group_stride=x.channels if tap_stride > x.channels else geometry.filters * filter_stride,
            filter_stride=filter_stride,
            tap_stride=tap_stride,
            X_PLANAR=x.planar,
            Y_PLANAR=y_planar,
            CHANNEL_VECTOR=vector_of(y, x.channels),
            FILTER_VECTOR=1 if y_planar else vector_of(y, geometry.filters),
            PLANE_VECTOR=vector_of(y, geometry.plane) if has_runs else 1,
            BLOCK_FILTERS=filters,
            BLOCK_PIXELS=pixels,
            BLOCK_TERMS=terms,
            PIXELS_LAST=steps.config.meta.get("PL", True),
            TF32=rounds_to_tf32(launch),
        )

    def add_correlation(self, steps: Steps, geometry: Geometry, dy: Operand, x: Operand) -> None:
        _add_correlation(steps, geometry, dy, x)


def image_operand(steps: Steps, name: str, groups: int, *, shifted: bool) -> Operand:
    """Planes are read in place if no tap shifts them, and at least 8 bytes of them are aligned."""
    view = grouped(steps.info(name), groups)
    channels, plane = view.shape[2], view.shape[3] * view.shape[4]
    padded = padded_channels(view, channels)
    if not shifted and padded == channels and plane % _LEAST_VECTOR == 0 and is_dense(view, planar=True):
        return Operand(name=name, planar=True, channels=channels)
    return packed(steps, name, view, padded=padded)


def _blocks(steps: Steps, extents: tuple[int, ...]) -> tuple[int, ...]:
    return _cut(steps.launch, tuple(steps.config.meta[axis] for axis in _AXES), extents)


def _add_correlation(steps: Steps, geometry: Geometry, dy: Operand, x: Operand) -> None:
    launch, dweight = steps.launch, steps.info("dweight")
    _, n_terms, n_pixels = extents = _correlation_extents(launch, geometry)
    filters, terms, pixels = _blocks(steps, extents)
    tiles = geometry.groups * ceil_div(geometry.filters, filters) * ceil_div(n_terms, terms)
    programs = launch.profile.cores * steps.config.meta["PARTS_PER_CORE"]
    n_parts, steps_a_part = split(ceil_div(n_pixels, pixels), tiles, programs)
    steps.add(
        correlate,
        n_parts * tiles,
        [dy.name, x.name, parts_of(steps, "dweight", n_parts, dweight.shape[0], geometry.taps, x.channels)],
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
    )
    filter_stride, channel_stride, _, tap_stride = dweight.strides
    finish(steps, "dweight", geometry.channels, (filter_stride, tap_stride, channel_stride))
