"""PostgreSQL and Temporal: `python -m benchmarks.cluster [--quick] [--db URL] [--temporal HOST:PORT]`.

Each figure comes from fresh processes and a fresh schema, which is dropped afterwards. Times are by the wall
clock, as a server does part of the work.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import quote
from uuid import uuid4

import psutil
import psycopg

from benchmarks import servers
from benchmarks.catalog import BY_NAME, REQUEST
from benchmarks.engines import graphs
from benchmarks.measure import WARM_UP_SIZE, check
from benchmarks.report import medians
from benchmarks.setting import Setting, many

ROOT = Path(__file__).parent.parent
ENGINES = ("aiograph", "LangGraph", "LangGraph tuned")
REPEATS = 5
WORKLOADS = [each for each in BY_NAME.values() if each.function.startswith(("sqlite_", "agent"))]
_SIZE = """SELECT sum(pg_total_relation_size(oid)) FROM pg_class
    WHERE relkind = 'r' AND relnamespace = current_schema()::regnamespace"""
_VALUES = """SELECT string_agg(
        format('(SELECT coalesce(sum(octet_length(%I%s)), 0) FROM %I)',
            column_name, CASE data_type WHEN 'jsonb' THEN '::text' END, table_name), ' + ')
    FROM information_schema.columns
    WHERE table_schema = current_schema() AND data_type IN ('bytea', 'text', 'jsonb')"""
"""Makes an expression for the size of all values before PostgreSQL compresses the large ones."""


def _sql(url: str, statement: str) -> Any:
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall()[0][0] if cursor.description else None


@contextmanager
def _schema(url: str) -> Iterator[str]:
    name = f"bench_{uuid4().hex}"
    _sql(url, f"CREATE SCHEMA {name}")
    try:
        yield f"{url}{'&' if '?' in url else '?'}options={quote(f'-csearch_path={name}')}"
    finally:
        _sql(url, f"DROP SCHEMA {name} CASCADE")


# The savers.


async def _once(url: str, engine: str, name: str, size: int) -> dict[str, float] | None:
    workload = BY_NAME[name]
    with _schema(url) as own:
        async with AsyncExitStack() as stack:
            job = await getattr(graphs, workload.function)(Setting(engine, size, Path(), stack, own))
            if job is None:
                return None
            started = time.perf_counter()
            result = await job()
            seconds = time.perf_counter() - started
        check(f"{name} on {engine}", result, workload.expected(size))
        return {
            "rate": workload.units(size) / seconds,
            "on disk": float(_sql(own, _SIZE)),
            "before compression": float(_sql(own, f"SELECT {_sql(own, _VALUES)}")),
        }


async def stored(url: str, engine: str, name: str, size: int) -> dict[str, float] | None:
    return await _once(url, engine, name, WARM_UP_SIZE) and await _once(url, engine, name, size)


def _in_fresh_process(*request: Any) -> Any:
    command = [sys.executable, "-m", "benchmarks.cluster", "--measure"]
    done = subprocess.run(command, cwd=ROOT, input=json.dumps(request), stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise SystemExit(f"The measurement of {request[0]} {request[2:]} failed.")
    return json.loads(done.stdout)


def _on_each_engine(url: str, name: str, size: int, repeats: int) -> list[dict[str, float]]:
    """Medians, or none if the engine does not run it. Engines take turns, since the disk's speed drifts."""
    rounds = [
        [_in_fresh_process("stored", url, each, name, size) for each in ENGINES] for _ in range(repeats)
    ]
    return [medians(runs) if runs[0] else {} for runs in zip(*rounds, strict=True)]


def compare_savers(url: str, quick: bool) -> None:
    print("| On PostgreSQL | " + " | ".join(ENGINES) + " | Against LangGraph |\n|---|---|---|---|---|")
    for workload in WORKLOADS:
        size, name = 10 if quick else workload.size, workload.name.removeprefix("SQLite ")
        if quick and workload.function not in ("sqlite_threads", "sqlite_chat"):
            continue
        found = _on_each_engine(url, workload.name, size, 1 if quick else REPEATS)
        cells = [f"{each['rate']:,.0f}" if each else "" for each in found]
        ratio = found[0]["rate"] / found[1]["rate"]
        print(f"| {name}, {workload.unit}s a second | {' | '.join(cells)} | {ratio:.1f} times as many |")
        for kind in ("on disk", "before compression") if workload.function == "sqlite_chat" else ():
            cells = [f"{each[kind] / 1e6:,.2f}" for each in found]
            ratio = found[1][kind] / found[0][kind]
            print(f"| {name} of {size} turns, MB {kind} | {' | '.join(cells)} | 1/{ratio:.1f} |", flush=True)


# The workers.


def _spin(rounds: int) -> int:
    total = 0
    for number in range(rounds):
        total += number * number
    return total


def _saver() -> Any:
    return import_module("aiograph.checkpoint.postgres").PostgresSaver(os.environ["DATABASE_URL"])


def bench_requests() -> Any:
    return graphs.diamond(Setting("aiograph", 0, Path(), AsyncExitStack())).compile(_saver())


