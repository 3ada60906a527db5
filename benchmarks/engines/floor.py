"""The same work with no engine: a task for each node, a dict for the state, a thread that commits rows."""

import asyncio
import json
import queue
import sqlite3
import threading
from collections.abc import Callable
from contextlib import closing
from typing import Any

from benchmarks.catalog import BURST, message
from benchmarks.setting import Job, Setting, many


class Journal:
    """Commits whatever has queued up in one transaction."""

    def __init__(self, setting: Setting) -> None:
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._loop = asyncio.get_running_loop()
        writer = threading.Thread(target=self._write, args=(setting.path,))
        writer.start()
        setting.stack.callback(writer.join)
        setting.stack.callback(self._queue.put, None)

    def _write(self, path: Any) -> None:
        with closing(sqlite3.connect(path)) as db:
            db.executescript(
                "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE steps (thread, body)"
            )
            while (first := self._queue.get()) is not None:
                batch = [first, *(self._queue.get() for _ in range(self._queue.qsize()))]
                with db:
                    db.executemany(
                        "INSERT INTO steps VALUES (?, ?)", [row for row in batch if type(row) is tuple]
                    )
                for item in batch:
                    if type(item) is not tuple:
                        self._loop.call_soon_threadsafe(item.set_result, None)

    def add(self, thread: int, update: Any) -> None:
        self._queue.put((thread, json.dumps(update)))

    async def flush(self) -> None:
        self._queue.put(done := self._loop.create_future())
        await done


async def _journal(setting: Setting) -> Journal:
    await (journal := Journal(setting)).flush()
    return journal


async def _add(state: dict[str, int]) -> dict[str, int]:
    return {"n": state["n"] + 1}


def _loop(size: int, journal: Journal | None = None, *, durable: bool = False) -> Job:
    async def job() -> int:
        state = {"n": 0}
        while state["n"] < size:
            state = {**state, **await asyncio.create_task(_add(state))}
            if journal is not None:
                journal.add(0, state)
                if durable or state["n"] == size:
                    await journal.flush()
        return state["n"]

    return job


async def loop(setting: Setting) -> Job:
    return _loop(setting.size)


chain = loop


async def sqlite_loop(setting: Setting) -> Job:
    return _loop(setting.size, await _journal(setting))


async def sqlite_loop_durable(setting: Setting) -> Job:
    return _loop(setting.size, await _journal(setting), durable=True)


async def _echo(value: Any, wait: float = 0) -> Any:
    await asyncio.sleep(wait)
    return value


async def fan_out(setting: Setting) -> Job:
    return lambda: many(setting.size, _echo)


async def request_of(setting: Setting, *, on_disk: bool, wait: float = 0) -> Callable[[int], Any]:
    journal = await _journal(setting) if on_disk else None

    async def request(number: int) -> list[str]:
        log: list[str] = []
        for names in ("a", "bcd", "e"):
            log = log + await asyncio.gather(*(_echo(name, wait) for name in names))
            if journal is not None:
                journal.add(number, names)
        if journal is not None:
            await journal.flush()
        return log

    return request


async def requests(setting: Setting) -> Job:
    request = await request_of(setting, on_disk=False)
    return lambda: many(setting.size, request)


nested = requests


async def sqlite_threads(setting: Setting) -> Job:
    request = await request_of(setting, on_disk=True)
    return lambda: many(setting.size, request)


async def tokens(setting: Setting) -> Job:
    chunks: asyncio.Queue[int | None] = asyncio.Queue()

    async def talk() -> None:
        for number in range(setting.size):
            chunks.put_nowait(number)
            if number % BURST == BURST - 1:
                await asyncio.sleep(0)
        chunks.put_nowait(None)

    async def job() -> int:
        total, talking = 0, asyncio.create_task(talk())
        while (chunk := await chunks.get()) is not None:
            total += chunk
        await talking
        return total

    return job


async def waiting(setting: Setting) -> Job:
    async def run(_number: int) -> int:
        await asyncio.create_task(setting.park())
        return 1

    async def job() -> Any:
        return sum(await many(setting.size, run))

    return job


async def sqlite_chat(setting: Setting) -> Job:
    """It keeps the conversation in memory, where an engine loads it for each turn."""
    journal = await _journal(setting)

    async def job() -> Any:
        log = []
        for number in range(2 * setting.size):
            log.append({"role": ("user", "assistant")[number % 2], "content": message(number, 1000)})
            journal.add(0, log[-1])
            await journal.flush()
        return len(log), log[-1]["content"][:20]

    return job


chat_on_disk = sqlite_chat


async def _agent(setting: Setting, model: Any = None) -> Any:
    """It waits for two commits, of the question and of the rest, and keeps each conversation in memory."""
    from benchmarks.agent import double, reply

    journal = await _journal(setting)
    conversations: dict[int, list[Any]] = {}

    async def turn(number: int, said: list[Any]) -> list[Any]:
        def add(message: Any) -> None:
            messages.append(message)
            journal.add(number, message.model_dump())

        messages = conversations.setdefault(number, [])
        for each in said:
            add(each)
        await journal.flush()
        add(call := reply(messages) if model is None else await model.ainvoke(messages))
        add(await double.ainvoke(call.tool_calls[0]))
        add(reply(messages) if model is None else await model.ainvoke(messages))
        await journal.flush()
        return messages

    return turn


async def agents(setting: Setting) -> Job:
    from benchmarks.agent import many_chats

    return many_chats(setting, await _agent(setting))


async def create_agent(setting: Setting) -> Job:
    from benchmarks.agent import ScriptedModel, many_chats

    return many_chats(setting, await _agent(setting, ScriptedModel()))


async def agent_chat(setting: Setting) -> Job:
    from benchmarks.agent import one_chat

    return one_chat(setting, await _agent(setting))


async def long_chat(setting: Setting) -> Job:
    from benchmarks.agent import later_turns

    return await later_turns(setting, await _agent(setting))


short_chat = long_chat
