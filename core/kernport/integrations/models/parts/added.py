"""Tries a user's or a plugin's `PatchRule` on a module."""

import math
from functools import partial

import torch
from torch import Tensor

from kernport.errors import summarize
from kernport.integrations.models.probing import Draws, agree, declared_shape, stand_in
from kernport.integrations.models.tracing import graphs
from kernport.integrations.models.variants import Trace, Verdict
from kernport.records import PatchRule

_ALWAYS_ALLOWED = {*graphs.METADATA, *graphs.CASTS, "call_module"}
_MAX_PROBED_ELEMENTS = 2**24


def apply_rule(rule: PatchRule, trace: Trace) -> Verdict | None:
    module, nodes = trace.module, trace.graph.nodes
    names = {graphs.name_of(node) for node in graphs.calls_in(nodes)} - _ALWAYS_ALLOWED
    if not (names and names <= {*rule.uses}):
        return None
    own = {name: each for name, each in (module._parameters | module._buffers).items() if each is not None}
    shapes = {name: declared_shape(each) for name, each in own.items()}
    if sum(map(math.prod, shapes.values())) > _MAX_PROBED_ELEMENTS:
        return Verdict(part=rule.part, reason=f"its parameters are too large for a probe of {rule.op}")
    draw = Draws()
    tensors = {name: draw(*shape) for name, shape in shapes.items() if own[name].is_floating_point()}
    called = {str(node.target) for node in nodes if node.op == "call_module"}
    if not called <= {*module._modules}:
        return Verdict(
            part=rule.part, reason=f"a probe of {rule.op} has no stubs for its children's children"
        )
    copy = stand_in(
        module, **tensors, **{name: _Stub(module._modules[name], draw) for name in sorted(called)}
    )
    theirs, ours = partial(graphs.compiled(trace.graph), copy), partial(rule.forward, copy)
    widths = [shape[-1] for shape in shapes.values() if math.prod(shape) > 1]
    widths += [each.in_features for each in module.children() if hasattr(each, "in_features")]
    try:
        sizes = (
            rule.shapes(module)
            if rule.shapes
            else [(2, 3, *(widths[:1] or [16]))] * len(graphs.inputs_of(trace.graph))
        )
        ours(*(draw(*each) for each in sizes))
    except Exception as error:
        return Verdict(part=rule.part, reason=f"the rule for {rule.op} raised {summarize(error)}")
    for scale in 1.0, 0.003, 30.0:
        if not agree(theirs, ours, [draw(*each, scale=scale) for each in sizes], tensors.values()):
            return Verdict(part=rule.part, reason=f"the rule for {rule.op} gives other values or gradients")
    return Verdict(part=rule.part, op=rule.op, forward=rule.forward)


class _Stub(torch.nn.Module):
    """A child as a function of its own that is cheap at any width."""

    def __init__(self, child: torch.nn.Module, draw: Draws) -> None:
        super().__init__()
        self.width, self.factors = getattr(child, "out_features", None), draw(2**10).detach()

    def forward(self, x: Tensor) -> Tensor:
        columns = torch.arange(self.width or x.shape[-1])
        return x[..., columns % x.shape[-1]] * self.factors[columns % len(self.factors)]
