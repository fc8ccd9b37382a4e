"""Every sample of every op that a backend claims, in every dtype, on a real or simulated device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from kernport.errors import KernportError, NoKernelError, summarize
from kernport.ops.catalog import find_operator
from kernport.records import ErrorSample, Kernel, MakeTensor, Sample, dtype_name
from kernport.registry import list_backends, use_backend
from kernport.runtime import discovery
from kernport.runtime.observation import observe
from kernport.runtime.ownership import Ownership, find_ownership, kernels_of
from kernport.runtime.scope import current_scope, scoped, simulate, strict
from kernport.testing.comparison import compare_with_pytorch

# On such a chip the samples have many rows and overflow the cache, so they reach the large tensors' kernels.
_SMALL_CHIP = {"cores": 4, "cache_bytes": 0}


@dataclass(frozen=True, kw_only=True)
class Target:
    """Where a backend is checked: on `device`, or on the CPU as the known device `simulated`."""

    backend: str
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    simulated: str | None = None
    limits: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        where = f"{self.simulated} (simulated)" if self.simulated else self.device
        limits = ", ".join(f"{name}={value}" for name, value in self.limits.items())
        return f"{self.backend} on {where}" + (f", planned as if {limits}" if limits else "")

    @contextmanager
    def scope(self) -> Iterator[None]:
        with simulate(self.simulated), scoped(limits=self.limits), use_backend(self.backend), strict():
            yield

    def ownership(self) -> Ownership | None:
        with self.scope():
            return find_ownership(self.device, current_scope(), self.backend)

    def kernels(self) -> list[tuple[Kernel, list[torch.dtype]]]:
        """The backend's kernels here, each with those of its dtypes that the device has."""
        ownership = self.ownership()
        if ownership is None:
            return []
        available = ownership.profile.dtypes
        return [
            (kernel, [dtype for dtype in kernel.dtypes if dtype in available])
            for kernel in kernels_of(discovery.find_plugin(self.backend), ownership.profile)
        ]


@dataclass(frozen=True, kw_only=True)
class Case:
    target: Target
    op: str
    sample: Sample | ErrorSample
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.op}, {dtype_name(self.dtype)}, {self.sample.name}"


@dataclass(frozen=True, kw_only=True)
class Outcome:
    case: Case
    status: Literal["passed", "failed", "skipped"]
    problems: Sequence[str] = ()
    kernels: frozenset[str] = frozenset()
    """Those that ran."""


def find_targets(
    backend: str | None = None, simulated: str | None = None, *, hardware: bool = True
) -> list[Target]:
    """Each backend on its first device here, or else on its known ones; then the first as a small chip."""
    hardware = hardware and not simulated
    if hardware:
        discovery.import_torch_packages()
    if backend:
        discovery.find_plugin(backend)
    if simulated:
        discovery.find_known_device(simulated)
    targets = []
    for info in list_backends():
        if backend not in (None, info.name):
            continue
        if info.devices and hardware:
            own = [Target(backend=info.name, device=torch.device(info.devices[0]))]
        else:
            own = [
                Target(backend=info.name, simulated=name)
                for name in info.known_devices
                if simulated in (None, name)
            ]
        targets += [*own, *(replace(first, limits=_SMALL_CHIP) for first in own[:1])]
    return targets


def cases(target: Target, op: str | None = None) -> list[Case]:
    if op:
        find_operator(op)
    claimed = {(kernel.op, dtype): None for kernel, dtypes in target.kernels() for dtype in dtypes}
    found = []
    for name, dtype in claimed:
        if op in (None, name):
            spec = find_operator(name).spec
            samples: list[Sample | ErrorSample] = [*spec.samples, *spec.error_samples]
            found += [Case(target=target, op=name, sample=sample, dtype=dtype) for sample in samples]
    return found


def run_case(case: Case) -> Outcome:
    args = case.sample.arguments(tensor_maker(case.dtype, case.target.device))
    with case.target.scope(), observe() as plans:
        try:
            if isinstance(case.sample, ErrorSample):
                problems = _compare_errors(case.op, args)
            else:
                problems = compare_with_pytorch(case.op, args, case.sample.upstream, case.sample.frozen)
        except NoKernelError as error:
            return Outcome(case=case, status="skipped", problems=[str(error)])
        except KernportError as error:
            problems = [str(error)]
    kernels = frozenset(plan.kernel for plan in plans if plan.kernel)
    return Outcome(case=case, status="failed" if problems else "passed", problems=problems, kernels=kernels)


def unreached_kernels(outcomes: Iterable[Outcome]) -> list[str]:
    """The claimed kernels of the checked ops that no case ran, as `backend/kernel`."""
    ran, checked = set(), {}
    for outcome in outcomes:
        target = outcome.case.target
        ran |= {f"{target.backend}/{kernel}" for kernel in outcome.kernels}
        checked[str(target), outcome.case.op] = target
    claimed = {name for (_, op), target in checked.items() for name in claimed_kernels(target, op)}
    return sorted(claimed - ran)


def claimed_kernels(target: Target, op: str | None) -> set[str]:
    return {f"{target.backend}/{kernel.name}" for kernel, _ in target.kernels() if op in (None, kernel.op)}


def tensor_maker(dtype: torch.dtype, device: torch.device | str) -> MakeTensor:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: (2 * torch.randn(shape, generator=generator)).to(device, dtype)


def _compare_errors(op: str, args: Sequence[Any]) -> list[str]:
    operator = find_operator(op)
    raised: list[Exception | None] = []
    for function in operator.spec.reference, operator.function:
        try:
            function(**operator.spec.by_name(args))
            raised.append(None)
        except Exception as error:
            raised.append(error)
    if raised[0] is not None and type(raised[0]) is type(raised[1]):
        return []
    theirs, ours = (summarize(error) if error else "nothing" for error in raised)
    return [f"it raises {ours}, and PyTorch raises {theirs}"]
