"""`aiograph inspect`."""

from __future__ import annotations

from typing import Annotated

from cyclopts import Parameter

from aiograph._lazy import import_extra
from aiograph.cli._exits import CommandError, need_extra
from aiograph.cli._options import Compat, GraphDb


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
        from aiograph.cli._inspecting import run
    run([*graphs], db, port, browser=browser, compat=compat)
