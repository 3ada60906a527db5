"""Pipelines that wait for a model: wall time over the critical path, which no scheduler can beat.

    python -m benchmarks.pipeline [--quick]

The layered graphs have 5 layers of 4 nodes, and each node needs 1 or 2 of the layer before. The document jobs
take 200 documents through 5 stages. Every call sleeps for a log-normal time, with a median of 0.1 s and a
sigma of 0.7. All contenders get the same graphs and delays, on uvloop, and every result is checked.
"""

import argparse
import asyncio
import operator
import random
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Annotated, Any, NamedTuple, TypedDict

import uvloop

from aiograph import SqliteSaver

LAYERS, WIDTH, STAGES = 5, 4, 5
SIGMA = 0.7
TARGET = 1.05
JUDGED = "aiograph, `overlap=True`"

Call = Callable[[], Awaitable[Any]]


class Work(NamedTuple):
    needs: list[str]
    seconds: float


class Layered:
    def __init__(self, seed: int, seconds: float) -> None:
        luck = random.Random(seed)
        self.nodes: dict[str, Work] = {}
        self.expected: dict[str, str] = {}
        ends: dict[str, float] = {}
        for layer in range(LAYERS):
            before = [f"n{layer - 1}{place}" for place in range(WIDTH)]
            for name in (f"n{layer}{place}" for place in range(WIDTH)):
                needs = sorted(luck.sample(before, luck.randint(1, 2))) if layer else []
                self.nodes[name] = work = Work(needs, seconds * luck.lognormvariate(0, SIGMA))
                ends[name] = max((ends[each] for each in needs), default=0.0) + work.seconds
                self.expected[name] = self.result(name, self.expected)
        self.critical_path = max(ends.values())

    def result(self, name: str, state: Any) -> str:
        return f"{name}({','.join(state[each] for each in self.nodes[name].needs)})"

    async def call(self, name: str, state: Any) -> dict[str, str]:
        await asyncio.sleep(self.nodes[name].seconds)
        return {name: self.result(name, state)}

    def by_hand(self) -> Call:
        async def run() -> dict[str, str]:
            state: dict[str, str] = {}

            async def node(name: str) -> None:
                for each in self.nodes[name].needs:
                    await tasks[each]
                state.update(await self.call(name, state))

            tasks = {name: asyncio.create_task(node(name)) for name in self.nodes}
            await asyncio.gather(*tasks.values())
            return state

        return run

    def as_graph(self, package: str, saver: Any = None, **options: Any) -> Call:
        graphs, typed_dict = import_module(f"{package}.graph"), import_module("typing").TypedDict
        builder = graphs.StateGraph(typed_dict("State", dict.fromkeys(self.nodes, str), total=False))
        for name, (needs, _) in self.nodes.items():
            declared = {"reads": needs, "writes": [name]} if options else {}
            builder.add_node(name, partial(self.call, name), **declared)
            builder.add_edge(needs if len(needs) > 1 else needs[0] if needs else graphs.START, name)
        config = {"configurable": {"thread_id": str(time.monotonic_ns())}}
        return partial(builder.compile(saver, **options).ainvoke, {}, config)


class Item(TypedDict):
    number: int
    stage: int


class Job(TypedDict, total=False):
    done: Annotated[list[tuple[int, int]], operator.add]


