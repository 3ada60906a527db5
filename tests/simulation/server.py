"""A process that runs the server, and a client that makes calls through it."""

import asyncio
import json
import threading
import time
from concurrent.futures import CancelledError
from contextlib import suppress

from aiograph.server import Limits, Server
from aiograph.types import Command
from tests.simulation.clients import CLIENTS, Process, Refused
from tests.simulation.world import world

_WORKER_LEASE = 30
_PAUSES = [0.03 * 1.5**number for number in range(20)]


class Served(Process):
    def __init__(self, life):
        super().__init__(life, life.scenario.latency)
        self._app = Server({"graph": life.graph}, db=self.saver, limits=Limits(drain_seconds=0.003))
        self._stopping, self._started = asyncio.Event(), threading.Event()
        self._submit(self._serve())
        self._started.wait()

    def _submit(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    async def _serve(self):
        try:
            async with self._app.lifespan():
                self._started.set()
                await self._stopping.wait()
        except Exception as error:
            world.expect(self.link.cut, "server", f"The server failed: {error!r}.")
        finally:
            self._started.set()
            self.link.cut = True

    def shut_down(self):
        self.loop.call_soon_threadsafe(self._stopping.set)

    def crash(self):
        super().crash()
        self.loop.call_soon_threadsafe(lambda: [task.cancel() for task in asyncio.all_tasks()])

    def request(self, method, path, body=None, key=None):
        """The status and the JSON of the response. If the process dies, there is neither."""
        with suppress(CancelledError):
            response = self._submit(self._request(method, path, body, key)).result()
            if not self.link.cut:
                return response
        return None, None

    async def _request(self, method, path, body, key):
        headers = {"host": "localhost", "content-type": "application/json", "idempotency-key": key}
        scope = {"type": "http", "method": method, "path": path, "query_string": b"", "scheme": "http"}
        scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items() if value]
        scope["client"] = scope["server"] = "127.0.0.1", 80
        incoming, sent = asyncio.Queue(), []
        incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode() if body else b""})

        async def send(message):
            sent.append(message)

        try:
            await self._app(scope, incoming.get, send)
        except Exception:
            if not self.link.cut:
                raise
            return None, None
        return sent[0]["status"], json.loads(b"".join(part.get("body", b"") for part in sent[1:]) or "null")


def _run(call):
    """Start a run, and see it through whatever happens to the server."""
    where, runs = call.config["configurable"], f"/threads/{call.thread.id}/runs"
    body = {"assistant_id": "graph", "if_not_exists": "create", "durability": call.durability}
    body |= {"config": {"configurable": {"call": where["call"]}}, "checkpoint_id": where.get("checkpoint_id")}
    body |= (
        {"command": {"resume": call.input.resume}}
        if isinstance(call.input, Command)
        else {"input": call.input}
    )
    body["after_seconds"] = 0.2 * (world.random.random() < 0.2)
    status, started = call.process.request("POST", runs, body, call.options.get("request_key"))
    is_repeat = status == 200 and any(each.run_id == started["run_id"] for each in world.calls)
    if status == 200 and not is_repeat:
        call.run_id = started["run_id"]
    for pause in _PAUSES:
        time.sleep(pause)
        if call.process.link.cut:
            time.sleep(_WORKER_LEASE + 1)
            call.process = call.life.server
        seen, listed = call.process.request("GET", runs)
        if seen == 404 or (seen == 200 and not {"pending", "running"} & {run["status"] for run in listed}):
            break
    else:
        world.expect(False, "progress", f"The server's run does not end: {listed}.")
    if status != 200 or seen != 200:
        raise Refused(f"{status} {started}")
    if is_repeat:
        raise Refused("repeat")
    if (ending := next(run["status"] for run in listed if run["run_id"] == call.run_id)) != "success":
        raise Refused(f"{ending}: {call.process.request('GET', f'{runs}/{call.run_id}/join')}")


def call_server(call):
    def main():
        try:
            call.finish(_run(call))
        except Refused as error:
            call.finish(error=error)

    def cancel():
        call.process.request("POST", f"/threads/{call.thread.id}/runs/{call.run_id}/cancel")

    call.cancel = lambda: call.life.in_background(cancel)
    call.life.in_background(main)


CLIENTS["server"] = call_server
