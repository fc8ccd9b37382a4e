"""Packed sequences: a first launch lists their tiles, so that the host never reads the lengths.

A tile lies within one sequence, which the attention kernels treat as a batch item. Its batch index is its
first token, with a row's stride. The longest sequences come first, so that a launch ends on short tiles.
"""

import triton
import triton.language as tl

from kernport.kernels.attention.addressing import locate_tile
from kernport.kernels.tiles import count_turns

ENTRY = tl.constexpr(16)
"""The int32s that describe a tile. The list starts with an entry that holds only their count."""
STATS_VECTOR = tl.constexpr(4)
"""In `row_stats`, a sequence starts at a multiple of this, because TMA needs 16-byte alignment."""
_INVALID = tl.constexpr(2**30)
_FIRST_TILE, _STATS_START = tl.constexpr(0), tl.constexpr(1)
_HELD_START, _N_HELD = tl.constexpr(2), tl.constexpr(3)
_STREAMED_START, _N_STREAMED = tl.constexpr(4), tl.constexpr(5)
_MASK_START, _MASK_FULL_STOP, _MASK_STOP = tl.constexpr(6), tl.constexpr(7), tl.constexpr(8)


@triton.jit
def count_trips(
    tiles_ptr: tl.tensor, n_tiles: tl.tensor, tiles_per_entry: tl.tensor, PERSISTENT: tl.constexpr
) -> tl.tensor:
    """Of the grid-stride loop. With a list of tiles, the grid is a guess, so a program may get none."""
    if tiles_ptr is None:
        return count_turns(n_tiles, PERSISTENT)
    else:
        return tl.cdiv(tl.load(tiles_ptr) * tiles_per_entry - tl.program_id(0), tl.num_programs(0))


