"""Times the ops on a GPU, and rewrites their tables in docs/benchmarks.md, and the README's chart.

python benchmarks/op_tables.py [--table softmaxes]
"""

import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from kernport.bench.measurement import Bench
from kernport.bench.peers import is_installed
from kernport.bench.plot import save_plot
from kernport.bench.results import Report, Row, timed_names
from kernport.cli.bench import format_times
from kernport.cli.common import with_progress
from kernport.cli.workload import timed_device
from shapes import TABLES

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
_CHARTED = ("training", "softmaxes", "general")
_TITLES = {
    "kernport": "Kernport",
    "liger": "Liger",
    "flaggems": "FlagGems",
    "trl": "TRL",
    "compile-tuned": "compile, tuned",
}
_DTYPES = {" bfloat16": "", "float32": "fp32", "float16": "fp16", "float8_e4m3fn": "e4m3", "=True": ""}


def markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *lines))


def label(row: Row) -> str:
    text = row.label.replace("scaled_dot_product_attention", "attention")
    for long, short in _DTYPES.items():
        text = text.replace(long, short)
    return text


def times_table(rows: Sequence[Row]) -> str:
    names, has_floor = timed_names(rows), any(row.floor for row in rows)

    def cells(row: Row) -> list[str]:
        shares = [f"{share:.0%}" for share in (row.forward_floor_share, row.floor_share()) if share]
        return [
            label(row),
            *(format_times(row.timings.get(name)) for name in names),
            *[" / ".join(shares)] * has_floor,
            " / ".join(f"{ratio:.2f}x" for ratio in (row.forward_speedup, row.speedup) if ratio),
        ]

    header = [
        "call",
        *(_TITLES.get(name, name) for name in names),
        *["share of floor"] * has_floor,
        "speed-up",
    ]
    ratios = zip(*((row.forward_speedup or 1, row.speedup or 1) for row in rows), strict=True)
    mean = " / ".join(f"**{statistics.geometric_mean(column):.2f}x**" for column in ratios)
    last = ["geometric mean", *[""] * (len(header) - 2), mean]
    return markdown(header, [*map(cells, rows), *[last] * has_floor])


def memory_table(rows: Sequence[Row], *, with_times: bool) -> str:
    def cell(row: Row, name: str) -> str:
        timing = row.timings.get(name)
        if timing is None or timing.peak_bytes is None or timing.both_us is None:
            return ""
        size = f"{timing.peak_bytes / 2**20:.0f}"
        return f"{timing.both_us / 1e3:.1f} ms, {size} MiB" if with_times else size

    names = timed_names(rows)
    return markdown(
        ["call", *(_TITLES.get(name, name) for name in names), *["speed-up"] * with_times],
        (
            [label(row), *(cell(row, name) for name in names), *[f"{row.speedup:.2f}x"] * with_times]
            for row in rows
        ),
    )


def rewritten(page: str, measured: Mapping[str, Sequence[Row]]) -> str:
    """A table follows its comment: `<!-- times: NAME -->`, or `memory` or `both` for `times`."""

    def table(found: re.Match[str]) -> str:
        comment, kind, name = found.groups()
        if name not in measured:
            return found.group()
        rows = measured[name]
        return comment + (
            times_table(rows) if kind == "times" else memory_table(rows, with_times=kind == "both")
        )

    return re.sub(r"(<!-- (times|memory|both): (\S+) -->\n)(?:\|.*\n)*", table, page)


def save_chart(measured: Mapping[str, Sequence[Row]], device: str) -> None:
    """Each op at its first shape."""
    firsts: dict[str, Row] = {}
    for row in (row for name in _CHARTED for row in measured[name]):
        firsts.setdefault(row.op, row)
    report = Report(device=device, versions={}, copy_bytes_per_second=0, rows=list(firsts.values()), host=[])
    save_plot(report, PAGE.with_name("h100.png"))


def main(
    table: Annotated[list[str] | None, typer.Option(help=f"Some of: {', '.join(TABLES)}.")] = None,
) -> None:
    if unknown := set(table or ()) - TABLES.keys():
        raise typer.BadParameter(f"no table is named {unknown.pop()!r}; choose from {', '.join(TABLES)}")
    device, ownership = timed_device()
    measured: dict[str, list[Row]] = {}
    for name in table or TABLES:
        chosen, rows = TABLES[name], measured.setdefault(name, [])
        for call in with_progress(chosen.calls, name):
            bench = Bench(device, ownership.runtime(), list(filter(is_installed, chosen.peers_of(call))))
            rows.append((bench.host_row if chosen.on_host else bench.device_row)(*call))
        PAGE.write_text(rewritten(PAGE.read_text("utf-8"), {name: rows}), "utf-8")
    if measured.keys() >= set(_CHARTED):
        save_chart(measured, ownership.profile.name)


if __name__ == "__main__":
    typer.run(main)
