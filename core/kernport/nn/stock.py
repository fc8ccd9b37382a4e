"""Detects monkey patches. A function is *stock* if it and all that it calls by name are unmodified."""

import dis
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

_LIBRARIES = "torch", "transformers"
# torch's own decorators, such as `no_grad`, change what a function does.
_DECORATING_LIBRARIES = "transformers", "kernels"


class NotStockError(Exception):
    """Its message is the reason for not patching a module."""


Lookup = tuple[Any, str, Any]
"""An owner, the name of its attribute, and the stock value. A named tuple would unpack half as fast."""


@dataclass(frozen=True)
class Stock:
    """A function's global lookups. `holds` is cheap enough for every call, and torch.compile guards it."""

    lookups: tuple[Lookup, ...]

    def holds(self) -> bool:
        for owner, name, value in self.lookups:  # noqa: SIM110 - a generator costs twice as much
            if getattr(owner, name, None) is not value:
                return False
        return True


def stock_forward(cls: Any) -> Stock:
    forward = cls.forward
    if home_of(forward) != cls.__module__ or forward.__qualname__ != f"{cls.__qualname__}.forward":
        raise NotStockError("other code has replaced its class's forward")
    return Stock(_distinct([(cls, "forward", forward), *_lookups_in(forward)]))


def stock_function(module: ModuleType, name: str) -> Stock:
    return Stock(_distinct(list(_lookups_of(module, name))))


def _distinct(lookups: list[Lookup]) -> tuple[Lookup, ...]:
    return tuple({(id(owner), name): (owner, name, value) for owner, name, value in lookups}.values())


def home_of(function: Any) -> str:
    """The module whose file holds the code. `functools.wraps` copies `__module__`, so that is unreliable."""
    if not isinstance(function, FunctionType):
        return ""
    names = function.__globals__
    return names.get("__name__", "") if function.__code__.co_filename == names.get("__file__") else ""


def _library(module: str) -> str:
    return module.partition(".")[0]


def has_stock_decorators(function: Any) -> bool:
    while hasattr(function, "__wrapped__"):
        if _library(home_of(function)) not in _DECORATING_LIBRARIES:
            return False
        function = function.__wrapped__
    return True


@lru_cache
def global_paths(code: CodeType) -> list[list[str]]:
    """Each global that the code reads, with the attributes that follow it, as in `nn.functional.silu`."""
    paths, path = [], []
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            paths.append(path := [step.argval])
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            path = []
    return paths


def _lookups_in(function: Any) -> Iterator[Lookup]:
    yield function, "__code__", function.__code__
    for path in global_paths(function.__code__):
        module = sys.modules[home_of(function)]
        for name in path:
            value = vars(module).get(name)
            if callable(value):
                yield from _lookups_of(module, name)
            if not isinstance(value, ModuleType):
                break
            yield module, name, value
            module = value


def _lookups_of(module: ModuleType, name: str) -> Iterator[Lookup]:
    function = getattr(module, name)
    yield module, name, function
    if isinstance(function, BuiltinFunctionType):
        is_stock = function.__name__ == name
    else:
        inner = inspect.unwrap(function) if has_stock_decorators(function) else None
        home = function.__module__ if isinstance(function, type) else home_of(inner)
        is_stock = _library(home) in _LIBRARIES and function.__name__ == name
        if is_stock and _library(home) == "transformers" and not isinstance(function, type):
            yield from _lookups_in(inner)
    if not is_stock:
        raise NotStockError(f"other code has replaced {module.__name__.rpartition('.')[2]}.{name}")
