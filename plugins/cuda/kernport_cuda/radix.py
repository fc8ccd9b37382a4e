"""The portable radix sort and radix select, with their digits counted by atomics in shared memory."""

import triton
import triton.language as tl

from kernport import Bind, Config, Launch, Runner
from kernport.kernels.sorting.radix import (
    BINS,
    UNSPECIALIZED_IN_PASS,
    load_digits,
    store_offsets,
    store_totals,
)
from kernport.kernels.sorting.radix_schedules import Radix, Selected
from kernport.kernels.tiles import count_turns, pick_tile
from kernport_cuda import shared_memory


@triton.jit(do_not_specialize=UNSPECIALIZED_IN_PASS)
def count_digits_in_shared_memory(
    x_ptr: tl.tensor, runs_ptr: tl.tensor, offsets_ptr: tl.tensor, totals_ptr: tl.tensor,
    thresholds_ptr: tl.tensor, n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    n_spans: tl.tensor, blocks_per_span: tl.tensor, padded_width: tl.tensor, flip: tl.tensor,
    shift: tl.tensor, x_group_stride: tl.tensor, x_row_stride: tl.tensor, x_col_stride: tl.tensor,
    LEVELS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    BLOCK_N: tl.constexpr = 1 << LEVELS
    counters, bins = shared_memory.declare(BINS), tl.arange(0, BINS)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        span = pick_tile(trip, n_tiles, False, INDEX)
        row, first = span // n_spans, span % n_spans * blocks_per_span
        x_row = x_ptr + row // n_rows * x_group_stride + row % n_rows * x_row_stride
        seen = tl.zeros([BINS], tl.int32)
        shared_memory.store(counters, bins, seen)
        for block in range(first, tl.minimum(first + blocks_per_span, n_blocks)):
            places = block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :].to(INDEX)
            digits = load_digits(
                x_row, runs_ptr, thresholds_ptr, row, places, width, padded_width, x_col_stride, flip, shift
            )
            tl.debug_barrier()
            shared_memory.increment(counters, digits.to(tl.int32), tl.full([1, 1], 1, tl.int1))
            tl.debug_barrier()
            earlier, seen = seen, shared_memory.load(counters, bins, tl.int32)
            store_offsets(offsets_ptr, row * n_blocks + block, seen, seen - earlier)
        store_totals(totals_ptr, span, seen)
        tl.debug_barrier()


class CountedInShared(Radix):
    count_digits = count_digits_in_shared_memory

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        return super().prepare(launch, shared_memory.with_full_tile(launch, config), bind)


class SelectedInShared(CountedInShared, Selected):
    pass