class Documents:
    """Each contender returns the last stage that each document has had."""

    def __init__(self, seed: int, seconds: float, count: int) -> None:
        luck = random.Random(seed)
        self.delays = [[seconds * luck.lognormvariate(0, SIGMA) for _ in range(STAGES)] for _ in range(count)]
        self.items = [Item(number=number, stage=0) for number in range(count)]
        self.critical_path = max(map(sum, self.delays))
        self.expected = dict.fromkeys(range(count), STAGES)

    async def call(self, item: Item) -> Item:
        await asyncio.sleep(self.delays[item["number"]][item["stage"]])
        return Item(number=item["number"], stage=item["stage"] + 1)

    def by_hand(self) -> Call:
        async def document(item: Item) -> tuple[int, int]:
            for _ in range(STAGES):
                item = await self.call(item)
            return item["number"], item["stage"]

        async def run() -> dict[int, int]:
            return dict(await asyncio.gather(*map(document, self.items)))

        return run

    def _one_document(self, package: str) -> Any:
        builder = import_module(f"{package}.graph").StateGraph(Item)
        builder.add_sequence([(f"s{stage}", self.call) for stage in range(STAGES)]).set_entry_point("s0")
        return builder.compile()

    def as_batch(self, package: str) -> Call:
        graph = self._one_document(package)

        async def run() -> dict[int, int]:
            return {item["number"]: item["stage"] for item in await graph.abatch(self.items)}

        return run

    def as_sends(self, package: str, *, step_per_stage: bool) -> Call:
        types, graphs, inner = (
            *map(import_module, (f"{package}.types", f"{package}.graph")),
            self._one_document(package),
        )

        async def work(item: Item) -> Any:
            item = await (self.call(item) if step_per_stage else inner.ainvoke(item))
            if item["stage"] < STAGES:
                return types.Command(goto=types.Send("work", item))
            return {"done": [(item["number"], item["stage"])]}

        builder = graphs.StateGraph(Job).add_node("work", work)
        builder.add_conditional_edges(graphs.START, lambda _: [types.Send("work", i) for i in self.items])
        graph = builder.compile()

        async def run() -> dict[int, int]:
            return dict((await graph.ainvoke({}))["done"])

        return run


async def compare(
    title: str, jobs: list[Any], warm_up: Any, contenders: dict[str, Callable[[Any], Call]]
) -> dict[str, float]:
    """The contenders take turns on each job. Compiling is not timed."""
    ratios: dict[str, list[float]] = {name: [] for name in contenders}
    for job in (warm_up, *jobs):
        for name, prepare in contenders.items():
            call, began = prepare(job), time.perf_counter()
            result = await call()
            seconds = time.perf_counter() - began
            if result != job.expected:
                sys.exit(f"{name} gave a wrong result: {result!r:.300}")
            if job is not warm_up:
                ratios[name].append(seconds / job.critical_path)
    print(f"| {title} | Median | Range |\n|---|---|---|")
    for name, each in ratios.items():
        print(f"| {name} | {median(each):.3f} | {min(each):.3f} to {max(each):.3f} |")
    print()
    return {name: median(each) for name, each in ratios.items()}


async def measure(quick: bool, saver: SqliteSaver) -> float:
    seconds, graphs, jobs, count = (0.01, 2, 1, 20) if quick else (0.1, 11, 3, 200)
    medians = await compare(
        f"{graphs} layered graphs",
        [Layered(seed, seconds) for seed in range(graphs)],
        Layered(0, 0.0001),
        {
            "asyncio by hand": Layered.by_hand,
            JUDGED: lambda job: job.as_graph("aiograph", overlap=True),
            "the same, on SQLite": lambda job: job.as_graph("aiograph", saver, overlap=True),
            "aiograph": lambda job: job.as_graph("aiograph"),
            "LangGraph": lambda job: job.as_graph("langgraph"),
        },
    )
    shapes: dict[str, Callable[[Any], Call]] = {"asyncio by hand": Documents.by_hand}
    for name in ("aiograph", "LangGraph"):
        sends = partial(Documents.as_sends, package=name.lower())
        shapes[f"{name}, a batch"] = partial(Documents.as_batch, package=name.lower())
        shapes[f"{name}, a subgraph for each `Send`"] = partial(sends, step_per_stage=False)
        shapes[f"{name}, a step of `Send`s for each stage"] = partial(sends, step_per_stage=True)
    documents = [Documents(seed, seconds, count) for seed in range(jobs)]
    await compare(f"{count} documents", documents, Documents(0, 0.0001, 2), shapes)
    return medians[JUDGED]


def main() -> None:
    parser = argparse.ArgumentParser(description="Wall time of pipelines over their critical path.")
    parser.add_argument(
        "--quick", action="store_true", help="check the results on short delays, with no target"
    )
    quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory() as folder, SqliteSaver(Path(folder, "threads.db")) as saver:
        ratio = uvloop.run(measure(quick, saver))
    print(f"With overlap, {ratio:.3f} times the critical path. The target, at full length, is {TARGET:g}.")
    if ratio > TARGET and not quick:
        sys.exit(1)


if __name__ == "__main__":
    main()
