"""The rules for a module whose whole forward can be traced: those of users and plugins, and then ours."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernport.backends.discovery import working_plugins
from kernport.errors import summarize
from kernport.integrations.models.parts.mlp import recognize_mlp
from kernport.integrations.models.parts.norms import recognize_norm
from kernport.integrations.models.parts.rotations import recognize_rotation
from kernport.integrations.models.probing import Draws, agree, declared_shape, stand_in
from kernport.integrations.models.swapping import Forward
from kernport.integrations.models.tracing import graphs
from kernport.integrations.models.variants import Trace, TraceRule, Variants, Verdict
from kernport.records import PatchRule

_MAX_PROBED_ELEMENTS = 2**24
_added: list[PatchRule] = []
_in_force: list[PatchRule] = []


def add_patch_rule(rule: PatchRule) -> None:
    """Teach later calls of `patch` one more form. It goes before the earlier rules."""
    if not isinstance(rule, PatchRule):
        raise TypeError(f"add_patch_rule expects a kernport.PatchRule, but got a {type(rule).__name__}")
    _added.insert(0, rule)


def refresh() -> None:
    """What was traced under other rules is forgotten."""
    rules = [*_added, *(rule for plugin in working_plugins() for rule in plugin.patch_rules)]
    if rules != _in_force:
        _in_force[:] = rules
        for variants in _by_class.values():
            variants.known.clear()


def _trace_rules() -> Sequence[TraceRule]:
    return [*(partial(_apply, rule) for rule in _in_force), recognize_norm, recognize_mlp, recognize_rotation]


_by_class: dict[type, Variants] = {}


def variants_of(cls: type) -> Variants:
    return _by_class.setdefault(cls, Variants(_trace_rules, is_method=True))


def traced_forward(part: str, cls: Any) -> Forward:
    refresh()  # a pickled model's process may never call `patch`
    variants, name = variants_of(cls), cls.__name__

    def forward(*args: Any, **kwargs: Any) -> Any:
        return variants.choose(args[0], part, name, cls.forward, cls.forward, args, kwargs)(*args, **kwargs)

    return forward


def _apply(rule: PatchRule, trace: Trace) -> Verdict | None:
    module, nodes = trace.module, trace.graph.nodes
    names = (
        {graphs.name_of(node) for node in graphs.calls_in(nodes)}
        - graphs.METADATA
        - graphs.CASTS
        - {"call_module"}
    )
    if not (names and names <= {*rule.uses}):
        return None
    own = {name: each for name, each in (module._parameters | module._buffers).items() if each is not None}
    shapes = {name: declared_shape(each) for name, each in own.items()}
    if sum(map(math.prod, shapes.values())) > _MAX_PROBED_ELEMENTS:
        return Verdict(part=rule.part, reason=f"its parameters are too large for a probe of {rule.op}")
    draw = Draws()
    tensors = {name: draw(*shape) for name, shape in shapes.items() if own[name].is_floating_point()}
    called = {str(node.target) for node in nodes if node.op == "call_module"}
    copy = stand_in(
        module,
        **tensors,
        **{name: _Stub(module._modules[name], draw) for name in called & {*module._modules}},
    )
    if called - {*module._modules}:
        return Verdict(
            part=rule.part, reason=f"a probe of {rule.op} cannot stand in for its children's children"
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
