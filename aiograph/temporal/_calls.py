"""One call of a graph: what a client asks for, and a worker making it."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, TypeAlias

from aiograph import _foreign
from aiograph._facade import POSITION_KEYS, GraphCall, Plan, checkpoint_of, thread_of
from aiograph.checkpoint._codec.decode import loads
from aiograph.checkpoint._codec.encode import dumps
from aiograph.errors import UnstorableValueError
from aiograph.graph._calls import Version
from aiograph.graph._compiled import CompiledStateGraph
from aiograph.runtime import RunControl
from aiograph.temporal._errors import Failure, swap
from aiograph.temporal._mailbox import Mailbox, Turn
from aiograph.types import Interrupt

Graph: TypeAlias = CompiledStateGraph[Any, Any, Any, Any]

_BLOCK_BYTES = 1 << 20
"""A run waits for the database once this much of its stream is unsent."""


@dataclass(slots=True)
class Call:
    input: Any
    config: dict[str, Any]
    options: dict[str, Any]
    version: Version
    seen: frozenset[str] | None
    """The checkpoint and the questions that the thread had when the call was made."""
    modes: Any = None
    """`None` unless it streams."""
    subgraphs: bool = False
    wakes: int | None = None
    """For a call that a deadline or an event has caused: see `GraphCall`."""


def check_graph(name: object, graph: object) -> None:
    if not isinstance(name, str) or not name:
        raise TypeError(f"A graph is served under a name, such as 'agent', not {name!r:.80}.")
    _foreign.refuse(graph, f"The graph {name!r}")
    if not isinstance(graph, CompiledStateGraph):
        raise TypeError(f"{name!r} is {graph!r:.80}, not a graph. Pass what compile() returns.")


def types_of(plan: Plan) -> list[Any]:
    return [*plan.schema.classes, *filter(None, [plan.context_schema])]


async def make_call(
    graph: Graph, call: Call, mailbox: Mailbox, turn: Turn, control: RunControl
) -> tuple[Any, Sequence[Interrupt[Any]]]:
    """Return its result, and what it paused on.

    It is made under a request key, so that a later turn continues this one and takes no input twice.
    """
    options = {**call.options, "control": control, "request_key": call.options.get("request_key") or turn.id}
    config = {"run_id": turn.id, **call.config}
    if turn.number > 1:
        if turn.crashes:  # The thread may be held by the worker before this one.
            options.update(
                on_busy="wait", busy_timeout=max(options.get("busy_timeout") or 300, 2 * mailbox.lease)
            )
        if checkpoint_of(config) is not None:
            head = await graph.aget_state({"thread_id": thread_of(config)})
            if (head.metadata or {}).get("request_key") == options["request_key"]:  # It has made its fork.
                where = config["configurable"]
                config["configurable"] = {key: where[key] for key in where.keys() - POSITION_KEYS}
    made = GraphCall(graph, config, options, seen=call.seen, wakes=call.wakes)
    if call.modes is None:
        return await made.invoke(call.input, call.version), made.interrupts
    chunks = made.stream(call.input, call.modes, subgraphs=call.subgraphs, version=call.version)
    async with aclosing(_Sender(mailbox, turn)) as sender, aclosing(chunks):
        async for chunk in chunks:
            await sender.add(chunk)
    return None, made.interrupts


class _Sender:
    """The chunks that are made during one commit share the next."""

    def __init__(self, mailbox: Mailbox, turn: Turn) -> None:
        self._mailbox = mailbox
        self._turn = turn
        self._codes: list[tuple[bytes, bool]] = []
        self._size = self._serial = 0
        self._sending: asyncio.Task[None] | None = None

    async def add(self, chunk: Any) -> None:
        where = "A chunk of the stream"
        try:
            self._codes.append((dumps(chunk, where), False))
        except UnstorableValueError:  # The "tasks" and "debug" modes show exceptions.
            self._codes.append((dumps(swap(chunk, BaseException, Failure.of), where), True))
        self._size += len(self._codes[-1][0])
        if self._sending is None or self._sending.done():
            await self.aclose()
            self._sending = asyncio.create_task(self._send())
        if self._size > _BLOCK_BYTES:
            await self.aclose()

    async def _send(self) -> None:
        while self._codes:
            codes, self._codes, self._size = self._codes, [], 0
            self._serial += 1
            await self._mailbox.send(self._turn, self._serial, dumps(codes))

    async def aclose(self) -> None:
        if self._sending is not None:
            await self._sending


def read_chunks(block: bytes, types: list[Any]) -> list[Any]:
    return [
        swap(loads(code, types), Failure, Failure.rebuild) if has_errors else loads(code, types)
        for code, has_errors in loads(block)
    ]
