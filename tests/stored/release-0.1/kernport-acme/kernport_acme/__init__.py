"""A Kernport backend for acme."""

from pathlib import Path

import torch

import kernport
from kernport import Backend, Config, DeviceProfile, Kernel, Launch
from kernport.tuning import keep_or_shrink, load_table

EXAMPLE = DeviceProfile(
    name="acme-example", device_type="privateuseone",
    cores=4, warp_size=32, max_threads=512, on_chip_bytes=256 * 1024,
)  # fmt: skip
TABLE = load_table(Path(__file__).parent / "tables" / "acme.yaml")
SOFTMAX = Kernel(name="softmax_whole_rows", op="softmax", code="kernport_acme.softmax:WholeRows")


@kernport.hookimpl
def kernport_backend() -> Backend:
    return Backend(name="acme", api_version=1, evidence="simulated")


@kernport.hookimpl
def kernport_match_device(device: torch.device) -> DeviceProfile | None:
    """The example is no real device. Give a profile here where `device` is your hardware."""
    return None


@kernport.hookimpl
def kernport_known_devices() -> dict[str, DeviceProfile]:
    return {EXAMPLE.name: EXAMPLE}


@kernport.hookimpl
def kernport_kernels(profile: DeviceProfile) -> list[Kernel]:
    return [SOFTMAX, *kernport.portable_kernels()]


@kernport.hookimpl
def kernport_tuning_table(profile: DeviceProfile) -> dict[str, list[Config]]:
    return TABLE


@kernport.hookimpl
def kernport_prune_configs(launch: Launch, configs: list[Config]) -> list[Config]:
    return keep_or_shrink(launch, configs, Launch.fits_on_chip)


@kernport.hookimpl
def kernport_num_warps(launch: Launch, config: Config) -> int:
    """Give each lane about 16 elements, within the device's limit on threads."""
    wanted = launch.tile_elements(config) // (16 * launch.profile.warp_size)
    return kernport.clamp_to_power_of_two(wanted, 1, launch.profile.max_warps)
