"""Emits the code that builds a traced result again, closures and all, around another call's numbers.

So a schedule's `prepare` needs no notion of symbols: the copy is the runner that it would have returned.
"""

import dataclasses
import dis
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from operator import itemgetter
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from kernport.symbolic.numbers import Symbol, source
from kernport.symbolic.tensors import Shape
from kernport.symbolic.trace import Trace, Untraceable


def rebuild(trace: Trace, traced: Any, concrete: Any, immutable: tuple[type, ...]) -> str:
    """The variable that gets the copy of `traced`.

    `concrete` is the same result from a run on plain numbers. What both runs reach was there before them,
    and is shared, as are instances of the `immutable` types. Any other object must be one that can be built.
    """
    older = {id(value) for value in _reachable(concrete, immutable, set())}
    fresh = list(_reachable(traced, immutable, older))
    return _Emitter(trace, _to_rebuild(fresh)).emit(traced)


def parts_of(value: Any) -> list[Any] | None:
    """What it is built from; None for an object that cannot be built."""
    kind = type(value)
    if kind is Symbol:
        return []
    if kind in (list, set) or (isinstance(value, tuple) and not hasattr(value, "__dict__")) or kind is Shape:
        return list(value)
    if kind is dict:
        return list(value.values())
    if kind is FunctionType:
        return None if value.__kwdefaults__ else [value.__defaults__, *(value.__closure__ or ())]
    if kind is CellType:
        return [] if value == CellType() else [value.cell_contents]
    if kind is partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind is MethodType:
        return [value.__self__]
    if kind is BuiltinFunctionType:  # a method such as `sizes.get` would hide the symbols in its object
        return [] if isinstance(value.__self__, ModuleType | None) else None
    if kind in (itemgetter, slice):
        return list(value.__reduce__()[1])
    if dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        return list(vars(value).values())
    return None


def _reachable(root: Any, immutable: tuple[type, ...], excluded: set[int]) -> Iterator[Any]:
    seen, pending = set(excluded), [root]
    while pending:
        value = pending.pop()
        if id(value) not in seen and not issubclass(type(value), immutable):
            seen.add(id(value))
            yield value
            pending += parts_of(value) or ()


def _to_rebuild(fresh: list[Any]) -> set[int]:
    """The symbols, whatever a runner could change, and all that leads to either."""
    holders, pending = defaultdict[int, list[Any]](list), []
    for value in fresh:
        if (parts := parts_of(value)) is None:
            raise Untraceable(f"the plan holds a {type(value).__name__}")
        for part in parts:
            holders[id(part)].append(value)
        if type(value) in (Symbol, list, dict, set):
            pending.append(value)
        elif type(value) is FunctionType:
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            pending += [cell for name, cell in cells if name in _rebound(value.__code__)]
    found: set[int] = set()
    while pending:
        if (key := id(pending.pop())) not in found:
            found.add(key)
            pending += holders[key]
    return found


@cache
def _rebound(code: CodeType) -> frozenset[str]:
    """The closure variables that it assigns, as with `nonlocal`."""
    own = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF"}
    return frozenset(own).union(*(_rebound(inner) for inner in code.co_consts if type(inner) is CodeType))


class _Emitter:
    def __init__(self, trace: Trace, rebuilt: set[int]) -> None:
        self._trace, self._rebuilt = trace, rebuilt
        self._variables: dict[int, str] = {}
        self._unfinished: dict[int, list[str]] = {}
        """The objects on the way down, each with the cells through which it refers to itself."""

    def emit(self, value: Any) -> str:
        trace, key = self._trace, id(value)
        if type(value) is Symbol or key not in self._rebuilt:
            return source(trace, value)
        if key in self._unfinished:
            raise Untraceable("the plan holds a cycle")
        if key not in self._variables:
            variable, self._unfinished[key] = trace.new_variable(), []
            trace.emit(f"{variable} = {self._expression(value, variable)}")
            for cell in self._unfinished.pop(key):
                trace.emit(f"{cell}.cell_contents = {variable}")
            self._variables[key] = variable
        return self._variables[key]

    def _expression(self, value: Any, variable: str) -> str:
        kind, constant, parts = type(value), self._trace.constant, parts_of(value) or []
        if kind is CellType and parts and id(parts[0]) in self._unfinished:
            self._unfinished[id(parts[0])].append(variable)
            return f"{constant(CellType)}()"
        sources = list(map(self.emit, parts))
        listed = "".join(f"{part}, " for part in sources)
        if kind is tuple:
            return f"({listed})"
        if kind in (list, set, Shape):
            return f"{constant(torch.Size if kind is Shape else kind)}(({listed}))"
        if isinstance(value, tuple):
            return f"tuple.__new__({constant(kind)}, ({listed}))"
        if kind is FunctionType:
            defaults, *cells = sources
            code, namespace = constant(value.__code__), constant(value.__globals__)
            return f"{constant(kind)}({code}, {namespace}, None, {defaults}, ({', '.join([*cells, ''])}))"
        if kind in (CellType, itemgetter, slice):
            return f"{constant(kind)}({listed})"
        if kind is MethodType:
            return f"{constant(kind)}({constant(value.__func__)}, {listed})"
        keys = list(value if kind is dict else value.keywords if kind is partial else vars(value))
        positional, named = sources[: len(sources) - len(keys)], sources[len(sources) - len(keys) :]
        items = ", ".join(f"{constant(key)}: {part}" for key, part in zip(keys, named, strict=True))
        if kind is partial:
            return f"{constant(kind)}({', '.join(positional)}, **{{{items}}})"
        return f"{{{items}}}" if kind is dict else f"{constant(_record)}({constant(kind)}, {{{items}}})"


def _record(kind: type, fields: dict[str, Any]) -> Any:
    """Without `__init__`, whose checks the guards have made."""
    record: Any = object.__new__(kind)
    object.__setattr__(record, "__dict__", fields)
    return record
