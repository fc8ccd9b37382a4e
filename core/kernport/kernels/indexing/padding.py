"""Padding as a gather: each element of the output is written once, from its source or from the value."""

from collections.abc import Sequence
from typing import Any, cast

import triton
import triton.language as tl

from kernport.kernels.rows import all_tensors, index_type
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.kernels.walks import (
    WalkSchedule,
    has_vector_loads,
    tile_columns,
    tile_rows,
    tile_shape,
    walk_grid,
)
from kernport.records import Bind, Config, Launch, Runner
from kernport.records.walk import PaddedAxis
from kernport.tuning.sizes import gcd

_FIELDS = "size", "length", "before", "stride"
# A thread then has few columns and several rows, which share the divisions that unravel a column.
_UNRAVELED_COLUMNS = 256


@triton.jit
def _source(
    index: tl.tensor, length: tl.tensor, before: tl.tensor, MODE: tl.constexpr, VECTOR: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The input's index along one axis, and whether there is one. `before` is None on an unpadded axis."""
    is_inside = tl.full(index.shape, 1, tl.int1)
    if before is not None:
        index -= known_multiple(before, VECTOR)
        if MODE == "constant":
            is_inside = (index >= 0) & (index < known_multiple(length, VECTOR))
        elif MODE == "reflect":
            index = length - 1 - tl.abs(length - 1 - tl.abs(index))
        elif MODE == "replicate":
            index = tl.minimum(tl.maximum(index, 0), length - 1)
        else:
            index += tl.where(index < 0, length, 0) - tl.where(index >= length, length, 0)
    return index, is_inside


@triton.jit
def _side_sources(
    index: tl.tensor,
    size0: tl.tensor, length0: tl.tensor, before0: tl.tensor, stride0: tl.tensor,
    size1: tl.tensor, length1: tl.tensor, before1: tl.tensor, stride1: tl.tensor,
    length2: tl.tensor, before2: tl.tensor, stride2: tl.tensor, MODE: tl.constexpr, VECTOR: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Unravels rows or columns over up to three axes, innermost first, into offsets in the input."""
    if size1 is None:
        source, is_inside = _source(index, length0, before0, MODE, VECTOR)
        offsets = source * stride0
    else:
        inner_size = known_multiple(size0, VECTOR)
        source, is_inside = _source(index % inner_size, length0, before0, MODE, VECTOR)
        offsets, middle = source * stride0, index // inner_size
        if stride2 is not None:
            source, is_inside2 = _source(middle // size1, length2, before2, MODE, 1)
            offsets += known_multiple(source * stride2, VECTOR)
            is_inside &= is_inside2
            middle %= size1
        source, is_inside1 = _source(middle, length1, before1, MODE, 1)
        offsets += known_multiple(source * stride1, VECTOR)
        is_inside &= is_inside1
    return offsets, is_inside


@triton.jit(do_not_specialize=["n_tiles", "n_blocks", "n_rows", "width"])
def pad_tiles(
    x_ptr: tl.tensor, value_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    r0_size: tl.tensor, r0_length: tl.tensor, r0_before: tl.tensor, r0_stride: tl.tensor,
    r1_size: tl.tensor, r1_length: tl.tensor, r1_before: tl.tensor, r1_stride: tl.tensor,
    r2_length: tl.tensor, r2_before: tl.tensor, r2_stride: tl.tensor,
    c0_size: tl.tensor, c0_length: tl.tensor, c0_before: tl.tensor, c0_stride: tl.tensor,
    c1_size: tl.tensor, c1_length: tl.tensor, c1_before: tl.tensor, c1_stride: tl.tensor,
    c2_length: tl.tensor, c2_before: tl.tensor, c2_stride: tl.tensor,
    MODE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr,
    ANY_MASKS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """An axis has a `size` in the output and a `length` in the input. Without `value_ptr`, the value is 0."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        rows, row_mask = tile_rows(tile // n_blocks, n_rows, BLOCK_ROWS)
        cols, col_mask = tile_columns(tile % n_blocks, width, BLOCK_N, VECTOR)
        x_rows, row_is_inside = _side_sources(
            rows, r0_size, r0_length, r0_before, r0_stride, r1_size, r1_length, r1_before, r1_stride,
            r2_length, r2_before, r2_stride, MODE, 1,
        )  # fmt: skip
        x_cols, col_is_inside = _side_sources(
            cols, c0_size, c0_length, c0_before, c0_stride, c1_size, c1_length, c1_before, c1_stride,
            c2_length, c2_before, c2_stride, MODE, VECTOR,
        )  # fmt: skip
        mask, is_inside = row_mask & col_mask, row_is_inside & col_is_inside
        if ANY_MASKS:
            x = tl.load(x_ptr + known_multiple(x_rows, VECTOR) + x_cols, mask & is_inside, 0)
        else:
            x = tl.load(x_ptr + tl.where(mask & is_inside, x_rows + x_cols, 0))
            x = tl.where(is_inside, x, tl.zeros_like(x))
        if value_ptr is not None:
            x = tl.where(is_inside, x, tl.load(value_ptr))
        tl.store(y_ptr + rows * known_multiple(width, VECTOR) + cols, x, mask)


def _side_arguments(prefix: str, axes: Sequence[Any]) -> dict[str, Any]:
    arguments: dict[str, Any] = {f"{prefix}{at}_{field}": None for at in range(3) for field in _FIELDS}
    arguments[f"{prefix}0_stride"] = 0
    for at, axis in enumerate(reversed(axes)):
        values = axis.size, None if axis.before is None else axis.length, axis.before, axis.strides["x"]
        arguments |= {f"{prefix}{at}_{field}": value for field, value in zip(_FIELDS, values, strict=True)}
    return arguments


class Padding(WalkSchedule):
    """Writes each element of the output once, and reads the input once but for its edges."""

    def intermediate_bytes(self, launch: Launch) -> int:
        return 48

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        walk = self.walk(launch)
        is_unraveled = len(walk.cols) > 1 and walk.n_rows >= 8 and self._vector(launch) == 1
        return tile_shape(launch, walk, config.meta["BLOCK"], _UNRAVELED_COLUMNS if is_unraveled else None)

    def _vector(self, launch: Launch) -> int:
        walk, mode = self.walk(launch), launch.scalars["mode"]
        if not walk.cols:
            return 1
        *outer, inner = cast(Sequence[PaddedAxis], (*walk.rows, *walk.cols))
        edges = [] if inner.before is None else [inner.length, inner.before]
        if not has_vector_loads(launch) or inner.strides["x"] != 1 or (edges and mode != "constant"):
            return 1
        return gcd(launch.elements_in(16), inner.size, *edges, *(axis.strides["x"] for axis in outer))

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        walk = self.walk(launch)
        grid, tiles = walk_grid(launch, config, walk, self.tile(launch, config))
        return bind(
            pad_tiles, grid, all_tensors(launch), n_rows=walk.n_rows, width=walk.width,
            **tiles, **_side_arguments("r", walk.rows), **_side_arguments("c", walk.cols),
            MODE=launch.scalars["mode"], VECTOR=self._vector(launch), ANY_MASKS=launch.profile.any_masks,
            INDEX=index_type(launch),
        )  # fmt: skip
