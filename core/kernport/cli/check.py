"""`kernport check`."""

from collections.abc import Sequence
from concurrent.futures.process import BrokenProcessPool
from importlib.util import find_spec
from typing import Annotated, Any

import torch
import typer

from kernport.backends.discovery import REFERENCE
from kernport.cli.check_compile import check_binaries
from kernport.cli.common import (
    AsJson,
    BackendFilter,
    CommandError,
    OpFilter,
    Simulated,
    print_json,
    with_progress,
)
from kernport.errors import unknown_name
from kernport.registry import find_dtype, list_backends, list_ops
from kernport.testing.conformance import Case, Outcome, cases, unreached_kernels
from kernport.testing.summary import NO_KERNEL_RAN, as_record, summarize_target, summary_lines
from kernport.testing.targets import Target, find_targets
from kernport.testing.workers import run_cases

_NOTES = {
    "unclaimed": "No kernel was offered for",
    "without_dtype": "No device has a dtype for",
    "unreached": "No sample reached",
    "unknown_in_table": "A table names kernels that do not exist:",
}


def check_command(
    backend: BackendFilter = None,
    simulated: Simulated = None,
    bare: Annotated[
        bool, typer.Option("--bare", help="Simulate on a torch device that has no operator library.")
    ] = False,
    op: OpFilter = None,
    dtype: Annotated[str | None, typer.Option(help="Only this dtype.")] = None,
    case: Annotated[str | None, typer.Option(metavar="NAME", help="Only the samples of this name.")] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Simulator processes; default: one per core.")
    ] = None,
    compiled: Annotated[
        bool,
        typer.Option("--compile", help="Instead, build binaries for the known devices, with no hardware."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Compare backends' kernels with PyTorch. With no hardware, it simulates their known devices."""
    if compiled and (case or jobs):
        raise CommandError("--compile takes neither --case nor --jobs")
    if compiled and bare:
        raise CommandError("--compile runs nothing, so it takes no --bare")
    if find_spec("triton") is None:
        raise CommandError("no Triton is installed: install your vendor's, or Kernport's extra `simulate`")
    if backend == REFERENCE:
        raise CommandError("the reference is plain PyTorch, so it has no kernel to check")
    element = find_dtype(dtype) if dtype else None
    ops: Sequence[str | None] = [*dict.fromkeys(op)] if op else [None]
    targets = find_targets(backend, simulated, hardware=not compiled, bare=bare)
    broken = [info for info in list_backends() if info.status == "broken" and backend in (None, info.name)]
    if not targets and not broken:
        if simulated:
            raise CommandError(f"the backend {backend!r} does not know the device {simulated!r}")
        raise CommandError("there is nothing to check: no backend has a device here, or knows one by name")

    if compiled:
        report = check_binaries(targets, ops, element, quiet=as_json)
    else:
        report = _check_results(targets, _choose_cases(targets, ops, element, case), jobs, quiet=as_json)
        if case:
            report["unreached"] = []
        if op or dtype or case:
            report["unclaimed"], report["without_dtype"] = [], []
    report["faults"][:0] = [f"{info.name} is broken: {info.reason}" for info in broken]
    passed = not report["faults"] and not any(summary["failed"] for summary in report["targets"])
    if as_json:
        print_json({"ok": passed, **report})
    else:
        for key, note in _NOTES.items():
            if report.get(key):
                print(note, ", ".join(report[key]))
        print("ok" if passed else "; ".join(["FAILED", *report["faults"]]))
    if not passed:
        raise typer.Exit(1)


def _choose_cases(
    targets: Sequence[Target], ops: Sequence[str | None], dtype: torch.dtype | None, name: str | None
) -> list[list[Case]]:
    listed = [[case for op in ops for case in cases(target, op, dtype)] for target in targets]
    names = {case.sample.name for found in listed for case in found}
    if name and names and name not in names:
        raise unknown_name("case", name, names)
    return [[case for case in found if name in (None, case.sample.name)] for found in listed]


def _check_results(
    targets: Sequence[Target], listed: Sequence[Sequence[Case]], jobs: int | None, quiet: bool
) -> dict[str, Any]:
    ops = list_ops()
    # Selection ignores entries for unknown kernels, so a misspelt name would go unnoticed.
    in_tables = {name for target in targets for name in target.table()}
    offered = {kernel.op for target in targets for _, kernel in target.claims()}
    unknown_in_table = sorted(in_tables - {kernel.name for info in ops for kernel in info.kernels})
    outcomes: list[Outcome] = []
    summaries, crashed = [], set()
    for target, own in zip(targets, listed, strict=True):
        if target.backend in crashed:
            continue
        try:
            results = list(with_progress(run_cases(own, jobs), str(target), len(own)))
        except BrokenProcessPool:
            raise CommandError(f"a process died while checking {target}; --jobs 1 shows where") from None
        outcomes += results
        crashed |= {target.backend for outcome in results if outcome.is_fatal}
        summaries.append(summarize_target(str(target), list(map(as_record, results))))
        if not quiet:
            print(*summary_lines(summaries[-1]), sep="\n", flush=True)
    claimed = {case.op for own in listed for case in own}
    return {
        "targets": summaries,
        "faults": [] if any(outcome.kernels for outcome in outcomes) else [NO_KERNEL_RAN],
        "unclaimed": [info.name for info in ops if info.name not in offered],
        "without_dtype": sorted(offered - claimed),
        "unreached": unreached_kernels(o for o in outcomes if o.case.target.backend not in crashed),
        "unknown_in_table": unknown_in_table,
    }
