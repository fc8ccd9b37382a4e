"""One implementation of an op: the record that lists it, the schedule behind it, and one call to it."""

from __future__ import annotations

import math
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Protocol, cast

import torch

from kernport.records.config import Config, ConfigKey
from kernport.records.device import FLOAT_DTYPES, DeviceProfile
from kernport.records.memory import Footprint, MemoryModel
from kernport.records.tensor import TensorInfo

Grid = tuple[int, ...]
Runner = Callable[..., Any]

KERNEL_NAMES: set[str] = set()
"""Those of all the kernels that this process has seen, whichever backend offers them."""

_LEAST_DOT = 16
_LEAST_DOT_BYTES = 32


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """Names its code lazily, so that listing kernels imports no Triton."""

    name: str
    """Also its key in tuning tables."""
    op: str
    """A bare name is the offering plugin's own op, if it has one. Name another's as `backend::name`."""
    code: str
    """`package.module:Class`, a `Schedule`."""
    backward: bool = False
    dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES
    portable: bool = False
    library_is_faster: Callable[[Launch], str | None] | str | None = None
    """Gives a reason to leave a call to PyTorch, or is one for all calls. `strict()` overrules it."""
    seldom_faster: bool = False
    """The library wins too often for an override to repay what it costs every call. So `enable()` has none
    for its sake unless it names the op, and a tracer gets the reference. `strict()` overrules it."""
    uses_dot: bool = False
    """Whether it has a `tl.dot`, which has a least tile and launch options of its own."""
    needs_threads: bool = False
    """A device with a scratchpad is not offered it."""
    needs_hardware: bool = False
    """Triton's interpreter cannot run it, as for Gluon. A simulated device only plans and compiles it."""

    def __post_init__(self) -> None:
        KERNEL_NAMES.add(self.name)

    @cached_property
    def schedule(self) -> Schedule:
        if "::" in self.op:
            return cast(Schedule, _UnderBareName(replace(self, op=self.op.rpartition("::")[2])))
        schedule: Schedule = pkgutil.resolve_name(self.code)()
        return schedule


class _UnderBareName:
    """The schedule of an op that goes by `backend::name`. It still reads the name that its author gave."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self.config_keys, self.extras = kernel.schedule.config_keys, kernel.schedule.extras

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._kernel.schedule, name)
        return lambda launch, *others: method(replace(launch, kernel=self._kernel), *others)


def kernel_family(
    ops: Sequence[str] | str,
    /,
    *,
    stages: Literal["forward", "backward", "both"] = "both",
    dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES,
    uses_dot: bool = False,
    **schedules: str,
) -> list[Kernel]:
    """A record for each op, stage and schedule, named `<op>[_backward]_<schedule>`."""
    return [
        Kernel(
            name=f"{op}{'_backward' * backward}_{schedule}",
            op=op,
            code=code,
            backward=backward,
            dtypes=dtypes,
            uses_dot=uses_dot,
        )
        for op in ([ops] if isinstance(ops, str) else ops)
        for backward in {"forward": [False], "backward": [True], "both": [False, True]}[stages]
        for schedule, code in schedules.items()
    ]


@dataclass(frozen=True, kw_only=True)
class Launch:
    """One call, as schedules, pruners and heuristics see it."""

    kernel: Kernel
    profile: DeviceProfile
    sizes: Mapping[str, int]
    tensors: Mapping[str, TensorInfo | None]
    """Inputs and then outputs, in the order in which the runner gets them."""
    scalars: Mapping[str, Any]
    reused: Mapping[str, str] = field(default_factory=dict)
    """The outputs that are written over an input, and that input."""

    def tensor(self, name: str) -> TensorInfo:
        info = self.tensors[name]
        if info is None:
            raise KeyError(f"this call to {self.kernel.op} has no {name}")
        return info

    @property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        return tuple(info.dtype for info in self.tensors.values() if info)

    @property
    def needs_int64(self) -> bool:
        """Whether 32 bits are too few for an offset or an element count."""
        return any(info.needs_int64 for info in self.tensors.values() if info)

    def elements_in(self, run_bytes: int) -> int:
        """The fewest elements that make a run of so many bytes in each of the tensors."""
        return max(1, run_bytes // min(dtype.itemsize for dtype in self.dtypes))

    @property
    def tile_axes(self) -> Mapping[str, int]:
        return self.kernel.schedule.tile_axes(self)

    @property
    def least_tile(self) -> int:
        """No pruner makes one of `tile_axes` shorter."""
        return max(_LEAST_DOT, _LEAST_DOT_BYTES // self.dtypes[0].itemsize) if self.kernel.uses_dot else 1

    @property
    def cores(self) -> int:
        """Those that run this kernel's programs."""
        return min(
            self.profile.cores, (self.kernel.uses_dot and self.profile.matrix_cores) or self.profile.cores
        )

    @property
    def memory_model(self) -> MemoryModel:
        return self.profile.memory_model

    @property
    def inner_axis(self) -> str | None:
        return self.kernel.schedule.inner_axis(self)

    def tile(self, config: Config) -> tuple[int, ...]:
        return self.kernel.schedule.tile(self, config)

    def tile_elements(self, config: Config) -> int:
        return math.prod(self.tile(config))

    def footprint(self, config: Config) -> Footprint:
        return self.kernel.schedule.footprint(self, config)

    def pipeline_bytes(self, config: Config) -> int:
        return self.footprint(config).loaded * ((config.num_stages or 1) - 1)

    def on_chip_bytes(self, config: Config) -> int:
        footprint = self.footprint(config)
        return footprint.held + footprint.temporary + self.pipeline_bytes(config)

    def fits_on_chip(self, config: Config) -> bool:
        return self.on_chip_bytes(config) <= self.profile.budget_bytes


