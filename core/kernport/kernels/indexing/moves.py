"""Moves elements between a tensor that is walked, `values`, and one that is indexed, the `table`."""

import math
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl

from kernport.kernels.indexing.copies import bind_copy
from kernport.kernels.indexing.indices import bind_keys, checked, index_layouts, key_layout
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.kernels.walks import (
    VARY_WITH_SIZE,
    Walking,
    as_scalar,
    bind_walk,
    has_vectors,
    load_broadcast,
    load_operand,
    offsets_of,
    shape_tile,
    store_tile,
    tile_columns,
    tile_rows,
    walk_arguments,
)
from kernport.records import Bind, Config, Launch, Runner, TensorInfo, Walk, axes_of
from kernport.tuning import ConfigKey

# From here on, sorting the indices costs less than an atomic for each element.
_SORTED_WIDTH = 32
_SORTED_ELEMENTS = 2**23


@triton.jit(do_not_specialize=[*VARY_WITH_SIZE, "bound"])
def move_tiles(
    table_ptr: tl.tensor, index_ptr: tl.tensor, values_ptr: tl.tensor, valid_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    bound: tl.tensor, step: tl.tensor, alpha: tl.tensor,
    rows0: tl.tensor, rows1: tl.tensor, cols0: tl.tensor, cols1: tl.tensor,
    table_r0: tl.tensor, table_r1: tl.tensor, table_r2: tl.tensor,
    table_c0: tl.tensor, table_c1: tl.tensor, table_c2: tl.tensor,
    index_r0: tl.tensor, index_r1: tl.tensor, index_r2: tl.tensor,
    index_c0: tl.tensor, index_c1: tl.tensor, index_c2: tl.tensor,
    values_r0: tl.tensor, values_r1: tl.tensor, values_r2: tl.tensor,
    values_c0: tl.tensor, values_c1: tl.tensor, values_c2: tl.tensor,
    MOVE: tl.constexpr, WRAPS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        if table_c0 is not None:  # down the rows first, so that a repeated row is still in the cache
            down, across = tile % (n_tiles // n_blocks), tile // (n_tiles // n_blocks)
        else:
            down, across = tile // n_blocks, tile % n_blocks
        rows, row_mask = tile_rows(down, n_rows, BLOCK_ROWS)
        cols, col_mask = tile_columns(across, width, BLOCK_N, VECTOR)
        at = offsets_of(
            rows, cols, rows0, rows1, cols0, cols1,
            index_r0, index_r1, index_r2, index_c0, index_c1, index_c2, VECTOR,
        )  # fmt: skip
        index = load_operand(index_ptr + at, row_mask, col_mask, index_r0, index_c0, "evict_first")
        jump = as_scalar(checked(index, bound, valid_ptr, WRAPS, INDEX)) * step
        if index_c0 is None and table_c0 is not None:
            jump = known_multiple(jump, VECTOR)
        jump += offsets_of(
            rows, cols, rows0, rows1, cols0, cols1,
            table_r0, table_r1, table_r2, table_c0, table_c1, table_c2, VECTOR,
        )  # fmt: skip
        at = offsets_of(
            rows, cols, rows0, rows1, cols0, cols1,
            values_r0, values_r1, values_r2, values_c0, values_c1, values_c2, VECTOR,
        )  # fmt: skip
        if MOVE == "take":
            store_tile(
                values_ptr + at, load_broadcast(table_ptr + jump, row_mask, col_mask), row_mask, col_mask
            )
        else:
            mask = row_mask & col_mask
            targets = table_ptr + tl.broadcast_to(jump, mask.shape)
            values = load_operand(values_ptr + at, row_mask, col_mask, values_r0, values_c0, "evict_first")
            values = tl.broadcast_to(values, mask.shape)
            if MOVE == "put":
                tl.store(targets, values, mask)
            else:
                tl.atomic_add(targets, values.to(tl.float32) * alpha, mask, sem="relaxed")


def _moves_rows(launch: Launch) -> bool:
    """Whether one index serves all of the walk's columns."""
    return not any(axis.strides["index"] for axis in launch.scalars["walk"].cols)


class _Moving(Walking):
    """`RUN` is the most bytes of a row in one tile, where the indices pick among rows."""

    config_keys = Walking.config_keys | {"RUN": ConfigKey()}

    def elements(self, launch: Launch) -> int:
        return 2048 if _moves_rows(launch) else 4096

    def element_bytes(self, launch: Launch) -> int:
        return 64

    def configs(self, launch: Launch) -> list[Config]:
        # What such a strip of the table holds should stay in the cache, until every index has had its turn.
        run = (512 if _moves_rows(launch) else 64) if has_vectors(launch) else 8192
        return [config.with_meta(RUN=run) for config in super().configs(launch)]

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return shape_tile(launch, self.walk(launch), config.meta["BLOCK"], self._most_columns(launch, config))

    def _most_columns(self, launch: Launch, config: Config) -> int | None:
        picks_rows = any(axis.strides["table"] for axis in self.walk(launch).cols)
        return config.meta["RUN"] // launch.tensor("y").dtype.itemsize if picks_rows else None

    def bind_move(
        self, launch: Launch, config: Config, bind: Bind, move: str, table: TensorInfo, values: TensorInfo
    ) -> Runner:
        """The runner takes the table, the indices, the values and `valid`."""
        walk, scalars, indices = self.walk(launch), launch.scalars, index_layouts(launch)
        aligning = scalars["steps"] if _moves_rows(launch) else []
        arguments = walk_arguments(launch, walk, "table", "index", "values", also_added=aligning)
        arguments |= {"MOVE": move, "WRAPS": scalars["wraps"], "alpha": float(scalars.get("alpha", 1))}
        is_single = len(indices) == 1
        arguments |= {"bound": scalars["bounds"][0], "step": scalars["steps"][0] if is_single else 1}
        index, valid = (indices[0], launch.tensors["valid"]) if is_single else (key_layout(launch), None)
        layouts = [table, index, values, valid]
        most_columns = self._most_columns(launch, config)
        run = bind_walk(launch, config, bind, move_tiles, walk, layouts, arguments, most_columns)
        if is_single:
            return lambda table, indices, values, valid: run(table, indices[0], values, valid.fill_(1))
        find_keys = bind_keys(launch, config, bind)
        return lambda table, indices, values, valid: run(
            table, find_keys(indices, valid.fill_(1)), values, None
        )


class Take(_Moving):
    def elements(self, launch: Launch) -> int:
        if has_vectors(launch) and not self.walk(launch).moves_in("table"):
            return 512  # its reads are all over the table, so a larger tile would find no more in the cache
        return super().elements(launch)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        take = self.bind_move(launch, config, bind, "take", launch.tensor("x"), launch.tensor("y"))
        return lambda x, *others: take(x, others[:-2], *others[-2:])


class Put(_Moving):
    """A copy of x, and then a store or an atomic for each element. Half types add up in a float32 copy."""

    def cannot(self, launch: Launch) -> str | None:
        scalars, y = launch.scalars, launch.tensor("y")
        if scalars["ordered"]:
            return "repeated indices must be taken in a fixed order"
        sides = [axes for axes in (scalars["walk"].rows, scalars["walk"].cols) if axes]
        if any(not any(axis.strides["table"] or axis.strides["index"] for axis in axes) for axes in sides):
            return "a broadcast index sends a whole side of each tile to one place"
        if not scalars["accumulates"]:
            return None
        if not y.dtype.is_floating_point:
            return "not every device has atomics for integers"
        elements, runs = math.prod(launch.sizes.values()), scalars["slices"].cols[-1:]
        is_long = any(run.size >= _SORTED_WIDTH and run.strides["table"] == 1 for run in runs)
        if is_long and elements >= _SORTED_ELEMENTS:
            return "an index moves a long slice, which repays sorting"
        if y.dtype != torch.float32 and y.span >= max(16 * elements, _SORTED_ELEMENTS):
            return "too few elements change to repay a float32 copy"
        return None

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        x, source, y = map(launch.tensor, ("x", "source", "y"))
        accumulates = launch.scalars["accumulates"]
        table = replace(y, dtype=torch.float32) if accumulates else y
        copy = bind_copy(launch, config, bind, launch.scalars["copy"], x, table)
        put = self.bind_move(launch, config, bind, "add" if accumulates else "put", table, source)
        allocate, narrow = None, None
        if table != y:
            whole = Walk.over(axes_of([y.span], x=[1], y=[1]))
            allocate, narrow = bind.allocator(table), bind_copy(launch, config, bind, whole, table, y)

        def run(x: Any, source: Any, *others: Any) -> None:
            *indices, y, valid = others
            table = allocate() if allocate else y
            copy(x, table)
            put(table, indices, source, valid)
            if narrow:
                narrow(table, y)

        return run
