"""The warp heuristic, the pruner and the table. They are rules, so no call waits for a search."""

from collections.abc import Sequence
from dataclasses import replace

from kernport import Config, Launch, ceil_div, clamp_to_power_of_two, next_power_of_two

MAX_REGISTERS_PER_THREAD = 255
# The rest of a thread's registers go to addresses, masks and temporaries.
HELD_SHARE = 0.75

# All of an SM for one program: the rows that wait for their second pass then fit in L2 together.
_ONE_PROGRAM_PER_SM = Config(meta={"CACHE_HINTS": True}, num_warps=32, options={"maxnreg": 64})
_SWEEP_CONFIGS = {"looped": _ONE_PROGRAM_PER_SM, "split": Config(meta={"PARTS_IN_OUTPUT": True}, num_warps=8)}
TABLE = {
    f"{op}{stage}_{schedule}": [config]
    for op in ("log_softmax", "softmax")
    for stage in ("", "_backward")
    for schedule, config in _SWEEP_CONFIGS.items()
}


def choose_warps(launch: Launch, config: Config) -> int:
    """As few warps as keep memory busy: each further one adds shuffles and barriers to a reduction."""
    if _reduces_across_strides(launch):
        # A thread has a whole vector of rows to reduce, so it should hold much of each: 64 registers' worth.
        threads = launch.footprint(config).held // 256
    else:
        elements = launch.tile_elements(config)
        threads = elements // (16 if elements <= 8192 else 32)
    return _legal_warps(launch, config, threads // launch.profile.warp_size)


def prune(launch: Launch, configs: Sequence[Config]) -> list[Config]:
    """Keep the configs that fit registers and shared memory. If none does, shrink them until they do."""
    fitting = [config for config in configs if _fits(launch, config)]
    if not fitting:
        fitting = [shrunk for config in configs if (shrunk := _shrink(launch, config))]
    fitting = [*(pipelined for config in fitting if (pipelined := _pipelined(launch, config))), *fitting]
    return list(dict.fromkeys(_with_legal_warps(launch, config) for config in fitting))


def _reduces_across_strides(launch: Launch) -> bool:
    return any(info and info.strides[-1] > 1 and 1 in info.strides for info in launch.tensors.values())


def _pipelined(launch: Launch, config: Config) -> Config | None:
    """A tile that fills an SM has no neighbour to hide its reductions, so it prefetches the next tiles."""
    profile = launch.profile
    can_loop = config.meta.get("PROGRAMS_PER_CORE") == 0 and config.num_stages is None
    fills_sm = launch.footprint(config).held >= profile.register_bytes // 2
    # Asynchronous copies lose to plain loads where the tile's runs straddle sectors.
    aligned = all(info.aligned and info.strides[-1] % 32 == 0 for info in launch.tensors.values() if info)
    if not (profile.arch == "sm_90" and can_loop and fills_sm and aligned):
        return None
    pipelined = replace(
        config.with_meta(PROGRAMS_PER_CORE=1), num_stages=3, num_warps=_legal_warps(launch, config, 1)
    )
    return pipelined if _fits(launch, pipelined) else None


def _legal_warps(launch: Launch, config: Config, wanted: int) -> int:
    """No more than a block takes, and enough that each thread's share fits its registers."""
    profile = launch.profile
    bytes_per_warp = int(HELD_SHARE * MAX_REGISTERS_PER_THREAD) * 4 * profile.warp_size
    fewest = next_power_of_two(ceil_div(launch.footprint(config).held, bytes_per_warp))
    return clamp_to_power_of_two(max(wanted, fewest), 1, profile.max_warps)


def _fits(launch: Launch, config: Config) -> bool:
    profile = launch.profile
    return (
        launch.footprint(config).held <= HELD_SHARE * profile.register_bytes
        and launch.pipeline_bytes(config) <= profile.shared_bytes
        and launch.on_chip_bytes(config) <= profile.on_chip_bytes
    )


def _shrink(launch: Launch, config: Config) -> Config | None:
    """Drop pipeline stages first, then halve the longest tile axis."""
    while not _fits(launch, config):
        longest = max(launch.tile_axes, key=config.meta.__getitem__, default=None)
        if config.num_stages and config.num_stages > 1:
            config = replace(config, num_stages=config.num_stages - 1)
        elif longest and config.meta[longest] > 1:
            config = config.with_meta(**{longest: config.meta[longest] // 2})
        else:
            return None
    return config


def _with_legal_warps(launch: Launch, config: Config) -> Config:
    if config.num_warps is None:
        return config
    return replace(config, num_warps=_legal_warps(launch, config, config.num_warps))
