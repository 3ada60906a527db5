"""A private PostgreSQL server, and a pooler, for tests. Each listens on a free port of the loopback address.

`shared_server().new_database()` gives the URL of an empty database. A test that stops or restarts a server
makes its own: `with PostgresServer() as server`.
"""

import atexit
import functools
import importlib.util
import itertools
import os
import shutil
from contextlib import contextmanager

import pytest

from benchmarks import servers
from benchmarks.servers import free_port as free_port


def missing(what):
    """Skip the test, or fail it where every server must be present."""
    if os.environ.get("AIOGRAPH_REQUIRE_SERVERS") == "1":
        pytest.fail(f"{what} is not installed, and AIOGRAPH_REQUIRE_SERVERS=1 requires it.")
    pytest.skip(f"{what} is not installed")


def need(find_program, module, extra):
    if os.environ.get("AIOGRAPH_WITHOUT_SERVERS") == "1":
        pytest.skip("The quick set starts no server")
    try:
        find_program()
    except servers.NotInstalledError as error:
        missing(error)
    if importlib.util.find_spec(module) is None:
        missing(f"{module} (the extra aiograph[{extra}])")


def start_until_exit(server):
    owner = os.getpid()
    atexit.register(lambda: os.getpid() == owner and server.close())
    server.start()
    return server


def execute(url, statement, parameters=None):
    """The rows of one statement, if it has any."""
    import psycopg

    with psycopg.connect(url, autocommit=True, connect_timeout=10) as connection:
        cursor = connection.execute(statement, parameters)
        return cursor.fetchall() if cursor.description else None


class PostgresServer(servers.Postgres):
    def __init__(self):
        need(servers.postgres_programs, "psycopg", "postgres")
        # Without fsync a crash of the server still loses nothing. Only one of the machine would.
        super().__init__("fsync=off", "shared_buffers=32MB")
        self._numbers = itertools.count()

    def new_database(self):
        name = f"test_{next(self._numbers)}"
        execute(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)

    def restart(self, crash=False):
        self.stop(crash)
        self.start()

    @contextmanager
    def pooler(self, url, size=2):
        """The URL of the same database behind PgBouncer in transaction mode, with `size` connections."""
        with _Pooler(self.port, size) as pooler:
            yield url.replace(f":{self.port}/", f":{pooler.port}/")


class _Pooler(servers.Server):
    def __init__(self, upstream, size):
        program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
        if program is None:
            missing("PgBouncer (the package pgbouncer)")
        super().__init__(refuses_root=True)
        settings = self.folder / "pgbouncer.ini"
        settings.write_text(
            f"[databases]\n* = host=127.0.0.1 port={upstream} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = transaction\ndefault_pool_size = {size}\n"
            "server_round_robin = 1\nserver_login_retry = 1\n"
        )
        settings.chmod(0o644)
        self.command, self.probe = [program, settings], servers.postgres_probe(self.port)


@functools.cache
def shared_server():
    """One server for the whole test run, started on first use."""
    return start_until_exit(PostgresServer())
