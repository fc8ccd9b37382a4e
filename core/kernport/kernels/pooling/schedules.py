"""The pooling schedules. Each writes every result once, so none needs an atomic or a zeroed tensor."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
import triton.language as tl

from kernport.kernels.chains import Chain
from kernport.kernels.pooling.gather import pool_backward, pool_forward
from kernport.kernels.pooling.geometry import Pool, Windows
from kernport.kernels.pooling.reduction import reduce_windows
from kernport.kernels.upsampling.pixels import SIZES
from kernport.kernels.upsampling.tiling import LANES, Resampling, Tiling, choose_tiling
from kernport.kernels.walks import has_vector_loads
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule, TensorInfo
from kernport.tuning import ConfigKey, powers_of_two
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, gcd, next_power_of_two

_LOADS = 18
_MAX_REPEAT = 8
_MIN_PLANES = 3
_MIN_TILE = 256


def _indices(launch: Launch) -> str:
    """A call has PyTorch's indices, or one byte per maximum for its backward, or neither."""
    return "indices" if launch.tensors.get("indices") else "positions"


def _loops(h_steps: int, w_steps: int, most: int) -> dict[str, int]:
    """Unrolls up to `most` steps. They stay in row-major order, which decides ties."""
    w_unroll = ceil_div(w_steps, ceil_div(w_steps, most))
    h_unroll = ceil_div(h_steps, ceil_div(h_steps, max(1, most // w_steps)))
    trips = {"h_trips": ceil_div(h_steps, h_unroll), "w_trips": ceil_div(w_steps, w_unroll)}
    return {"H_UNROLL": h_unroll, "W_UNROLL": w_unroll, **trips}


def _footprint(launch: Launch, config: Config) -> Footprint:
    """A scratchpad keeps a gather's offsets as tiles, and pads each element of a strided load to a block."""
    elements = config.meta["BLOCK"]
    return launch.memory_model.footprint(
        held=8 * elements, live=4 * elements, intermediates=160 * elements, loaded=8 * elements
    )


class Gathered(Resampling):
    """One thread per cell of results. Where cells overlap, the second read comes from the cache.

    In NCHW a tile's rows are planes, which share the columns' window arithmetic and masks. In NHWC its
    columns are channels, which move as vectors.
    """

    config_keys = powers_of_two("BLOCK", "LANES", "H_CELL", "W_CELL") | {"LOADS": ConfigKey()}

    def defaults(self, launch: Launch) -> Config:
        pool, backward = Pool.of(launch), launch.kernel.backward
        gather, vectors = pool.gather, has_vector_loads(launch) and pool.gather.has_runs
        h_cell, w_cell = _cell(launch, *_best_cell(launch, vectors))
        taps = Windows.overlap if backward else Windows.taps
        loads = min(_LOADS, taps(pool.rows, h_cell) * taps(pool.cols, w_cell))
        # Further cells amortize a thread's index arithmetic, until their loads take too many registers.
        loads *= 2 if backward and launch.scalars["is_max"] else 1
        cells = clamp_to_power_of_two((4 if vectors else 64) // loads, 1 if vectors else 2, 32)
        results = min(32, cells * h_cell * w_cell * (gather.run if vectors else 1))
        meta = {"BLOCK": LANES * (results if backward else min(results, 8 * h_cell)), "H_CELL": h_cell}
        meta |= {"W_CELL": w_cell, "LANES": 16 if vectors else LANES}
        return Config(meta={**meta, "LOADS": _LOADS if has_vector_loads(launch) else 1}, num_warps=4)

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK": max(ceil_div(Pool.of(launch).n_results, launch.profile.cores), _MIN_TILE)}

    def tilings(self, launch: Launch, config: Config) -> list[Tiling]:
        gather, meta = Pool.of(launch).gather, config.meta
        cell = _cell(launch, meta["H_CELL"], meta["W_CELL"])
        gather = replace(gather, shape=(*gather.shape[:2], *map(ceil_div, gather.shape[2:], cell)))
        by_planes = not gather.channels_last and math.prod(gather.shape[:2]) >= _MIN_PLANES
        cells, splits = max(1, meta["BLOCK"] // math.prod(cell)), (2,) if by_planes else (3, 2)
        return [choose_tiling(launch, gather, cells, 1, meta["LANES"], splits=splits)]

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        return _footprint(launch, config)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        pool, backward = Pool.of(launch), launch.kernel.backward
        h_cell, w_cell = _cell(launch, config.meta["H_CELL"], config.meta["W_CELL"])
        grid, tiles = self.tilings(launch, config)[0].arguments(launch, config)
        if pool.needs_int64:
            tiles["INDEX"] = tl.int64
        taps = Windows.overlap if backward else Windows.taps
        names = *(("dy", "dx") if backward else ("x", "y")), _indices(launch)
        run = bind(
            pool_backward if backward else pool_forward, grid, [launch.tensors.get(name) for name in names],
            **tiles, **pool.arguments(launch, (h_cell, w_cell)),
            **_loops(taps(pool.rows, h_cell), taps(pool.cols, w_cell), config.meta["LOADS"]),
        )  # fmt: skip
        if not launch.scalars["is_max"]:
            return lambda source, result: run(source, result, None)
        source, result, indices = map(list(launch.tensors).index, names)
        return lambda *tensors: run(tensors[source], tensors[result], tensors[indices])


def _best_cell(launch: Launch, vectors: bool) -> tuple[int, int]:
    """Tall where windows overlap. In the backward, it also covers the stride."""
    pool = Pool.of(launch)
    rows, cols, overlaps = pool.rows, pool.cols, pool.rows.overlap() > 1
    if not launch.kernel.backward:
        # Vectors of int64 have another layout than the values', into which Triton would convert every line.
        if not overlaps or (vectors and launch.tensors.get("indices")):
            return 1, 1
        return 4 if rows.stride == 1 else 2 if vectors else 1, 1
    w_cell = gcd(2 if pool.channels_last else 4, cols.stride or 1)
    return 4 // w_cell if vectors else 4 if overlaps else gcd(4, rows.stride or 1), w_cell


def _cell(launch: Launch, height: int, width: int) -> tuple[int, int]:
    """The largest cell up to this size that the call can use."""
    if not has_vector_loads(launch):
        return 1, 1
    pool = Pool.of(launch)
    rows, cols = pool.rows, pool.cols
    if not launch.kernel.backward:
        return min(height, next_power_of_two(rows.count)) if rows.is_small and rows.dilation == 1 else 1, 1
    width = min(width, _MAX_REPEAT) if pool.channels_last else gcd(width, _MAX_REPEAT, cols.size)
    return rows.regular_cell(min(height, next_power_of_two(rows.size))), cols.regular_cell(width)


class Reduced(Schedule):
    """Lanes share a window, so that loads coalesce and few outputs still fill the device.

    The average of a few whole images takes two launches, through float32 sums of their strips.
    """

    config_keys = powers_of_two("BLOCK", "BLOCK_TAPS") | dict.fromkeys(
        ["LOADS", "PARTS_PER_CORE"], ConfigKey()
    )

    def cannot(self, launch: Launch) -> str | None:
        pool = Pool.of(launch)
        if pool.needs_int64 and not launch.needs_int64:
            return "the bounds of its windows need more bits than its offsets"
        taps, spacing = pool.rows.taps() * pool.cols.taps(), pool.cols.size // pool.cols.count
        is_scattered = spacing >= 8 and not pool.channels_last
        is_serial = taps >= 32 and pool.n_results < launch.cores * 512 * pool.gather.run
        return None if is_scattered or is_serial else "its windows are small, or close together"

    def configs(self, launch: Launch) -> list[Config]:
        pool = Pool.of(launch)
        taps, (c_run, w_run) = pool.rows.taps() * pool.cols.taps(), _runs(launch, pool)
        block = 128 * max(4, c_run, w_run)
        # Each lane should have several taps, to repay the reduction across lanes.
        # Scalar loads need still more, where each window's bounds take divisions.
        per_lane = 32 if w_run == 1 and pool.cols.count > 1 else 6
        lanes = 2 if c_run > 1 else clamp_to_power_of_two(taps // per_lane, max(4, w_run), 32 * w_run)
        while (
            2 * lanes <= min(block // c_run, taps // 4) and pool.n_results * lanes < 8 * launch.cores * block
        ):
            lanes *= 2
        meta = {"BLOCK": block, "BLOCK_TAPS": lanes, "LOADS": 8 if has_vector_loads(launch) else 1}
        return [Config(meta={**meta, "PARTS_PER_CORE": 8, "PROGRAMS_PER_CORE": 0}, num_warps=4)]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK": 4096}

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return (config.meta["BLOCK"],)

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        return _footprint(launch, config)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        chain, pool = Chain(launch, config, bind), Pool.of(launch)
        if halves := _in_strips(launch, config, pool):
            sums = chain.scratch(halves[0].result)
            _add_reduction(chain, halves[0], ["x", sums, None])
            _add_reduction(chain, halves[1], [sums, "y", None])
        else:
            _add_reduction(chain, pool, ["x", "y", _indices(launch)])
        return chain.runner()


def _tile(config: Config, pool: Pool) -> tuple[int, int, int]:
    """The numbers of outputs, and of taps along the height and the width."""
    block = config.meta["BLOCK"]
    taps = min(block, config.meta["BLOCK_TAPS"])
    block_w = min(taps, next_power_of_two(pool.cols.taps()))
    block_h = min(taps // block_w, next_power_of_two(pool.rows.taps()))
    return min(block // (block_h * block_w), next_power_of_two(pool.n_results)), block_h, block_w


def _in_strips(launch: Launch, config: Config, pool: Pool) -> tuple[Pool, Pool] | None:
    """Splits one window over the whole image along its longer side, if the cores would otherwise idle."""
    rows, cols = pool.rows, pool.cols
    if not (pool.divisor and pool.source.dtype.is_floating_point):
        return None
    if any(dim.count > 1 or dim.padding or dim.taps() < dim.size for dim in (rows, cols)):
        return None
    outputs, block_h, block_w = _tile(config, pool)
    name, dim, block = ("rows", rows, block_h) if rows.size > cols.size else ("cols", cols, block_w)
    parts = launch.cores * config.meta["PARTS_PER_CORE"] // ceil_div(pool.n_results, outputs)
    length = block * max(4, ceil_div(dim.size, max(1, parts) * block))
    if 4 * length > dim.size:
        return None
    strips = Windows(size=dim.size, count=ceil_div(dim.size, length), extent=length, stride=length)
    first = replace(pool, divisor=1, **{name: strips})  # type: ignore[arg-type]
    shape = *pool.result.shape[:2], first.rows.count, first.cols.count
    sums = TensorInfo.dense(shape, torch.float32, pool.gather.order)
    rows, cols = (Windows(size=size, count=1, extent=size, stride=size) for size in shape[2:])
    return replace(first, result=sums), replace(pool, source=sums, rows=rows, cols=cols)


def _runs(launch: Launch, pool: Pool) -> tuple[int, int]:
    """How many channels, or else how many taps, one load can move."""
    if not has_vector_loads(launch):
        return 1, 1
    gather, cols, (*strides, w_stride) = pool.gather, pool.cols, pool.source.strides
    if gather.run > 1 or w_stride != 1 or cols.dilation > 1 or not (cols.extent and cols.stride):
        return gather.run, 1
    steps = [stride for stride, size in zip(strides, pool.source.shape[:-1], strict=True) if size > 1]
    return 1, gcd(gather.vector, cols.size, cols.extent, cols.stride, cols.padding, *steps)


def _add_reduction(chain: Chain, pool: Pool, tensors: list[str | None]) -> None:
    (outputs, block_h, block_w), (c_run, w_run) = _tile(chain.config, pool), _runs(chain.launch, pool)
    gather = pool.gather.coalesced()
    sizes = dict(zip(SIZES[2:], (*gather.shape[1:], *gather.strides), strict=True))
    steps = ceil_div(pool.rows.taps(), block_h), ceil_div(pool.cols.taps(), block_w)
    chain.add(
        reduce_windows, ceil_div(pool.n_results, outputs), tensors, **pool.arguments(chain.launch), **sizes,
        **_loops(*steps, chain.config.meta["LOADS"]), n_outputs=pool.n_results,
        CHANNELS_LAST=pool.channels_last, BLOCK_OUTPUTS=outputs, BLOCK_H=block_h, BLOCK_W=block_w,
        C_RUN=min(c_run, outputs), W_RUN=min(w_run, block_w),
    )  # fmt: skip
