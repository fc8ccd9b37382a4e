"""Every op by name: the core's, then those that plugins add."""

import importlib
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

# Defining these would take longer than all the rest of `import kernport`.
_LOADED_ON_USE = (
    "reductions",
    "indexing",
    "products",
    "attention",
    "convolution",
    "channel_norms",
    "upsampling",
)

built_in: dict[str, Operator[..., Any]] = {}


def define(spec: OpSpec[P, R]) -> Callable[P, R]:
    """Add one of the core's ops, and give its public function."""
    operator = built_in[spec.name] = Operator(spec)
    return operator.function


def operators() -> dict[str, Operator[..., Any]]:
    for family in _LOADED_ON_USE:
        importlib.import_module(f"kernport.ops.{family}")
    found, holders = dict(built_in), dict[str, Plugin]()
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
        if name in built_in:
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
