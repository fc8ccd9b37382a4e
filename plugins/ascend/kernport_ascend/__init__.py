"""Kernport's backend for Huawei Ascend NPUs."""

from collections.abc import Mapping, Sequence

import torch

import kernport
from kernport import Backend, Config, DeviceProfile, Kernel, Launch, Runtime
from kernport_ascend import devices, tuning
from kernport_ascend.runtime import AscendRuntime

_OWN_KERNELS = kernport.kernel_family(
    ("log_softmax", "softmax"), core_share="kernport_ascend.softmaxes:CoreShare"
)


@kernport.hookimpl
def kernport_backend() -> Backend:
    return Backend(name="ascend", api_version=2, evidence="simulated", torch_package="torch_npu")


@kernport.hookimpl
def kernport_match_device(device: torch.device) -> DeviceProfile | None:
    return devices.read_profile(device) if device.type == "npu" else None


@kernport.hookimpl
def kernport_known_devices() -> Mapping[str, DeviceProfile]:
    return devices.KNOWN_DEVICES


@kernport.hookimpl
def kernport_runtime(profile: DeviceProfile) -> Runtime:
    return AscendRuntime(profile)


@kernport.hookimpl
def kernport_kernels(profile: DeviceProfile) -> Sequence[Kernel]:
    # `core_share` leaves `single_row` only long strided rows, which never fit once they are padded.
    portable = [k for k in kernport.portable_kernels() if not k.name.endswith("_single_row")]
    return [*_OWN_KERNELS, *portable]


@kernport.hookimpl
def kernport_tuning_table(profile: DeviceProfile) -> Mapping[str, Sequence[Config]]:
    return tuning.table(profile.arch)


@kernport.hookimpl
def kernport_prune_configs(launch: Launch, configs: Sequence[Config]) -> Sequence[Config]:
    return tuning.prune(launch, configs)


@kernport.hookimpl
def kernport_num_warps(launch: Launch, config: Config) -> int:
    return tuning.ONE_CORE
