"""Starting a run for each thread that a deadline or an event lets go on."""

from __future__ import annotations

from functools import partial

from aiograph._due import TEMPORAL_CALL
from aiograph._facade import Wake
from aiograph.checkpoint._due import is_alarm
from aiograph.checkpoint.backend import Rows
from aiograph.checkpoint.base import threads_of
from aiograph.server._access import Caller
from aiograph.server._ledger import runs
from aiograph.server._orders import Order
from aiograph.server._runs import Runs, Terms
from aiograph.server._site import Site
from aiograph.server._threads import Threads


class Waker:
    """The run is like the thread's last one, and the ledger sees to it from there on, as to any other."""

    def __init__(self, site: Site, threads: Threads, runs: Runs) -> None:
        self._site, self._threads, self._runs = site, threads, runs

    async def sees_to(self, thread_id: str, wake: Wake) -> bool:
        if await self._site.ledger.aread(runs.unfinished, None, thread_id):
            return False
        return not await threads_of(self._site.saver).read(lambda rows: rows.due_of(thread_id, TEMPORAL_CALL))

    async def wake(self, thread_id: str, wake: Wake) -> None:
        if (row := await self._threads.lookup(thread_id)) is None:
            return
        last = await self._threads.last_runs.of(thread_id)
        if await self._threads.last_runs.is_erased(thread_id, last):
            return await threads_of(self._site.saver).write(partial(_silence, thread_id, wake))
        own = None if last is None else self._site.assistants.get(last.graph_id)
        if (assistant := own or self._threads.assistant(row)) is None:
            return
        order = Order(None, ["values"]) if last is None else last.order
        order.wakes = wake.epoch
        terms = Terms(
            caller=Caller(row.owner),
            thread_id=thread_id,
            create_thread=False,
            strategy="enqueue",
            request_key=f"wake-{wake.epoch}",  # Replicas that both find it due start one run.
            background=True,
        )
        await self._runs.start(assistant, order, terms)


def _silence(thread_id: str, wake: Wake, rows: Rows) -> None:
    """Leave the thread paused until somebody starts a run on it, unless one has changed it meanwhile."""
    if any(thread.epoch == wake.epoch for thread in rows.threads([thread_id])):
        for alarm in filter(is_alarm, rows.due_of(thread_id)):
            rows.swap_due(alarm, alarm._replace(at=None))
