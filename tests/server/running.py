"""Real server processes, and shorthand for the real client."""

import re
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from uuid import uuid4

import httpx
from langgraph_sdk import get_client
from langgraph_sdk.client import LangGraphClient
from langgraph_sdk.sse import SSEDecoder

from aiograph.server import Server
from tests.support import ROOT

GRAPHS = Path(__file__).with_name("graphs.py")
NAMES = ["chat", "steps", "approval", "broken", "deadly", "memory", "typed", "nested", "reminder"]


class Process:
    """`aiograph serve` in `folder`. Starting it again keeps its port."""

    def __init__(self, folder, *flags, targets=None):
        self.folder, self.port = folder, 0
        self._arguments = [*([f"{GRAPHS}:{name}" for name in NAMES] if targets is None else targets), *flags]

    def start(self):
        command = [sys.executable, "-m", "aiograph", "serve", *self._arguments, "--port", str(self.port)]
        with open(self.folder / "server.log", "a") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, stdout=subprocess.PIPE, stderr=log, text=True
            )
        self.banner = self.process.stdout.readline()
        found = re.search(r"http://\S+:(\d+)", self.banner)
        assert found, self.log
        self.url, self.port = found[0], int(found[1])
        return self

    __enter__ = start

    def __exit__(self, *_):
        self.process.terminate()
        self.wait()

    def wait(self):
        try:
            self.process.communicate(timeout=60)
        except ValueError:  # It has been waited for.
            pass
        finally:
            self.process.kill()

    def kill(self):
        self.process.kill()
        self.wait()

    @property
    def log(self):
        return (self.folder / "server.log").read_text()

    @property
    def calls(self):
        return (self.folder / "calls.txt").read_text().split()

    def gate(self):
        return self.folder / f"gate-{uuid4()}"

    def client(self, **headers):
        return get_client(url=self.url, api_key=None, headers=headers)

    @asynccontextmanager
    async def http(self, **headers):
        async with httpx.AsyncClient(base_url=self.url, headers=headers, timeout=60) as client:
            yield client


@asynccontextmanager
async def in_process(graphs, db, **options):
    """A client of a server inside the test's own process."""
    server = Server(graphs, db=db, **options)
    async with (
        server.lifespan(),
        httpx.AsyncClient(transport=httpx.ASGITransport(server), base_url="http://localhost") as http,
    ):
        yield LangGraphClient(http)


async def new_thread(client, **options):
    return (await client.threads.create(**options))["thread_id"]


async def everything(stream):
    return [part async for part in stream]


async def until(stream, wanted):
    """The parts of `stream` up to the first whose data contains `wanted`. The stream stays open."""
    parts = []
    while not parts or wanted not in str(parts[-1].data):
        parts.append(await anext(stream))
    return parts


async def held_run(server, client, thread, log=(), **options):
    """A background run of `steps` that stands at its gate: its id, and the gate."""
    gate = server.gate()
    input = {"gate": str(gate), "log": [*log], **options.pop("input", {})}
    run = await client.runs.create(thread, "steps", input=input, stream_mode=["custom", "updates"], **options)
    stream = client.runs.join_stream(run["thread_id"], run["run_id"])
    await until(stream, "waiting")
    await stream.aclose()
    return run["run_id"], gate


class Uvicorn(Process):
    """Plain uvicorn on an app of the user's. The test holds the socket, so the port outlasts a restart."""

    def __init__(self, folder, app):
        self.folder, self._app = folder, app
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"

    def start(self):
        fd = self._socket.fileno()
        command = [sys.executable, "-m", "uvicorn", self._app, "--app-dir", str(ROOT), "--fd", str(fd)]
        with open(self.folder / "server.log", "a") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log, pass_fds=[fd])
        return self

    __enter__ = start

    def __exit__(self, *_):
        super().__exit__()
        self._socket.close()


async def events(http, method, path, **options):
    """The events of a response, read with the client's own decoder."""
    async with http.stream(method, path, **options) as response:
        assert response.status_code == 200, await response.aread()
        decoder = SSEDecoder()
        async for line in response.aiter_lines():
            if (part := decoder.decode(line.encode())) is not None:
                yield part
