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
from kernport.kernels.upsampling.tiling import LANES, Resampling, Tiling, choose_tiling, unroll_for
from kernport.kernels.walks import has_vector_loads
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule, TensorInfo
from kernport.tuning import ConfigKey, powers_of_two
from kernport.tuning.sizes import ceil_div, gcd, next_power_of_two

_MAX_UNROLLED_TAPS = 9
_MIN_PLANES = 3
_MIN_TILE = 256


def _indices(launch: Launch) -> str:
    """A call has PyTorch's indices, or one byte per maximum for its backward, or neither."""
    return "indices" if launch.tensors.get("indices") else "positions"


class Gathered(Resampling):
    """One lane per result. Overlapping windows read a pixel again, but from the cache.

    In NCHW a tile's rows are planes, which share the columns' window arithmetic and masks. In NHWC its
    columns are channels, which move as vectors.
    """

    config_keys = Resampling.config_keys | powers_of_two("LANES")

    def defaults(self, launch: Launch) -> Config:
        lanes = 16 if Pool.of(launch).gather.has_runs else LANES
        return Config(meta={"BLOCK": 1024, "PICKED": 1, "LANES": lanes}, num_warps=4)

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK": max(ceil_div(Pool.of(launch).n_results, launch.profile.cores), _MIN_TILE)}

    def tilings(self, launch: Launch, config: Config) -> list[Tiling]:
        gather, meta = Pool.of(launch).gather, config.meta
        by_planes = not gather.channels_last and math.prod(gather.shape[:2]) >= _MIN_PLANES
        splits = (2,) if by_planes else (3, 2)
        return [choose_tiling(launch, gather, meta["BLOCK"], meta["PICKED"], meta["LANES"], splits=splits)]

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        pool, backward = Pool.of(launch), launch.kernel.backward
        grid, tiles = self.tilings(launch, config)[0].arguments(launch, config)
        if pool.needs_int64:
            tiles["INDEX"] = tl.int64
        h_taps, w_taps = (dim.overlap if backward else dim.taps for dim in (pool.rows, pool.cols))
        w_unroll = w_taps if w_taps <= _MAX_UNROLLED_TAPS else unroll_for(w_taps)
        # The taps must come in row-major order, which decides ties.
        h_unroll = unroll_for(h_taps)
        h_unroll = h_unroll if h_unroll * w_taps <= _MAX_UNROLLED_TAPS else 1
        names = *(("dy", "dx") if backward else ("x", "y")), _indices(launch)
        run = bind(
            pool_backward if backward else pool_forward, grid, [launch.tensors.get(name) for name in names],
            **tiles, **pool.arguments(launch), H_UNROLL=h_unroll, W_UNROLL=w_unroll,
            h_trips=ceil_div(h_taps, h_unroll), w_trips=ceil_div(w_taps, w_unroll),
        )  # fmt: skip
        if not launch.scalars["is_max"]:
            return lambda source, result: run(source, result, None)
        source, result, indices = map(list(launch.tensors).index, names)
        return lambda *tensors: run(tensors[source], tensors[result], tensors[indices])


class Reduced(Schedule):
    """Lanes share a window, so that loads coalesce and few outputs still fill the device.

    The average of a few whole images takes two launches, through float32 sums of their strips.
    """

    config_keys = powers_of_two("BLOCK", "BLOCK_TAPS") | {"PARTS_PER_CORE": ConfigKey()}

    def cannot(self, launch: Launch) -> str | None:
        if not has_vector_loads(launch):
            return "it needs threads that mask their own loads"
        pool = Pool.of(launch)
        if pool.needs_int64 and not launch.needs_int64:
            return "the bounds of its windows need more bits than its offsets"
        taps, spacing = pool.rows.taps * pool.cols.taps, pool.cols.size // pool.cols.count
        is_scattered = spacing >= 8 and not pool.channels_last
        is_serial = taps >= 32 and pool.n_results < launch.cores * 1024 * pool.gather.run
        return None if is_scattered or is_serial else "its windows are small, or close together"

    def configs(self, launch: Launch) -> list[Config]:
        pool = Pool.of(launch)
        taps = 32 if pool.gather.has_runs else 512
        block = 2048
        while block > taps and pool.n_results * taps < 4 * launch.cores * block:
            taps *= 2
            if pool.gather.has_runs and taps >= 128:
                break
        meta = {"BLOCK": block, "BLOCK_TAPS": taps, "PARTS_PER_CORE": 4, "PROGRAMS_PER_CORE": 0}
        return [Config(meta=meta, num_warps=4)]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK": 4096}

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return (config.meta["BLOCK"],)

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        elements = config.meta["BLOCK"]
        return launch.memory_model.footprint(
            held=8 * elements, live=12 * elements, intermediates=48 * elements, loaded=4 * elements
        )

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
    block_w = min(taps, next_power_of_two(pool.cols.taps))
    block_h = min(taps // block_w, next_power_of_two(pool.rows.taps))
    return min(block // (block_h * block_w), next_power_of_two(pool.n_results)), block_h, block_w


def _in_strips(launch: Launch, config: Config, pool: Pool) -> tuple[Pool, Pool] | None:
    """Splits one window over the whole image along its longer side, if the cores would otherwise idle."""
    rows, cols = pool.rows, pool.cols
    if not (pool.divisor and pool.source.dtype.is_floating_point):
        return None
    if any(dim.count > 1 or dim.padding or dim.taps < dim.size for dim in (rows, cols)):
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


def _add_reduction(chain: Chain, pool: Pool, tensors: list[str | None]) -> None:
    (outputs, block_h, block_w), gather, cols = _tile(chain.config, pool), pool.gather, pool.cols
    c_run, w_run = min(gather.run, outputs), 1
    *outer_strides, w_stride = gather.strides
    if c_run == 1 and w_stride == 1 and cols.dilation == 1 and cols.extent and cols.stride:
        steps = [
            stride for stride, size in zip(outer_strides, pool.source.shape[:-1], strict=True) if size > 1
        ]
        w_run = gcd(gather.vector, block_w, cols.size, cols.extent, cols.stride, cols.padding, *steps)
    sizes = dict(zip(SIZES[2:], (*gather.shape[1:], *gather.strides), strict=True))
    chain.add(
        reduce_windows, ceil_div(pool.n_results, outputs), tensors, **pool.arguments(chain.launch), **sizes,
        h_trips=ceil_div(pool.rows.taps, block_h), w_trips=ceil_div(cols.taps, block_w),
        n_outputs=pool.n_results, CHANNELS_LAST=pool.channels_last, BLOCK_OUTPUTS=outputs,
        BLOCK_H=block_h, BLOCK_W=block_w, C_RUN=c_run, W_RUN=w_run,
    )  # fmt: skip
