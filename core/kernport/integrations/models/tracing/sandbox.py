"""Runs Python code on symbols, where it can reach the outside only through read-only views.

So tracing has no side effect, and each read leaves a guard: of a global, an attribute, or a function's code.
"""

import builtins
import dis
import enum
import inspect
import math
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import pairwise
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Graph, Proxy

from kernport.errors import summarize
from kernport.integrations.models.swapping import may_be_skipped
from kernport.integrations.models.tracing.graphs import name_of
from kernport.integrations.models.tracing.guards import MISSING, Guards
from kernport.integrations.models.tracing.symbols import Recorder, Untraceable, is_literal
from kernport.nn.stock import home_of

_OP_HOMES = "torch", "torch._C._nn", "torch._C._linalg", "torch.functional", "torch.nn.functional"
_BUILTINS = [
    "abs",
    "bool",
    "dict",
    "enumerate",
    "float",
    "int",
    "len",
    "list",
    "max",
    "min",
    "range",
    "reversed",
    "slice",
    "sum",
    "tuple",
    "zip",
]
_UNTRACEABLE = {
    **dict.fromkeys(("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"), "it stores a value"),
    **dict.fromkeys(("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"), "it has a `with` or a `try` block"),
    "IMPORT_NAME": "it imports a module",
}


