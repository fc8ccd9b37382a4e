"""Which of `moe_experts`' gates an experts module's `_apply_gate` computes."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

from kernport.integrations.models.probing import Draws, agree
from kernport.integrations.models.tracing import graphs
from kernport.integrations.models.variants import Trace, Verdict
from kernport.specs.experts.gate import GATE_ACTIVATIONS, Gate

_ALLOWED = {
    *graphs.ARITHMETIC, *graphs.CASTS, *graphs.METADATA,
    "chunk", "getitem", "clamp", "silu", "gelu", "sigmoid", "tanh", "erf",
}  # fmt: skip
_SCALES = 3.0, 1.0, 0.01, 30.0, 3000.0


def recognize_gate(trace: Trace) -> Verdict | None:
    """The verdict's `forward` computes nothing, and gives the op's keywords."""
    for path, reason in trace.obstacles.items():
        return Verdict(part="experts", reason=f"its {path} cannot be fused: {reason}")
    calls = graphs.calls_in(trace.graph.nodes)
    if others := sorted({*map(graphs.name_of, calls)} - _ALLOWED):
        return Verdict(part="experts", reason=f"no kernel has a gate with {', '.join(others)}")
    theirs, draw = partial(graphs.compiled(trace.graph), trace.module), Draws()
    for gate in _candidates(calls):
        if all(
            agree(theirs, gate.apply, [draw(4, 64, scale=scale)]) for scale in (*_SCALES, gate.limit or 1)
        ):
            keywords = {**gate._asdict(), "limit": gate.limit or None}
            return Verdict(part="experts", op="moe_experts", forward=lambda *_: keywords)  # noqa: B023
    return Verdict(part="experts", reason="no kernel has its gated activation")


def _candidates(calls: list[Any]) -> Iterator[Gate]:
    def numbers(op: str) -> list[float]:
        return [*map(float, graphs.numbers_in(node for node in calls if graphs.name_of(node) == op))]

    limits = {abs(number) for number in numbers("clamp") if abs(number) != float("inf")} or {0.0}
    activations = [*product(GATE_ACTIVATIONS, [1.0]), *product(["silu"], numbers("mul"))]
    for activation, *others in product(activations, limits, [0.0, *numbers("add")], (False, True)):
        yield Gate(*activation, *others)  # type: ignore[arg-type]
