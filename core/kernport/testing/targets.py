"""Where a backend is checked, and which kernels it answers for there."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from kernport.backends import discovery
from kernport.backends.op_names import name_of
from kernport.backends.ownership import Ownership, find_ownership
from kernport.backends.scope import current_scope, scoped, simulate, strict
from kernport.records import Kernel
from kernport.registry import BackendInfo, list_backends, use_backend
from kernport.testing.bare import bare_device

# On such a chip the samples have many rows and overflow the cache, so they reach the large tensors' kernels.
SMALL_CHIP: Mapping[str, Any] = {"cores": 4, "cache_bytes": 0}
_TUNING_HOOKS = ("kernport_prune_configs", "kernport_num_warps")


@dataclass(frozen=True, kw_only=True)
class Target:
    """On `device`. If that is the CPU or a `bare_device`, it stands for the known device `simulated`."""

    backend: str
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    simulated: str | None = None
    limits: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_simulated_bare(self) -> bool:
        return bool(self.simulated) and self.device.type != "cpu"

    def __str__(self) -> str:
        how = "simulated, with no operator library" if self.is_simulated_bare else "simulated"
        where = f"{self.simulated} ({how})" if self.simulated else self.device
        limits = ", ".join(f"{name}={value}" for name, value in self.limits.items())
        return f"{self.backend} on {where}" + (f", planned as if {limits}" if limits else "")

    @contextmanager
    def scope(self) -> Iterator[None]:
        on_cpu = self.simulated
        if self.simulated and self.is_simulated_bare:
            bare_device(self.simulated)  # all of them are one torch device, which takes this profile
            on_cpu = None
        with simulate(on_cpu), scoped(limits=self.limits), use_backend(self.backend), strict():
            yield

    def ownership(self) -> Ownership | None:
        with self.scope():
            return find_ownership(self.device, current_scope(), self.backend)

    def kernels(self, op: str) -> dict[tuple[str, str], Kernel]:
        """Those of the op's that it claims, by their plan's backend and name."""
        return {(source, kernel.name): kernel for source, kernel in self.claims() if kernel.op == op}

    def claims(self) -> list[tuple[str, Kernel]]:
        """The kernels that the backend brings, tunes or defines the op of, each with its plan's backend."""
        ownership, plugin = self.ownership(), discovery.find_plugin(self.backend)
        if ownership is None:
            return []
        added, tabled = {name_of(plugin, spec) for spec in plugin.specs}, self.table()
        tunes_all = plugin.backend.extends and any(map(plugin.has, _TUNING_HOOKS))
        return [
            (source.name, kernel)
            for source, kernel in ownership.kernels()
            if source is plugin or tunes_all or kernel.name in tabled or kernel.op in added
        ]

    def kernel_dtypes(self) -> list[tuple[Kernel, list[torch.dtype]]]:
        """A kernel that takes floats is checked in each, and its op's samples bring the integers."""
        ownership = self.ownership()
        available = ownership.profile.dtypes if ownership else ()
        return [
            (kernel, [dtype for dtype in kernel.dtypes if dtype in available])
            if any(dtype.is_floating_point for dtype in kernel.dtypes)
            else (kernel, list(kernel.dtypes[:1]))
            for _, kernel in self.claims()
        ]

    def table(self) -> Mapping[str, Any]:
        ownership, plugin = self.ownership(), discovery.find_plugin(self.backend)
        return (ownership and plugin.ask("kernport_tuning_table", profile=ownership.profile)) or {}


def find_targets(
    backend: str | None = None, simulated: str | None = None, *, hardware: bool = True, bare: bool = False
) -> list[Target]:
    """Each backend on its first device here, or else on its known ones; then the first as a small chip.

    A plugin that only adds ops is checked on one device of every other backend. With `bare`, known devices
    are simulated on a `bare_device`.
    """
    hardware = hardware and not (simulated or bare)
    if hardware:
        discovery.import_torch_packages()
    infos = list_backends()
    if backend:
        discovery.find_plugin(backend)
    if simulated:
        discovery.find_known_device(simulated)
    targets = []
    for info in infos:
        if backend not in (None, info.name) or info.status == "broken":
            continue
        own = _places(info, simulated, hardware)
        # Without a name, its ops are among those of the other backends anyway.
        if backend and not (info.devices or info.known_devices) and discovery.find_plugin(backend).specs:
            hosts = [place for other in infos for place in _places(other, simulated, hardware)[:1]]
            own = [replace(host, backend=backend) for host in hosts]
            own = [target for position, target in enumerate(own) if target not in own[:position]]
        if bare:
            own = [replace(target, device=bare_device(str(target.simulated))) for target in own]
        targets += [*own, *as_small_chip(own)]
    return targets


def _places(info: BackendInfo, simulated: str | None, hardware: bool) -> list[Target]:
    if info.devices and hardware:
        device = torch.device(info.devices[0])
        return [Target(backend=info.name, device=device, simulated=discovery.bare_devices.get(device.type))]
    return [
        Target(backend=info.name, simulated=name) for name in info.known_devices if simulated in (None, name)
    ]


def as_small_chip(targets: Sequence[Target]) -> list[Target]:
    """The first of them, unless it is that small already."""
    ownership = targets[0].ownership() if targets else None
    if ownership and any(getattr(ownership.profile, name) > most for name, most in SMALL_CHIP.items()):
        return [replace(targets[0], limits=SMALL_CHIP)]
    return []
