"""The schedules: `given` and `tiled` read the input once, and `looped` and `split` twice."""

from collections.abc import Mapping

from kernport.kernels.batch_norm.launches import (
    NormChain,
    channel_size,
    count_steps,
    count_tiles,
    longest_step,
    needs_reduction,
    vectors,
    wraps,
)
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule
from kernport.tuning import ConfigKey, powers_of_two
from kernport.tuning.sizes import clamp_to_power_of_two, next_power_of_two

_LINE_BYTES = 128
_SECTOR_BYTES = 32
# Up to this size, one more launch costs more than the idle cores do.
_SMALL_TILE_BYTES = 128 * 1024
_MAX_INLINE_PARTIALS = 128
_FEW_THREADS = 128
_BYTES_PER_WARP = 4 * 1024


def _itemsize(launch: Launch) -> int:
    return launch.tensor("x").dtype.itemsize


def _reads(launch: Launch) -> int:
    return 1 + launch.kernel.backward


def _channels_per_run(launch: Launch, run_bytes: int) -> int:
    """The channels per tile that make every tensor's contiguous runs `run_bytes` long."""
    if not any(0 < steps[1] < steps[3] for steps in launch.scalars["strides"].values()):
        return 1
    return min(run_bytes // _itemsize(launch), next_power_of_two(launch.sizes["channels"]))


def _fills_device(launch: Launch, block_channels: int) -> bool:
    return 4 * count_tiles(launch, block_channels) >= 3 * launch.profile.cores


def _per_thread(launch: Launch) -> int:
    """Elements per thread: four vectors in flight, or sixteen scalar loads, which each need an address."""
    vector = min(vectors(launch)["VECTOR"], 16 // _itemsize(launch))
    return max(16, 4 * vector) // _reads(launch)


def _config(launch: Launch, channels: int, block_n: int, per_thread: int, **meta: int) -> Config:
    profile = launch.profile
    threads = clamp_to_power_of_two(channels * block_n // per_thread, profile.warp_size, profile.max_threads)
    vector = min(vectors(launch)["VECTOR"], 16 // _itemsize(launch))
    # A thread holds several slices of a tile only where the threads span all of its channels.
    has_slices = launch.memory_model.has_threads and (channels == 1 or launch.scalars["interleaved"])
    depth = clamp_to_power_of_two(channels * block_n // (threads * vector), 1, block_n) if has_slices else 1
    keys = {"BLOCK_CHANNELS": channels, "BLOCK_N": block_n, "DEPTH": depth, "PROGRAMS_PER_CORE": 0}
    keys["CACHE_HINTS"] = launch.memory_model.has_threads
    return Config(
        meta=keys | meta, num_warps=threads // profile.warp_size if launch.memory_model.has_threads else None
    )


class _NormSchedule(Schedule):
    config_keys = powers_of_two("BLOCK_CHANNELS", "BLOCK_N", "DEPTH")

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        axes = {"BLOCK_N": longest_step(launch), "BLOCK_CHANNELS": self.max_channels(launch)}
        return dict(reversed(axes.items())) if launch.scalars["interleaved"] else axes

    def max_channels(self, launch: Launch) -> int:
        channels = launch.sizes["channels"]
        return min(
            channels,
            max(_channels_per_run(launch, _SECTOR_BYTES), count_tiles(launch, 1) // launch.profile.cores),
        )

    def inner_axis(self, launch: Launch) -> str | None:
        return "BLOCK_CHANNELS" if launch.scalars["interleaved"] else "BLOCK_N"

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        tile = config.meta["BLOCK_CHANNELS"], config.meta["BLOCK_N"]
        return tile[::-1] if launch.scalars["interleaved"] else tile

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        elements, read = launch.tile_elements(config), _reads(launch) * _itemsize(launch)
        if launch.memory_model.has_threads:
            return Footprint(held=4 * _reads(launch) * elements, loaded=read * elements)
        return Footprint(
            held=12 * elements, temporary=20 * elements, loaded=(read + _itemsize(launch)) * elements
        )

    def config_for(self, launch: Launch, warps: int, run: int, **meta: int) -> Config:
        """A config whose tile keeps `warps` warps busy, and has at least `run` channels."""
        per_thread = _per_thread(launch)
        one = Config(meta={"BLOCK_CHANNELS": 1, "BLOCK_N": 1})
        room = launch.profile.budget_bytes // launch.on_chip_bytes(one)
        elements = clamp_to_power_of_two(room, 1, 32 * warps * per_thread)
        block_n = min(max(1, elements // run), next_power_of_two(longest_step(launch)))
        channels = min(elements // block_n, next_power_of_two(launch.sizes["channels"]))
        return _config(launch, channels, block_n, per_thread, **meta)


class Given(_NormSchedule):
    """Elementwise: with no reduction, each step is its own program."""

    def cannot(self, launch: Launch) -> str | None:
        return "it needs a reduction over each channel" if needs_reduction(launch) else None

    def max_channels(self, launch: Launch) -> int:
        return launch.sizes["channels"]

    def configs(self, launch: Launch) -> list[Config]:
        return [self.config_for(launch, 4, _channels_per_run(launch, _LINE_BYTES))]

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        return NormChain(launch, config, bind).finish(
            count_steps(launch, config.meta["BLOCK_N"]), ONE_STEP=True
        )


class Tiled(_NormSchedule):
    """One pass: a tile holds whole channels, so each byte is read once."""

    def cannot(self, launch: Launch) -> str | None:
        if longest_step(launch) < channel_size(launch):
            return "a channel's elements lie in several rows"
        config = self.configs(launch)[0]
        limit = launch.profile.max_threads * _per_thread(launch) if launch.memory_model.has_threads else 0
        if not launch.fits_on_chip(config) or 0 < limit < launch.tile_elements(config):
            return "a tile cannot hold all of its channels' elements"
        is_large = wraps(launch) and launch.tile_elements(config) > _FEW_THREADS * _per_thread(launch)
        if is_large and count_tiles(launch, config.meta["BLOCK_CHANNELS"]) >= 2 * launch.profile.cores:
            return "several small programs a core hide one another's waits, and read again from the cache"
        return None

    def configs(self, launch: Launch) -> list[Config]:
        block_n, per_thread = next_power_of_two(channel_size(launch)), _per_thread(launch)
        filling = min(2048 // block_n, next_power_of_two(self.max_channels(launch)))
        return [_config(launch, max(_channels_per_run(launch, _SECTOR_BYTES), filling), block_n, per_thread)]

    def cannot_use(self, launch: Launch, config: Config) -> str | None:
        elements = channel_size(launch)
        return (
            f"BLOCK_N must cover a channel's {elements} elements"
            if config.meta["BLOCK_N"] < elements
            else None
        )

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK_CHANNELS": self.max_channels(launch)}

    def inner_axis(self, launch: Launch) -> str | None:
        return "BLOCK_CHANNELS" if launch.scalars["interleaved"] else None

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        return NormChain(launch, config, bind).finish(ONE_STEP=True)


class Looped(_NormSchedule):
    """Two passes in one program. The second reads from the cache, as far as the channels fit there."""

    def cannot(self, launch: Launch) -> str | None:
        run = _channels_per_run(launch, _SECTOR_BYTES)
        is_small = run * channel_size(launch) * _itemsize(launch) <= _SMALL_TILE_BYTES
        if not is_small and not _fills_device(launch, _channels_per_run(launch, _LINE_BYTES // 2)):
            return "there are too few channels to fill the device"
        return None

    def configs(self, launch: Launch) -> list[Config]:
        runs = (_channels_per_run(launch, size) for size in (_LINE_BYTES, _LINE_BYTES // 2))
        run = next(
            (run for run in runs if _fills_device(launch, run)), _channels_per_run(launch, _SECTOR_BYTES)
        )
        # Long channels get large programs: occupancy drops, and the cache holds more of each.
        warps = run * channel_size(launch) * _reads(launch) * _itemsize(launch) // _BYTES_PER_WARP
        # But merging many channels' moments across warps soon costs more than that saves.
        limit = 16 if run > 1 and not launch.kernel.backward else 32
        return [self.config_for(launch, clamp_to_power_of_two(warps, 4, limit), run)]

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        return NormChain(launch, config, bind).finish()


class Split(_NormSchedule):
    """A split reduction stores partials, and a second launch normalizes back to front. Accepts any call."""

    config_keys = _NormSchedule.config_keys | {"PARTS_PER_CORE": ConfigKey()}

    def max_channels(self, launch: Launch) -> int:
        return launch.sizes["channels"]

    def configs(self, launch: Launch) -> list[Config]:
        per_core = 4 if launch.memory_model.has_threads else 1
        return [self.config_for(launch, 4, _channels_per_run(launch, _LINE_BYTES), PARTS_PER_CORE=per_core)]

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        channels, chain = config.meta["BLOCK_CHANNELS"], NormChain(launch, config, bind)
        n_steps = count_steps(launch, config.meta["BLOCK_N"])
        programs = config.meta["PARTS_PER_CORE"] * launch.profile.cores
        n_partials = max(1, min(n_steps, programs // count_tiles(launch, channels)))
        partials, lanes = chain.reduce(n_partials), _MAX_INLINE_PARTIALS if channels == 1 else 1
        if n_partials > lanes:
            partials, n_partials, lanes = chain.merge(partials, n_partials), 1, 1
        if launch.scalars["GIVEN"] or not launch.tensors["out"]:
            return chain.finish(1, partials, n_partials, writes=False, BLOCK_PARTIALS=lanes)
        return chain.finish(n_steps, partials, n_partials, ONE_STEP=True, BLOCK_PARTIALS=lanes)
