"""For pruners: the way down from a config that is too large."""

from collections.abc import Callable
from dataclasses import replace

from kernport.records import Config, Launch


def shrink_to_fit(launch: Launch, config: Config, fits: Callable[[Launch, Config], bool]) -> Config | None:
    """Drop pipeline stages first, then halve the longest tile axis. None if even the least is too much."""
    while not fits(launch, config):
        longest = max(launch.tile_axes, key=config.meta.__getitem__, default=None)
        if config.num_stages and config.num_stages > 1:
            config = replace(config, num_stages=config.num_stages - 1)
        elif longest and config.meta[longest] > 1:
            config = config.with_meta(**{longest: config.meta[longest] // 2})
        else:
            return None
    return config
