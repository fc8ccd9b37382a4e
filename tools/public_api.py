"""Lists the stable tier: all that a program or a plugin may rely on from one release to the next."""

import dataclasses
import functools
import importlib
import inspect
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
import typer.main

import kernport
from kernport import hookspecs
from kernport.cli import app
from kernport.records import Launch, Problem, Stage
from kernport.registry import known_ownerships
from kernport.testing import pytest_plugin
from kernport.testing.calls import example_call, sample_call
from kernport.testing.targets import SMALL_CHIP, Target
from kit_reference import kit_modules

HEADER = """\
# The stable tier. What is listed stays, or CHANGELOG.md has the upgrade step. So do the ops' signatures,
# which op-reference.md has, and the keys of the commands' JSON, which tests/cli/test_json_keys.py has.
# Other names under kernport.kernels may change with the minor version, and all the rest at any time.
# `make reference` writes this file. Braces expand as in a shell: `{sum,mean}_inner` is two names.
"""
_PACKAGES = ("kernport", "kernport.nn", "kernport.optim", "kernport.tuning", "kernport.testing")
_MADE_BY_THE_CORE = kernport.Bind, kernport.PortableKernel
_DUNDERS = ("__call__", "__getitem__")
# The core's own modules share these, so they cannot have an underscore.
_INTERNAL = {
    "kernport.Kernel.schedule",
    "kernport.OpSpec.by_name",
    "kernport.Schedule.takes_addresses",
    *(f"kernport.Plan.{name}" for name in ("problem", "provisional", "runner", "runtime", "tuning")),
}


class _Entry(NamedTuple):
    """A line about an op, such as `kernel cuda/` `softmax` `_resident` `: BLOCK_N, HELD`."""

    kind: str
    op: str
    suffix: str
    contents: str


def render() -> str:
    sections = {
        "Names": [line for name in _PACKAGES for line in _module_lines(importlib.import_module(name))],
        "The pytest plugin": [f"pytest_plugins {pytest_plugin.__name__}: {pytest_plugin.SWITCH}"],
        "The kernel kit, which kernel-kit.md documents": [
            line for module in kit_modules() for line in _module_lines(module)
        ],
        "Hooks": [
            f"hook {name}{_signature(hook)}"
            for name, hook in vars(hookspecs).items()
            if name.startswith("kernport_")
        ],
        "Commands": [*_command_lines(), _variable_line()],
        "Each stage's schema, tensors, sizes and scalars": _op_lines(_stage_entries),
        "Kernels, with their config keys": _op_lines(_kernel_entries),
    }
    return HEADER + "".join("\n".join(["", f"# {title}", *lines, ""]) for title, lines in sections.items())


def lost_lines(pinned: str, current: str) -> list[str]:
    """The pinned lines that are gone, or whose users would break."""
    now = dict(map(_parts, entries(current)))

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

    return [line for line in entries(pinned) if not is_kept(line)]


def entries(text: str) -> list[str]:
    """The list's lines with their braces expanded, so one for each name."""
    lines = [line for line in text.splitlines() if line and not line.startswith("#")]
    return [entry for line in lines for entry in _expanded(line)]


def op_signatures(op_reference: str) -> str:
    """The signatures on that page, as lines of this list."""
    blocks = re.findall(r"```text\n(.*?)```", op_reference, re.DOTALL)
    signatures = [each for block in blocks for each in re.split(r"\n(?=\w)", re.sub(r" +#.*", "", block))]
    return "".join(f"kernport.ops.{' '.join(each.split())}\n" for each in signatures)


def _expanded(line: str) -> Iterator[str]:
    pieces = re.split(r"\{(.*?)\}", line)
    choices = [piece.split(",") if at % 2 else [piece] for at, piece in enumerate(pieces)]
    return map("".join, itertools.product(*choices))


def _braced(choices: Sequence[str]) -> str:
    return choices[0] if len(choices) == 1 else f"{{{','.join(choices)}}}"


def _merged(listed: Iterable[_Entry], field: str) -> list[_Entry]:
    """Makes one entry of those that differ only in this field."""
    groups: dict[_Entry, list[str]] = defaultdict(list)
    for entry in listed:
        groups[entry._replace(**{field: ""})].append(getattr(entry, field))
    return [entry._replace(**{field: _braced(choices)}) for entry, choices in groups.items()]


