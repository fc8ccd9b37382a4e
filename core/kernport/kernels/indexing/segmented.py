"""Scatter without atomics: sort the keys, then do a segmented reduction over equal ones.

The sort is stable, so a segment's last element is the last write, and sums are deterministic. A long segment
is summed as a tree. The sorted rows are cut into chunks, and where it runs on into a chunk, its rows
there are summed beforehand. Those sums are cut and summed likewise, level by level. So no program adds more
than a chunk's rows from any level, however often a key repeats.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

from kernport.kernels.indexing.copies import bind_copy
from kernport.kernels.indexing.gather_scatter import alpha_argument, sum_dtype
from kernport.kernels.indexing.indices import bind_keys, key_layout
from kernport.kernels.rows import limited_grid
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.kernels.walks import (
    VARY_WITH_SIZE,
    WalkSchedule,
    as_scalar,
    has_vector_loads,
    load_broadcast,
    strided_offsets,
    tile_columns,
    tile_rows,
    walk_arguments,
    walk_grid,
    widen,
)
from kernport.records import Axis, Bind, Config, Launch, Runner, TensorInfo, Walk
from kernport.tuning import ConfigKey
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two

_BITS = tl.constexpr(5)
_CHUNK = tl.constexpr(2**_BITS.value)
# Up to this many comparisons a core, ranking the keys takes less time than a sort's launches.
_RANKED_PAIRS = 2**20


@triton.jit(do_not_specialize=["n_tiles", "n_keys"])
def rank_keys(
    key_ptr: tl.tensor, sorted_ptr: tl.tensor, order_ptr: tl.tensor, n_tiles: tl.tensor, n_keys: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """A stable enumeration sort: a key goes after the smaller ones, and after the equal ones before it."""
    SIGN: tl.constexpr = 31 if key_ptr.dtype.element_ty == tl.int32 else 63
    LAST: tl.constexpr = 0x7FFFFFFF if SIGN == 31 else 0x7FFFFFFFFFFFFFFF
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        first = pick_tile(trip, n_tiles, False, tl.int32) * BLOCK_ROWS
        own = tl.minimum(first + tl.arange(0, BLOCK_ROWS)[:, None], n_keys - 1)  # the overhang repeats a key
        key, diagonal = tl.load(key_ptr + own), first // BLOCK_N * BLOCK_N
        others = diagonal + tl.arange(0, BLOCK_N)[None, :]
        ahead = ((tl.load(key_ptr + others, others < n_keys, LAST) == key) & (others < own)).to(tl.int32)
        for start in range(0, n_keys, BLOCK_N):
            others = start + tl.arange(0, BLOCK_N)[None, :]
            limit = key + (start < diagonal).to(key.dtype)
            # The difference's sign takes fewer instructions than a comparison.
            difference = tl.load(key_ptr + others, others < n_keys, LAST) - limit
            ahead -= (difference >> SIGN).to(tl.int32)
        rank = tl.sum(ahead, 1, keep_dims=True)
        tl.store(sorted_ptr + rank, key)
        tl.store(order_ptr + rank, own.to(tl.int64))


@triton.jit(do_not_specialize=["n_tiles", "width", "n_bits", "skipped"])
def segment_lengths(
    key_ptr: tl.tensor, length_ptr: tl.tensor,
    n_tiles: tl.tensor, width: tl.tensor, n_bits: tl.tensor, skipped: tl.tensor,
    BLOCK_N: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Stores a segment's length at its first key, found by binary search, and 0 at the others.

    The segment whose key is `skipped` gets no length, and so is never reduced.
    """
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        offsets = pick_tile(trip, n_tiles, False, INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)
        last = tl.minimum(offsets, width - 1)
        key = tl.load(key_ptr + last)
        is_first = (offsets == 0) | (tl.load(key_ptr + tl.maximum(last - 1, 0)) != key)
        is_first &= key != skipped
        for bit in range(n_bits):
            probe = tl.minimum(last + (tl.cast(1, INDEX) << (n_bits - 1 - bit)), width - 1)
            last = tl.where(tl.load(key_ptr + probe) == key, probe, last)
        tl.store(length_ptr + offsets, tl.where(is_first, last + 1 - offsets, 0), offsets < width)


