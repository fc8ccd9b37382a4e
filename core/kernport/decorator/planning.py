"""Settles a call to a decorated kernel. Unlike an op's plan, it leaves the scalars and the grid open."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kernport.backends import caches
from kernport.backends.discovery import REFERENCE
from kernport.backends.formats import on_strided_copies
from kernport.backends.ownership import Ownership, find_ownership
from kernport.backends.scope import Scope
from kernport.decorator.declaration import NOT_GIVEN, Declaration, GridRule
from kernport.decorator.schedule import CallSchedule
from kernport.dispatch.execution import check_one_device, unaddressable
from kernport.errors import KernelError, LaunchLimitError, NoKernelError, summarize
from kernport.launch.codegen import listed, numbered, unrolled
from kernport.launch.launcher import OpenRunner, load_open
from kernport.planning.candidates import Candidates
from kernport.planning.observation import recorded
from kernport.planning.plan import MEMORY_ERRORS, Plan, Refusal, kernel_error
from kernport.records import Config, DeviceProfile
from kernport.tuning.limits import check_config, check_grid

_Fit = Callable[[Sequence[int]], tuple[int, int, int]]


def settle(
    declaration: Declaration, token: str, grid: GridRule, arguments: Mapping[str, Any]
) -> Callable[..., Plan]:
    """The function that runs such calls. It takes the grid, and then every parameter."""
    scope, device = Scope.decode(token), _check_arguments(declaration, arguments)
    call = CallSchedule(declaration, grid, arguments)
    for config in call.default_configs():  # a value that is missing must raise here, not in a plugin's hook
        call.arguments(replace(config, num_warps=1, num_stages=1))
    backend = None if scope.backend == REFERENCE else scope.backend
    with caches.lock:
        while ownership := find_ownership(device, scope, backend):
            launch = call.launch_on(ownership.profile)
            call.tile_axes(launch)  # and so must a faulty grid
            candidates = Candidates(launch, ownership)
            configs = candidates.configs()
            if not any(plugin.fault for plugin in ownership.plugins):
                plan, runner, fit = _first_that_fits(call, ownership, candidates, configs, device)
                break
        else:
            plan, runner, fit = _without_backend(call, scope, device)
    assert plan.config
    run = _warm_path(call, plan, plan.config, on_strided_copies(runner, device), fit)
    call.release()
    return recorded(scope, plan, run) if scope.observer else run


def _check_arguments(declaration: Declaration, arguments: Mapping[str, Any]) -> torch.device:
    name = declaration.name
    for parameter in declaration.defaults.keys() - declaration.constants:
        value = arguments[parameter]
        if value is NOT_GIVEN:
            raise TypeError(f"{name}() got no value for {parameter}")
        if not isinstance(value, torch.Tensor) and type(value) not in (int, float, bool, type(None)):
            raise TypeError(f"{name}() takes tensors, numbers and None, but {parameter} is {value!r:.60}")
    for axis, extent in declaration.axes.items():
        if type(arguments[extent]) is not int:
            raise TypeError(f"{name}() needs an int as {extent}, the extent of {axis}")
    for size in (*declaration.tile, "num_warps", "num_stages"):
        for value in (arguments[size], *(config.meta.get(size, 1) for config in declaration.configs)):
            if value is not NOT_GIVEN and (type(value) is not int or value < int(size != "num_stages")):
                raise ValueError(f"{name}() needs a positive int as {size}, not {value!r}")
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    if not tensors:
        raise TypeError(f"{name}() got no tensor, so there is no device to run it on")
    check_one_device(name, tensors)
    if reason := unaddressable(tensors):
        raise NoKernelError(f"{name} cannot run: {reason}")
    return tensors[0].device


def _first_that_fits(
    call: CallSchedule, ownership: Ownership, candidates: Candidates, configs: Sequence[Config],
    device: torch.device,
) -> tuple[Plan, OpenRunner, _Fit]:  # fmt: skip
    launch, backend = candidates.launch, ownership.owner.name
    name, refusals = launch.kernel.name, list[Refusal]()
    passed_over = [
        Refusal(backend=backend, kernel=name, reason=reason, config=config)
        for reason, config in candidates.passed_over.items()
    ]
    for config in configs:
        fit = _grid_fitter(call.declaration, launch.profile, config)
        try:
            check_config(launch, config)
            fit(call.grid(config))
            runner = _load(call, ownership, config, device)
        except Exception as error:
            if not ownership.does_not_fit(error):
                raise kernel_error(backend, launch.kernel, config, error) from error
            refusals.append(Refusal(backend=backend, kernel=name, reason=f"{config}: {error}", config=config))
        else:
            found: dict[str, Any] = {
                "backend": backend,
                "launch": launch,
                "config": config,
                "refusals": (*passed_over, *refusals),
            }
            return Plan(op=name, backward=False, simulated=ownership.simulated, **found), runner, fit
    tile = " x ".join(map(str, launch.tile(call.default_configs()[0])))
    reason = refusals[0].reason if refusals else f"a tile of {tile} is too large; let it choose with axes="
    raise LaunchLimitError(f"{name} does not fit {launch.profile.name}, says the backend {backend}: {reason}")


def _load(call: CallSchedule, ownership: Ownership, config: Config, device: torch.device) -> OpenRunner:
    function = call.declaration.function
    if ownership.simulated:
        from kernport.simulator.interpreter import interpret  # imports Triton's interpreter

        return lambda grid, *values: interpret(function, grid, values)
    arguments = call.arguments(config)
    return load_open(ownership.runtime(), device.index or 0, function, arguments, config.launch_options)


def _without_backend(call: CallSchedule, scope: Scope, device: torch.device) -> tuple[Plan, OpenRunner, _Fit]:
    """On an accelerator that no plugin knows, the kernel still runs as it would undecorated."""
    name, reason = call.declaration.name, f"no working backend matches the device {device}"
    if scope.strict or device.type == "cpu":
        raise NoKernelError(f"{name} cannot run: {reason}; install its plugin, or use kernport.simulate()")
    config, function = replace(call.default_configs()[0], options={}), call.declaration.function
    options = {
        key: value for key, value in config.launch_options.items() if key not in call.declaration.defaults
    }

    def runner(grid: tuple[int, int, int], *values: Any) -> None:
        with getattr(torch, device.type).device(device.index):
            function[grid](*values, **options)

    plan = Plan(op=name, backward=False, backend="triton", config=config, reason=reason)
    return plan, runner, _three_axes


def _three_axes(grid: Sequence[int]) -> tuple[int, int, int]:
    x, y, z = (*grid, 1, 1)[: max(3, len(grid))]
    return x, y, z


def _grid_fitter(declaration: Declaration, profile: DeviceProfile, config: Config) -> _Fit:
    most_x, most_y, most_z = profile.max_grid
    most_programs, loops = profile.max_programs or sys.maxsize, declaration.loops
    looping = min(most_x, config.meta.get("PROGRAMS_PER_CORE", 0) * profile.cores or most_x)

    def fit(grid: Sequence[int]) -> tuple[int, int, int]:
        x, y, z = (grid[0], 1, 1) if len(grid) == 1 else _three_axes(grid)
        if loops:
            x = min(x, looping, most_programs // (y * z or 1) or 1)
        if x > most_x or y > most_y or z > most_z or x * y * z > most_programs:
            check_grid(profile, (x, y, z))
        return x, y, z

    return fit


def _warm_path(
    call: CallSchedule, plan: Plan, config: Config, runner: OpenRunner, fit: _Fit
) -> Callable[..., Plan]:
    arguments = call.arguments(config)
    names = dict(zip(arguments, numbered("value", len(arguments)), strict=True))
    chosen = {
        f"{names[name]}_chosen": value
        for name, value in arguments.items()
        if name in call.declaration.constants
    }
    values = [f"{name}_chosen" if f"{name}_chosen" in chosen else name for name in names.values()]
    by_name = listed(f"{name!r}: {value}" for name, value in zip(names, values, strict=True))
    return unrolled(
        f"""
        def unrolled(grid, {listed(names.values())}):
            try:
                grid = fit(grid({{{by_name}}}) if callable(grid) else grid)
                if 0 not in grid:
                    runner(grid, {listed(values)})
            except memory_errors:
                raise
            except Exception as error:
                raise explained(error) from error
            return plan
        """,
        fit=fit,
        runner=runner,
        plan=plan,
        memory_errors=MEMORY_ERRORS,
        explained=partial(_explained, plan),
        **chosen,
    )


def _explained(plan: Plan, error: Exception) -> KernelError:
    kind = type(error) if isinstance(error, KernelError) else KernelError
    cause = str(error) if isinstance(error, KernelError) else summarize(error)
    source = f" (from {plan.config.source})" if plan.config and plan.config.source else ""
    return kind(f"{plan.op} failed on backend {plan.backend} with {plan.config}: {cause}{source}")
