"""Splits the tokens or the classes into chunks, each a pair of bounds."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TypeVar

from kernport.tuning.sizes import ceil_div

T = TypeVar("T")


def _chunk_size(count: int, most: int) -> int:
    """The size of the fewest equal chunks up to about `most`. At least two, so none holds all logits."""
    size = ceil_div(count, max(2, ceil_div(count, most)))
    # Whole GEMM tiles. Unaligned sizes also get a library's less accurate kernels.
    step = 256 if size >= 1024 else 8 if size >= 8 else 1
    return ceil_div(size, step) * step


def even_chunks(count: int, most: int) -> list[tuple[int, int]]:
    return chunks_of(count, _chunk_size(count, most))


def chunks_of(count: int, size: int) -> list[tuple[int, int]]:
    return [(index * size, min((index + 1) * size, count)) for index in range(ceil_div(count, size))]


def bind_chunks(chunks: Sequence[tuple[int, int]], bind_chunk: Callable[[int], T]) -> list[T]:
    """A runner for each. Neighbours of one length share theirs."""
    runs = [(rows, len(list(run))) for rows, run in groupby(end - start for start, end in chunks)]
    return [runner for rows, count in runs for runner in [bind_chunk(rows)] * count]


def longest(chunks: Sequence[tuple[int, int]]) -> int:
    return max(end - start for start, end in chunks)
