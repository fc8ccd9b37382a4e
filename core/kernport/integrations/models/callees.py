"""The functions that a module's forward names."""

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from kernport.nn.stock import home_of


def forward_and_callees(cls: Any) -> list[FunctionType]:
    """Its methods and helpers, down to transformers' shared code. None has its decorators."""
    return [*_functions_of(cls, cls.forward, set())]


def _functions_of(cls: type, function: Any, seen: set[Any]) -> Iterator[FunctionType]:
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType) or function in seen:
        return
    seen.add(function)
    yield function
    if home_of(function).startswith(("transformers.models.", cls.__module__)):
        for name in _names_in(function.__code__):
            for named in function.__globals__.get(name), getattr(cls, name, None):
                yield from _functions_of(cls, named, seen) if isinstance(named, FunctionType) else ()


def _names_in(code: CodeType) -> list[str]:
    nested = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [*code.co_names, *(name for each in nested for name in _names_in(each))]
