"""A private Temporal development server for tests, on free ports of the loopback address."""

import atexit
import functools
import importlib.util
import os
import shutil
import subprocess
import tempfile
import time

from tests.postgres_server import free_port, missing


def need_temporal():
    if importlib.util.find_spec("temporalio") is None:
        missing("temporalio (the extra aiograph[temporal])")
    if shutil.which("temporal") is None:
        missing("Temporal's server (the program temporal; conda-forge has it as temporalio-cli)")


class TemporalServer:
    def __init__(self, file=None):
        """With a `file` for its data, it can be closed and started again."""
        need_temporal()
        port = str(free_port())
        self.address = f"127.0.0.1:{port}"
        self._flags = ["--ip", "127.0.0.1", "--port", port, *(["--db-filename", file] if file else [])]
        self.start()

    def start(self):
        command = ["temporal", "server", "start-dev", "--headless", *self._flags]
        with tempfile.TemporaryFile("w+") as log:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            probe = ["temporal", "workflow", "count", "--address", self.address]
            deadline = time.monotonic() + 60
            while subprocess.run(probe, capture_output=True, timeout=60).returncode:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    self.close()
                    log.seek(0)
                    raise RuntimeError(f"The server did not start:\n{log.read()}")
                time.sleep(0.05)

    def close(self):
        self._process.kill()
        self._process.wait()


@functools.cache
def shared_temporal():
    """One server for the whole test run, started on first use."""
    server = TemporalServer()
    owner = os.getpid()
    atexit.register(lambda: os.getpid() == owner and server.close())
    return server
