"""Where the engine's tiles go: along the reduced axes, across them, or in parts when there are few results."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl

from kernport.kernels.reductions.combiners import Combiner, find_combiner
from kernport.kernels.reductions.engine import fold_parts, fold_tiles
from kernport.kernels.rows import limited_grid
from kernport.kernels.walks import Walking, has_vectors, shape_tile, walk_arguments
from kernport.records import Bind, Config, Launch, Runner, TensorInfo, Walk, dtype_name
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, next_power_of_two

_MIN_PEELED_WIDTH = 512
# With so few terms, a lane takes them all, and the lanes never meet.
_FEW_TERMS = 32
_MIN_SPLIT_STEPS = 8


def reduces_inner(launch: Launch) -> bool:
    """Whether the reduced axes run along memory. The problem has them as its walk's columns."""
    walk: Walk = launch.scalars["walk"]
    if not walk.rows or not walk.cols:
        return not walk.rows
    return not 0 < walk.rows[-1].strides["x"] < (walk.cols[-1].strides["x"] or 2)


class Reducing(Walking):
    """`RUN` is the bytes along memory of a tile that is folded across its rows."""

    def elements(self, launch: Launch) -> int:
        return 4096

    def element_bytes(self, launch: Launch) -> int:
        return 40

    def configs(self, launch: Launch) -> list[Config]:
        per_core = 8 if launch.profile.register_bytes else 1
        return [
            config.with_meta(RUN=512, PARTS_PER_CORE=per_core, EVICT="") for config in super().configs(launch)
        ]

    def walk(self, launch: Launch) -> Walk:
        walk = super().walk(launch)
        return walk if reduces_inner(launch) else Walk(rows=walk.cols, cols=walk.rows)

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        walk, elements = self.walk(launch), config.meta["BLOCK"]
        if reduces_inner(launch):
            return shape_tile(launch, walk, elements)
        if walk.n_rows <= _FEW_TERMS and walk.width >= elements * launch.profile.cores:
            return 1, elements
        columns = config.meta["RUN"] // launch.scalars["itemsize"]
        return shape_tile(launch, walk, elements, max(columns, elements // next_power_of_two(walk.n_rows)))

    def counts(self, launch: Launch, config: Config) -> tuple[int, int]:
        """How many tiles the results make, and in how many steps each is folded."""
        walk, (block_rows, block_n) = self.walk(launch), self.tile(launch, config)
        down, across = ceil_div(walk.n_rows, block_rows), ceil_div(walk.width, block_n)
        return (down, across) if reduces_inner(launch) else (across, down)

    def wants_parts(self, launch: Launch) -> bool:
        kept_tiles, steps = self.counts(launch, self.configs(launch)[0])
        busy = launch.profile.cores * (3 if launch.profile.register_bytes else 1)
        return kept_tiles < busy and steps >= _MIN_SPLIT_STEPS

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        outputs = [launch.tensors["y"], launch.tensors.get("second")]
        fold = self.bind_fold(launch, config, bind, find_combiner(launch), None, outputs)
        return lambda x, y, second=None: fold(x, None, y, second, None)

    def bind_fold(
        self, launch: Launch, config: Config, bind: Bind, combiner: Combiner, given: TensorInfo | None,
        outputs: Sequence[TensorInfo | None],
    ) -> Runner:  # fmt: skip
        """The runner takes x, what its terms are `given`, the two outputs, and None."""
        kept_tiles, steps = self.counts(launch, config)
        n_kept, elements = launch.sizes["rows"], config.meta["BLOCK"]
        wanted = config.meta["PARTS_PER_CORE"] * launch.profile.cores // kept_tiles
        most = elements if launch.profile.register_bytes else min(elements, 64)
        steps_per_part = ceil_div(steps, max(1, min(wanted, most)) if self.wants_parts(launch) else 1)
        n_parts = ceil_div(steps, steps_per_part)
        grid, turns = limited_grid(launch, config, kept_tiles * n_parts)
        arguments = self._arguments(launch, config) | combiner.arguments(launch) | turns
        arguments |= {"n_kept_tiles": kept_tiles, "n_steps": steps, "steps_per_part": steps_per_part}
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
        merge = bind(
            fold_parts, grid, [*states, *absent, *outputs], **arguments, n_parts=n_parts, n_kept=n_kept
        )

        def run(x: Any, given: Any, y: Any, second: Any, _: None) -> None:
            parts = [allocate() for allocate in allocators] + absent
            fold(x, given, *parts)
            merge(*parts, y, second)

        return run

    def _arguments(self, launch: Launch, config: Config) -> dict[str, Any]:
        walk, x, scalars = self.walk(launch), launch.tensor("x"), launch.scalars
        arguments = walk_arguments(launch, walk, "x")
        inner, vector = reduces_inner(launch), 16 // x.dtype.itemsize
        is_contiguous = inner and x.aligned and (arguments["x_c0"], arguments["x_c1"]) == (1, None)
        is_ragged = arguments["VECTOR"] < vector and walk.width >= _MIN_PEELED_WIDTH
        block_rows, block_n = self.tile(launch, config)
        return arguments | {
            "AXIS": int(inner),
            "BLOCK_ROWS": block_rows,
            "BLOCK_N": block_n,
            "PEEL": vector if is_contiguous and is_ragged and has_vectors(launch) else 0,
            "ROUNDED": _rounded(x.dtype, scalars["dtype"]),
            "order": float(scalars["order"]) if abs(scalars["order"]) < 1e38 else 0.0,
            "scale": float(scalars["scale"]),
        }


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
