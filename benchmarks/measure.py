"""The process that measures: it reads requests as JSON from its argument, and prints a result for each."""

from __future__ import annotations

import asyncio
import gc
import json
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.catalog import BY_NAME, ENGINES, REQUEST, Workload
from benchmarks.setting import Setting, many, resident_bytes

WARM_UP_SIZE = 3
MODEL_SECONDS = 0.05
_TICK = 0.005


@asynccontextmanager
async def fresh(engine: str, size: int, path: Path | None = None) -> AsyncIterator[Setting]:
    with tempfile.TemporaryDirectory() as folder:
        async with AsyncExitStack() as stack:
            yield Setting(engine, size, path or Path(folder, "bench.db"), stack)


def programs_of(engine: str) -> Any:
    return import_module(f"benchmarks.engines.{ENGINES[engine]}")


def check(what: str, result: Any, expected: Any) -> None:
    if result != expected:
        raise SystemExit(f"Wrong result from {what}: {result!r:.300} instead of {expected!r:.300}")


async def once(engine: str, workload: Workload, size: int, path: Path | None) -> float | None:
    """The amount that one run of the workload takes: CPU seconds of all threads, or bytes."""
    async with fresh(engine, size, path) as setting:
        job = await getattr(programs_of(engine), workload.function)(setting)
        if job is None:
            return None
        gc.collect()
        memory, started = resident_bytes(), time.process_time()
        result = await job()
        seconds = time.process_time() - started
        check(f"{workload.name} on {engine}", result, workload.expected(size))
        if workload.measures == "disk":
            await setting.stack.aclose()
            return sum(file.stat().st_size for file in setting.path.parent.iterdir())
        return setting.parked_bytes - memory if workload.measures == "memory" else seconds


async def write_long_thread(engine: str, size: int, path: Path) -> None:
    async with fresh(engine, size, path) as setting:
        await (await programs_of(engine).long_thread(setting))()


async def cost(engine: str, name: str, size: int, seconds: float, thread: str | None = None) -> float | None:
    """The cost of one unit, or `None` if the engine cannot express the workload.

    A run at a tiny size loads the code first. A short workload is repeated until it has taken `seconds`.
    """
    workload = BY_NAME[name]
    if not hasattr(programs_of(engine), workload.function):
        return None
    with tempfile.TemporaryDirectory() as folder:
        small = Path(folder, "small.db") if workload.reads else None
        if small is not None:
            await write_long_thread(engine, WARM_UP_SIZE, small)
        if await once(engine, workload, WARM_UP_SIZE, small) is None:
            return None
    amounts: list[float] = []
    while not amounts or (workload.measures == "cpu" and not workload.reads and sum(amounts) < seconds):
        amounts.append(await once(engine, workload, size, Path(thread) if thread else None) or 0.0)
    return statistics.mean(amounts) / (workload.reads or workload.units(size))


async def prepare(engine: str, size: int, thread: str) -> None:
    await write_long_thread(engine, size, Path(thread))


async def load(engine: str, runs: int, on_disk: bool) -> dict[str, float]:
    """`runs` requests arrive at once. Each has three steps, whose nodes wait as on a model."""
    async with fresh(engine, runs) as setting:
        request = await programs_of(engine).request_of(setting, on_disk=on_disk, wait=MODEL_SECONDS)
        await request(-1)
        gc.collect()
        lags, before = [0.0], resident_bytes()
        peak = before

        async def watch() -> None:
            nonlocal peak
            while True:
                asleep = time.perf_counter()
                await asyncio.sleep(_TICK)
                lags.append(time.perf_counter() - asleep - _TICK)
                peak = max(peak, resident_bytes())

        async def timed(number: int) -> float:
            check(f"load on {engine}", await request(number), REQUEST)
            return time.perf_counter() - started - 3 * MODEL_SECONDS

        watcher = asyncio.create_task(watch())
        await asyncio.sleep(0)
        started = time.perf_counter()
        delays = sorted(await many(runs, timed))
        elapsed = time.perf_counter() - started
        await asyncio.sleep(2 * _TICK)  # Lets the watcher note the last stall.
        watcher.cancel()
    return {
        "runs_a_second": runs / elapsed,
        "p50": delays[runs // 2],
        "p99": delays[runs * 99 // 100],
        "lag": max(lags),
        "memory": peak - before,
    }


def main() -> None:
    run: Callable[[Coroutine[Any, Any, Any]], Any] = asyncio.run
    if sys.platform != "win32":
        run = import_module("uvloop").run
    kinds: dict[str, Any] = {"cost": cost, "prepare": prepare, "load": load}
    print(json.dumps([run(kinds[kind](*arguments)) for kind, *arguments in json.loads(sys.argv[1])]))


if __name__ == "__main__":
    main()
