"""What a node calls to wait for a time or an event. The thread is stored meanwhile, and holds no process."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from typing import Any

from aiograph import _clock, _context
from aiograph._context import NO_DEFAULT, Terms
from aiograph._waits import run_blocking

_LONGEST_NAME = 255


def pause_for(duration: float | timedelta) -> None:
    """Pause the thread for a while. The call that runs it returns, and `resume_due` continues it later.

    As after `interrupt`, the node then starts again from its first line, and this call returns. The time
    counts from the first call, also across restarts.

        def follow_up(state):
            pause_for(timedelta(days=3))
            return {"messages": [("ai", "Did that solve it?")]}

    Args:
        duration: Seconds, or a `timedelta`. With 0 or less there is no pause.

    Raises:
        RuntimeError: It was called outside a node, or the graph has no saver.
    """
    deadline = _clock.after(duration, "pause_for")
    _context.require("pause_for").ask(None, None, Terms("pause", deadline, None, "for", duration))


def pause_until(time: datetime) -> None:
    """Like `pause_for`, but until a given time.

        pause_until(datetime(2030, 1, 7, 9, tzinfo=ZoneInfo("Europe/Oslo")))

    Args:
        time: A `datetime` with a time zone. If it has passed, there is no pause.

    Raises:
        ValueError: `time` has no time zone.
    """
    if not isinstance(time, datetime):
        raise TypeError(f"pause_until takes a datetime, not {time!r}. For a length of time, use pause_for.")
    if time.utcoffset() is None:
        raise ValueError(
            f"The time {time} has no time zone, so it would differ between machines. Give it a tzinfo, or "
            "call its astimezone() for this machine's zone."
        )
    deadline = datetime.fromtimestamp(time.timestamp(), UTC)
    _context.require("pause_until").ask(None, None, Terms("pause", deadline, None, "until", deadline))


def wait_for_event(name: str, *, timeout: float | timedelta | None = None, default: Any = NO_DEFAULT) -> Any:
    """Pause the thread until it has an event of this name, and return the event's value.

    Events come from `graph.send_event`, and each is taken once, oldest first. If one is there already, the
    run goes on in the same call. Either way the node starts again from its first line.

        receipt = wait_for_event("paid", timeout=timedelta(days=14), default=None)

    Args:
        name: The name that the event is sent under.
        timeout: Seconds, or a `timedelta`, to wait at most.
        default: What to return when that time is up.

    Raises:
        WaitTimeoutError: The time is up, and there is no `default`.
    """
    terms = _context.terms("event", timeout, default)._replace(series=check_name(name))
    return _context.require("wait_for_event").ask(name, None, terms)


async def atake_events(name: str) -> list[Any]:
    """Take all events of this name that the thread has, without pausing. Return their values, oldest first.

    A node that runs again, for a retry or a resume, gets the same list. Without a saver it is empty.

        async def model(state):
            hints = [HumanMessage(text) for text in await atake_events("steer")]
            return {"messages": [*hints, await llm.ainvoke([*state["messages"], *hints])]}
    """
    return await _context.require("take_events").take_events(check_name(name))()


def take_events(name: str) -> list[Any]:
    """`atake_events` for sync code."""
    return run_blocking(_context.require("take_events").take_events(check_name(name))())


def check_name(name: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= _LONGEST_NAME or not name.isprintable():
        raise ValueError(f"An event's name is 1 to {_LONGEST_NAME} printable characters, not {name!r:.300}.")
    return name
