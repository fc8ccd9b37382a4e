"""Kernport's backend for Cambricon MLUs."""

from collections.abc import Mapping, Sequence

import torch

import kernport
from kernport import Backend, Config, DeviceProfile, Kernel, Launch, Runtime
from kernport_mlu import devices, tuning
from kernport_mlu.runtime import MluRuntime

# These take every call between them, so an op that is named here needs no portable kernel.
_COMPLETE_KERNELS = kernport.kernel_family(
    ("log_softmax", "softmax"),
    inner_one_tile="kernport_mlu.softmaxes.whole_rows:InnerOneTile",
    non_inner_one_tile="kernport_mlu.softmaxes.whole_rows:NonInnerOneTile",
    inner_row_loop="kernport_mlu.softmaxes.whole_rows:InnerRowLoop",
    non_inner_row_loop="kernport_mlu.softmaxes.whole_rows:NonInnerRowLoop",
    partials="kernport_mlu.softmaxes.partials:Partials",
    inner_column_loop="kernport_mlu.softmaxes.column_loop:InnerColumnLoop",
    non_inner_column_loop="kernport_mlu.softmaxes.column_loop:NonInnerColumnLoop",
) + kernport.kernel_family(["cross_entropy"], column_loop="kernport_mlu.cross_entropy:ColumnLoop")
_NORM_KERNELS = kernport.kernel_family(
    ("add_rms_norm", "layer_norm", "rms_norm"), row_loop="kernport_mlu.norms:RowLoop"
)


@kernport.hookimpl
def kernport_backend() -> Backend:
    return Backend(name="mlu", api_version=2, evidence="simulated", torch_package="torch_mlu")


@kernport.hookimpl
def kernport_match_device(device: torch.device) -> DeviceProfile | None:
    return devices.read_profile(device) if device.type == "mlu" else None


@kernport.hookimpl
def kernport_known_devices() -> Mapping[str, DeviceProfile]:
    return devices.KNOWN_DEVICES


@kernport.hookimpl
def kernport_runtime(profile: DeviceProfile) -> Runtime:
    return MluRuntime(profile)


@kernport.hookimpl
def kernport_kernels(profile: DeviceProfile) -> Sequence[Kernel]:
    complete_ops = {kernel.op for kernel in _COMPLETE_KERNELS}
    # A row that is too wide for `row_loop` is too wide for the portable `tiled` as well.
    displaced = {kernel.name.replace("row_loop", "tiled") for kernel in _NORM_KERNELS}
    portable = [
        k for k in kernport.portable_kernels() if k.op not in complete_ops and k.name not in displaced
    ]
    return [*_COMPLETE_KERNELS, *_NORM_KERNELS, *portable]


@kernport.hookimpl
def kernport_tuning_table(profile: DeviceProfile) -> Mapping[str, Sequence[Config]]:
    return tuning.table(profile.arch)


@kernport.hookimpl
def kernport_prune_configs(launch: Launch, configs: Sequence[Config]) -> Sequence[Config]:
    return tuning.prune(launch, configs)


@kernport.hookimpl
def kernport_num_warps(launch: Launch, config: Config) -> int:
    return tuning.ONE_CORE
