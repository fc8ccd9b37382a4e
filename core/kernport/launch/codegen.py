"""Straight-line functions for the warm path, where a loop over a few tensors costs as much as the launch."""

from collections.abc import Callable, Iterable
from textwrap import dedent, indent
from typing import Any
from weakref import WeakValueDictionary

_Factory = Callable[..., Any]
_factories: WeakValueDictionary[tuple[str, ...], _Factory] = WeakValueDictionary()
"""Each lives as long as a function that it made, because sources grow with a call's count of tensors."""


def unrolled(source: str, /, **constants: Any) -> Callable[..., Any]:
    """The function `unrolled` that `source` defines. Values go in `constants`, so that plans share code."""
    key = source, *constants
    factory = _factories.get(key) or _factories.setdefault(key, _compile(*key))
    function: Callable[..., Any] = factory(**constants)
    vars(function)["factory"] = factory
    return function


def numbered(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{position}" for position in range(count)]


def listed(expressions: Iterable[str]) -> str:
    """As arguments, or as the items of a tuple of any length."""
    return "".join(f"{expression}, " for expression in expressions)


def _compile(source: str, *constants: str) -> _Factory:
    module = f"def factory({listed(constants)}):\n{indent(dedent(source), '    ')}\n    return unrolled"
    defined: dict[str, _Factory] = {}
    exec(compile(module, "<kernport warm path>", "exec"), {}, defined)
    return defined["factory"]
