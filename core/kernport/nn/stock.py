"""Detects monkey patches. A function is *stock* if it and all that it calls by name are unmodified."""

import dis
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch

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
    methods: tuple[tuple[str, Any], ...] = ()
    """The methods that it calls on `self`, which an instance may override."""

    def holds(self, module: Any = None) -> bool:
        for owner, name, value in self.lookups:
            if getattr(owner, name, None) is not value:
                return False
        for name, function in self.methods:
            if name in module.__dict__ or getattr(type(module), name) is not function:
                return False
        return True


def stock_forward(cls: type, base: type) -> Stock:
    """`base` is the library's class that `cls` is or derives from."""
    forward = _stock_method(cls, base, "forward")
    names = inspect.unwrap(forward).__code__.co_names
    methods = {name: _stock_method(cls, base, name) for name in names if callable(vars(base).get(name))}
    lookups: list[Lookup] = [(cls, "forward", forward)]
    for method in forward, *methods.values():
        lookups += _lookups_in(inspect.unwrap(method))
    return Stock(_distinct(lookups), tuple(methods.items()))


def stock_function(module: ModuleType, name: str) -> Stock:
    return Stock(_distinct(list(_lookups_of(module, name))))


def is_stock_method(cls: type, name: str) -> bool:
    """Ignores its decorators."""
    function = inspect.unwrap(getattr(cls, name))
    return home_of(function) == cls.__module__ and function.__qualname__ == f"{cls.__qualname__}.{name}"


def _stock_method(cls: type, base: type, name: str) -> Any:
    method = getattr(base, name)
    if getattr(cls, name) is not method:
        raise NotStockError(f"it overrides the {name} of {base.__name__}")
    if not (is_stock_method(base, name) and has_stock_decorators(method)):
        raise NotStockError(f"other code has replaced its class's {name}")
    return method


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
    value = function = getattr(module, name)
    yield module, name, value
    if isinstance(value, torch.nn.Module) and _library(home_of(type(value).forward)) == "kernels":
        # The hub's decorator turns a function into a module.
        yield type(value), "forward", type(value).forward
        function = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    if isinstance(function, BuiltinFunctionType):
        is_stock = function.__name__ == name
    else:
        inner = inspect.unwrap(function) if has_stock_decorators(function) else None
        home = function.__module__ if isinstance(function, type) else home_of(inner)
        is_another_models = home.startswith("transformers.models.") and home != module.__name__
        is_stock = _library(home) in _LIBRARIES and function.__name__ == name and not is_another_models
        if is_stock and _library(home) == "transformers" and not isinstance(function, type):
            yield from _lookups_in(inner)
    if not is_stock:
        raise NotStockError(f"other code has replaced {module.__name__.rpartition('.')[2]}.{name}")
