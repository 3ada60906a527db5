"""A graph whose runs execute on workers."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Generator, Mapping
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any

from aiograph import _foreign
from aiograph._facade import (
    POSITION_KEYS,
    TASK_KEY,
    check_version,
    merge_configs,
    modes_of,
    parse_options,
    plan_of,
    thread_of,
)
from aiograph._temporal import Address, Connection
from aiograph._waits import iterate, run_sync
from aiograph.checkpoint._codec.encode import dumps
from aiograph.checkpoint._stored import check_text
from aiograph.graph._calls import Config, Modes, Version
from aiograph.graph._events import Sending
from aiograph.graph._history import History
from aiograph.temporal._calls import Call, Graph, check_graph, read_chunks, types_of
from aiograph.temporal._jobs import Jobs, unwrap
from aiograph.temporal._mailbox import Mailbox
from aiograph.types import Command

_LOCAL_ONLY = {
    "budget": "A Budget counts in one process. Use a Limit in the graph, or stop the run with cancel()",
    "control": "Stop a run with cancel()",
    "debug": "Stream it with stream_mode='debug'",
    "print_mode": "Stream it and print the chunks",
    "progress": "Stream it with stream_mode='tasks'",
}


class TemporalGraph(History, Sending):
    """Has workers run `graph`, which they serve under `name`. Its saver must be on their PostgreSQL.

    `temporal` is `host:port` or a connected `temporalio.client.Client`; the default is `TEMPORAL_ADDRESS`,
    or else `localhost:7233`. `get_state`, `update_state`, `send_event` and the history go straight to the
    database.
    """

    def __init__(self, name: str, graph: Graph, *, temporal: Address = None) -> None:
        check_graph(name, graph)
        self._plan = plan_of(graph)
        self._stream_mode = graph.stream_mode
        self._types = types_of(self._plan)
        self._jobs = Jobs(name, Mailbox(graph.checkpointer), Connection(temporal))

    def __repr__(self) -> str:
        return f"<TemporalGraph {self._jobs.graph!r} on {self._jobs.mailbox.name}>"

    async def ainvoke(
        self,
        input: Any,
        config: Config = None,
        *,
        stream_mode: Modes = "values",
        version: Version = "v1",
        subgraphs: bool = False,
        **options: Any,
    ) -> Any:
        """The graph's own `ainvoke`, on a worker. Cancelling the call cancels the run, and waits for that."""
        if stream_mode != "values":
            stream = self.astream(
                input, config, stream_mode=stream_mode, version=version, subgraphs=subgraphs, **options
            )
            async with aclosing(stream):
                return [chunk async for chunk in stream]
        check_version(version)
        async with self._started(await self._call(input, config, options, version)) as id:
            outcome = await self._jobs.outcome(id, await self._jobs.ended(id), self._types)
        return unwrap(outcome)

    async def astream(
        self,
        input: Any,
        config: Config = None,
        *,
        stream_mode: Modes | None = None,
        subgraphs: bool = False,
        version: Version = "v1",
        **options: Any,
    ) -> AsyncGenerator[Any, None]:
        """The graph's own `astream`, but the run does not wait for its reader. Closing it cancels the run."""
        call = await self._call(input, config, options, version)
        modes = stream_mode or self._stream_mode
        call.modes, call.subgraphs = modes if isinstance(modes, str) else [*modes], subgraphs
        modes_of(modes)
        check_version(version)
        async with self._started(call) as id:
            ending = asyncio.ensure_future(self._jobs.ended(id))
            try:
                async with aclosing(self._jobs.chunks(id, ending)) as blocks:
                    async for block in blocks:
                        for chunk in read_chunks(block, self._types):
                            yield chunk
            finally:
                ending.cancel()
            outcome = await self._jobs.outcome(id, ending.result(), self._types)
        unwrap(outcome)

    async def asubmit(
        self, input: Any, config: Config = None, *, version: Version = "v1", **options: Any
    ) -> str:
        """Start a run that goes on whatever becomes of this process, and return the id for `ajoin`."""
        check_version(version)
        async with self._started(await self._call(input, config, options, version), keep=True) as id:
            return id

    async def ajoin(self, run_id: str) -> Any:
        """The result of a run from `asubmit`, until a day after its end. Cancelling leaves the run alone."""
        standing = await self._jobs.mailbox.look(str(run_id))
        if standing is None:
            raise LookupError(
                f"There is no run {run_id!r}. Pass what submit() returned. A result is kept for a day; "
                "after that, read the thread with get_state()."
            )
        trouble = None if standing.outcome or standing.cancelled else await self._jobs.ended(run_id)
        return unwrap(await self._jobs.outcome(run_id, trouble, self._types))

    async def acancel(self, config: Mapping[str, Any]) -> int:
        """Stop the thread's queued and running runs, wait for that, and return how many there were."""
        thread_id = thread_of(merge_configs(self._plan.config, config))
        check_text(thread_id, "thread_id")
        if ids := await self._jobs.mailbox.unfinished(thread_id):
            await self._jobs.cancel(ids)
        return len(ids)

    def invoke(self, input: Any, config: Config = None, **options: Any) -> Any:
        """`ainvoke` for sync code."""
        return run_sync(self.ainvoke(input, config, **options))

    def stream(self, input: Any, config: Config = None, **options: Any) -> Generator[Any, None, None]:
        """`astream` for sync code."""
        return iterate(self.astream(input, config, **options), needs_asyncio=True)

    def submit(self, input: Any, config: Config = None, **options: Any) -> str:
        """`asubmit` for sync code."""
        return run_sync(self.asubmit(input, config, **options))

    def join(self, run_id: str) -> Any:
        """`ajoin` for sync code."""
        return run_sync(self.ajoin(run_id))

    def cancel(self, config: Mapping[str, Any]) -> int:
        """`acancel` for sync code."""
        return run_sync(self.acancel(config))

    async def _call(self, input: Any, config: Config, options: dict[str, Any], version: Version) -> Call:
        for name in options.keys() & _LOCAL_ONLY:
            raise TypeError(f"{name}= is not supported for a run on a worker. {_LOCAL_ONLY[name]}.")
        parse_options(self._plan, dict(options))
        given = merge_configs(self._plan.config, config)
        if given.pop("callbacks", None):
            raise TypeError(
                "A config's callbacks cannot reach a worker. Bind them there, with with_config()."
            )
        if TASK_KEY in (where := given["configurable"]):  # A node's config: its position is not this run's.
            given["configurable"] = {key: value for key, value in where.items() if key not in POSITION_KEYS}
        check_text(thread_id := thread_of(given), "thread_id")
        input, seen = _foreign.adopt(input), None
        if input is None or isinstance(input, Command):
            # The call may wait in a queue. What the thread asks meanwhile, it cannot be meant for.
            state = await self.aget_state({"thread_id": thread_id})
            head = state.config["configurable"].get("checkpoint_id", "")
            seen = frozenset([head, *(question.id for question in state.interrupts)])
        return Call(input, given, options, version, seen)

    def _started(self, call: Call, *, keep: bool = False) -> AbstractAsyncContextManager[str]:
        body = dumps(call, "The call")
        return self._jobs.started("run", self._jobs.graph, body, thread_id=thread_of(call.config), keep=keep)
