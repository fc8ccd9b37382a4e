"""The host side: tiles, grids and arguments."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import triton.language as tl

from kernport.kernels.attention.addressing import read_rows
from kernport.kernels.attention.backward import N_NOTES, key_gradients, query_gradients
from kernport.kernels.attention.forward import PART_TAIL, attend, merge_parts
from kernport.kernels.dots import rounds_to_tf32
from kernport.kernels.rows import limited_grid
from kernport.records import Bind, Config, Footprint, Grid, Launch, Runner, Schedule, TensorInfo
from kernport.tuning.sizes import ceil_div, next_power_of_two

_BY_ROWS = ("q", "k", "v", "y", "dy", "dq", "dk", "dv")
_MASK_AXES = ("outer", "inner", "head", "row", "key")
_PACKED_QUERIES = 64
_LEAST_SPAN = 256
_MERGED_PARTS = 16


def padded_widths(launch: Launch) -> tuple[int, int]:
    """A tile's width for keys, and for values."""
    k, v = (max(launch.least_tile, next_power_of_two(launch.sizes[name])) for name in ("k_width", "v_width"))
    return k, v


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


def _arguments(launch: Launch) -> dict[str, Any]:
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
        "TF32": rounds_to_tf32(launch),
        "VECTOR": math.gcd(8, *strides.values()),
        "MASK_VECTOR": mask_vector if mask_vector >= 8 else 1,
        "INDEX": tl.int64 if _needs_int64(launch) else tl.int32,
    }


def _needs_int64(launch: Launch) -> bool:
    """A broadcast mask has more elements than any offset counts."""
    return any(info and info.span >= 2**30 for info in launch.tensors.values())


def _tiling(
    launch: Launch, config: Config, heads_a_unit: int, n_rows: int, stepped_rows: float, n_parts: int = 1
) -> tuple[Grid, dict[str, Any]]:
    """The grid, and the arguments of `locate_tile`. A unit has `n_rows` to hold, and reads `stepped_rows`."""
    sizes = launch.sizes
    n_units = sizes["batch"] * sizes["heads"] // heads_a_unit
    unit_bytes = stepped_rows * (sizes["k_width"] + sizes["v_width"]) * launch.tensor("q").dtype.itemsize
    cached = int(launch.profile.cache_bytes / config.meta.get("L2", 3) / unit_bytes) if launch.scalars["CAUSAL"] else 1
    grid, turns = limited_grid(launch, config, n_units * ceil_div(n_rows, config.meta["BLOCK_M"]) * n_parts)
    return grid, {**turns, "n_units": n_units, "section": max(1, min(cached, n_units))}


