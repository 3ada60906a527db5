"""A `Server` from the command line's settings, or the inspector alone, on uvicorn."""

from __future__ import annotations

import gc
import logging
import math
import signal
import socket
import sys
import threading
import webbrowser
from dataclasses import dataclass, fields
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.supervisors import Multiprocess

from aiograph._suggest import suggest
from aiograph.checkpoint.base import BaseCheckpointSaver, threads_of
from aiograph.cli._databases import check_readable, open_db
from aiograph.cli._exits import CommandError, Exit, need_extra
from aiograph.cli._loading import load_object, load_project
from aiograph.cli._options import DEFAULT_DB
from aiograph.server import Limits, Server
from aiograph.server._guard import is_loopback
from aiograph.server._inspector.app import looking_only

_BACKLOG = 4096
_CLOSING_SECONDS = 8
"""After the drain, how long a client that does not read can hold up the exit."""


@dataclass(frozen=True)
class Settings:
    """Plain data, so that each worker process can build the same server from it."""

    graphs: list[str]
    db: str | None
    token: str | None
    auth: str | None
    origins: list[str]
    limits: list[str]
    expose_errors: bool
    compat: bool
    temporal: str | None

    def __call__(self) -> Server:
        server = self.build()[0]
        _calm_collector()
        return server

    def build(self) -> tuple[Server, list[str]]:
        """The server, and the settings of a langgraph.json that it does not use."""
        graphs, unused = load_project(self.graphs, compat=self.compat)
        if "auth" in unused and self.auth is None:
            raise CommandError(
                'This langgraph.json has "auth", which aiograph does not run, so callers would not be kept '
                "apart. Pass --auth module:function, which takes a request and returns the caller's name."
            )
        auth = None if self.auth is None else load_object(self.auth)
        try:
            with need_extra():
                server = Server(
                    graphs,
                    db=self.db,
                    token=self.token,
                    auth=auth,
                    allow_origins=self.origins,
                    limits=self.parse_limits(),
                    expose_errors=self.expose_errors,
                    temporal=self.temporal,
                )
        except (TypeError, ValueError) as error:
            raise CommandError(str(error)) from None
        return server, unused

    def parse_limits(self) -> Limits:
        kinds: dict[str, Any] = {field.name: type(field.default) for field in fields(Limits)}
        given: dict[str, Any] = {}
        for setting in self.limits:
            name, _, number = setting.partition("=")
            if name not in kinds:
                raise CommandError(f"There is no limit {name!r}. {suggest(name, kinds)}")
            try:
                given[name] = kinds[name](number)
            except ValueError:
                example = getattr(Limits(), name)
                raise CommandError(f"--limits {setting} needs a number, as in {name}={example}.") from None
        return Limits(**given)


class _HideHandover(logging.Filter):
    """A draining server breaks off its streams on purpose, so that their clients reconnect."""

    def filter(self, record: logging.LogRecord) -> bool:
        return "without completing response" not in str(record.msg)


_LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(message)s"}},
    "filters": {"handover": {"()": _HideHandover}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain", "filters": ["handover"]}},
    "loggers": {
        "aiograph.server": {"handlers": ["stderr"], "level": "INFO", "propagate": False},
        "uvicorn": {"handlers": ["stderr"], "level": "WARNING", "propagate": False},
    },
}


def serve(settings: Settings, host: str, port: int, workers: int) -> None:

    if not is_loopback(host) and settings.token is None and settings.auth is None:
        raise CommandError(
            f"--host {host} would let other machines run your graphs. Set AIOGRAPH_TOKEN, or pass --auth."
        )
    server, unused = settings.build()
    saver = _saver_of(server)
    if workers > 1 and threads_of(saver).backend.in_memory:
        raise CommandError("Workers share their runs through the database, so --db cannot be in memory.")
    check_readable(saver)  # So that a bad --db is a message, not a traceback from the lifespan.
    drain = settings.parse_limits().drain_seconds
    config = uvicorn.Config(
        settings if workers > 1 else server,
        factory=workers > 1,
        workers=workers,
        lifespan="on",
        ws="none",
        backlog=_BACKLOG,
        log_config=_LOGGING,
        access_log=False,
        timeout_keep_alive=75,
        timeout_worker_healthcheck=30,
        timeout_graceful_shutdown=None if math.isinf(drain) else int(drain) + _CLOSING_SECONDS,
    )
    with _listen(host, port) as listener:
        if unused:
            print(f"These settings of langgraph.json are not used: {', '.join(unused)}.", file=sys.stderr)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        print(f"Serving {', '.join(server.graphs)} at {url}", flush=True)
        print(f"Threads are kept in {threads_of(saver).backend.name}", flush=True)
        print(f"The inspector is at {url}/inspector/", flush=True)
        if workers > 1:
            Multiprocess(config, sockets=[listener]).run()
        else:
            _calm_collector()
            _run(config, listener)


def _run(config: uvicorn.Config, listener: socket.socket) -> None:
    process = uvicorn.Server(config)
    # After its shutdown uvicorn raises the signal again, which would make a clean exit a kill.
    signal.signal(signal.SIGTERM, lambda *_: setattr(process, "should_exit", True))
    process.run([listener])
    if not process.started:
        raise CommandError("The server could not start.", Exit.FAILED)


def _saver_of(server: Server) -> BaseCheckpointSaver:
    saver = next(iter(server.graphs.values())).checkpointer
    assert isinstance(saver, BaseCheckpointSaver)
    return saver


def _calm_collector() -> None:
    """Thousands of live runs would otherwise be searched for cycles many times a second."""
    gc.freeze()
    gc.set_threshold(50_000, *gc.get_threshold()[1:])


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise CommandError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Choose another --host or --port.",
            Exit.FAILED,
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.set_inheritable(True)
    return listener


def inspect(graphs: list[str], db: str | None, port: int, *, browser: bool, compat: bool) -> None:
    app: ASGIApp
    if graphs:
        loaded = load_project(graphs, compat=compat).graphs
        try:
            with need_extra():
                app = server = Server(loaded, db=db, expose_errors=True)
        except (TypeError, ValueError) as error:
            raise CommandError(str(error)) from None
        saver = _saver_of(server)
    else:
        saver = open_db(DEFAULT_DB if db is None else db, read_only=True)
        app = looking_only(saver)
    saver.list_threads(limit=1)  # So that a bad --db is a message here, and not one in the page.
    config = uvicorn.Config(app, lifespan="on", ws="none", log_config=_LOGGING, access_log=False)
    with _listen("127.0.0.1", port) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/inspector/"
        print(f"Inspecting {threads_of(saver).backend.name} at {url}", flush=True)
        if browser and sys.stdout.isatty():
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        _run(config, listener)