@triton.jit
def _load_rows(
    pointers: tl.tensor, wanted: tl.tensor, col_mask: tl.tensor, ANY_MASKS: tl.constexpr
) -> tl.tensor:
    """Without `ANY_MASKS`, unwanted rows are loaded too, so their pointers must be valid."""
    if ANY_MASKS:
        return tl.load(tl.broadcast_to(pointers, (wanted & col_mask).shape), wanted & col_mask, 0)
    else:
        return tl.broadcast_to(load_broadcast(pointers, None, col_mask), (wanted & col_mask).shape)


@triton.jit(do_not_specialize=[*VARY_WITH_SIZE, "n_terms", "span", "start", "n_rows"])
def sum_chunks(
    key_ptr: tl.tensor, order_ptr: tl.tensor, values_ptr: tl.tensor, sums_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    n_terms: tl.tensor, span: tl.tensor, start: tl.tensor,
    rows0: tl.tensor, rows1: tl.tensor, cols0: tl.tensor, cols1: tl.tensor,
    values_r0: tl.tensor, values_r1: tl.tensor, values_r2: tl.tensor,
    values_c0: tl.tensor, values_c1: tl.tensor, values_c2: tl.tensor,
    ANY_MASKS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """One level of sums, from row `start` on. Without values, its terms are the level that ends there.

    Each term stands for `span` keys. No segment runs on into the first chunk, so that has no tile.
    """
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        chunk = tile // n_blocks + 1
        edge = chunk * _CHUNK * span
        key = tl.load(key_ptr + edge)
        # Only a segment longer than a chunk needs sums, and it has half a chunk on one side of the edge.
        after = tl.load(key_ptr + tl.minimum(edge + _CHUNK // 2, n_rows - 1))
        may_be_long = (tl.load(key_ptr + edge - _CHUNK // 2) == key) | (after == key)
        if may_be_long & (tl.load(key_ptr + edge - 1) == key):
            cols, col_mask = tile_columns(tile % n_blocks, width, BLOCK_N, VECTOR)
            acc = tl.zeros([BLOCK_ROWS, BLOCK_N], sums_ptr.dtype.element_ty)
            for done in range(0, _CHUNK, BLOCK_ROWS):
                terms = chunk * _CHUNK + done
                if BLOCK_ROWS > 1:  # else a scalar, which every compiler accepts as a row's offset
                    terms += tl.arange(0, BLOCK_ROWS)[:, None]
                places = tl.minimum(terms, n_terms - 1)
                wanted = (terms < n_terms) & (tl.load(key_ptr + places * span) == key)
                if values_ptr is None:
                    pointers = sums_ptr + (start - n_terms + places) * known_multiple(width, VECTOR) + cols
                else:
                    pointers = values_ptr + strided_offsets(
                        tl.load(order_ptr + places).to(INDEX), cols, rows0, rows1, cols0, cols1,
                        values_r0, values_r1, values_r2, values_c0, values_c1, values_c2, VECTOR,
                    )  # fmt: skip
                acc += tl.where(wanted, widen(_load_rows(pointers, wanted, col_mask, ANY_MASKS)), 0)
            sums = sums_ptr + (start + chunk) * known_multiple(width, VECTOR) + cols
            tl.store(sums, tl.sum(acc, 0, keep_dims=True), col_mask)


@triton.jit
def _add_sums(
    total: tl.tensor, sums_ptr: tl.tensor, cols: tl.tensor, col_mask: tl.tensor, first: tl.tensor,
    last: tl.tensor, n_keys: tl.tensor, n_levels: tl.tensor, width: tl.tensor,
    ANY_MASKS: tl.constexpr, IN_FLIGHT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds a segment's rows after its first chunk: at each level, the sums up to the next chunk of sums."""
    start = tl.cast(0, first.dtype)
    for level in range(tl.where(_max_of((last >> _BITS) - (first >> _BITS)) > 0, n_levels, 0)):
        shift = tl.cast(_BITS * (level + 1), first.dtype)
        before = first >> shift  # the sum whose chunk has the first row
        count = tl.minimum(last >> shift, before | (_CHUNK - 1)) - before
        for done in range(0, _max_of(count), IN_FLIGHT):
            for j in tl.static_range(IN_FLIGHT):
                row = as_scalar(tl.where(done + j < count, start + before + 1 + done + j, 0))
                total += _load_rows(sums_ptr + row * width + cols, done + j < count, col_mask, ANY_MASKS)
        start += ((n_keys - 1) >> shift) + 1
    return total


@triton.jit(do_not_specialize=[*VARY_WITH_SIZE, "n_rows", "n_levels"])
def reduce_segments(
    key_ptr: tl.tensor, order_ptr: tl.tensor, length_ptr: tl.tensor, values_ptr: tl.tensor,
    sums_ptr: tl.tensor, table_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor, n_levels: tl.tensor,
    alpha: tl.tensor, rows0: tl.tensor, rows1: tl.tensor, cols0: tl.tensor, cols1: tl.tensor,
    values_r0: tl.tensor, values_r1: tl.tensor, values_r2: tl.tensor,
    values_c0: tl.tensor, values_c1: tl.tensor, values_c2: tl.tensor,
    table_c0: tl.tensor, table_c1: tl.tensor, table_c2: tl.tensor,
    ACCUMULATE: tl.constexpr, ONTO_ZEROS: tl.constexpr, MEAN: tl.constexpr, IS_BOOL: tl.constexpr,
    ANY_MASKS: tl.constexpr, IN_FLIGHT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """A segment's first row is read alone, as most have no more. The rest go `IN_FLIGHT` at a time."""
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
            # The rows read one by one: a short segment's, a long one's in its first chunk, or the last write.
            begin, singles = first + length - 1, tl.minimum(length, 1)
            if ACCUMULATE:
                begin, singles = first, tl.where(length > _CHUNK, _CHUNK - first % _CHUNK, length)
            mask = ((length > 0) & col_mask) if ANY_MASKS else col_mask
            if ONTO_ZEROS:
                result = tl.zeros(mask.shape, table_ptr.dtype.element_ty)
            else:
                result = _load_rows(targets, length > 0, col_mask, ANY_MASKS)
            total, most = widen(tl.zeros(result.shape, result.dtype)), _max_of(singles)
            for piece in tl.static_range(1 + (IN_FLIGHT > 1)):
                stop = tl.minimum(most, 1) if piece == 0 and IN_FLIGHT > 1 else most
                for start in range(piece, stop, IN_FLIGHT if piece else 1):
                    for j in tl.static_range(IN_FLIGHT if piece else 1):
                        i = start + j
                        rows = tl.load(order_ptr + as_scalar(tl.where(i < singles, begin + i, 0)))
                        offsets = strided_offsets(
                            rows.to(INDEX), cols, rows0, rows1, cols0, cols1,
                            values_r0, values_r1, values_r2, values_c0, values_c1, values_c2, VECTOR,
                        )  # fmt: skip
                        values = _load_rows(values_ptr + offsets, i < singles, col_mask, ANY_MASKS)
                        if ACCUMULATE:
                            total += widen(values)
                        else:
                            result = values
            if ACCUMULATE:
                if sums_ptr is not None:
                    last = tl.where(length > _CHUNK, first + length - 1, first)
                    total = _add_sums(
                        total, sums_ptr, cols, col_mask, first, last, n_rows, n_levels,
                        known_multiple(width, VECTOR), ANY_MASKS, IN_FLIGHT,
                    )  # fmt: skip
                if MEAN:
                    total /= tl.maximum(length, 1).to(tl.float32)
                total = widen(result) + total * alpha
                tl.store(tl.broadcast_to(targets, mask.shape), (total != 0) if IS_BOOL else total, mask)
            else:
                tl.store(tl.broadcast_to(targets, mask.shape), result, mask)


@triton.jit
def _max_of(column: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(column, 1), 0)


def _count_terms(launch: Launch) -> list[int]:
    """The number of keys, and then of the sums in each level."""
    counts = [launch.scalars["slices"].n_rows]
    while counts[-1] > _CHUNK.value and launch.scalars["accumulates"]:
        counts.append(ceil_div(counts[-1], _CHUNK.value))
    return counts


def _bind_sort(launch: Launch, config: Config, bind: Bind, keys: TensorInfo, order: TensorInfo) -> Runner:
    """The runner takes the keys, and returns them sorted, and their order."""
    n_keys, block = keys.span, config.meta["BLOCK"]
    if n_keys * n_keys > _RANKED_PAIRS * launch.profile.cores:
        return partial(torch.sort, stable=True)
    pairs = 4 * block if has_vector_loads(launch) else block  # threads hold only a count for each
    rows = clamp_to_power_of_two(pairs // 512, 4, 32)
    grid, loop_args = limited_grid(launch, config, ceil_div(n_keys, rows))
    tile = {"BLOCK_ROWS": rows, "BLOCK_N": max(rows, pairs // rows)}
    rank = bind(rank_keys, grid, [keys, keys, order], **loop_args, **tile, n_keys=n_keys)
    allocate_keys, allocate_order = bind.allocator(keys), bind.allocator(order)

    def sort(keys: Any) -> Any:
        results = allocate_keys(), allocate_order()
        rank(keys, *results)
        return results

    return sort


def _bind_lengths(launch: Launch, config: Config, bind: Bind, keys: TensorInfo) -> Runner:
    flat = Walk(rows=(), cols=(Axis(size=keys.span, strides={}),))
    # Small tiles: each step of the binary search is bound by memory latency.
    grid, tiles = walk_grid(launch, config, flat, (1, min(config.meta["BLOCK"], 256)))
    padding_idx = launch.scalars.get("padding_idx", -1)
    skipped = padding_idx * launch.scalars["steps"][0] if padding_idx >= 0 else -1
    return bind(
        segment_lengths, grid, [keys, keys], **tiles, width=keys.span, n_bits=(keys.span - 1).bit_length(),
        skipped=skipped, INDEX=tl.int64 if keys.dtype == torch.int64 else tl.int32,
    )  # fmt: skip


class Sorted(WalkSchedule):
    """A copy of x, unless in place, then one pass over the source. Each row that it names is written once."""

    config_keys = WalkSchedule.config_keys | {"IN_FLIGHT": ConfigKey(most=16)}

    def default_block(self, launch: Launch) -> int:
        # A tile takes as long as its longest segment, so a narrow tile should have few rows.
        return 2048 if self.walk(launch).width >= 1024 else 512

    def intermediate_bytes(self, launch: Launch) -> int:
        return 64

    def configs(self, launch: Launch) -> list[Config]:
        in_flight = 4 if has_vector_loads(launch) else 1
        return [config.with_meta(IN_FLIGHT=in_flight) for config in super().configs(launch)]

    def walk(self, launch: Launch) -> Walk:
        """One row per key. The columns are the slice that it indexes."""
        walk: Walk = launch.scalars["slices"]
        return walk

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        x, y = launch.tensor("x"), launch.tensor("y")
        copy = None if "y" in launch.reused else bind_copy(launch, config, bind, launch.scalars["copy"], x, y)
        reduce = self.bind_reduce(launch, config, bind)

        def run(x: Any, source: Any, *others: Any) -> None:
            *indices, y, valid = others
            if copy:
                copy(x, y)
            reduce(source, indices, y, valid)

        return run

    def bind_reduce(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        """The runner takes the source, the indices, y and `valid`. Without an x, y must hold zeros."""
        source, y = launch.tensor("source"), launch.tensor("y")
        walk, scalars, keys = self.walk(launch), launch.scalars, key_layout(launch)
        order = TensorInfo.dense(keys.shape, torch.int64)
        any_masks = launch.profile.any_masks
        keyed = scalars["keyed"][0]
        key_steps = [*scalars["steps"], *(axis.strides["table"] for axis in (*keyed.rows, *keyed.cols))]
        arguments = walk_arguments(launch, walk, "values", "table", extra_offsets=key_steps) | {
            "n_levels": len(_count_terms(launch)) - 1,
            "alpha": alpha_argument(launch),
            "ACCUMULATE": scalars["accumulates"],
            "ONTO_ZEROS": "x" not in launch.tensors,
            "MEAN": scalars.get("scale_grad_by_freq", False),
            "IS_BOOL": y.dtype == torch.bool,
            "ANY_MASKS": any_masks,
            "IN_FLIGHT": config.meta["IN_FLIGHT"] if any_masks and scalars["accumulates"] else 1,
        }
        find_keys, sort = bind_keys(launch, config, bind), _bind_sort(launch, config, bind, keys, order)
        find_lengths, allocate_lengths = _bind_lengths(launch, config, bind, keys), bind.allocator(keys)
        block_rows, block_n = self.tile(launch, config)
        sums, add_chunks = self._bind_sums(launch, config, bind, [keys, order, source], arguments)
        grid, tiles = walk_grid(launch, config, walk, (block_rows if any_masks else 1, block_n))
        reduce = bind(reduce_segments, grid, [keys, order, keys, source, sums, y], **arguments, **tiles)

        def run(source: Any, indices: Any, y: Any, valid: Any) -> None:
            keys, order = sort(find_keys(indices, valid.fill_(1)))
            find_lengths(keys, lengths := allocate_lengths())
            reduce(keys, order, lengths, source, add_chunks(keys, order, source), y)

        return run

    def _bind_sums(
        self, launch: Launch, config: Config, bind: Bind, inputs: list[TensorInfo], arguments: dict[str, Any]
    ) -> tuple[TensorInfo | None, Runner]:
        """The layout of all levels' sums, and the runner that makes them from the keys, order and source."""
        walk, chunk = self.walk(launch), _CHUNK.value
        counts = _count_terms(launch)
        if len(counts) == 1:
            return None, lambda keys, order, source: None
        layout = TensorInfo.dense([sum(counts[1:]), walk.width], sum_dtype(launch))
        block_rows, block_n = self.tile(launch, config)
        if has_vector_loads(launch):  # a tall tile, so that a chunk takes few round trips to memory
            block_n = min(block_n, max(config.meta["BLOCK"] // 8, 1))
            block_rows = 2 * config.meta["BLOCK"] // block_n
        levels = []
        for level, n_terms in enumerate(counts[:-1]):
            by_chunks = Walk(rows=(Axis(size=counts[level + 1] - 1, strides={}),), cols=walk.cols)
            grid, tiles = walk_grid(launch, config, by_chunks, (1, block_n))
            tiles |= {"BLOCK_ROWS": min(block_rows, chunk), "n_terms": n_terms, "span": chunk**level}
            tensors = [*([inputs[0], None, None] if level else inputs), layout]
            levels.append(
                bind(sum_chunks, grid, tensors, **arguments, **tiles, start=sum(counts[1 : level + 1]))
            )
        allocate, first_level, later_levels = bind.allocator(layout), levels[0], levels[1:]

        def run(keys: Any, order: Any, source: Any) -> Any:
            first_level(keys, order, source, sums := allocate())
            for add_level in later_levels:
                add_level(keys, None, None, sums)
            return sums

        return layout, run


class EmbeddingBackward(Sorted):
    """A fill, then one pass over the upstream gradient. The weight's gradient is never read."""

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        reduce = self.bind_reduce(launch, config, bind)
        return lambda source, index, y, valid: reduce(source, [index], y.zero_(), valid)