class _Attention(Schedule):
    """A program holds `BLOCK_M` rows, and steps through the other side's `BLOCK_N` at a time."""

    read: Any = read_rows

    def source(self, info: TensorInfo, rows: int, width: int) -> TensorInfo:
        """A tensor that `read` steps through in such tiles, as it is bound."""
        return info

    def preferred(self, launch: Launch) -> tuple[int, int, int, int]:
        """Rows held, rows a step, warps and stages, where shared memory is ample."""
        width, is_half = max(padded_widths(launch)), launch.tensor("q").dtype.itemsize == 2
        if not is_half:
            return (64, 32, 4, 2) if width <= 64 else (32, 32, 4, 2) if width <= 128 else (16, 16, 4, 2)
        if launch.kernel.backward:
            return (64, 64, 4, 3) if width <= 64 else (128, 32, 8, 3) if width <= 128 else (64, 32, 8, 2)
        return (128, 64, 8, 3) if width <= 128 else (128, 32, 8, 2)

    def configs(self, launch: Launch) -> list[Config]:
        held, step, warps, stages = self.preferred(launch)
        fitted = min(held, max(launch.least_tile, next_power_of_two(self.tile_axes(launch)["BLOCK_M"])))
        first = Config(
            meta={"BLOCK_M": fitted, "BLOCK_N": step, "PROGRAMS_PER_CORE": 0},
            num_warps=warps if fitted == held else 4,
            num_stages=stages,
        )
        ladder, limit = list(_ever_smaller(first, launch.least_tile)), launch.profile.shared_bytes
        fitting = [config for config in ladder if not limit or self._shared_bytes(launch, config) <= limit]
        return fitting[: 3 if limit else 1] or ladder[-1:]

    def _shared_bytes(self, launch: Launch, config: Config) -> int:
        stepped = self.footprint(launch, config).loaded * (config.num_stages or 1)
        return self._operand_bytes(launch, config) + stepped

    def _operand_bytes(self, launch: Launch, config: Config) -> int:
        """Of the held rows."""
        k_width, v_width = padded_widths(launch)
        width = k_width + v_width if launch.kernel.backward else k_width
        return int(config.meta["BLOCK_M"] * width * launch.tensor("q").dtype.itemsize)

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        queries, keys = launch.sizes["queries"], launch.sizes["keys"]
        if launch.kernel.backward:
            return dict.fromkeys(("BLOCK_M", "BLOCK_N"), max(queries, keys))
        return {"BLOCK_M": queries * packed_heads(launch), "BLOCK_N": keys}

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return config.meta["BLOCK_M"], config.meta["BLOCK_N"]

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        (held, step), (k_width, v_width) = self.tile(launch, config), padded_widths(launch)
        sums = 4 * held * (k_width + v_width if launch.kernel.backward else v_width)
        scores = 4 * held * step * (2 if launch.kernel.backward else 1)
        loaded = step * (k_width + v_width) * launch.tensor("q").dtype.itemsize
        if mask := launch.tensors["mask"]:
            loaded += mask.dtype.itemsize * (held * step if all(_mask_varies(launch)) else max(held, step))
        if launch.profile.register_bytes:
            return Footprint(held=sums, temporary=scores, loaded=loaded)
        return Footprint(held=sums + self._operand_bytes(launch, config), temporary=sums + 2 * scores, loaded=loaded)

    def sources(self, launch: Launch, rows: int, narrow: str, wide: str) -> list[TensorInfo]:
        """Those of a key's width and of a value's."""
        pairs = zip((narrow, wide), padded_widths(launch), strict=True)
        return [self.source(launch.tensor(name), rows, width) for name, width in pairs]


