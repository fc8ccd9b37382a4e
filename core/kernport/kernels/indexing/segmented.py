"""Scatter without atomics: sort the keys, then do a segmented reduction over equal ones.

The sort is stable, so a segment's last element is the last write, and sums are deterministic. The whole
chunks of a long segment are summed beforehand, which keeps each program's work near the square root of the
number of keys.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from kernport.kernels.indexing.copies import bind_copy
from kernport.kernels.indexing.indices import bind_keys, key_layout
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.kernels.walks import (
    VARY_WITH_SIZE,
    WalkSchedule,
    as_scalar,
    load_broadcast,
    strided_offsets,
    tile_columns,
    tile_rows,
    walk_arguments,
    walk_grid,
    widen,
)
from kernport.records import Axis, Bind, Config, Launch, Runner, TensorInfo, Walk
from kernport.symbolic.numbers import as_float, guarded
from kernport.tuning.sizes import next_power_of_two

_MIN_CHUNK = 32
_VARY = [*VARY_WITH_SIZE, "n_rows", "chunk"]


@triton.jit(do_not_specialize=["n_tiles", "width", "n_bits"])
def segment_lengths(
    key_ptr: tl.tensor, length_ptr: tl.tensor, n_tiles: tl.tensor, width: tl.tensor, n_bits: tl.tensor,
    BLOCK_N: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Stores a segment's length at its first key, found by binary search, and 0 at the others."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        offsets = pick_tile(trip, n_tiles, False, INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)
        last = tl.minimum(offsets, width - 1)
        key = tl.load(key_ptr + last)
        is_first = (offsets == 0) | (tl.load(key_ptr + tl.maximum(last - 1, 0)) != key)
        for bit in range(n_bits):
            probe = tl.minimum(last + (tl.cast(1, INDEX) << (n_bits - 1 - bit)), width - 1)
            last = tl.where(tl.load(key_ptr + probe) == key, probe, last)
        tl.store(length_ptr + offsets, tl.where(is_first, last + 1 - offsets, 0), offsets < width)


@triton.jit
def _load_rows(
    pointers: tl.tensor, wanted: tl.tensor, col_mask: tl.tensor, ANY_MASKS: tl.constexpr
) -> tl.tensor:
    """Without `ANY_MASKS`, a tile has one row, which is always wanted."""
    if ANY_MASKS:
        return tl.load(tl.broadcast_to(pointers, (wanted & col_mask).shape), wanted & col_mask, 0)
    else:
        return tl.broadcast_to(load_broadcast(pointers, None, col_mask), col_mask.shape)


@triton.jit(do_not_specialize=_VARY)
def sum_chunks(
    key_ptr: tl.tensor, order_ptr: tl.tensor, values_ptr: tl.tensor, sums_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, width: tl.tensor, chunk: tl.tensor,
    rows0: tl.tensor, rows1: tl.tensor, cols0: tl.tensor, cols1: tl.tensor,
    values_r0: tl.tensor, values_r1: tl.tensor, values_r2: tl.tensor,
    values_c0: tl.tensor, values_c1: tl.tensor, values_c2: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr, INDEX: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Sums each chunk that lies within one segment."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        first = tile // n_blocks * chunk
        if tl.load(key_ptr + first) == tl.load(key_ptr + first + chunk - 1):
            cols, col_mask = tile_columns(tile % n_blocks, width, BLOCK_N, VECTOR)
            acc = tl.zeros([BLOCK_ROWS, BLOCK_N], sums_ptr.dtype.element_ty)
            for done in range(0, chunk, BLOCK_ROWS):
                rows = as_scalar(
                    tl.load(order_ptr + first + done + tl.arange(0, BLOCK_ROWS)[:, None]).to(INDEX)
                )
                offsets = strided_offsets(
                    rows, cols, rows0, rows1, cols0, cols1,
                    values_r0, values_r1, values_r2, values_c0, values_c1, values_c2, VECTOR,
                )  # fmt: skip
                acc += widen(load_broadcast(values_ptr + offsets, None, col_mask))
            tl.store(sums_ptr + tile // n_blocks * width + cols, tl.sum(acc, 0, keep_dims=True), col_mask)


@triton.jit(do_not_specialize=_VARY)
def reduce_segments(
    key_ptr: tl.tensor, order_ptr: tl.tensor, length_ptr: tl.tensor, values_ptr: tl.tensor,
    sums_ptr: tl.tensor, table_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor, chunk: tl.tensor,
    alpha: tl.tensor, rows0: tl.tensor, rows1: tl.tensor, cols0: tl.tensor, cols1: tl.tensor,
    values_r0: tl.tensor, values_r1: tl.tensor, values_r2: tl.tensor,
    values_c0: tl.tensor, values_c1: tl.tensor, values_c2: tl.tensor,
    table_c0: tl.tensor, table_c1: tl.tensor, table_c2: tl.tensor,
    ACCUMULATE: tl.constexpr, IS_BOOL: tl.constexpr, ANY_MASKS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr, VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        first, row_mask = tile_rows(tile // n_blocks, n_rows, BLOCK_ROWS)
        length, key = tl.load(length_ptr + first, row_mask, 0), tl.load(key_ptr + first, row_mask, 0)
        if _max_of(length) > 0:
            cols, col_mask = tile_columns(tile % n_blocks, width, BLOCK_N, VECTOR)
            targets = table_ptr + known_multiple(as_scalar(key), 1 if table_c0 is None else VECTOR)
            targets += strided_offsets(
                first, cols, None, None, cols0, cols1, None, None, None, table_c0, table_c1, table_c2, VECTOR
            )
            # `singles` elements are read one by one: those before and after the segment's whole chunks.
            head, chunks, singles = length - 1, length * 0, tl.minimum(length, 1)
            if ACCUMULATE:
                head = tl.minimum((chunk - first % chunk) % chunk, length)
                chunks = (length - head) // chunk
                singles = length - chunks * chunk
            result = _load_rows(targets, length > 0, col_mask, ANY_MASKS)
            total = widen(tl.zeros(result.shape, result.dtype))
            for i in range(_max_of(singles)):
                skipped = tl.where(i < head, 0, chunks * chunk) if ACCUMULATE else head
                rows = tl.load(order_ptr + as_scalar(tl.where(i < singles, first + skipped + i, 0))).to(INDEX)
                offsets = strided_offsets(
                    rows, cols, rows0, rows1, cols0, cols1,
                    values_r0, values_r1, values_r2, values_c0, values_c1, values_c2, VECTOR,
                )  # fmt: skip
                values = _load_rows(values_ptr + offsets, i < singles, col_mask, ANY_MASKS)
                if ACCUMULATE:
                    total += widen(values)
                else:
                    result = values
            mask = ((length > 0) & col_mask) if ANY_MASKS else col_mask
            if ACCUMULATE:
                if sums_ptr is not None:
                    for i in range(_max_of(chunks)):
                        sums = sums_ptr + as_scalar((first + head) // chunk + i) * known_multiple(
                            width, VECTOR
                        )
                        total += _load_rows(sums + cols, i < chunks, col_mask, ANY_MASKS)
                total = widen(result) + total * alpha
                tl.store(tl.broadcast_to(targets, mask.shape), (total != 0) if IS_BOOL else total, mask)
            else:
                tl.store(tl.broadcast_to(targets, mask.shape), result, mask)


@triton.jit
def _max_of(column: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(column, 1), 0)


@guarded
def _chunk_length(n_keys: int) -> int:
    return max(_MIN_CHUNK, next_power_of_two(math.isqrt(n_keys)))


class Sorted(WalkSchedule):
    def default_block(self, launch: Launch) -> int:
        # A tile takes as long as its longest segment, so a narrow tile should have few rows.
        return 2048 if self.walk(launch).width >= 1024 else 512

    def intermediate_bytes(self, launch: Launch) -> int:
        return 64

    def walk(self, launch: Launch) -> Walk:
        """One row per key. The columns are the slice that it indexes."""
        walk: Walk = launch.scalars["slices"]
        return walk

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        x, source, y = map(launch.tensor, ("x", "source", "y"))
        walk, scalars, keys = self.walk(launch), launch.scalars, key_layout(launch)
        order = TensorInfo.dense(keys.shape, torch.int64)
        chunk = _chunk_length(walk.n_rows)
        any_masks = launch.profile.any_masks
        keyed = scalars["keyed"][0]
        key_steps = [*scalars["steps"], *(axis.strides["table"] for axis in (*keyed.rows, *keyed.cols))]
        arguments = walk_arguments(launch, walk, "values", "table", extra_offsets=key_steps) | {
            "chunk": chunk,
            "alpha": as_float(scalars["alpha"]) if y.dtype.is_floating_point else int(scalars["alpha"]),
            "ACCUMULATE": scalars["accumulates"],
            "IS_BOOL": y.dtype == torch.bool,
            "ANY_MASKS": any_masks,
        }
        copy = bind_copy(launch, config, bind, scalars["copy"], x, y)
        find_keys = bind_keys(launch, config, bind)
        find_lengths, allocate_lengths = self._bind_lengths(launch, config, bind, keys), bind.allocator(keys)
        block_rows, block_n = self.tile(launch, config)
        sums, add_chunks, allocate_sums = None, None, None
        if scalars["accumulates"] and (n_chunks := walk.n_rows // chunk):
            acc_dtype = (
                torch.float32 if y.dtype.is_floating_point else torch.promote_types(y.dtype, torch.int32)
            )
            sums = TensorInfo.dense([n_chunks, walk.width], acc_dtype)
            by_chunks = Walk(rows=(Axis(size=n_chunks, strides={}),), cols=walk.cols)
            grid, tiles = walk_grid(launch, config, by_chunks, (1, block_n))
            tiles["BLOCK_ROWS"] = min(block_rows, _MIN_CHUNK)
            add_chunks = bind(sum_chunks, grid, [keys, order, source, sums], **arguments, **tiles)
            allocate_sums = bind.allocator(sums)
        grid, tiles = walk_grid(launch, config, walk, (block_rows if any_masks else 1, block_n))
        reduce = bind(reduce_segments, grid, [keys, order, keys, source, sums, y], **arguments, **tiles)

        def run(x: Any, source: Any, *others: Any) -> None:
            *indices, y, valid = others
            keys, order = torch.sort(find_keys(indices, valid.fill_(1)), stable=True)
            lengths, sums = allocate_lengths(), allocate_sums() if allocate_sums else None
            find_lengths(keys, lengths)
            if add_chunks:
                add_chunks(keys, order, source, sums)
            copy(x, y)
            reduce(keys, order, lengths, source, sums, y)

        return run

    def _bind_lengths(self, launch: Launch, config: Config, bind: Bind, keys: TensorInfo) -> Runner:
        flat = Walk(rows=(), cols=(Axis(size=keys.span, strides={}),))
        # Small tiles: each step of the binary search is bound by memory latency.
        grid, tiles = walk_grid(launch, config, flat, (1, min(config.meta["BLOCK"], 256)))
        index = tl.int64 if keys.dtype == torch.int64 else tl.int32
        n_bits = (keys.span - 1).bit_length()
        return bind(segment_lengths, grid, [keys, keys], **tiles, width=keys.span, n_bits=n_bits, INDEX=index)
