"""Numbers that record what is computed from them, and each branch that their value decides.

An integer is kept as `scale * base + offset`. Planning mostly scales a size and compares it with limits, and
all of that folds into one range check on the size.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from kernport.symbolic.trace import Trace, Untraceable, is_tracing

P = ParamSpec("P")
R = TypeVar("R")


def _arithmetic(
    sign: str, compute: Callable[[Any, Any], Any]
) -> tuple[Callable[[Symbol, Any], Any], Callable[[Symbol, Any], Any]]:
    """An operator's method, and its reflected one."""

    def apply(trace: Trace, left: Any, right: Any) -> Any:
        if not (isinstance(left, int | float) and isinstance(right, int | float)):
            return NotImplemented
        value = compute(example(left), example(right))
        if (folded := _folded(sign, left, right, value)) is not None:
            return folded
        return Symbol(trace, trace.assign(f"{source(trace, left)} {sign} {source(trace, right)}"), value)

    return (lambda x, other: apply(x.trace, x, other)), (lambda x, other: apply(x.trace, other, x))


def _folded(sign: str, left: Any, right: Any, value: Any) -> Any:
    """The result, if it is an affine form in the operands' one base, or a plain int."""
    symbols = [operand for operand in (left, right) if type(operand) is Symbol]
    if any(isinstance(operand, float) for operand in (left, right)) or symbols[0].base != symbols[-1].base:
        return None
    (a, b), (c, d) = ((x.scale, x.offset) if type(x) is Symbol else (0, x) for x in (left, right))
    if sign in ("+", "-"):
        scale, offset = (a + c, b + d) if sign == "+" else (a - c, b - d)
    elif sign == "*" and not (a and c):
        scale, offset = a * d + b * c, b * d
    elif sign in ("//", "%") and not c and a % d == 0:
        scale, offset = (a // d, b // d) if sign == "//" else (0, b % d)
    else:
        return None
    return Symbol(symbols[0].trace, symbols[0].base, value, scale, offset) if scale else value


def _comparison(sign: str, compare: Callable[[Any, Any], bool]) -> Callable[[Symbol, Any], Any]:
    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        holds = compare(self.value, example(other))
        difference = _folded("-", self, other, self.value - example(other))
        if difference is None:
            self.trace.guard(f"{source(self.trace, self)} {sign} {source(self.trace, other)}", holds)
        elif type(difference) is Symbol:
            # The signs of the difference, next to the example's, for which the answer is the same.
            alike = [side for side in (-1, 0, 1) if compare(side, 0) == holds]
            if alike == [-1, 1]:
                alike = [1 if difference.value > 0 else -1]
            difference.confine(
                -math.inf if alike[0] < 0 else alike[0], math.inf if alike[-1] > 0 else alike[-1]
            )
        return holds

    return method


class Symbol:
    """Stands for an int or a float. Arithmetic gives another symbol, and a comparison adds a guard.

    It is no subclass of those, so C code can read it only through a method here, which pins its value.
    """

    __slots__ = ("base", "offset", "scale", "trace", "value")

    def __init__(self, trace: Trace, base: str, value: Any, scale: int = 1, offset: int = 0) -> None:
        self.trace, self.base, self.value, self.scale, self.offset = trace, base, value, scale, offset

    def confine(self, least: Any, most: Any) -> None:
        """Guards that this integer lies between two others, of which either may be infinite."""
        scale, low, high = self.scale, least - self.offset, most - self.offset
        if scale < 0:
            scale, low, high = -scale, -high, -low
        self.trace.confine(
            self.base,
            low if low == -math.inf else -(-low // scale),
            high if high == math.inf else high // scale,
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)  # for `isinstance`

    __add__, __radd__ = _arithmetic("+", operator.add)
    __sub__, __rsub__ = _arithmetic("-", operator.sub)
    __mul__, __rmul__ = _arithmetic("*", operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)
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

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return lifted(abs)(self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __bool__(self) -> bool:
        return bool(self != 0)

    def bit_length(self) -> int:
        """A plain int, so that a trace holds from one power of two to the next."""
        bits: int = self.value.bit_length()
        (self if self.value >= 0 else -self).confine(2**bits // 2, 2**bits - 1)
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


def source(trace: Trace, value: Any) -> str:
    """The expression for a symbol, a tuple that may hold some, or a constant."""
    if type(value) is Symbol:
        scaled = value.base if value.scale == 1 else trace.assign(f"{value.base} * {value.scale}")
        return trace.assign(f"{scaled} + {value.offset}") if value.offset else scaled
    if has_symbol(value):
        return f"({''.join(f'{source(trace, item)}, ' for item in value)})"
    return trace.constant(value)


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
        if type(value.value) is int:
            value.confine(value.value, value.value)
        else:
            value.trace.guard(f"{value.base} == {value.trace.constant(value.value)}")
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
        trace.guard(f"{call} == {trace.constant(result)}")
        return result

    return _as_one_step(function, record)


def _as_one_step(function: Callable[P, R], record: Callable[[Trace, str, R], R]) -> Callable[P, R]:
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        trace = _trace_of((*args, *kwargs.values())) if is_tracing() else None
        if trace is None:
            return function(*args, **kwargs)
        try:
            result = function(*map(example, args), **{name: example(value) for name, value in kwargs.items()})
        except Exception as error:  # no guard would cover the caller's handler
            raise Untraceable(repr(error)) from error
        given = [
            *(source(trace, value) for value in args),
            *(f"{k}={source(trace, v)}" for k, v in kwargs.items()),
        ]
        return record(trace, f"{trace.constant(function)}({', '.join(given)})", result)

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
