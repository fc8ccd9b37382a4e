"""Which plugins speak for a device, and what they say together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import torch

from kernport.errors import BrokenBackendError, LaunchLimitError
from kernport.records import Config, DeviceProfile, Kernel, Launch
from kernport.records.untimed import Untimed
from kernport.runtime.discovery import REFERENCE, find_known_device, find_plugin, working_plugins
from kernport.runtime.plugin import Plugin
from kernport.runtime.plumbing import Runtime
from kernport.runtime.scope import Scope
from kernport.tuning.candidates import candidate_configs, neighbours
from kernport.tuning.tables import layered

DEFAULT_WARPS = 4


@dataclass(frozen=True, kw_only=True)
class Ownership:
    owner: Plugin
    profile: DeviceProfile
    plugins: Sequence[Plugin]
    """The owner and those that extend it, in the order in which they are asked."""
    simulated: bool

    @classmethod
    def of(
        cls, owner: Plugin, profile: DeviceProfile, *, simulated: bool, preferred: Plugin | None = None
    ) -> Ownership:
        plugins = sorted(_with_extensions(owner), key=lambda plugin: plugin is not preferred)
        return cls(owner=owner, profile=profile, plugins=plugins, simulated=simulated)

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

    def configs(self, launch: Launch) -> list[Config]:
        """The configs to try, best first, each with a warp count."""
        tables = (plugin.ask("kernport_tuning_table", profile=self.profile) or {} for plugin in self.plugins)
        pinned, general = candidate_configs(launch, layered(tables, launch.kernel.name))
        configs = [*self._made_legal(launch, pinned), *self.pruned(launch, general)]
        return list(dict.fromkeys(self._with_warps(launch, config) for config in configs))

    def alternatives(self, launch: Launch, config: Config) -> list[Config]:
        """Legal configs near this one, for the autotuner."""
        legal = self._made_legal(launch, neighbours(launch, config))
        return [self._with_warps(launch, other) for other in legal]

    def _made_legal(self, launch: Launch, configs: Sequence[Config]) -> Iterator[Config]:
        """Each as nearly as the pruners let it stand, even where they would prefer another."""
        for config in configs:
            pruned = self.pruned(launch, [config])
            same_tile = [other for other in pruned if other.meta == config.meta]
            yield from [config] if config in pruned else (same_tile or pruned)[:1]

    def pruned(self, launch: Launch, configs: Sequence[Config]) -> Sequence[Config]:
        # The owner knows the hardware's limits, so it has the last word.
        for plugin in sorted(self.plugins, key=lambda plugin: plugin is self.owner):
            if configs:
                pruned = plugin.ask("kernport_prune_configs", launch=launch, configs=list(configs))
                configs = configs if pruned is None else pruned
        return configs

    def _with_warps(self, launch: Launch, config: Config) -> Config:
        if config.num_warps is not None:
            return config
        for plugin in self.plugins:
            if (warps := plugin.ask("kernport_num_warps", launch=launch, config=config)) is not None:
                return replace(config, num_warps=warps)
        return replace(config, num_warps=min(DEFAULT_WARPS, self.profile.max_warps))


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
    if scope.simulate and device.type == "cpu":
        with suppress(BrokenBackendError):
            owner, profile = find_known_device(scope.simulate)
            return Ownership.of(owner, replace(profile, **scope.limits), simulated=True, preferred=preferred)
    owners = [plugin for plugin in working_plugins() if not plugin.backend.extends]
    for owner in sorted(owners, key=lambda plugin: preferred not in _with_extensions(plugin)):
        if profile := owner.ask("kernport_match_device", device=device):
            profile = profile if scope.simulate else replace(profile, **scope.limits)
            return Ownership.of(owner, profile, simulated=False, preferred=preferred)
    return None


def find_server(op: str, device: torch.device, scope: Scope) -> Ownership | None:
    """None also where the scope asks for the op's reference."""
    backend = scope.backend_for(op)
    return None if backend == REFERENCE else find_ownership(device, scope, backend)


def _with_extensions(base: Plugin) -> list[Plugin]:
    extensions = [plugin for plugin in working_plugins() if plugin.backend.extends == base.name]
    # A plugin extends at most one other, so the way down from one that extends none has no cycle.
    return [*(plugin for extension in extensions for plugin in _with_extensions(extension)), base]
