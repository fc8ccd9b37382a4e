"""Why a call runs as it does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from kernport.backends.scope import current_scope
from kernport.dispatch.execution import plan_for
from kernport.dispatch.interception import needs_reference
from kernport.launch.binding import Load
from kernport.planning.foresight import Layout, plan_backward
from kernport.planning.plan import Plan
from kernport.planning.selection import select
from kernport.records import Config
from kernport.specs.catalog import find_operator
from kernport.specs.precision import meta_standing_for


@dataclass(frozen=True, kw_only=True)
class Explanation:
    forward: Plan
    backward: Plan | None
    """For a contiguous upstream gradient; None where there is no backward to plan."""

    @property
    def backend(self) -> str:
        return self.forward.backend

    @property
    def kernel(self) -> str | None:
        return self.forward.kernel

    @property
    def config(self) -> Config | None:
        return self.forward.config

    def __str__(self) -> str:
        return "\n".join(line for plan in (self.forward, self.backward) if plan for line in _lines(plan))


def explain(op: str, /, *args: Any, **kwargs: Any) -> Explanation:
    """The plans that this call gets in the current scope, and what they passed over. Nothing is launched."""
    spec = find_operator(op).spec
    staged = spec.arguments(*args, **kwargs)
    if isinstance(staged, str):
        return _declined(op, staged)
    tensors, options = staged
    if reason := needs_reference(tensors):
        return _declined(op, reason)
    forward = plan_for(spec, spec.forward, scope := current_scope(), tensors, options)
    backward = plan_backward(spec, forward, scope, tensors[0].device, tensors, options)
    return Explanation(forward=forward, backward=backward)


def explain_on(
    device: torch.device,
    op: str,
    *args: Any,
    load: Load | None = None,
    upstream: Layout = torch.Tensor.contiguous,
) -> Explanation:
    """The same for meta tensors that stand for ones on `device`, so that nothing is allocated.

    `upstream` gives an output's gradient its layout.
    """
    spec = find_operator(op).spec
    with meta_standing_for(device):
        staged = spec.arguments(**spec.by_name(args))
    if isinstance(staged, str):
        return _declined(op, staged)
    tensors, options = staged
    forward = select(spec, spec.forward, scope := current_scope(), device, tensors, options, load)
    backward = plan_backward(spec, forward, scope, device, tensors, options, load, upstream)
    return Explanation(forward=forward, backward=backward)


def _declined(op: str, reason: str) -> Explanation:
    return Explanation(forward=Plan(op=op, backward=False, reason=reason), backward=None)


def _lines(plan: Plan) -> list[str]:
    title = f"{plan.op} {'backward' if plan.backward else 'forward'}"
    if plan.launch and plan.config and plan.problem:
        launch = plan.launch
        where = f"{launch.profile.name} (simulated)" if plan.simulated else launch.profile.name
        lines = [
            f"{title}: kernel {plan.kernel} of backend {plan.backend}, on {where}",
            f"  sizes    {', '.join(f'{name}={size}' for name, size in launch.sizes.items())}",
            f"  config   {plan.config}",
            f"  grid     {', then '.join(' x '.join(map(str, grid)) for grid in plan.grids)}",
            f"  on chip  {launch.on_chip_bytes(plan.config):,} of {launch.profile.budget_bytes:,} bytes",
        ]
        if tuning := plan.tuning:
            best, rule = (1e6 * tuning.seconds[config] for config in (tuning.winner, tuning.rule))
            count = len(tuning.seconds)
            lines.append(f"  tuned    {best:.1f} us, best of {count} configs; the rule's took {rule:.1f} us")
        if copied := plan.problem.copied:
            lines.append(f"  copy     {', '.join(copied)}: made contiguous first, because of the strides")
    else:
        lines = [f"{title}: reference (plain PyTorch), because {plan.reason}"]
    return lines + [f"  skipped  {refusal}" for refusal in plan.refusals]
