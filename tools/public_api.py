"""Lists all that a program or a plugin may rely on, one name a line."""

import dataclasses
import importlib
import inspect
import pkgutil
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import typer.main

import kernport
from kernport import hookspecs, kernels
from kernport.cli import app
from kernport.records import Launch, OpSpec, Problem, Stage
from kernport.registry import known_ownerships
from kernport.testing import pytest_plugin
from kernport.testing.calls import example_call, sample_call
from kernport.testing.targets import SMALL_CHIP, Target

HEADER = """\
# The public API. What is not listed may change; what is listed stays, or CHANGELOG.md has the step.
# `make reference` writes this file. tests/test_json_keys.py has the keys of the commands' JSON.
"""
_PACKAGES = ("kernport", "kernport.ops", "kernport.nn", "kernport.tuning", "kernport.testing")
_MADE_BY_THE_CORE = kernport.Bind, kernport.PortableKernel
_DUNDERS = ("__call__", "__getitem__")
# The core's own modules share these, so they cannot have an underscore.
_INTERNAL = {
    "kernport.Kernel.schedule",
    "kernport.OpSpec.by_name",
    *(f"kernport.Plan.{name}" for name in ("problem", "provisional", "runner", "runtime", "tuning")),
}


def render() -> str:
    sections = {
        "Names": [line for name in _PACKAGES for line in _module_lines(importlib.import_module(name))],
        "The pytest plugin": [f"pytest_plugins {pytest_plugin.__name__}: {pytest_plugin.SWITCH}"],
        "Helpers for kernels": [line for module in helper_modules() for line in _module_lines(module)],
        "Hooks": [
            f"hook {name}{_signature(hook)}"
            for name, hook in vars(hookspecs).items()
            if name.startswith("kernport_")
        ],
        "Commands": [*_command_lines(), *_variable_lines()],
        "Stages, and kernels with their config keys": [
            line for name in kernport.ops.__all__ for line in _op_lines(kernport.get_op(name).spec)
        ],
    }
    return HEADER + "".join("\n".join(["", f"# {title}", *lines, ""]) for title, lines in sections.items())


def lost_lines(pinned: str, current: str) -> list[str]:
    """The pinned lines that are gone, or whose users would break."""
    now = dict(map(_parts, _entries(current)))

    def is_kept(line: str) -> bool:
        name, before = _parts(line)
        after = now.get(name)
        if after is None or not set(before) <= set(after):
            return False
        if not (name.startswith("kernport.") and "(" in line):
            return True
        positional = before[: before.index("*")] if "*" in before else before
        are_optional = all("=" in part or "*" in part for part in after if part not in before)
        return after[: len(positional)] == positional and are_optional

    return [line for line in _entries(pinned) if not is_kept(line)]


def helper_modules() -> list[ModuleType]:
    found = pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")
    modules = [importlib.import_module(module.name) for module in found]
    return [module for module in modules if hasattr(module, "__all__")]


def _entries(text: str) -> list[str]:
    return [line for line in text.splitlines() if line and not line.startswith("#")]


def _parts(line: str) -> tuple[str, list[str]]:
    name, *parts = re.split(r"[(),:] ?", line)
    return name, list(filter(None, parts))


def _module_lines(module: ModuleType) -> Iterator[str]:
    for name in sorted(module.__all__):
        yield from _lines(f"{module.__name__}.{name}", getattr(module, name))


def _lines(name: str, value: Any) -> Iterator[str]:
    if name in _INTERNAL:
        return
    if inspect.isclass(value) and value.__module__.startswith("kernport"):
        yield from _class_lines(name, value)
    elif inspect.isroutine(function := getattr(value, "fn", value)):  # a Triton function wraps its `fn`
        yield name + _signature(function)
    else:
        yield name


