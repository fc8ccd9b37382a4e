"""Every sample of every op that a backend claims, in every dtype, on a real or simulated device."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from kernport.backends.device_runtime import has_operator_library
from kernport.dispatch.interception import wants_gradient
from kernport.errors import (
    BrokenBackendError,
    KernelError,
    KernportError,
    MissingOpError,
    NoKernelError,
    summarize,
)
from kernport.planning.candidates import on_trial
from kernport.planning.observation import Observation, observing
from kernport.planning.plan import Plan
from kernport.records import ErrorSample, MakeTensor, Needless, Sample, dtype_name
from kernport.specs.catalog import find_operator
from kernport.testing.comparison import compare_with_pytorch
from kernport.testing.fences import Fences
from kernport.testing.rules import Rules, broken_rules
from kernport.testing.targets import Target
from kernport.testing.transfers import HOST, Transfer, bare_device_among, run_on, served
from kernport.testing.variations import REFUSALS, Variations, choose_trials
from kernport.tuning.tables import Table


@dataclass(frozen=True, kw_only=True)
class Case:
    target: Target
    op: str
    sample: Sample | ErrorSample | Rules | Variations
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.op}, {dtype_name(self.dtype)}, {self.sample.name}"

    @property
    def command(self) -> str:
        """Repeats it. One that runs no kernel comes with its op's others, for alone it could not pass."""
        words = ["kernport", "check", "--backend", self.target.backend]
        words += ["--simulate", self.target.simulated] if self.target.simulated else []
        words += ["--bare"] if self.target.is_simulated_bare else []
        words += ["--op", self.op, "--dtype", dtype_name(self.dtype)]
        runs_kernels = isinstance(self.sample, Sample | Variations)
        return shlex.join([*words, "--case", self.sample.name] if runs_kernels else words)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    case: Case
    status: Literal["passed", "failed", "skipped"]
    problems: Sequence[str] = ()
    """Or why it was skipped."""
    kernels: frozenset[str] = frozenset()
    """Those of the target's that ran."""
    is_fatal: bool = False
    """The backend has been set aside, so no further case can run."""


def cases(
    target: Target, op: str | None = None, dtype: torch.dtype | None = None, name: str | None = None
) -> list[Case]:
    op = op and find_operator(op).spec.name
    claimed = [(kernel, dtypes) for kernel, dtypes in target.kernel_dtypes() if op in (None, kernel.op)]
    found = []
    for claimed_op, claimed_dtype in {(k.op, kind): None for k, dtypes in claimed for kind in dtypes}:
        if dtype in (None, claimed_dtype):
            spec = find_operator(claimed_op).spec
            # These plan for a small chip by themselves, and need each kernel in only one dtype.
            varied = [k for k, kinds in claimed if (k.op, kinds[:1]) == (claimed_op, [claimed_dtype])]
            samples: list[Sample | ErrorSample | Rules | Variations] = [
                *spec.samples,
                *spec.error_samples,
                Rules(),
                *(Variations(kernel=kernel.name) for kernel in varied if not target.limits),
            ]
            found += [
                Case(target=target, op=claimed_op, sample=sample, dtype=claimed_dtype)
                for sample in samples
                if name in (None, sample.name)
            ]
    return found


def run_case(case: Case) -> Outcome:
    try:
        claimed = case.target.kernels(case.op)
        outcome = (_run_variations if isinstance(case.sample, Variations) else _run)(case, claimed.keys())
        case.target.ownership()  # raises if a hook has failed meanwhile, and left the case to the reference
    except BrokenBackendError as error:
        return Outcome(case=case, status="failed", problems=[str(error)], is_fatal=True)
    return outcome


def _run(case: Case, claimed: Collection[tuple[str, str]], table: Table | None = None) -> Outcome:
    fences = Fences()
    on_host = None if has_operator_library(case.target.device) else _reference_on_host
    # A backend may have a kernel for only one of an op's stages.
    observation = Observation(allocator=fences.allocator, falls_back=True, run_reference=on_host)
    with case.target.scope(), observing(observation) as plans, on_trial(table or {}):
        try:
            problems = _problems(case, fences)
        except (NoKernelError, MissingOpError) as error:
            return Outcome(case=case, status="skipped", problems=[str(error)])
        except Exception as error:
            is_refused = table and isinstance(error, REFUSALS)
            problems = [] if is_refused else [_as_problem(error)]
    kernels = frozenset(
        plan.kernel for plan in plans if plan.kernel and (plan.backend, plan.kernel) in claimed
    )
    outcome = Outcome(
        case=case, status="failed" if problems else "passed", problems=problems, kernels=kernels
    )
    own = [plan for plan in plans if plan.op == case.op or not on_host]  # there, fills and copies have plans
    needed_one = [plan for plan in own if not isinstance(plan.reason, Needless)]
    if problems or kernels or not needed_one or not isinstance(case.sample, Sample):
        return outcome
    return replace(outcome, status="skipped", problems=[_why_not_run(needed_one, claimed)])


