"""The programs for LlamaIndex Workflows: typed events between steps, and state carried in the events."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from workflows import Context, Workflow, step
from workflows.events import Event, StartEvent, StopEvent

from benchmarks.setting import Job, Setting, many


class Number(Event):
    n: int


class Result(Event):
    value: Any


class Branch(Event):
    name: str


async def loop(setting: Setting) -> Job:
    class Loop(Workflow):
        @step
        async def add(self, ev: StartEvent | Number) -> Number | StopEvent:
            n = ev.n + 1
            return Number(n=n) if n < setting.size else StopEvent(result=n)

    flow = Loop(timeout=None)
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
