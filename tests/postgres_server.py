"""A private PostgreSQL server, and a pooler, for tests. Each listens on a free port of the loopback address.

`shared_server().new_database()` gives the URL of an empty database. A test that stops or restarts a server
makes its own: `with PostgresServer() as server`.
"""

import atexit
import functools
import glob
import importlib.util
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest


def missing(what):
    """Skip the test, or fail it where every server must be present."""
    if os.environ.get("AIOGRAPH_REQUIRE_SERVERS") == "1":
        pytest.fail(f"{what} is not installed, and AIOGRAPH_REQUIRE_SERVERS=1 requires it.")
    pytest.skip(f"{what} is not installed")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _programs():
    debian = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"), key=lambda p: float(Path(p).parts[-3]))
    initdb = debian[-1] if debian else shutil.which("initdb")
    if initdb is None:
        missing("PostgreSQL (the package postgresql)")
    if importlib.util.find_spec("psycopg") is None:
        missing("psycopg (the extra aiograph[postgres])")
    return Path(initdb).resolve().parent


def _account():
    """Neither server will run as root."""
    if os.geteuid():
        return {}
    import pwd

    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def execute(url, statement, parameters=None):
    """The rows of one statement, if it has any."""
    import psycopg

    with psycopg.connect(url, autocommit=True, connect_timeout=10) as connection:
        cursor = connection.execute(statement, parameters)
        return cursor.fetchall() if cursor.description else None


class PostgresServer:
    def __init__(self):
        self.programs = _programs()
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="aiograph-postgres-"))
        self._account = _account()
        self._numbers = itertools.count()
        self._process = None
        if self._account:
            os.chown(self.folder, self._account["user"], self._account["group"])
        options = ["-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync"]
        if self._spawn(self.programs / "initdb", *options).wait():
            raise RuntimeError((self.folder / "log").read_text())

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.close()

    def url(self, database="postgres"):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        name = f"test_{next(self._numbers)}"
        execute(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        # Without fsync a crash of the server still loses nothing. Only one of the machine would.
        settings = [
            "listen_addresses=127.0.0.1",
            "unix_socket_directories=",
            "fsync=off",
            "shared_buffers=32MB",
        ]
        options = [part for setting in settings for part in ("-c", setting)]
        self._process = self._spawn(self.programs / "postgres", "-D", "data", "-p", str(self.port), *options)
        self._wait_for(self._process, self.url())

    def stop(self, crash=False):
        """With `crash`, the server ends at once and must recover from its log when it starts."""
        if self._process is not None:
            self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self._process.wait(60)
            self._process = None

    def restart(self, crash=False):
        self.stop(crash)
        self.start()

    def close(self):
        self.stop(crash=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    @contextmanager
    def pooler(self, url, size=2):
        """The URL of the same database behind PgBouncer in transaction mode, with `size` connections."""
        program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
        if program is None:
            missing("PgBouncer (the package pgbouncer)")
        port = free_port()
        settings = self.folder / f"pgbouncer-{port}.ini"
        settings.write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = transaction\ndefault_pool_size = {size}\n"
            "server_round_robin = 1\nserver_login_retry = 1\n"
        )
        settings.chmod(0o644)
        process = self._spawn(program, settings)
        try:
            pooled = url.replace(f":{self.port}/", f":{port}/")
            self._wait_for(process, pooled)
            yield pooled
        finally:
            process.kill()
            process.wait()

    def _spawn(self, *command):
        with open(self.folder / "log", "a") as log:
            return subprocess.Popen(
                command, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **self._account
            )

    def _wait_for(self, process, url):
        import psycopg

        deadline = time.monotonic() + 60
        while process.poll() is None and time.monotonic() < deadline:
            try:
                execute(url, "SELECT 1")
                return
            except psycopg.OperationalError:
                time.sleep(0.02)
        raise RuntimeError(f"The server did not start:\n{(self.folder / 'log').read_text()}")


@functools.cache
def shared_server():
    """One server for the whole test run, started on first use."""
    server = PostgresServer()
    owner = os.getpid()
    atexit.register(lambda: os.getpid() == owner and server.close())
    server.start()
    return server