class Sandbox:
    def __init__(self, guards: Guards) -> None:
        self.guards, self.recorder = guards, Recorder(guards)
        self.inlined: list[str] = []
        """The children whose code is part of the graph."""
        self.obstacles: dict[str, str] = {}
        """Why each of the others without parameters is only called."""

    def trace(self, function: FunctionType, arguments: inspect.BoundArguments, *, is_method: bool) -> Graph:
        """The graph's inputs are the arguments that are tensors, under their parameters' names."""
        arguments.apply_defaults()
        for position, (name, value) in enumerate(arguments.arguments.items()):
            parameter = arguments.signature.parameters[name]
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                self.guards.require(f"len({name}) == {len(value)}")
                if value:
                    raise Untraceable(
                        f"its forward is wrapped, or takes {parameter.replace(annotation=parameter.empty)}"
                    )
            elif isinstance(value, Tensor):
                arguments.arguments[name] = self._tensor("placeholder", name, name, value)
            else:
                arguments.arguments[name] = self.watch(
                    name, value, "" if is_method and not position else None
                )
        try:
            result = self._copy(function)(*arguments.args, **arguments.kwargs)
            self.recorder.graph.output(self.recorder.create_arg(result))
        except Exception as error:
            raise Untraceable(f"its code cannot be traced: {summarize(error)}") from error
        for node in self.recorder.graph.nodes:
            if name_of(node) in ("eq", "ne") and not node.users:  # a branch's, which is now a guard
                self.recorder.graph.erase_node(node)
            # One of several results may be None, which code can test for unseen.
            if name_of(node) == "getitem" and node.args[0].op == "call_module" and type(node.args[1]) is int:
                raise Untraceable(f"its {node.args[0].target} gives several results")
        return self.recorder.graph

    def watch(self, source: str, value: Any, path: str | None = None) -> Any:
        """What the code gets for `value`. `source` reads it in a guard; `path` leads to it from `self`."""
        require, constant = self.guards.require, self.guards.constant
        if value is None or isinstance(value, bool | enum.Enum | torch.dtype):
            require(f"{source} is {constant(value)}")
            return value
        if _is_constant(value):
            kept = value[:] if type(value) is list else value
            require(f"type(_value := {source}) is {constant(type(value))} and _value == {constant(kept)}")
            return tuple(value) if isinstance(value, list | tuple) else value
        if isinstance(value, Tensor) and path:
            return self._tensor("get_attr", path, source, value)
        if isinstance(value, ModuleType | type | FunctionType | BuiltinFunctionType):
            require(f"{source} is {constant(value)}")
            return _View(self, constant(value), value, None)
        if isinstance(value, torch.nn.Module):
            require(f"isinstance({(source := self.guards.variable(source))}, {constant(torch.nn.Module)})")
            return _View(self, source, value, path)
        require(f"type({(source := self.guards.variable(source))}) is {constant(type(value))}")
        return _View(self, source, value, None)

    def _tensor(self, kind: str, target: str, source: str, value: Tensor) -> Proxy:
        self.guards.require(f"isinstance({source}, {self.guards.constant(Tensor)})")
        for node in self.recorder.tensors:
            if (node.op, node.target) == (kind, target):
                return self.recorder.proxy(node)
        symbol: Proxy = self.recorder.create_proxy(kind, target, (), {})
        self.recorder.tensors[symbol.node] = source, value
        return symbol

    def attribute(self, view: "_View", name: str) -> Any:
        source, owner, path = _inside(view)
        missing = self.guards.constant(MISSING)
        if isinstance(owner, torch.nn.Module) and name not in vars(owner):
            member = getattr(type(owner), name, None)
            if isinstance(member, FunctionType) and not isinstance(
                inspect.getattr_static(owner, name), staticmethod
            ):
                self.guards.require(f"{name!r} not in {source}.__dict__")
                return partial(self.watch(f"getattr(type({source}), {name!r}, None)", member), view)
        read, value = f"getattr({source}, {name!r}, {missing})", getattr(owner, name, MISSING)
        if value is MISSING:
            self.guards.require(f"{read} is {missing}")
            raise AttributeError(name)
        return self.watch(read, value, None if path is None else f"{path}.{name}".lstrip("."))

    def call(self, view: "_View", *args: Any, **kwargs: Any) -> Any:
        source, function, _ = _inside(view)
        if isinstance(function, torch.nn.Module):
            return self._call_module(view, args, kwargs)
        if isinstance(function, partial):
            self.guards.require(
                f"not {source}.args and {source}.keywords == {self.guards.constant({**function.keywords})}"
            )
            if not function.args and all(map(is_literal, function.keywords.values())):
                return view.func(*args, **function.keywords | kwargs)
        if isinstance(function, MethodType):
            return self.attribute(view, "__func__")(self.attribute(view, "__self__"), *args, **kwargs)
        if (
            isinstance(function, BuiltinFunctionType)
            and function.__self__ is math
            and all(map(is_literal, args))
        ):
            return function(*args)
        home = function.__module__ if isinstance(function, BuiltinFunctionType) else home_of(function)
        if home in (*_OP_HOMES, "math"):
            return self.recorder.create_proxy("call_function", function, args, kwargs)
        if isinstance(function, FunctionType):
            return self._copy(function)(*args, **kwargs)
        raise Untraceable(f"it calls {getattr(function, '__qualname__', type(function).__name__)}")

    def _call_module(self, view: "_View", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A child is called as usual, but the code of one that might be an activation is followed."""
        _, module, path = _inside(view)
        if not path:
            return self._inline(view, args, kwargs)
        if not (
            module._parameters or module._buffers or module._modules or "Dropout" in type(module).__name__
        ):
            graph, last = self.recorder.graph, next(iter(reversed(self.recorder.graph.nodes)))
            try:
                result = self._inline(view, args, kwargs)
            except (Exception, Untraceable) as error:
                self.obstacles[path] = str(error)
                for node in [node for node in reversed(graph.nodes) if node > last]:
                    graph.erase_node(node)
            else:
                self.inlined.append(path)
                return result
        return self.recorder.create_proxy("call_module", path, args, kwargs)

    def _inline(self, view: "_View", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        source, module, _ = _inside(view)
        is_plain = may_be_skipped(module)
        self.guards.require(f"{self.guards.constant(may_be_skipped)}({source}) is {is_plain}")
        if not is_plain:
            raise Untraceable("it has hooks, or a forward of its own")
        return self.watch(f"type({source}).forward", type(module).forward)(view, *args, **kwargs)

    def _copy(self, function: FunctionType) -> FunctionType:
        """The same code, with views for all that it can reach."""
        name, code = self.guards.constant(function), function.__code__
        self.guards.require(f"{name}.__code__ is {self.guards.constant(code)}")
        if reason := _why_untraceable(code):
            raise Untraceable(reason)
        cells = tuple(CellType(self._closed_over(cell)) for cell in function.__closure__ or ())
        defaults = tuple(map(self._default, function.__defaults__ or ()))
        copy = FunctionType(code, _Globals(self, function.__globals__), None, defaults, cells)
        copy.__kwdefaults__ = {
            key: self._default(each) for key, each in (function.__kwdefaults__ or {}).items()
        }
        return copy

    def _default(self, value: Any) -> Any:
        return value if is_literal(value) else self.watch(self.guards.constant(value), value)

    def _closed_over(self, cell: CellType) -> Any:
        held = self.guards.constant(cell.cell_contents)
        # torch.compile cannot read a cell from outside.
        is_compiling, source = self.guards.constant(is_dynamo_compiling), self.guards.constant(cell)
        self.guards.require(f"{is_compiling}() or {source}.cell_contents is {held}")
        return self.watch(held, cell.cell_contents)

    def is_instance(self, value: Any, kinds: Any) -> bool:
        kinds = tuple(map(_real, kinds)) if isinstance(kinds, tuple) else _real(kinds)
        if isinstance(value, _View):
            source, value, _ = _inside(value)
            self.guards.require(
                f"isinstance({source}, {self.guards.constant(kinds)}) is {isinstance(value, kinds)}"
            )
        elif isinstance(value, Proxy) and kinds is Tensor and value.node in self.recorder.tensors:
            return True
        elif not is_literal(value):
            raise Untraceable("it branches on a value's type")
        return isinstance(value, kinds)


class _View:
    """Any object from outside. It can be read and called, and nothing else."""

    def __init__(self, sandbox: Sandbox, source: str, value: Any, path: str | None) -> None:
        self.__dict__["_kernport"] = sandbox, source, value, path

    def __getattr__(self, name: str) -> Any:
        return self._kernport[0].attribute(self, name)

    def __getitem__(self, key: Any) -> Any:
        sandbox, source, value, _ = self._kernport
        return sandbox.watch(f"{source}[{key!r}]", value[key]) if is_literal(key) else self._refuse()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._kernport[0].call(self, *args, **kwargs)

    def _refuse(self, *args: Any) -> NoReturn:
        raise Untraceable(f"it depends on a {type(self._kernport[2]).__name__}")

    __bool__ = __eq__ = __iter__ = __str__ = __repr__ = _refuse


def _inside(view: _View) -> tuple[str, Any, str | None]:
    _, source, value, path = view._kernport
    return source, value, path


def _real(value: Any) -> Any:
    return _inside(value)[1] if isinstance(value, _View) else value


class _Globals(dict[str, Any]):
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
            _real(caller.f_locals["__class__"]),
            caller.f_locals[caller.f_code.co_varnames[0]],
        )

    def __getattr__(self, name: str) -> Any:
        sandbox, cls, view = self._kernport
        bases = type(_real(view)).__mro__
        base = next(each for each in bases[bases.index(cls) + 1 :] if name in vars(each))
        return partial(sandbox.watch(f"{sandbox.guards.constant(base)}.{name}", vars(base)[name]), view)


def global_reader(names: dict[str, Any], name: str) -> Callable[[], Any]:
    """It reads as the code does, so torch.compile guards that one name."""
    reader: Callable[[], Any] = eval(f"lambda: {name}", names)
    return reader


def _introspect(function: Callable[..., Any], owner: Any, *args: Any) -> Any:
    if not isinstance(owner, _View):
        raise Untraceable("it branches on a value's attributes")
    return function(owner, *args)


def _is_constant(value: Any) -> bool:
    return all(map(is_literal, value)) if type(value) in (tuple, list, torch.Size) else is_literal(value)


@lru_cache(maxsize=1024)
def _why_untraceable(code: CodeType) -> str | None:
    """What no view or symbol would notice."""
    for before, step in pairwise([None, *dis.get_instructions(code)]):
        assert step is not None
        if step.opname in _UNTRACEABLE:
            return _UNTRACEABLE[step.opname]
        if step.opname == "STORE_DEREF" and step.argval in code.co_freevars:
            return _UNTRACEABLE["STORE_GLOBAL"]
        if step.opname == "IS_OP" and before and before.opname != "LOAD_CONST":
            return "it compares objects with `is`"
    nested = (_why_untraceable(each) for each in code.co_consts if isinstance(each, CodeType))
    return next(filter(None, nested), None)
