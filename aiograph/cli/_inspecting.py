"""The inspector on uvicorn: with a whole server if there are graphs, and otherwise only looking."""

from __future__ import annotations

import signal
import sys
import threading
import webbrowser

import uvicorn
from starlette.types import ASGIApp

from aiograph.checkpoint.base import threads_of
from aiograph.cli._databases import open_db
from aiograph.cli._exits import CommandError, Exit, need_extra
from aiograph.cli._loading import load_project
from aiograph.cli._options import DEFAULT_DB
from aiograph.cli._serving import _LOGGING, _listen
from aiograph.server import Server
from aiograph.server._inspector.app import looking_only


def run(graphs: list[str], db: str | None, port: int, *, browser: bool, compat: bool) -> None:
    app: ASGIApp
    if graphs:
        loaded = load_project(graphs, compat=compat).graphs
        try:
            with need_extra():
                app = server = Server(loaded, db=db, expose_errors=True)
        except (TypeError, ValueError) as error:
            raise CommandError(str(error)) from None
        saver = server._service.site.saver
    else:
        saver = open_db(DEFAULT_DB if db is None else db, read_only=True)
        app = looking_only(saver)
    saver.list_threads(limit=1)  # So that a bad --db is a message here, and not one in the page.
    process = uvicorn.Server(
        uvicorn.Config(app, lifespan="on", ws="none", log_config=_LOGGING, access_log=False)
    )
    # After its shutdown uvicorn raises the signal again, which would make a clean exit a kill.
    signal.signal(signal.SIGTERM, lambda *_: setattr(process, "should_exit", True))
    with _listen("127.0.0.1", port) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/inspector/"
        print(f"Inspecting {threads_of(saver).backend.name} at {url}", flush=True)
        if browser and sys.stdout.isatty():
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        process.run([listener])
    if not process.started:
        raise CommandError("The inspector could not start.", Exit.FAILED)
