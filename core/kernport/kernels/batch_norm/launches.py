"""The host side: the kernels' arguments, and the chain of launches that makes up a call."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kernport.kernels.batch_norm.epilogue import merge_partials, sum_groups
from kernport.kernels.batch_norm.normalize import FIRST_CHUNK, MAX_CHUNK, normalize
from kernport.kernels.chains import Chain
from kernport.records import Bind, Config, Launch, Runner, TensorInfo
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, gcd, next_power_of_two

_AXES = "group", "channel", "row", "col"
_INPUTS = "x", "dy", "weight", "bias", "mean", "variance"
_RUNNING = "running_mean", "running_var"
_VECTOR = 8


def channel_size(launch: Launch) -> int:
    return launch.sizes["rows"] * launch.sizes["width"]


def wraps(launch: Launch) -> bool:
    """Whether a step spans rows. A GPU addresses each vector; a scratchpad's DMA moves rectangles."""
    return launch.memory_model.has_threads and launch.sizes["rows"] > 1


def longest_step(launch: Launch) -> int:
    return channel_size(launch) if wraps(launch) else launch.sizes["width"]


def count_steps(launch: Launch, block_n: int) -> int:
    return ceil_div(longest_step(launch), block_n) * (channel_size(launch) // longest_step(launch))


def count_tiles(launch: Launch, block_channels: int) -> int:
    return launch.sizes["groups"] * ceil_div(launch.sizes["channels"], block_channels)


def needs_reduction(launch: Launch) -> bool:
    wants_sums = any(launch.tensors.get(name) for name in ("first", "second"))
    return not launch.scalars["GIVEN"] or (launch.kernel.backward and wants_sums)


def vectors(launch: Launch) -> dict[str, int]:
    """The widest vector that divides every non-unit stride, and the size of each unit-stride axis."""
    strides, sizes = launch.scalars["strides"].values(), launch.sizes
    along_channels, along_cols = (any(steps[axis] == 1 for steps in strides) for axis in (1, 3))
    others = (step for steps in strides for axis, step in enumerate(steps) if step != 1 or axis % 2 == 0)
    vector = gcd(_VECTOR, sizes["channels"] * along_channels, sizes["width"] * along_cols, *others)
    return {
        "VECTOR": vector,
        "CHANNEL_VECTOR": vector if along_channels else 1,
        "COL_VECTOR": vector if along_cols else 1,
    }


def _reciprocal(launch: Launch, config: Config) -> int | None:
    """2^32 / width, to divide by multiplying: where that is exact, and each scalar load would divide."""
    width, last = launch.sizes["width"], channel_size(launch) + config.meta["BLOCK_N"]
    is_exact = width > 2 and last * width < 2**32 and not launch.needs_int64
    return ceil_div(2**32, width) if wraps(launch) and is_exact and vectors(launch)["VECTOR"] == 1 else None


def _arguments(launch: Launch, config: Config) -> dict[str, Any]:
    n_elements, sizes = channel_size(launch), launch.sizes
    arguments = {
        **launch.scalars,
        **vectors(launch),
        "n_groups": sizes["groups"],
        "n_channels": sizes["channels"],
        "n_rows": sizes["rows"] if sizes["rows"] > 1 else None,
        "reciprocal": _reciprocal(launch, config),
        "width": sizes["width"],
        "n_steps": count_steps(launch, config.meta["BLOCK_N"]),
        "bessel": n_elements / max(1, n_elements - 1),
        "MOMENTS": launch.scalars["CENTERS"] and not launch.kernel.backward,
        "AXIS": 0 if launch.scalars["interleaved"] else 1,
        "WRAPS": wraps(launch),
        "ONE_CHANNEL": launch.memory_model.has_threads and config.meta["BLOCK_CHANNELS"] == 1,
        "DEPTH": min(config.meta["DEPTH"], config.meta["BLOCK_N"]),
        "STAGES": config.num_stages or 1,
    }
    for name in "x", "dy", "out":
        for axis, step in zip(_AXES, launch.scalars["strides"].get(name, (0, 0, 0, 0)), strict=True):
            arguments[f"{name}_{axis}"] = None if step == 1 and axis in ("channel", "col") else step
    for name in _RUNNING:
        info = launch.tensors.get(name)
        arguments[f"{name}_stride"] = info.strides[0] if info else 1
    return arguments


class NormChain(Chain):
    def __init__(self, launch: Launch, config: Config, bind: Bind) -> None:
        super().__init__(launch, config, bind)
        self._arguments = _arguments(launch, config)

    def reduce(self, n_partials: int) -> str:
        """Adds the launch that stores partials, and dx under `GIVEN`. Returns the partials' name."""
        partials = self._partials(n_partials)
        out = "out" if self.launch.scalars["GIVEN"] else None
        self._add_main(
            [*_INPUTS, None, None, out, None, None, partials], n_partials, n_partials, REDUCES=True
        )
        return partials

    def merge(self, partials: str, n_partials: int) -> str:
        merged, (channels, lanes) = self._partials(1), self._small_tile(1024)
        self._add(
            merge_partials,
            count_tiles(self.launch, channels),
            [partials, merged],
            n_partials=n_partials,
            BLOCK_CHANNELS=channels,
            BLOCK_PARTIALS=lanes,
        )
        return merged

    def finish(
        self,
        n_splits: int = 1,
        partials: str | None = None,
        n_partials: int = 1,
        *,
        writes: bool = True,
        **flags: Any,
    ) -> Runner:
        """Adds the launch that writes the call's outputs, and returns the whole chain's runner."""
        names = [*_INPUTS, *_RUNNING, "out" if writes else None, "first", "second", partials]
        flags["REDUCES"] = partials is None and needs_reduction(self.launch)
        backward, sizes = self.launch.kernel.backward, self.launch.sizes
        groups, channels = sizes["groups"], sizes["channels"]
        across = ("first", "second") if backward else _RUNNING
        if groups == 1 or not any(map(self.has, across)):
            self._add_main(names, n_splits, n_partials, **flags)
            return self.runner()
        # Each instance stores its own statistics, and another launch reduces them.
        layout = TensorInfo.dense([groups, channels], torch.float32)
        per_group = {name: name for name in ("first", "second")}
        for name in per_group:
            if self.has(name) == backward:
                per_group[name] = self.scratch(layout)
        self._add_main(
            [None if n in _RUNNING else per_group.get(n or "", n) for n in names],
            n_splits,
            n_partials,
            **flags,
        )
        block_channels, lanes = self._small_tile(128)
        self._add(
            sum_groups,
            ceil_div(channels, block_channels),
            [*per_group.values(), *_RUNNING, *(across if backward else (None, None))],
            BLOCK_CHANNELS=block_channels,
            BLOCK_GROUPS=lanes,
        )
        return self.runner()

    def _add_main(self, names: Sequence[str | None], n_splits: int, n_partials: int, **flags: Any) -> None:
        defaults: Mapping[str, Any] = {"ONE_STEP": False, "BLOCK_PARTIALS": 1}
        n_tiles = count_tiles(self.launch, self.config.meta["BLOCK_CHANNELS"]) * n_splits
        own_steps = ceil_div(self._arguments["n_steps"], n_splits)
        moments, long_chunks = self._arguments["MOMENTS"], ceil_div(own_steps, MAX_CHUNK.value)
        flags["n_chunks"] = 1 + (own_steps > FIRST_CHUNK.value) * long_chunks if moments else long_chunks
        # A scratchpad takes a step per row, however short, so its plain sums need blocked summation too.
        flags["BLOCKED_SUM"] = moments or (long_chunks > 1 and not self.launch.memory_model.has_threads)
        self._add(
            normalize, n_tiles, names, n_splits=n_splits, n_partials=n_partials, **{**defaults, **flags}
        )

    def _small_tile(self, max_lanes: int) -> tuple[int, int]:
        """Few channels, so that there are enough programs and each has all its loads in flight at once."""
        elements = clamp_to_power_of_two(self.launch.tile_elements(self.config) // 2, 1, 4096)
        channels = min(8, next_power_of_two(self.launch.sizes["channels"]), elements)
        return channels, min(max_lanes, elements // channels)

    def _partials(self, n_partials: int) -> str:
        shape = [self.launch.sizes["groups"], 2 * self.launch.sizes["channels"] + 1, n_partials]
        return self.scratch(TensorInfo.dense(shape, torch.float32))

    def _add(self, function: Any, n_tiles: int, names: Sequence[str | None], **scalars: Any) -> None:
        self.add(function, n_tiles, names, **{**self._arguments, **scalars})
