"""The values that stand for tensors and their sizes in a trace."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from kernport.integrations.models.tracing.graphs import name_of
from kernport.integrations.models.tracing.guards import Guards


class Untraceable(BaseException):
    """Its message says why no graph can stand for the code."""


class Symbol(Proxy):
    """Unlike a `Proxy`, it keeps `x *= y` in place."""

    def __len__(self) -> int:
        raise TypeError("it takes a tensor's length")  # which unpacking with a star passes over


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: self.tracer.create_proxy("call_function", function, (self, other), {})


for _name in "iadd", "isub", "imul", "itruediv", "ipow":
    setattr(Symbol, f"__{_name}__", _in_place(getattr(operator, _name)))


class Recorder(GraphAppendingTracer):
    def __init__(self, guards: Guards) -> None:
        super().__init__(Graph())
        self.guards = guards
        self.tensors: dict[Node, tuple[str, Tensor]] = {}
        """The inputs and the parameters, each with its expression for a guard."""

    def proxy(self, node: Node) -> Proxy:
        return Symbol(node, self)

    def to_bool(self, obj: Proxy) -> bool:
        """A branch on the dtype of an input or a parameter gets a guard."""
        read: Any
        read, other = obj.node.args if name_of(obj.node) in ("eq", "ne") else (None, None)
        is_dtype = isinstance(read, Node) and name_of(read) == "dtype" and isinstance(other, torch.dtype)
        if not (is_dtype and (found := self.tensors.get(read.all_input_nodes[0]))):
            raise Untraceable("it branches on its input")
        source, is_equal = found[0], found[1].dtype == other
        self.guards.require(f"({source}.dtype == {self.guards.constant(other)}) is {is_equal}")
        return is_equal == (name_of(obj.node) == "eq")

    def iter(self, obj: Proxy) -> Iterator[Any]:
        """For what has a known length, and for `*x.shape[:-1]`, whose rank stays open."""
        node: Any = obj.node
        items: Any = obj
        pieces = node.args[1] if len(node.args) > 1 else None
        if name_of(node) == "chunk" and isinstance(pieces, int):
            return iter([items[index] for index in range(pieces)])
        if name_of(node) == "split" and isinstance(pieces, tuple | list):
            return iter([items[index] for index in range(len(pieces))])
        if _is_shape(node):
            return iter([_Sizes(items[:-1]), items[-1]])
        if name_of(node) == "getitem" and _is_shape(node.args[0]) and isinstance(pieces, slice):
            return iter([_Sizes(obj)])
        raise Untraceable("it loops over its input")

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *others: Any, **named: Any) -> Any:
        if target in ("view", "reshape") and len(args) > 1 and isinstance(args[1], _Sizes):
            args = args[0], args[1].sizes + args[2:]
        return super().create_proxy(kind, target, args, kwargs, *others, **named)

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Proxy | tuple | list | dict | slice) or is_literal(a):
            return super().create_arg(a)
        raise Untraceable("it passes on a value that is neither a tensor nor a constant")


class _Sizes:
    """Any number of sizes, which may only start a new shape."""

    def __init__(self, sizes: Any) -> None:
        self.sizes = sizes


def _is_shape(node: Node) -> bool:
    return name_of(node) == "shape" or (name_of(node) == "size" and len(node.args) == 1 and not node.kwargs)


def is_literal(value: Any) -> bool:
    return value is None or value is ... or type(value) in (bool, int, float, str, torch.dtype)
