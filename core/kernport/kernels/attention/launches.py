"""Host code that the schedules share: arguments, grids, and the launch that finds a mask's bounds."""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl

from kernport.kernels.attention.mask_bounds import N_BOUNDS, find_mask_bounds
from kernport.kernels.dots import rounds_to_tf32
from kernport.kernels.rows import limited_grid
from kernport.records import Bind, Config, Grid, Launch, TensorInfo
from kernport.symbolic.numbers import as_int
from kernport.tuning.sizes import ceil_div, gcd, next_power_of_two

_BY_ROWS = ("q", "k", "v", "y", "dy", "dq", "dk", "dv")
_MASK_AXES = ("outer", "inner", "head", "row", "key")
_MAX_PACKED_QUERIES = 64
_MIN_BOUNDS_LENGTH = 256
_BOUNDS_TILE = 16, 256
_L2_FRACTION = 1 / 3
_SWIZZLE_BYTES = 128
_VARLEN_ONLY = dict.fromkeys(("tiles_ptr", "sinks_ptr", "dsinks_ptr", "softcap", "left", "right"))


def padded_head_dims(launch: Launch) -> tuple[int, int]:
    """The head dims of the K and V tiles."""
    k, v = (max(launch.least_tile, next_power_of_two(launch.sizes[name])) for name in ("k_width", "v_width"))
    if launch.profile.shared_bytes:
        # ptxas 12.8 misaddresses a V tile that reuses K's shared memory with a narrower swizzle.
        v = max(v, min(k, _SWIZZLE_BYTES // launch.tensor("q").dtype.itemsize))
    return k, v


def max_head_dim(launch: Launch) -> int:
    """The larger of K's and V's padded head dims."""
    return max(padded_head_dims(launch))


def packed_heads(launch: Launch) -> int:
    """How many heads of a GQA group share a tile in the forward."""
    if "sequences" in launch.sizes:
        return 1
    packs = launch.sizes["queries"] <= _MAX_PACKED_QUERIES and launch.profile.any_masks
    return launch.sizes["group"] if packs and not launch.kernel.backward else 1


def _mask_strides(launch: Launch) -> tuple[int, ...]:
    return mask.strides if (mask := launch.tensors["mask"]) else (0,) * len(_MASK_AXES)


def _mask_varies(launch: Launch) -> tuple[bool, bool]:
    """Whether the mask varies along a tile's queries, and along its keys."""
    *_, head, row, key = _mask_strides(launch)
    return bool(row or (head and packed_heads(launch) > 1)), bool(key)


def mask_fills_tile(launch: Launch) -> bool:
    """Whether there is a mask that varies along both axes of a tile, and so is as large as the scores."""
    return all(_mask_varies(launch))


def _index_type(launch: Launch) -> Any:
    """Judges by spans alone, because a broadcast mask has more elements than its largest offset."""
    sizes = launch.sizes
    rows = sizes["batch"] * sizes["heads"] * (sizes["queries"] + sizes["keys"] * bool(launch.tensors["mask"]))
    spans = [info.span for info in launch.tensors.values() if info]
    return tl.int64 if max(N_BOUNDS.value * rows, *spans) >= 2**30 else tl.int32


def attention_arguments(launch: Launch) -> dict[str, Any]:
    sizes, scalars, mask = launch.sizes, launch.scalars, launch.tensors["mask"]
    strides = {
        f"{name}_{axis}_stride": info.strides[position] if (info := launch.tensors.get(name)) else 0
        for name in _BY_ROWS
        for position, axis in enumerate(("batch", "head", "row"))
    }
    is_packed = "sequences" in sizes
    *across, along = mask_strides = _mask_strides(launch)
    mask_vector = gcd(16, sizes["keys"], *across) if along == 1 and not is_packed else 1
    return {
        **_VARLEN_ONLY,
        **strides,
        **{f"mask_{axis}_stride": stride for axis, stride in zip(_MASK_AXES, mask_strides, strict=True)},
        **{f"n_{name}": sizes[name] for name in ("heads", "queries", "keys")},
        **dict(zip(("BLOCK_K", "BLOCK_V"), padded_head_dims(launch), strict=True)),
        **dict(zip(("BY_QUERY", "BY_KEY"), _mask_varies(launch), strict=True)),
        **scalars,
        "group": sizes["group"],
        "n_inner": mask.shape[1] if mask else 1,
        "exp2_scale": math.log2(math.e) * (scalars["scale"] if scalars["FOLDED"] else 1),
        "HEAD_DIM_K": sizes["k_width"],
        "HEAD_DIM_V": sizes["v_width"],
        "SKIP_EMPTY": launch.memory_model.has_threads,
        "TF32": rounds_to_tf32(launch),
        "VECTOR": gcd(8, *strides.values()),
        "MASK_VECTOR": mask_vector if mask_vector >= 8 else 1,
        "INDEX": _index_type(launch),
    }


def count_tiles(launch: Launch, config: Config, heads_per_tile: int, held_rows: int) -> int:
    n_batch_heads = launch.sizes["batch"] * launch.sizes["heads"] // heads_per_tile
    return n_batch_heads * ceil_div(held_rows, config.meta["BLOCK_M"])


def rows_in_l2(launch: Launch) -> int:
    """How many streamed rows, each of a key and a value, a section of `locate_tile` may have."""
    row_bytes = (launch.sizes["k_width"] + launch.sizes["v_width"]) * launch.tensor("q").dtype.itemsize
    return as_int(_L2_FRACTION * launch.profile.cache_bytes / row_bytes)


def attention_grid(
    launch: Launch,
    config: Config,
    heads_per_tile: int,
    held_rows: int,
    streamed_rows: float,
    n_splits: int = 1,
) -> tuple[Grid, dict[str, Any]]:
    """The grid, and the arguments of `locate_tile`, for which the heads packed into a tile count as one."""
    sizes, section = launch.sizes, 1
    n_batch_heads = sizes["batch"] * sizes["heads"] // heads_per_tile
    if launch.scalars["CAUSAL"]:
        section = max(1, min(n_batch_heads, as_int(rows_in_l2(launch) / streamed_rows)))
    grid, loop_args = limited_grid(
        launch, config, count_tiles(launch, config, heads_per_tile, held_rows) * n_splits
    )
    return grid, {**loop_args, "n_batch_heads": n_batch_heads, "section": section}


def _uses_mask_bounds(launch: Launch) -> bool:
    """A mask that all heads share is cheap to read once more, and most of its blocks are empty or full."""
    *_, head, _, key = _mask_strides(launch)
    is_long = min(launch.sizes["queries"], launch.sizes["keys"]) >= _MIN_BOUNDS_LENGTH
    return bool(key and not head and is_long and launch.profile.any_masks and not launch.tensors.get("dmask"))


def bind_mask_bounds(
    launch: Launch, config: Config, bind: Bind, *, holds_keys: bool
) -> tuple[TensorInfo | None, Callable[[Any], Any]]:
    """The layout of the held rows' bounds, and a function that finds them. The bounds may be None."""
    if not _uses_mask_bounds(launch):
        return None, lambda mask: None
    mask, (rows, cols) = launch.tensor("mask"), _BOUNDS_TILE
    (n_outer, outer_stride), (n_inner, inner_stride), _, *matrix = zip(mask.shape, mask.strides, strict=True)
    (n_rows, row_stride), (n_cols, col_stride) = matrix[::-1] if holds_keys else matrix
    n_outer, n_inner = n_outer if outer_stride else 1, n_inner if inner_stride else 1
    layout = TensorInfo.dense([n_outer * n_inner, N_BOUNDS.value, n_rows], torch.int32)
    grid, loop_args = limited_grid(launch, config, n_outer * n_inner * ceil_div(n_rows, rows))
    scan = bind(
        find_mask_bounds, grid, [mask, layout], **loop_args, n_inner=n_inner, n_rows=n_rows, n_cols=n_cols,
        outer_stride=outer_stride, inner_stride=inner_stride, row_stride=row_stride, col_stride=col_stride,
        ROWS=rows, COLS=cols, INDEX=_index_type(launch),
    )  # fmt: skip
    allocate = bind.allocator(layout)

    def find_bounds(mask: Any) -> Any:
        scan(mask, bounds := allocate())
        return bounds

    return layout, find_bounds
