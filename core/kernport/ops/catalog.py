"""Every op by name: the core's, then those that plugins add."""

from collections.abc import Callable
from functools import cache
from typing import Any, ParamSpec, TypeVar

from kernport.errors import summarize, unknown_name
from kernport.records import OpSpec
from kernport.runtime import plan_cache
from kernport.runtime.discovery import working_plugins
from kernport.runtime.dispatch import Operator

P = ParamSpec("P")
R = TypeVar("R")

built_in: dict[str, Operator[..., Any]] = {}


def define(spec: OpSpec[P, R]) -> Callable[P, R]:
    """Add one of the core's ops, and give its public function."""
    operator = built_in[spec.name] = Operator(spec)
    return operator.function


def operators() -> dict[str, Operator[..., Any]]:
    found = dict(built_in)
    with plan_cache.lock:
        for plugin in working_plugins():
            specs = plugin.ask("kernport_ops") or ()
            if taken := [spec.name for spec in specs if spec.name in found]:
                plugin.set_aside(f"the op name {taken[0]!r} is already taken")
                continue
            try:
                found |= {spec.name: _operator_for(spec) for spec in specs}
            except Exception as error:
                plugin.set_aside(f"PyTorch refused one of its ops: {summarize(error)}")
    return dict(sorted(found.items()))


def find_operator(name: str) -> Operator[..., Any]:
    found = operators()
    if name not in found:
        raise unknown_name("op", name, found)
    return found[name]


@cache
def _operator_for(spec: OpSpec[..., Any]) -> Operator[..., Any]:
    """Cached, because PyTorch takes each op's registration only once."""
    return Operator(spec)
