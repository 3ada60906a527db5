"""A `Server` from the command line's settings, or the inspector alone, on uvicorn."""

from __future__ import annotations

import gc
import logging
import math
import os
import signal
import socket
import sys
import threading
import webbrowser
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import msgspec
import uvicorn
from starlette.types import ASGIApp
from uvicorn.supervisors import Multiprocess

from aiograph._suggest import suggest
from aiograph.checkpoint.base import threads_of
from aiograph.cli._databases import check_readable, open_db
from aiograph.cli._exits import CommandError, Exit, need_extra
from aiograph.cli._loading import PROJECT_FILE, TTL_EXAMPLE, Project, load_object, load_project
from aiograph.cli._options import DEFAULT_DB
from aiograph.server import Limits, Server
from aiograph.server._expiry import MOST_MINUTES, Default, Ttl
from aiograph.server._factories import Factory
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
    webhook_hosts: list[str]
    thread_ttl: float | None

    def __call__(self) -> Server:
        server = self.build()[0]
        _calm_collector()
        return server

    def build(self) -> tuple[Server, Project]:
        project = load_project(self.graphs, compat=self.compat, serving=True)
        if self.auth is None and len(project.auths) > 1:
            raise CommandError(
                'These projects each have an "auth", and a server has one. Choose it with --auth.'
            )
        named = [(self.auth, None)] if self.auth is not None else project.auths
        auth = load_object(*named[0]) if named else None
        if named and auth is None:
            raise CommandError(
                f"{named[0][0]} is None, so it would let everybody in. Name an Auth or a function."
            )
        try:
            with need_extra():
                server = Server(
                    _served(project),
                    db=self.db,
                    token=self.token,
                    auth=auth,
                    allow_origins=self.origins,
                    limits=self.parse_limits(),
                    expose_errors=self.expose_errors,
                    temporal=self.temporal,
                    webhook_hosts=self.webhook_hosts,
                    thread_ttl=_ttl_of(project) if self.thread_ttl is None else self.thread_ttl,
                )
        except (TypeError, ValueError) as error:
            raise CommandError(str(error)) from None
        return server, project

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


def _ttl_of(project: Project) -> Default | None:
    """As on LangGraph's server, a file's setting is only for the threads that are made from then on."""
    found = [_read_ttl(path, given) for path, given in project.ttls.items()]
    if any(ttl != found[0] for ttl in found):
        raise CommandError(
            'These projects differ in "checkpointer.ttl", and a server has one. Give them the same, or pass '
            "--thread-ttl."
        )
    return Default(found[0], only_new=True) if found and found[0] is not None else None


def _read_ttl(path: Path, given: Any) -> Ttl | None:
    if given is None or (isinstance(given, dict) and given.get("default_ttl") is None):
        return None
    if isinstance(given, dict):
        with suppress(msgspec.ValidationError):
            strategy = given.get("strategy") or "delete"
            return msgspec.convert({"ttl": given["default_ttl"], "strategy": strategy}, Ttl)
    raise CommandError(
        f'"checkpointer.ttl" in {path} cannot be used. Write it like {TTL_EXAMPLE}: "default_ttl" is a '
        f'number of minutes over 0, up to {MOST_MINUTES:,}, and "strategy" is "delete" or "keep_latest".'
    )


def _served(project: Project) -> dict[str, Any]:
    graphs, factories = project.graphs, project.factories
    return {
        name: Factory(name, factories[name], graphs.get(name)) if name in factories else graphs[name]
        for name in project.names
    }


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


def serve(settings: Settings, host: str, port: int, workers: int, reload: bool) -> None:
    if reload and workers > 1:
        raise CommandError("--reload is for developing, with one process. Leave out --workers.")
    environment = {**os.environ}
    server, project = settings.build()
    if not is_loopback(host) and settings.token is None and settings.auth is None and not project.auths:
        raise CommandError(
            f"--host {host} would let other machines run your graphs. Set AIOGRAPH_TOKEN, or pass --auth."
        )
    saver = server.saver
    if workers > 1 and threads_of(saver).backend.in_memory:
        raise CommandError("Workers share their runs through the database, so --db cannot be in memory.")
    check_readable(saver)  # So that a bad --db is a message, not a traceback from the lifespan.
    with _listen(host, port) as listener:
        if project.unused:
            print(
                f"These settings of langgraph.json are not used: {', '.join(project.unused)}.",
                file=sys.stderr,
            )
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        print(f"Serving {', '.join(project.names)} at {url}", flush=True)
        print(f"Threads are kept in {threads_of(saver).backend.name}", flush=True)
        print(f"The inspector is at {url}/inspector/", flush=True)
        if reload:
            os.environ.clear()  # Of what a .env file has set, which may change too.
            os.environ.update(environment)
            _reload_on_changes(settings, listener)
        elif workers > 1:
            Multiprocess(_config(settings, settings, workers), sockets=[listener]).run()
        else:
            _calm_collector()
            _run(_config(settings, server, 1), listener)


def _reload_on_changes(settings: Settings, listener: socket.socket) -> None:
    """This process keeps the port, so a request that comes during a restart waits for the new code."""
    import watchfiles

    places = [Path(target.rpartition(":")[0] or target) for target in settings.graphs]
    folders = {
        Path.cwd(),
        *((place if place.is_dir() else place.parent).resolve() for place in places if place.exists()),
    }
    is_code = watchfiles.PythonFilter(extra_extensions=(PROJECT_FILE, ".env"))
    watchfiles.run_process(
        *folders,
        target=_serve_until_change,
        args=(settings, listener),
        watch_filter=is_code,
        callback=lambda changes: print(f"Reloading, since {min(changes)[1]} changed.", file=sys.stderr),
        sigint_timeout=int(min(settings.parse_limits().drain_seconds, 3600)) + _CLOSING_SECONDS,
    )


def _serve_until_change(settings: Settings, listener: socket.socket) -> None:
    try:
        with suppress(KeyboardInterrupt):
            _run(_config(settings, settings(), 1), listener)
    except CommandError as error:
        print(error, file=sys.stderr)


def _config(settings: Settings, app: Server | Settings, workers: int) -> uvicorn.Config:
    drain = settings.parse_limits().drain_seconds
    return uvicorn.Config(
        app,
        factory=workers > 1,
        workers=workers,
        lifespan="on",
        ws="websockets-sansio",
        ws_max_size=settings.parse_limits().body_bytes,
        backlog=_BACKLOG,
        log_config=_LOGGING,
        access_log=False,
        timeout_keep_alive=75,
        timeout_worker_healthcheck=30,
        timeout_graceful_shutdown=None if math.isinf(drain) else int(drain) + _CLOSING_SECONDS,
    )


def _run(config: uvicorn.Config, listener: socket.socket) -> None:
    process = uvicorn.Server(config)
    # After its shutdown uvicorn raises the signal again, which would make a clean exit a kill.
    signal.signal(signal.SIGTERM, lambda *_: setattr(process, "should_exit", True))
    process.run([listener])
    if not process.started:
        raise CommandError("The server could not start.", Exit.FAILED)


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
        project = load_project(graphs, compat=compat, serving=True)
        try:
            with need_extra():
                app = server = Server(_served(project), db=db, expose_errors=True)
        except (TypeError, ValueError) as error:
            raise CommandError(str(error)) from None
        saver = server.saver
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
