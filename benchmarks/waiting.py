"""What `resume_due` costs with few and with many waiting threads.

    python -m benchmarks.waiting [--quick] [--db postgresql://...]

The threads pause for a year, in an empty database. At each size, 20 more pause for a minute, the clock is
moved, and `resume_due` is timed: once to continue those 20, and once when nothing is due.
"""

import argparse
import asyncio
import tempfile
import time
from statistics import median
from typing import Any

from aiograph import START, StateGraph, pause_for
from aiograph.checkpoint import open_saver
from aiograph.testing import Clock

DUE, REPEATS, YEAR = 20, 15, 365 * 86400


async def wait(state: dict[str, float]) -> None:
    pause_for(state["seconds"])


async def measure(where: str, sizes: list[int]) -> list[tuple[float, float]]:
    rows = []
    async with open_saver(where) as saver:
        graph = StateGraph[Any, Any, Any, Any](dict).add_node(wait).add_edge(START, "wait").compile(saver)

        async def begin(names: list[str], seconds: float) -> None:
            configs: list[Any] = [{"thread_id": name, "max_concurrency": 500} for name in names]
            await graph.abatch([{"seconds": seconds} for _ in names], configs)

        async def timed(expected: int) -> float:
            began = time.perf_counter()
            results = await graph.aresume_due()
            seconds = time.perf_counter() - began
            assert len(results) == expected and not any(isinstance(r, Exception) for r in results.values())
            return seconds

        with Clock() as clock:
            for before, size in zip([0, *sizes], sizes, strict=False):
                await begin([f"long-{n}" for n in range(before, size)], YEAR)
                busy, idle = [], []
                for repeat in range(REPEATS):
                    await begin([f"short-{size}-{repeat}-{n}" for n in range(DUE)], 60)
                    clock.advance(60)
                    busy.append(await timed(DUE))
                    idle.append(await timed(0))
                rows.append((median(busy), median(idle)))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run, with fewer threads")
    parser.add_argument("--db", help="an empty database; the default is a new SQLite file")
    options = parser.parse_args()
    sizes = [100, 1000] if options.quick else [1000, 100_000]
    with tempfile.TemporaryDirectory() as folder:
        rows = asyncio.run(measure(options.db or f"{folder}/waiting.db", sizes))
    print(f"| Waiting threads | Continuing {DUE} | Nothing due |\n|---|---|---|")
    for size, (busy, idle) in zip(sizes, rows, strict=True):
        print(f"| {size:,} | {busy * 1000:.1f} ms | {idle * 1000:.2f} ms |")
    print(f"| Ratio | {rows[1][0] / rows[0][0]:.2f} | {rows[1][1] / rows[0][1]:.2f} |")


if __name__ == "__main__":
    main()
