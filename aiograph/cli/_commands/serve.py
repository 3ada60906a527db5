"""`aiograph serve`."""

from __future__ import annotations

from typing import Annotated

from cyclopts import Parameter

from aiograph._lazy import import_extra
from aiograph.cli._exits import CommandError, need_extra
from aiograph.cli._options import Compat


def serve(
    *graphs: str,
    db: str | None = None,
    host: str = "127.0.0.1",
    port: int = 2024,
    workers: int = 1,
    token: Annotated[str | None, Parameter(env_var="AIOGRAPH_TOKEN")] = None,
    auth: str | None = None,
    allow_origin: list[str] | None = None,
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
    token
        A secret that every request must carry.
    auth
        A function, as module:variable, that takes a request and returns the caller's name or None.
    allow_origin
        A web origin that may call the server. Repeat it for more.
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
        if temporal is not None:
            import_extra("temporalio", "temporal")
        from aiograph.cli._serving import Settings, run
    settings = Settings(
        [*graphs], db, token, auth, allow_origin or [], limits or [], expose_errors, compat, temporal
    )
    run(settings, host, port, workers)
