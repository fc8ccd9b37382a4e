"""Inner, outer and split reductions. Each reads the input once; a split one also writes its partials."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import triton.language as tl

from kernport.kernels.reductions.combiners import Combiner, find_combiner
from kernport.kernels.reductions.generic import reduce_partials, reduce_tiles
from kernport.kernels.reductions.tiling import LINE_BYTES, TILES_PER_CORE, VECTOR_BYTES, AccessPattern, Tiling
from kernport.kernels.reductions.vectorized import reduce_vectors
from kernport.kernels.rows import limited_grid
from kernport.kernels.walks import WalkSchedule, has_vector_loads, walk_arguments
from kernport.records import Bind, Config, Footprint, Launch, Runner, TensorInfo, Walk, dtype_name
from kernport.symbolic.numbers import as_float
from kernport.tuning import ConfigKey
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, next_power_of_two

_LONG_ROW_BYTES = 16384
# Reducing across warps goes through shared memory, which this many steps per lane amortize.
_OUTER_STEPS = 64
# With a few hundred rows, and outputs that still fill the cores, more steps amortize it further.
_UNSPLIT_OUTER_STEPS = 256
# Merging Welford states takes many instructions, so few lanes share a row: a step is one short run of it.
_MAX_INNER_STEPS = 32
_INNER_RUN_BYTES = 512
_MIN_VECTORIZED_WIDTH = 256


class Reduction(WalkSchedule):
    config_keys = WalkSchedule.config_keys | dict.fromkeys(
        ("RUN", "STEPS", "UNROLL", "PARTS_PER_CORE"), ConfigKey()
    )

    def default_block(self, launch: Launch) -> int:
        if not has_vector_loads(launch):
            return 4096
        # Each tile element has an accumulator in registers, so `UNROLL`, not the tile, keeps loads in flight.
        access = AccessPattern.of(launch)
        if access.is_inner:
            is_long = access.walk.width * access.itemsize >= _LONG_ROW_BYTES
            has_few_rows = access.walk.n_rows < TILES_PER_CORE * launch.profile.cores
            is_wide = has_few_rows or (is_long and find_combiner(launch).n_accumulators < 3)
        else:
            is_wide = access.walk.n_rows > _OUTER_STEPS
        return (4096 if is_wide else 2048) // min(access.itemsize, 4)

    def intermediate_bytes(self, launch: Launch) -> int:
        return 40

    def configs(self, launch: Launch) -> list[Config]:
        meta = {"RUN": 2048, "STEPS": 1, "UNROLL": 1, "PARTS_PER_CORE": 1, "CACHE_HINTS": False}
        if has_vector_loads(launch):
            access = AccessPattern.of(launch)
            has_one_accumulator = not launch.kernel.backward and find_combiner(launch).n_accumulators == 1
            run = access.walk.cols[-1].size if access.walk.cols else 1
            meta = {
                # A wide tile wastes less of the cache lines that an unaligned run straddles.
                "RUN": 2048 if run >= LINE_BYTES and not access.is_vectorized else LINE_BYTES,
                "STEPS": 4 if access.is_inner else _OUTER_STEPS,
                # Each scalar load takes a register and an address.
                "UNROLL": (8 if has_one_accumulator else 4) if access.is_vectorized else 2,
                "PARTS_PER_CORE": 4,
                "CACHE_HINTS": True,
            }
        return [config.with_meta(**meta) for config in super().configs(launch)]

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        footprint = super().footprint(launch, config)
        if launch.kernel.backward:
            return footprint
        tiles = config.meta.get("UNROLL", 1)
        return replace(footprint, loaded=tiles * config.meta["BLOCK"] * AccessPattern.of(launch).itemsize)

    def walk(self, launch: Launch) -> Walk:
        return AccessPattern.of(launch).walk

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        tiling = Tiling.of(launch, AccessPattern.of(launch), config)
        return tiling.block_rows, tiling.block_n

    def wants_split(self, launch: Launch) -> bool:
        config = self.configs(launch)[0]
        tiling = Tiling.of(launch, AccessPattern.of(launch), config)
        has_room = 2 * tiling.kept_tiles <= config.meta["PARTS_PER_CORE"] * launch.profile.cores
        return has_room and tiling.steps >= (16 if has_vector_loads(launch) else 4)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        outputs, combiner = _outputs(launch), find_combiner(launch)
        combiner = combiner.packed() if AccessPattern.of(launch).is_packed else combiner
        reduce = self.bind_reduce(launch, config, bind, combiner, None, outputs)
        return lambda x, y, second=None, third=None: reduce(x, None, y, second, third)

    def bind_reduce(
        self, launch: Launch, config: Config, bind: Bind, combiner: Combiner, given: TensorInfo | None,
        outputs: Sequence[TensorInfo | None],
    ) -> Runner:  # fmt: skip
        """The runner takes x, the map's `given` operand, and the three outputs."""
        arguments = self._arguments(launch, config) | combiner.arguments(launch)
        n_splits, x = arguments["n_splits"], launch.tensor("x")
        grid, loop_args = limited_grid(launch, config, arguments["n_kept_tiles"] * n_splits)
        if n_splits == 1:
            return bind(reduce_tiles, grid, [x, given, *outputs], **arguments, **loop_args, SPLIT=False)
        index_dtype = torch.int64 if arguments["INDEX"] == tl.int64 else torch.int32
        dtypes = [
            combiner.acc_dtype(launch),
            index_dtype if combiner.n_accumulators == 2 else torch.float32,
            torch.float32,
        ]
        layouts = [
            TensorInfo.dense([n_splits, launch.sizes["rows"]], dtype)
            for dtype in dtypes[: combiner.n_accumulators]
        ]
        allocators, absent = list(map(bind.allocator, layouts)), [None] * (3 - combiner.n_accumulators)
        reduce = bind(reduce_tiles, grid, [x, given, *layouts, *absent], **arguments, **loop_args, SPLIT=True)
        merge = _bind_merge(launch, config, bind, [*layouts, *absent, *outputs], arguments)

        def run(x: Any, given: Any, *results: Any) -> None:
            partials = [*(allocate() for allocate in allocators), *absent]
            reduce(x, given, *partials)
            merge(*partials, *results)

        return run

    def _arguments(self, launch: Launch, config: Config) -> dict[str, Any]:
        access, x, scalars = AccessPattern.of(launch), launch.tensor("x"), launch.scalars
        walk, tiling = access.walk, Tiling.of(launch, access, config)
        n_iters, n_splits = ceil_div(tiling.steps, config.meta["UNROLL"]), 1
        unroll = ceil_div(tiling.steps, n_iters)
        if self.wants_split(launch):
            wanted = config.meta["PARTS_PER_CORE"] * launch.profile.cores // tiling.kept_tiles
            # The second pass holds all the partials in one tile.
            max_splits = 4096 if has_vector_loads(launch) else min(config.meta["BLOCK"], 64)
            n_splits = max(1, min(wanted, n_iters, max_splits))
        length, step = (walk.width, tiling.block_n) if access.is_inner else (walk.n_rows, tiling.block_rows)
        # An input too large for the cache is streamed, so that it evicts nothing else.
        streams = config.meta["CACHE_HINTS"] and 2 * x.span * x.dtype.itemsize > launch.profile.cache_bytes
        return walk_arguments(launch, walk, "x") | {
            "n_kept_tiles": tiling.kept_tiles,
            "n_iters": n_iters,
            "n_splits": n_splits,
            "order": as_float(scalars["order"]) if abs(scalars["order"]) < 1e38 else 0.0,
            "scale": as_float(scalars["scale"]),
            "AXIS": int(access.is_inner),
            "BLOCK_ROWS": tiling.block_rows,
            "BLOCK_N": tiling.block_n,
            "UNROLL": unroll,
            "EVEN": length % (unroll * step) == 0,
            "PEEL": tiling.peel,
            "EVICT": "evict_first" if streams else "",
            "CAST_DTYPE": _cast_dtype(x.dtype, scalars["dtype"]),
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
    n_kept, block_rows = launch.sizes["rows"], next_power_of_two(arguments["n_splits"])
    max_columns = min(next_power_of_two(n_kept), max(16, n_kept // launch.profile.cores))
    block_n = clamp_to_power_of_two(config.meta["BLOCK"] // block_rows, 1, max_columns)
    grid, loop_args = limited_grid(launch, config, ceil_div(n_kept, block_n))
    tile = {"BLOCK_ROWS": block_rows, "BLOCK_N": block_n}
    return bind(reduce_partials, grid, tensors, **{**arguments, **tile}, **loop_args, n_kept=n_kept)


def _cast_dtype(stored: torch.dtype, computed: torch.dtype) -> Any:
    """The dtype that PyTorch first casts each element to, where that can change the result."""
    among_integers = not (stored.is_floating_point or computed.is_floating_point)
    if among_integers or computed in (stored, torch.bool, torch.float32):
        return None
    return getattr(tl, dtype_name(computed))


class Split(Reduction):
    def cannot(self, launch: Launch) -> str | None:
        return None if self.wants_split(launch) else "the outputs fill the cores, or the reduction is short"


class Outer(Reduction):
    """Accepts any call."""

    def wants_split(self, launch: Launch) -> bool:
        return False

    def configs(self, launch: Launch) -> list[Config]:
        configs, access = super().configs(launch), AccessPattern.of(launch)
        if access.is_inner or not access.is_vectorized or access.walk.n_rows > 3 * _UNSPLIT_OUTER_STEPS:
            return configs
        longer = [config.with_meta(STEPS=_UNSPLIT_OUTER_STEPS) for config in configs]
        fills_cores = 4 * Tiling.of(launch, access, longer[0]).kept_tiles >= 3 * launch.profile.cores
        return longer if fills_cores else configs


class Inner(Outer):
    def cannot(self, launch: Launch) -> str | None:
        return None if AccessPattern.of(launch).is_inner else "the reduced dims do not run along memory"

    def configs(self, launch: Launch) -> list[Config]:
        configs, access = super().configs(launch), AccessPattern.of(launch)
        if not _reduces_vectors(launch, access):
            return configs
        if find_combiner(launch).n_accumulators == 2:  # one pair per vector leaves room for twice the tile
            return [config.with_meta(BLOCK=2 * config.meta["BLOCK"]) for config in configs]
        runs = next_power_of_two(access.walk.width) * access.itemsize // _INNER_RUN_BYTES
        meta = {"BLOCK": 2048 // access.itemsize, "STEPS": clamp_to_power_of_two(runs, 4, _MAX_INNER_STEPS)}
        return [config.with_meta(**meta) for config in configs]

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        access, combiner = AccessPattern.of(launch), find_combiner(launch)
        arguments = self._arguments(launch, config) | combiner.arguments(launch)
        vector = VECTOR_BYTES // access.itemsize
        lanes = arguments["BLOCK_N"] // vector
        if not (_reduces_vectors(launch, access) and lanes >= vector):
            return super().prepare(launch, config, bind)
        arguments |= {"VECTOR": vector, "PEEL": min(access.peel, lanes)}
        grid, loop_args = limited_grid(launch, config, arguments["n_kept_tiles"])
        reduce = bind(reduce_vectors, grid, [launch.tensor("x"), *_outputs(launch)], **arguments, **loop_args)
        return lambda x, y, second=None, third=None: reduce(x, y, second, third)


def _reduces_vectors(launch: Launch, access: AccessPattern) -> bool:
    walk, n_accumulators = access.walk, find_combiner(launch).n_accumulators
    is_contiguous = access.is_inner and access.is_vectorized and len(walk.cols) == 1
    if n_accumulators == 1 or not is_contiguous or walk.width < _MIN_VECTORIZED_WIDTH:
        return False
    # Welford gains nothing on long aligned rows, and a few rows need the wider tile.
    is_long_and_aligned = not access.peel and walk.width * access.itemsize >= _LONG_ROW_BYTES
    return n_accumulators == 2 or not (is_long_and_aligned or walk.n_rows < 4 * launch.profile.cores)
