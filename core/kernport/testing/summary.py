"""What ran, where, and what was skipped. It is plain data, so that it can cross between processes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kernport.testing.conformance import Outcome

NO_KERNEL_RAN = "no kernel ran"

_STATUSES = ("passed", "failed", "skipped")


def as_record(outcome: Outcome) -> dict[str, Any]:
    case = outcome.case
    return {
        "target": str(case.target),
        "op": case.op,
        "case": str(case),
        "status": outcome.status,
        "problems": list(outcome.problems),
        "kernels": sorted(outcome.kernels),
        "repeat": case.command,
    }


def summarize_target(target: str, records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    counts = Counter(record["status"] for record in records)
    return {
        "target": target,
        **{status: counts[status] for status in _STATUSES},
        "ops": sorted({record["op"] for record in records if record["kernels"]}),
        "kernels": sorted({kernel for record in records for kernel in record["kernels"]}),
        "problems": [
            {key: record[key] for key in ("op", "case", "status", "repeat")} | {"problem": problem}
            for record in records
            for problem in record["problems"]
        ],
    }


def summary_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    counts = ", ".join(f"{summary[status]} {status}" for status in _STATUSES)
    yield f"{summary['target']}: {counts}; {len(summary['kernels'])} kernels ran"
    if summary["ops"]:
        yield f"  ran: {', '.join(summary['ops'])}"
    skips = Counter((p["op"], p["problem"]) for p in summary["problems"] if p["status"] == "skipped")
    for (op, reason), count in skips.items():
        yield f"  skipped: {count} of {op}: {reason}"
    failures: dict[tuple[str, str], list[str]] = {}
    for problem in summary["problems"]:
        if problem["status"] == "failed":
            failures.setdefault((problem["case"], problem["repeat"]), []).append(problem["problem"])
    for (case, command), problems in failures.items():
        yield from (f"  {line}" for line in failure_lines(case, problems, command))


def failure_lines(case: str, problems: Sequence[str], command: str) -> list[str]:
    return [f"failed: {case}", *(f"  {problem}" for problem in problems), f"  repeat with: {command}"]
