"""conv2d on Hopper, where the copy engine fetches a box of pixels for each tap.

It fills what lies outside the image with zeros, so the padding costs neither an address nor a mask.
A product's first operand is never reshaped: Triton would pass it through registers.
"""

import itertools
import math

import triton
import triton.language as tl

from kernport import Config, Descriptor, Launch, TensorInfo, ceil_div, clamp_to_power_of_two
from kernport.kernels.chains import Chain
from kernport.kernels.convolution.addressing import carry, unravel
from kernport.kernels.convolution.geometry import Geometry
from kernport.kernels.convolution.implicit import Implicit
from kernport.kernels.convolution.packing import Operand
from kernport.kernels.convolution.parts import split_sum
from kernport_cuda.hopper import old_triton

_CHANNELS = 64
_SIDE = 128
_LONGEST_BOX = 256
_MOST_STAGES = 5
_VECTOR = 8
_LEAST_RUN = 32
# Boxes that overhang the image by more lose what the copy engine gains.
_MOST_COVER = 1.15
_VARYING = ["row_taps", "row_origin", "row_reach", "col_taps", "col_origin", "col_reach"]

Box = tuple[int, ...]
"""Images, rows and columns."""


@triton.jit(
    do_not_specialize=[*_VARYING, "n_tiles", "row_count", "col_count", "channels", "filters", "bias_stride"]
)
def convolve_boxes(
    x: tl.tensor, weight: tl.tensor, bias_ptr: tl.tensor, y: tl.tensor,
    n_tiles: tl.tensor, channels: tl.tensor, filters: tl.tensor, bias_stride: tl.tensor,
    row_count: tl.tensor, row_taps: tl.tensor, row_origin: tl.tensor, row_reach: tl.tensor,
    col_count: tl.tensor, col_taps: tl.tensor, col_origin: tl.tensor, col_reach: tl.tensor,
    IMAGES: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, FILTERS: tl.constexpr,
    CHANNELS: tl.constexpr, Y_PLANAR: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """One flat loop, so that a tile's first loads overlap the last one's store."""
    PIXELS: tl.constexpr = IMAGES * ROWS * COLS
    across, n_blocks = tl.cdiv(filters, FILTERS), channels // CHANNELS
    for tile in tl.range(tl.program_id(0), n_tiles, tl.num_programs(0), flatten=True, num_stages=STAGES):
        image, top, left = unravel(tile // across, tl.cdiv(row_count, ROWS), tl.cdiv(col_count, COLS))
        image, top, left, first = image * IMAGES, top * ROWS, left * COLS, tile % across * FILTERS
        sums = tl.zeros([FILTERS, PIXELS], tl.float32)
        row_tap, col_tap, block = 0, 0, 0
        for step in range(row_taps * col_taps * n_blocks):
            row, col = top + row_origin + row_tap * row_reach, left + col_origin + col_tap * col_reach
            box = x.load([image, row, col, block * CHANNELS]).reshape(PIXELS, CHANNELS)
            sums = tl.dot(weight.load([first, step * CHANNELS]), box.T, sums)
            row_tap, col_tap, block = carry(row_tap, col_tap, block + 1, col_taps, n_blocks)
        if bias_ptr is not None:
            kept = first + tl.arange(0, FILTERS)[:, None]
            sums += tl.load(bias_ptr + kept.to(tl.int64) * bias_stride, kept < filters).to(tl.float32)
        if Y_PLANAR:
            y.store([image, first, top, left], sums.to(y.dtype).reshape(1, FILTERS, ROWS, COLS))
        else:
            y.store([image, top, left, first], sums.to(y.dtype).T.reshape(IMAGES, ROWS, COLS, FILTERS))


@triton.jit(do_not_specialize=[*_VARYING, "n_steps", "n_middle", "n_lines", "filters", "steps_a_part"])
def correlate_lines(
    dy: tl.tensor, x: tl.tensor, parts_ptr: tl.tensor, n_steps: tl.tensor, n_middle: tl.tensor,
    n_lines: tl.tensor, channels: tl.tensor, filters: tl.tensor, steps_a_part: tl.tensor,
    row_taps: tl.tensor, row_origin: tl.tensor, row_reach: tl.tensor,
    col_taps: tl.tensor, col_origin: tl.tensor, col_reach: tl.tensor,
    ALONG_IMAGES: tl.constexpr, LINE: tl.constexpr, FILTERS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """One tap's gradient, from lines of pixels: along a row, or through the images at one place."""
    n_taps, across = row_taps * col_taps, tl.cdiv(channels, CHANNELS)
    part, filter_block, tap = unravel(tl.program_id(0) // across, tl.cdiv(filters, FILTERS), n_taps)
    block, first = tl.program_id(0) % across, part * steps_a_part
    down, right = row_origin + tap // col_taps * row_reach, col_origin + tap % col_taps * col_reach
    outer, middle, line = unravel(first, n_middle, n_lines)
    sums = tl.zeros([FILTERS, CHANNELS], tl.float32)
    for _ in range(tl.minimum(steps_a_part, n_steps - first)):
        upstream = dy.load([outer, middle, line * LINE, filter_block * FILTERS]).reshape(LINE, FILTERS)
        if ALONG_IMAGES:
            shifted = x.load([outer + down, middle + right, line * LINE, block * CHANNELS])
        else:
            shifted = x.load([outer, middle + down, line * LINE + right, block * CHANNELS])
        sums = tl.dot(upstream.T, shifted.reshape(LINE, CHANNELS), sums)
        outer, middle, line = carry(outer, middle, line + 1, n_middle, n_lines)
    kept = (filter_block * FILTERS + tl.arange(0, FILTERS))[:, None]
    read = (block * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    at = ((part.to(tl.int64) * filters + kept) * n_taps + tap) * channels + read
    tl.store(parts_ptr + at, sums, (kept < filters) & (read < channels))


def _count_boxes(geometry: Geometry, box: Box) -> int:
    return math.prod(map(ceil_div, (geometry.images, geometry.rows.count, geometry.cols.count), box))


def _fits_well(geometry: Geometry, box: Box) -> bool:
    return _count_boxes(geometry, box) * math.prod(box) <= _MOST_COVER * geometry.pixels


def _tile(config: Config, geometry: Geometry) -> tuple[int, int]:
    """Filters and pixels. Fewer of the one leave room for more of the other."""
    filters = clamp_to_power_of_two(geometry.filters, _CHANNELS, config.meta["BLOCK_M"])
    return filters, min(_LONGEST_BOX, config.meta["BLOCK_M"] * config.meta["BLOCK_N"] // filters)


def _boxes(geometry: Geometry, pixels: int) -> list[Box]:
    """Those that cover the result in the fewest steps first; of those, the widest."""
    sides = [pixels >> power for power in range(pixels.bit_length())]
    boxes: list[Box] = [
        (pixels // (rows * cols), rows, cols) for cols, rows in itertools.product(sides, sides)
    ]
    return sorted((box for box in boxes if box[0]), key=lambda box: _count_boxes(geometry, box))


def _planar_box(geometry: Geometry, pixels: int) -> Box | None:
    """One that a store can write to planes, in long aligned runs."""
    boxes = [box for box in _boxes(geometry, pixels) if box[0] == 1 and box[2] >= _LEAST_RUN]
    return (
        boxes[0] if geometry.cols.count % _VECTOR == 0 and boxes and _fits_well(geometry, boxes[0]) else None
    )


def _images(
    chain: Chain, geometry: Geometry, operand: Operand, *, is_source: bool, along_images: bool = False
) -> TensorInfo:
    """[images, rows, columns, channels]; or the same memory as [rows, columns, images, channels]."""
    rows, cols = (axis.size if is_source else axis.count for axis in (geometry.rows, geometry.cols))
    dtype = chain.info(operand.name).dtype
    if along_images:
        return TensorInfo.dense([rows, cols, geometry.images, operand.channels], dtype, (2, 0, 1, 3))
    return TensorInfo.dense([geometry.images, rows, cols, operand.channels], dtype)


class Boxes(Implicit):
    def cannot(self, launch: Launch) -> str | None:
        geometry = Geometry.of(launch)
        if geometry.groups > 1 or max(launch.scalars["stride"]) > 1:
            return "it has groups or a stride"
        if geometry.channels % _CHANNELS or geometry.filters % _CHANNELS:
            return f"its channels or filters are no multiple of {_CHANNELS}"
        if geometry.is_pointwise and launch.scalars["planar"]:
            return "its planes need no packing"
        return old_triton()

    def configs(self, launch: Launch) -> list[Config]:
        meta = {"BLOCK_M": _SIDE, "BLOCK_N": _SIDE, "BLOCK_K": _CHANNELS, "PARTS_PER_CORE": 2}
        return [Config(meta=meta, num_warps=4, num_stages=3)]

    def reads_planes(self, plane: int) -> bool:
        return False

    def writes_planes(self, chain: Chain, geometry: Geometry) -> bool:
        return _planar_box(geometry, _tile(chain.config, geometry)[1]) is not None

    def add_product(self, chain: Chain, geometry: Geometry, x: Operand, weight: Operand, y: Operand) -> None:
        bias, (filters, pixels) = chain.launch.tensors.get("bias"), _tile(chain.config, geometry)
        box = (y.planar and _planar_box(geometry, pixels)) or _boxes(geometry, pixels)[0]
        result = chain.info(y.name) if y.planar else _images(chain, geometry, y, is_source=False)
        weights = TensorInfo.dense([geometry.filters, geometry.taps * x.channels], result.dtype)
        # The pipeline gets all the shared memory that the store's tile leaves.
        room = chain.launch.profile.shared_bytes // result.dtype.itemsize - filters * pixels
        chain.add(
            convolve_boxes,
            _count_boxes(geometry, box) * ceil_div(geometry.filters, filters),
            [
                (x.name, Descriptor.over(_images(chain, geometry, x, is_source=True), *box, _CHANNELS)),
                (weight.name, Descriptor.over(weights, filters, _CHANNELS)),
                "bias",
                (y.name, Descriptor.over(result, *((1, filters, *box[1:]) if y.planar else (*box, filters)))),
            ],
            PROGRAMS_PER_CORE=1,
            **geometry.arguments(),
            **dict(zip(("IMAGES", "ROWS", "COLS"), box, strict=True)),
            channels=x.channels,
            filters=geometry.filters,
            bias_stride=bias.strides[0] if bias else 0,
            FILTERS=filters,
            CHANNELS=_CHANNELS,
            Y_PLANAR=y.planar,
            STAGES=min(_MOST_STAGES, room // ((filters + pixels) * _CHANNELS)),
        )

    def add_correlation(self, chain: Chain, geometry: Geometry, x: Operand, dy: Operand) -> str:
        meta = chain.config.meta
        lines = [box for n in (meta["BLOCK_K"], meta["BLOCK_K"] // 2) for box in ((n, 1, 1), (1, 1, n))]
        box = next((box for box in lines if max(box) >= 16 and _fits_well(geometry, box)), None)
        # A tile spans no taps, so few channels would leave it small.
        if box is None or x.channels < meta["BLOCK_N"]:
            return super().add_correlation(chain, geometry, x, dy)
        filters, channels, line = _tile(chain.config, geometry)[0], meta["BLOCK_N"], max(box)
        upstream = _images(chain, geometry, dy, is_source=False, along_images=box[0] > 1)
        source = _images(chain, geometry, x, is_source=True, along_images=box[0] > 1)
        tiles = ceil_div(geometry.filters, filters) * geometry.taps * ceil_div(x.channels, channels)
        shape, n_steps = (geometry.filters, geometry.taps, x.channels), _count_boxes(geometry, box)
        programs = chain.launch.cores * meta["PARTS_PER_CORE"]
        parts, n_parts, steps_a_part = split_sum(
            chain, shape, n_steps=n_steps, n_tiles=tiles, programs=programs
        )
        chain.add(
            correlate_lines,
            n_parts * tiles,
            [
                (dy.name, Descriptor.over(upstream, 1, 1, line, filters)),
                (x.name, Descriptor.over(source, 1, 1, line, channels)),
                parts,
            ],
            PROGRAMS_PER_CORE=n_parts * tiles,  # it has no loop over tiles
            **geometry.arguments(),
            n_steps=n_steps,
            n_middle=upstream.shape[1],
            n_lines=ceil_div(upstream.shape[2], line),
            channels=x.channels,
            filters=geometry.filters,
            steps_a_part=steps_a_part,
            ALONG_IMAGES=box[0] > 1,
            LINE=line,
            FILTERS=filters,
            CHANNELS=channels,
        )
        return parts
