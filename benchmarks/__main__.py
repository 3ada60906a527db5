"""Measure aiograph beside other engines, or compare two saved runs."""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from benchmarks import report, schedule
from benchmarks.catalog import BY_NAME, ENGINES, IMPORT

_SECTIONS = ("cost", "growth", "load")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--quick", action="store_true", help="check each result at a tiny size; the figures mean nothing"
    )
    parser.add_argument(
        "--only", nargs="+", choices=BY_NAME, metavar="WORKLOAD", help=f"of: {', '.join(BY_NAME)}"
    )
    parser.add_argument(
        "--engines",
        nargs="+",
        choices=ENGINES,
        default=[*ENGINES],
        metavar="ENGINE",
        help=f"of: {', '.join(ENGINES)}",
    )
    parser.add_argument("--sections", nargs="+", choices=_SECTIONS, help="default: all, or cost with --only")
    parser.add_argument("--repeats", type=int, default=3, help="fresh processes for each figure (default: 3)")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("benchmark-results"),
        help="the folder for results.json and chart.svg",
    )
    parser.add_argument(
        "--compare", nargs=2, type=Path, metavar=("BEFORE", "AFTER"), help="two results.json files"
    )
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be 1 or more")
    return arguments


def run(arguments: argparse.Namespace) -> report.Results:
    """The results are saved after each process, so that a run that is stopped keeps what it measured."""
    chosen = {*(arguments.only or BY_NAME)}
    chosen |= {BY_NAME[name].versus for name in chosen}
    workloads = [workload for name, workload in BY_NAME.items() if name in chosen]
    sections = arguments.sections or (["cost"] if arguments.only else _SECTIONS)
    repeats = 1 if arguments.quick else arguments.repeats
    results: report.Results = {"machine": schedule.machine()}
    with (
        tempfile.TemporaryDirectory() as folder,
        Progress(console=Console(stderr=True), transient=True) as progress,
    ):
        processes: dict[object, list[schedule.Measurement]] = {}
        planned = schedule.plan(
            workloads, arguments.engines, sections, repeats, arguments.quick, Path(folder)
        )
        for number, measurement in enumerate(planned):
            shares = arguments.quick and measurement.row != IMPORT.name
            processes.setdefault(measurement.request[1] if shares else number, []).append(measurement)
        bar = progress.add_task("", total=len(processes))
        for number, measurements in enumerate(processes.values(), 1):
            doing = f"{number}/{len(processes)} {measurements[0].row}, {measurements[0].engine}"
            progress.update(bar, description=doing.ljust(45), completed=number - 1)
            if not progress.console.is_terminal:
                progress.console.print(doing)
            for each, value in zip(measurements, schedule.perform(measurements), strict=True):
                if value is not None:
                    row = results.setdefault(each.section, {}).setdefault(each.row, {})
                    row.setdefault(each.engine, []).append(value)
            (arguments.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    return results


def read(path: Path) -> report.Results:
    try:
        results = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot read {path}: {error}. Give the results.json of a run.") from None
    if not isinstance(results, dict) or "machine" not in results:
        raise SystemExit(f"{path} holds no benchmark results. Give the results.json of a run.")
    return results


def main() -> None:
    arguments = parse()
    if arguments.compare:
        print(report.comparison(*map(read, arguments.compare)))
        return
    from benchmarks.chart import draw

    arguments.out.mkdir(parents=True, exist_ok=True)
    results = run(arguments)
    print(report.tables(results))
    draw(results, arguments.out / "chart.svg")
    print(f"\nEvery result was right. The figures and the chart are in {arguments.out}.")


if __name__ == "__main__":
    main()