class Bind(Protocol):
    def __call__(
        self, function: Any, grid: Grid, tensors: Sequence[TensorInfo | None], /, **scalars: Any
    ) -> Runner:
        """Settle one Triton launch, and give the function that launches it on `tensors`.

        The tensors are the function's first parameters. The others come by name from `scalars`, then from
        the config's `meta`; names that the function lacks are left out.
        """

    def using(self, **changes: Any) -> Bind:
        """The same with these fields of the config changed, such as one launch's `num_warps`."""

    def allocator(self, layout: TensorInfo) -> Callable[[], torch.Tensor]:
        """The function that makes such a scratch tensor on the call's device, for the runner to call."""


class Schedule(ABC):
    """A kernel's host side. Every method is a pure function of its arguments."""

    config_keys: dict[str, ConfigKey] = {}  # noqa: RUF012 - a subclass replaces it
    """What each key takes. One that is left out has its default's type, and is positive if that is."""
    extras: tuple[str, ...] = ()
    """The `Problem.extras` that it supports. It gets no other such tensor, and no call that uses one."""

    def cannot(self, launch: Launch) -> str | None:
        """Why the call should go to the next kernel, or None to accept it."""
        return None

    def cannot_use(self, launch: Launch, config: Config) -> str | None:
        """Why this call needs another config, such as for a tile that must cover a row; or None."""
        return None

    def takes_addresses(self, launch: Launch) -> bool:
        """Whether the runner only puts the stage's `Tensor[]` in tables, and so takes addresses as well."""
        return False

    @abstractmethod
    def configs(self, launch: Launch) -> Sequence[Config]:
        """The default candidates, best first."""

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        """The config keys that a pruner may halve or double, the one that is best grown first.

        Each comes with its extent: a longer tile would hold only padding, or leave cores without work.
        """
        return {}

    def inner_axis(self, launch: Launch) -> str | None:
        """The one of `tile_axes` that runs along memory, if any does."""
        return None

    @abstractmethod
    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        """The shape that one program works on at a time."""

    @abstractmethod
    def footprint(self, launch: Launch, config: Config) -> Footprint: ...

    @abstractmethod
    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        """Bind every launch, and give the function that fills the outputs.

        That function gets `launch.tensors` as real tensors. It may allocate scratch and launch many times.
        """
