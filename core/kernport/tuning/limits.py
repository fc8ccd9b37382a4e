"""A profile's limits, checked for every launch, on hardware and in simulation alike."""

import math

from kernport.errors import LaunchLimitError
from kernport.records import Config, DeviceProfile, Grid, Launch
from kernport.tuning.sizes import next_power_of_two


def check_config(launch: Launch, config: Config) -> None:
    profile = launch.profile
    warps = config.num_warps or 0
    if warps != next_power_of_two(warps):
        raise LaunchLimitError(f"num_warps={warps} is not a power of two")
    if warps > profile.max_warps:
        threads = warps * profile.warp_size
        raise LaunchLimitError(f"{threads} threads are over {profile.name}'s limit of {profile.max_threads}")
    if not launch.fits_on_chip(config):
        needed = launch.on_chip_bytes(config)
        raise LaunchLimitError(
            f"{needed} on-chip bytes are over {profile.name}'s limit of {profile.budget_bytes}"
        )
    if illegal := sorted(config.options.keys() - set(profile.launch_options)):
        raise LaunchLimitError(f"{profile.name} has no launch option {', '.join(illegal)}")


def check_grid(profile: DeviceProfile, grid: Grid) -> None:
    if len(grid) > 3 or any(size > limit for size, limit in zip(grid, profile.max_grid, strict=False)):
        raise LaunchLimitError(f"the grid {grid} is over {profile.name}'s limit of {profile.max_grid}")
    if profile.max_programs and math.prod(grid) > profile.max_programs:
        raise LaunchLimitError(
            f"the grid {grid} is over {profile.name}'s limit of {profile.max_programs} programs"
        )
