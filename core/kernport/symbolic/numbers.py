"""Numbers that record what is computed from them, and each branch that their value decides."""

from __future__ import annotations

import math
import operator
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_VARIABLE = re.compile(r"\bv\d+\b")


class Untraceable(BaseException):
    """Ends a trace. It is no `Exception`, so that the traced code neither catches it nor gets the blame."""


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


class Trace:
    """Straight-line Python in SSA form. A guard returns None, so the rest runs only on the traced path."""

    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}
        self._lines: dict[str, str | None] = {}
        """Each with the variable that it defines, if it may be dropped when nothing reads that."""
        self._variables: dict[str, str] = {}
        self._count = 0

    def new_variable(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def emit(self, statement: str) -> None:
        self._lines[statement] = None

    def guard(self, condition: str, holds: bool = True) -> None:
        self.emit(f"if {'not ' * holds}({condition}): return None")

    def assign(self, expression: str) -> str:
        """The variable that has the value of a pure expression, which is computed only once."""
        if expression not in self._variables:
            variable = self._variables[expression] = self.new_variable()
            self._lines[f"{variable} = {expression}"] = variable
        return self._variables[expression]

    def source_of(self, value: Any) -> str:
        """For a symbol, a tuple that may hold some, or a constant."""
        if type(value) is Symbol:
            return value.variable
        if type(value) in (int, bool, type(None)) or (type(value) is float and math.isfinite(value)):
            return f"({value!r})"
        if isinstance(value, tuple) and has_symbol(value):
            return f"({''.join(f'{self.source_of(item)}, ' for item in value)})"
        self.constants[f"c{id(value)}"] = value
        return f"c{id(value)}"

    def body(self) -> list[str]:
        """Without dead code."""
        kept, read = list[str](), set[str]()
        for line, variable in reversed(self._lines.items()):
            if variable is None or variable in read:
                kept.append(line)
                read.update(_VARIABLE.findall(line))
        return kept[::-1]


def _arithmetic(
    sign: str, compute: Callable[[Any, Any], Any], identity: int | None = None
) -> tuple[Callable[[Symbol, Any], Any], Callable[[Symbol, Any], Any]]:
    def apply(trace: Trace, left: Any, right: Any) -> Any:
        if not (isinstance(left, int | float) and isinstance(right, int | float)):
            return NotImplemented
        if type(right) is int and right == identity and isinstance(left, int):
            return left
        value = compute(example(left), example(right))
        return Symbol(trace, trace.assign(f"{trace.source_of(left)} {sign} {trace.source_of(right)}"), value)

    def reflected(self: Symbol, other: Any) -> Any:
        return apply(self.trace, self, other) if sign in ("+", "*") else apply(self.trace, other, self)

    return lambda self, other: apply(self.trace, self, other), reflected


def _comparison(sign: str, compare: Callable[[Any, Any], bool]) -> Callable[[Symbol, Any], Any]:
    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        holds = compare(self.value, example(other))
        self.trace.guard(f"{self.variable} {sign} {self.trace.source_of(other)}", holds)
        return holds

    return method


class Symbol:
    """Stands for an int or a float. Arithmetic gives another symbol, and a comparison adds a guard.

    It is no subclass of those, so C code can read it only through a method here, which pins its value.
    """

    __slots__ = ("trace", "value", "variable")

    def __init__(self, trace: Trace, variable: str, value: Any) -> None:
        self.trace, self.variable, self.value = trace, variable, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)  # for `isinstance`

    __add__, __radd__ = _arithmetic("+", operator.add, 0)
    __sub__, __rsub__ = _arithmetic("-", operator.sub, 0)
    __mul__, __rmul__ = _arithmetic("*", operator.mul, 1)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv, 1)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __pow__, __rpow__ = _arithmetic("**", operator.pow)
    __and__, __rand__ = _arithmetic("&", operator.and_)
    __or__, __ror__ = _arithmetic("|", operator.or_)
    __lshift__, __rlshift__ = _arithmetic("<<", operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(">>", operator.rshift)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __neg__(self) -> Symbol:
        return Symbol(self.trace, self.trace.assign(f"-{self.variable}"), -self.value)

    def __abs__(self) -> Symbol:
        return Symbol(self.trace, self.trace.assign(f"abs({self.variable})"), abs(self.value))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __bool__(self) -> bool:
        self.trace.guard(self.variable, bool(self.value))
        return bool(self.value)

    def bit_length(self) -> int:
        """A plain int, so that a trace holds from one power of two to the next."""
        bits: int = self.value.bit_length()
        self.trace.guard(f"{self.variable}.bit_length() == {bits}")
        return bits

    def __index__(self) -> int:
        return operator.index(pinned(self))

    def __int__(self) -> int:
        return int(pinned(self))

    def __float__(self) -> float:
        return float(pinned(self))

    def __format__(self, spec: str) -> str:
        return format(pinned(self), spec)

    def __repr__(self) -> str:
        return repr(pinned(self))

    def __getattr__(self, name: str) -> Any:
        return getattr(pinned(self), name)

    def __hash__(self) -> int:
        raise Untraceable("a cache that is keyed on a symbol would hand symbols to later calls")


def has_symbol(value: Any) -> bool:
    return type(value) is Symbol or (isinstance(value, tuple) and any(map(has_symbol, value)))


def example(value: Any) -> Any:
    """A number's or a tuple's value in the traced call. It adds no guard, so the caller answers for that."""
    if type(value) is Symbol:
        return value.value
    return tuple(map(example, value)) if has_symbol(value) else value


def pinned(value: Any) -> Any:
    """The same, and the trace then holds only for this value."""
    if type(value) is Symbol:
        value.trace.guard(f"{value.variable} == {value.trace.source_of(value.value)}")
        return value.value
    return tuple(map(pinned, value)) if has_symbol(value) else value


def lifted(function: Callable[P, R]) -> Callable[P, R]:
    """For a pure function that would pin its arguments, as C code does. Its numbers come back as symbols."""
    return _as_one_step(function, lambda trace, call, result: _symbols(trace, trace.assign(call), result))


def guarded(function: Callable[P, R]) -> Callable[P, R]:
    """The same for one with few results, which stay plain. A trace holds wherever the result is the same.

    This also spares a search a guard for each of its comparisons.
    """

    def record(trace: Trace, call: str, result: Any) -> Any:
        trace.guard(f"{call} == {trace.source_of(result)}")
        return result

    return _as_one_step(function, record)


def _as_one_step(function: Callable[P, R], record: Callable[[Trace, str, R], R]) -> Callable[P, R]:
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        trace = _trace_of((*args, *kwargs.values())) if _thread.is_tracing else None
        if trace is None:
            return function(*args, **kwargs)
        try:
            result = function(*map(example, args), **{name: example(value) for name, value in kwargs.items()})
        except Exception as error:  # no guard would cover the caller's handler
            raise Untraceable(repr(error)) from error
        given = [*map(trace.source_of, args), *(f"{k}={trace.source_of(v)}" for k, v in kwargs.items())]
        return record(trace, f"{trace.source_of(function)}({', '.join(given)})", result)

    return call


def _symbols(trace: Trace, variable: str, value: Any) -> Any:
    if not isinstance(value, tuple):
        return Symbol(trace, variable, value)
    trace.guard(f"len({variable}) == {len(value)}")
    return tuple(_symbols(trace, trace.assign(f"{variable}[{at}]"), item) for at, item in enumerate(value))


def _trace_of(value: Any) -> Trace | None:
    if type(value) is Symbol:
        return value.trace
    return next(filter(None, map(_trace_of, value)), None) if isinstance(value, tuple) else None


as_float: Callable[[Any], float] = lifted(float)
as_int: Callable[[Any], int] = lifted(int)
