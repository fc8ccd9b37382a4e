"""How a reduction's input is read: along which axis, in what units, and in what tiles."""

from __future__ import annotations

from dataclasses import dataclass

from kernport.kernels.reductions.combiners import find_combiner
from kernport.kernels.walks import has_vectors, shape_tile, walk_arguments
from kernport.records import Axis, Config, Launch, Walk
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, next_power_of_two

LINE_BYTES = 128
TILES_PER_CORE = 16
VECTOR_BYTES = 16
_MIN_PEELED_WIDTH = 256
# From here on, a row repays the wider ends of a body that starts on a cache line.
_MIN_LINED_WIDTH = 16384


@dataclass(frozen=True, kw_only=True)
class Reading:
    walk: Walk
    """Its columns run along memory."""
    is_inner: bool
    """Whether those are the reduced axes."""
    itemsize: int
    in_words: bool = False
    """Four bytes count as one element: unpacking each would take longer than loading it."""
    peel: int = 0
    """If not 0, a row's body starts at a multiple of so many elements."""
    in_vectors: bool = False
    """Whether a thread's load takes at least 8 bytes."""

    @classmethod
    def of(cls, launch: Launch) -> Reading:
        walk, itemsize, x = launch.scalars["walk"], launch.scalars["itemsize"], launch.tensors["x"]
        is_inner = _reduces_inner(walk)
        walk = walk if is_inner else Walk(rows=walk.cols, cols=walk.rows)
        arguments = walk_arguments(launch, walk, "x")
        if not (has_vectors(launch) and x and x.aligned and arguments["x_c0"] == 1):
            return cls(walk=walk, is_inner=is_inner, itemsize=itemsize)
        vector_bytes, is_one_run = arguments["VECTOR"] * itemsize, is_inner and arguments["x_c1"] is None
        if is_one_run and vector_bytes < VECTOR_BYTES and walk.width >= _MIN_PEELED_WIDTH:
            peel = (LINE_BYTES if walk.width >= _MIN_LINED_WIDTH else VECTOR_BYTES) // itemsize
            return cls(walk=walk, is_inner=True, itemsize=itemsize, peel=peel, in_vectors=True)
        if is_one_run and itemsize == 1 and vector_bytes == VECTOR_BYTES and _only_tests_for_zero(launch):
            return cls(walk=_in_words(walk), is_inner=True, itemsize=4, in_words=True, in_vectors=True)
        return cls(walk=walk, is_inner=is_inner, itemsize=itemsize, in_vectors=vector_bytes >= 8)


@dataclass(frozen=True, kw_only=True)
class Tiling:
    block_rows: int
    block_n: int
    kept_tiles: int
    """How many tiles the results make."""
    steps: int
    """How many tiles of terms each of those folds."""
    peel: int
    """The reading's, as far as one tile holds both loose ends."""

    @classmethod
    def of(cls, launch: Launch, reading: Reading, config: Config) -> Tiling:
        walk, elements, wanted_steps = reading.walk, config.meta["BLOCK"], config.meta["STEPS"]
        if reading.is_inner:
            # The fewer lanes share a row, the less they exchange; but the rows must still fill the device.
            most_rows = walk.n_rows // (TILES_PER_CORE * launch.profile.cores)
            columns = max(next_power_of_two(walk.width) // wanted_steps, LINE_BYTES // reading.itemsize)
        else:
            most_rows = next_power_of_two(walk.n_rows) // wanted_steps
            columns = config.meta["RUN"] // reading.itemsize
        most_rows = clamp_to_power_of_two(most_rows, 1, elements)
        block_rows, block_n = shape_tile(launch, walk, elements, max(columns, elements // most_rows))
        peel = min(reading.peel, block_n // 2)
        whole = min(peel, VECTOR_BYTES // reading.itemsize) or 1
        body = walk.width // whole * whole
        down, across = ceil_div(walk.n_rows, block_rows), ceil_div(body, block_n)
        kept_tiles, steps = (down, across) if reading.is_inner else (across, down)
        return cls(block_rows=block_rows, block_n=block_n, kept_tiles=kept_tiles, steps=steps, peel=peel)


def _reduces_inner(walk: Walk) -> bool:
    """The problem has the reduced axes as its walk's columns."""
    if not walk.rows or not walk.cols:
        return not walk.rows
    return not 0 < walk.rows[-1].strides["x"] < (walk.cols[-1].strides["x"] or 2)


def _only_tests_for_zero(launch: Launch) -> bool:
    return not launch.kernel.backward and find_combiner(launch).term == "nonzero"


def _in_words(walk: Walk) -> Walk:
    rows = tuple(Axis(size=axis.size, strides={"x": axis.strides["x"] // 4}) for axis in walk.rows)
    return Walk(rows=rows, cols=(Axis(size=walk.width // 4, strides={"x": 1}),))
