"""What pruners and heuristics must keep to, whichever config a call ends up with. Nothing is launched."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch

from kernport.backends.ownership import Ownership
from kernport.errors import KernelError, LaunchLimitError, summarize
from kernport.launch.binding import list_bindings
from kernport.planning.candidates import Candidates
from kernport.planning.plan import Plan
from kernport.records import Kernel, Launch, OpSpec
from kernport.testing.calls import example_call, extreme_calls, sample_call
from kernport.testing.targets import Target

_OVERSIZE = 2**20


@dataclass(frozen=True, kw_only=True)
class Rules:
    """Stands in a case where a sample would."""

    name: str = "pruners and heuristics"


def broken_rules(target: Target, spec: OpSpec[..., Any], dtype: torch.dtype) -> list[str]:
    """Over the op's samples, its benchmark shapes and extreme ones: each kernel's first fault."""
    ownership, claimed = target.ownership(), target.kernels(spec.name)
    assert ownership, "a target without an owner has no case"
    calls = [
        *(sample_call(spec, sample, dtype) for sample in spec.samples),
        *(example_call(spec, replace(benchmark, dtype=dtype)) for benchmark in spec.benchmarks),
        *extreme_calls(spec, dtype),
    ]
    faults: dict[str | None, str] = {}
    for call in calls:
        where = call.name.removeprefix(f"{spec.name}, ")
        try:
            plans = call.plans(target)
        except KernelError as error:
            faults.setdefault(None, f"at {where}: {error}")
            continue
        for plan in plans:
            for launch in _tried(plan, claimed):
                if fault := next(_faults(ownership, launch), None):
                    faults.setdefault(launch.kernel.name, f"{launch.kernel.name} at {where}: {fault}")
    return list(faults.values())


def _tried(plan: Plan, claimed: Mapping[tuple[str, str], Kernel]) -> list[Launch]:
    """For the chosen kernel, and for those before it whose configs all gave way."""
    if plan.launch is None:
        return []
    rejected = [(refusal.backend, refusal.kernel) for refusal in plan.refusals if refusal.config]
    keys = dict.fromkeys([*rejected, (plan.backend, plan.launch.kernel.name)])
    return [replace(plan.launch, kernel=claimed[key]) for key in keys if key in claimed]


def _faults(ownership: Ownership, launch: Launch) -> Iterator[str]:
    candidates = Candidates(launch, ownership)
    configs = candidates.configs()
    if Candidates(launch, ownership).configs() != configs:
        yield "the same call got other configs the second time; pruners and heuristics must be pure"
    candidates.tabled.check_every_entry()
    for reason, passed in candidates.passed_over.items():
        if passed and not passed.source:
            yield f"with no table, {reason}"
    for config in configs:
        try:
            list_bindings(launch, config)
        except LaunchLimitError as error:
            yield f"{config} is over a limit, and was not pruned: {error}"
        except Exception as error:
            if not ownership.does_not_fit(error):
                yield f"{config} cannot launch: {summarize(error)}"
    if ownership.owner.has("kernport_prune_configs"):
        yield from _pruner_faults(candidates)


def _pruner_faults(candidates: Candidates) -> Iterator[str]:
    """Any plugin may bring a table, so the owner's pruner must stand up to any tile."""
    launch, defaults = candidates.launch, candidates.validity.defaults[:1]
    offered = [config.with_meta(**dict.fromkeys(launch.tile_axes, _OVERSIZE)) for config in defaults]
    before = deepcopy(offered)
    for config in candidates.pruned(offered):
        if not launch.fits_on_chip(config):
            needed, budget = launch.on_chip_bytes(config), launch.profile.budget_bytes
            yield f"offered too large a tile, the pruner kept {config}: {needed} on-chip bytes of {budget}"
    if offered != before:
        yield "the pruner changed a config in place, which would change the table"
