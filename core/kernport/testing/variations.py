"""Chooses the calls that show whether a config changes a result: each key halved, doubled, 0 and negative."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from kernport.errors import KernelError, LaunchLimitError, TableError
from kernport.launch.binding import list_bindings
from kernport.planning.candidates import on_trial
from kernport.planning.observation import observe
from kernport.planning.plan import Plan
from kernport.records import Config, OpSpec, Sample, dtype_name
from kernport.testing.calls import sample_call
from kernport.testing.targets import Target, as_small_chip
from kernport.tuning.buckets import bucket_of
from kernport.tuning.tables import Table
from kernport.tuning.validity import COUNTS

REFUSALS = TableError, LaunchLimitError
"""The errors that turn a config down before anything is launched."""

# The interpreter takes its time for each tile, nearly whatever the tile's size.
_MOST_TILES = 12


@dataclass(frozen=True, kw_only=True)
class Variations:
    """Stands in a case where a sample would."""

    kernel: str

    @property
    def name(self) -> str:
        return f"configs of {self.kernel}"


@dataclass(frozen=True, kw_only=True)
class Subject:
    """A sample that reaches the kernel, and the plan that it gets."""

    target: Target
    spec: OpSpec[..., Any]
    sample: Sample
    dtype: torch.dtype
    plan: Plan

    def __str__(self) -> str:
        small = ", on a small chip" if self.target.limits else ""
        return f"{self.sample.name}, {dtype_name(self.dtype)}{small}"

    def table(self, config: Config) -> Table:
        """Pins the config to the call's sizes, as `kernport tune --export` would."""
        launch = self.plan.launch
        assert launch
        sizes = {name: size for name, size in bucket_of(launch).items() if name in launch.sizes}
        return {launch.kernel.name: [replace(config, when=sizes, source="")]}


class Change(NamedTuple):
    key: str
    value: Any
    config: Config

    def __str__(self) -> str:
        return f"{self.key}={self.value!r}"


def choose_trials(
    target: Target, spec: OpSpec[..., Any], kernel: str
) -> Iterator[tuple[Subject, list[Change]]]:
    """Of the quick samples, that of the most tiles and that of the longest side get every change.

    A key that makes no difference to those two is then changed on the next sample where it does.
    """
    reaching = sorted(reaching_samples(target, spec, kernel), key=count_tiles, reverse=True)
    if not reaching:
        return
    most_tiles = max(_MOST_TILES, count_tiles(reaching[-1]))
    quick = [subject for subject in reaching if count_tiles(subject) <= most_tiles]
    longest, tried = max(quick, key=_longest_side), set[str]()
    for subject in sorted(quick, key=lambda subject: subject is not longest):
        is_main = subject is longest or subject is quick[0]
        wanted = [c for c in changes_to(subject) if is_main or c.key not in {*tried, *COUNTS}]
        changes = list(_worth_running(subject, wanted))
        tried |= {change.key for change in changes}
        if changes or is_main:
            yield subject, changes


def reaching_samples(target: Target, spec: OpSpec[..., Any], kernel: str) -> list[Subject]:
    """In the first dtype that reaches it. A small chip goes first: its programs take several tiles."""
    for dtype in next(dtypes for claimed, dtypes in target.kernel_dtypes() if claimed.name == kernel):
        for place in (*as_small_chip([target]), target):
            found = [
                Subject(target=place, spec=spec, sample=sample, dtype=dtype, plan=plan)
                for sample in spec.samples
                if (plan := _plan_of(place, spec, sample, dtype, kernel))
            ]
            if found:
                return found
    return []


def changes_to(subject: Subject) -> Iterator[Change]:
    """One key of its config at a time. A flag is negated, and each choice taken."""
    launch, config = subject.plan.launch, subject.plan.config
    assert launch
    assert config
    stated = launch.kernel.schedule.config_keys
    unset = {name: False for name, key in stated.items() if key.kind is bool and name not in config.meta}
    for name, value in {**config.meta, **unset}.items():
        for other in dict.fromkeys(
            [*_other_values(value), *(stated[name].choices if name in stated else ())]
        ):
            yield Change(name, other, config.with_meta(**{name: other}))
    for count in _other_values(config.num_warps):
        yield Change("num_warps", count, replace(config, num_warps=count))
    for count in _other_values(config.num_stages or 1):
        yield Change("num_stages", count, replace(config, num_stages=count))


def _worth_running(subject: Subject, changes: Iterable[Change]) -> Iterator[Change]:
    """Those that are not refused, and that launch something else than the changes before them."""
    seen = [_launches(subject.plan)]
    for change in changes:
        try:
            with observe(), on_trial(subject.table(change.config)):
                plan = _plan_of(
                    subject.target, subject.spec, subject.sample, subject.dtype, subject.plan.kernel
                )
        except REFUSALS:
            continue
        except KernelError:
            yield change  # the run reports it
        else:
            if plan and (launches := _launches(plan)) not in seen:
                seen.append(launches)
                yield change


def count_tiles(subject: Subject) -> float:
    launch, config = subject.plan.launch, subject.plan.config
    assert launch
    assert config
    elements = max(math.prod(info.shape) for info in launch.tensors.values() if info)
    return max(elements / launch.tile_elements(config), *map(math.prod, subject.plan.grids), 0)


def _longest_side(subject: Subject) -> tuple[int, float]:
    assert subject.plan.launch
    return max(subject.plan.launch.sizes.values(), default=0), count_tiles(subject)


def _plan_of(
    target: Target, spec: OpSpec[..., Any], sample: Sample, dtype: torch.dtype, kernel: str | None
) -> Plan | None:
    return next(
        (plan for plan in sample_call(spec, sample, dtype).plans(target) if plan.kernel == kernel), None
    )


def _other_values(value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if not isinstance(value, int | float):
        return []
    half = value // 2 if isinstance(value, int) else value / 2
    return [other for other in dict.fromkeys([half, 2 * value or 1, 0, -value, -1]) if other != value]


def _launches(plan: Plan) -> object:
    """The interpreter has no use for warps and stages, so there they count only through other arguments."""
    assert plan.launch
    assert plan.config
    bindings = list_bindings(plan.launch, plan.config)
    return [
        (id(b.function), b.grid, list(b.tensors), repr(b.scalars), None if plan.simulated else b.options)
        for b in bindings
    ]
