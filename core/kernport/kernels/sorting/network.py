"""A bitonic network along the rows of a [rows, 2 ** LEVELS] tile of words.

`tl.sort` unrolls all its LEVELS ** 2 / 2 stages, and takes no column beside a 64-bit key. Here a loop runs
over the upper levels, which keeps the code within the instruction cache.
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
    words: tl.tensor, cols: tl.tensor, LEVEL: tl.constexpr, PAIRED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Sorts each run of `2 ** LEVEL` words, which must rise and then fall, or the reverse."""
    for bit in tl.static_range(LEVEL - 1, -1, -1):
        words, cols = _compare_exchange(words, cols, 1 << bit, PAIRED)
    return words, cols


@triton.jit
def _invert(
    words: tl.tensor, cols: tl.tensor, flags: tl.tensor, PAIRED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Reverses the order of the words where the lowest bit of `flags` is set."""
    if PAIRED:
        cols ^= -(flags & 1)
    return words ^ -(flags & 1), cols


@triton.jit
def _by_thread(x: tl.tensor, LOCAL: tl.constexpr) -> tl.tensor:
    """Renumbers a striped row so that a thread's `2 ** LOCAL` elements are adjacent. No data moves."""
    stripes = tl.reshape(x, [x.shape[0], 1 << LOCAL, x.shape[1] >> LOCAL])
    return tl.reshape(tl.permute(stripes, [0, 2, 1]), x.shape)


@triton.jit
def _striped(x: tl.tensor, any_ptr: tl.tensor) -> tl.tensor:
    """x in the layout of loads and stores, by a load that is masked off.

    Left alone, the compiler transposes each pointer and mask that derives from x, and not x once.
    """
    # Distinct addresses, or the compiler takes the results for equal. Unaligned, or it vectorizes.
    nowhere = tl.arange(0, x.shape[0])[:, None] * x.shape[1] + tl.arange(1, x.shape[1] + 1)[None, :]
    return tl.load(any_ptr.to(tl.pointer_type(x.dtype)) + nowhere, nowhere < 0, x)


@triton.jit
def bitonic_sort(
    words: tl.tensor, cols: tl.tensor, any_ptr: tl.tensor,
    LEVELS: tl.constexpr, LOCAL: tl.constexpr, PAIRED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The shortest distances occur in every level, so the `LOCAL` shortest are kept within a thread.

    Every other run of a level must fall. It is held inverted, so that every stage sorts upwards; the Gray
    code of a place tells at which levels that changes.
    """
    if LOCAL > 0:
        words = _by_thread(words, LOCAL)
        if PAIRED:
            cols = _by_thread(cols, LOCAL)
    places = tl.arange(0, words.shape[1])[None, :] & -2
    threads = places >> LOCAL
    for done in tl.static_range(LOCAL):
        words, cols = _invert(words, cols, (places ^ (places >> 1)) >> done, PAIRED)
        words, cols = bitonic_merge(words, cols, done + 1, PAIRED)
    for level in range(LEVELS - LOCAL):
        words, cols = _invert(words, cols, (threads ^ (threads >> 1)) >> level, PAIRED)
        for bit in tl.static_range(LEVELS - LOCAL - 1, -1, -1):
            if bit <= level:
                words, cols = _compare_exchange(words, cols, 1 << (LOCAL + bit), PAIRED)
        words, cols = bitonic_merge(words, cols, LOCAL, PAIRED)
    if LOCAL > 0:
        words = _striped(words, any_ptr)
        if PAIRED:
            cols = _striped(cols, any_ptr)
    return words, cols
