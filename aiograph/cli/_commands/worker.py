"""`aiograph worker`."""

from __future__ import annotations

import asyncio
import signal
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from aiograph.checkpoint.base import threads_of
from aiograph.cli._exits import CommandError, Exit, need_extra
from aiograph.cli._options import Compat

if TYPE_CHECKING:
    from aiograph.temporal import Worker


def worker(
    *graphs: str,
    db: str | None = None,
    temporal: str | None = None,
    task_queue: list[str] | None = None,
    max_runs: int = 100,
    max_batches: int = 4,
    drain_seconds: float = 25.0,
    compat: Compat = False,
) -> None:
    """Execute the runs and tasks that Temporal hands out.

    Parameters
    ----------
    graphs
        Each is module:variable, file.py:variable, a langgraph.json or a name in ./langgraph.json.
        The default is all of ./langgraph.json.
    db
        A postgresql:// URL. The default is each graph's own saver.
    temporal
        Temporal's host:port. The default is TEMPORAL_ADDRESS, or else localhost:7233.
    task_queue
        A graph's name, for its runs, or the task_queue of a node. Repeat it for more. The default is all.
    max_runs
        How many runs of a graph it executes at once.
    max_batches
        How many batches of tasks it executes at once for each queue.
    drain_seconds
        After SIGTERM, how long a step may take to end before it is cancelled.
    """
    from aiograph.cli._databases import equip, open_db, own_saver
    from aiograph.cli._loading import load_project
    from aiograph.cli._running import new_runner

    with need_extra():
        from aiograph.temporal import Worker
    if db is not None and not db.startswith(("postgresql://", "postgres://")):
        raise CommandError("Workers share their threads through PostgreSQL, so --db is a postgresql:// URL.")
    served = load_project(graphs, compat=compat).graphs
    with ExitStack() as exits:
        shared = None if db is None else open_db(db, served.values())
        for name, graph in served.items():
            saver = own_saver(graph)
            if shared is not None and (
                saver is None or threads_of(saver).backend.name != threads_of(shared).backend.name
            ):
                exits.callback((saver := shared).close)
            if saver is not None:
                served[name] = equip(graph, saver)
        try:
            process = Worker(
                served,
                temporal=temporal,
                task_queues=task_queue,
                max_runs=max_runs,
                max_batches=max_batches,
                drain_seconds=drain_seconds,
            )
        except (TypeError, ValueError) as error:
            raise CommandError(str(error)) from None
        try:
            with new_runner() as runner:
                runner.run(_work(process))
        except ConnectionError as error:
            raise CommandError(str(error), Exit.FAILED) from None


async def _work(process: Worker) -> None:
    def started() -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, stop)
        print(f"Working on the task queues {', '.join(process.task_queues)}", flush=True)

    def stop(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C does not wait for the drain.
        working.get_loop().call_soon_threadsafe(working.cancel)

    working = asyncio.create_task(process.run(on_start=started))
    with suppress(asyncio.CancelledError):
        await working
