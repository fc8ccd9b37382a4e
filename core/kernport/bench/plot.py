"""A report as a chart."""

from pathlib import Path

from kernport.bench.results import Report, timed_names


def save_plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in report.rows if row.floor]
    names = timed_names(rows)
    figure = Figure(figsize=(9, 1.5 + 0.17 * len(rows) * (len(names) + 1)), layout="constrained")
    axes = figure.subplots()
    thickness = 1 / (len(names) + 1)
    for slot, name in enumerate(names):
        timed = [
            (line, row) for line, row in enumerate(rows) if name in row.timings and row.floor_share(name)
        ]
        positions = [line + (slot - (len(names) - 1) / 2) * thickness for line, _ in timed]
        bars = axes.barh(
            positions, [100 * (row.floor_share(name) or 0) for _, row in timed], thickness, label=name
        )
        axes.bar_label(
            bars, [f"{row.timings[name].both_us:,.0f} µs" for _, row in timed], padding=2, fontsize=7
        )
    axes.set_yticks(range(len(rows)), [row.label for row in rows])
    axes.invert_yaxis()
    axes.set(
        xlim=(0, 112), xlabel="share of the memory floor, %", title=f"Forward + backward on {report.device}"
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    figure.savefig(path, dpi=120)
