"""The host side that the schedules share: arguments, grids, and the survey of a mask."""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl

from kernport.kernels.attention.survey import N_BOUNDS, survey_mask
from kernport.kernels.dots import rounds_to_tf32
from kernport.kernels.rows import limited_grid
from kernport.records import Bind, Config, Grid, Launch, TensorInfo
from kernport.tuning.sizes import ceil_div, next_power_of_two

__all__ = ["mask_fills_tile", "widest_head"]

_BY_ROWS = ("q", "k", "v", "y", "dy", "dq", "dk", "dv")
_MASK_AXES = ("outer", "inner", "head", "row", "key")
_PACKED_QUERIES = 64
_SURVEYED_LENGTH = 256
_SURVEYED_TILE = 16, 256
_CACHED_SHARE = 1 / 3
_SWIZZLE_BYTES = 128


def padded_widths(launch: Launch) -> tuple[int, int]:
    """A tile's width for keys, and for values."""
    k, v = (max(launch.least_tile, next_power_of_two(launch.sizes[name])) for name in ("k_width", "v_width"))
    if launch.profile.shared_bytes:
        # ptxas 12.8 loses the address of values that take the keys' place in a narrower swizzle.
        v = max(v, min(k, _SWIZZLE_BYTES // launch.tensor("q").dtype.itemsize))
    return k, v


def widest_head(launch: Launch) -> int:
    """The size of a key or of a value, whichever is larger, as a tile pads it."""
    return max(padded_widths(launch))


def packed_heads(launch: Launch) -> int:
    """How many heads share a tile of the forward."""
    packs = launch.sizes["queries"] <= _PACKED_QUERIES and launch.profile.any_masks
    return launch.sizes["group"] if packs and not launch.kernel.backward else 1


def _mask_strides(launch: Launch) -> tuple[int, ...]:
    return mask.strides if (mask := launch.tensors["mask"]) else (0,) * len(_MASK_AXES)


def _mask_varies(launch: Launch) -> tuple[bool, bool]:
    """Whether it does along a tile's queries, and along its keys."""
    *_, head, row, key = _mask_strides(launch)
    return bool(row or (head and packed_heads(launch) > 1)), bool(key)


def mask_fills_tile(launch: Launch) -> bool:
    """Whether there is a mask that varies along both sides of a tile, and so takes as much room as scores."""
    return all(_mask_varies(launch))


def _index_type(launch: Launch) -> Any:
    """By spans alone, for a broadcast mask has more elements than any offset counts."""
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
    *across, along = mask_strides = _mask_strides(launch)
    mask_vector = math.gcd(16, sizes["keys"], *across) if along == 1 else 1
    return {
        **strides,
        **{f"mask_{axis}_stride": stride for axis, stride in zip(_MASK_AXES, mask_strides, strict=True)},
        **{f"n_{name}": sizes[name] for name in ("heads", "queries", "keys")},
        **dict(zip(("BLOCK_K", "BLOCK_V"), padded_widths(launch), strict=True)),
        **dict(zip(("BY_QUERY", "BY_KEY"), _mask_varies(launch), strict=True)),
        **scalars,
        "group": sizes["group"],
        "n_inner": mask.shape[1] if mask else 1,
        "factor": math.log2(math.e) * (scalars["scale"] if scalars["FOLDED"] else 1),
        "K_WIDTH": sizes["k_width"],
        "V_WIDTH": sizes["v_width"],
        "GUARDS": launch.memory_model.has_threads,
        "TF32": rounds_to_tf32(launch),
        "VECTOR": math.gcd(8, *strides.values()),
        "MASK_VECTOR": mask_vector if mask_vector >= 8 else 1,
        "INDEX": _index_type(launch),
    }


def count_tiles(launch: Launch, config: Config, heads_a_unit: int, held_rows: int) -> int:
    n_units = launch.sizes["batch"] * launch.sizes["heads"] // heads_a_unit
    return n_units * ceil_div(held_rows, config.meta["BLOCK_M"])


def attention_grid(
    launch: Launch, config: Config, heads_a_unit: int, held_rows: int, stepped_rows: float, n_parts: int = 1
) -> tuple[Grid, dict[str, Any]]:
    """The grid, and the arguments of `locate_tile`. A unit is the heads that one tile may span."""
    sizes, section = launch.sizes, 1
    n_units = sizes["batch"] * sizes["heads"] // heads_a_unit
    if launch.scalars["CAUSAL"]:
        unit_bytes = stepped_rows * (sizes["k_width"] + sizes["v_width"]) * launch.tensor("q").dtype.itemsize
        section = max(1, min(n_units, int(_CACHED_SHARE * launch.profile.cache_bytes / unit_bytes)))
    grid, loop_args = limited_grid(
        launch, config, count_tiles(launch, config, heads_a_unit, held_rows) * n_parts
    )
    return grid, {**loop_args, "n_units": n_units, "section": section}


def _is_surveyed(launch: Launch) -> bool:
    """A mask that all heads share is cheap to read once more, and mostly hides whole tiles or nothing."""
    *_, head, _, key = _mask_strides(launch)
    is_long = min(launch.sizes["queries"], launch.sizes["keys"]) >= _SURVEYED_LENGTH
    return bool(key and not head and is_long and launch.profile.any_masks and not launch.tensors.get("dmask"))


def bind_survey(
    launch: Launch, config: Config, bind: Bind, *, holds_keys: bool
) -> tuple[TensorInfo | None, Callable[[Any], Any]]:
    """The layout of the held rows' bounds, and the function from the mask to them. They may be None."""
    if not _is_surveyed(launch):
        return None, lambda mask: None
    mask, (rows, cols) = launch.tensor("mask"), _SURVEYED_TILE
    outer, inner, _, *matrix = zip(mask.shape, mask.strides, strict=True)
    (n_rows, row_stride), (n_cols, col_stride) = matrix[::-1] if holds_keys else matrix
    n_outer, n_inner = (size if stride else 1 for size, stride in (outer, inner))
    layout = TensorInfo.dense([n_outer * n_inner, N_BOUNDS.value, n_rows], torch.int32)
    grid, loop_args = limited_grid(launch, config, n_outer * n_inner * ceil_div(n_rows, rows))
    survey = bind(
        survey_mask, grid, [mask, layout], **loop_args, n_inner=n_inner, n_rows=n_rows, n_cols=n_cols,
        outer_stride=outer[1], inner_stride=inner[1], row_stride=row_stride, col_stride=col_stride,
        ROWS=rows, COLS=cols, INDEX=_index_type(launch),
    )  # fmt: skip
    allocate = bind.allocator(layout)

    def find_bounds(mask: Any) -> Any:
        survey(mask, bounds := allocate())
        return bounds

    return layout, find_bounds
