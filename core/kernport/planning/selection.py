"""Settles one stage of one call. Both the first call and `explain` come through here."""

from __future__ import annotations

import importlib.util
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kernport.backends import caches
from kernport.backends.discovery import REFERENCE
from kernport.backends.ownership import Ownership, find_ownership
from kernport.backends.scope import Scope
from kernport.errors import KernelError, LaunchLimitError, TableError
from kernport.launch.allocation import poisoning_allocator
from kernport.launch.binding import Binding, Load, Prepare, prepare
from kernport.launch.launcher import load_on_device
from kernport.planning.autotuning import Autotuning
from kernport.planning.candidates import Candidates
from kernport.planning.observation import observation_of
from kernport.planning.plan import Plan, Refusal, kernel_error
from kernport.records import (
    Config,
    Launch,
    Needless,
    OpSpec,
    Options,
    Problem,
    Runner,
    Stage,
    Tensors,
    dtype_name,
)

_EMPTY = Needless("an empty tensor needs no kernel")


def select(
    spec: OpSpec[..., Any],
    stage: Stage,
    scope: Scope,
    device: torch.device,
    tensors: Tensors,
    options: Options,
    load: Load | None = None,
    *,
    may_time: bool = False,
) -> Plan:
    """Unless it `may_time` candidates, it reads only the layout of `tensors`, so meta tensors can serve."""
    problem = stage.describe(*tensors, *options)
    plan = Plan(op=spec.name, backward=stage is spec.backward)
    takes_empty = isinstance(problem, Problem) and problem.takes_empty
    if not takes_empty and any(tensor is not None and tensor.numel() == 0 for tensor in tensors):
        return replace(plan, reason=_EMPTY)
    if isinstance(problem, str):
        return replace(plan, reason=problem)
    if observation_of(scope).is_dry:
        problem = replace(problem, verify=None)
    plan = replace(plan, problem=problem)
    backend = scope.backend_for(spec.name)
    if backend == REFERENCE:
        return replace(plan, reason="the reference was asked for")
    with caches.lock:
        while ownership := find_ownership(device, scope, backend):
            preparer, autotuning = _preparer(ownership, scope, device, load), None
            if scope.autotune and not ownership.simulated:  # the interpreter's speed means nothing
                autotuning = Autotuning(ownership, problem, device, tensors if may_time else None, preparer)
            insists = scope.strict or scope.insists
            search = _Search(plan, problem, ownership, insists, preparer, autotuning, is_run=load is None)
            try:
                chosen = search.run()
            except (KernelError, TableError):
                if not _lost_a_plugin(ownership):
                    raise
            else:
                if not _lost_a_plugin(ownership):
                    return chosen
    return replace(plan, reason=f"no working backend matches the device {device}")


def _lost_a_plugin(ownership: Ownership) -> bool:
    """A plugin that is set aside halfway has given half an answer, so the search starts again."""
    return any(plugin.fault for plugin in ownership.plugins)


def _preparer(ownership: Ownership, scope: Scope, device: torch.device, load: Load | None) -> Prepare:
    observation = observation_of(scope)
    allocator = observation.allocator
    if ownership.simulated:
        load, allocator = (
            load or (_load_dry if observation.is_dry else _load_simulated),
            allocator or poisoning_allocator,
        )
    else:
        runtime = ownership.runtime()
        load = load or partial(load_on_device, runtime, device.index or 0)
        allocator = allocator or runtime.allocator
    return partial(prepare, load=load, allocator=lambda layout: allocator(layout, device))


def _load_dry(binding: Binding) -> Runner:
    return lambda *tensors: None


def _load_simulated(binding: Binding) -> Runner:
    from kernport.simulator.interpreter import load_in_interpreter  # imports Triton

    return load_in_interpreter(binding)


