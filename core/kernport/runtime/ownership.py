"""Which plugins speak for a device, and what they say together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from kernport.errors import BrokenBackendError, LaunchLimitError
from kernport.records import DeviceProfile, Kernel, Launch
from kernport.records.untimed import Untimed
from kernport.runtime.candidates import Candidates
from kernport.runtime.discovery import REFERENCE, find_known_device, find_plugin, working_plugins
from kernport.runtime.plugin import Plugin
from kernport.runtime.plumbing import Runtime
from kernport.runtime.scope import Scope, current_scope
from kernport.tuning.tables import Table

_trials: dict[int | None, Table] = {}


@dataclass(frozen=True, kw_only=True)
class Ownership:
    owner: Plugin
    profile: DeviceProfile
    plugins: Sequence[Plugin]
    """The owner and those that extend it, in the order in which they are asked."""
    simulated: bool
    observer: int | None = None

    @classmethod
    def of(
        cls, owner: Plugin, profile: DeviceProfile, *, simulated: bool, preferred: Plugin | None = None,
        observer: int | None = None,
    ) -> Ownership:  # fmt: skip
        plugins = sorted(_with_extensions(owner), key=lambda plugin: plugin is not preferred)
        return cls(owner=owner, profile=profile, plugins=plugins, simulated=simulated, observer=observer)

    def runtime(self) -> Runtime:
        return self.owner.ask("kernport_runtime", profile=self.profile) or Runtime(self.profile)

    def kernels(self) -> list[tuple[Plugin, Kernel]]:
        found = [(plugin, kernel) for plugin in self.plugins for kernel in kernels_of(plugin, self.profile)]
        return (
            found if self.simulated else [(plugin, self._for_this_device(kernel)) for plugin, kernel in found]
        )

    def _for_this_device(self, kernel: Kernel) -> Kernel:
        verdict = kernel.library_is_faster
        if isinstance(verdict, Untimed) and not _has_library(self.runtime().dispatch_key, verdict.aten):
            return replace(kernel, library_is_faster=None, seldom_faster=False)
        return kernel

    def forward_kernels(self, op: str) -> list[Kernel]:
        return [kernel for _, kernel in self.kernels() if kernel.op == op and not kernel.backward]

    def does_not_fit(self, error: Exception) -> bool:
        return isinstance(error, LaunchLimitError) or self.runtime().does_not_fit(error)

    def candidates(self, launch: Launch) -> Candidates:
        tables = {"the table on trial": _trials.get(self.observer, {})}
        for plugin in self.plugins:
            table = plugin.ask("kernport_tuning_table", profile=self.profile)
            tables[f"the table of the plugin {plugin.name!r}"] = table or {}
        return Candidates(launch, self.plugins, self.owner, tables)


@contextmanager
def on_trial(table: Table) -> Iterator[None]:
    """Puts a table before all others. It holds within the current observation, which has plans of its own."""
    observer = current_scope().observer
    assert observer, "outside an observation, the table's plans would outlive it"
    _trials[observer] = table
    try:
        yield
    finally:
        del _trials[observer]


@cache
def _has_library(key: str, aten: tuple[str, ...]) -> bool:
    """Asked only once, because `enable()` then registers kernels of its own."""
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key) for name in aten)


def kernels_of(plugin: Plugin, profile: DeviceProfile) -> list[Kernel]:
    """The plugin's kernels, its own before the portable ones."""
    return sorted(plugin.ask("kernport_kernels", profile=profile) or (), key=lambda kernel: kernel.portable)


def find_ownership(device: torch.device, scope: Scope, backend: str | None = None) -> Ownership | None:
    """The first plugin that matches owns the device. A preferred `backend` is asked first."""
    preferred = None
    # A plugin may be set aside inside a scope that names it, and that must not stop the ops.
    with suppress(BrokenBackendError):
        preferred = find_plugin(backend) if backend else None
    owned = partial(Ownership.of, preferred=preferred, observer=scope.observer)
    if scope.simulate and device.type == "cpu":
        with suppress(BrokenBackendError):
            owner, profile = find_known_device(scope.simulate)
            return owned(owner, replace(profile, **scope.limits), simulated=True)
    owners = [plugin for plugin in working_plugins() if not plugin.backend.extends]
    for owner in sorted(owners, key=lambda plugin: preferred not in _with_extensions(plugin)):
        if profile := owner.ask("kernport_match_device", device=device):
            profile = profile if scope.simulate else replace(profile, **scope.limits)
            return owned(owner, profile, simulated=False)
    return None


def find_server(op: str, device: torch.device, scope: Scope) -> Ownership | None:
    """None also where the scope asks for the op's reference."""
    backend = scope.backend_for(op)
    return None if backend == REFERENCE else find_ownership(device, scope, backend)


def _with_extensions(base: Plugin) -> list[Plugin]:
    extensions = [plugin for plugin in working_plugins() if plugin.backend.extends == base.name]
    # A plugin extends at most one other, so the way down from one that extends none has no cycle.
    return [*(plugin for extension in extensions for plugin in _with_extensions(extension)), base]