def _ever_smaller(config: Config, least: int) -> Iterator[Config]:
    """It gives up long steps and deep pipelines first, and held rows last."""
    yield config
    for key, floor in ("BLOCK_N", 64), ("stages", 2), ("BLOCK_N", 32), ("BLOCK_M", 64), ("BLOCK_N", least), ("BLOCK_M", least), ("stages", 1):
        if key == "stages" and (config.num_stages or 1) > floor:
            yield (config := replace(config, num_stages=floor))
        while config.meta.get(key, 0) > floor:
            config = config.with_meta(**{key: config.meta[key] // 2})
            yield (config := replace(config, num_warps=4) if key == "BLOCK_M" else config)


class Tiled(_Attention):
    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        return self.bind_attend(launch, config, bind, [launch.tensor("y"), launch.tensors["stats"]], parts_ptr=None)

    def bind_attend(
        self, launch: Launch, config: Config, bind: Bind, outputs: list[TensorInfo | None],
        n_parts: int = 1, span: int = 0, **scalars: Any,
    ) -> Runner:  # fmt: skip
        sizes, pack = launch.sizes, packed_heads(launch)
        stepped = sizes["keys"] * pack / sizes["group"]
        grid, tiling = _tiling(launch, config, pack, sizes["queries"] * pack, stepped, n_parts)
        sources = self.sources(launch, config.meta["BLOCK_N"], "k", "v")
        tensors = [launch.tensor("q"), *sources, launch.tensors["mask"], *outputs]
        scalars |= {**_arguments(launch), **tiling, "n_parts": n_parts, "span": span}
        return bind(attend, grid, tensors, **scalars, PACK=pack, READ=self.read)


class Split(Tiled):
    def cannot(self, launch: Launch) -> str | None:
        if launch.scalars["CAUSAL"]:
            return "causal queries have no more keys than there are queries"
        return None if self._cut(launch, self.configs(launch)[0])[0] > 1 else "its tiles fill the device, or its keys are few"

    def configs(self, launch: Launch) -> list[Config]:
        return [config.with_meta(PARTS_PER_CORE=2) for config in super().configs(launch)]

    def _cut(self, launch: Launch, config: Config) -> tuple[int, int]:
        """How many parts the keys make, and how many keys each spans."""
        sizes, pack, (held, step) = launch.sizes, packed_heads(launch), self.tile(launch, config)
        n_tiles = sizes["batch"] * sizes["heads"] // pack * ceil_div(sizes["queries"] * pack, held)
        wanted = max(1, launch.profile.cores * config.meta["PARTS_PER_CORE"] // n_tiles)
        span = ceil_div(max(ceil_div(sizes["keys"], wanted), _LEAST_SPAN), step) * step
        return ceil_div(sizes["keys"], span), span

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        sizes, (n_parts, span) = launch.sizes, self._cut(launch, config)
        n_rows = sizes["batch"] * sizes["heads"] * sizes["queries"]
        layout = TensorInfo.dense([n_rows, n_parts, padded_widths(launch)[1] + PART_TAIL.value], torch.float32)
        write_parts = self.bind_attend(launch, config, bind, [None, None, layout], n_parts, span)
        grid, turns = limited_grid(launch, config, n_rows)
        scalars = {**_arguments(launch), **turns, "n_parts": n_parts, "BLOCK_PARTS": _MERGED_PARTS}
        merge = bind(merge_parts, grid, [layout, launch.tensor("y"), launch.tensors["stats"]], **scalars)
        allocate = bind.allocator(layout)

        def run(q: Any, k: Any, v: Any, mask: Any, y: Any, stats: Any) -> None:
            parts = allocate()
            write_parts(q, k, v, mask, None, None, parts)
            merge(parts, y, stats)

        return run


class Gradients(_Attention):
    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        sizes, step = launch.sizes, config.meta["BLOCK_N"]
        dy, q, k, v, mask, y, stats, dq, dk, dv, dmask = launch.tensors.values()
        n_steps = ceil_div(sizes["queries"], step)
        layout = TensorInfo.dense([sizes["batch"] * sizes["heads"], N_NOTES.value, n_steps, step], torch.float32)
        allocate, scalars = bind.allocator(layout), {**_arguments(launch), "READ": self.read, "n_noted": n_steps * step}

        grid, tiling = _tiling(launch, config, 1, n_steps * step, sizes["keys"] / sizes["group"])
        q_step = config.meta.get("QN", step)
        tensors = [dy, q, *self.sources(launch, q_step, "k", "v"), mask, y, stats, layout, dq, dmask]
        by_queries = bind(query_gradients, grid, tensors, **scalars, **tiling, BLOCK_N=q_step)
        by_keys = None
        if dk or dv:
            grid, tiling = _tiling(launch, config, sizes["group"], sizes["keys"], sizes["queries"] * sizes["group"])
            tensors = [*reversed(self.sources(launch, step, "q", "dy")), k, v, mask, self.source(layout, 1, step), dk, dv]
            by_keys = bind(key_gradients, grid, tensors, **scalars, **tiling)

        def run(*tensors: Any) -> None:
            *inputs, y, stats, dq, dk, dv, dmask = tensors
            notes = allocate()
            by_queries(*inputs, y, stats, notes, dq, dmask)
            if by_keys:
                by_keys(*inputs, notes, dk, dv)

        return run
