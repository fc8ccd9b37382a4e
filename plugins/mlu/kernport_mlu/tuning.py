"""The tables, and one NRAM pruner for every kernel. It knows a kernel only by its tile axes and footprint."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path

import torch

from kernport import Config, Launch, clamp_to_power_of_two, next_power_of_two
from kernport.tuning import load_layers
from kernport_mlu.devices import CORES_PER_CLUSTER

ONE_CORE = 1
"""As `num_warps`. The only other legal count takes a whole cluster."""

ALIGNMENT_BYTES = 256
# Should the compiler keep pointers and masks as tiles too, it needs up to four times the estimate.
_FALLBACKS = 3


@cache
def table(arch: str) -> Mapping[str, Sequence[Config]]:
    return load_layers(Path(__file__).parent / "tables", arch, "mlu")


def aligned_extent(launch: Launch) -> int:
    """The fewest elements that make 256 bytes in each of the call's tensors."""
    return ALIGNMENT_BYTES // min(dtype.itemsize for dtype in launch.dtypes)


def prune(launch: Launch, configs: Sequence[Config]) -> list[Config]:
    """Each config grown to fill NRAM; then, in case the compiler rejects those, smaller ones.

    The result is empty only if even a tile of one element is over budget.
    """
    defaults = launch.kernel.schedule.configs(launch)
    fitted = _all_fitted(launch, configs, defaults[0]) or _all_fitted(launch, defaults, defaults[0])
    grown = [_grown(launch, config) for config in fitted]
    fallbacks = islice(_smaller(launch, grown[0]), _FALLBACKS) if grown else ()
    return list(dict.fromkeys([*grown, *fallbacks, *fitted]))


def _all_fitted(launch: Launch, configs: Sequence[Config], default: Config) -> list[Config]:
    legal = [_made_legal(launch, replace(config, meta={**default.meta, **config.meta})) for config in configs]
    return [fitted for config in legal if (fitted := _fitted(launch, config))]


def _made_legal(launch: Launch, config: Config) -> Config:
    """Power-of-two tiles within their extents, warps as the compiler would round them, and known options."""
    floors = _floors(launch)
    config = config.with_meta(
        **{
            axis: clamp_to_power_of_two(config.meta[axis], floors[axis], next_power_of_two(extent))
            for axis, extent in launch.tile_axes.items()
        }
    )
    wide = {"enable_soft_i64": True} if launch.needs_int64 or torch.int64 in launch.dtypes else {}
    known = launch.profile.launch_options
    options = {key: value for key, value in {**config.options, **wide}.items() if key in known}
    has_loop = launch.footprint(config).loaded > 0
    return replace(
        config,
        num_warps=CORES_PER_CLUSTER if (config.num_warps or 0) >= CORES_PER_CLUSTER else ONE_CORE,
        num_stages=(config.num_stages or 1) if has_loop else 1,
        options=options,
    )


def _fitted(launch: Launch, config: Config) -> Config | None:
    """Give up tile size first, then the pipeline, and the alignment last."""
    unpipelined = replace(config, num_stages=1)
    aligned, any_size = _floors(launch), dict.fromkeys(launch.tile_axes, 1)
    for start, floors in (config, aligned), (unpipelined, aligned), (unpipelined, any_size):
        for smaller in (start, *_halvings(start, floors)):
            if launch.fits_on_chip(smaller):
                return smaller
    return None


def _grown(launch: Launch, config: Config) -> Config:
    for axis, extent in launch.tile_axes.items():
        while config.meta[axis] < extent and launch.fits_on_chip(doubled := _scaled(config, axis, 2)):
            config = doubled
    return config


def _smaller(launch: Launch, config: Config) -> Iterator[Config]:
    smallest = config
    for smallest in _halvings(config, _floors(launch)):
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


def _floors(launch: Launch) -> dict[str, int]:
    inner = launch.inner_axis
    return {axis: aligned_extent(launch) if axis == inner else 1 for axis in launch.tile_axes}
