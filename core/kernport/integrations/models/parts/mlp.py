"""An MLP's activation and gate, and its projections where those are plain or have LoRA adapters."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Graph, Node

from kernport.integrations.models.calls import LAUNCH_BOUND, is_launch_bound, is_row_major, left_to
from kernport.integrations.models.parts.projections import is_projection, projected, shared, through_mlp
from kernport.integrations.models.probing import Draws, agree
from kernport.integrations.models.tracing import graphs
from kernport.integrations.models.tracing.graphs import between, name_of
from kernport.integrations.models.variants import Readers, Trace, Verdict
from kernport.nn.gated import OPS, project_activated, project_gated
from kernport.ops import mlp_activation
from kernport.specs.common import is_floating
from kernport.specs.gated.activations import ACTIVATIONS

_NONLINEAR = {"silu", "gelu", "relu", "sigmoid", "tanh", "erf"}
_POINTWISE = {*_NONLINEAR, *graphs.ARITHMETIC}
_SCALES = 1.0, 3.0, 0.01, 30.0, 3000.0


class _Activation(NamedTuple):
    name: str
    input: Node
    nodes: list[Node]


def recognize_mlp(trace: Trace) -> Verdict | None:
    graph, ops = graphs.copy_of(trace.graph), []
    for node in [*reversed(graph.nodes)]:
        if not node._erased and (op := _fuse_gate(graph, node) or _fuse_activation(graph, node)):
            ops.append(op)
    if ops:
        projections = _projections(graph, trace)
        readers = _readers(graph, projections)
        layers = _fuse_projections(graph, projections)
        return Verdict(part="mlp", op=ops[0], forward=graphs.compiled(graph), readers=readers, mlp=layers)
    for path, reason in trace.obstacles.items():
        return Verdict(part=None, reason=f"its {path} cannot be fused: {reason}")
    names = {name_of(node) for node in graphs.calls_in(graph.nodes)} - graphs.METADATA - graphs.CASTS
    if "call_module" in names and (others := sorted(names - graphs.ARITHMETIC - {"call_module"})):
        return Verdict(part=None, reason=f"no kernel has an activation with {', '.join(others)}")
    return None


def _activation_ending_at(end: Any) -> _Activation | None:
    """The longest run of pointwise ops on one tensor that computes a known activation, and nothing else."""
    if not (isinstance(end, Node) and name_of(end) in _POINTWISE):
        return None
    for start in between((), end)[:-1]:
        nodes = between([start], end)
        if (
            all(name_of(node) in _POINTWISE for node in nodes)
            and any(name_of(node) in _NONLINEAR for node in nodes)
            and all({*node.users} <= {*nodes} for node in nodes[:-1])
        ):
            theirs, draw = partial(graphs.extracted([start], end), None), Draws()
            for name in ACTIVATIONS:
                ours = partial(mlp_activation, activation=name)
                if all(agree(theirs, ours, [draw(256, scale=scale)]) for scale in _SCALES):
                    return _Activation(name, start, nodes)
    return None


def _fuse_gate(graph: Graph, product: Node) -> str | None:
    if name_of(product) != "mul" or len(product.all_input_nodes) != 2 or product.kwargs:
        return None
    for activated, up in product.all_input_nodes, product.all_input_nodes[::-1]:
        found = _activation_ending_at(activated)
        if not found or len(activated.users) > 1:
            continue
        name, gate, nodes = found
        if _are_halves(gate, up) and {*gate.users} <= {*nodes} and len(up.users) == 1:
            (halves,) = gate.all_input_nodes
            _replace(graph, [halves, gate, up, *nodes, product], _activated, halves.args[0], name, True)
            return "mlp_activation"
        if name in OPS:
            _replace(graph, [*nodes, product], _gated, gate, up, name)
            return OPS[name]
    return None


def _are_halves(gate: Node, up: Node) -> bool:
    """Whether they are `gate, up = x.chunk(2, -1)`."""
    if (name_of(gate), name_of(up)) != ("getitem", "getitem"):
        return False
    halves: Any = gate.args[0]
    return (
        (gate.args, up.args) == ((halves, 0), (halves, 1))
        and name_of(halves) == "chunk"
        and len(halves.users) == 2
        and {**dict(zip(("chunks", "dim"), halves.args[1:], strict=False)), **halves.kwargs}
        == {"chunks": 2, "dim": -1}
    )


def _fuse_activation(graph: Graph, end: Node) -> str | None:
    found = _activation_ending_at(end)
    # A lone SiLU is no MLP's.
    if not found or found.name == "silu" or name_of(found.input) not in ("call_module", "linear"):
        return None
    _replace(graph, found.nodes, _activated, found.input, found.name, False)
    return "mlp_activation"


def _replace(graph: Graph, nodes: Sequence[Node], function: Callable[..., Any], *args: Any) -> None:
    """The function also takes over a call of the module that alone reads the last of `nodes`."""
    readers, down = [*nodes[-1].users], None
    if (
        len(readers) == 1
        and readers[0].op == "call_module"
        and len(readers[0].args) == 1
        and not readers[0].kwargs
    ):
        nodes = [*nodes, *readers]
        with graph.inserting_before(readers[0]):
            down = graph.get_attr(str(readers[0].target))
    with graph.inserting_before(nodes[-1]):
        nodes[-1].replace_all_uses_with(graph.call_function(function, (*args, down)))
    for node in reversed(nodes):
        graph.erase_node(node)


def _projections(graph: Graph, trace: Trace) -> list[Node]:
    found = []
    for node in graph.nodes:
        if node.op == "call_module" and len(node.args) == 1 and not node.kwargs:
            answer = is_projection(trace.module._modules.get(node.target))
            child = f"{trace.self_name}._modules.get({node.target!r})"
            trace.guards.require(f"{trace.guards.constant(is_projection)}({child}) is {answer}")
            found += [node] * answer
    return found


def _readers(graph: Graph, projections: Sequence[Node]) -> Readers | None:
    inputs = graphs.inputs_of(graph)
    if len(inputs) != 1 or not {*inputs[0].users} <= {*projections}:
        return None
    return Readers(str(inputs[0].target), tuple(str(user.target) for user in inputs[0].users))


def _fuse_projections(graph: Graph, projections: Sequence[Node]) -> tuple[str, ...]:
    """It names the three that join their gate, if any do."""
    joins: tuple[str, ...] = ()
    for node in [node for node in graph.nodes if node.target is _gated and node.args[-1] is not None]:
        gate, up, activation, down = node.args
        first, second = sorted(both := (gate, up))
        is_next = graphs.calls_in(each for each in graph.nodes if first < each < node) == [second]
        if (
            is_next
            and all(each in projections and len(each.users) == 1 for each in both)
            and gate.args == up.args
        ):
            with graph.inserting_before(node):
                layers = [graph.get_attr(each.target) for each in both]
            node.target, node.args = _mlp, (*gate.args, *layers, down, activation, gate is first)
            joins = tuple(str(each.target) for each in (gate, up, down))
            for each in both:
                graph.erase_node(each)
    for node in [node for node in projections if not node._erased]:
        with graph.inserting_before(node):
            child = graph.get_attr(str(node.target))
            node.op, node.target, node.args = (
                "call_function",
                projected,
                (child, *node.args),
            )
    return joins


def _mlp(x: Any, gate: Any, up: Any, down: Any, activation: str, is_gate_first: bool) -> Any:
    if (y := through_mlp(x, gate, up, down, activation)) is not None:
        return y
    layers = (gate, up) if is_gate_first else (up, gate)
    first, second = shared(x, *layers) or [layer(x) for layer in layers]
    return (
        _gated(first, second, activation, down) if is_gate_first else _gated(second, first, activation, down)
    )


def _gated(gate: Tensor, up: Tensor, activation: str, down: Any) -> Any:
    if is_floating(gate, up) and gate.shape == up.shape and is_row_major(gate) and is_row_major(up):
        return project_gated(gate, up, activation, down)
    y = left_to(ACTIVATIONS[activation], OPS[activation], "no kernel has its shapes or its layout")(gate) * up
    return y if down is None else down(y)


def _activated(x: Tensor, activation: str, gated: bool, down: Any) -> Any:
    if not gated and is_dynamo_compiling() and not torch.is_grad_enabled():
        reason = "the compiler fuses it with the projection's bias"
    elif not gated and activation in ("gelu", "gelu_tanh") and is_launch_bound(x):
        reason = LAUNCH_BOUND
    elif is_floating(x) and is_row_major(x):
        return project_activated(x, activation, gated, down)
    else:
        reason = "no kernel has its layout"
    gate, up = x.chunk(2, -1) if gated else (x, None)
    y = left_to(ACTIVATIONS[activation], "mlp_activation", reason)(gate)
    y = y if up is None else y * up
    return y if down is None else down(y)
