import asyncio
import re

from rich.console import Console

from aiograph import START, Limit, Send, StateGraph
from aiograph._engine.progress import Board
from aiograph.config import record_usage
from tests.support import Gate, Log, line, quiet


def words(text):
    return re.sub(r"[^\x00-\x7f]| +", " ", text).split()


def fan_out(action, name="work"):
    builder = StateGraph(Log).add_node(name, action, limit=Limit(concurrency=3))
    return builder.add_conditional_edges(START, lambda _: [Send(name, n) for n in range(50)]).compile()


def test_a_run_shows_its_fan_out_with_names_as_text(capsys):
    graph = line(("outer", fan_out(lambda n: record_usage(total_tokens=2), "[red]work"))).compile()
    graph.invoke({}, progress=True)
    out, err = capsys.readouterr()
    assert out == ""
    assert " ".join(words(err)).startswith("outer 1/1 outer > [red]work 50/50 100 tokens")


async def test_the_view_is_live_inside_one_step():
    gate, board, console = Gate(), Board(), Console(record=True)

    async def work(number):
        return await gate(number) if number >= 20 else None

    call = asyncio.create_task(fan_out(work).ainvoke({}, _observers=(board,)))
    await gate.reached.wait()
    await quiet()
    console.print(board._render())
    assert words(console.export_text())[:4] == ["work", "20/50", "3", "running"]
    gate.open.set()
    await call


async def test_a_batch_has_one_view(capsys):
    graph = line(("n", lambda state: {"log": [1 // state["value"]]})).compile()
    await graph.abatch([{"value": n} for n in range(4)], progress=True, return_exceptions=True)
    shown = " ".join(words(capsys.readouterr().err))
    assert shown.startswith("inputs 4/4 n 3/4 1 failed 3 done, 1 failed, 0 tokens")
    assert shown.endswith("0:00:00 left")
