"""The launches of a merge sort: one sorts each tile, and each further one merges pairs of sorted runs.

Between launches a row is `padded_width` words of scratch, a whole number of tiles. A run stays where its
elements began, and only its first `kept` words are valid: topk needs no more. The last launch has an
`indices_ptr`, and writes the first `k` values and indices instead.
"""

import triton
import triton.language as tl

from kernport.kernels.sorting.keys import is_shared, largest, pack, precedes, to_key, to_value, unpack
from kernport.kernels.sorting.network import bitonic_merge, bitonic_sort
from kernport.kernels.tiles import block_columns, count_turns, locate_rows, pick_tile

# Nothing is vectorized, so that all loads and stores share one striped layout, and all shapes one binary.
UNSPECIALIZED = [
    "n_tiles", "n_blocks", "n_rows", "width", "flip",
    "x_group_stride", "x_row_stride", "y_group_stride", "y_row_stride",
]  # fmt: skip


@triton.jit
def store_results(
    words: tl.tensor, cols: tl.tensor, x_row: tl.tensor, values_ptr: tl.tensor, indices_ptr: tl.tensor,
    offsets: tl.tensor, mask: tl.tensor, x_col_stride: tl.tensor, flip: tl.tensor,
    PAIRED: tl.constexpr, ANY_MASKS: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    keys = words
    if not PAIRED:
        keys, cols = unpack(words)
    tl.store(indices_ptr + offsets, cols.to(tl.int64), mask)
    if values_ptr is not None:
        if ANY_MASKS:
            values = to_value(keys ^ flip, values_ptr)
            if values.dtype.is_floating():
                is_lost = is_shared(keys ^ flip, values) & mask
                if tl.max(tl.max(is_lost.to(tl.int32), 1), 0) > 0:  # zeros and NaNs keep their own bits
                    sources = x_row + tl.where(mask, cols, 0).to(INDEX) * x_col_stride
                    values = tl.load(sources, is_lost, values)
        else:
            values = tl.load(x_row + tl.where(mask, cols, 0).to(INDEX) * x_col_stride)
        tl.store(values_ptr + offsets, values, mask)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "k", "n_chunks", "padded_width"])
