"""Real worker processes, and waiting for what they do."""

import asyncio
import os
import subprocess
import sys

from tests.support import ROOT


def thread(name="t"):
    return {"configurable": {"thread_id": str(name)}}


async def until(condition):
    """For what only a file or a table shows."""
    while not (found := condition()):
        await asyncio.sleep(0.02)
    return found


class WorkerProcess:
    def __init__(self, folder, address, url, *arguments):
        command = [sys.executable, "-m", "aiograph", "worker", "--temporal", address, *arguments]
        env = {**os.environ, "DATABASE_URL": url, "PYTHONPATH": str(ROOT)}
        self._log = folder / "workers.log"
        with open(self._log, "a") as log:
            self.process = subprocess.Popen(
                command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=log, text=True
            )
        self.pid = self.process.pid

    async def ready(self):
        self.banner = await asyncio.to_thread(self.process.stdout.readline)
        assert self.banner.startswith("Working on"), self._log.read_text()
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
