"""Plans the stages that a call is about to run, so that all of their kernels compile at once."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from kernport.backends import caches
from kernport.backends.ownership import find_server
from kernport.backends.scope import Scope
from kernport.launch.binding import Load
from kernport.launch.launcher import compile_ahead
from kernport.planning.plan import Plan
from kernport.planning.selection import select
from kernport.records import OpSpec, Options, Stage, Tensors

Layout = Callable[[torch.Tensor], torch.Tensor]


def foresee(
    spec: OpSpec[..., Any],
    stage: Stage,
    scope: Scope,
    device: torch.device,
    tensors: Tensors,
    options: Options,
) -> None:
    """Starts the compiles of this stage, and of a forward's backward. It waits for none."""
    # A stage that cannot be planned says so in its turn, if that comes.
    with caches.lock, suppress(Exception):
        ownership = find_server(spec.name, device, scope)
        if ownership and not ownership.simulated and (runtime := ownership.runtime()).compiles_in_threads:
            load = partial(compile_ahead, runtime, device.index or 0)
            plan = select(spec, stage, scope, device, tensors, options, load)
            if stage is spec.forward and any(_needs(tensors)):
                plan_backward(spec, plan, scope, device, tensors, options, load)


def plan_backward(
    spec: OpSpec[..., Any], forward: Plan, scope: Scope, device: torch.device, tensors: Tensors,
    options: Options, load: Load | None = None, upstream: Layout = torch.Tensor.contiguous,
) -> Plan | None:  # fmt: skip
    """Before the forward has run. `upstream` gives an output's gradient its layout."""
    needs = _needs(tensors)
    # A forward with further outputs fills them only for a gradient that is wanted.
    if not (spec.backward and forward.problem) or (spec.results and not any(needs)):
        return None
    if spec.falls_back_whole and not forward.launch:
        return None
    outputs: Tensors = tuple(output and output.empty("meta") for output in forward.problem.outputs)
    needs = needs if any(needs) else [tensor is not None for tensor in tensors]
    saved, options = spec.backward.save(tensors, options, outputs, needs)
    gradients = tuple(None if output is None else upstream(output) for output in outputs[: spec.results])
    return select(spec, spec.backward, scope, device, (*gradients, *saved), options, load)


def _needs(tensors: Tensors) -> list[bool]:
    return [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in tensors]
