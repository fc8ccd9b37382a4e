"""Runs Python code on symbols, where it can reach the outside only through read-only views.

So tracing has no side effect, and each read leaves a guard: of a global, an attribute, or a function's code.
"""

import enum
import inspect
import math
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Graph, Proxy

from kernport.errors import summarize
from kernport.integrations.models.swapping import may_be_skipped
from kernport.integrations.models.tracing.bytecode import tests_presence, why_untraceable
from kernport.integrations.models.tracing.graphs import name_of
from kernport.integrations.models.tracing.guards import MISSING, Guards
from kernport.integrations.models.tracing.symbols import Recorder, Untraceable, is_literal
from kernport.integrations.models.tracing.views import Globals, View, inside, unwrapped
from kernport.nn.stock import home_of

_OP_HOMES = "torch", "torch._C._nn", "torch._C._linalg", "torch.functional", "torch.nn.functional"
_NOT_POINTWISE = {"mean", "sum", "var", "norm", "layer_norm", "rms_norm", "cat", "stack", "view_as_real"}
_STATIC = ModuleType, type, FunctionType, BuiltinFunctionType


class Sandbox:
    def __init__(self, guards: Guards) -> None:
        self.guards, self.recorder = guards, Recorder(guards)
        self._self: str | None = None
        self._views: list[View] = []
        self._lists: list[tuple[list[Any], list[Any]]] = []
        """Each list that the code got, and what it held then."""
        self._tests_presence = False
        self.inlined: list[str] = []
        """The children whose code is part of the graph."""
        self.obstacles: dict[str, str] = {}
        """Why each of the others without parameters is only called."""

    def trace(self, function: FunctionType, arguments: inspect.BoundArguments, *, is_method: bool) -> Graph:
        """The graph's inputs are the arguments that are tensors, under their parameters' names."""
        arguments.apply_defaults()
        self._self = next(iter(arguments.arguments)) if is_method else None
        for name, value in arguments.arguments.items():
            parameter = arguments.signature.parameters[name]
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                self.guards.require(f"_len({name}) == {len(value)}")
                if value:
                    raise Untraceable(
                        f"its forward is wrapped, or takes {parameter.replace(annotation=parameter.empty)}"
                    )
            elif isinstance(value, Tensor):
                arguments.arguments[name] = self._tensor("placeholder", name, name, value)
            else:
                arguments.arguments[name] = self.watch(name, value, "" if name == self._self else None)
        try:
            result = self._copy(function)(*arguments.args, **arguments.kwargs)
            self.recorder.graph.output(self.recorder.create_arg(result))
        except Exception as error:
            raise Untraceable(f"its code cannot be traced: {summarize(error)}") from error
        finally:
            for view in self._views if self._tests_presence else ():
                self.source_of(view)
        if any(given != before for given, before in self._lists):
            raise Untraceable("its code changes a list")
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
            require(f"_type(_value := {source}) is {constant(type(value))} and _value == {constant(kept)}")
            if type(value) is list:  # a copy, because no other type compares, slices and adds as a list does
                self._lists.append((value[:], kept))
                return self._lists[-1][0]
            return tuple(value) if isinstance(value, tuple) else value
        if isinstance(value, Tensor) and path:
            return self._tensor("get_attr", path, self.guards.variable(source), value)
        if isinstance(value, _STATIC):
            require(f"{source} is {constant(value)}")
            return View(self, constant(value), value, None)
        self._views.append(View(self, source, value, path if isinstance(value, torch.nn.Module) else None))
        return self._views[-1]

    def source_of(self, view: View) -> str:
        """Its name in a guard. A child that is only called needs none, and so costs a call nothing."""
        _, source, value, _ = view._kernport
        if source == self._self or isinstance(value, _STATIC):
            return str(source)
        kind, name = self.guards.constant, self.guards.variable(source)
        if isinstance(value, torch.nn.Module):  # FSDP and `patch` change a module's class
            self.guards.require(f"_isinstance({name}, {kind(torch.nn.Module)})")
        else:
            self.guards.require(f"_type({name}) is {kind(type(value))}")
        return name

    def sources(self) -> dict[str, str]:
        return {
            str(node.target): source
            for node, (source, _) in self.recorder.tensors.items()
            if node.op == "get_attr"
        }

    def _tensor(self, kind: str, target: str, source: str, value: Tensor) -> Proxy:
        self.guards.require(f"_isinstance({source}, {self.guards.constant(Tensor)})")
        for node in self.recorder.tensors:
            if (node.op, node.target) == (kind, target):
                return self.recorder.proxy(node)
        symbol: Proxy = self.recorder.create_proxy(kind, target, (), {})
        self.recorder.tensors[symbol.node] = source, value
        return symbol

    def attribute(self, view: View, name: str) -> Any:
        source, owner, path = inside(view)
        missing = self.guards.constant(MISSING)
        read = f"_getattr({source}, {name!r}, {missing})"
        if isinstance(owner, torch.nn.Module) and name not in vars(owner):
            member, of_class = (
                inspect.getattr_static(owner, name, None),
                f"_getattr(_type({source}), {name!r}, None)",
            )
            if isinstance(member, FunctionType):
                self.guards.require(f"{name!r} not in {source}.__dict__")
                return partial(self.watch(of_class, member), view)
            if isinstance(member, property):  # a guard would run it again, as a parametrization's step
                self.guards.require(f"_isinstance({of_class}, _property)")
                raise Untraceable(f"its {name} is computed")
            for table in "_parameters", "_modules":  # `Module.__getattr__` takes a microsecond
                read = f"{source}.{table}.get({name!r}, {missing})" if name in vars(owner)[table] else read
        if (value := getattr(owner, name, MISSING)) is MISSING:
            self.guards.require(f"{read} is {missing}")
            raise AttributeError(name)
        return self.watch(read, value, None if path is None else f"{path}.{name}".lstrip("."))

    def call(self, view: View, *args: Any, **kwargs: Any) -> Any:
        if isinstance(unwrapped(view), torch.nn.Module):
            return self._call_module(view, args, kwargs)
        source, function, _ = inside(view)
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

    def _call_module(self, view: View, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A child is called as usual, but the code of one that might be an activation is followed."""
        *_, module, path = view._kernport
        if not path:
            return self._inline(view, args, kwargs)
        if not (
            module._parameters or module._buffers or module._modules or "Dropout" in type(module).__name__
        ):
            graph, undo, n_views = self.recorder.graph, self.guards.undoer(), len(self._views)
            before = len(graph.nodes)
            try:
                result = self._inline(view, args, kwargs)
            except (Exception, Untraceable) as error:
                self.obstacles[path] = str(error)
            else:
                if not _NOT_POINTWISE & {*map(name_of, [*graph.nodes][before:])}:
                    self.inlined.append(path)
                    return result
                undo()  # a norm or a rotation, which has a rule of its own
                del self._views[n_views:]
            for node in reversed([*graph.nodes][before:]):
                graph.erase_node(node)
        return self.recorder.create_proxy("call_module", path, args, kwargs)

    def _inline(self, view: View, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        source, module, _ = inside(view)
        is_plain = may_be_skipped(module)
        self.guards.require(f"{self.guards.constant(may_be_skipped)}({source}) is {is_plain}")
        if not is_plain:
            raise Untraceable("it has hooks, or a forward of its own")
        return self.watch(f"_type({source}).forward", type(module).forward)(view, *args, **kwargs)

    def _copy(self, function: FunctionType) -> FunctionType:
        """The same code, with views for all that it can reach."""
        name, code = self.guards.constant(function), function.__code__
        self.guards.require(f"{name}.__code__ is {self.guards.constant(code)}")
        if reason := why_untraceable(code):
            raise Untraceable(reason)
        self._tests_presence |= tests_presence(code)
        cells = tuple(CellType(self._closed_over(cell)) for cell in function.__closure__ or ())
        defaults = tuple(map(self._default, function.__defaults__ or ()))
        copy = FunctionType(code, Globals(self, function.__globals__), None, defaults, cells)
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
        kinds = tuple(map(unwrapped, kinds)) if isinstance(kinds, tuple) else unwrapped(kinds)
        if isinstance(value, View):
            source, value, _ = inside(value)
            self.guards.require(
                f"_isinstance({source}, {self.guards.constant(kinds)}) is {isinstance(value, kinds)}"
            )
        elif isinstance(value, Proxy) and kinds is Tensor and value.node in self.recorder.tensors:
            return True
        elif not is_literal(value):
            raise Untraceable("it branches on a value's type")
        return isinstance(value, kinds)


def _is_constant(value: Any) -> bool:
    return all(map(is_literal, value)) if type(value) in (tuple, list, torch.Size) else is_literal(value)
