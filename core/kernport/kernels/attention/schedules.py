"""Attention's schedules: each stage's tile sizes and launches."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from kernport.kernels.attention.backward import N_ROW_STATS, attention_backward_dkdv, attention_backward_dq
from kernport.kernels.attention.forward import PARTIAL_TAIL, attention_forward, combine_splits
from kernport.kernels.attention.launches import (
    attention_arguments,
    attention_grid,
    bind_mask_bounds,
    count_tiles,
    mask_fills_tile,
    max_head_dim,
    packed_heads,
    padded_head_dims,
)
from kernport.kernels.partial_sums import bind_reduce_columns
from kernport.kernels.rows import limited_grid
from kernport.records import Bind, Config, Footprint, Grid, Launch, Runner, Schedule, TensorInfo
from kernport.tuning import ConfigKey, powers_of_two
from kernport.tuning.sizes import ceil_div, next_power_of_two

_MIN_ROWS_PER_SPLIT = 256
_FEW_KEYS = 128
_FEW_QUERIES = 16
_COMBINED_SPLITS = 16
_PROGRAMS_PER_CORE = 2


class Tile(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int


def _separate_dk_dv(launch: Launch) -> bool:
    """Whether dK and dV get a launch each, because both accumulators would not fit in registers."""
    return sum(padded_head_dims(launch)) > 256


class Attention(Schedule):
    """A program holds `BLOCK_M` queries or keys, and streams the other side in steps of `BLOCK_N`.

    The launch has `q`, `k`, `v` and `dy` as [batch, heads, rows, head dim], and may have a `mask`. A vendor's
    subclass, listed before one of the three schedules, may override `preferred_tile`, or `source_layout` to
    load through TMA descriptors.
    """

    config_keys = powers_of_two("BLOCK_M", "BLOCK_N")

    def source_layout(self, info: TensorInfo, rows: int, width: int) -> TensorInfo:
        """How to bind a tensor that is read in blocks of this size: as it is, or as a `Descriptor`."""
        return info

    def preferred_tile(self, launch: Launch) -> Tile:
        """The tile to use where shared memory is ample."""
        head_dim, is_half = max_head_dim(launch), launch.tensor("q").dtype.itemsize == 2
        if not is_half:
            if head_dim <= 128:
                return Tile(64 if head_dim <= 64 else 32, 32, 4, 2)
            return Tile(16, 16, 4, 2)
        if launch.kernel.backward:
            return Tile(64, 64, 4, 3) if head_dim <= 64 else Tile(64, 32, 4 if head_dim <= 128 else 8, 2)
        limit = 64 if launch.tensors["mask"] else 128  # a mask's tile takes registers
        return Tile(128, 64, 8, 3) if head_dim <= limit else Tile(128, 32, 8, 2)

    def configs(self, launch: Launch) -> list[Config]:
        block_m, block_n, warps, stages = self.preferred_tile(launch)
        fitted = min(block_m, max(launch.least_tile, next_power_of_two(self.tile_axes(launch)["BLOCK_M"])))
        first = Config(
            meta={"BLOCK_M": fitted, "BLOCK_N": block_n, "PROGRAMS_PER_CORE": 0},
            num_warps=warps if fitted == block_m else 4,
            num_stages=stages,
        )
        ladder, limit = list(_shrinking_configs(first, launch.least_tile)), launch.profile.shared_bytes
        fitting = [config for config in ladder if not limit or self._shared_bytes(launch, config) <= limit]
        return fitting[: 3 if limit else 1] or ladder[-1:]

    def _shared_bytes(self, launch: Launch, config: Config) -> int:
        streamed = self.footprint(launch, config).loaded * (config.num_stages or 1)
        return self._operand_bytes(launch, config) + streamed

    def _operand_bytes(self, launch: Launch, config: Config) -> int:
        """The size of the operands that a program holds throughout its loop."""
        k_dim, v_dim = padded_head_dims(launch)
        width = k_dim + v_dim if launch.kernel.backward else k_dim
        return int(config.meta["BLOCK_M"] * width * launch.tensor("q").dtype.itemsize)

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        queries, keys = launch.sizes["queries"], launch.sizes["keys"]
        if launch.kernel.backward:
            return dict.fromkeys(("BLOCK_M", "BLOCK_N"), max(queries, keys))
        return {"BLOCK_M": queries * packed_heads(launch), "BLOCK_N": keys}

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return config.meta["BLOCK_M"], config.meta["BLOCK_N"]

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        (block_m, block_n), (k_dim, v_dim) = self.tile(launch, config), padded_head_dims(launch)
        acc = 4 * block_m * v_dim
        if launch.kernel.backward:
            acc = 4 * block_m * (max if _separate_dk_dv(launch) else sum)((k_dim, v_dim))
        scores = 4 * block_m * block_n * (2 if launch.kernel.backward else 1)
        loaded = block_n * (k_dim + v_dim) * launch.tensor("q").dtype.itemsize
        if mask := launch.tensors["mask"]:
            loaded += mask.dtype.itemsize * (
                block_m * block_n if mask_fills_tile(launch) else max(block_m, block_n)
            )
        return launch.memory_model.footprint(
            held=acc,
            staged=self._operand_bytes(launch, config),
            live=scores,
            intermediates=acc + 2 * scores,
            loaded=loaded,
        )

    def _sources(self, launch: Launch, rows: int, k_name: str, v_name: str) -> list[TensorInfo]:
        """The layouts of a tensor with K's head dim and of one with V's."""
        pairs = zip((k_name, v_name), padded_head_dims(launch), strict=True)
        return [self.source_layout(launch.tensor(name), rows, width) for name, width in pairs]


def _shrinking_configs(config: Config, least: int) -> Iterator[Config]:
    """Ever smaller configs. `BLOCK_N` and the pipeline stages shrink first, and `BLOCK_M` last."""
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

    def _split_kv(self, launch: Launch, config: Config) -> tuple[int, int]:
        """The number of splits, and the keys in each."""
        return 1, launch.sizes["keys"]

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        return self._bind_forward(
            launch, config, bind, [launch.tensor("y"), launch.tensors["stats"]], partials_ptr=None
        )

    def _bind_forward(
        self, launch: Launch, config: Config, bind: Bind, outputs: list[TensorInfo | None], **scalars: Any
    ) -> Runner:
        sizes, pack = launch.sizes, packed_heads(launch)
        n_splits, keys_per_split = self._split_kv(launch, config)
        streamed = sizes["keys"] * pack / sizes["group"]
        grid, tiles = attention_grid(launch, config, pack, sizes["queries"] * pack, streamed, n_splits)
        bounds, find_bounds = bind_mask_bounds(launch, config, bind, holds_keys=False)
        (block_m, block_n), q = self.tile(launch, config), launch.tensor("q")
        k_dim, _ = padded_head_dims(launch)
        q = self.source_layout(q, block_m, k_dim) if pack == 1 else q
        tensors = [q, *self._sources(launch, block_n, "k", "v"), launch.tensors["mask"], bounds, *outputs]
        scalars |= attention_arguments(launch) | tiles
        scalars |= {"n_splits": n_splits, "keys_per_split": keys_per_split}
        run = bind(attention_forward, grid, tensors, **scalars, BLOCK_N=block_n, PACK_GQA=pack)
        return lambda q, k, v, mask, *outputs: run(q, k, v, mask, find_bounds(mask), *outputs)


class Split(Tiled):
    """The split-KV forward, for few queries: programs split the keys, and a second launch combines them."""

    config_keys = Attention.config_keys | {"PARTS_PER_CORE": ConfigKey()}

    def cannot(self, launch: Launch) -> str | None:
        if launch.scalars["CAUSAL"]:
            return "causal attention reads no more keys than it has queries"
        sizes = launch.sizes
        # Combining one query's partials takes about as long as a tile spends on two keys.
        if 2 * sizes["batch"] * sizes["heads"] * sizes["queries"] > sizes["keys"]:
            return "combining the splits of so many queries would cost more than split-KV saves"
        n_splits, _ = self._split_kv(launch, self.configs(launch)[0])
        return None if n_splits > 1 else "its tiles already fill the device, or it has few keys"

    def configs(self, launch: Launch) -> list[Config]:
        return [config.with_meta(PARTS_PER_CORE=_PROGRAMS_PER_CORE) for config in super().configs(launch)]

    def cannot_use(self, launch: Launch, config: Config) -> str | None:
        sizes, (n_splits, _) = launch.sizes, self._split_kv(launch, config)
        _, v_dim = padded_head_dims(launch)
        partial_size = sizes["batch"] * sizes["heads"] * sizes["queries"] * (v_dim + PARTIAL_TAIL.value)
        return "the partials' offsets overflow 32 bits" if n_splits * partial_size >= 2**31 else None

    def _split_kv(self, launch: Launch, config: Config) -> tuple[int, int]:
        sizes, pack, (_, block_n) = launch.sizes, packed_heads(launch), self.tile(launch, config)
        n_tiles = count_tiles(launch, config, pack, sizes["queries"] * pack)
        wanted = max(1, launch.cores * config.meta["PARTS_PER_CORE"] // n_tiles)
        keys_per_split = (
            ceil_div(max(ceil_div(sizes["keys"], wanted), _MIN_ROWS_PER_SPLIT), block_n) * block_n
        )
        return ceil_div(sizes["keys"], keys_per_split), keys_per_split

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        sizes, (n_splits, _) = launch.sizes, self._split_kv(launch, config)
        n_rows, (_, v_dim) = sizes["batch"] * sizes["heads"] * sizes["queries"], padded_head_dims(launch)
        layout = TensorInfo.dense([n_rows, n_splits, v_dim + PARTIAL_TAIL.value], torch.float32)
        write_partials = self._bind_forward(launch, config, bind, [None, None, layout])
        grid, loop_args = limited_grid(launch, config, n_rows)
        scalars = {
            **attention_arguments(launch),
            **loop_args,
            "n_splits": n_splits,
            "BLOCK_SPLITS": _COMBINED_SPLITS,
        }
        combine = bind(combine_splits, grid, [layout, launch.tensor("y"), launch.tensors["stats"]], **scalars)
        allocate = bind.allocator(layout)

        def run(q: Any, k: Any, v: Any, mask: Any, y: Any, stats: Any) -> None:
            partials = allocate()
            write_partials(q, k, v, mask, None, None, partials)
            combine(partials, y, stats)

        return run


class AttentionBackward(Attention):
    def _bind_dkdv_passes(
        self, launch: Launch, config: Config, bind: Bind, grid: Grid, scratch: list[Any],
        scalars: Mapping[str, Any], summed_columns: int | None = None,
    ) -> Runner:  # fmt: skip
        """With the sums of any splits. `scratch` has the layouts of the bounds, `row_stats` and the tiles."""
        (block_m, block_n), (bounds, row_stats, tiles) = self.tile(launch, config), scratch
        mask, dk, dv = (launch.tensors[name] for name in ("mask", "dk", "dv"))
        written, allocators, reducers, n_q_splits = [dk, dv], {}, {}, scalars["n_q_splits"]
        for index, gradient in enumerate([dk, dv]):
            if gradient and n_q_splits > 1:
                written[index] = partials = TensorInfo.dense([n_q_splits, 1, gradient.span], torch.float32)
                allocators[index] = bind.allocator(partials)
                reducers[index] = bind_reduce_columns(
                    launch, config, bind, partials, [gradient], summed_columns
                )
        q, dy = self._sources(launch, block_n, "q", "dy")
        k, v = self._sources(launch, block_m, "k", "v")
        read = [dy, q, k, v, mask, bounds, self.source_layout(row_stats, 1, block_n)]
        scalars = {**scalars, "GROUP": launch.sizes["group"]}
        passes = [(True, False), (False, True)] if dk and dv and _separate_dk_dv(launch) else [(True, True)]
        runners = [
            (bind(attention_backward_dkdv, grid, [*read, *_picked(written, wants), tiles], **scalars), wants)
            for wants in passes
        ]

        def run(
            inputs: list[Any], mask: Any, bounds: Any, row_stats: Any, tiles: Any, gradients: Any
        ) -> None:
            targets = [allocators[index]() if index in reducers else gradients[index] for index in range(2)]
            for runner, wants in runners:
                runner(*inputs, mask, bounds, row_stats, *_picked(targets, wants), tiles)
            for index, reduce in reducers.items():
                reduce(targets[index], gradients[index], None)

        return run


class TiledBackward(AttentionBackward):
    """The backward: the dQ launch, and then the dK/dV launch. It takes any call."""

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        sizes, (block_m, block_n) = launch.sizes, self.tile(launch, config)
        # With few queries, delta's rounding errors do not average out in dK, so the dQ launch refines it.
        # Where operands pass through registers, that would spill, unless the tile sheds its padding rows.
        has_few_queries = sizes["queries"] <= _FEW_QUERIES
        sheds_rows = has_few_queries and not launch.profile.dots_read_shared
        dq_config = config.with_meta(BLOCK_M=min(block_m, block_n)) if sheds_rows else config
        q, dy = self._sources(launch, dq_config.meta["BLOCK_M"], "q", "dy")
        *_, mask, y, stats, dq, dk, dv, dmask = launch.tensors.values()
        n_steps = ceil_div(sizes["queries"], block_n)
        layout = TensorInfo.dense(
            [sizes["batch"] * sizes["heads"], N_ROW_STATS.value, n_steps, block_n], torch.float32
        )
        scalars = {**attention_arguments(launch), "BLOCK_N": block_n, "n_padded": n_steps * block_n}
        grid, tiles = attention_grid(launch, dq_config, 1, n_steps * block_n, sizes["keys"] / sizes["group"])
        bounds, find_bounds = bind_mask_bounds(launch, config, bind, holds_keys=False)
        k, v = self._sources(launch, block_n, "k", "v")
        tensors = [dy, q, k, v, mask, bounds, y, stats, layout, dq, dmask]
        # Few keys make refining cheap and a dominant key likely. Users of fp32 want accuracy.
        n_seen = min(sizes["keys"], sizes["queries"]) if launch.scalars["CAUSAL"] else sizes["keys"]
        scalars["REFINES"] = n_seen <= _FEW_KEYS or launch.tensor("q").dtype == torch.float32
        own = {"REFINES": scalars["REFINES"] or has_few_queries, "BLOCK_M": dq_config.meta["BLOCK_M"]}
        run_dq = bind(attention_backward_dq, grid, tensors, **scalars | own, **tiles)
        allocate = bind.allocator(layout)
        run_dkdv = self._bind_dkdv(launch, config, bind, layout, scalars) if dk or dv else None

        def run(*tensors: Any) -> None:
            *inputs, mask, y, stats, dq, dk, dv, dmask = tensors
            row_stats = allocate()
            run_dq(*inputs, mask, find_bounds(mask), y, stats, row_stats, dq, dmask)
            if run_dkdv:
                run_dkdv(inputs, mask, row_stats, (dk, dv))

        return run

    def _bind_dkdv(
        self, launch: Launch, config: Config, bind: Bind, row_stats: TensorInfo, scalars: Mapping[str, Any]
    ) -> Runner:
        sizes, group, (_, block_n) = launch.sizes, launch.sizes["group"], self.tile(launch, config)
        # Few keys for many queries, as in cross-attention or MQA, would leave cores idle.
        wanted = _PROGRAMS_PER_CORE * launch.cores // count_tiles(launch, config, group, sizes["keys"])
        n_q_splits = max(1, min(wanted, group * sizes["queries"] // _MIN_ROWS_PER_SPLIT))
        grid, tiles = attention_grid(
            launch, config, group, sizes["keys"], group * sizes["queries"], n_q_splits
        )
        scalars = {**scalars, **tiles, "n_q_splits": n_q_splits}
        for name in "dk", "dv":
            if (gradient := launch.tensors[name]) and n_q_splits > 1:
                scalars[f"{name}_batch_stride"] = gradient.span // sizes["batch"]
        bounds, find_bounds = bind_mask_bounds(launch, config, bind, holds_keys=True)
        has_masked_loop = bool(launch.scalars["CAUSAL"] or bounds)
        scalars["MASK_TAIL"] = not has_masked_loop and (scalars["REFINES"] or sizes["queries"] % block_n > 0)
        run = self._bind_dkdv_passes(launch, config, bind, grid, [bounds, row_stats, None], scalars)
        return lambda inputs, mask, row_stats, gradients: run(
            inputs, mask, find_bounds(mask), row_stats, None, gradients
        )


def _picked(pair: list[Any], wants: tuple[bool, bool]) -> list[Any]:
    return [item if is_picked else None for item, is_picked in zip(pair, wants, strict=True)]
