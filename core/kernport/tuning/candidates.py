"""Builds candidate configs from a kernel's defaults and a tuning table."""

from dataclasses import replace

from kernport.records import Config, Launch


def neighbours(launch: Launch, config: Config) -> list[Config]:
    """Configs that differ in the warp count, or in one tile axis with or without scaling the warps."""
    config, warps = replace(config, source=""), config.num_warps or 1
    near = [replace(config, num_warps=count) for count in (warps // 4, warps // 2, 2 * warps, 4 * warps)]
    for axis, extent in launch.tile_axes.items():
        size = config.meta[axis]
        steps = [(size // 2, warps // 2)] * (size > launch.least_tile) + [(2 * size, 2 * warps)] * (
            size < extent
        )
        for resized, scaled_warps in steps:
            near += [replace(config.with_meta(**{axis: resized}), num_warps=n) for n in (warps, scaled_warps)]
    return [other for other in near if 1 <= (other.num_warps or 0) <= launch.profile.max_warps]


def completed(launch: Launch, config: Config, default: Config) -> Config:
    """A table's config, with the default's value for each key that it leaves out."""
    meta = {**default.meta, **config.meta}
    # `triton.Config` has no other place for a vendor's launch options, so tables put them among the META.
    options = {key: meta.pop(key) for key in launch.profile.launch_options if key in meta}
    return replace(config, meta=meta, options={**options, **config.options}, when={})