@triton.jit
def find_entry(tiles_ptr: tl.tensor, tile: tl.tensor, n_heads: tl.tensor) -> tl.tensor:
    """An entry stands for one tile of each head."""
    return tiles_ptr + (1 + tile // n_heads) * ENTRY


@triton.jit
def locate_in_sequence(
    entry: tl.tensor, tile: tl.tensor, n_heads: tl.tensor, rows_in_l2: tl.tensor,
    HOLDS_KEYS: tl.constexpr, BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The tile's head and first row; and its sequence's start and length, in held and in streamed rows."""
    n_held, n_streamed = tl.load(entry + _N_HELD), tl.load(entry + _N_STREAMED)
    n_blocks = tl.cdiv(n_held, BLOCK_M)
    section = tl.maximum(1, tl.minimum(n_heads, rows_in_l2 // (1 + n_streamed)))
    first = tl.load(entry + _FIRST_TILE).to(tile.dtype) * n_heads
    head, block = locate_tile(tile - first, n_heads, n_blocks, section)
    start_m = (block if HOLDS_KEYS else n_blocks - 1 - block) * BLOCK_M
    held_start, streamed_start = tl.load(entry + _HELD_START), tl.load(entry + _STREAMED_START)
    return head, start_m, held_start.to(tile.dtype), n_held, streamed_start.to(tile.dtype), n_streamed


@triton.jit
def stats_start(entry: tl.tensor) -> tl.tensor:
    return tl.load(entry + _STATS_START) * STATS_VECTOR


@triton.jit
def sequence_bounds(
    entry: tl.tensor, start_m: tl.tensor, n_held: tl.tensor, n_streamed: tl.tensor,
    before: tl.tensor, after: tl.tensor, HAS_KEY_MASK: tl.constexpr, BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A tile's start, inner start, inner stop and stop. They skip the padding at both ends of a key mask.

    A held row sees from `before` its diagonal to `after` it, and None is no limit.
    """
    first, last = start_m + n_streamed - n_held, tl.minimum(start_m + BLOCK_M - n_held, 0) + n_streamed - 1
    start = tl.zeros_like(first)
    inner_stop, stop = start + n_streamed, start + n_streamed
    if HAS_KEY_MASK:
        start += tl.load(entry + _MASK_START)
        inner_stop = tl.minimum(inner_stop, tl.load(entry + _MASK_FULL_STOP))
        stop = tl.minimum(stop, tl.load(entry + _MASK_STOP))
    inner_start = start
    if before is not None:
        start, inner_start = tl.maximum(start, first - before), tl.maximum(start, last - before)
    if after is not None:
        inner_stop = tl.minimum(inner_stop, first + after + 1)
        stop = tl.maximum(tl.minimum(stop, last + after + 1), 0)
    return start, inner_start, inner_stop, stop


@triton.jit
def _load_bounds(
    cu_ptr: tl.tensor, index: tl.tensor, n_sequences: tl.tensor, n_tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The starts and ends. The tokens past the last end count as one more sequence."""
    start = tl.load(cu_ptr + index, index < n_sequences + 1, n_tokens)
    return start, tl.load(cu_ptr + 1 + index, index < n_sequences, n_tokens)


@triton.jit
def _load_spans(
    cu_ptr: tl.tensor, index: tl.tensor, n_sequences: tl.tensor, n_tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    start, end = _load_bounds(cu_ptr, index, n_sequences, n_tokens)
    return start.to(tl.int32), (end - start).to(tl.int32)


@triton.jit
def _count_sequences(
    cu_ptr: tl.tensor, n_sequences: tl.tensor, n_tokens: tl.tensor, SCAN: tl.constexpr
) -> tl.tensor:
    """Without the empty ones at the end, which may pad them to a fixed count; or -1 if one is invalid."""
    counts = tl.zeros([SCAN], tl.int32)
    for first in range(0, n_sequences + 1, SCAN):
        indices = first + tl.arange(0, SCAN)
        start, end = _load_bounds(cu_ptr, indices, n_sequences, n_tokens)
        counts = tl.maximum(counts, tl.where(start < end, indices + 1, tl.where(start > end, _INVALID, 0)))
    count = tl.max(counts, 0)
    return tl.where((count == _INVALID) | (tl.load(cu_ptr) != 0), -1, count)


@triton.jit
def _scan_key_mask(mask_ptr: tl.tensor, n_keys: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The first visible key, the end of a run from there (or 0 if it has holes), and the end of the last."""
    start, stop, count = n_keys + 0, n_keys * 0, n_keys * 0
    for first in range(0, n_keys, BLOCK):
        keys = first + tl.arange(0, BLOCK)
        is_visible = tl.load(mask_ptr + keys, keys < n_keys, 0) != 0
        start = tl.minimum(start, tl.min(tl.where(is_visible, keys, n_keys), 0))
        stop = tl.maximum(stop, tl.max(tl.where(is_visible, keys + 1, 0), 0))
        count += tl.sum(is_visible.to(tl.int32), 0)
    return start, tl.where(count == stop - start, stop, 0), stop


@triton.jit(do_not_specialize=["n_sequences", "n_queries", "n_keys"])
def list_tiles(
    cu_q_ptr: tl.tensor, cu_k_ptr: tl.tensor, mask_ptr: tl.tensor, tiles_ptr: tl.tensor, valid_ptr: tl.tensor,
    n_sequences: tl.tensor, n_queries: tl.tensor, n_keys: tl.tensor,
    HOLDS_KEYS: tl.constexpr, BLOCK_M: tl.constexpr, ENTRIES: tl.constexpr,
    SCAN: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes a sequence's entries after those of all the longer ones in its chunk of sequences.

    Without `cu_k_ptr`, the keys have the queries' lengths. Invalid lengths give an empty list.
    """
    cu_ptr, n_held = cu_k_ptr if HOLDS_KEYS else cu_q_ptr, n_keys if HOLDS_KEYS else n_queries
    end = _count_sequences(cu_ptr, n_sequences, n_held, SCAN)
    if cu_k_ptr is not None:
        other_ptr, n_others = cu_q_ptr if HOLDS_KEYS else cu_k_ptr, n_queries if HOLDS_KEYS else n_keys
        end = tl.where(_count_sequences(other_ptr, n_sequences, n_others, SCAN) < 0, -1, end)
    n_listed = n_sequences * 0
    for chunk in range(0, end, CHUNK):
        indices = chunk + tl.arange(0, CHUNK)
        _starts, lengths = _load_spans(cu_ptr, indices, n_sequences, n_held)
        counts = tl.cdiv(lengths, BLOCK_M)
        for index in range(chunk + tl.program_id(0), tl.minimum(end, chunk + CHUNK), tl.num_programs(0)):
            q_start, q_length = _load_spans(cu_q_ptr, index, n_sequences, n_queries)
            k_start, k_length = q_start, q_length
            if cu_k_ptr is not None:
                k_start, k_length = _load_spans(cu_k_ptr, index, n_sequences, n_keys)
            count = tl.cdiv(k_length if HOLDS_KEYS else q_length, BLOCK_M)
            goes_before = (counts > count) | ((counts == count) & (indices < index))
            first = n_listed + tl.sum(tl.where(goes_before, counts, 0), 0)
            # The tokens past the last end see nothing.
            n_streamed = tl.where(index < n_sequences, q_length if HOLDS_KEYS else k_length, 0)
            fields = tl.arange(0, ENTRY)
            entry = tl.where(fields == _FIRST_TILE, first, q_start // STATS_VECTOR + index)
            entry = tl.where(fields == _HELD_START, k_start if HOLDS_KEYS else q_start, entry)
            entry = tl.where(fields == _N_HELD, k_length if HOLDS_KEYS else q_length, entry)
            entry = tl.where(fields == _STREAMED_START, q_start if HOLDS_KEYS else k_start, entry)
            entry = tl.where(fields == _N_STREAMED, n_streamed, entry)
            if mask_ptr is not None:
                start, full_stop, stop = _scan_key_mask(mask_ptr + k_start, k_length, CHUNK)
                entry = tl.where(fields == _MASK_START, start, tl.where(fields == _MASK_STOP, stop, entry))
                entry = tl.where(fields == _MASK_FULL_STOP, full_stop, entry)
            for tile in range(first, first + count, ENTRIES):
                tiles = tile + tl.arange(0, ENTRIES)[:, None]
                entries = tl.broadcast_to(entry[None, :], (ENTRIES, ENTRY))
                tl.store(tiles_ptr + (1 + tiles) * ENTRY + fields[None, :], entries, tiles < first + count)
        n_listed += tl.sum(counts, 0)
    if tl.program_id(0) == 0:
        tl.store(tiles_ptr, n_listed)
        if valid_ptr is not None:
            tl.store(valid_ptr, tl.where(end < 0, 0, 1))
