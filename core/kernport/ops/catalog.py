"""Every op by name: the core's, then those that plugins add."""

import importlib
import os
import pkgutil
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, ParamSpec, TypeVar

from kernport.errors import summarize, unknown_name
from kernport.records import OpSpec
from kernport.runtime import plan_cache
from kernport.runtime.discovery import plugins, working_plugins
from kernport.runtime.dispatch import Operator
from kernport.runtime.plugin import Plugin

P = ParamSpec("P")
R = TypeVar("R")

_FOLDER = [os.path.dirname(__file__)]
built_in: dict[str, Operator[..., Any]] = {}


def define(spec: OpSpec[P, R]) -> Callable[P, R]:
    """Add one of the core's ops, and give its public function. Any module of this package may call it."""
    if spec.name in built_in or spec.name in module_names():
        raise ValueError(f"kernport.ops already has an op or a module named {spec.name!r}")
    operator = built_in[spec.name] = Operator(spec)
    return operator.function


@cache
def module_names() -> frozenset[str]:
    """No op can have one of these names, because importing the module would hide it."""
    return frozenset(module.name for module in pkgutil.iter_modules(_FOLDER))


@cache
def core_operators() -> Mapping[str, Operator[..., Any]]:
    for module in pkgutil.walk_packages(_FOLDER, f"{__package__}."):
        importlib.import_module(module.name)
    return built_in


def operators() -> dict[str, Operator[..., Any]]:
    found, holders = dict(core_operators()), dict[str, Plugin]()
    with plan_cache.lock:
        for plugin in working_plugins():
            added = _operators_of(plugin, holders)
            found |= added
            holders |= dict.fromkeys(added, plugin)
    return dict(sorted(found.items()))


def find_operator(name: str) -> Operator[..., Any]:
    found = operators()
    for plugin in plugins():
        plugin.check_uncontested("op", name)
    if name not in found:
        raise unknown_name("op", name, found)
    return found[name]


def _operators_of(plugin: Plugin, holders: Mapping[str, Plugin]) -> dict[str, Operator[..., Any]]:
    """All of the plugin's ops, or none if it has to be set aside."""
    for name in (spec.name for spec in plugin.specs):
        if name in built_in or name in module_names():
            plugin.set_aside(f"the op name {name!r} is already taken by Kernport itself")
        elif name in holders and not plugin.fault:
            plugin.lose_name("op", name, holders[name])
    try:
        return {} if plugin.fault else {spec.name: _operator_for(spec) for spec in plugin.specs}
    except Exception as error:
        plugin.set_aside(f"PyTorch refused one of its ops: {summarize(error)}")
        return {}


@cache
def _operator_for(spec: OpSpec[..., Any]) -> Operator[..., Any]:
    """Cached, because PyTorch takes each op's registration only once."""
    return Operator(spec)
