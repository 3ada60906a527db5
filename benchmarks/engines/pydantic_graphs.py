"""The programs for pydantic-graph, written with its `GraphBuilder`. It has no persistence."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from pydantic_graph import EndMarker, GraphBuilder, reduce_list_append, reduce_null

from benchmarks.catalog import BURST
from benchmarks.setting import Job, Setting, many


@dataclass
class State:
    n: int = 0
    log: list[str] = field(default_factory=list)


def _builder() -> Any:
    return GraphBuilder(state_type=State, output_type=object)


def _running(builder: Any) -> Job:
    graph = builder.build()
    return lambda: graph.run(state=State())


async def _add(ctx: Any) -> Any:
    ctx.state.n += 1
    return ctx.state.n


async def loop(setting: Setting) -> Job:
    g = _builder()
    add = g.step(_add)
    again = g.match(int, matches=lambda n: n < setting.size).to(add)
    g.add(g.edge_from(g.start_node).to(add))
    g.add(g.edge_from(add).to(g.decision().branch(again).branch(g.match(int).to(g.end_node))))
    return _running(g)


async def chain(setting: Setting) -> Job:
    g = _builder()
    nodes = [g.start_node, *(g.step(_add, node_id=f"n{n}") for n in range(setting.size)), g.end_node]
    for source, target in itertools.pairwise(nodes):
        g.add_edge(source, target)
    return _running(g)


def _spread(setting: Setting, work: Any) -> Job:
    async def numbers(_ctx: Any) -> list[int]:
        return [*range(setting.size)]

    async def in_order(ctx: Any) -> Any:
        return sorted(ctx.inputs)

    g = _builder()
    first, each, last = g.step(numbers), g.step(work), g.step(in_order)
    collect = g.join(reduce_list_append, initial_factory=list)
    g.add(
        g.edge_from(g.start_node).to(first), g.edge_from(first).map().to(each), g.edge_from(each).to(collect)
    )
    g.add(g.edge_from(collect).to(last), g.edge_from(last).to(g.end_node))
    return _running(g)


async def fan_out(setting: Setting) -> Job:
    async def work(ctx: Any) -> Any:
        await asyncio.sleep(0)
        return ctx.inputs

    return _spread(setting, work)


def _diamond() -> Job:
    def step(name: str) -> Any:
        async def run(ctx: Any) -> Any:
            await asyncio.sleep(0)
            ctx.state.log.append(name)
            return sorted(ctx.state.log) if name == "e" else None

        return g.step(run, node_id=name)

    g = _builder()
    a, b, c, d, e = map(step, "abcde")
    join = g.join(reduce_null, initial=None)
    g.add(g.edge_from(g.start_node).to(a), g.edge_from(a).to(b, c, d), g.edge_from(b, c, d).to(join))
    g.add(g.edge_from(join).to(e), g.edge_from(e).to(g.end_node))
    return _running(g)


async def requests(setting: Setting) -> Job:
    request = _diamond()
    return lambda: many(setting.size, lambda _: request())


async def nested(setting: Setting) -> Job:
    request = _diamond()

    async def work(_ctx: Any) -> Any:
        return await request()

    return _spread(setting, work)


async def tokens(setting: Setting) -> Job:
    """A streaming step's chunks go through `map`, and the caller sees each as a task while it iterates."""

    async def talk(_ctx: Any) -> AsyncIterator[int]:
        for number in range(setting.size):
            yield number
            if number % BURST == BURST - 1:
                await asyncio.sleep(0)

    g = _builder()
    stream, join = g.stream(talk), g.join(reduce_null, initial=None)
    g.add(g.edge_from(g.start_node).to(stream), g.edge_from(stream).map().to(join))
    g.add(g.edge_from(join).to(g.end_node))
    graph = g.build()

    async def job() -> int:
        total = 0
        async with graph.iter(state=State()) as run:
            async for event in run:
                if not isinstance(event, EndMarker):
                    total += sum(task.inputs for task in event if task.node_id == join.id)
        return total

    return job


async def waiting(setting: Setting) -> Job:
    async def wait(_ctx: Any) -> int:
        await setting.park()
        return 1

    g = _builder()
    step = g.step(wait)
    g.add(g.edge_from(g.start_node).to(step), g.edge_from(step).to(g.end_node))
    run = _running(g)

    async def job() -> Any:
        return sum(await many(setting.size, lambda _: run()))

    return job
