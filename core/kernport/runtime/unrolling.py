"""Straight-line functions for the warm path, where a loop over a few tensors costs as much as the launch."""

from collections.abc import Callable, Iterable
from functools import cache
from textwrap import dedent, indent
from typing import Any


def unrolled(source: str, /, **constants: Any) -> Callable[..., Any]:
    """The function `unrolled` that `source` defines. Values go in `constants`, so that plans share code."""
    return _factory(source, *constants)(**constants)


def numbered(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{position}" for position in range(count)]


def listed(expressions: Iterable[str]) -> str:
    """As arguments, or as the items of a tuple of any length."""
    return "".join(f"{expression}, " for expression in expressions)


@cache
def _factory(source: str, *constants: str) -> Callable[..., Callable[..., Any]]:
    module = f"def factory({listed(constants)}):\n{indent(dedent(source), '    ')}\n    return unrolled"
    defined: dict[str, Callable[..., Callable[..., Any]]] = {}
    exec(compile(module, "<kernport warm path>", "exec"), {}, defined)
    return defined["factory"]
