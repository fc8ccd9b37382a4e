"""Checks that a config is valid for a call, whether it comes from a table, a pruner or the autotuner."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kernport.records import Config, Launch
from kernport.records.config import ConfigKey
from kernport.tuning.sizes import next_power_of_two

COUNTS = {"num_warps": ConfigKey(), "num_stages": ConfigKey(least=0, most=64)}

# Pruners may set it on any kernel, and 0 means one program per tile.
_SHARED_KEYS = {"PROGRAMS_PER_CORE": ConfigKey(least=0)}
_UNKNOWN = ConfigKey(kind=object, least=0)


class Validity:
    """For one call. A *fault* is a value that no call can use; a *mismatch* is one that this call cannot."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._schedule = launch, launch.kernel.schedule
        self.defaults = self._schedule.configs(launch)
        values: dict[str, list[Any]] = {}
        for config in self.defaults:
            for name, value in config.meta.items():
                values.setdefault(name, []).append(value)
        inferred = {name: _inferred(found) for name, found in values.items()}
        self._declared = {**_SHARED_KEYS, **self._schedule.config_keys}
        self.keys: Mapping[str, ConfigKey] = inferred | self._declared
        self._floors = {axis: min(launch.least_tile, *values.get(axis, [1])) for axis in launch.tile_axes}

    def fault(self, config: Config) -> str | None:
        faults = (self.keys.get(name, _UNKNOWN).fault(name, value) for name, value in config.meta.items())
        return next(filter(None, faults), None) or option_fault(config)

    def pruners_fault(self, config: Config) -> str | None:
        """A pruner may know that its vendor's kernel takes a 0, though the defaults do not show it."""
        certain = {
            name: v for name, v in config.meta.items() if name in self._declared or name in self._floors
        }
        return self.fault(replace(config, meta=certain, options={}))

    def unrounded(self, config: Config) -> str | None:
        """The fault of a value that must be a power of two, and that no pruner has rounded."""
        for name, value in config.meta.items():
            if self.keys.get(name, _UNKNOWN).power_of_two and value != next_power_of_two(int(value)):
                return f"{name} must be a power of two, not {value}"
        return None

    def mismatch(self, config: Config) -> str | None:
        return next(filter(None, self._mismatches(config)), None)

    def _mismatches(self, config: Config) -> Iterator[str | None]:
        yield self.unrounded(config)
        for axis, floor in self._floors.items():
            if config.meta.get(axis, floor) < floor:
                yield f"tl.dot needs a {axis} of at least {floor}"
        yield self._schedule.cannot_use(self._launch, config)


def option_fault(config: Config) -> str | None:
    """What is wrong with its warps, stages or launch options, for any kernel."""
    faults = (COUNTS.get(name, _UNKNOWN).fault(name, value) for name, value in config.launch_options.items())
    return next(filter(None, faults), None)


def _inferred(defaults: Sequence[Any]) -> ConfigKey:
    kinds = set(map(type, defaults))
    if kinds in ({bool}, {str}):
        return ConfigKey(kind=kinds.pop())
    if not kinds <= {int, float}:
        return ConfigKey(kind=object, least=-math.inf, most=math.inf)
    lowest, key = min(defaults), ConfigKey(kind=float if float in kinds else int)
    positive = sys.float_info.min if float in kinds else 1
    least = positive if lowest > 0 else 0 if lowest == 0 else -math.inf
    return replace(key, least=least, most=max(key.most, *defaults))
