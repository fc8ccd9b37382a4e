"""A bitonic network along the rows of a [rows, 2 ** LEVELS] tile of words.

`tl.sort` unrolls all its LEVELS ** 2 / 2 stages, and takes no column beside a 64-bit key. Here a loop runs
over the levels, so the code has only LEVELS stages.
"""

import triton
import triton.language as tl

from kernport.kernels.sorting.keys import precedes


@triton.jit
def _partners(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Element `i ^ DISTANCE` for each `i`. The sum cancels, and leaves a register or one warp shuffle."""
    pairs = tl.reshape(x, [x.numel // (2 * DISTANCE), 2, DISTANCE])
    return tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, x.shape)


@triton.jit
def _compare_exchange(
    words: tl.tensor, cols: tl.tensor, DISTANCE: tl.constexpr, PAIRED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    is_upper = (tl.arange(0, words.shape[1])[None, :] & DISTANCE) != 0
    other_words, other_cols = _partners(words, DISTANCE), cols
    if PAIRED:
        other_cols = _partners(cols, DISTANCE)
    stays = precedes(words, cols, other_words, other_cols, PAIRED) != is_upper
    if PAIRED:
        cols = tl.where(stays, cols, other_cols)
    return tl.where(stays, words, other_words), cols


@triton.jit
def bitonic_merge(
    words: tl.tensor, cols: tl.tensor, level: tl.tensor, LEVELS: tl.constexpr, PAIRED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Sorts each run of `2 ** level` words, which must rise and then fall, or the reverse."""
    for bit in tl.static_range(LEVELS - 1, -1, -1):
        if bit < level:
            words, cols = _compare_exchange(words, cols, 1 << bit, PAIRED)
    return words, cols


@triton.jit
def bitonic_sort(
    words: tl.tensor, cols: tl.tensor, LEVELS: tl.constexpr, PAIRED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Every other run of a level must fall. It is inverted meanwhile, so that all stages sort upwards."""
    places = tl.arange(0, words.shape[1])[None, :]
    for level in range(1, LEVELS + 1):
        falls = -((places >> level) & 1)
        words ^= falls
        if PAIRED:
            cols ^= falls
        words, cols = bitonic_merge(words, cols, level, LEVELS, PAIRED)
        words ^= falls
        if PAIRED:
            cols ^= falls
    return words, cols