def _reference_on_host(reference: Callable[..., Any], *tensors: Any) -> Any:
    """So that a backend's first kernel can be checked before it has those that a reference would need."""
    device = bare_device_among(tensors)
    if device is None or wants_gradient(*tensors):  # autograd would lose its way across a transfer
        return reference(*tensors)
    return run_on(HOST, device, reference, *tensors)


def _run_variations(case: Case, claimed: Collection[tuple[str, str]]) -> Outcome:
    assert isinstance(case.sample, Variations)
    kernel, problems, ran = case.sample.kernel, list[str](), set[str]()
    try:
        for subject, changes in choose_trials(case.target, find_operator(case.op).spec, kernel):
            call = replace(case, target=subject.target, sample=subject.sample, dtype=subject.dtype)
            unchanged = _run(call, claimed)
            ran |= unchanged.kernels & {kernel}
            if unchanged.status == "failed":
                return Outcome(case=case, status="skipped", problems=[f"{kernel} fails with its own config"])
            for change in changes:
                if (outcome := _run(call, claimed, subject.table(change.config))).status == "failed":
                    problems.append(f"with {change}, at {subject}: {outcome.problems[0]}")
    except Exception as error:
        problems.append(_as_problem(error))
    if not (ran or problems):
        return Outcome(case=case, status="skipped", problems=[f"no sample reaches {kernel}"])
    return Outcome(
        case=case, status="failed" if problems else "passed", problems=problems, kernels=frozenset(ran)
    )


def _as_problem(error: Exception) -> str:
    return str(error) if isinstance(error, KernportError) else summarize(error)


def _problems(case: Case, fences: Fences) -> list[str]:
    if not isinstance(case.sample, Sample | ErrorSample):
        return broken_rules(case.target, find_operator(case.op).spec, case.dtype)
    device = case.target.device
    make = tensor_maker(case.dtype, device if has_operator_library(device) else HOST)
    args = case.sample.arguments(lambda *shape: fences.around(make(*shape)))
    if isinstance(case.sample, ErrorSample):
        return _compare_errors(case.op, args, device)
    problems = compare_with_pytorch(case.op, args, case.sample.upstream, case.sample.frozen, device=device)
    return problems if fences.are_intact() else [*problems, "a kernel wrote outside its tensors"]


def _why_not_run(plans: Sequence[Plan], claimed: Collection[tuple[str, str]]) -> str:
    refusals = [str(r) for plan in plans for r in plan.refusals if (r.backend, r.kernel) in claimed]
    if refusals:
        return refusals[0]
    return plans[0].reason or f"it went to {plans[0].backend}/{plans[0].kernel}"


def unreached_kernels(outcomes: Iterable[Outcome]) -> list[str]:
    """The claimed kernels of the checked ops that no case ran, as `backend/kernel`."""
    ran, checked = set(), {}
    for outcome in outcomes:
        target = outcome.case.target
        ran |= {f"{target.backend}/{kernel}" for kernel in outcome.kernels}
        checked[str(target), outcome.case.op] = target
    claimed = {
        name for (_, op), target in checked.items() for name in claimed_kernels(target, op, runnable=True)
    }
    return sorted(claimed - ran)


def claimed_kernels(target: Target, op: str | None, *, runnable: bool = False) -> set[str]:
    kernels = [kernel for _, kernel in target.claims() if op in (None, kernel.op)]
    skips = runnable and target.simulated
    return {f"{target.backend}/{kernel.name}" for kernel in kernels if not (skips and kernel.needs_hardware)}


def tensor_maker(dtype: torch.dtype, device: torch.device | str) -> MakeTensor:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: (2 * torch.randn(shape, generator=generator)).to(device, dtype)


def _compare_errors(op: str, args: Sequence[Any], device: torch.device) -> list[str]:
    operator = find_operator(op)
    named = operator.spec.by_name(args)
    on_device = named if has_operator_library(device) else Transfer(HOST, device)(named)
    raised: list[Exception | None] = []
    for function, arguments in (operator.spec.reference, named), (operator.function, on_device):
        try:
            with served(device):
                function(**arguments)
            raised.append(None)
        except Exception as error:
            raised.append(error)
    if raised[0] is not None and type(raised[0]) is type(raised[1]):
        return []
    # PyTorch's own checks are in its operator library. Without one, any refusal but a kernel's fault will do.
    if all(raised) and not (has_operator_library(device) or isinstance(raised[1], KernelError)):
        return []
    theirs, ours = (summarize(error) if error else "nothing" for error in raised)
    return [f"it raises {ours}, and PyTorch raises {theirs}"]
