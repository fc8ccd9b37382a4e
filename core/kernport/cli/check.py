"""`kernport check`."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

import typer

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
from kernport.registry import list_backends
from kernport.testing import Outcome, Target, cases, find_targets, run_case, unreached_kernels

_STATUSES = ("passed", "failed", "skipped")


def check_command(
    backend: BackendFilter = None,
    simulated: Simulated = None,
    op: OpFilter = None,
    compiled: Annotated[
        bool,
        typer.Option("--compile", help="Instead, build binaries for the known devices, with no hardware."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Compare backends' kernels with PyTorch. With no hardware, it simulates their known devices."""
    targets = find_targets(backend, simulated, hardware=not compiled)
    broken = [info for info in list_backends() if info.status == "broken" and backend in (None, info.name)]
    if not targets and not broken:
        if simulated:
            raise CommandError(f"the backend {backend!r} does not know the device {simulated!r}")
        raise CommandError("there is nothing to check: no backend has a device here, or knows one by name")

    report = (check_binaries if compiled else _check_results)(targets, op, quiet=as_json)
    report["faults"][:0] = [f"{info.name} is broken: {info.reason}" for info in broken]
    passed = not report["faults"] and not any(summary["failed"] for summary in report["targets"])
    if as_json:
        print_json({"ok": passed, **report})
    else:
        if report["unreached"]:
            print(f"No sample reached {', '.join(report['unreached'])}")
        print("ok" if passed else "; ".join(["FAILED", *report["faults"]]))
    if not passed:
        raise typer.Exit(1)


def _check_results(targets: Sequence[Target], op: str | None, quiet: bool) -> dict[str, Any]:
    outcomes, summaries = [], []
    for target in targets:
        results = [run_case(case) for case in with_progress(cases(target, op), str(target))]
        outcomes += results
        summaries.append(_summary(target, results))
        if not quiet:
            _print_summary(summaries[-1])
    faults = [] if any(outcome.kernels for outcome in outcomes) else ["no kernel ran"]
    return {"targets": summaries, "faults": faults, "unreached": unreached_kernels(outcomes)}


def _summary(target: Target, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    counts = Counter(outcome.status for outcome in outcomes)
    return {
        "target": str(target),
        **{status: counts[status] for status in _STATUSES},  # type: ignore[index]
        "kernels": sorted({kernel for outcome in outcomes for kernel in outcome.kernels}),
        "problems": [
            {"case": str(outcome.case), "status": outcome.status, "problem": problem}
            for outcome in outcomes
            for problem in outcome.problems
        ],
    }


def _print_summary(summary: dict[str, Any]) -> None:
    counts = ", ".join(f"{summary[status]} {status}" for status in _STATUSES)
    print(f"{summary['target']}: {counts}; {len(summary['kernels'])} kernels ran", flush=True)
    for problem in summary["problems"]:
        print(f"  {problem['status']}: {problem['case']}: {problem['problem']}")
