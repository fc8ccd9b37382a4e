"""The calls for which PyTorch's own kernel is faster, by measurement on an H100."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from kernport import Kernel, Launch, TensorInfo

Verdict = Callable[[Launch], str | None]

_LONG_ROW_BYTES = 1024
# Each piece is a launch, whose few microseconds are then a tenth of its time.
_LARGE_PIECE_BYTES = 64 * 2**20
_LONG_SIDE = 256
_MANY_MULTIPLIES = 2**29
_MANY_ROWS = 1024
_SHORT_ROW = 128
_FEW_CHANNELS = 4
_PIXELS_A_CHANNEL = 4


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
    if len(launch.scalars["bounds"]) == 1 or launch.scalars["walk"].moves_in("table"):
        return None
    return "it combines several indices in the launch that moves their single elements"


def _stores_along_rows(launch: Launch) -> str | None:
    if launch.scalars["accumulates"] or launch.scalars["steps"] != [1]:
        return None
    return "it scatters within contiguous rows a few percent faster"


def _joins_small_pieces(launch: Launch) -> str | None:
    pieces, y = launch.scalars["pieces"], launch.tensor("y")
    if len(pieces) <= 2 or y.span * y.dtype.itemsize >= len(pieces) * _LARGE_PIECE_BYTES:
        return None
    if len(set(launch.dtypes)) > 1 or any(walk.rows for walk in pieces):
        return None
    return "it joins many contiguous pieces in one launch"


def _is_aligned(matrices: TensorInfo) -> bool:
    return matrices.aligned and all(s == 1 or s * matrices.dtype.itemsize % 16 == 0 for s in matrices.strides)


def _multiplies_matrices(launch: Launch) -> str | None:
    """For rows that are not aligned, cuBLAS has only kernels of a half to a sixth of its speed."""
    sizes, dtype = launch.sizes, launch.tensor("a").dtype
    is_large = (
        min(sizes["rows"], sizes["columns"]) >= _LONG_SIDE and math.prod(sizes.values()) >= _MANY_MULTIPLIES
    )
    is_on_matrix_units = dtype.itemsize == 2 or (dtype.itemsize == 4 and launch.scalars["allows_tf32"])
    if is_large and is_on_matrix_units and not all(_is_aligned(launch.tensor(name)) for name in "aby"):
        return None
    return "ours takes only large matrices whose rows are not aligned"


def _multiplies_a_vector(launch: Launch) -> str | None:
    matrix = launch.tensor("b")
    if (
        matrix.strides[1] == 1
        and launch.sizes["columns"] >= _MANY_ROWS
        and launch.sizes["depth"] >= _SHORT_ROW
    ):
        return None
    return "ours takes only a matrix of many contiguous rows that are not short"


def _attends(launch: Launch) -> str | None:
    """PyTorch turns a mask into a bias, and computes every score. Our kernels skip the hidden tiles."""
    mask, sizes = launch.tensors["mask"], launch.sizes
    is_shared = mask and mask.dtype == torch.bool and not mask.strides[2] and mask.strides[-1]
    is_long = min(sizes["queries"], sizes["keys"]) >= _LONG_SIDE
    is_tuned = launch.kernel.name.endswith("_described") and max(sizes["k_width"], sizes["v_width"]) <= 128
    if is_shared and is_long and is_tuned:
        return None
    return "ours takes only long sequences with a bool mask that all heads share"


def _convolves(launch: Launch) -> str | None:
    """cuDNN transposes planes in launches of their own, and pads few channels to a whole vector."""
    sizes, scalars, weight = launch.sizes, launch.scalars, launch.tensor("weight")
    if launch.kernel.name.endswith("_depthwise"):
        wins = scalars["planar"] and weight.dtype != torch.float16
    else:
        is_pointwise = weight.shape[2:] == (1, 1) and max(scalars["stride"]) == 1
        pixels = sizes["images"] * math.prod(scalars["result_size"])
        has_planes = scalars["planar"] and pixels >= _PIXELS_A_CHANNEL * sizes["channels"]
        is_ordinary = weight.dtype.itemsize == 2 and sizes["groups"] == 1 and not is_pointwise
        wins = is_ordinary and (has_planes or sizes["channels"] <= _FEW_CHANNELS)
    return None if wins else "ours takes only some calls whose channels come first, or are few"


def _normalizes_channels_last(launch: Launch) -> str | None:
    if launch.scalars["GIVEN"] or not launch.scalars["interleaved"] or launch.dtypes[0] == torch.bfloat16:
        return None
    return "cuDNN mostly leads in training on channels-last float16 and float32"


_VERDICTS: dict[str, Verdict | str] = {
    **{f"batch_norm_{name}": _normalizes_channels_last for name in ("tiled", "looped", "split")},
    "index_select_take": _copies_long_rows,
    "index_take": lambda launch: _copies_long_rows(launch) or _combines_indices(launch),
    "index_put_put": _combines_indices,
    "mv_streamed": _multiplies_a_vector,
    "nonzero_compaction": "it finds the positions 1.1 to 1.2 times as fast, whether they are many or few",
    "scatter_put": _stores_along_rows,
    "vstack_pieces": _joins_small_pieces,
}
"""By kernel."""

_SELDOM_FASTER: dict[str, Verdict | str] = {
    **dict.fromkeys(("addmm", "bmm", "mm"), _multiplies_matrices),
    "conv2d": _convolves,
    "scaled_dot_product_attention": _attends,
    "scaled_mm": "cuBLAS is level, or up to 1.6 times as fast",
}
"""By op, for its forwards. The backward of a call that ran on a kernel does too."""


def with_verdict(kernel: Kernel, arch: str) -> Kernel:
    """On another GPU than Hopper, the library keeps the matrix ops, as for any portable kernel."""
    if kernel.backward or (kernel.seldom_faster and arch != "sm_90"):
        return kernel
    if kernel.op in _SELDOM_FASTER:
        return replace(kernel, library_is_faster=_SELDOM_FASTER[kernel.op], seldom_faster=True)
    if kernel.name in _VERDICTS:
        return replace(kernel, library_is_faster=_VERDICTS[kernel.name], seldom_faster=False)
    return kernel
