"""The programs for LlamaIndex Workflows: typed events between steps, and state carried in the events.

It has no checkpointer. The SQLite programs store snapshots of the context, as its guide to durable workflows
does. A run cannot wait for them, so there is no durable loop; and a file's size would be that of our table.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any

import aiosqlite
from workflows import Context, Workflow, step
from workflows.events import Event, StartEvent, StepState, StepStateChanged, StopEvent

from benchmarks.catalog import BURST, message
from benchmarks.setting import Job, Setting, many


class Number(Event):
    n: int


class Result(Event):
    value: Any


class Branch(Event):
    name: str


def _loop(setting: Setting) -> Workflow:
    class Loop(Workflow):
        @step
        async def add(self, ev: StartEvent | Number) -> Number | StopEvent:
            n = ev.n + 1
            return Number(n=n) if n < setting.size else StopEvent(result=n)

    return Loop(timeout=None)


async def loop(setting: Setting) -> Job:
    flow = _loop(setting)
    return lambda: flow.run(n=0)


async def chain(setting: Setting) -> Job:
    class Chain(Workflow):
        pass

    def link(number: int, given: Any, made: Any) -> None:
        async def add(ev: Any) -> Any:
            return made(result=ev.n + 1) if made is StopEvent else made(n=ev.n + 1)

        add.__name__ = add.__qualname__ = f"n{number}"
        add.__annotations__ = {"ev": given, "return": made}
        step(workflow=Chain)(add)

    events = [StartEvent, *(type(f"N{n}", (Number,), {}) for n in range(1, setting.size)), StopEvent]
    for number in range(setting.size):
        link(number, events[number], events[number + 1])
    flow = Chain(timeout=None)
    return lambda: flow.run(n=0)


def _spread(size: int, work: Callable[[int], Awaitable[Any]]) -> Job:
    class Spread(Workflow):
        @step
        async def spread(self, ctx: Context, ev: StartEvent) -> Number | None:
            for number in range(size):
                ctx.send_event(Number(n=number))
            return None

        @step(num_workers=100)
        async def each(self, ev: Number) -> Result:
            return Result(value=await work(ev.n))

        @step
        async def collect(self, ctx: Context, ev: Result) -> StopEvent | None:
            results = ctx.collect_events(ev, [Result] * size)
            return None if results is None else StopEvent(result=sorted(each.value for each in results))

    return Spread(timeout=None).run


async def fan_out(setting: Setting) -> Job:
    return _spread(setting.size, lambda number: asyncio.sleep(0, number))


class Diamond(Workflow):
    @step
    async def a(self, ctx: Context, ev: StartEvent) -> Branch | None:
        await asyncio.sleep(0)
        for name in "bcd":
            ctx.send_event(Branch(name=name))
        return None

    @step(num_workers=3)
    async def branch(self, ev: Branch) -> Result:
        await asyncio.sleep(0)
        return Result(value=ev.name)

    @step
    async def e(self, ctx: Context, ev: Result) -> StopEvent | None:
        if (results := ctx.collect_events(ev, [Result] * 3)) is None:
            return None
        await asyncio.sleep(0)
        return StopEvent(result=["a", *sorted(each.value for each in results), "e"])


async def requests(setting: Setting) -> Job:
    flow = Diamond(timeout=None)

    async def request(_number: int) -> Any:
        return await flow.run()

    return lambda: many(setting.size, request)


async def nested(setting: Setting) -> Job:
    flow = Diamond(timeout=None)
    return _spread(setting.size, lambda _: flow.run())


async def tokens(setting: Setting) -> Job:
    class Talk(Workflow):
        @step
        async def talk(self, ctx: Context, ev: StartEvent) -> StopEvent:
            for number in range(setting.size):
                ctx.write_event_to_stream(Number(n=number))
                if number % BURST == BURST - 1:
                    await asyncio.sleep(0)
            return StopEvent()

    flow = Talk(timeout=None)

    async def job() -> int:
        handler = flow.run()
        total = sum([event.n async for event in handler.stream_events() if isinstance(event, Number)])
        await handler
        return total

    return job


async def waiting(setting: Setting) -> Job:
    class Wait(Workflow):
        @step
        async def wait(self, ev: StartEvent) -> StopEvent:
            await setting.park()
            return StopEvent(result=1)

    flow = Wait(timeout=None)

    async def run(_number: int) -> Any:
        return await flow.run()

    async def job() -> Any:
        return sum(await many(setting.size, run))

    return job


async def _snapshotting(setting: Setting) -> Callable[[Any, object], Awaitable[Any]]:
    """What awaits a run, and replaces the snapshot under its id whenever a step ends."""
    database = await setting.stack.enter_async_context(aiosqlite.connect(setting.path, isolation_level=None))
    await database.executescript("PRAGMA journal_mode=WAL; CREATE TABLE runs (id PRIMARY KEY, context)")

    async def finish(handler: Any, id: object) -> Any:
        async for event in handler.stream_events(expose_internal=True):
            if isinstance(event, StepStateChanged) and event.step_state is StepState.NOT_RUNNING:
                await database.execute(
                    "REPLACE INTO runs VALUES (?, ?)", (id, json.dumps(handler.ctx.to_dict()))
                )
        return await handler

    return finish


async def sqlite_loop(setting: Setting) -> Job:
    flow, finish = _loop(setting), await _snapshotting(setting)
    return lambda: finish(flow.run(n=0), "t")


async def sqlite_threads(setting: Setting) -> Job:
    flow, finish = Diamond(timeout=None), await _snapshotting(setting)
    return lambda: many(setting.size, lambda number: finish(flow.run(), number))


async def sqlite_chat(setting: Setting) -> Job:
    """The context stays in memory between turns, where the graph engines load the thread."""

    class Chat(Workflow):
        @step
        async def reply(self, ctx: Context, ev: StartEvent) -> StopEvent:
            log = [*await ctx.store.get("log", default=[]), {"role": "user", "content": ev.said}]
            log.append({"role": "assistant", "content": message(len(log), 1000)})
            await ctx.store.set("log", log)
            return StopEvent(result=(len(log), log[-1]["content"][:20]))

    flow, finish = Chat(timeout=None), await _snapshotting(setting)
    context = Context(flow)

    async def job() -> Any:
        for turn in range(setting.size):
            result = await finish(flow.run(ctx=context, said=message(2 * turn, 1000)), "t")
        return result

    return job
