"""The workloads: their sizes, their right results and their targets."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

REQUEST = list("abcde")
"""What one request logs: a, then b, c and d in parallel, then e."""
HISTORY = 300
"""How many snapshots of the long thread are listed."""
TURNS = 8
"""In each conversation of "agents" and "create_agent", and after the history of a short or a long chat."""
BURST = 10
"""A stream's node yields to the loop after this many chunks, as a model's client does."""


@dataclass(frozen=True)
class Workload:
    name: str
    """Each engine that can express it has a function of this name, with underscores for spaces."""
    unit: str
    size: int
    expected: Callable[[int], Any]
    must: float | None = None
    goal: float | None = None
    """Targets: times less than LangGraph for CPU, and an amount for memory and disk."""
    measures: Literal["cpu", "memory", "disk"] = "cpu"
    stored: bool = False
    """Whether it writes to SQLite."""
    work_grows: bool = False
    """Whether a unit is itself more work at a larger size."""
    reads: int | None = None
    """If it reads a thread that another process wrote: how many units that is, whatever the size."""
    units: Callable[[int], int] = lambda size: size
    versus: str | None = None
    """If set, the targets are the most that it may cost, as a multiple of this other workload."""

    @property
    def function(self) -> str:
        return self.name.lower().replace(" ", "_").replace("-", "_")


def _count(size: int) -> int:
    return size


def _requests(size: int) -> list[list[str]]:
    return [REQUEST] * size


def _sum(size: int) -> int:
    return sum(range(size))


def _turns(size: int) -> tuple[int, str]:
    return 2 * size, message(2 * size - 1, 1000)[:20]


def _conversation(turns: int) -> tuple[int, str]:
    """How many messages it has, and its last answer."""
    return 4 * turns, str(2 * turns - 2)


def _agents(name: str, conversations: int, must: float, goal: float) -> Workload:
    def expected(size: int) -> Any:
        return [_conversation(TURNS)] * size

    return Workload(name, "turn", conversations, expected, must, goal, stored=True, units=lambda n: n * TURNS)


def _later_turns(name: str, messages: int, **targets: Any) -> Workload:
    def expected(size: int) -> Any:
        return _conversation(size // 4 + TURNS)

    return Workload(
        name, "turn", messages, expected, stored=True, work_grows=True, units=lambda _: TURNS, **targets
    )


def message(number: int, length: int) -> str:
    """Text that is different for each number, so that no engine can share it."""
    start = number * length % (len(_TEXT) - length)
    return f"{number} {_TEXT[start : start + length]}"[:length]


def _prose() -> str:
    """Made-up words at the frequencies of real ones, so that it compresses about as real text does."""
    rng = random.Random(0)
    words = ["".join(rng.choices("eeettaaoinnshrdlcumwfgyp", k=2 + rank % 7)) for rank in range(5000)]
    return " ".join(rng.choices(words, [1 / rank for rank in range(1, 5001)], k=120_000))


_TEXT = _prose()


WORKLOADS = [
    _agents("agents", 60, 5, 8),
    Workload("agent chat", "turn", 50, _conversation, 6, 12, stored=True, work_grows=True),
    _agents("create_agent", 30, 4, 6),
    _later_turns("short chat", 200),
    _later_turns("long chat", 2000, must=2.5, goal=1.3, versus="short chat"),
    _later_turns("short chat promised", 200),
    _later_turns("long chat promised", 2000, must=2.5, goal=1.3, versus="short chat promised"),
    Workload("loop", "step", 2000, _count, 20, 50),
    Workload("chain", "node", 300, _count, 20, 50),
    Workload("fan-out", "task", 2000, lambda size: [*range(size)], 15, 60),
    Workload("requests", "run", 500, _requests, 15, 60),
    Workload("nested", "task", 200, _requests, 15, 60),
    Workload("tokens", "chunk", 20_000, _sum, 3, 5),
    Workload("waiting", "run", 5000, _count, 8 * 1024, 3 * 1024, measures="memory"),
    Workload("SQLite loop", "step", 500, _count, 10, 25, stored=True),
    Workload("SQLite loop durable", "step", 500, _count, 4, 7, stored=True),
    Workload("SQLite threads", "run", 300, _requests, 10, 25, stored=True),
    Workload("SQLite chat", "turn", 300, _turns, 8, 20, stored=True, work_grows=True),
    Workload("chat on disk", "turn", 300, _turns, 2.5e6 / 300, 0.9e6 / 300, measures="disk", stored=True),
    Workload("sync invoke", "step", 2000, _count, 10),
    Workload("sync ainvoke", "step", 1000, _count, 3),
    Workload("sync inline", "step", 1000, _count),
    Workload("Pydantic state", "step", 2000, _count),
    Workload("wide state", "step", 1000, _count),
    Workload("messages", "token", 2000, _count),
    Workload("cold load", "load", 3000, lambda size: 2 * size, 1, 2, stored=True, work_grows=True, reads=1),
    Workload(
        "history",
        "snapshot",
        3000,
        lambda size: min(HISTORY, 3 * size),
        stored=True,
        work_grows=True,
        reads=HISTORY,
    ),
]
IMPORT = Workload("import", "process", 1, _count, 6, 10)
BY_NAME = {workload.name: workload for workload in (*WORKLOADS, IMPORT)}

ENGINES = {
    "aiograph": "graphs",
    "LangGraph": "graphs",
    "LangGraph tuned": "graphs",
    "asyncio": "floor",
    "pydantic-graph": "pydantic_graphs",
    "LlamaIndex": "llama_workflows",
    "Burr": "burr_apps",
    "DBOS": "dbos_workflows",
}
"""Each engine, and its module in `benchmarks.engines`."""