def bench_fan_out() -> Any:
    """The input's log holds the size of each task."""
    from aiograph import START, Send, StateGraph
    from aiograph.limits import Limit

    def spin(rounds: Any) -> Any:
        return {"log": [_spin(rounds)]}

    builder = StateGraph(graphs.Log).add_node(spin, task_queue="bench_spin", limit=Limit(concurrency=1))
    builder.add_conditional_edges(START, lambda state: [Send("spin", rounds) for rounds in state["log"]])
    return builder.compile(_saver())


@contextmanager
def _workers(count: int, address: str, graph: str) -> Iterator[list[psutil.Process]]:
    command = [sys.executable, "-m", "aiograph", "worker", f"benchmarks.cluster:{graph}"]
    command += ["--temporal", address, "--max-batches", "2"]
    with ExitStack() as stack:
        started = []
        for _ in range(count):
            started.append(stack.enter_context(subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE)))
            stack.callback(started[-1].terminate)
        if not all(process.stdout and process.stdout.readline() for process in started):
            raise SystemExit("A worker did not start.")
        yield [psutil.Process(process.pid) for process in started]


async def fan_out(url: str, address: str, workers: int, tasks: int, rounds: int) -> float:
    """The seconds of one wide step. Without workers it runs in this process."""
    from aiograph.temporal import TemporalGraph

    with _schema(url) as os.environ["DATABASE_URL"], _workers(workers, address, "bench_fan_out"):
        local = bench_fan_out()
        graph = TemporalGraph("bench_fan_out", local, temporal=address) if workers else local
        await graph.ainvoke({"log": [1] * 8}, graphs.thread("warm-up"))
        sizes, started = [rounds + number for number in range(tasks)], time.perf_counter()
        log = (await graph.ainvoke({"log": sizes}, graphs.thread()))["log"]
        seconds = time.perf_counter() - started
    check("the fan-out", log[tasks:], [(n - 1) * n * (2 * n - 1) // 6 for n in sizes])
    return seconds


async def run_costs(url: str, address: str, runs: int) -> dict[str, float]:
    """What a five-node run costs through Temporal, with one worker."""
    from aiograph.temporal import TemporalGraph

    with _schema(url) as own:
        os.environ["DATABASE_URL"] = own
        with _workers(1, address, "bench_requests") as (worker,):
            graph = TemporalGraph("bench_requests", bench_requests(), temporal=address)
            room = asyncio.Semaphore(50)

            async def request(number: int) -> float:
                async with room:
                    started = time.perf_counter()
                    result = await graph.ainvoke({"log": []}, graphs.thread(number))
                check("a run on a worker", result["log"], REQUEST)
                return time.perf_counter() - started

            def totals() -> list[float]:
                used = worker.cpu_times()
                return [time.perf_counter(), used.user + used.system, time.process_time()]

            latency = statistics.median([await request(-number) for number in range(1, 2 + runs // 25)])
            size, before = _sql(own, _SIZE), totals()
            await many(runs, request)
            wall, on_worker, on_client = ((b - a) / runs for a, b in zip(before, totals(), strict=True))
            return {
                "Runs a second": 1 / wall,
                "A lone run, ms": latency * 1e3,
                "Worker CPU for a run, ms": on_worker * 1e3,
                "Client CPU for a run, ms": on_client * 1e3,
                "PostgreSQL growth for a run, kB": float(_sql(own, _SIZE) - size) / runs / 1e3,
            }


def measure_workers(url: str, address: str, quick: bool) -> None:
    tasks, rounds = (8, 100_000) if quick else (128, 2_000_000)
    print(f"\n| A CPU-bound fan-out of {tasks} tasks | Seconds |\n|---|---|")
    for workers, label in enumerate(["In one process, without Temporal", "One worker", "Two workers"]):
        seconds = _in_fresh_process("fan_out", url, address, workers, tasks, rounds)
        print(f"| {label} | {seconds:.2f} |", flush=True)
    print("\n| Five-node runs through Temporal, on one worker | |\n|---|---|")
    for label, figure in _in_fresh_process("run_costs", url, address, 20 if quick else 500).items():
        print(f"| {label} | {figure:,.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to check that it works")
    parser.add_argument("--db", metavar="URL", help="a PostgreSQL database; the default is a private server")
    parser.add_argument("--temporal", metavar="HOST:PORT", help="the default is a private server")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.measure:
        kind, *arguments = json.load(sys.stdin)
        kinds: dict[str, Any] = {"stored": stored, "fan_out": fan_out, "run_costs": run_costs}
        print(json.dumps(import_module("uvloop").run(kinds[kind](*arguments))))
        return
    if given.db is not None and not given.db.startswith(("postgresql://", "postgres://")):
        parser.error("--db takes a postgresql:// URL")
    with ExitStack() as stack:
        try:
            url = given.db or stack.enter_context(servers.Postgres()).url()
            compare_savers(url, given.quick)
            address = given.temporal or stack.enter_context(servers.Temporal()).address
        except servers.NotInstalledError as error:
            parser.exit(
                1, f"{error} is not installed. Install it, or name a server with --db or --temporal.\n"
            )
        measure_workers(url, address, given.quick)


if __name__ == "__main__":
    main()
