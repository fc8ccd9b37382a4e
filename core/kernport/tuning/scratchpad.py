"""The pruner for scratchpad devices, where the largest tile that fits is best."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from kernport.records import Config, Launch
from kernport.tuning.sizes import clamp_to_power_of_two, next_power_of_two

# A compiler that also materializes pointers and masks needs up to four times the estimate.
_FALLBACKS = 3


def fill_scratchpad(
    launch: Launch,
    configs: Sequence[Config],
    made_legal: Callable[[Launch, Config], Config],
    *,
    alignment_bytes: int,
    fits: Callable[[Launch, Config], bool] = Launch.fits_on_chip,
) -> list[Config]:
    """Each config grown to fill the scratchpad; then, in case the compiler rejects those, smaller ones.

    `made_legal` gives a config the vendor's warps, stages and options. The result is empty only if even the
    smallest tile does not fit.
    """
    defaults, inner = launch.kernel.schedule.configs(launch), launch.inner_axis
    least = dict.fromkeys(launch.tile_axes, launch.least_tile)
    floors = least | (
        {inner: max(launch.least_tile, launch.elements_in(alignment_bytes))} if inner in least else {}
    )

    def all_fitted(candidates: Sequence[Config]) -> list[Config]:
        complete = [replace(config, meta={**defaults[0].meta, **config.meta}) for config in candidates]
        legal = [made_legal(launch, _clamped(launch, config, floors)) for config in complete]
        found = (
            next(filter(partial(fits, launch), _relaxations(config, floors, least)), None) for config in legal
        )
        return [config for config in found if config]

    def grown(config: Config) -> Config:
        for axis, extent in launch.tile_axes.items():
            while config.meta[axis] < extent and fits(launch, doubled := _scaled(config, axis, 2)):
                config = doubled
        return config

    fitted = all_fitted(configs) or all_fitted(defaults)
    largest = list(map(grown, fitted))
    smaller = _smaller(largest[0], floors) if largest else ()
    fallbacks = islice(filter(partial(fits, launch), smaller), _FALLBACKS)
    return list(dict.fromkeys([*largest, *fallbacks, *fitted]))


def _clamped(launch: Launch, config: Config, floors: Mapping[str, int]) -> Config:
    """Powers of two, aligned and within their extents."""
    return config.with_meta(
        **{
            axis: clamp_to_power_of_two(config.meta[axis], floors[axis], next_power_of_two(extent))
            for axis, extent in launch.tile_axes.items()
        }
    )


def _relaxations(config: Config, floors: Mapping[str, int], least: Mapping[str, int]) -> Iterator[Config]:
    """Ever cheaper configs: give up tile size first, then pipelining, and alignment last."""
    unpipelined = replace(config, num_stages=1)
    for start, limits in (config, floors), (unpipelined, floors), (unpipelined, least):
        yield start
        yield from _halvings(start, limits)


def _smaller(config: Config, floors: Mapping[str, int]) -> Iterator[Config]:
    smallest = config
    for smallest in _halvings(config, floors):
        yield smallest
    yield replace(smallest, num_stages=1)


def _halvings(config: Config, floors: Mapping[str, int]) -> Iterator[Config]:
    """Ever smaller tiles. The axis that is best grown first is the last to shrink."""
    for axis in reversed(list(floors)):
        while config.meta[axis] > floors[axis]:
            config = _scaled(config, axis, 1 / 2)
            yield config


def _scaled(config: Config, axis: str, factor: float) -> Config:
    return config.with_meta(**{axis: int(config.meta[axis] * factor)})
