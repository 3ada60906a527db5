"""Processes, and the ways in which a call is made on one."""

import asyncio
import threading
import uuid
from contextlib import aclosing, closing
from functools import cached_property

from tests.simulation.databases import Link
from tests.simulation.faults import FAULTS
from tests.simulation.machine import machine
from tests.simulation.world import Visit, world

_STREAM = {"stream_mode": "values", "subgraphs": True}


class Refused(Exception):
    """The server did not take a run, or the run did not succeed."""


class Process:
    """A saver, a graph that uses it, and an event loop."""

    def __init__(self, life, latency=0.0):
        self.link = Link(lambda: latency and latency * world.random.choice((0, 0.1, 1)))
        self.saver = life.database.saver(self.link)
        self.graph = life.graph.copy({"checkpointer": self.saver})
        self._life = life

    @cached_property
    def loop(self):
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda loop, context: None)  # Such as a question that nobody awaited.
        self._life.in_background(loop.run_forever)
        return loop

    def crash(self):
        self.link.cut = True


class Call:
    """One call of the graph, from its start to its result."""

    def __init__(self, life, operation, thread, input, fault=None, *, process=None, config=None, **options):
        self.life, self.thread, self.input, self.fault = life, thread, input, fault
        self.process = process or (
            life.server if operation.via == "server" else life.process(operation.process)
        )
        self.via, self.durability = operation.via, operation.durability
        self.run_id = str(uuid.uuid4())
        where = {"thread_id": thread.id, "call": len(world.calls), **(config or {})}
        self.config = {"configurable": where, "run_id": self.run_id}
        self.options = {"durability": self.durability, **options}
        self.result = self.error = None
        self.struck = self.loses_work = self.is_frozen = False
        self.shaken_at = None
        """When a fault first put running work at risk."""
        self.streams, self.is_sync = self.via in ("stream", "astream"), self.via in ("invoke", "stream")
        self.on_hazard = self.on_result = self.has_read_enough = self.cancel = lambda: None
        self._visits, self._done = {}, threading.Event()
        world.calls.append(self)

    @property
    def is_over(self):
        return self._done.is_set() or self.process.link.cut or self.is_frozen

    def visit(self, thread_id):
        if thread_id not in self._visits:
            self._visits[thread_id] = Visit(self, world.thread(thread_id))
        return self._visits[thread_id]

    def hazard(self):
        """A point in the program's code at which it may fail."""
        self.on_hazard()

    def strike(self, harmless=False, loses_work=False):
        world.say("   ", self.fault.kind, "strikes")
        self.struck, self.loses_work = True, self.loses_work or loses_work
        if not harmless and self.shaken_at is None:
            self.shaken_at = machine.now

    def start(self):
        world.say("call", self.via, self.thread.id, self.input, self.options)
        self.visit(self.thread.id)
        if self.fault:
            FAULTS[self.fault.kind].arm(self, self.fault.at)
        CLIENTS[self.via](self)
        return self

    def finish(self, result=None, error=None):
        self.result, self.error = result, error
        self._done.set()

    def wait(self, timeout=None):
        self._done.wait(timeout)
        world.say("   ", "raises" if self.error else "returns", repr(self.error or self.result)[:400])
        for visit in self._visits.values():
            visit.close()
        return self

    def read(self, chunk):
        """Take a chunk of a stream. Returns whether to stop."""
        self.visit(self.thread.id).reads(chunk[1])
        return self.has_read_enough()


def call_async(call):
    graph = call.process.graph

    async def run():
        if not call.streams:
            return await graph.ainvoke(call.input, call.config, **call.options)
        async with aclosing(graph.astream(call.input, call.config, **_STREAM, **call.options)) as chunks:
            async for chunk in chunks:
                if call.read(chunk):
                    return None

    on_loop(call, run)


def on_loop(call, run):
    loop = call.process.loop

    def ended(task):
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        call.finish(None if error else task.result(), error)

    tasks = []
    loop.call_soon_threadsafe(
        lambda: (tasks.append(loop.create_task(run())), tasks[0].add_done_callback(ended))
    )
    call.cancel = lambda: loop.call_soon_threadsafe(lambda: tasks[0].cancel())


def call_sync(call):
    graph = call.process.graph

    def run():
        if not call.streams:
            return graph.invoke(call.input, call.config, **call.options)
        with closing(graph.stream(call.input, call.config, **_STREAM, **call.options)) as chunks:
            any(map(call.read, chunks))

    def main():
        try:
            call.finish(run())
        except (Exception, KeyboardInterrupt) as error:
            call.finish(error=error)

    call.cancel = call.life.in_background(main).fiber.interrupt


CLIENTS = {"ainvoke": call_async, "astream": call_async, "invoke": call_sync, "stream": call_sync}
