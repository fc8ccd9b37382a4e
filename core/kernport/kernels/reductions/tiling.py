"""How a reduction reads its input: the reduced axis, the width of a load, and the tile's shape."""

from __future__ import annotations

from dataclasses import dataclass

from kernport.kernels.reductions.combiners import find_combiner
from kernport.kernels.walks import has_vector_loads, tile_shape, walk_arguments
from kernport.records import Axis, Config, Launch, Walk
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, next_power_of_two

LINE_BYTES = 128
TILES_PER_CORE = 16
VECTOR_BYTES = 16
_MIN_PEELED_WIDTH = 256
# From this width on, aligning the body to a cache line repays the longer head and tail.
_MIN_LINE_ALIGNED_WIDTH = 16384


@dataclass(frozen=True, kw_only=True)
class AccessPattern:
    walk: Walk
    """Its columns run along memory."""
    is_inner: bool
    """Whether the columns are the reduced axes."""
    itemsize: int
    is_packed: bool = False
    """Whether four bytes load as one int32: unpacking each would take longer than loading it."""
    peel: int = 0
    """The alignment of a row's body, in elements, after peeling its head. 0 without peeling."""
    is_vectorized: bool = False
    """Whether each load is at least 8 bytes wide."""

    @classmethod
    def of(cls, launch: Launch) -> AccessPattern:
        walk, itemsize, x = launch.scalars["walk"], launch.scalars["itemsize"], launch.tensors["x"]
        is_inner = _reduces_inner(walk)
        walk = walk if is_inner else Walk(rows=walk.cols, cols=walk.rows)
        arguments = walk_arguments(launch, walk, "x")
        if not (has_vector_loads(launch) and x and x.aligned and arguments["x_c0"] == 1):
            return cls(walk=walk, is_inner=is_inner, itemsize=itemsize)
        vector_bytes, is_contiguous = arguments["VECTOR"] * itemsize, is_inner and arguments["x_c1"] is None
        if is_contiguous and vector_bytes < VECTOR_BYTES and walk.width >= _MIN_PEELED_WIDTH:
            peel = (LINE_BYTES if walk.width >= _MIN_LINE_ALIGNED_WIDTH else VECTOR_BYTES) // itemsize
            return cls(walk=walk, is_inner=True, itemsize=itemsize, peel=peel, is_vectorized=True)
        if is_contiguous and itemsize == 1 and vector_bytes == VECTOR_BYTES and _only_tests_for_zero(launch):
            return cls(walk=_packed_walk(walk), is_inner=True, itemsize=4, is_packed=True, is_vectorized=True)
        return cls(walk=walk, is_inner=is_inner, itemsize=itemsize, is_vectorized=vector_bytes >= 8)


@dataclass(frozen=True, kw_only=True)
class Tiling:
    block_rows: int
    block_n: int
    kept_tiles: int
    """The number of output tiles."""
    steps: int
    """The number of input tiles that each output tile reduces."""
    peel: int
    """The access pattern's `peel`, capped so that one tile holds both head and tail."""

    @classmethod
    def of(cls, launch: Launch, access: AccessPattern, config: Config) -> Tiling:
        walk, elements, wanted_steps = access.walk, config.meta["BLOCK"], config.meta["STEPS"]
        if access.is_inner:
            # Fewer lanes per row mean fewer shuffles, but there must be enough tiles to fill the device.
            max_rows = walk.n_rows // (TILES_PER_CORE * launch.profile.cores)
            columns = max(next_power_of_two(walk.width) // wanted_steps, LINE_BYTES // access.itemsize)
        else:
            max_rows = next_power_of_two(walk.n_rows) // wanted_steps
            columns = config.meta["RUN"] // access.itemsize
        max_rows = clamp_to_power_of_two(max_rows, 1, elements)
        block_rows, block_n = tile_shape(launch, walk, elements, max(columns, elements // max_rows))
        peel = min(access.peel, block_n // 2)
        alignment = min(peel, VECTOR_BYTES // access.itemsize) or 1
        body = walk.width // alignment * alignment
        row_tiles, col_tiles = ceil_div(walk.n_rows, block_rows), ceil_div(body, block_n)
        kept_tiles, steps = (row_tiles, col_tiles) if access.is_inner else (col_tiles, row_tiles)
        return cls(block_rows=block_rows, block_n=block_n, kept_tiles=kept_tiles, steps=steps, peel=peel)


def _reduces_inner(walk: Walk) -> bool:
    """`walk` is the problem's, whose columns are the reduced axes."""
    if not walk.rows or not walk.cols:
        return not walk.rows
    return not 0 < walk.rows[-1].strides["x"] < (walk.cols[-1].strides["x"] or 2)


def _only_tests_for_zero(launch: Launch) -> bool:
    return not launch.kernel.backward and find_combiner(launch).map == "nonzero"


def _packed_walk(walk: Walk) -> Walk:
    rows = tuple(Axis(size=axis.size, strides={"x": axis.strides["x"] // 4}) for axis in walk.rows)
    return Walk(rows=rows, cols=(Axis(size=walk.width // 4, strides={"x": 1}),))
