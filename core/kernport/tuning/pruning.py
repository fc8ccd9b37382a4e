"""Building blocks for pruners."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from kernport.records import Config, Launch
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, next_power_of_two

_Fits = Callable[[Launch, Config], bool]


def keep_or_shrink(launch: Launch, configs: Sequence[Config], fits: _Fits) -> list[Config]:
    """The configs that fit. If none does, each shrunk until it does."""
    return [config for config in configs if fits(launch, config)] or [
        shrunk for config in configs if (shrunk := _shrunk(launch, config, fits))
    ]


def legal_warps(launch: Launch, config: Config, wanted: int, *, held_registers: int) -> int:
    """`wanted`, raised until a thread holds at most `held_registers` of the tile, up to the device limit."""
    bytes_per_warp = held_registers * 4 * launch.profile.warp_size
    min_warps = next_power_of_two(ceil_div(launch.footprint(config).held, bytes_per_warp))
    return clamp_to_power_of_two(max(wanted, min_warps), 1, launch.profile.max_warps)


def _shrunk(launch: Launch, config: Config, fits: _Fits) -> Config | None:
    """Drop pipeline stages first, then halve the longest tile axis. None if nothing fits."""
    while not fits(launch, config):
        longest = max(launch.tile_axes, key=config.meta.__getitem__, default=None)
        if config.num_stages and config.num_stages > 1:
            config = replace(config, num_stages=config.num_stages - 1)
        elif longest and config.meta[longest] > launch.least_tile:
            config = config.with_meta(**{longest: config.meta[longest] // 2})
        else:
            return None
    return config
