"""Private PostgreSQL and Temporal servers on free ports of the loopback address. The tests use them too."""

from __future__ import annotations

import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self


class NotInstalledError(Exception):
    """Its message names what is missing."""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def postgres_programs() -> Path:
    """The folder of the newest version that Debian's packages installed, or else of the one on the path."""
    debian = glob.glob("/usr/lib/postgresql/*/bin/initdb")
    initdb = max(debian, key=lambda path: float(Path(path).parts[-3]), default=shutil.which("initdb"))
    if initdb is None:
        raise NotInstalledError("PostgreSQL (the package postgresql)")
    return Path(initdb).resolve().parent


def temporal_program() -> str:
    if (program := shutil.which("temporal")) is None:
        raise NotInstalledError(
            "Temporal's server (the program temporal; conda-forge has it as temporalio-cli)"
        )
    return program


class Server:
    """A program with a temporary folder and a log. `with` starts it, and removes all of it afterwards."""

    command: list[str | Path]
    probe: Sequence[str | Path]
    """A command that succeeds once the server answers."""
    crash_signal = signal.SIGKILL

    def __init__(self, *, refuses_root: bool = False) -> None:
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="aiograph-server-"))
        self._process: subprocess.Popen[bytes] | None = None
        self._account: dict[str, Any] = {}
        if refuses_root and os.geteuid() == 0:
            import pwd

            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        self._process = self._spawn(self.command)
        deadline = time.monotonic() + 60
        while subprocess.run(self.probe, capture_output=True, timeout=60).returncode:
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise self._give_up()
            time.sleep(0.02)

    def stop(self, crash: bool = False) -> None:
        """With `crash`, it ends at once and must recover from its files when it starts again."""
        if self._process is not None:
            self._process.send_signal(self.crash_signal if crash else signal.SIGINT)
            self._process.wait(60)
            self._process = None

    def close(self) -> None:
        self.stop(crash=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _spawn(self, command: Sequence[str | Path]) -> subprocess.Popen[bytes]:
        with (self.folder / "log").open("a") as log:
            return subprocess.Popen(
                command, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **self._account
            )

    def _give_up(self) -> RuntimeError:
        log = (self.folder / "log").read_text()
        self.close()
        return RuntimeError(f"{self.command[0]} did not start:\n{log}")


def postgres_probe(port: int) -> list[str | Path]:
    return [postgres_programs() / "pg_isready", "-h", "127.0.0.1", "-p", str(port), "-U", "postgres"]


class Postgres(Server):
    """`settings` are like `fsync=off`. Without any, each commit is synced."""

    crash_signal = signal.SIGQUIT  # SIGKILL would leave its children and its shared memory behind.

    def __init__(self, *settings: str) -> None:
        programs = postgres_programs()
        super().__init__(refuses_root=True)
        self.command = [
            programs / "postgres",
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
            "-k",
            "",
        ]
        self.command += [f"--{setting}" for setting in settings]
        self.probe = postgres_probe(self.port)
        options = ["-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync"]
        if self._spawn([programs / "initdb", *options]).wait():
            raise self._give_up()

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"


class Temporal(Server):
    """A development server. Its data is in memory, or with `on_disk` outlasts a stop."""

    def __init__(self, *, on_disk: bool = False) -> None:
        program = temporal_program()
        super().__init__()
        self.address = f"127.0.0.1:{self.port}"
        self.command = [program, "server", "start-dev", "--headless", "--ip", "127.0.0.1"]
        self.command += ["--port", str(self.port), *(["--db-filename", "data.db"] if on_disk else [])]
        self.probe = [program, "workflow", "count", "--address", self.address]
