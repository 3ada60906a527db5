"""The programs for DBOS on SQLite. It commits each step's result before it goes on, and has no other mode."""

import asyncio
from typing import Any

from dbos import DBOS

from benchmarks import agent
from benchmarks.setting import Job, Setting, many


def _launch(setting: Setting) -> None:
    url = f"sqlite:///{setting.path}"
    DBOS(config={"name": "benchmark", "system_database_url": url, "log_level": "ERROR"})
    setting.stack.callback(DBOS.destroy)
    DBOS.launch()


@DBOS.step()
async def _add(n: int) -> int:
    return n + 1


@DBOS.workflow()
async def _count(size: int) -> int:
    n = 0
    while n < size:
        n = await _add(n)
    return n


async def sqlite_loop_durable(setting: Setting) -> Job:
    _launch(setting)
    return lambda: _count(setting.size)


sqlite_loop = sqlite_loop_durable


@DBOS.step()
async def _log(name: str) -> str:
    await asyncio.sleep(0)
    return name


@DBOS.workflow()
async def _request() -> list[str]:
    return [await _log("a"), *await asyncio.gather(*map(_log, "bcd")), await _log("e")]


async def sqlite_threads(setting: Setting) -> Job:
    _launch(setting)
    return lambda: many(setting.size, lambda _: _request())


@DBOS.step()
async def _model(messages: list[Any]) -> Any:
    return agent.reply(messages)


@DBOS.step()
async def _tool(call: Any) -> Any:
    return await agent.double.ainvoke(call)


@DBOS.workflow()
async def _answer(messages: list[Any]) -> list[Any]:
    call = await _model(messages)
    result = await _tool(call.tool_calls[0])
    return [call, result, await _model([*messages, call, result])]


def _agent(setting: Setting) -> agent.Turn:
    """A turn is a workflow. Its input is the conversation, which stays in memory between turns."""
    _launch(setting)
    conversations: dict[int, list[Any]] = {}

    async def turn(number: int, said: list[Any]) -> list[Any]:
        messages = conversations.setdefault(number, [])
        messages += said
        messages += await _answer(messages)
        return messages

    return turn


async def agents(setting: Setting) -> Job:
    return agent.many_chats(setting, _agent(setting))


async def agent_chat(setting: Setting) -> Job:
    return agent.one_chat(setting, _agent(setting))


async def long_chat(setting: Setting) -> Job:
    return await agent.later_turns(setting, _agent(setting))


short_chat = long_chat
