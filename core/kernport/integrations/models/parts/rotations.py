"""Rotary embeddings, in any spelling.

A rotation's graph has two parts. What prepares the tables is small, and runs as it is: picking positions,
merging a multimodal model's sections, repeating entries. What touches q and k is linear in them and in the
tables, so a probe with random tables shows which form it has.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from kernport.integrations.models.calls import left_to
from kernport.integrations.models.probing import Draws, agree
from kernport.integrations.models.tracing import graphs
from kernport.integrations.models.tracing.graphs import between, name_of
from kernport.integrations.models.variants import Trace, Verdict
from kernport.ops import rope, rotary_embedding
from kernport.specs.common import is_autocast, is_floating

_LINEAR = {
    *graphs.CASTS, *graphs.METADATA, "add", "sub", "mul", "neg", "floordiv", "getitem", "chunk", "split",
    "unbind", "cat", "stack", "flatten", "unflatten", "view", "reshape", "view_as_complex", "view_as_real",
}  # fmt: skip
_LARGEST_CONSTANT = 4
"""A larger number in the code would be a size, which probes of other sizes could not vouch for."""


class _Form(NamedTuple):
    pairs: str
    per_pair: bool
    sin_first: bool = False
    clockwise: bool = False
    is_partial: bool = False
    """Whether the code takes tables that cover only a part of a head."""
    at_end: bool = False
    ranks: tuple[int, ...] = (3, 4)
    contiguous: bool = False
    keeps_dtype: bool = False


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
    prepare = graphs.extracted(graphs.inputs_of(graph), (*inputs, *tables))
    forward = _replacement(form, prepare, theirs, len(inputs), isinstance(result, tuple))
    return Verdict(
        part="rope", op="rope" if _is_plain(form, len(inputs)) else "rotary_embedding", forward=forward
    )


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


def _forms(n_tables: int) -> Iterator[_Form]:
    pairs = "halves", "interleaved", "deinterleaved"
    if n_tables == 1:  # complex
        return iter([_Form("interleaved", True)])
    return (_Form(*each[::-1]) for each in itertools.product(*[(False, True)] * 3, pairs))


def _find_form(theirs: Callable[..., Any], n_inputs: int, n_tables: int) -> _Form | None:
    draw = Draws()

    def example(
        form: _Form, leading: Sequence[int], size: int, rotated: int, heads_at: int = 1
    ) -> list[Tensor]:
        def shape(heads: int, width: int) -> list[int]:
            return [*leading[:heads_at], heads, *leading[heads_at:], width]

        cos, sin = (draw(*shape(1, rotated // (1 + form.per_pair))).detach() for _ in range(2))
        tables = [cos, sin] if n_tables == 2 else [torch.complex(cos, sin)]
        return [*[draw(*shape(heads, size)) for heads in (6, 5)[:n_inputs]], *tables]

    def confirms(form: _Form, *sizes: Any) -> bool:
        return agree(
            theirs,
            lambda *tensors: _rotate(form, tensors[:n_inputs], tensors[n_inputs:]),
            example(form, *sizes),
        )

    for form in _forms(n_tables):
        if confirms(form, (2, 5), 12, 12) and confirms(form, (5, 7), 20, 20, 2):
            partial_forms = (form._replace(is_partial=True, at_end=at_end) for at_end in (False, True))
            form = next((each for each in partial_forms if confirms(each, (2, 5), 20, 8)), form)
            form = form._replace(
                ranks=(3, 4) if confirms(form, (5,), 12, 12) else (4,),
            )
            tensors = example(form, (2, 5), 12, 12)
            inputs, tables = [x.detach().bfloat16() for x in tensors[:n_inputs]], tensors[n_inputs:]
            by_token = theirs(*[x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs], *tables)[0]
            narrow = theirs(*inputs, *[x if x.is_complex() else x.bfloat16() for x in tables])[0]
            if narrow.dtype == torch.bfloat16:
                return form._replace(
                    contiguous=by_token.is_contiguous(), keeps_dtype=by_token.dtype == narrow.dtype
                )
    return None


def _is_plain(form: _Form, n_inputs: int) -> bool:
    return (
        form.pairs == "halves" and n_inputs == 2 and not (form.per_pair or form.is_partial or form.contiguous)
    )


def _rotate(form: _Form, inputs: Sequence[Tensor], tables: Sequence[Tensor]) -> tuple[Tensor, ...] | None:
    """None if the shapes are not those of heads that share their tables."""
    q, k, cos, sin = inputs[0], inputs[-1], tables[0], tables[-1]
    if not (
        q.dim() in form.ranks and k.dim() == q.dim() and 2 <= cos.dim() <= q.dim() and cos.shape == sin.shape
    ):
        return None
    if len(tables) == 1:
        cos, sin = cos.real, cos.imag
    elif form.sin_first:
        cos, sin = sin, cos
    is_batched = q.dim() == 4
    q, k = (q, k) if is_batched else (q[None], k[None])
    (batch, first, second, width), size = (*(1,) * (4 - cos.dim()), *cos.shape), q.shape[3]
    heads_first = first == 1 and second == q.shape[2] and second == k.shape[2]
    if not (heads_first or (second == 1 and first == q.shape[1] and first == k.shape[1])):
        return None
    rotated = width * (1 + form.per_pair)
    fits_head = rotated == size or (form.is_partial and 0 < rotated < size)
    if not (
        fits_head
        and rotated % 2 == 0
        and (k.shape[0], k.shape[3]) == (q.shape[0], size)
        and (batch == 1 or batch == q.shape[0])
    ):
        return None
    if form.at_end and rotated < size:
        kept, ends = zip(*(x.split([size - rotated, rotated], -1) for x in inputs), strict=True)
        return tuple(
            [torch.cat(both, -1) for both in zip(kept, _rotate(form, ends, tables) or (), strict=True)]
        )
    if not heads_first:
        q, k = q.transpose(1, 2), k.transpose(1, 2)
    cos, sin = cos.reshape(batch, q.shape[2], width), sin.reshape(batch, q.shape[2], width)
    sin = -sin if form.clockwise else sin
    if _is_plain(form, len(inputs)):
        results = rope(q, k, cos, sin)
    else:
        keys = k if len(inputs) == 2 else None
        results = rotary_embedding(
            q,
            keys,
            cos,
            sin,
            pairs=form.pairs,
            per_pair=form.per_pair,
            contiguous=form.contiguous and heads_first,
        )
    finished = []
    for x in results[: len(inputs)]:
        x = x if heads_first else x.transpose(1, 2)
        x = x if is_batched else x.squeeze(0)
        finished.append(x.contiguous() if form.contiguous else x)
    return tuple(finished)


def _replacement(
    form: _Form, prepare: Callable[..., Any], theirs: Callable[..., Any], n_inputs: int, is_tuple: bool
) -> Callable[..., Any]:
    def forward(module: Any, *arguments: Tensor) -> Any:
        tensors = prepare(module, *arguments)
        inputs, tables = tensors[:n_inputs], tensors[n_inputs:]
        results = _rotate(form, inputs, tables) if _has_dtypes(form, inputs, tables) else None
        if results is None:
            results = left_to(theirs, "rope", "no kernel has its shapes or its dtypes")(*tensors)
        return results if is_tuple else results[0]

    return forward


def _has_dtypes(form: _Form, inputs: Sequence[Tensor], tables: Sequence[Tensor]) -> bool:
    """The kernels keep the input's dtype. Under autocast, attention would cast a wider result back."""
    q, table = inputs[0], tables[0]
    if not (is_floating(*inputs) and q.dtype == inputs[-1].dtype):
        return False
    if len(tables) == 1:
        return isinstance(table, Tensor) and table.is_complex() and form.keeps_dtype
    return is_floating(*tables) and (
        form.keeps_dtype or torch.promote_types(q.dtype, table.dtype) == q.dtype or is_autocast(q)
    )
