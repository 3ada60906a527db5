"""A private MongoDB server for tests, on a free port of the loopback address."""

import functools
import shutil
import sys

from benchmarks import servers
from tests.postgres_server import need, start_until_exit


def _program():
    if (program := shutil.which("mongod")) is None:
        raise servers.NotInstalledError("MongoDB (conda-forge's mongodb)")
    return program


class MongoServer(servers.Server):
    def __init__(self):
        need(_program, "langgraph.checkpoint.mongodb", "dev")
        super().__init__()
        self.url = f"mongodb://127.0.0.1:{self.port}"
        self.command = [
            _program(),
            "--dbpath",
            self.folder,
            "--bind_ip",
            "127.0.0.1",
            "--port",
            str(self.port),
        ]
        self.command += ["--nounixsocket", "--wiredTigerCacheSizeGB", "0.25"]
        self.probe = [
            sys.executable,
            "-c",
            f"import socket; socket.create_connection(('127.0.0.1', {self.port}))",
        ]


@functools.cache
def shared_mongo():
    return start_until_exit(MongoServer())
