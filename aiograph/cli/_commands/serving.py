"""The commands that go on until they are stopped."""

from __future__ import annotations

import asyncio
import signal
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from aiograph._lazy import import_extra
from aiograph.checkpoint.base import threads_of
from aiograph.cli._databases import equip, open_db, own_saver
from aiograph.cli._exits import CommandError, Exit, need_extra
from aiograph.cli._loading import load_project
from aiograph.cli._options import Compat, GraphDb
from aiograph.cli._running import new_runner

if TYPE_CHECKING:
    from aiograph.temporal import Worker


def serve(
    *graphs: str,
    db: str | None = None,
    host: str = "127.0.0.1",
    port: int = 2024,
    workers: int = 1,
    reload: bool = False,
    token: Annotated[str | None, Parameter(env_var="AIOGRAPH_TOKEN")] = None,
    auth: str | None = None,
    allow_origin: list[str] | None = None,
    webhook_host: list[str] | None = None,
    thread_ttl: float | None = None,
    limits: list[str] | None = None,
    expose_errors: bool = False,
    temporal: str | None = None,
    compat: Compat = False,
) -> None:
    """Serve graphs over HTTP, with the API of the langgraph-sdk clients.

    Parameters
    ----------
    graphs
        Each is module:variable, file.py:variable, a langgraph.json or a name in ./langgraph.json.
        The default is all of ./langgraph.json.
    db
        The database's path or URL. The default is the graph's own saver on disk, or else aiograph.db.
    host
        The address to listen on. Any but loopback needs --token or --auth.
    port
        The port to listen on. 0 picks a free one.
    workers
        How many processes share the port and the database.
    reload
        Restart when a .py file, langgraph.json or .env changes. Runs continue on the new code.
    token
        A secret that every request must carry.
    auth
        A function, as module:variable, that takes a request and returns the caller's name or None.
        It may also be a langgraph_sdk.Auth. The default is the auth of the langgraph.json.
    allow_origin
        A web origin that may call the server. Repeat it for more.
    webhook_host
        A host, or host:port, that webhooks may go to. Repeat it for more. The default is none.
    thread_ttl
        Delete a thread that has not changed for this many minutes, unless it has a ttl of its own.
        It overrides the checkpointer.ttl of the langgraph.json.
    limits
        NAME=NUMBER, for a field of aiograph.server.Limits. Repeat it for more.
    expose_errors
        Send the text of a node's exception to clients.
    temporal
        Temporal's host:port. Background runs then go to `aiograph worker` processes.
    """
    if not 0 <= port <= 65535:
        raise CommandError(f"--port is from 0 to 65535, not {port}.")
    if workers < 1:
        raise CommandError(f"--workers is at least 1, not {workers}.")
    with need_extra():
        import_extra("uvicorn", "server")
        import_extra("starlette", "server")
        if temporal is not None:
            import_extra("temporalio", "temporal")
        from aiograph.cli import _serving
    settings = _serving.Settings(
        [*graphs],
        db,
        token,
        auth,
        allow_origin or [],
        limits or [],
        expose_errors,
        compat,
        temporal,
        webhook_host or [],
        thread_ttl,
    )
    _serving.serve(settings, host, port, workers, reload)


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


def inspect(
    *graphs: str,
    db: GraphDb = None,
    port: int = 2025,
    browser: Annotated[bool, Parameter(negative="--no-browser")] = True,
    compat: Compat = False,
) -> None:
    """Look into threads in a web page. With their graphs, also run, answer, edit and fork them.

    Parameters
    ----------
    graphs
        Each is module:variable, file.py:variable, a langgraph.json or a name in ./langgraph.json.
        Without any, nothing is changed.
    port
        The port to listen on, for this machine only. 0 picks a free one.
    browser
        Open the page, when started from a terminal.
    """
    if not 0 <= port <= 65535:
        raise CommandError(f"--port is from 0 to 65535, not {port}.")
    with need_extra():
        import_extra("uvicorn", "server")
        import_extra("starlette", "server")
        from aiograph.cli import _serving
    _serving.inspect([*graphs], db, port, browser=browser, compat=compat)