def sort_tiles(
    x_ptr: tl.tensor, chunks_ptr: tl.tensor, words_ptr: tl.tensor, cols_ptr: tl.tensor,
    values_ptr: tl.tensor, indices_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor, k: tl.tensor,
    padded_width: tl.tensor, n_chunks: tl.tensor, flip: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, x_col_stride: tl.tensor,
    y_group_stride: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr, LEVELS: tl.constexpr, LOCAL: tl.constexpr, CHUNK: tl.constexpr,
    WIDE: tl.constexpr, PAIRED: tl.constexpr, ANY_MASKS: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """With `chunks_ptr`, a row is only the `n_chunks` chunks of `CHUNK` columns that are listed there."""
    BLOCK_N: tl.constexpr = 1 << LEVELS
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        group, rows = locate_rows(tile // n_blocks, n_rows, BLOCK_ROWS)
        places = block_columns(tile % n_blocks, BLOCK_N, INDEX)
        row_mask, safe_rows = rows < n_rows, tl.minimum(rows, n_rows - 1)
        x_group = x_ptr + group * x_group_stride
        if chunks_ptr is None:
            cols, is_real = places, places < width
            x = tl.load(x_group + rows * x_row_stride + cols * x_col_stride, row_mask & is_real, 0)
        else:
            listed = (group * n_rows + safe_rows) * n_chunks + tl.minimum(places // CHUNK, n_chunks - 1)
            cols = tl.load(chunks_ptr + listed).to(INDEX) * CHUNK + places % CHUNK
            is_real = (places // CHUNK < n_chunks) & (cols < width)
            x = tl.load(x_group + safe_rows * x_row_stride + tl.minimum(cols, width - 1) * x_col_stride)
        words = pack(to_key(x) ^ flip, cols, WIDE, PAIRED)
        words = tl.where(is_real, words, largest(words))
        cols = tl.broadcast_to(tl.where(is_real, cols, largest(cols)), words.shape)
        words, cols = bitonic_sort(words, cols, x_ptr, LEVELS, LOCAL, PAIRED)
        if indices_ptr is None:
            offsets = (group * n_rows + rows) * padded_width + places
            tl.store(words_ptr + offsets, words, row_mask)
            if PAIRED:
                tl.store(cols_ptr + offsets, cols, row_mask)
        else:
            offsets = group * y_group_stride + rows * y_row_stride + places * y_col_stride
            store_results(
                words, cols, x_group + safe_rows * x_row_stride, values_ptr, indices_ptr, offsets,
                row_mask & (places < k), x_col_stride, flip, PAIRED, ANY_MASKS, INDEX,
            )  # fmt: skip


@triton.jit
def _load_words(
    words_ptr: tl.tensor,
    cols_ptr: tl.tensor,
    row_start: tl.tensor,
    places: tl.tensor,
    WIDE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    words, cols = tl.load(words_ptr + row_start + places), places
    if cols_ptr is not None:
        cols = tl.load(cols_ptr + row_start + places)
    elif WIDE and words.dtype == tl.int32:  # the column's higher bits are those of its run's place
        keys, low = unpack(words)
        words = pack(keys, (places & -0x10000) | low, WIDE, False)
    return words, cols


@triton.jit
def _merge_path(
    words_ptr: tl.tensor, cols_ptr: tl.tensor, row_start: tl.tensor, left: tl.tensor, right: tl.tensor,
    n_left: tl.tensor, n_right: tl.tensor, ranks: tl.tensor, step: tl.tensor,
    PROBES: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For each of `ranks`: how many of that many first words of the merge come from the left run.

    It is a search with `PROBES` probes a round, `step` apart in the first.
    """
    least, most = tl.maximum(ranks - n_right, 0), tl.minimum(ranks, n_left)
    taken = tl.zeros_like(ranks)
    while step > 0:
        probes = taken + tl.arange(1, PROBES + 1)[None, :] * step - 1
        at = tl.minimum(tl.maximum(probes, least), most - 1)
        word, col = _load_words(words_ptr, cols_ptr, row_start, left + tl.maximum(at, 0), WIDE)
        rivals = tl.minimum(right + ranks - 1 - at, right + n_right - 1)
        rival, rival_col = _load_words(words_ptr, cols_ptr, row_start, rivals, WIDE)
        wins = (probes < least) | (
            (probes < most) & precedes(word, col, rival, rival_col, cols_ptr is not None)
        )
        taken += tl.sum(wins.to(tl.int32), 1, keep_dims=True) * step
        step //= PROBES
    return taken


_OF_RUNS = ["k", "padded_width", "run_length", "kept", "tiles_per_pair", "first_step", "is_reversed"]


@triton.jit(do_not_specialize=UNSPECIALIZED + _OF_RUNS)
def merge_runs(
    x_ptr: tl.tensor, runs_ptr: tl.tensor, run_cols_ptr: tl.tensor, words_ptr: tl.tensor, cols_ptr: tl.tensor,
    values_ptr: tl.tensor, indices_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor, k: tl.tensor,
    padded_width: tl.tensor, run_length: tl.tensor, kept: tl.tensor, tiles_per_pair: tl.tensor,
    first_step: tl.tensor, is_reversed: tl.tensor, flip: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, x_col_stride: tl.tensor,
    y_group_stride: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    LEVELS: tl.constexpr, PROBES: tl.constexpr, WIDE: tl.constexpr, PAIRED: tl.constexpr,
    ANY_MASKS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """A program makes one tile of a merge, from a piece of the left run and a reversed one of the right."""
    BLOCK_N: tl.constexpr = 1 << LEVELS
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        # Passes alternate in direction, so that each starts on what the last one left in the cache.
        tile = tl.where(is_reversed != 0, n_tiles - 1 - tile, tile)
        row, block = tile // n_blocks, tile % n_blocks
        row_start, first = row * padded_width, block % tiles_per_pair * BLOCK_N
        left = block // tiles_per_pair * 2 * run_length
        right = tl.minimum(left + run_length, padded_width)
        n_left = tl.minimum(right - left, kept)
        n_right = tl.minimum(tl.minimum(padded_width - right, run_length), kept)
        is_end = tl.arange(0, 2)[:, None]
        taken = _merge_path(
            runs_ptr, run_cols_ptr, row_start, left, right, n_left, n_right, first + is_end * BLOCK_N,
            first_step.to(INDEX), PROBES, WIDE,
        )  # fmt: skip
        before, through = tl.min(tl.min(taken, 1), 0), tl.max(tl.max(taken, 1), 0)
        lanes = block_columns(0, BLOCK_N, INDEX)
        sources = tl.where(
            lanes < through - before, left + before + lanes, right + first - before + (BLOCK_N - 1) - lanes
        )
        words, cols = _load_words(runs_ptr, run_cols_ptr, row_start, sources, WIDE)
        words, cols = bitonic_merge(words, cols, LEVELS, PAIRED)
        places = left + first + lanes
        if indices_ptr is None:
            tl.store(words_ptr + row_start + places, words)
            if PAIRED:
                tl.store(cols_ptr + row_start + places, cols)
        else:
            group, row = row // n_rows, row % n_rows
            offsets = group * y_group_stride + row * y_row_stride + places * y_col_stride
            store_results(
                words, cols, x_ptr + group * x_group_stride + row * x_row_stride, values_ptr, indices_ptr,
                offsets, places < k, x_col_stride, flip, PAIRED, ANY_MASKS, INDEX,
            )  # fmt: skip


@triton.jit(do_not_specialize=["n_tiles", "n_blocks", "n_rows", "n_chunks", "flip"])
def chunk_minima(
    x_ptr: tl.tensor, minima_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor, n_chunks: tl.tensor,
    flip: tl.tensor, x_group_stride: tl.tensor, x_row_stride: tl.tensor, x_col_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """The least key of each `CHUNK` columns."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        group, rows = locate_rows(tile // n_blocks, n_rows, BLOCK_ROWS)
        cols = block_columns(tile % n_blocks, BLOCK_N, INDEX)
        offsets = group * x_group_stride + rows * x_row_stride + cols * x_col_stride
        keys = to_key(tl.load(x_ptr + offsets, (rows < n_rows) & (cols < width), 0)) ^ flip
        keys = tl.where(cols < width, keys, largest(keys))
        minima = tl.min(tl.reshape(keys, [BLOCK_ROWS, BLOCK_N // CHUNK, CHUNK]), 2)
        chunks = block_columns(tile % n_blocks, BLOCK_N // CHUNK, INDEX)
        offsets = (group * n_rows + rows) * n_chunks + chunks
        tl.store(minima_ptr + offsets, minima, (rows < n_rows) & (chunks < n_chunks))
