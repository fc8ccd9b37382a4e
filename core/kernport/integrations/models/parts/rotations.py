"""Rotary embeddings, in any spelling.

A rotation's graph has two parts. What prepares the tables is small, and runs as it is: picking positions,
merging a multimodal model's sections, repeating entries. What touches q and k is linear in them and in the
tables, so a probe with random tables shows which form it has.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from kernport.integrations.models.calls import left_to
from kernport.integrations.models.parts.rotating import Form, has_dtypes, is_plain, rotate, rotate_broadcast
from kernport.integrations.models.probing import Draws, agree
from kernport.integrations.models.tracing import graphs
from kernport.integrations.models.tracing.graphs import between, name_of
from kernport.integrations.models.variants import Trace, Verdict

_LINEAR = {
    *graphs.CASTS, *graphs.METADATA, "add", "sub", "mul", "neg", "floordiv", "getitem", "chunk", "split",
    "unbind", "cat", "stack", "flatten", "unflatten", "view", "reshape", "view_as_complex", "view_as_real",
}  # fmt: skip
_LARGEST_CONSTANT = 4
"""A larger number in the code would be a size, which probes of other sizes could not vouch for."""


def recognize_rotation(trace: Trace) -> Verdict | None:
    graph = graphs.copy_of(trace.graph)
    result = graphs.result_of(graph)
    results = list(result) if isinstance(result, tuple) else [result]
    if not (1 <= len(results) <= 2 and all(isinstance(each, Node) for each in results)):
        return None
    sources = [{node for node in _values_behind(each) if node.op == "placeholder"} for each in results]
    rotated = [
        sorted(own - set().union(*sources[:at], *sources[at + 1 :]))[:1] for at, own in enumerate(sources)
    ]
    if not all(rotated):
        return None
    inputs = [node for (node,) in rotated]
    tables = _find_tables(graph, inputs)
    nodes = between([*inputs, *tables], result)
    if not (
        1 <= len(tables) <= 2
        and all(name_of(node) in _LINEAR for node in nodes)
        and all(abs(number) <= _LARGEST_CONSTANT for number in graphs.numbers_in(nodes))
        and all(node in nodes or node in between((), tables) for node in graphs.calls_in(graph.nodes))
    ):
        return None
    theirs = partial(graphs.extracted([*inputs, *tables], tuple(results)), None)
    if (form := _find_form(theirs, len(inputs), len(tables))) is None:
        return Verdict(part=None, reason="no kernel has its rotation")
    # Most code gives its tables a dim for the heads, which the kernels would only have to drop again.
    skips = all(name_of(table) == "unsqueeze" and table.args[1:] == (1,) for table in tables)
    given = tuple(each.args[0] if skips else each for each in tables)
    prepare = graphs.extracted(graphs.inputs_of(graph), (*inputs, *given))
    forward = _replacement(form, prepare, len(inputs), skips, isinstance(result, tuple), theirs)
    if not is_plain(form, len(inputs)):
        return Verdict(part="rope", op="rotary_embedding", forward=forward)
    is_rope = skips and inputs == graphs.inputs_of(graph)[:2] and not (form.clockwise or form.sin_first)
    is_rope = is_rope and not {*inputs} & {*between((), given)}  # the tables' dtype may be q's
    for_rope = graphs.extracted(graphs.inputs_of(graph), given) if is_rope else None
    return Verdict(part="rope", op="rope", forward=forward, tables=for_rope)


def _values_behind(node: Node) -> set[Node]:
    """The nodes whose values it depends on, and not just their sizes, dtypes or devices."""
    found, waiting = set(), [node]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            if name_of(node) not in graphs.METADATA:
                waiting += node.all_input_nodes[:1] if name_of(node) == "to" else node.all_input_nodes
    return found


def _find_tables(graph: Graph, inputs: Sequence[Node]) -> list[Node]:
    """What q and k are multiplied by. Where the code derives a table twice, the graph then does so once."""
    sources = {node: [*_values_behind(node) & {*inputs}] for node in graph.nodes}
    tables: dict[Any, Node] = {}
    for node in graph.nodes:
        if name_of(node) == "device" and (found := sources[node.all_input_nodes[0]]):
            node.update_arg(0, found[0])  # or preparing a table would compute that value
        if sources[node] and name_of(node) == "mul":
            for table in [each for each in node.all_input_nodes if not sources[each]]:
                first = tables.setdefault(
                    (table.op, table.target, repr(table.args), repr(table.kwargs)), table
                )
                if first is not table:
                    table.replace_all_uses_with(first)
                    graph.erase_node(table)
    return [*tables.values()]


def _forms(n_tables: int) -> Iterator[Form]:
    pairs = "halves", "interleaved", "deinterleaved"
    if n_tables == 1:  # complex
        return iter([Form("interleaved", True)])
    flags = list(itertools.product((False, True), repeat=3))
    return (
        Form(each, per_pair, sin_first, clockwise)
        for clockwise, sin_first, per_pair in flags
        for each in pairs
    )


def _find_form(theirs: Callable[..., Any], n_inputs: int, n_tables: int) -> Form | None:
    draw = Draws()

    def example(
        form: Form, leading: Sequence[int], size: int, rotated: int, heads_at: int = 1
    ) -> list[Tensor]:
        def shape(heads: int, width: int) -> list[int]:
            return [*leading[:heads_at], heads, *leading[heads_at:], width]

        cos, sin = (draw(*shape(1, rotated // (1 + form.per_pair))).detach() for _ in range(2))
        tables = [cos, sin] if n_tables == 2 else [torch.complex(cos, sin)]
        return [*[draw(*shape(heads, size)) for heads in (6, 5)[:n_inputs]], *tables]

    def confirms(form: Form, *sizes: Any) -> bool:
        def ours(*tensors: Tensor) -> Any:
            return rotate_broadcast(form, tensors[:n_inputs], tensors[n_inputs:])

        return agree(theirs, ours, example(form, *sizes))

    for form in _forms(n_tables):
        if confirms(form, (2, 5), 12, 12) and confirms(form, (5, 7), 20, 20, 2):
            partial_forms = (form._replace(is_partial=True, at_end=at_end) for at_end in (False, True))
            form = next((each for each in partial_forms if confirms(each, (2, 5), 20, 8)), form)
            form = form._replace(ranks=(3, 4) if confirms(form, (5,), 12, 12) else (4,))
            tensors = example(form, (2, 5), 12, 12)
            inputs, tables = [x.detach().bfloat16() for x in tensors[:n_inputs]], tensors[n_inputs:]
            by_token = theirs(*[x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs], *tables)[0]
            narrow = theirs(*inputs, *[x if x.is_complex() else x.bfloat16() for x in tables])[0]
            if narrow.dtype == torch.bfloat16:
                return form._replace(
                    contiguous=by_token.is_contiguous(), keeps_dtype=by_token.dtype == narrow.dtype
                )
    return None


def _replacement(
    form: Form,
    prepare: Callable[..., Any],
    count: int,
    skips: bool,
    is_tuple: bool,
    theirs: Callable[..., Any],
) -> Callable[..., Any]:
    def forward(module: Any, *arguments: Tensor) -> Any:
        tensors = prepare(module, *arguments)
        inputs, tables = tensors[:count], tensors[count:]
        fits = has_dtypes(form, inputs, tables)
        results = rotate(form, inputs, tables) if fits and skips else None
        if results is None:
            tables = [table.unsqueeze(1) for table in tables] if skips else tables
            results = rotate_broadcast(form, inputs, tables) if fits else None
        if results is None:
            results = left_to(theirs, "rope", "no kernel has its shapes or its dtypes")(*inputs, *tables)
        return results if is_tuple else results[0]

    return forward
