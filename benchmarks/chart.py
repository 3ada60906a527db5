"""The cost of each workload on each engine, relative to aiograph."""

from __future__ import annotations

from pathlib import Path
from statistics import median

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.catalog import ENGINES
from benchmarks.report import Results

_STYLES = dict(
    zip([*ENGINES][1:], zip("oD|s^vP", ("C3", "C1", "k", "C4", "C2", "C0", "C5"), strict=True), strict=True)
)


def draw(results: Results, path: Path) -> None:
    rows = {
        name: row for name, row in results.get("cost", {}).items() if median(row.get("aiograph", [0])) > 0
    }
    figure = Figure(figsize=(8, 1.6 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for engine, (marker, colour) in _STYLES.items():
        points = [
            (median(row[engine]) / median(row["aiograph"]), height)
            for height, row in enumerate(rows.values())
            if engine in row
        ]
        if points:
            axes.scatter(
                [x for x, _ in points],
                [y for _, y in points],
                marker=marker,
                c=colour,
                label=engine,
                zorder=3,
            )
    axes.axvline(1, color="grey")
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("Cost as a multiple of aiograph's (CPU; memory for waiting; bytes for chat on disk)")
    axes.set_yticks(range(len(rows)), [*rows])
    axes.invert_yaxis()
    axes.grid(color="0.92")
    if axes.collections:
        figure.legend(loc="outside upper center", ncols=7, frameon=False, fontsize="small")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path)
