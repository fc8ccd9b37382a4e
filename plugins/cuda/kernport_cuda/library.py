"""The calls for which PyTorch's own kernel is faster, by measurement on an H100."""

from collections.abc import Callable
from dataclasses import replace

from kernport import Kernel, Launch

_LONG_ROW_BYTES = 1024
# Each piece is a launch, whose few microseconds are then a tenth of its time.
_LARGE_PIECE_BYTES = 64 * 2**20


def _copies_long_rows(launch: Launch) -> str | None:
    walk, x = launch.scalars["walk"], launch.tensor("x")
    is_one_index = len(launch.scalars["bounds"]) == 1 and len(walk.rows) == len(walk.cols) == 1
    if (
        not is_one_index
        or walk.rows[0].strides["table"]
        or walk.cols[0].strides != {"table": 1, "values": 1, "index": 0}
    ):
        return None
    row_bytes, step_bytes = (count * x.dtype.itemsize for count in (walk.width, launch.scalars["steps"][0]))
    if row_bytes < _LONG_ROW_BYTES or not x.aligned or row_bytes % 16 or step_bytes % 16:
        return None
    return "it copies aligned rows of 1 KiB or more as fast, and checks the indices in the same launch"


def _combines_indices(launch: Launch) -> str | None:
    walk = launch.scalars["walk"]
    if len(launch.scalars["bounds"]) == 1 or any(axis.strides["table"] for axis in (*walk.rows, *walk.cols)):
        return None
    return "it combines several indices in the launch that moves their single elements"


def _stores_along_rows(launch: Launch) -> str | None:
    if launch.scalars["accumulates"] or launch.scalars["steps"] != [1]:
        return None
    return "it scatters within contiguous rows a few percent faster"


def _pools_few_terms(launch: Launch) -> str | None:
    if launch.scalars["itemsize"] != 2 or not 128 < launch.sizes["width"] <= 512:
        return None
    return "a few hundred terms across memory do not repay pooling the variances of several warps"


def _joins_small_pieces(launch: Launch) -> str | None:
    pieces, y = launch.scalars["pieces"], launch.tensor("y")
    if len(pieces) <= 2 or y.span * y.dtype.itemsize >= len(pieces) * _LARGE_PIECE_BYTES:
        return None
    if len(set(launch.dtypes)) > 1 or any(walk.rows for walk in pieces):
        return None
    return "it joins many contiguous pieces in one launch"


_VERDICTS: dict[str, Callable[[Launch], str | None] | str] = {
    "index_select_take": _copies_long_rows,
    "index_take": lambda launch: _copies_long_rows(launch) or _combines_indices(launch),
    "index_put_put": _combines_indices,
    "nonzero_compaction": "it finds the positions 1.1 to 1.2 times as fast, whether they are many or few",
    "scatter_put": _stores_along_rows,
    "var_mean_outer": _pools_few_terms,
    "vstack_pieces": _joins_small_pieces,
}


def with_verdict(kernel: Kernel) -> Kernel:
    return replace(kernel, library_is_faster=_VERDICTS[kernel.name]) if kernel.name in _VERDICTS else kernel
