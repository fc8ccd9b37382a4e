"""One call to a decorated kernel, as pruners and heuristics see any kernel's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from kernport.decorator.declaration import NOT_GIVEN, Declaration, GridRule
from kernport.records import (
    Bind,
    Config,
    DeviceProfile,
    Footprint,
    Kernel,
    Launch,
    Runner,
    Schedule,
    TensorInfo,
)
from kernport.records.config import ConfigKey
from kernport.records.tensor import ALIGNMENT_BYTES
from kernport.tuning.sizes import next_power_of_two

_TILE_ELEMENTS = 2048


class CallSchedule(Schedule):
    def __init__(self, declaration: Declaration, grid: GridRule, arguments: Mapping[str, Any]) -> None:
        self.declaration, self._grid = declaration, grid
        self.given = {name: value for name, value in arguments.items() if value is not NOT_GIVEN}
        """With `num_warps` and `num_stages`, if the caller named them."""
        self._extents = {
            axis: next_power_of_two(self.given[extent])
            for axis, extent in declaration.axes.items()
            if axis not in self.given
        }
        self._axes_by_cores: dict[int, Mapping[str, int]] = {}
        self.config_keys = dict.fromkeys(declaration.tile, ConfigKey())

    def launch_on(self, profile: DeviceProfile) -> Launch:
        declaration, given = self.declaration, self.given
        return Launch(
            kernel=_CallKernel(
                name=declaration.name, op=declaration.name, code="", uses_dot=declaration.uses_dot, call=self
            ),
            profile=profile,
            sizes={extent: next_power_of_two(given[extent]) for extent in declaration.axes.values()},
            tensors={
                name: _rough_info(value) for name, value in given.items() if isinstance(value, torch.Tensor)
            },
            scalars={name: given[name] for name in declaration.constants if name in given},
        )

    def default_configs(self) -> list[Config]:
        """Axes that no config sizes fill a usual tile, from the one along memory outwards."""
        counts = {name: self.given[name] for name in ("num_warps", "num_stages") if name in self.given}
        configs = []
        for config in self.declaration.configs or [Config()]:
            meta = dict(config.meta)
            for axis in reversed(self.declaration.tile):
                if axis in self._extents and axis not in meta:
                    taken = math.prod({**meta, **self.given}.get(name, 1) for name in self.declaration.tile)
                    meta[axis] = min(self._extents[axis], next_power_of_two(_TILE_ELEMENTS // taken))
            configs.append(replace(config, meta=meta, **counts))
        return configs

    def arguments(self, config: Config) -> dict[str, Any]:
        """The kernel's, in order."""
        values = {**config.meta, **self.given, **config.launch_options}
        if missing := [name for name in self.declaration.defaults if name not in values]:
            raise TypeError(f"{self.declaration.name}() got no value for {', '.join(missing)}")
        return {name: values[name] for name in self.declaration.defaults}

    def grid(self, config: Config) -> Sequence[int]:
        return self._grid(self.arguments(config)) if callable(self._grid) else self._grid

    def release(self) -> None:
        """The plan outlives the call, and must not keep its tensors, or a grid function that holds them."""
        self.given = {
            name: value for name, value in self.given.items() if not isinstance(value, torch.Tensor)
        }
        self._grid = ()

    def configs(self, launch: Launch) -> list[Config]:
        profile, configs = launch.profile, self.default_configs()
        if self.declaration.loops:
            configs = [config.with_meta(PROGRAMS_PER_CORE=launch.memory_model.grid_cap) for config in configs]
        return [
            replace(config, options={k: v for k, v in config.options.items() if k in profile.launch_options})
            for config in configs
        ]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        cores = launch.profile.cores
        if cores not in self._axes_by_cores:
            axes = [axis for axis in reversed(self.declaration.tile) if axis in self._extents]
            self._axes_by_cores[cores] = {axis: self._busy_extent(axis, cores) for axis in axes}
        return self._axes_by_cores[cores]

    def inner_axis(self, launch: Launch) -> str | None:
        return next((axis for axis in self.declaration.tile[-1:] if axis in self._extents), None)

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        given = self.given
        return tuple((given if name in given else config.meta)[name] for name in self.declaration.tile) or (
            1,
        )

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        elements, declared = launch.tile_elements(config), self.declaration.live_tiles
        # A GPU computes one element after the other, so only what it holds takes whole tiles.
        live = declared or (2 if launch.memory_model.has_threads else len(launch.tensors) + 1)
        held = max(1, live // 2)
        # A matmul's operands are not this tile, so only the compiler knows what its pipeline takes.
        moved = 0 if self.declaration.uses_dot else sum(dtype.itemsize for dtype in launch.dtypes)
        return Footprint(
            held=4 * held * elements, temporary=4 * (live - held) * elements, loaded=moved * elements
        )

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        raise TypeError(
            "a decorated kernel's scalars and grid change from call to call, so it cannot be bound"
        )

    def _busy_extent(self, axis: str, cores: int) -> int:
        """The longest that the axis can be while the grid has a program for each core, if it can have."""
        base = replace(self.default_configs()[0], num_warps=1, num_stages=1)

        def programs(size: int) -> int:
            return math.prod(self.grid(base.with_meta(**{axis: size})))

        size = self._extents[axis]
        while size > 1 and programs(size) < min(cores, programs(1)):
            size //= 2
        return size


@dataclass(frozen=True, kw_only=True)
class _CallKernel(Kernel):
    call: CallSchedule

    @cached_property
    def schedule(self) -> Schedule:
        return self.call


def _rough_info(tensor: torch.Tensor) -> TensorInfo:
    """Only what the plan's key has, so that the plan holds for every call that shares it."""
    elements = 2 ** tensor.untyped_storage().nbytes().bit_length() // tensor.element_size()
    aligned = tensor.data_ptr() % ALIGNMENT_BYTES == 0
    return TensorInfo(shape=(elements,), strides=(1,), dtype=tensor.dtype, aligned=aligned)
