"""Where the engine's tiles go: along the reduced axes, across them, or in parts for few results."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import triton.language as tl

from kernport.kernels.reductions.combiners import Combiner, find_combiner
from kernport.kernels.reductions.engine import fold_parts, fold_tiles
from kernport.kernels.rows import limited_grid
from kernport.kernels.walks import Walking, has_vectors, shape_tile, walk_arguments
from kernport.records import Axis, Bind, Config, Footprint, Launch, Runner, TensorInfo, Walk, dtype_name
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, next_power_of_two

_MIN_PEELED_WIDTH = 256
# With so few terms, a lane takes them all, and the lanes never meet.
_FEW_TERMS = 32
_MIN_SPLIT_STEPS = 16
_MOST_PARTS = 4096
_TILES_PER_CORE = 16
_LINE_BYTES = 128


def reduces_inner(launch: Launch) -> bool:
    """Whether the reduced axes run along memory. The problem has them as its walk's columns."""
    walk: Walk = launch.scalars["walk"]
    if not walk.rows or not walk.cols:
        return not walk.rows
    return not 0 < walk.rows[-1].strides["x"] < (walk.cols[-1].strides["x"] or 2)


def _is_contiguous(launch: Launch, arguments: Mapping[str, Any]) -> bool:
    steps = arguments["x_c0"], arguments["x_c1"]
    return has_vectors(launch) and reduces_inner(launch) and launch.tensor("x").aligned and steps == (1, None)


def _reads_words(launch: Launch) -> bool:
    """Unpacking each byte would take longer than loading it."""
    if launch.kernel.backward or launch.scalars["itemsize"] > 1 or find_combiner(launch).term != "nonzero":
        return False
    arguments = walk_arguments(launch, launch.scalars["walk"], "x")
    return _is_contiguous(launch, arguments) and arguments["VECTOR"] == 16


def _itemsize(launch: Launch) -> int:
    return 4 if _reads_words(launch) else int(launch.scalars["itemsize"])


