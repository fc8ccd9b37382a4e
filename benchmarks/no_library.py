"""Times torch calls on a GPU that is served as if it had no operator library, beside eager and FlagGems.

    python benchmarks/no_library.py [--table pointwise]

It checks each result against eager's, and rewrites the tables in docs/benchmarks.md.
"""

import re
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Annotated, Any

import torch
import typer
from torch.utils._pytree import tree_leaves

from aten_calls import TABLES, Case
from kernport.cli.workload import timed_device
from op_tables import PAGE, markdown
from step_peers import fixed_flag_gems, without_library
from turns import Turns, run_all

_REPEATS, _CASES_PER_JOB = 15, 6

Scope = Callable[[], AbstractContextManager[Any]]


def _flag_gems() -> AbstractContextManager[Any]:
    scope: AbstractContextManager[Any] = fixed_flag_gems().use_gems()
    return scope


_OURS, _EAGER, _GEMS = "Kernport", "eager", "FlagGems"
_PEERS: dict[str, Scope] = {_OURS: without_library, _EAGER: nullcontext, _GEMS: _flag_gems}
_HEADER = "call", *_PEERS, "share of floor", "against eager"


def _bytes_in(values: Any) -> int:
    return sum(each.nbytes for each in tree_leaves(values) if isinstance(each, torch.Tensor))


def _first_call(case: Case, scope: Scope) -> Any:
    """It compiles, on the same values for each peer."""
    torch.manual_seed(0)
    arguments = case.arguments()
    with scope():
        return case.function(*arguments)


def _traffic(case: Case) -> int:
    return _bytes_in((case.arguments(), _first_call(case, without_library)))


def _flag_gems_runs(case: Case) -> bool:
    if not case.suits_flag_gems:
        return False
    try:
        _first_call(case, _flag_gems)
    except Exception:
        return False
    return True


def _rows(job: tuple[str, int], turns: Turns) -> list[list[str]]:
    cases, runtime = TABLES[job[0]][job[1] :][:_CASES_PER_JOB], timed_device()[1].runtime()
    peers = {name: scope for name, scope in _PEERS.items() if name != _GEMS or find_spec("flag_gems")}
    with turns.together():
        moved, gems_runs = list(map(_traffic, cases)), list(map(_flag_gems_runs, cases))
    times = defaultdict[int, dict[str, float]](dict)
    with turns.alone():
        source = torch.empty(2**30, dtype=torch.uint8, device="cuda")
        per_byte = runtime.device_time(partial(torch.empty_like(source).copy_, source), _REPEATS) / 2**31
        calls = [partial(case.function, *case.arguments()) for case in cases]
        for name, scope in peers.items():
            with scope():
                for at, call in enumerate(calls):
                    if name != _GEMS or gems_runs[at]:
                        call()
                        times[at][name] = runtime.device_time(call, _REPEATS)
        del source, calls, call
    rows = [
        [
            case.label,
            *(f"{1e6 * times[at][name]:.0f}" if name in times[at] else "" for name in _PEERS),
            f"{moved[at] * per_byte / times[at][_OURS]:.0%}" if case.has_floor else "",
            f"{times[at][_EAGER] / times[at][_OURS]:.2f}x",
        ]
        for at, case in enumerate(cases)
    ]
    print("".join(f"| {' | '.join(row)} |\n" for row in rows), end="", flush=True)
    with turns.together():
        for case in cases:
            case.check(_first_call(case, without_library), _first_call(case, nullcontext))
    return rows


def main(
    table: Annotated[list[str] | None, typer.Option(help=f"Some of: {', '.join(TABLES)}.")] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Processes that compile at once.")] = 16,
) -> None:
    if unknown := set(table or ()) - TABLES.keys():
        raise typer.BadParameter(f"no table is named {unknown.pop()!r}; choose from {', '.join(TABLES)}")
    work = [
        (name, first) for name in table or TABLES for first in range(0, len(TABLES[name]), _CASES_PER_JOB)
    ]
    measured, faults = dict[str, list[list[str]]](), []
    for (name, _), outcome in zip(work, run_all(_rows, work, jobs), strict=True):
        if isinstance(outcome, Exception):
            faults += traceback.format_exception(outcome)
        else:
            measured.setdefault(name, []).extend(outcome)
    page = PAGE.read_text("utf-8")
    for name, rows in measured.items():
        page = re.sub(rf"(?<=<!-- no library: {name} -->\n)(?:\|.*\n)*", markdown(_HEADER, rows), page)
    if faults:
        raise SystemExit("".join(faults))
    PAGE.write_text(page, "utf-8")


if __name__ == "__main__":
    typer.run(main)