def _class_lines(name: str, cls: type) -> Iterator[str]:
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    if fields:
        public = [field for field in fields if f"{name}.{field.name}" not in _INTERNAL]
        yield f"{name}(*, {', '.join(field.name + _field_default(field) for field in public)})"
    elif issubclass(cls, Exception):
        yield f"{name}: {', '.join(base.__name__ for base in cls.__bases__)}"
    elif issubclass(cls, torch.nn.Module) or ("__init__" in vars(cls) and cls not in _MADE_BY_THE_CORE):
        yield name + _signature(cls)
    else:
        yield name
    owners = [base for base in cls.__mro__ if base.__module__.startswith("kernport")]
    if cls is not kernport.Schedule:  # whose methods are listed once
        owners = [base for base in owners if base is not kernport.Schedule]
    members = {member for owner in owners for member in (*vars(owner), *inspect.get_annotations(owner))}
    members -= {field.name for field in fields}
    if issubclass(cls, kernport.Schedule) and cls is not kernport.Schedule:
        members -= vars(kernport.Schedule).keys()
    for member in sorted(members):
        if member in _DUNDERS or not member.startswith("_"):
            value = inspect.getattr_static(cls, member, None)
            is_method = inspect.isfunction(value) or isinstance(value, classmethod | staticmethod)
            yield from _lines(f"{name}.{member}", getattr(cls, member) if is_method else None)


def _field_default(field: dataclasses.Field[Any]) -> str:
    if field.default is not dataclasses.MISSING:
        return f"={_shown(field.default)}"
    return "" if field.default_factory is dataclasses.MISSING else "=..."


class _Text(str):
    __repr__ = str.__str__


def _shown(value: Any) -> str:
    return repr(value) if isinstance(value, int | float | str | None) or value == () else "..."


def _signature(function: Any) -> str:
    parameters = [
        parameter.replace(
            annotation=parameter.empty,
            default=parameter.empty
            if parameter.default is parameter.empty
            else _Text(_shown(parameter.default)),
        )
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def _command_lines() -> Iterator[str]:
    commands: Any = typer.main.get_command(app)
    for name, command in commands.commands.items():
        flags = [
            flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)
        ]
        yield f"command {name}: {', '.join(flag if flag[0] == '-' else flag.upper() for flag in flags)}"


def _variable_lines() -> Iterator[str]:
    sources = "".join(path.read_text("utf-8") for path in Path(kernport.__file__).parent.rglob("*.py"))
    return (f"variable {name}" for name in sorted(set(re.findall(r'"(KERNPORT_\w+)"', sources))))


def _op_lines(spec: OpSpec[..., Any]) -> Iterator[str]:
    problems = list(_problems(spec))
    for stage, name in (spec.forward, spec.name), (spec.backward, f"{spec.name}_backward"):
        if stage:
            yield f"stage {name}{stage.schema}"
            for field in "tensors", "sizes", "scalars":
                named = (getattr(problem, field) for owner, problem in problems if owner is stage)
                yield from _listing(f"{field} {name}", (key for names in named for key in names))
    keys: dict[str, set[str]] = defaultdict(set)
    for ownership in known_ownerships().values():
        profiles = ownership.profile, dataclasses.replace(ownership.profile, **SMALL_CHIP)
        for plugin, kernel in ownership.kernels():
            if kernel.op == spec.name:
                stage = spec.backward if kernel.backward else spec.forward
                keys[kernel.name if kernel.portable else f"{plugin.name}/{kernel.name}"].update(
                    key
                    for owner, problem in problems
                    for profile in profiles * (owner is stage)
                    for key in _config_keys(kernel, profile, problem)
                )
    for name in sorted(keys):
        yield f"kernel {name}: {', '.join(sorted(keys[name]))}".removesuffix(": ")


def _listing(title: str, names: Iterable[str]) -> Iterator[str]:
    if distinct := list(dict.fromkeys(names)):
        yield f"{title}: {', '.join(distinct)}"


def _problems(spec: OpSpec[..., Any]) -> Iterator[tuple[Stage | None, Problem]]:
    """Those of the benchmarks and the samples. They are the same on any device."""
    target = Target(backend="cuda", simulated="h100")
    dtypes = spec.kernels[0].dtypes
    dtype = torch.float32 if torch.float32 in dtypes else dtypes[0]
    calls = [example_call(spec, benchmark) for benchmark in spec.benchmarks]
    for call in calls + [sample_call(spec, sample, dtype) for sample in spec.samples]:
        for plan in call.plans(target):
            if plan.problem:
                yield spec.backward if plan.backward else spec.forward, plan.problem


def _config_keys(kernel: kernport.Kernel, profile: kernport.DeviceProfile, problem: Problem) -> list[str]:
    launch = Launch(
        kernel=kernel, profile=profile, sizes=problem.sizes, tensors=problem.tensors, scalars=problem.scalars
    )
    if kernel.schedule.cannot(launch):
        return []
    return [key for config in kernel.schedule.configs(launch) for key in config.meta]
