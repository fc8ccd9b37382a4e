"""What traced code gets in place of its globals, its `self`, and any other object from outside."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from kernport.integrations.models.tracing.symbols import Untraceable, is_literal

if TYPE_CHECKING:
    from kernport.integrations.models.tracing.sandbox import Sandbox

_BUILTINS = {
    "abs", "bool", "dict", "enumerate", "float", "int", "len", "list", "max", "min", "range", "reversed",
    "slice", "sum", "tuple", "zip",
}  # fmt: skip


class View:
    """Any object from outside. It can be read and called, and nothing else."""

    def __init__(self, sandbox: Sandbox, source: str, value: Any, path: str | None) -> None:
        self.__dict__["_kernport"] = sandbox, source, value, path

    def __getattr__(self, name: str) -> Any:
        return self._kernport[0].attribute(self, name)

    def __getitem__(self, key: Any) -> Any:
        source, value, _ = inside(self)
        return (
            self._kernport[0].watch(f"{source}[{key!r}]", value[key]) if is_literal(key) else self._refuse()
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._kernport[0].call(self, *args, **kwargs)

    def _refuse(self, *args: Any) -> NoReturn:
        raise Untraceable(f"it depends on a {type(self._kernport[2]).__name__}")

    __bool__ = __eq__ = __iter__ = __str__ = __repr__ = _refuse


def inside(view: View) -> tuple[str, Any, str | None]:
    sandbox, _, value, path = view._kernport
    return sandbox.source_of(view), value, path


def unwrapped(value: Any) -> Any:
    return value._kernport[2] if isinstance(value, View) else value


class Globals(dict[str, Any]):
    def __init__(self, sandbox: Sandbox, real: dict[str, Any]) -> None:
        self._sandbox, self._real = sandbox, real

    def __missing__(self, name: str) -> Any:
        if name in self._real:
            reader = self._sandbox.guards.constant(global_reader(self._real, name))
            self[name] = self._sandbox.watch(f"{reader}()", self._real[name])
            return self[name]
        if name in _BUILTINS:
            return getattr(builtins, name)
        if name in ("getattr", "hasattr"):
            return partial(_introspect, getattr(builtins, name))
        if name == "isinstance":
            return self._sandbox.is_instance
        if name == "super":
            return partial(_Super, self._sandbox)
        raise Untraceable(f"it uses {name}")


class _Super:
    """`super()`, for a call of a method."""

    def __init__(self, sandbox: Sandbox) -> None:
        caller = sys._getframe(1)
        self._kernport = (
            sandbox,
            unwrapped(caller.f_locals["__class__"]),
            caller.f_locals[caller.f_code.co_varnames[0]],
        )

    def __getattr__(self, name: str) -> Any:
        sandbox, cls, view = self._kernport
        bases = type(unwrapped(view)).__mro__
        base = next(each for each in bases[bases.index(cls) + 1 :] if name in vars(each))
        return partial(sandbox.watch(f"{sandbox.guards.constant(base)}.{name}", vars(base)[name]), view)


def global_reader(names: dict[str, Any], name: str) -> Callable[[], Any]:
    """It reads as the code does, so torch.compile guards that one name."""
    reader: Callable[[], Any] = eval(f"lambda: {name}", names)
    return reader


def _introspect(function: Callable[..., Any], owner: Any, *args: Any) -> Any:
    if not isinstance(owner, View):
        raise Untraceable("it branches on a value's attributes")
    return function(owner, *args)
