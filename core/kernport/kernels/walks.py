"""Strided addressing: the tiles of a `Walk`, and each operand's offsets in them.

A walk has two sides, rows and columns, of up to three axes each. A kernel takes the sizes `rows0, rows1,
cols0, cols1` and, for an operand `x`, the strides `x_r0, x_r1, x_r2, x_c0, x_c1, x_c2`, innermost first.
Unused ones are None and compile away: an operand has no strides along a side where it is broadcast, and one
stride where its axes coalesce.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import triton
import triton.language as tl

from kernport.kernels.rows import limited_grid
from kernport.kernels.tiles import known_multiple
from kernport.records import (
    Axis,
    Bind,
    Config,
    Footprint,
    Grid,
    Launch,
    Runner,
    Schedule,
    TensorInfo,
    Walk,
    merged,
)
from kernport.tuning import powers_of_two
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, gcd, next_power_of_two

VARY_WITH_SIZE = ["n_tiles", "n_blocks"]
# The unaligned tail of a row is shorter than one vector: at most 16 elements, of one byte.
_MAX_TAIL = tl.constexpr(16)
_MAX_SCRATCHPAD_ROWS = 64


@triton.jit
def side_offsets(
    index: tl.tensor, size0: tl.tensor, size1: tl.tensor,
    stride0: tl.tensor, stride1: tl.tensor, stride2: tl.tensor, VECTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Unravels a flat row or column index over its side's axes, and applies the strides."""
    if stride1 is None:
        offsets = index * stride0
    else:
        inner_size = known_multiple(size0, VECTOR)
        outer = index // inner_size
        offsets = index % inner_size * stride0
        if stride2 is None:
            offsets += known_multiple(outer * stride1, VECTOR)
        else:
            offsets += known_multiple(outer % size1 * stride1 + outer // size1 * stride2, VECTOR)
    return offsets


@triton.jit
def strided_offsets(
    rows: tl.tensor, cols: tl.tensor, rows0: tl.tensor, rows1: tl.tensor, cols0: tl.tensor, cols1: tl.tensor,
    r0: tl.tensor, r1: tl.tensor, r2: tl.tensor, c0: tl.tensor, c1: tl.tensor, c2: tl.tensor,
    VECTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """An operand's offsets in a tile. They have size 1 along a side where it is broadcast."""
    offsets = tl.zeros([1, 1], cols.dtype)
    if r0 is not None:
        offsets = side_offsets(rows, rows0, rows1, r0, r1, r2, 1)
    if c0 is not None:
        offsets = known_multiple(offsets, VECTOR) + side_offsets(cols, cols0, cols1, c0, c1, c2, VECTOR)
    return offsets


@triton.jit
def load_operand(
    pointers: tl.tensor, row_mask: tl.tensor, col_mask: tl.tensor, r0: tl.tensor, c0: tl.tensor,
    EVICT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads an operand in the shape of its `strided_offsets`, with zeros out of bounds."""
    if r0 is None and c0 is None:
        values = tl.load(pointers)
    elif r0 is None:
        values = tl.load(pointers, col_mask, 0, eviction_policy=EVICT)
    elif c0 is None:
        values = tl.load(pointers, row_mask, 0)
    else:
        values = tl.load(pointers, row_mask & col_mask, 0, eviction_policy=EVICT)
    return values


@triton.jit
def load_broadcast(pointers: tl.tensor, row_mask: tl.tensor, col_mask: tl.tensor) -> tl.tensor:
    """As `load_operand`, but the pointers' shape tells which sides are broadcast.

    Broadcasting the pointers would make a stride of 0, which not every compiler accepts. A `row_mask` of None
    means that all rows are in bounds.
    """
    if len(pointers.shape) == 0:
        pointers += tl.zeros([1, 1], tl.int32)
    has_columns: tl.constexpr = 1 if pointers.shape[1] == col_mask.shape[1] else None
    if row_mask is None:
        return load_operand(pointers, None, col_mask, None, has_columns, "")
    else:
        has_rows: tl.constexpr = 1 if pointers.shape[0] == row_mask.shape[0] else None
        return load_operand(pointers, row_mask, col_mask, has_rows, has_columns, "")


@triton.jit
def store_tile(pointers: tl.tensor, values: tl.tensor, row_mask: tl.tensor, col_mask: tl.tensor) -> None:
    mask = row_mask & col_mask
    tl.store(tl.broadcast_to(pointers, mask.shape), tl.broadcast_to(values, mask.shape), mask)


@triton.jit
def tile_rows(tile: tl.tensor, n_rows: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    rows = tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    return rows, rows < n_rows


@triton.jit
def tile_columns(
    block: tl.tensor, width: tl.tensor, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    cols = block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    return cols, cols < known_multiple(width, VECTOR)


@triton.jit
def tail_columns(block: tl.tensor, width: tl.tensor, VECTOR: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The unaligned tail: the columns past the last whole vector. Block 0 handles them."""
    cols = known_multiple(width, VECTOR) + tl.arange(0, _MAX_TAIL)[None, :].to(block.dtype)
    return cols, (cols < width) & (block == 0)


@triton.jit
def as_scalar(offsets: tl.tensor) -> tl.tensor:
    """Turns a one-element tile into a scalar, which every compiler accepts as a row's base offset."""
    if offsets.numel == 1:
        return tl.sum(tl.sum(offsets, 1), 0)
    else:
        return offsets


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """Upcasts losslessly to a dtype that every device computes in."""
    if x.dtype.is_floating():
        return x.to(tl.float32)
    elif x.dtype == tl.int64:
        return x
    else:
        return x.to(tl.int32)


def has_vector_loads(launch: Launch) -> bool:
    """Whether threads issue vectorized loads and stores. A scratchpad's compiler needs plain addresses."""
    return launch.memory_model.has_threads and launch.profile.any_masks


def walk_arguments(
    launch: Launch, walk: Walk, *operands: str, extra_offsets: Sequence[int] = (), peels_tail: bool = False
) -> dict[str, Any]:
    """The sizes, these operands' strides, `INDEX`, and a `VECTOR` that also divides `extra_offsets`.

    With `peels_tail`, the kernel handles `tail_columns` under `HAS_TAIL`, and so stays vectorized at any
    width.
    """
    arguments: dict[str, Any] = {"n_rows": walk.n_rows, "width": walk.width}
    multiples = list(extra_offsets)
    for name in operands:
        row_strides, col_strides = side_strides(walk.rows, name), side_strides(walk.cols, name)
        arguments |= stride_arguments(walk, name)
        if col_strides:
            multiples += [*row_strides, *col_strides[1:], *[walk.cols[-1].size] * (len(col_strides) > 1)]
    for side, axes in ("rows", walk.rows), ("cols", walk.cols):
        arguments |= _numbered(side, [axis.size for axis in axes[:0:-1]], 2)
    vector = gcd(_MAX_TAIL.value, *multiples) if has_vector_loads(launch) else 1
    has_tail = peels_tail and walk.width % vector != 0
    is_large = launch.needs_int64 or walk.n_rows * walk.width >= 2**30
    return arguments | {
        "VECTOR": vector if has_tail else gcd(vector, walk.width),
        "HAS_TAIL": has_tail,
        "INDEX": tl.int64 if is_large else tl.int32,
    }


def stride_arguments(walk: Walk, name: str) -> dict[str, int | None]:
    """One operand's strides. Call it directly for an unvectorized operand, which must not limit `VECTOR`."""
    row_strides, col_strides = side_strides(walk.rows, name), side_strides(walk.cols, name)
    return _numbered(f"{name}_r", row_strides, 3) | _numbered(f"{name}_c", col_strides, 3)


def side_strides(axes: Sequence[Axis], name: str) -> list[int]:
    own = [Axis(size=axis.size, strides={name: axis.strides.get(name, 0)}) for axis in axes]
    strides = [axis.strides[name] for axis in reversed(own)]
    if not any(strides):
        return []
    return strides[:1] if len(merged(own)) == 1 else strides


def _numbered(prefix: str, values: Sequence[int], count: int) -> dict[str, int | None]:
    return {f"{prefix}{at}": values[at] if at < len(values) else None for at in range(count)}


def tile_shape(launch: Launch, walk: Walk, elements: int, max_columns: int | None = None) -> tuple[int, int]:
    """The rows and columns of a tile of `elements`: as wide as possible without much padding."""
    columns = min(elements, max_columns or elements)
    if not walk.rows:  # independent of the width, so that a new length needs no recompile
        return 1, elements
    if is_transposing(walk):
        columns = min(columns, elements // min(next_power_of_two(walk.n_rows), math.isqrt(elements)))
    columns = clamp_to_power_of_two(columns, 1, next_power_of_two(walk.width))
    while columns > 128 and -walk.width % columns > walk.width // 4:
        columns //= 2
    if launch.memory_model.has_threads:  # independent of the row count too
        return elements // columns, columns
    return min(elements // columns, next_power_of_two(walk.n_rows), _MAX_SCRATCHPAD_ROWS), columns


def is_transposing(walk: Walk) -> bool:
    row_strides, col_strides = (axes[-1].strides if axes else {} for axes in (walk.rows, walk.cols))
    return any(0 < row_strides.get(name, 0) < stride for name, stride in col_strides.items())


def walk_grid(
    launch: Launch, config: Config, walk: Walk, tile: tuple[int, ...]
) -> tuple[Grid, dict[str, Any]]:
    """One program per tile, and the arguments that give the tiles' shape and count."""
    block_rows, block_n = tile
    n_blocks = ceil_div(walk.width, block_n)
    grid, loop_args = limited_grid(launch, config, ceil_div(walk.n_rows, block_rows) * n_blocks)
    return grid, loop_args | {"n_blocks": n_blocks, "BLOCK_ROWS": block_rows, "BLOCK_N": block_n}


def bind_walk(
    launch: Launch, config: Config, bind: Bind, function: Any, walk: Walk,
    tensors: Sequence[TensorInfo | None], arguments: Mapping[str, Any], max_columns: int | None = None,
) -> Runner:  # fmt: skip
    """Binds a Triton function that loops over the walk's tiles."""
    grid, tiles = walk_grid(launch, config, walk, tile_shape(launch, walk, config.meta["BLOCK"], max_columns))
    return bind(function, grid, tensors, **arguments, **tiles)


class WalkSchedule(Schedule):
    """Base for schedules whose launches each shape their own tile of `BLOCK` elements."""

    config_keys = powers_of_two("BLOCK")

    def default_block(self, launch: Launch) -> int:
        """The default `BLOCK`."""
        return 2048

    def intermediate_bytes(self, launch: Launch) -> int:
        """Bytes of intermediates per tile element, on a scratchpad, where each operation makes a tile."""
        return 32

    def walk(self, launch: Launch) -> Walk:
        """The main launch's walk."""
        walk: Walk = launch.scalars["walk"]
        return walk

    def configs(self, launch: Launch) -> list[Config]:
        one = Config(meta={"BLOCK": 1, "PROGRAMS_PER_CORE": 0})
        room = launch.profile.budget_bytes // launch.on_chip_bytes(one)
        return [one.with_meta(BLOCK=clamp_to_power_of_two(room, 1, self.default_block(launch)))]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        largest = max(math.prod(info.shape) for info in launch.tensors.values() if info)
        return {"BLOCK": max(ceil_div(largest, launch.profile.cores), min(largest, 1024))}

    def inner_axis(self, launch: Launch) -> str | None:
        return "BLOCK"

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return tile_shape(launch, self.walk(launch), config.meta["BLOCK"])

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        # Sized by `BLOCK`: another launch may fill its tile where the main one does not.
        elements = config.meta["BLOCK"]
        moved = 2 * max(dtype.itemsize for dtype in launch.dtypes)
        return launch.memory_model.footprint(
            held=8 * elements,
            live=4 * elements,
            intermediates=self.intermediate_bytes(launch) * elements,
            loaded=moved * elements,
        )
