"""`kernport check`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import typer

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
    backend: BackendFilter = None, simulated: Simulated = None, op: OpFilter = None, as_json: AsJson = False
) -> None:
    """Compare backends' kernels with PyTorch. With no hardware, it simulates their known devices."""
    targets = find_targets(backend, simulated)
    broken = [info for info in list_backends() if info.status == "broken" and backend in (None, info.name)]
    if not targets and not broken:
        if simulated:
            raise CommandError(f"the backend {backend!r} does not know the device {simulated!r}")
        raise CommandError("there is nothing to check: no backend has a device here, or knows one by name")

    outcomes, summaries = [], []
    for target in targets:
        results = [run_case(case) for case in with_progress(cases(target, op), str(target))]
        outcomes += results
        summaries.append(_summary(target, results))
        if not as_json:
            _print_summary(summaries[-1])
    faults = [f"{info.name} is broken: {info.reason}" for info in broken]
    if not any(outcome.kernels for outcome in outcomes):
        faults.append("no kernel ran")
    passed = not faults and not any(summary["failed"] for summary in summaries)
    unreached = unreached_kernels(outcomes)
    if as_json:
        print_json({"ok": passed, "targets": summaries, "faults": faults, "unreached": unreached})
    else:
        if unreached:
            print(f"No sample reached {', '.join(unreached)}")
        print("ok" if passed else "; ".join(["FAILED", *faults]))
    if not passed:
        raise typer.Exit(1)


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
