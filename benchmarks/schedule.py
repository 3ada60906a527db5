"""Which measurements a run makes, in which order, and in which processes."""

from __future__ import annotations

import json
import os
import platform
import sqlite3
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.catalog import IMPORT, Workload

LOADS = (100, 1000, 10_000)
_SECONDS = 0.4
_QUICK_SIZE = 12
_PACKAGES = (
    "aiograph",
    "langgraph",
    "langgraph-checkpoint-sqlite",
    "langchain-core",
    "pydantic-graph",
    "llama-index-workflows",
    "apache-burr",
    "dbos",
)
_IMPORT = """
import time
started = time.process_time()
import {}.graph
print(time.process_time() - started)
"""


@dataclass(frozen=True)
class Measurement:
    section: str
    """"cost", "growth" or "load"; or "prepare", which has no result."""
    row: str
    engine: str
    request: Sequence[Any]
    """For `benchmarks.measure`."""


def _runs(engine: str, workload: Workload) -> bool:
    if workload is IMPORT:
        return engine in ("aiograph", "LangGraph")
    if workload.reads:
        return engine.startswith(("aiograph", "LangGraph"))
    return workload.stored or engine != "LangGraph tuned"


def plan(
    workloads: Sequence[Workload],
    engines: Sequence[str],
    sections: Sequence[str],
    repeats: int,
    quick: bool,
    folder: Path,
) -> Iterator[Measurement]:
    """Engines take turns within each repeat, so that a change in the machine's speed hits all alike."""
    prepared = set()

    def cost(section: str, engine: str, workload: Workload, scale: int) -> Iterator[Measurement]:
        size, thread = (_QUICK_SIZE if quick else workload.size) * scale, None
        if workload.reads and (thread := str(folder / f"{engine}-{size}.db")) not in prepared:
            prepared.add(thread)
            yield Measurement("prepare", "long thread", engine, ["prepare", engine, size, thread])
        request = ["cost", engine, workload.name, size, 0 if quick else _SECONDS, thread]
        yield Measurement(section, workload.name, engine if section == "cost" else f"{scale}x", request)

    for _ in range(repeats):
        for workload in workloads:
            for engine in engines if "cost" in sections else ():
                if _runs(engine, workload):
                    yield from cost("cost", engine, workload, 1)
            if "growth" in sections and workload is not IMPORT and not workload.reads:
                yield from cost("growth", "aiograph", workload, 1)
                yield from cost("growth", "aiograph", workload, 10)
        for on_disk in (False, True) if "load" in sections else ():
            for runs in (_QUICK_SIZE,) if quick else LOADS:
                row = f"{runs:,} runs{' on SQLite' if on_disk else ''}"
                for engine in (name for name in engines if name in ("aiograph", "LangGraph", "asyncio")):
                    yield Measurement("load", row, engine, ["load", engine, runs, on_disk])


def perform(measurements: Sequence[Measurement]) -> list[Any]:
    """Make the measurements in one fresh process. An import is measured alone."""
    first = measurements[0]
    if first.row == IMPORT.name:
        arguments = ["-c", _IMPORT.format(first.engine.lower())]
    else:
        arguments = ["-m", "benchmarks.measure", json.dumps([each.request for each in measurements])]
    root = Path(__file__).parent.parent
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    for _ in range(2 if first.row == IMPORT.name else 1):  # The first import may have to compile.
        done = subprocess.run([sys.executable, *arguments], cwd=root, env=env, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"The measurement of {first.row} on {first.engine} failed:\n{done.stderr}")
    result = json.loads(done.stdout.splitlines()[-1])
    return result if isinstance(result, list) else [result]


def machine() -> dict[str, Any]:
    cpu = platform.processor() or platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        names = [
            line.partition(":")[2].strip() for line in info.read_text().splitlines() if "model name" in line
        ]
        cpu = next(iter(names), cpu)
    return {
        "cpu": cpu,
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "system": platform.system(),
        "python": platform.python_version(),
        "sqlite": sqlite3.sqlite_version,
        **{name: version(name) for name in _PACKAGES},
    }
