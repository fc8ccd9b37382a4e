"""conv2d on Hopper, where the copy engine fetches a box of pixels for each tap.

It fills what lies outside the image with zeros, so the padding costs neither an address nor a mask.
"""

import itertools
import math

import triton
import triton.language as tl

from kernport import Config, Descriptor, Launch, TensorInfo, ceil_div
from kernport.kernels.convolution.addressing import block_of, carried, unravel
from kernport.kernels.convolution.geometry import Geometry
from kernport.kernels.convolution.implicit import Implicit
from kernport.kernels.convolution.packing import Operand, vector_of
from kernport.kernels.convolution.parts import finish, parts_of, split
from kernport.kernels.convolution.steps import Steps
from kernport.kernels.tiles import known_multiple

_SIZES = ["n_tiles", "n_images", "channels", "filters", "bias_stride"]
_SWEEPS = [f"{axis}_{name}" for axis in ("row", "col") for name in ("count", "taps", "origin", "reach")]


@triton.jit(do_not_specialize=[*_SIZES, *_SWEEPS])
def convolve_boxes(
    x: tl.tensor, weight: tl.tensor, bias_ptr: tl.tensor, y: tl.tensor,
    n_tiles: tl.tensor, n_images: tl.tensor, channels: tl.tensor, filters: tl.tensor, bias_stride: tl.tensor,
    row_count: tl.tensor, row_taps: tl.tensor, row_origin: tl.tensor, row_reach: tl.tensor,
    col_count: tl.tensor, col_taps: tl.tensor, col_origin: tl.tensor, col_reach: tl.tensor,
    IMAGES: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
    Y_PLANAR: tl.constexpr, VECTOR: tl.constexpr, INDEX: tl.constexpr, PL: tl.constexpr, FLATTEN: tl.constexpr,
) -> None:  # fmt: skip
    PIXELS: tl.constexpr = IMAGES * ROWS * COLS
    across, n_blocks = tl.cdiv(filters, BLOCK_M), tl.cdiv(channels, BLOCK_K)
    down, along = tl.cdiv(row_count, ROWS), tl.cdiv(col_count, COLS)
    for tile in tl.range(tl.program_id(0), n_tiles, tl.num_programs(0), flatten=FLATTEN):
        image, top, left = unravel(tile // across, down, along)
        image, top, left, first = image * IMAGES, top * ROWS, left * COLS, tile % across * BLOCK_M
        sums = tl.zeros([BLOCK_M, PIXELS] if PL else [PIXELS, BLOCK_M], tl.float32)
        row_tap, col_tap, block = 0, 0, 0
        for step in range(row_taps * col_taps * n_blocks):
            row, col = top + row_origin + row_tap * row_reach, left + col_origin + col_tap * col_reach
            box = x.load([image, row, col, block * BLOCK_K]).reshape(PIXELS, BLOCK_K)
            weights = weight.load([first, step * BLOCK_K])
            sums = tl.dot(weights, box.T, sums) if PL else tl.dot(box, weights.T, sums)
            row_tap, col_tap, block = carried(row_tap, col_tap, block + 1, col_taps, n_blocks)
        kept = first + block_of(0, BLOCK_M, not PL)
        if bias_ptr is not None:
            sums += tl.load(bias_ptr + kept * bias_stride, kept < filters).to(tl.float32)
        if Y_PLANAR:
            pixels, width = block_of(0, PIXELS, PL), known_multiple(col_count, VECTOR)
            images, rows = tl.cast(image, INDEX) + pixels // (ROWS * COLS), top + pixels // COLS % ROWS
            cols = left + pixels % COLS
            at = ((images * filters + kept) * row_count + rows) * width + cols
            tl.store(y + at, sums, (images < n_images) & (rows < row_count) & (cols < width) & (kept < filters))
        else:
            results = sums.to(y.dtype)
            y.store([image, top, left, first], (results.T if PL else results).reshape(IMAGES, ROWS, COLS, BLOCK_M))


@triton.jit(do_not_specialize=["n_images", "filters", "steps_a_part", *_SWEEPS])
def correlate_boxes(
    dy: tl.tensor, x: tl.tensor, parts_ptr: tl.tensor,
    n_images: tl.tensor, channels: tl.tensor, filters: tl.tensor, steps_a_part: tl.tensor,
    row_count: tl.tensor, row_taps: tl.tensor, row_origin: tl.tensor, row_reach: tl.tensor,
    col_count: tl.tensor, col_taps: tl.tensor, col_origin: tl.tensor, col_reach: tl.tensor,
    IMAGES: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    BLOCK_FILTERS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    PIXELS: tl.constexpr = IMAGES * ROWS * COLS
    n_taps, across = row_taps * col_taps, tl.cdiv(channels, BLOCK_CHANNELS)
    down, along = tl.cdiv(row_count, ROWS), tl.cdiv(col_count, COLS)
    part, filter_block, tap = unravel(tl.program_id(0) // across, tl.cdiv(filters, BLOCK_FILTERS), n_taps)
    block, first = tl.program_id(0) % across, part * steps_a_part
    below, beside = row_origin + tap // col_taps * row_reach, col_origin + tap % col_taps * col_reach
    image, row, col = unravel(first, down, along)
    sums = tl.zeros([BLOCK_FILTERS, BLOCK_CHANNELS], tl.float32)
    for _ in range(tl.minimum(steps_a_part, tl.cdiv(n_images, IMAGES) * down * along - first)):
        upstream = dy.load([image * IMAGES, row * ROWS, col * COLS, filter_block * BLOCK_FILTERS])
        box = x.load([image * IMAGES, row * ROWS + below, col * COLS + beside, block * BLOCK_CHANNELS])
        sums = tl.dot(upstream.reshape(PIXELS, BLOCK_FILTERS).T, box.reshape(PIXELS, BLOCK_CHANNELS), sums)
        image, row, col = carried(image, row, col + 1, down, along)
    kept, read = block_of(filter_block, BLOCK_FILTERS, False), block_of(block, BLOCK_CHANNELS, True)
    at = ((tl.cast(part, INDEX) * filters + kept) * n_taps + tap) * channels + read
    tl.store(parts_ptr + at, sums, (kept < filters) & (read < channels))


def _box(geometry: Geometry, pixels: int) -> tuple[int, ...]:
    """The images, rows and columns that cover the result with the fewest boxes; of those, the widest."""
    sides = [2**power for power in range(pixels.bit_length())]
    boxes = [(pixels // (rows * cols), rows, cols) for cols, rows in itertools.product(sides, sides)]
    return min((box for box in reversed(boxes) if box[0]), key=lambda box: _count_boxes(geometry, box))


def _count_boxes(geometry: Geometry, box: tuple[int, ...]) -> int:
    return math.prod(map(ceil_div, (geometry.images, geometry.rows.count, geometry.cols.count), box))


class Boxes(Implicit):
    def cannot(self, launch: Launch) -> str | None:
        geometry = Geometry.of(launch)
        if geometry.groups > 1 or geometry.is_pointwise or max(launch.scalars["stride"]) > 1:
            return "it has groups or a stride, or is pointwise"
        if geometry.channels % 64 or geometry.filters % 64:
            return "its channels or filters are no multiple of 64"
        return None

    def configs(self, launch: Launch) -> list[Config]:
        meta = {"BLOCK_M": 128, "BLOCK_N": 256, "BLOCK_K": 64, "PL": True, "FLATTEN": True}
        return [Config(meta={**meta, "PARTS_PER_CORE": 1, "PROGRAMS_PER_CORE": 0, "PPC": 1}, num_warps=8, num_stages=3)]

    def add_correlation(self, steps: Steps, geometry: Geometry, dy: Operand, x: Operand) -> None:
        if dy.planar:
            super().add_correlation(steps, geometry, dy, x)
            return
        meta, dweight, rows, cols = steps.config.meta, steps.info("dweight"), geometry.rows, geometry.cols
        box = meta.get("WBOX") or _box(geometry, meta["BLOCK_K"])
        filters, channels = min(meta["BLOCK_M"], geometry.filters), min(meta["BLOCK_N"], x.channels)
        tiles = ceil_div(geometry.filters, filters) * geometry.taps * ceil_div(x.channels, channels)
        programs = steps.launch.profile.cores * meta["PARTS_PER_CORE"]
        n_parts, steps_a_part = split(_count_boxes(geometry, box), tiles, programs)

        def described(shape: list[int], *block: int) -> Descriptor:
            return Descriptor.over(TensorInfo.dense(shape, dweight.dtype), *block)

        views = {
            x.name: described([geometry.images, rows.size, cols.size, x.channels], *box, channels),
            dy.name: described([geometry.images, rows.count, cols.count, dy.channels], *box, filters),
        }
        steps.add(
            correlate_boxes,
            n_parts * tiles,
            [dy.name, x.name, parts_of(steps, "dweight", n_parts, geometry.filters, geometry.taps, x.channels)],
            views,
            **geometry.arguments(),
            **dict(zip(("IMAGES", "ROWS", "COLS"), box, strict=True)),
            channels=x.channels,
            filters=geometry.filters,
            steps_a_part=steps_a_part,
            BLOCK_FILTERS=filters,
            BLOCK_CHANNELS=channels,
        )
        filter_stride, channel_stride, _, tap_stride = dweight.strides
        finish(steps, "dweight", geometry.channels, (filter_stride, tap_stride, channel_stride))

    def add_product(
        self, steps: Steps, geometry: Geometry, x: Operand, weight: Operand, tap_stride: int, to: Operand
    ) -> None:
        meta, bias, y = steps.config.meta, steps.launch.tensors.get("bias"), steps.info(to.name)
        box, rows, cols = meta.get("BOX") or _box(geometry, meta["BLOCK_N"]), geometry.rows, geometry.cols

        def described(shape: list[int], *block: int) -> Descriptor:
            return Descriptor.over(TensorInfo.dense(shape, y.dtype), *block)

        views = {
            x.name: described([geometry.images, rows.size, cols.size, x.channels], *box, meta["BLOCK_K"]),
            weight.name: described([geometry.filters, geometry.taps * x.channels], meta["BLOCK_M"], meta["BLOCK_K"]),
        }
        if not to.planar:
            views[to.name] = described([geometry.images, rows.count, cols.count, to.channels], *box, meta["BLOCK_M"])
        steps.add(
            convolve_boxes,
            _count_boxes(geometry, box) * ceil_div(geometry.filters, meta["BLOCK_M"]),
            [x.name, weight.name, bias and "bias", to.name],
            views,
            per_core=meta["PPC"],
            **geometry.arguments(),
            **dict(zip(("IMAGES", "ROWS", "COLS"), box, strict=True)),
            channels=x.channels,
            filters=geometry.filters,
            bias_stride=bias.strides[0] if bias else 0,
            Y_PLANAR=to.planar,
            VECTOR=vector_of(y, cols.count),
        )
