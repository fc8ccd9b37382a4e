"""The launches of a radix select, which finds the k-th key of a row from its highest byte down.

Each byte is counted and scanned as in `radix`. A row's threshold holds the bytes that are known so far.
Its `ranks` are [2, n_spans]: how many keys up to the end of each span have lower such bytes, and how many
have no higher ones.
"""

import triton
import triton.language as tl

from kernport.kernels.sorting.radix import BINS, UNSPECIALIZED_IN_PASS, load_keys, to_unsigned
from kernport.kernels.tiles import count_turns, pick_tile


@triton.jit(do_not_specialize=["n_tiles", "n_spans", "blocks_per_span", "k", "shift", "is_first"])
def pick_digit(
    totals_ptr: tl.tensor, thresholds_ptr: tl.tensor, ranks_ptr: tl.tensor,
    n_tiles: tl.tensor, n_spans: tl.tensor, blocks_per_span: tl.tensor, k: tl.tensor, shift: tl.tensor,
    is_first: tl.tensor,
    MAX_SPANS: tl.constexpr, LEVELS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """The outer digits also count the keys that earlier bytes ruled out, so there the old ranks stand."""
    spans = tl.arange(0, MAX_SPANS)
    is_span = spans < n_spans
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        row = pick_tile(trip, n_tiles, False, INDEX)
        totals, ranks = totals_ptr + 2 * row * n_spans * BINS, ranks_ptr + 2 * row * n_spans + spans
        digit = tl.sum((tl.load(totals + tl.arange(0, BINS)) < k).to(tl.int32), 0) - 1
        known = tl.load(thresholds_ptr + row, is_first == 0, 0)
        tl.store(thresholds_ptr + row, known | (digit << shift))
        lesser = totals + (2 * spans + 1) * BINS + digit
        lower = tl.load(lesser, is_span, 0)
        no_higher = tl.load(lesser + 1, is_span & (digit < BINS - 1), blocks_per_span << LEVELS)
        tl.store(ranks, tl.cumsum(lower, 0), is_span & (digit + is_first > 0))
        tl.store(ranks + n_spans, tl.cumsum(no_higher, 0), is_span & (digit - is_first < BINS - 1))


@triton.jit(do_not_specialize=[*UNSPECIALIZED_IN_PASS, "k"])
def compact_columns(
    x_ptr: tl.tensor, thresholds_ptr: tl.tensor, ranks_ptr: tl.tensor, cols_ptr: tl.tensor, k: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor, n_spans: tl.tensor,
    blocks_per_span: tl.tensor, flip: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, x_col_stride: tl.tensor,
    LEVELS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Lists `k` columns: those of the keys below the threshold, and then the first of those that equal it."""
    BLOCK_N: tl.constexpr = 1 << LEVELS
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        row, span = tile // n_spans, tile % n_spans
        x_row = x_ptr + row // n_rows * x_group_stride + row % n_rows * x_row_stride
        threshold, ranks = to_unsigned(tl.load(thresholds_ptr + row), x_ptr), ranks_ptr + 2 * row * n_spans
        n_lower = tl.load(ranks + span - 1, span > 0, 0)
        n_equal = tl.load(ranks + n_spans + span - 1, span > 0, 0) - n_lower
        all_lower = tl.load(ranks + n_spans - 1)
        for block in range(span * blocks_per_span, tl.minimum((span + 1) * blocks_per_span, n_blocks)):
            cols = block * BLOCK_N + tl.arange(0, BLOCK_N).to(INDEX)
            keys = to_unsigned(load_keys(x_row, cols, width, x_col_stride, flip), x_ptr)
            # One scan counts both kinds, in the halves of a word.
            marks = tl.where(keys < threshold, 1, tl.where(keys == threshold, 0x10000, 0))
            before, counts = tl.cumsum(marks, 0) - marks, tl.sum(marks, 0)
            places = tl.where(marks == 1, n_lower + (before & 0xFFFF), all_lower + n_equal + (before >> 16))
            tl.store(cols_ptr + row * k + places, cols.to(tl.int32), (marks > 0) & (places < k))
            n_lower += counts & 0xFFFF
            n_equal += counts >> 16
