"""Reads traced graphs, and compiles parts of them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from kernport.launch.codegen import unrolled

_SYNONYMS = {"truediv": "div", "concat": "cat", "linalg_vector_norm": "norm", "type": "to", "type_as": "to"}

METADATA = frozenset({"dtype", "device", "shape", "size", "dim", "ndim"})
CASTS = frozenset({"to", "float", "contiguous"})
ARITHMETIC = frozenset({"add", "sub", "mul", "div", "neg", "pow", "square"})


def name_of(node: Node) -> str:
    """An op's name, the same for a function, a method and an operator. Other nodes give their kind."""
    if node.op not in ("call_function", "call_method"):
        return node.op
    if node.target is getattr:
        return str(node.args[1])
    name = node.target if isinstance(node.target, str) else node.target.__name__
    return _SYNONYMS.get(name, name)


def calls_in(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.op.startswith("call_")]


def inputs_of(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def result_of(graph: Graph) -> Any:
    return next(iter(reversed(graph.nodes))).args[0]


def numbers_in(nodes: Iterable[Node]) -> list[Any]:
    found: list[Any] = []
    for node in nodes:
        map_aggregate((node.args, node.kwargs), found.append)
    return list(dict.fromkeys(value for value in found if type(value) in (int, float)))


def between(starts: Collection[Node], ends: Any) -> list[Node]:
    """The nodes that `ends` need, back to `starts` and without those, in the graph's order."""
    found: set[Node] = set()
    waiting: list[Node] = []
    map_arg(ends, waiting.append)
    while waiting:
        if (node := waiting.pop()) not in found and node not in starts:
            found.add(node)
            waiting += node.all_input_nodes
    return sorted(found)


def copy_of(graph: Graph) -> Graph:
    copy = Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def compiled(graph: Graph) -> Callable[..., Any]:
    """A function of the module and the graph's inputs."""
    code = graph.python_code("self")
    return unrolled(code.src.replace("def forward(", "def unrolled(", 1), **code.globals)


def extracted(starts: Sequence[Node], ends: Any) -> Callable[..., Any]:
    """A function of the module and the values of `starts`, which gives those of `ends`."""
    graph = Graph()
    copies = {node: graph.placeholder(f"input{index}") for index, node in enumerate(starts)}
    for node in between(starts, ends):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(map_arg(ends, copies.__getitem__))
    return compiled(graph)
