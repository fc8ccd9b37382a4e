"""Every op by name: the core's, then those that plugins and programs add."""

import importlib
import os
import pkgutil
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, ParamSpec, TypeVar

from kernport.backends import caches
from kernport.backends.discovery import working_plugins
from kernport.backends.op_names import name_of, registered_names, taken_by_core
from kernport.backends.ownership import users_kernels
from kernport.dispatch.operator import Operator
from kernport.errors import NameClashError, summarize, unknown_name
from kernport.records import OpSpec

P = ParamSpec("P")
R = TypeVar("R")

built_in: dict[str, Operator[..., Any]] = {}
_users: dict[str, Operator[..., Any]] = {}
"""By `module::name`."""
_definitions: Counter[tuple[str, str]] = Counter()
watchers: list[Callable[[], None]] = []
"""Whoever adds an op after the core's and the plugins' have loaded calls each of these."""


def define(spec: OpSpec[P, R]) -> Callable[P, R]:
    """Add one of the core's ops, and give its public function. Any module of this package may call it."""
    if spec.name in built_in:
        raise ValueError(f"kernport.ops already has an op named {spec.name!r}")
    operator = built_in[spec.name] = Operator(spec)
    taken_by_core.update(registered_names(spec))
    return operator.function


def define_for_user(module: str, name: str, spec_in: Callable[[str], OpSpec[P, R]]) -> Callable[P, R]:
    """Add a program's own op as `module::name`, with kernels for every backend. `spec_in` gets that prefix.

    PyTorch registers a name only once, so the prefix of a second definition is numbered, as in a notebook.
    """
    with caches.lock:
        _definitions[module, name] += 1
        count = _definitions[module, name]
        operator = Operator(spec_in(module if count == 1 else f"{module}#{count}"))
        _users[f"{module}::{name}"] = operator
        users_kernels.extend(operator.spec.kernels)
    for watcher in watchers:
        watcher()
    return operator.function


@cache
def core_operators() -> Mapping[str, Operator[..., Any]]:
    for module in pkgutil.walk_packages([os.path.dirname(__file__)], f"{__package__}."):
        importlib.import_module(module.name)
    return built_in


def operators() -> dict[str, Operator[..., Any]]:
    """Each once, under its bare name or, where it shares that, as `backend::name`."""
    found = dict(core_operators())
    found |= {operator.spec.name: operator for operator in _added_operators().values()}
    return dict(sorted(found.items()))


def find_operator(name: str) -> Operator[..., Any]:
    if name in core_operators():
        return built_in[name]
    added = _added_operators()
    meant = [key for key, each in added.items() if name in (key, key.rpartition("::")[2], each.spec.name)]
    meant = [key for key in meant if key not in _users] or meant[-1:]  # a program's op displaces no plugin's
    if len(meant) > 1:
        raise NameClashError(
            f"several plugins define the op {name!r}; ask for {' or '.join(map(repr, meant))}"
        )
    if not meant:
        raise unknown_name("op", name, operators())
    return added[meant[0]]


def family_of(spec: OpSpec[..., Any]) -> str:
    """The package of its kernels under `kernport.kernels`. Failing that, the backend that adds it."""
    if found := spec.kernels and re.match(r"kernport\.kernels\.(\w+)", str(spec.kernels[0].code)):
        return found[1]
    return next(name.partition("::")[0] for name, each in _added_operators().items() if each.spec is spec)


def _added_operators() -> dict[str, Operator[..., Any]]:
    return _plugins_operators() | _users


def _plugins_operators() -> dict[str, Operator[..., Any]]:
    """By `backend::name`."""
    found: dict[str, Operator[..., Any]] = {}
    with caches.lock:
        for plugin in working_plugins():
            try:
                found |= {
                    f"{plugin.name}::{spec.name}": _operator_for(spec, name_of(plugin, spec))
                    for spec in plugin.specs
                }
            except Exception as error:
                plugin.set_aside(f"PyTorch refused one of its ops: {summarize(error)}")
    return found


@cache
def _operator_for(spec: OpSpec[..., Any], name: str) -> Operator[..., Any]:
    """Cached, because PyTorch takes each op's registration only once."""
    if name != spec.name:
        spec = replace(spec, name=name, kernels=[replace(kernel, op=name) for kernel in spec.kernels])
    return Operator(spec)
