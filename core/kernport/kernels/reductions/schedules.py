"""Where the engine's tiles go: along the reduced axes, across them, or in parts for few results."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import triton.language as tl

from kernport.kernels.reductions.by_vectors import fold_vectors
from kernport.kernels.reductions.combiners import Combiner, find_combiner
from kernport.kernels.reductions.engine import fold_parts, fold_tiles
from kernport.kernels.reductions.layouts import LINE_BYTES, TILES_PER_CORE, VECTOR_BYTES, Reading, Tiling
from kernport.kernels.rows import limited_grid
from kernport.kernels.walks import Walking, has_vectors, walk_arguments
from kernport.records import Bind, Config, Footprint, Launch, Runner, TensorInfo, Walk, dtype_name
from kernport.tuning import ConfigKey
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, next_power_of_two

_LONG_ROW_BYTES = 16384
# Lanes of different warps meet through shared memory, which so many terms for each of them repay.
_OUTER_STEPS = 64
# For some hundred terms, and results that still fill the cores, longer lanes exchange still less.
_UNSPLIT_OUTER_STEPS = 256
# Moments meet in many instructions, so few lanes share a row: each step takes a run of it.
_MOST_INNER_STEPS = 32
_INNER_RUN_BYTES = 512
_LEAST_WIDTH_BY_VECTORS = 256


class Reducing(Walking):
    config_keys = Walking.config_keys | dict.fromkeys(
        ("RUN", "STEPS", "UNROLL", "PARTS_PER_CORE"), ConfigKey()
    )

    def elements(self, launch: Launch) -> int:
        if not has_vectors(launch):
            return 4096
        # Threads keep a state for each element, so they get their loads in flight by `UNROLL`.
        reading = Reading.of(launch)
        if reading.is_inner:
            is_long = reading.walk.width * reading.itemsize >= _LONG_ROW_BYTES
            has_few_rows = reading.walk.n_rows < TILES_PER_CORE * launch.profile.cores
            is_wide = has_few_rows or (is_long and find_combiner(launch).states < 3)
        else:
            is_wide = reading.walk.n_rows > _OUTER_STEPS
        return (4096 if is_wide else 2048) // min(reading.itemsize, 4)

    def element_bytes(self, launch: Launch) -> int:
        return 40

    def configs(self, launch: Launch) -> list[Config]:
        meta = {"RUN": 2048, "STEPS": 1, "UNROLL": 1, "PARTS_PER_CORE": 1, "CACHE_HINTS": False}
        if has_vectors(launch):
            reading = Reading.of(launch)
            has_one_state = not launch.kernel.backward and find_combiner(launch).states == 1
            run = reading.walk.cols[-1].size if reading.walk.cols else 1
            meta = {
                # A run that straddles cache lines wastes less of them in a wide tile.
                "RUN": 2048 if run >= LINE_BYTES and not reading.in_vectors else LINE_BYTES,
                "STEPS": 4 if reading.is_inner else _OUTER_STEPS,
                # Single elements each take a register and an address.
                "UNROLL": (8 if has_one_state else 4) if reading.in_vectors else 2,
                "PARTS_PER_CORE": 4,
                "CACHE_HINTS": True,
            }
        return [config.with_meta(**meta) for config in super().configs(launch)]

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        footprint = super().footprint(launch, config)
        if launch.kernel.backward:
            return footprint
        tiles = config.meta.get("UNROLL", 1)
        return replace(footprint, loaded=tiles * config.meta["BLOCK"] * Reading.of(launch).itemsize)

    def walk(self, launch: Launch) -> Walk:
        return Reading.of(launch).walk

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        tiling = Tiling.of(launch, Reading.of(launch), config)
        return tiling.block_rows, tiling.block_n

    def wants_parts(self, launch: Launch) -> bool:
        config = self.configs(launch)[0]
        tiling = Tiling.of(launch, Reading.of(launch), config)
        has_room = 2 * tiling.kept_tiles <= config.meta["PARTS_PER_CORE"] * launch.profile.cores
        return has_room and tiling.steps >= (16 if has_vectors(launch) else 4)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        outputs, combiner = _outputs(launch), find_combiner(launch)
        combiner = combiner.by_words() if Reading.of(launch).in_words else combiner
        fold = self.bind_fold(launch, config, bind, combiner, None, outputs)
        return lambda x, y, second=None, third=None: fold(x, None, y, second, third)

    def bind_fold(
        self, launch: Launch, config: Config, bind: Bind, combiner: Combiner, given: TensorInfo | None,
        outputs: Sequence[TensorInfo | None],
    ) -> Runner:  # fmt: skip
        """The runner takes x, what its terms are `given`, and the three outputs."""
        arguments = self._arguments(launch, config) | combiner.arguments(launch)
        n_parts, x = arguments["n_parts"], launch.tensor("x")
        grid, loop_args = limited_grid(launch, config, arguments["n_kept_tiles"] * n_parts)
        if n_parts == 1:
            return bind(fold_tiles, grid, [x, given, *outputs], **arguments, **loop_args, IN_PARTS=False)
        position = torch.int64 if arguments["INDEX"] == tl.int64 else torch.int32
        dtypes = [
            combiner.accumulator(launch),
            position if combiner.states == 2 else torch.float32,
            torch.float32,
        ]
        states = [
            TensorInfo.dense([n_parts, launch.sizes["rows"]], dtype) for dtype in dtypes[: combiner.states]
        ]
        allocators, absent = list(map(bind.allocator, states)), [None] * (3 - combiner.states)
        fold = bind(fold_tiles, grid, [x, given, *states, *absent], **arguments, **loop_args, IN_PARTS=True)
        merge = _bind_merge(launch, config, bind, [*states, *absent, *outputs], arguments)

        def run(x: Any, given: Any, *results: Any) -> None:
            parts = [*(allocate() for allocate in allocators), *absent]
            fold(x, given, *parts)
            merge(*parts, *results)

        return run

    def _arguments(self, launch: Launch, config: Config) -> dict[str, Any]:
        reading, x, scalars = Reading.of(launch), launch.tensor("x"), launch.scalars
        walk, tiling = reading.walk, Tiling.of(launch, reading, config)
        n_laps, n_parts = ceil_div(tiling.steps, config.meta["UNROLL"]), 1
        unroll = ceil_div(tiling.steps, n_laps)
        if self.wants_parts(launch):
            wanted = config.meta["PARTS_PER_CORE"] * launch.profile.cores // tiling.kept_tiles
            # The merge holds all the parts in one tile.
            most_parts = 4096 if has_vectors(launch) else min(config.meta["BLOCK"], 64)
            n_parts = max(1, min(wanted, n_laps, most_parts))
        length, step = (walk.width, tiling.block_n) if reading.is_inner else (walk.n_rows, tiling.block_rows)
        # What the cache could not keep anyway need not push other data out.
        streams = config.meta["CACHE_HINTS"] and 2 * x.span * x.dtype.itemsize > launch.profile.cache_bytes
        return walk_arguments(launch, walk, "x") | {
            "n_kept_tiles": tiling.kept_tiles,
            "n_laps": n_laps,
            "n_parts": n_parts,
            "order": float(scalars["order"]) if abs(scalars["order"]) < 1e38 else 0.0,
            "scale": float(scalars["scale"]),
            "AXIS": int(reading.is_inner),
            "BLOCK_ROWS": tiling.block_rows,
            "BLOCK_N": tiling.block_n,
            "UNROLL": unroll,
            "EVEN": length % (unroll * step) == 0,
            "PEEL": tiling.peel,
            "EVICT": "evict_first" if streams else "",
            "ROUNDED": _rounded(x.dtype, scalars["dtype"]),
        }


def _outputs(launch: Launch) -> list[TensorInfo | None]:
    return [launch.tensors.get(name) for name in ("y", "second", "third")]


def _bind_merge(
    launch: Launch,
    config: Config,
    bind: Bind,
    tensors: Sequence[TensorInfo | None],
    arguments: Mapping[str, Any],
) -> Runner:
    n_kept, block_rows = launch.sizes["rows"], next_power_of_two(arguments["n_parts"])
    most_columns = min(next_power_of_two(n_kept), max(16, n_kept // launch.profile.cores))
    block_n = clamp_to_power_of_two(config.meta["BLOCK"] // block_rows, 1, most_columns)
    grid, loop_args = limited_grid(launch, config, ceil_div(n_kept, block_n))
    tile = {"BLOCK_ROWS": block_rows, "BLOCK_N": block_n}
    return bind(fold_parts, grid, tensors, **{**arguments, **tile}, **loop_args, n_kept=n_kept)


def _rounded(given: torch.dtype, computed: torch.dtype) -> Any:
    """The type that PyTorch first casts each element to, where that can change the result."""
    among_integers = not (given.is_floating_point or computed.is_floating_point)
    if among_integers or computed in (given, torch.bool, torch.float32):
        return None
    return getattr(tl, dtype_name(computed))


class Split(Reducing):
    def cannot(self, launch: Launch) -> str | None:
        return None if self.wants_parts(launch) else "the results fill the cores, or have few terms"


class Outer(Reducing):
    """It takes any call."""

    def wants_parts(self, launch: Launch) -> bool:
        return False

    def configs(self, launch: Launch) -> list[Config]:
        configs, reading = super().configs(launch), Reading.of(launch)
        if reading.is_inner or not reading.in_vectors or reading.walk.n_rows > 3 * _UNSPLIT_OUTER_STEPS:
            return configs
        longer = [config.with_meta(STEPS=_UNSPLIT_OUTER_STEPS) for config in configs]
        fills_cores = 4 * Tiling.of(launch, reading, longer[0]).kept_tiles >= 3 * launch.profile.cores
        return longer if fills_cores else configs


class Inner(Outer):
    def cannot(self, launch: Launch) -> str | None:
        return None if Reading.of(launch).is_inner else "the reduced dims do not run along memory"

    def configs(self, launch: Launch) -> list[Config]:
        configs, reading = super().configs(launch), Reading.of(launch)
        if not _folds_by_vectors(launch, reading):
            return configs
        if find_combiner(launch).states == 2:  # one state for each vector leaves room for twice the tile
            return [config.with_meta(BLOCK=2 * config.meta["BLOCK"]) for config in configs]
        runs = next_power_of_two(reading.walk.width) * reading.itemsize // _INNER_RUN_BYTES
        meta = {"BLOCK": 2048 // reading.itemsize, "STEPS": clamp_to_power_of_two(runs, 4, _MOST_INNER_STEPS)}
        return [config.with_meta(**meta) for config in configs]

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        reading, combiner = Reading.of(launch), find_combiner(launch)
        arguments = self._arguments(launch, config) | combiner.arguments(launch)
        vector = VECTOR_BYTES // reading.itemsize
        lanes = arguments["BLOCK_N"] // vector
        if not (_folds_by_vectors(launch, reading) and lanes >= vector):
            return super().prepare(launch, config, bind)
        arguments |= {"VECTOR": vector, "PEEL": min(reading.peel, lanes)}
        grid, loop_args = limited_grid(launch, config, arguments["n_kept_tiles"])
        fold = bind(fold_vectors, grid, [launch.tensor("x"), *_outputs(launch)], **arguments, **loop_args)
        return lambda x, y, second=None, third=None: fold(x, y, second, third)


def _folds_by_vectors(launch: Launch, reading: Reading) -> bool:
    walk, states = reading.walk, find_combiner(launch).states
    is_one_run = reading.is_inner and reading.in_vectors and len(walk.cols) == 1
    if states == 1 or not is_one_run or walk.width < _LEAST_WIDTH_BY_VECTORS:
        return False
    # Moments gain nothing on long rows without loose ends, and few rows need the wider tile.
    is_long_and_whole = not reading.peel and walk.width * reading.itemsize >= _LONG_ROW_BYTES
    return states == 2 or not (is_long_and_whole or walk.n_rows < 4 * launch.profile.cores)