def _parts(line: str) -> tuple[str, list[str]]:
    name, *parts = re.split(r"[(),:] ?", line)
    return name, list(filter(None, parts))


def _module_lines(module: ModuleType) -> Iterator[str]:
    for name in sorted(module.__all__):
        yield from _lines(f"{module.__name__}.{name}", getattr(module, name))


def _lines(name: str, value: Any) -> Iterator[str]:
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
    attributes = []
    for member in sorted(members):
        if (member in _DUNDERS or not member.startswith("_")) and f"{name}.{member}" not in _INTERNAL:
            value = inspect.getattr_static(cls, member, None)
            if inspect.isfunction(value) or isinstance(value, classmethod | staticmethod):
                yield f"{name}.{member}{_signature(getattr(cls, member))}"
            else:
                attributes.append(member)
    if attributes:
        yield f"{name}.{_braced(attributes)}"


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


def _variable_line() -> str:
    sources = "".join(path.read_text("utf-8") for path in Path(kernport.__file__).parent.rglob("*.py"))
    return "variable KERNPORT_" + _braced(sorted(set(re.findall(r'"KERNPORT_(\w+)"', sources))))


def _op_lines(entries_of: Callable[[str], Iterable[_Entry]]) -> list[str]:
    listed = [entry for op in kernport.ops.__all__ for entry in entries_of(op)]
    return ["".join(entry) for entry in _merged(_merged(listed, "op"), "suffix")]


def _stage_entries(op: str) -> Iterator[_Entry]:
    if (info := kernport.get_op(op)).family == "pointwise":  # the engine's own format, of the same release
        return
    spec = info.spec
    for stage, suffix in (spec.forward, ""), (spec.backward, "_backward"):
        if stage:
            yield _Entry("stage ", op, suffix, stage.schema)
            for field in "tensors", "sizes", "scalars", "extras":
                named = (getattr(problem, field) for owner, problem in _problems(op) if owner is stage)
                if keys := dict.fromkeys(key for names in named for key in names):
                    yield _Entry(f"{field} ", op, suffix, f": {', '.join(keys)}")


def _kernel_entries(op: str) -> Iterator[_Entry]:
    spec = kernport.get_op(op).spec
    keys: dict[tuple[str, str], set[str]] = defaultdict(set)
    for ownership in known_ownerships().values():
        profiles = ownership.profile, dataclasses.replace(ownership.profile, **SMALL_CHIP)
        for plugin, kernel in ownership.kernels():
            if kernel.op == spec.name:
                stage = spec.backward if kernel.backward else spec.forward
                keys["" if kernel.portable else f"{plugin.name}/", kernel.name].update(
                    key
                    for owner, problem in _problems(op)
                    for profile in profiles * (owner is stage)
                    for key in _config_keys(kernel, profile, problem)
                )
    for (vendor, name), used in sorted(keys.items()):
        assert name.startswith(op), f"{name} does not start with its op's name"
        contents = f": {', '.join(sorted(used))}" if used else ""
        yield _Entry(f"kernel {vendor}", op, name.removeprefix(op), contents)


@functools.cache
def _problems(op: str) -> list[tuple[Stage | None, Problem]]:
    """Those of the benchmarks and the samples. They are the same on any device."""
    spec, target = kernport.get_op(op).spec, Target(backend="cuda", simulated="h100")
    dtypes = spec.kernels[0].dtypes
    dtype = torch.float32 if torch.float32 in dtypes else dtypes[0]
    calls = [example_call(spec, benchmark) for benchmark in spec.benchmarks]
    calls += [sample_call(spec, sample, dtype) for sample in spec.samples]
    return [
        (spec.backward if plan.backward else spec.forward, plan.problem)
        for call in calls
        for plan in call.plans(target)
        if plan.problem
    ]


def _config_keys(kernel: kernport.Kernel, profile: kernport.DeviceProfile, problem: Problem) -> list[str]:
    launch = Launch(
        kernel=kernel, profile=profile, sizes=problem.sizes, tensors=problem.tensors, scalars=problem.scalars
    )
    if kernel.schedule.cannot(launch):
        return []
    return [key for config in kernel.schedule.configs(launch) for key in config.meta]
