"""Continuing the threads that a call through Temporal left waiting, with that call's config and context.

The saver's table says when a thread can go on. A deadline is also a delayed workflow, so that Temporal
shows it, and has a task on the queue at that time even if no worker is running.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any
from uuid import NAMESPACE_URL, uuid5

from aiograph import _clock, _temporal
from aiograph._due import TEMPORAL_CALL, Due, Item
from aiograph._facade import POSITION_KEYS, Wake, plan_of, thread_of
from aiograph._temporal import Connection, Ticket, logger
from aiograph.checkpoint._codec.decode import loads
from aiograph.checkpoint._codec.encode import dumps
from aiograph.temporal._calls import Call, Graph, types_of
from aiograph.temporal._mailbox import Mailbox
from aiograph.types import Interrupt, Wait

_LONGEST_TIMER = timedelta(days=36500)


class Waker:
    """For one graph on one worker."""

    def __init__(self, name: str, graph: Graph, mailbox: Mailbox, connection: Connection) -> None:
        self._name, self._mailbox, self._connection = name, mailbox, connection
        self._plan = plan = plan_of(graph)
        self.due = Due(plan.threads, [plan.name], self, logger)

    async def note(self, call: Call, asked: Sequence[Interrupt[Any]]) -> None:
        """A call has paused on `asked`, or finished."""
        thread_id, waits = thread_of(call.config), [each for each in asked if isinstance(each, Wait)]
        if not waits:
            if await self.due.of_thread(thread_id, TEMPORAL_CALL):
                await self.due.remove(thread_id, TEMPORAL_CALL)
            return
        where = {key: value for key, value in call.config["configurable"].items() if key not in POSITION_KEYS}
        config = {key: value for key, value in call.config.items() if key != "run_id"} | {
            "configurable": where
        }
        options = {**call.options, "request_key": None, "on_busy": "wait"}
        again = dumps(Call(None, config, options, "v1", None))
        await self.due.put(Item(thread_id, TEMPORAL_CALL, TEMPORAL_CALL, None, again))
        if deadline := min((wait.deadline for wait in waits if wait.deadline), default=None):
            ticket = Ticket("timer", _id("timer", thread_id, deadline), self._name, self._mailbox.lease)
            delay = min(max(deadline - _clock.after(0, "now"), timedelta()), _LONGEST_TIMER)
            with suppress(ConnectionError):  # The table has the deadline too.
                await _temporal.start(await self._connection.client(), ticket, self._name, delay)

    async def sees_to(self, thread_id: str, wake: Wake) -> bool:
        if not await self.due.of_thread(thread_id, TEMPORAL_CALL):
            return False
        return {*await self._mailbox.unfinished(thread_id)} <= {_id("wake", thread_id, wake.epoch)}

    async def wake(self, thread_id: str, wake: Wake) -> None:
        client, id = await self._connection.client(), _id("wake", thread_id, wake.epoch)
        for item in await self.due.of_thread(thread_id, TEMPORAL_CALL):
            if (earlier := await self._mailbox.look(id)) is not None and earlier.outcome is not None:
                await self._mailbox.remove(id)  # It failed before it had changed the thread.
            call = replace(loads(item.payload, types_of(self._plan)), wakes=wake.epoch)
            await self._mailbox.post(id, client.namespace, dumps(call), thread_id, None)
            await _temporal.start(client, Ticket("run", id, self._name, self._mailbox.lease), self._name)


def _id(*parts: object) -> str:
    """The same on every worker."""
    return str(uuid5(NAMESPACE_URL, repr(parts)))