class _Search:
    """Goes through a device's kernels, and each one's configs, until one fits."""

    def __init__(
        self,
        plan: Plan,
        problem: Problem,
        ownership: Ownership,
        insists: bool,
        prepare: Prepare,
        autotuning: Autotuning | None,
        is_run: bool,
    ) -> None:
        self._is_interpreted = is_run and ownership.simulated
        self._plan, self._problem, self._ownership = plan, problem, ownership
        self._insists, self._prepare, self._autotuning = insists, prepare, autotuning
        self._refusals: list[Refusal] = []
        self._rejection: KernelError | None = None

    def run(self) -> Plan:
        if importlib.util.find_spec("triton") is None:
            return self._settled(reason="Triton is not installed")
        problem, profile = self._problem, self._ownership.profile
        for plugin, kernel in self._ownership.kernels(self._plan.op):
            if kernel.backward != self._plan.backward:
                continue
            launch = Launch(
                kernel=kernel,
                profile=profile,
                sizes=problem.sizes,
                tensors=problem.tensors,
                scalars=problem.scalars,
                reused=problem.reused,
            )
            try:
                if plan := self._try_kernel(plugin.name, launch):
                    return plan
            except (KernelError, TableError):
                raise
            except Exception as error:
                raise kernel_error(plugin.name, launch.kernel, None, error) from error
        # A kernel that accepts a call and cannot launch it is faulty, and the reference would hide that.
        if self._rejection:
            raise self._rejection
        return self._settled(reason=f"no kernel of {self._ownership.owner.name} takes this call")

    def _try_kernel(self, backend: str, launch: Launch) -> Plan | None:
        kernel, extras = launch.kernel, self._problem.extras
        if unknown := [name for name in extras if name not in kernel.schedule.extras]:
            launch = replace(launch, tensors={k: v for k, v in launch.tensors.items() if k not in unknown})
        lacking = next((f"it does not take {name}" for name in unknown if extras[name]), None)
        if kernel.needs_hardware and self._is_interpreted:
            lacking = "the simulator cannot run it"
        if reason := lacking or _unsupported_dtype(launch, self._problem) or kernel.schedule.cannot(launch):
            self._refuse(backend, launch, reason)
            return None
        faster = None if self._insists else kernel.library_is_faster
        if reason := faster(launch) if callable(faster) else faster:
            return self._settled(reason=f"the vendor's library is faster: {reason}")
        candidates = Candidates(launch, self._ownership)
        configs = candidates.configs()
        for reason, passed in candidates.passed_over.items():
            self._refuse(backend, launch, reason, passed)
        if not configs:
            self._refuse(backend, launch, "the pruner left no config")
            return None
        tuning = self._autotuning.settle(backend, candidates, configs) if self._autotuning else None
        for config in dict.fromkeys([tuning.winner, *configs]) if tuning else configs:
            try:
                runner, grids = self._prepare(launch, config)
            except Exception as error:
                # A winner that is only a neighbour was timed on another call of the bucket.
                if config in configs and not self._ownership.does_not_fit(error):
                    raise kernel_error(backend, launch.kernel, config, error) from error
                self._refuse(backend, launch, f"{config} does not fit: {error}", config)
                self._rejection = kernel_error(backend, launch.kernel, config, error, LaunchLimitError)
            else:
                return self._settled(
                    backend=backend,
                    launch=launch,
                    config=config,
                    grids=grids,
                    runner=runner,
                    runtime=self._ownership.runtime(),
                    tuning=tuning,
                    provisional=bool(self._autotuning and self._autotuning.postponed),
                )
        return None

    def _refuse(self, backend: str, launch: Launch, reason: str, config: Config | None = None) -> None:
        self._refusals.append(
            Refusal(backend=backend, kernel=launch.kernel.name, reason=reason, config=config)
        )

    def _settled(self, **outcome: Any) -> Plan:
        return replace(
            self._plan, simulated=self._ownership.simulated, refusals=tuple(self._refusals), **outcome
        )


def _unsupported_dtype(launch: Launch, problem: Problem) -> str | None:
    """The first tensor's dtype is the op's. Of the others, neither indices nor accumulators count."""
    first, *others = (
        info.dtype for name, info in launch.tensors.items() if info and name not in problem.accumulators
    )
    for dtype in (first, *(dtype for dtype in others if dtype.is_floating_point or dtype.is_complex)):
        if dtype not in launch.kernel.dtypes:
            return f"it does not take {dtype_name(dtype)}"
        if dtype.is_floating_point and dtype not in launch.profile.dtypes:
            return f"{launch.profile.name} has no {dtype_name(dtype)}"
    return None
