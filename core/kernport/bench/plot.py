"""Draws a report as a chart."""

from pathlib import Path
from typing import Any

from kernport.bench.peers import OURS
from kernport.bench.results import Report, timed_names

_MARKERS = "osD^v"


def save_plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in report.rows if row.floor]
    figure = Figure(figsize=(9, 1.3 + 0.21 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(timed_names(rows), _MARKERS, strict=False):
        shares = {line: row.floor_share(name) for line, row in enumerate(rows) if name in row.timings}
        points = [(100 * share, line) for line, share in shares.items() if share]
        style: dict[str, Any] = {"s": 70, "zorder": 2} if name == OURS else {"s": 25, "zorder": 3}
        axes.scatter([x for x, _ in points], [y for _, y in points], marker=marker, label=name, **style)
    axes.set_yticks(range(len(rows)), [row.label for row in rows], fontsize=8)
    axes.grid(axis="y", color="0.9")
    axes.set_axisbelow(True)
    axes.set(xlim=(0, 108), ylim=(len(rows), -1), title=f"Forward + backward on {report.device}")
    axes.set_xlabel("share of the memory floor, %; further right is faster")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(_MARKERS), frameon=False)
    figure.savefig(path, dpi=110)
