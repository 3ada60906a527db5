"""One attempt of a task, and how it numbers its questions, `@task` calls and subgraphs.

When a task runs again, each of those must get the number that it had before, because the number finds its
answer or its result. A node's own code makes them in the same order every time, so they are counted.
Coroutines and threads that the node starts can reach them in any order: they *race*. A racing one is
numbered by its content, so it can never take another's answer. If its content changes, it counts as new.
"""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from aiograph._core.position import Write
from aiograph._ids import question_id
from aiograph._sync_loop import asyncio_task
from aiograph.types import Wait

NODE, HANDLER, ROUTERS = 0, 1_000_000, 2_000_000
"""Where the numbers of each part of a task begin. A handler or a router can run again without its node."""
QUESTION, GRAPH = "?", "<graph>"
"""What is counted, besides each kind of call."""

_lock = threading.Lock()
begun: ContextVar[Attempt | None] = ContextVar("aiograph_attempt", default=None)
"""The attempt in which the calling code was started, under a policy that can make another."""


def strand() -> object:
    """What runs the calling code: its asyncio task, or else its thread."""
    return asyncio_task() or threading.get_ident()


def is_collected() -> bool:
    """Whether `gather` or a `TaskGroup` waits for the calling code. Only that raced in format 1."""
    callbacks = repr(asyncio_task()).partition(" cb=[")[2]
    return "gather.<locals>." in callbacks or "TaskGroup." in callbacks


def shift_for(branch: str) -> int:
    return int(question_id(branch, 0)[:12], 16)


class Attempt:
    """Most attempts use none of this, so the fields start on the class."""

    number = 1
    over = False
    """True once another attempt, or the error handler, has taken its place."""
    cached = False
    asked = False
    pauses = False
    """True once a `GraphInterrupt` has been raised into its code."""
    starved = False
    """True once a budget or a drain has stopped one of its calls or subgraphs."""
    crowded_out = False
    """True if its provider said "too many requests" while it was taking other calls of the same limit."""
    pushed: Sequence[Write] = ()
    """Writes that its code made before returning, with `push_message`."""
    waits: Sequence[Wait[Any]] = ()
    """The waits that its code has begun. `gather` passes on only one, but the time of each is running."""
    kept_below: frozenset[str] = frozenset()
    """The ids of the questions of its `checkpointer=True` subgraphs, whose work outlasts it."""
    usage: dict[str, int | float] | None = None
    """The tokens that it has reported, if it runs under a limit."""
    holds: Sequence[object] = ()
    """The limits in which it has a place."""
    on_progress: Callable[[], None] | None = None
    on_heartbeat: Callable[[], None] | None = None
    graphs: Sequence[object] = ()
    """The subgraphs that it has run, each once, in order."""
    runnables: Sequence[object] = ()
    """The LangChain objects that the engine is calling for it. They move their work to an asyncio task."""
    counts: Counter[object] | None = None
    shift = 0
    """Added to its numbers once it has got a result that a rewind or an edit made. All that it does after
    that is new, with no earlier answers, results or idempotency keys."""

    def is_in_runnable(self, here: object) -> bool:
        """Whether `here` is the asyncio task in which one of `runnables` does its own work."""
        if not isinstance(here, asyncio.Task) or not inspect.iscoroutine(coroutine := here.get_coro()):
            return False
        owner = inspect.getcoroutinelocals(coroutine).get("self")
        return any(owner is runnable for runnable in self.runnables)

    def push(self, write: Write) -> None:
        with _lock:
            self.pushed = [*self.pushed, write]

    def begin(self, wait: Wait[Any]) -> None:
        with _lock:
            self.waits = [*self.waits, wait]

    @property
    def counted(self) -> int:
        return 0 if self.counts is None else self.counts.total()

    def count(self, what: object) -> int:
        """How many of `what` came before this one."""
        with _lock:
            if self.counts is None:
                self.counts = Counter()
            self.counts[what] += 1
            return self.counts[what] - 1

    def number_by_content(self, content: Any) -> int:
        """Only those with equal content go by their order. Stored threads depend on this formula."""
        from aiograph._engine.fingerprints import rough_fingerprint

        number = int(rough_fingerprint(content)[:12], 16)
        return number + self.count(number) + 1
