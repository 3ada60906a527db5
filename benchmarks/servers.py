"""Private PostgreSQL and Temporal servers on free ports of the loopback address."""

from __future__ import annotations

import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def _running(command: Sequence[str], probe: Sequence[str], **options: Any) -> Iterator[None]:
    """From when `probe` succeeds."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)
        try:
            deadline = time.monotonic() + 60
            while subprocess.run(probe, capture_output=True).returncode:
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"{command[0]} did not start:\n{log.read()}")
                time.sleep(0.05)
            yield
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


@contextmanager
def postgres() -> Iterator[str]:
    """The URL of a server with the default settings, so each commit is synced."""
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    if found is None:
        raise SystemExit("PostgreSQL is not installed. Install it, or pass --db URL.")
    programs, port = Path(found).resolve().parent, str(_free_port())
    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"cwd": folder}
        if os.geteuid() == 0:  # It will not run as root.
            shutil.chown(folder, "nobody")
            options["user"] = "nobody"
        create = [f"{programs}/initdb", "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "-N"]
        subprocess.run([*create, "--locale=C"], check=True, stdout=subprocess.DEVNULL, **options)
        where = ["-h", "127.0.0.1", "-p", port]
        command = [f"{programs}/postgres", "-D", "data", "-k", "", *where]
        with _running(command, [f"{programs}/pg_isready", "-U", "postgres", *where], **options):
            yield f"postgresql://postgres@127.0.0.1:{port}/postgres"


@contextmanager
def temporal() -> Iterator[str]:
    """The address of a development server, which keeps its data in memory."""
    if shutil.which("temporal") is None:
        raise SystemExit("The program `temporal` is not installed. Install it, or pass --temporal HOST:PORT.")
    port = str(_free_port())
    command = ["temporal", "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", port]
    with _running(command, ["temporal", "workflow", "count", "--address", f"127.0.0.1:{port}"]):
        yield f"127.0.0.1:{port}"
