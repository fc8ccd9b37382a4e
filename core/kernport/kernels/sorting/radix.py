"""The launches of one pass of an LSD radix sort, on one byte of the key: count, scan and scatter.

The first pass reads x, and the others the words of the pass before, in rows of `padded_width`. Here `flip`
also inverts the sign bit of a signed key, so that all digits are unsigned. A tile is ranked by sorting 32-bit
tags, each a digit and a place, so its elements leave in runs of equal digits and the stores coalesce.
"""

import triton
import triton.language as tl

from kernport.kernels.sorting.keys import pack, to_key, unpack
from kernport.kernels.sorting.network import bitonic_sort
from kernport.kernels.sorting.passes import UNSPECIALIZED, store_results
from kernport.kernels.tiles import count_turns, pick_tile

BINS = tl.constexpr(256)
UNSPECIALIZED_IN_PASS = [*UNSPECIALIZED, "n_spans", "blocks_per_span", "padded_width", "shift"]


@triton.jit
def load_keys(
    x_row: tl.tensor, cols: tl.tensor, width: tl.tensor, x_col_stride: tl.tensor, flip: tl.tensor
) -> tl.tensor:
    """Padding gets the last digit in every byte, and so stays behind the row's end."""
    x = tl.load(x_row + tl.minimum(cols, width - 1) * x_col_stride)  # masked loads would be serialized
    return tl.where(cols < width, to_key(x) ^ flip, -1)


@triton.jit
def to_unsigned(keys: tl.tensor, x_ptr: tl.tensor) -> tl.tensor:
    """The bytes that are digits, as a uint32."""
    if tl.constexpr(x_ptr.dtype.element_ty.primitive_bitwidth) == 16:
        keys &= 0xFFFF
    return keys.to(tl.uint32, bitcast=True)


