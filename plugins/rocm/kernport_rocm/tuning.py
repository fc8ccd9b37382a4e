"""The warp heuristic, the pruner and the tables. They are rules, so no call waits for a search."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from kernport import Config, DeviceProfile, Launch, ceil_div
from kernport.tuning import keep_or_shrink, legal_warps, load_layers
from kernport_rocm.devices import SIMDS_PER_CU

# The fraction of the VGPRs for what is live across a reduction, without and with its temporaries.
# Beyond these, LLVM spills.
_HELD_SHARE = 0.5
_TILE_SHARE = 0.75
_MAX_VGPRS_PER_LANE = 256
_ELEMENTS_PER_LANE = 16
_MFMA_OPTIONS = ("matrix_instr_nonkdim", "kpack")

_legal_warps = partial(legal_warps, held_registers=int(_HELD_SHARE * _MAX_VGPRS_PER_LANE))


@cache
def table(arch: str) -> Mapping[str, Sequence[Config]]:
    return load_layers(Path(__file__).parent / "tables", arch, "rocm")


def choose_warps(launch: Launch, config: Config) -> int:
    """Two 16-byte loads per lane, within a workgroup: 16 waves of 64 lanes, or 32 of 32."""
    wanted = launch.tile_elements(config) // (_ELEMENTS_PER_LANE * launch.profile.warp_size)
    return _legal_warps(launch, config, wanted)


def prune(launch: Launch, configs: Sequence[Config]) -> list[Config]:
    """Keep the configs that fit VGPRs and LDS, or else shrink them, with only the options that apply."""
    # AMD advises two pipeline stages for a GEMM, and none elsewhere.
    stages = 2 if launch.kernel.uses_dot else 1
    staged = [replace(config, num_stages=config.num_stages or stages) for config in configs]
    fitting = keep_or_shrink(launch, staged, fits)
    return list(dict.fromkeys(_legalize(launch, config) for config in fitting))


def fits(launch: Launch, config: Config) -> bool:
    profile, footprint = launch.profile, launch.footprint(config)
    return (
        footprint.held <= _HELD_SHARE * profile.register_bytes
        and footprint.held + footprint.temporary <= _TILE_SHARE * profile.register_bytes
        and launch.pipeline_bytes(config) <= profile.shared_bytes
        and launch.fits_on_chip(config)
    )


def _legalize(launch: Launch, config: Config) -> Config:
    if config.num_warps is not None:
        config = replace(config, num_warps=_legal_warps(launch, config, config.num_warps))
    options = {key: value for key, value in config.options.items() if _applies(launch, config, key)}
    return replace(config, options=options)


def _applies(launch: Launch, config: Config, option: str) -> bool:
    if option not in launch.profile.launch_options:
        return False
    if option in _MFMA_OPTIONS:
        return launch.kernel.uses_dot
    return option != "waves_per_eu" or _allows_occupancy(launch, config, config.options[option])


def _allows_occupancy(launch: Launch, config: Config, waves_per_simd: int) -> bool:
    """`waves_per_eu` fixes the occupancy: it must admit one workgroup, and leave the tile its VGPRs."""
    warps = config.num_warps or choose_warps(launch, config)
    if not ceil_div(warps, SIMDS_PER_CU) <= waves_per_simd <= _max_waves_per_simd(launch.profile):
        return False
    held_by_cu = launch.footprint(config).held * waves_per_simd * SIMDS_PER_CU / warps
    return held_by_cu <= _HELD_SHARE * launch.profile.register_bytes


def _max_waves_per_simd(profile: DeviceProfile) -> int:
    return 8 if profile.warp_size == 64 else 16
