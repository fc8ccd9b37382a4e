"""The host side of the sweep: its arguments, and the chain of launches that makes a call."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kernport.kernels.batch_norm.engine import FIRST_LAP, LONGEST_LAP, sweep
from kernport.kernels.batch_norm.finishing import merge_parts, sum_groups
from kernport.kernels.chains import Chain
from kernport.records import Bind, Config, Launch, Runner, TensorInfo
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, next_power_of_two

_AXES = "group", "channel", "row", "col"
_INPUTS = "x", "dy", "weight", "bias", "mean", "variance"
_RUNNING = "running_mean", "running_var"
_VECTOR = 8


def count_terms(launch: Launch) -> int:
    return launch.sizes["rows"] * launch.sizes["width"]


def wraps(launch: Launch) -> bool:
    """A GPU addresses each vector by itself, and a scratchpad is filled in rectangles."""
    return launch.memory_model.has_threads and launch.sizes["rows"] > 1


def longest_step(launch: Launch) -> int:
    return count_terms(launch) if wraps(launch) else launch.sizes["width"]


def count_steps(launch: Launch, block_n: int) -> int:
    return ceil_div(longest_step(launch), block_n) * (count_terms(launch) // longest_step(launch))


def count_tiles(launch: Launch, block_channels: int) -> int:
    return launch.sizes["groups"] * ceil_div(launch.sizes["channels"], block_channels)


def needs_totals(launch: Launch) -> bool:
    wants_sums = any(launch.tensors.get(name) for name in ("first", "second"))
    return not launch.scalars["GIVEN"] or (launch.kernel.backward and wants_sums)


def vectors(launch: Launch) -> dict[str, int]:
    """The most elements that divide every stride but those of 1, and the lengths of the axes with those."""
    strides, sizes = launch.scalars["strides"].values(), launch.sizes
    along_channels, along_cols = (any(steps[axis] == 1 for steps in strides) for axis in (1, 3))
    others = (step for steps in strides for axis, step in enumerate(steps) if step != 1 or axis % 2 == 0)
    vector = math.gcd(_VECTOR, sizes["channels"] * along_channels, sizes["width"] * along_cols, *others)
    return {
        "VECTOR": vector,
        "CHANNEL_VECTOR": vector if along_channels else 1,
        "COL_VECTOR": vector if along_cols else 1,
    }


def _reciprocal(launch: Launch, config: Config) -> int | None:
    """2^32 / width, where a product with that is exact, and single elements would each need a division."""
    width, last = launch.sizes["width"], count_terms(launch) + config.meta["BLOCK_N"]
    is_exact = width > 2 and last * width < 2**32 and not launch.needs_int64
    return ceil_div(2**32, width) if wraps(launch) and is_exact and vectors(launch)["VECTOR"] == 1 else None


def _arguments(launch: Launch, config: Config) -> dict[str, Any]:
    n_terms, sizes = count_terms(launch), launch.sizes
    arguments = {
        **launch.scalars,
        **vectors(launch),
        "n_groups": sizes["groups"],
        "n_channels": sizes["channels"],
        "n_rows": sizes["rows"] if sizes["rows"] > 1 else None,
        "reciprocal": _reciprocal(launch, config),
        "width": sizes["width"],
        "n_steps": count_steps(launch, config.meta["BLOCK_N"]),
        "bessel": n_terms / max(1, n_terms - 1),
        "MOMENTS": launch.scalars["CENTERS"] and not launch.kernel.backward,
        "AXIS": 0 if launch.scalars["interleaved"] else 1,
        "WRAPS": wraps(launch),
        "LONE": launch.memory_model.has_threads and config.meta["BLOCK_CHANNELS"] == 1,
        "DEPTH": min(config.meta["DEPTH"], config.meta["BLOCK_N"]),
        "STAGES": config.num_stages or 1,
    }
    for name in "x", "dy", "out":
        for axis, step in zip(_AXES, launch.scalars["strides"].get(name, (0, 0, 0, 0)), strict=True):
            arguments[f"{name}_{axis}"] = None if step == 1 and axis in _AXES[1::2] else step
    for name in _RUNNING:
        info = launch.tensors.get(name)
        arguments[f"{name}_stride"] = info.strides[0] if info else 1
    return arguments


class Sweeps(Chain):
    def __init__(self, launch: Launch, config: Config, bind: Bind) -> None:
        super().__init__(launch, config, bind)
        self._arguments = _arguments(launch, config)

    def fold(self, n_parts: int) -> str:
        """Leaves the totals in parts, and gives their name. With given statistics it writes as well."""
        parts = self._parts(n_parts)
        out = "out" if self.launch.scalars["GIVEN"] else None
        self._sweep([*_INPUTS, None, None, out, None, None, parts], n_parts, n_parts, FOLDS=True)
        return parts

    def merge(self, parts: str, n_parts: int) -> str:
        merged, (channels, lanes) = self._parts(1), self._small_tile(1024)
        self._add(
            merge_parts,
            count_tiles(self.launch, channels),
            [parts, merged],
            n_parts=n_parts,
            BLOCK_CHANNELS=channels,
            BLOCK_PARTS=lanes,
        )
        return merged

    def finish(
        self,
        n_shares: int = 1,
        parts: str | None = None,
        n_parts: int = 1,
        *,
        writes: bool = True,
        **flags: Any,
    ) -> Runner:
        """The sweep that leaves the call's results, and the runner of the whole chain."""
        names = [*_INPUTS, *_RUNNING, "out" if writes else None, "first", "second", parts]
        flags["FOLDS"] = parts is None and needs_totals(self.launch)
        backward, sizes = self.launch.kernel.backward, self.launch.sizes
        groups, channels = sizes["groups"], sizes["channels"]
        across = ("first", "second") if backward else _RUNNING
        if groups == 1 or not any(map(self.has, across)):
            self._sweep(names, n_shares, n_parts, **flags)
            return self.runner()
        # Each group leaves its own, and another launch adds them up.
        layout = TensorInfo.dense([groups, channels], torch.float32)
        each = {name: name for name in ("first", "second")}
        for name in each:
            if self.has(name) == backward:
                each[name] = self.scratch(layout)
        self._sweep(
            [None if n in _RUNNING else each.get(n or "", n) for n in names], n_shares, n_parts, **flags
        )
        block_channels, lanes = self._small_tile(128)
        self._add(
            sum_groups,
            ceil_div(channels, block_channels),
            [*each.values(), *_RUNNING, *(across if backward else (None, None))],
            BLOCK_CHANNELS=block_channels,
            BLOCK_GROUPS=lanes,
        )
        return self.runner()

    def _sweep(self, names: Sequence[str | None], n_shares: int, n_parts: int, **flags: Any) -> None:
        defaults: Mapping[str, Any] = {"ONE_STEP": False, "BLOCK_PARTS": 1}
        n_tiles = count_tiles(self.launch, self.config.meta["BLOCK_CHANNELS"]) * n_shares
        own_steps = ceil_div(self._arguments["n_steps"], n_shares)
        moments, long_laps = self._arguments["MOMENTS"], ceil_div(own_steps, LONGEST_LAP.value)
        flags["n_laps"] = 1 + (own_steps > FIRST_LAP.value) * long_laps if moments else long_laps
        # A scratchpad takes a step for each row, however short, so its plain sums too can grow long.
        flags["IN_LAPS"] = moments or (long_laps > 1 and not self.launch.memory_model.has_threads)
        self._add(sweep, n_tiles, names, n_shares=n_shares, n_parts=n_parts, **{**defaults, **flags})

    def _small_tile(self, most_lanes: int) -> tuple[int, int]:
        """Few channels, so that there are enough programs, and each has all its loads in flight at once."""
        elements = clamp_to_power_of_two(self.launch.tile_elements(self.config) // 2, 1, 4096)
        channels = min(8, next_power_of_two(self.launch.sizes["channels"]), elements)
        return channels, min(most_lanes, elements // channels)

    def _parts(self, n_parts: int) -> str:
        shape = [self.launch.sizes["groups"], 2 * self.launch.sizes["channels"] + 1, n_parts]
        return self.scratch(TensorInfo.dense(shape, torch.float32))

    def _add(self, function: Any, n_tiles: int, names: Sequence[str | None], **scalars: Any) -> None:
        self.add(function, n_tiles, names, **{**self._arguments, **scalars})
