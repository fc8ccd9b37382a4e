"""The tiles of each stage, and its launches."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from kernport.kernels.attention.backward import N_NOTES, key_gradients, query_gradients
from kernport.kernels.attention.forward import PART_TAIL, attend, merge_parts
from kernport.kernels.attention.launches import (
    attention_arguments,
    attention_grid,
    bind_survey,
    count_tiles,
    mask_fills_tile,
    packed_heads,
    padded_widths,
    widest_head,
)
from kernport.kernels.partial_sums import bind_reduce_columns
from kernport.kernels.rows import limited_grid
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule, TensorInfo
from kernport.tuning import ConfigKey, powers_of_two
from kernport.tuning.sizes import ceil_div, next_power_of_two

__all__ = ["Attention", "Gradients", "Split", "Tiled"]

_LEAST_SPAN = 256
_FEW_KEYS = 128
_MERGED_PARTS = 16
_PROGRAMS_PER_CORE = 2


def _sums_apart(launch: Launch) -> bool:
    """Whether the keys' and the values' gradients get a launch each, as both would not fit in registers."""
    return sum(padded_widths(launch)) > 256


class Attention(Schedule):
    """A program holds `BLOCK_M` rows, and steps through the other side's `BLOCK_N` at a time.

    The launch has `q`, `k`, `v` and `dy` as [batch, heads, rows, width], and may have a `mask`. A vendor's
    subclass of this, placed before one of the three schedules, may set `preferred_tile`, or have the steps
    read through tensor descriptors with `source_layout`.
    """

    config_keys = powers_of_two("BLOCK_M", "BLOCK_N")

    def source_layout(self, info: TensorInfo, rows: int, width: int) -> TensorInfo:
        """How a tensor is bound that is read in such tiles: as it is, or as a `Descriptor` of them."""
        return info

    def preferred_tile(self, launch: Launch) -> tuple[int, int, int, int]:
        """Rows held, rows a step, warps and stages, where shared memory is ample."""
        width, is_half = widest_head(launch), launch.tensor("q").dtype.itemsize == 2
        if not is_half:
            return (64, 32, 4, 2) if width <= 64 else (32, 32, 4, 2) if width <= 128 else (16, 16, 4, 2)
        if launch.kernel.backward:
            return (64, 64, 4, 3) if width <= 64 else (64, 32, 4, 2) if width <= 128 else (64, 32, 8, 2)
        widest = 64 if launch.tensors["mask"] else 128  # its tile takes registers
        return (128, 64, 8, 3) if width <= widest else (128, 32, 8, 2)

    def configs(self, launch: Launch) -> list[Config]:
        held, step, warps, stages = self.preferred_tile(launch)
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
        sums = 4 * held * v_width
        if launch.kernel.backward:
            sums = 4 * held * (max if _sums_apart(launch) else sum)((k_width, v_width))
        scores = 4 * held * step * (2 if launch.kernel.backward else 1)
        loaded = step * (k_width + v_width) * launch.tensor("q").dtype.itemsize
        if mask := launch.tensors["mask"]:
            loaded += mask.dtype.itemsize * (held * step if mask_fills_tile(launch) else max(held, step))
        return launch.memory_model.footprint(
            held=sums,
            staged=self._operand_bytes(launch, config),
            live=scores,
            intermediates=sums + 2 * scores,
            loaded=loaded,
        )

    def _sources(self, launch: Launch, rows: int, narrow: str, wide: str) -> list[TensorInfo]:
        """Those of a key's width and of a value's."""
        pairs = zip((narrow, wide), padded_widths(launch), strict=True)
        return [self.source_layout(launch.tensor(name), rows, width) for name, width in pairs]


def _ever_smaller(config: Config, least: int) -> Iterator[Config]:
    """It gives up long steps and deep pipelines first, and held rows last."""
    yield config
    cheap = ("BLOCK_N", 64), ("stages", 2), ("BLOCK_N", 32), ("BLOCK_M", 64)
    for key, floor in *cheap, ("BLOCK_N", least), ("BLOCK_M", least), ("stages", 1):
        if key == "stages" and (config.num_stages or 1) > floor:
            yield (config := replace(config, num_stages=floor))
        while config.meta.get(key, 0) > floor:
            config = config.with_meta(**{key: config.meta[key] // 2})
            yield (config := replace(config, num_warps=4) if key == "BLOCK_M" else config)


class Tiled(Attention):
    """The forward, with one program for all the keys of a tile of queries. It takes any call."""

    def _cut(self, launch: Launch, config: Config) -> tuple[int, int]:
        """How many parts the keys make, and how many keys each spans."""
        return 1, launch.sizes["keys"]

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        return self._bind_attend(
            launch, config, bind, [launch.tensor("y"), launch.tensors["stats"]], parts_ptr=None
        )

    def _bind_attend(
        self, launch: Launch, config: Config, bind: Bind, outputs: list[TensorInfo | None], **scalars: Any
    ) -> Runner:
        sizes, pack, (n_parts, span) = launch.sizes, packed_heads(launch), self._cut(launch, config)
        stepped = sizes["keys"] * pack / sizes["group"]
        grid, tiles = attention_grid(launch, config, pack, sizes["queries"] * pack, stepped, n_parts)
        bounds, find_bounds = bind_survey(launch, config, bind, holds_keys=False)
        (held, step), q = self.tile(launch, config), launch.tensor("q")
        q = self.source_layout(q, held, padded_widths(launch)[0]) if pack == 1 else q
        tensors = [q, *self._sources(launch, step, "k", "v"), launch.tensors["mask"], bounds, *outputs]
        scalars |= {**attention_arguments(launch), **tiles, "n_parts": n_parts, "span": span}
        run = bind(attend, grid, tensors, **scalars, BLOCK_N=step, PACK=pack)
        return lambda q, k, v, mask, *outputs: run(q, k, v, mask, find_bounds(mask), *outputs)


class Split(Tiled):
    """The forward for few queries: each program takes a span of the keys, and a second launch merges."""

    config_keys = Attention.config_keys | {"PARTS_PER_CORE": ConfigKey()}

    def cannot(self, launch: Launch) -> str | None:
        if launch.scalars["CAUSAL"]:
            return "causal queries see no more keys than there are queries"
        sizes = launch.sizes
        # Merging a query takes about as long as a tile's step past two keys.
        if 2 * sizes["batch"] * sizes["heads"] * sizes["queries"] > sizes["keys"]:
            return "merging its many queries would take longer than the split saves"
        n_parts, _ = self._cut(launch, self.configs(launch)[0])
        return None if n_parts > 1 else "its tiles fill the device, or its keys are few"

    def configs(self, launch: Launch) -> list[Config]:
        return [config.with_meta(PARTS_PER_CORE=_PROGRAMS_PER_CORE) for config in super().configs(launch)]

    def cannot_use(self, launch: Launch, config: Config) -> str | None:
        sizes, (n_parts, _) = launch.sizes, self._cut(launch, config)
        part = (
            sizes["batch"] * sizes["heads"] * sizes["queries"] * (padded_widths(launch)[1] + PART_TAIL.value)
        )
        return "32 bits cannot address so many parts" if n_parts * part >= 2**31 else None

    def _cut(self, launch: Launch, config: Config) -> tuple[int, int]:
        sizes, pack, (_, step) = launch.sizes, packed_heads(launch), self.tile(launch, config)
        n_tiles = count_tiles(launch, config, pack, sizes["queries"] * pack)
        wanted = max(1, launch.cores * config.meta["PARTS_PER_CORE"] // n_tiles)
        span = ceil_div(max(ceil_div(sizes["keys"], wanted), _LEAST_SPAN), step) * step
        return ceil_div(sizes["keys"], span), span

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        sizes, (n_parts, _) = launch.sizes, self._cut(launch, config)
        n_rows, width = sizes["batch"] * sizes["heads"] * sizes["queries"], padded_widths(launch)[1]
        layout = TensorInfo.dense([n_rows, n_parts, width + PART_TAIL.value], torch.float32)
        write_parts = self._bind_attend(launch, config, bind, [None, None, layout])
        grid, loop_args = limited_grid(launch, config, n_rows)
        scalars = {
            **attention_arguments(launch),
            **loop_args,
            "n_parts": n_parts,
            "BLOCK_PARTS": _MERGED_PARTS,
        }
        merge = bind(merge_parts, grid, [layout, launch.tensor("y"), launch.tensors["stats"]], **scalars)
        allocate = bind.allocator(layout)

        def run(q: Any, k: Any, v: Any, mask: Any, y: Any, stats: Any) -> None:
            parts = allocate()
            write_parts(q, k, v, mask, None, None, parts)
            merge(parts, y, stats)

        return run


class Gradients(Attention):
    """The backward: a launch that holds queries, and then one that holds keys. It takes any call."""

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        sizes, (held, step) = launch.sizes, self.tile(launch, config)
        q, dy = self._sources(launch, held, "q", "dy")
        *_, mask, y, stats, dq, dk, dv, dmask = launch.tensors.values()
        n_steps = ceil_div(sizes["queries"], step)
        layout = TensorInfo.dense(
            [sizes["batch"] * sizes["heads"], N_NOTES.value, n_steps, step], torch.float32
        )
        scalars = {**attention_arguments(launch), "BLOCK_N": step, "n_noted": n_steps * step}
        grid, tiles = attention_grid(launch, config, 1, n_steps * step, sizes["keys"] / sizes["group"])
        bounds, find_bounds = bind_survey(launch, config, bind, holds_keys=False)
        tensors = [dy, q, *self._sources(launch, step, "k", "v"), mask, bounds, y, stats, layout, dq, dmask]
        # Few keys make refining cheap, and a dominant key likely. float32 is chosen for its accuracy.
        n_seen = min(sizes["keys"], sizes["queries"]) if launch.scalars["CAUSAL"] else sizes["keys"]
        scalars["REFINES"] = n_seen <= _FEW_KEYS or launch.tensor("q").dtype == torch.float32
        by_queries = bind(query_gradients, grid, tensors, **scalars, **tiles)
        allocate = bind.allocator(layout)
        by_keys = self._bind_by_keys(launch, config, bind, layout, scalars) if dk or dv else None

        def run(*tensors: Any) -> None:
            *inputs, y, stats, dq, dk, dv, dmask = tensors
            notes = allocate()
            by_queries(*inputs, find_bounds(inputs[-1]), y, stats, notes, dq, dmask)
            if by_keys:
                by_keys(inputs, notes, (dk, dv))

        return run

    def _bind_by_keys(
        self, launch: Launch, config: Config, bind: Bind, notes: TensorInfo, scalars: Mapping[str, Any]
    ) -> Runner:
        sizes, group, (held, step) = launch.sizes, launch.sizes["group"], self.tile(launch, config)
        mask, dk, dv = (launch.tensors[name] for name in ("mask", "dk", "dv"))
        # Few keys for many queries, as in cross-attention or with one head of keys, would leave cores idle.
        wanted = _PROGRAMS_PER_CORE * launch.cores // count_tiles(launch, config, group, sizes["keys"])
        n_shares = max(1, min(wanted, group * sizes["queries"] // _LEAST_SPAN))
        grid, tiles = attention_grid(launch, config, group, sizes["keys"], group * sizes["queries"], n_shares)
        scalars = {**scalars, **tiles, "n_shares": n_shares, "GROUP": group}
        written, finishers = [dk, dv], {}
        for at, (name, gradient) in enumerate([("dk", dk), ("dv", dv)]):
            if gradient and n_shares > 1:
                written[at] = parts = TensorInfo.dense([n_shares, 1, gradient.span], torch.float32)
                finishers[at] = (
                    bind.allocator(parts),
                    bind_reduce_columns(launch, config, bind, parts, [gradient]),
                )
                scalars[f"{name}_batch_stride"] = gradient.span // sizes["batch"]
        bounds, find_bounds = bind_survey(launch, config, bind, holds_keys=True)
        has_edges = bool(launch.scalars["CAUSAL"] or bounds)
        scalars["IS_RAGGED"] = not has_edges and (scalars["REFINES"] or sizes["queries"] % step > 0)
        q, dy = self._sources(launch, step, "q", "dy")
        read = [
            dy,
            q,
            *self._sources(launch, held, "k", "v"),
            mask,
            bounds,
            self.source_layout(notes, 1, step),
        ]
        passes = [(True, False), (False, True)] if dk and dv and _sums_apart(launch) else [(True, True)]
        runners = [
            (bind(key_gradients, grid, [*read, *_picked(written, wants)], **scalars), wants)
            for wants in passes
        ]

        def run(inputs: list[Any], notes: Any, gradients: tuple[Any, Any]) -> None:
            bounds = find_bounds(inputs[-1])
            targets = [finishers[at][0]() if at in finishers else gradients[at] for at in range(2)]
            for runner, wants in runners:
                runner(*inputs, bounds, notes, *_picked(targets, wants))
            for at, (_, finish) in finishers.items():
                finish(targets[at], gradients[at], None)

        return run


def _picked(pair: list[Any], wants: tuple[bool, bool]) -> list[Any]:
    return [item if is_picked else None for item, is_picked in zip(pair, wants, strict=True)]