@triton.jit
def load_digits(
    x_row: tl.tensor, runs_ptr: tl.tensor, thresholds_ptr: tl.tensor, row: tl.tensor, places: tl.tensor,
    width: tl.tensor, padded_width: tl.tensor, x_col_stride: tl.tensor, flip: tl.tensor, shift: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """A key whose higher bytes are below or above its row's threshold gets the first or the last digit."""
    if runs_ptr is None:
        keys = load_keys(x_row, places, width, x_col_stride, flip)
    else:
        keys, _ = unpack(tl.load(runs_ptr + row * padded_width + places))
    if thresholds_ptr is not None:
        least = tl.load(thresholds_ptr + row)
        most = to_unsigned(least | ((BINS - 1) << shift), x_row)
        keys = tl.minimum(tl.maximum(to_unsigned(keys, x_row), to_unsigned(least, x_row)), most).to(tl.int32)
    return (keys >> shift) & (BINS - 1)


@triton.jit
def store_offsets(offsets_ptr: tl.tensor, tile: tl.tensor, seen: tl.tensor, counts: tl.tensor) -> None:
    """For each digit, the count in the span's earlier tiles, less its start in this one. `seen` has both."""
    if offsets_ptr is not None:
        tl.store(offsets_ptr + tile * BINS + tl.arange(0, BINS), seen - tl.cumsum(counts, 0))


@triton.jit
def store_totals(totals_ptr: tl.tensor, span: tl.tensor, seen: tl.tensor) -> None:
    """For each digit, how many in the span are equal, and how many less."""
    totals = totals_ptr + 2 * span * BINS + tl.arange(0, BINS)
    tl.store(totals, seen)
    tl.store(totals + BINS, tl.cumsum(seen, 0) - seen)


@triton.jit(do_not_specialize=UNSPECIALIZED_IN_PASS)
def count_digits(
    x_ptr: tl.tensor, runs_ptr: tl.tensor, offsets_ptr: tl.tensor, totals_ptr: tl.tensor,
    thresholds_ptr: tl.tensor, n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    n_spans: tl.tensor, blocks_per_span: tl.tensor, padded_width: tl.tensor, flip: tl.tensor,
    shift: tl.tensor, x_group_stride: tl.tensor, x_row_stride: tl.tensor, x_col_stride: tl.tensor,
    LEVELS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """A program counts a span of tiles."""
    BLOCK_N: tl.constexpr = 1 << LEVELS
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        span = pick_tile(trip, n_tiles, False, INDEX)
        row, first = span // n_spans, span % n_spans * blocks_per_span
        x_row = x_ptr + row // n_rows * x_group_stride + row % n_rows * x_row_stride
        seen = tl.zeros([BINS], tl.int32)
        for block in range(first, tl.minimum(first + blocks_per_span, n_blocks)):
            places = block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :].to(INDEX)
            digits = load_digits(
                x_row, runs_ptr, thresholds_ptr, row, places, width, padded_width, x_col_stride, flip, shift
            )
            counts = tl.histogram(tl.reshape(digits, [BLOCK_N]), BINS)
            seen += counts
            store_offsets(offsets_ptr, row * n_blocks + block, seen, counts)
        store_totals(totals_ptr, span, seen)


@triton.jit(do_not_specialize=["n_tiles", "n_spans"])
def scan_spans(
    totals_ptr: tl.tensor, n_tiles: tl.tensor, n_spans: tl.tensor,
    MAX_SPANS: tl.constexpr, BLOCK_BINS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Replaces a span's count of each digit with the place in the row where those elements go."""
    spans = tl.arange(0, MAX_SPANS)[:, None]
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        first = pick_tile(trip, n_tiles, False, INDEX) * BLOCK_BINS
        bins = first % BINS + tl.arange(0, BLOCK_BINS)[None, :]
        totals = totals_ptr + 2 * (first // BINS * n_spans + spans) * BINS + bins
        equal, less = tl.load(totals, spans < n_spans, 0), tl.load(totals + BINS, spans < n_spans, 0)
        tl.store(totals, tl.sum(less, 0, keep_dims=True) + tl.cumsum(equal, 0) - equal, spans < n_spans)


@triton.jit(do_not_specialize=[*UNSPECIALIZED_IN_PASS, "k"])
def scatter_digits(
    x_ptr: tl.tensor, runs_ptr: tl.tensor, offsets_ptr: tl.tensor, totals_ptr: tl.tensor,
    words_ptr: tl.tensor, values_ptr: tl.tensor, indices_ptr: tl.tensor, k: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor, n_spans: tl.tensor,
    blocks_per_span: tl.tensor, padded_width: tl.tensor, flip: tl.tensor, shift: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, x_col_stride: tl.tensor,
    y_group_stride: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    LEVELS: tl.constexpr, LOCAL: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    BLOCK_N: tl.constexpr = 1 << LEVELS
    lanes = tl.arange(0, BLOCK_N)[None, :]
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        row, block = tile // n_blocks, tile % n_blocks
        x_row = x_ptr + row // n_rows * x_group_stride + row % n_rows * x_row_stride
        row_start, first = row * padded_width, block * BLOCK_N
        digits = load_digits(
            x_row, runs_ptr, None, row, first + lanes, width, padded_width, x_col_stride, flip, shift
        )
        tags, _ = bitonic_sort((digits << LEVELS) | lanes, lanes, x_ptr, LEVELS, LOCAL, False)
        digits, cols = tags >> LEVELS, first + (tags & (BLOCK_N - 1))
        span = row * n_spans + block // blocks_per_span
        places = tl.load(totals_ptr + 2 * span * BINS + digits) + tl.load(offsets_ptr + tile * BINS + digits)
        places = places.to(INDEX) + lanes
        if runs_ptr is None:
            words = pack(load_keys(x_row, cols, width, x_col_stride, flip), cols, True, False)
        else:
            words = tl.load(runs_ptr + row_start + cols)
        if indices_ptr is None:
            tl.store(words_ptr + row_start + places, words)
        else:
            offsets = row // n_rows * y_group_stride + row % n_rows * y_row_stride + places * y_col_stride
            store_results(
                words, cols, x_row, values_ptr, indices_ptr, offsets, places < k, x_col_stride, flip,
                False, True, INDEX,
            )  # fmt: skip
