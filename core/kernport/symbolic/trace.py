"""The record of one traced run: straight-line Python, whose guards return None off the traced path."""

import math
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_VARIABLE = re.compile(r"\bv\d+\b")


class Untraceable(BaseException):
    """Ends a trace. It is no `Exception`, so that the traced code neither catches it nor gets the blame."""


class Trace:
    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}
        self._lines: dict[str, str | None] = {}
        """Each with the variable that it defines, if it may be dropped when nothing reads that."""
        self._variables: dict[str, str] = {}
        self._ranges: dict[str, tuple[float, float]] = {}
        self._count = 0

    def new_variable(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def constant(self, value: Any) -> str:
        if type(value) in (int, bool, type(None)) or (type(value) is float and math.isfinite(value)):
            return f"({value!r})"
        self.constants[f"c{id(value)}"] = value
        return f"c{id(value)}"

    def emit(self, statement: str) -> None:
        self._lines[statement] = None

    def assign(self, expression: str) -> str:
        """The variable that has the value of a pure expression, which is computed only once."""
        if expression not in self._variables:
            variable = self._variables[expression] = self.new_variable()
            self._lines[f"{variable} = {expression}"] = variable
        return self._variables[expression]

    def guard(self, condition: str, holds: bool = True) -> None:
        self.emit(f"if {'not ' * holds}({condition}): return None")

    def confine(self, variable: str, least: float, most: float) -> None:
        """Guards an integer's range. All of a variable's ranges become one check, where the first was."""
        low, high = self._ranges.get(variable, (-math.inf, math.inf))
        self._ranges[variable] = max(low, least), min(high, most)
        self.emit(variable)

    def body(self) -> list[str]:
        """Without dead code."""
        kept, read = list[str](), set[str]()
        for line, variable in reversed(self._lines.items()):
            if variable is None or variable in read:
                kept.append(self._range_check(line) if line in self._ranges else line)
                read.update(_VARIABLE.findall(line))
        return kept[::-1]

    def _range_check(self, variable: str) -> str:
        low, high = self._ranges[variable]
        terms = [*[low] * (low > -math.inf), variable, *[high] * (high < math.inf)]
        return f"if not {' <= '.join(map(str, terms))}: return None"


class _Thread(threading.local):
    is_tracing = False


_thread = _Thread()


def is_tracing() -> bool:
    return _thread.is_tracing


@contextmanager
def tracing() -> Iterator[Trace]:
    outer, _thread.is_tracing = _thread.is_tracing, True
    try:
        yield Trace()
    finally:
        _thread.is_tracing = outer
