"""The conditions under which a trace is still what the code does."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from kernport.launch.codegen import unrolled

_BUILTINS: tuple[Any, ...] = type, len, isinstance, getattr, property
MISSING = object()
"""For an attribute that does not exist."""


class Guards:
    """Python expressions over a function's parameters, in the order in which its code reads things.

    They compile into one straight-line function, which is cheap enough for every call. torch.compile traces
    that function too, and so makes them its own guards.
    """

    def __init__(self) -> None:
        self._conditions: dict[str, None] = {}
        # Under these names, because a parameter may have a builtin's.
        self._constants: dict[str, Any] = {f"_{each.__name__}": each for each in _BUILTINS}
        self._variables: dict[str, str] = {}

    def constant(self, value: Any) -> str:
        if type(value) is float and math.isfinite(value):  # torch.compile would make a named one a symbol
            return repr(value)
        self._constants[name := f"_c{id(value):x}"] = value
        return name

    def variable(self, source: str) -> str:
        """A name for the expression's value, so that it is evaluated once."""
        if source not in self._variables:
            self._variables[source] = f"_v{len(self._variables)}"
            self.require(f"({self._variables[source]} := {source}) is not {self.constant(MISSING)}")
        return self._variables[source]

    def require(self, condition: str) -> None:
        self._conditions[condition] = None

    def undoer(self) -> Callable[[], None]:
        """The function that drops all that is required from now on."""
        return partial(vars(self).update, _conditions={**self._conditions}, _variables={**self._variables})

    def check(self, function: Callable[..., Any]) -> Callable[..., bool]:
        """It takes the function's arguments."""
        return self.with_signature(function, " and ".join(f"({each})" for each in self._conditions) or "True")

    def with_signature(self, function: Callable[..., Any], expression: str) -> Callable[..., Any]:
        signature = inspect.signature(function, follow_wrapped=False)
        parameters = [
            each.replace(
                annotation=each.empty,
                default=each.empty if each.default is each.empty else _Name(self.constant(each.default)),
            )
            for each in signature.parameters.values()
        ]
        made = unrolled(
            f"def unrolled{inspect.Signature(parameters)}: return {expression}", **self._constants
        )
        made.__qualname__ = function.__qualname__  # for the error of a wrong call
        return made


class _Name(str):
    __repr__ = str.__str__