def _in_words(walk: Walk) -> Walk:
    rows = tuple(Axis(size=axis.size, strides={"x": axis.strides["x"] // 4}) for axis in walk.rows)
    return Walk(rows=rows, cols=(Axis(size=walk.width // 4, strides={"x": 1}),))


class Reducing(Walking):
    def elements(self, launch: Launch) -> int:
        if not has_vectors(launch):
            return 4096
        # Threads keep a state for each element, so they get their loads in flight by `UNROLL`.
        has_many_rows = (
            reduces_inner(launch) and launch.sizes["rows"] >= _TILES_PER_CORE * launch.profile.cores
        )
        is_thin = not reduces_inner(launch) and launch.sizes["width"] <= _FEW_TERMS
        return (2048 if has_many_rows or is_thin else 4096) // min(_itemsize(launch), 4)

    def element_bytes(self, launch: Launch) -> int:
        return 40

    def configs(self, launch: Launch) -> list[Config]:
        meta = {"RUN": 2048, "STEPS": 1, "UNROLL": 1, "PARTS_PER_CORE": 1, "CACHE_HINTS": False}
        if has_vectors(launch):
            meta |= {"RUN": _LINE_BYTES, "STEPS": 4, "UNROLL": 4, "PARTS_PER_CORE": 4, "CACHE_HINTS": True}
            if not launch.kernel.backward and find_combiner(launch).fold in ("add", "max", "min", "multiply"):
                meta["UNROLL"] = 8  # its state is one tile
        return [config.with_meta(**meta) for config in super().configs(launch)]

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        footprint = super().footprint(launch, config)
        if launch.kernel.backward:
            return footprint
        return replace(
            footprint, loaded=config.meta["BLOCK"] * config.meta.get("UNROLL", 1) * _itemsize(launch)
        )

    def walk(self, launch: Launch) -> Walk:
        walk = super().walk(launch)
        if not reduces_inner(launch):
            return Walk(rows=walk.cols, cols=walk.rows)
        return _in_words(walk) if _reads_words(launch) else walk

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        walk, elements, cores = self.walk(launch), config.meta["BLOCK"], launch.profile.cores
        if reduces_inner(launch):
            # The fewer lanes share a row, the less they exchange; but the rows must still fill the device.
            most_rows = clamp_to_power_of_two(walk.n_rows // (_TILES_PER_CORE * cores), 1, elements)
            columns = next_power_of_two(walk.width) // config.meta["STEPS"]
            columns = max(columns, _LINE_BYTES // _itemsize(launch), elements // most_rows)
            return shape_tile(launch, walk, elements, columns)
        if walk.n_rows <= _FEW_TERMS and walk.width >= elements * cores:
            return 1, elements
        columns = config.meta["RUN"] // _itemsize(launch)
        return shape_tile(launch, walk, elements, max(columns, elements // next_power_of_two(walk.n_rows)))

    def counts(self, launch: Launch, config: Config) -> tuple[int, int]:
        """How many tiles the results make, and in how many steps each is folded."""
        walk, (block_rows, block_n) = self.walk(launch), self.tile(launch, config)
        down, across = ceil_div(walk.n_rows, block_rows), ceil_div(walk.width, block_n)
        return (down, across) if reduces_inner(launch) else (across, down)

    def wants_parts(self, launch: Launch) -> bool:
        config = self.configs(launch)[0]
        kept_tiles, steps = self.counts(launch, config)
        has_room = 2 * kept_tiles <= config.meta["PARTS_PER_CORE"] * launch.profile.cores
        return has_room and steps >= (_MIN_SPLIT_STEPS if has_vectors(launch) else 4)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        outputs, combiner = [launch.tensors["y"], launch.tensors.get("second")], find_combiner(launch)
        combiner = combiner.by_words() if _reads_words(launch) else combiner
        fold = self.bind_fold(launch, config, bind, combiner, None, outputs)
        return lambda x, y, second=None: fold(x, None, y, second, None)

    def bind_fold(
        self, launch: Launch, config: Config, bind: Bind, combiner: Combiner, given: TensorInfo | None,
        outputs: Sequence[TensorInfo | None],
    ) -> Runner:  # fmt: skip
        """The runner takes x, what its terms are `given`, the two outputs, and None."""
        kept_tiles, steps = self.counts(launch, config)
        n_kept, elements = launch.sizes["rows"], config.meta["BLOCK"]
        unroll = _unroll(steps, config.meta["UNROLL"])
        n_laps, n_parts = ceil_div(steps, unroll), 1
        if self.wants_parts(launch):
            wanted = config.meta["PARTS_PER_CORE"] * launch.profile.cores // kept_tiles
            n_parts = max(1, min(wanted, n_laps, _MOST_PARTS if has_vectors(launch) else min(elements, 64)))
        grid, turns = limited_grid(launch, config, kept_tiles * n_parts)
        arguments = self._arguments(launch, config) | combiner.arguments(launch) | turns
        arguments |= {"n_kept_tiles": kept_tiles, "n_laps": n_laps, "n_parts": n_parts, "UNROLL": unroll}
        length, step = ("width", "BLOCK_N") if arguments["AXIS"] else ("n_rows", "BLOCK_ROWS")
        arguments["EVEN"] = arguments[length] % (unroll * arguments[step]) == 0
        x = launch.tensor("x")
        if n_parts == 1:
            return bind(fold_tiles, grid, [x, given, *outputs, None], **arguments, IN_PARTS=False)

        dtypes = [combiner.accumulator(launch)]
        if combiner.has_position:
            dtypes.append(torch.int64 if arguments["INDEX"] == tl.int64 else torch.int32)
        dtypes += [torch.float32] * 2 * (combiner.fold == "moments")
        states = [TensorInfo.dense([n_parts, n_kept], dtype) for dtype in dtypes]
        allocators, absent = list(map(bind.allocator, states)), [None] * (3 - len(states))
        fold = bind(fold_tiles, grid, [x, given, *states, *absent], **arguments, IN_PARTS=True)
        block_rows = next_power_of_two(n_parts)
        block_n = clamp_to_power_of_two(
            elements // block_rows, 1, min(next_power_of_two(n_kept), max(16, n_kept // launch.profile.cores))
        )
        grid, turns = limited_grid(launch, config, ceil_div(n_kept, block_n))
        arguments |= turns | {"BLOCK_ROWS": block_rows, "BLOCK_N": block_n}
        merge = bind(fold_parts, grid, [*states, *absent, *outputs], **arguments, n_kept=n_kept)

        def run(x: Any, given: Any, y: Any, second: Any, _: None) -> None:
            parts = [allocate() for allocate in allocators] + absent
            fold(x, given, *parts)
            merge(*parts, y, second)

        return run

    def _arguments(self, launch: Launch, config: Config) -> dict[str, Any]:
        walk, x, scalars = self.walk(launch), launch.tensor("x"), launch.scalars
        arguments = walk_arguments(launch, walk, "x")
        vector = 16 // _itemsize(launch)
        is_ragged = arguments["VECTOR"] < vector and walk.width >= _MIN_PEELED_WIDTH
        # What the cache could not keep anyway need not push other data out.
        streams = config.meta["CACHE_HINTS"] and 2 * x.span * x.dtype.itemsize > launch.profile.cache_bytes
        block_rows, block_n = self.tile(launch, config)
        return arguments | {
            "AXIS": int(reduces_inner(launch)),
            "BLOCK_ROWS": block_rows,
            "BLOCK_N": block_n,
            "PEEL": vector * config.meta.get("LINE", 1)
            if is_ragged and _is_contiguous(launch, arguments)
            else 0,
            "EVICT": "evict_first" if streams else "",
            "ROUNDED": _rounded(x.dtype, scalars["dtype"]),
            "order": float(scalars["order"]) if abs(scalars["order"]) < 1e38 else 0.0,
            "scale": float(scalars["scale"]),
        }


def _unroll(steps: int, most: int) -> int:
    """As many as waste at most an eighth of the steps."""
    return max(count for count in range(1, most + 1) if -steps % count <= steps // 8)


def _rounded(given: torch.dtype, computed: torch.dtype) -> Any:
    """The type that PyTorch first casts each element to, where that can change it."""
    if computed in (given, torch.bool, torch.float32) or not (
        given.is_floating_point or computed.is_floating_point
    ):
        return None
    return getattr(tl, dtype_name(computed))


class Split(Reducing):
    def cannot(self, launch: Launch) -> str | None:
        return (
            None if self.wants_parts(launch) else "the results alone keep the cores busy, or have few terms"
        )


class Inner(Reducing):
    def cannot(self, launch: Launch) -> str | None:
        return None if reduces_inner(launch) else "the reduced dims do not run along memory"

    def wants_parts(self, launch: Launch) -> bool:
        return False


class Outer(Reducing):
    def wants_parts(self, launch: Launch) -> bool:
        return False
