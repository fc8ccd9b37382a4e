"""The warp heuristic, the pruner and the table. They are rules, so no call waits for a search."""

from collections.abc import Sequence
from dataclasses import replace

from kernport import Config, Launch, ceil_div, clamp_to_power_of_two, next_power_of_two

MAX_REGISTERS_PER_THREAD = 255
# The rest of a thread's registers go to addresses, masks and temporaries.
HELD_SHARE = 0.75

# All of an SM for one program: the rows that wait for their second pass then fit in L2 together.
_ONE_PROGRAM_PER_SM = Config(meta={"CACHE_HINTS": True}, num_warps=32, options={"maxnreg": 64})
TABLE = {
    f"{op}{stage}_looped": [_ONE_PROGRAM_PER_SM]
    for op in ("log_softmax", "softmax")
    for stage in ("", "_backward")
}


def choose_warps(launch: Launch, config: Config) -> int:
    """As few warps as keep memory busy: each further one adds shuffles and barriers to a reduction."""
    profile = launch.profile
    elements = launch.tile_elements(config)
    if _reduces_across_strides(launch):
        # A thread has a whole vector of rows to reduce, so it should have many elements of each.
        threads = launch.footprint(config).held // 256
    elif _is_vectorized(launch):
        threads = elements // (16 if elements <= 8192 else 32)
    else:
        # Triton lays scalar loads along the row, so more warps than this would cut short rows apart.
        threads = launch.tile(config)[-1] // 8
    return max(clamp_to_power_of_two(threads // profile.warp_size, 1, profile.max_warps), _fewest_warps(launch, config))


def prune(launch: Launch, configs: Sequence[Config]) -> list[Config]:
    """Keep the configs that fit registers and shared memory. If none does, shrink them until they do."""
    fitting = [config for config in configs if _fits(launch, config)]
    if not fitting:
        fitting = [shrunk for config in configs if (shrunk := _shrink(launch, config))]
    return list(dict.fromkeys(_with_legal_warps(launch, config) for config in fitting))


def _reduces_across_strides(launch: Launch) -> bool:
    return any(info and info.strides[-1] > 1 and 1 in info.strides for info in launch.tensors.values())


def _is_vectorized(launch: Launch) -> bool:
    """Triton uses 16-byte loads where it knows sizes and strides to be multiples of 16."""
    return all(
        info.aligned and info.strides[-1] == 1 and not any(n % 16 for n in (info.shape[-1], *info.strides[:-1]))
        for info in launch.tensors.values()
        if info
    )


def _fewest_warps(launch: Launch, config: Config) -> int:
    per_warp = int(HELD_SHARE * MAX_REGISTERS_PER_THREAD) * 4 * launch.profile.warp_size
    return min(next_power_of_two(ceil_div(launch.footprint(config).held, per_warp)), launch.profile.max_warps)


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
    warps = clamp_to_power_of_two(config.num_warps, _fewest_warps(launch, config), launch.profile.max_warps)
    return replace(config, num_warps=warps)
