"""Finds the installed plugins, on first use."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from kernport.backends import caches
from kernport.backends.plugin import Plugin
from kernport.errors import NameClashError, summarize, unknown_name
from kernport.hookspecs import PROJECT
from kernport.records import DeviceProfile

REFERENCE = "reference"

_plugins: list[Plugin] | None = None
bare_devices: dict[str, str] = {}
"""By torch's device type, the known device that `kernport.testing.bare_device` simulates there."""


def plugins() -> Sequence[Plugin]:
    """Every installed plugin, broken ones too, by priority and then name."""
    global _plugins
    with caches.lock:
        if _plugins is None:
            _plugins = []  # what a plugin sees if it uses Kernport while it is being imported
            try:
                _plugins = _load()
            except BaseException:
                _plugins = None
                raise
            finally:
                caches.clear()
        return _plugins


def forget_plugins() -> None:
    """Scan the entry points again on next use."""
    global _plugins
    with caches.lock:
        _plugins = None
        caches.clear()


def working_plugins() -> list[Plugin]:
    return [plugin for plugin in plugins() if not plugin.fault]


def find_plugin(name: str) -> Plugin:
    for plugin in plugins():
        if plugin.lost_name and plugin.name == name:  # the caller may mean either, so neither may answer
            raise NameClashError(plugin.fault)
    for plugin in working_plugins():
        if plugin.name == name:
            return plugin
    for plugin in plugins():
        if plugin.name == name:
            raise plugin.broken_error()
    raise unknown_name("backend", name, {REFERENCE, *(plugin.name for plugin in plugins())})


def known_devices() -> dict[str, tuple[Plugin, DeviceProfile]]:
    """Every named profile, with the first plugin that knows it."""
    devices: dict[str, tuple[Plugin, DeviceProfile]] = {}
    for plugin in working_plugins():
        for name, profile in plugin.known_devices().items():
            if not plugin.fault:
                devices.setdefault(name, (plugin, profile))
    return devices


def find_known_device(name: str) -> tuple[Plugin, DeviceProfile]:
    devices = known_devices()
    if name in devices:
        return devices[name]
    for plugin in plugins():
        if name in plugin.known_devices():
            raise plugin.broken_error()
    raise unknown_name("device", name, devices)


def import_torch_packages() -> None:
    """Let torch see every vendor's devices. For commands: a program imports its vendor's package itself."""
    for plugin in working_plugins():
        package = plugin.backend.torch_package
        try:
            if package and importlib.util.find_spec(package):
                importlib.import_module(package)
        except Exception as error:
            plugin.set_aside(f"{package} failed to import: {summarize(error)}")


def present_devices() -> list[torch.device]:
    """This machine's accelerators, then its CPU."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or not torch.accelerator.is_available():
        return [torch.device("cpu")]
    indices = range(torch.accelerator.device_count())
    return [*(torch.device(accelerator.type, index) for index in indices), torch.device("cpu")]


def _load() -> list[Plugin]:
    import importlib_metadata

    entries = sorted(importlib_metadata.entry_points(group=PROJECT), key=lambda entry: entry.value)
    loaded = sorted(map(_plugin_at, entries), key=lambda plugin: (-plugin.backend.priority, plugin.name))
    holders: dict[str, Plugin] = {}
    for plugin in loaded:
        if plugin.name == REFERENCE:
            plugin.set_aside(f"the backend name {REFERENCE!r} stands for plain PyTorch")
        elif not plugin.fault and holders.setdefault(plugin.name, plugin) is not plugin:
            plugin.lose_name(holders[plugin.name])
    return loaded


def _plugin_at(entry: Any) -> Plugin:
    try:
        return Plugin(entry.name, entry.load, entry.dist.name)
    except (KeyError, OSError, ValueError) as error:
        fault = ImportError(f"its package has no readable METADATA, so install it again ({summarize(error)})")

    def refuse() -> NoReturn:
        raise fault

    return Plugin(entry.name, refuse, entry.value)
