"""Results as Markdown tables. A result maps section, row and engine to the list of its repeats."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from benchmarks.catalog import BY_NAME, ENGINES, Workload

Results = dict[str, Any]


def medians(repeats: Sequence[dict[str, float]]) -> dict[str, float]:
    return {key: median(repeat[key] for repeat in repeats) for key in repeats[0]}


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def amount(workload: Workload, value: float) -> str:
    if workload.measures == "cpu":
        return f"{_number(value * 1e6)} µs" if value < 0.01 else f"{_number(value * 1e3)} ms"
    if workload.measures == "memory":
        return f"{_number(value / 1024)} KiB"
    return f"{_number(value / 1000)} kB"


def _with_spread(workload: Workload, values: Sequence[float]) -> str:
    middle = median(values)
    spread = f" ±{(max(values) - min(values)) / 2 / middle:.0%}" if len(values) > 1 and middle else ""
    return amount(workload, middle) + spread


def _ratio(theirs: float, ours: float) -> str:
    return f"{theirs / ours:.1f}x" if ours > 0 else ""


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    lines = [head, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _verdict(workload: Workload, ours: float, theirs: float | None) -> str:
    def target(value: float) -> str:
        return f"{value:g}x" if workload.measures == "cpu" else amount(workload, value)

    def meets(value: float) -> bool:
        return (theirs or 0) >= value * ours if workload.measures == "cpu" else ours <= value

    if workload.must is None or (theirs is None and workload.measures == "cpu"):
        return ""
    if not meets(workload.must):
        return f"MISSES {target(workload.must)}"
    if workload.goal is not None and meets(workload.goal):
        return f"meets the goal, {target(workload.goal)}"
    return f"meets {target(workload.must)}" + (f"; goal {target(workload.goal)}" if workload.goal else "")


def _verdict_versus(workload: Workload, ours: float, other: float) -> str:
    ratio = ours / other
    met = [
        f"meets {name}{most:g}x"
        for name, most in (("the goal, ", workload.goal), ("", workload.must))
        if ratio <= (most or 0)
    ]
    return f"{ratio:.1f}x {workload.versus}: " + next(iter(met), f"MISSES {workload.must:g}x")


def _cost(rows: dict[str, Any]) -> Iterator[str]:
    main, others = [], []
    peers = [name for name in [*ENGINES][2:] if any(name in row for row in rows.values())]
    for name, row in rows.items():
        workload = BY_NAME[name]
        shown = {engine: _with_spread(workload, values) for engine, values in row.items()}
        ours, theirs = (
            median(row[engine]) if engine in row else None for engine in ("aiograph", "LangGraph")
        )
        if ours is not None:
            ratio = "" if theirs is None else _ratio(theirs, ours)
            if workload.versus is None:
                verdict = _verdict(workload, ours, theirs)
            else:
                other = rows.get(workload.versus, {}).get("aiograph")
                verdict = _verdict_versus(workload, ours, median(other)) if other else ""
            main.append([name, workload.unit, shown["aiograph"], shown.get("LangGraph", ""), ratio, verdict])
        if any(peer in row for peer in peers):
            cells = {peer: f"{shown[peer]} ({_ratio(median(row[peer]), ours or 0)})" for peer in row}
            others.append([name, *(cells.get(peer, "").removesuffix(" ()") for peer in peers)])
    yield _table(["Workload", "Unit", "aiograph", "LangGraph", "Ratio", "Target"], main)
    if others:
        yield _table(["Workload", *peers], others)


def _growth(rows: dict[str, Any]) -> str:
    lines = []
    for name, row in rows.items():
        workload, small, large = BY_NAME[name], median(row["1x"]), median(row["10x"])
        note = "the state grows too" if workload.work_grows else "OVER 1.5x" if large > 1.5 * small else ""
        lines.append([name, amount(workload, small), amount(workload, large), _ratio(large, small), note])
    return _table(["Workload", "A unit at 1x", "At 10x", "Ratio", ""], lines)


def _load(rows: dict[str, Any]) -> str:
    lines = []
    for name, row in rows.items():
        for engine, repeats in row.items():
            got = medians(repeats)
            times = [f"{got[key] * 1000:,.0f} ms" for key in ("p50", "p99", "lag")]
            lines.append(
                [name, engine, f"{got['runs_a_second']:,.0f}", *times, f"{got['memory'] / 2**20:,.0f} MiB"]
            )
    return _table(
        ["Load", "Engine", "Runs a second", "p50 over ideal", "p99", "Longest lag", "Peak memory"], lines
    )


def tables(results: Results) -> str:
    parts = [", ".join(f"{name} {value}" for name, value in results["machine"].items())]
    if "cost" in results:
        parts += _cost(results["cost"])
    parts += [
        render(results[name]) for name, render in (("growth", _growth), ("load", _load)) if name in results
    ]
    return "\n\n".join(parts)


def comparison(before: Results, after: Results) -> str:
    """aiograph in two runs. The ratio to LangGraph is the column to trust if the machine's speed changed."""
    lines = []
    for name, row in after.get("cost", {}).items():
        pair = [before.get("cost", {}).get(name, {}), row]
        if all("aiograph" in each for each in pair):
            old, new = (median(each["aiograph"]) for each in pair)
            ratios = [
                _ratio(median(each["LangGraph"]), median(each["aiograph"])) if "LangGraph" in each else ""
                for each in pair
            ]
            change = f"{new / old - 1:+.0%}" if old > 0 else ""
            lines.append(
                [name, *(_with_spread(BY_NAME[name], each["aiograph"]) for each in pair), change, *ratios]
            )
    return _table(["Workload", "Before", "After", "Change", "Ratio before", "Ratio after"], lines)
