"""From a kernel's defaults and a tuning table to the configs that pruners choose among."""

from collections.abc import Sequence
from dataclasses import replace

from kernport.records import Config, Launch


def candidate_configs(launch: Launch, tabled: Sequence[Config]) -> list[Config]:
    """The table's configs, completed from the kernel's first default; with no table, its defaults."""
    defaults = launch.kernel.schedule.configs(launch)
    if not tabled:
        return list(defaults)
    return [replace(config, meta={**defaults[0].meta, **config.meta}) for config in tabled]
