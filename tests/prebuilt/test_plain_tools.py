"""`ToolNode` calls a plain tool's function directly. The result must be the one that LangChain gives."""

import datetime
import enum
import functools
import re
import traceback
from typing import Annotated, Any

import pytest
from langchain_core.callbacks import BaseCallbackHandler, dispatch_custom_event
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.tools import BaseTool, StructuredTool, ToolException, tool
from langchain_core.tracers.context import collect_runs
from pydantic import BaseModel, Field, ValidationError

from aiograph.config import get_config
from aiograph.graph import START, MessagesState, StateGraph
from aiograph.prebuilt import ToolNode


class Colour(enum.StrEnum):
    RED = "red"


class Point(BaseModel):
    x: int
    y: int = 0


class Aliased(BaseModel):
    start: int = Field(alias="from")


def went_through_langchain():
    return any("langchain_core/tools" in frame.filename for frame in traceback.extract_stack())


def twins(fn, **options):
    """A sync and an async tool, and a list that says for each call whether LangChain made it."""
    paths = []

    @functools.wraps(fn)
    def sync(*args, **named):
        paths.append(went_through_langchain())
        return fn(*args, **named)

    @functools.wraps(fn)
    async def coroutine(*args, **named):
        return sync(*args, **named)

    about = {"name": "work", "description": "Work.", **options}
    made = StructuredTool.from_function(sync, **about), StructuredTool.from_function(None, coroutine, **about)
    return made, paths


def call_with(args):
    return {"name": "work", "args": args, "id": "1", "type": "tool_call"}


def graph_of(node):
    return StateGraph(MessagesState).add_node("tools", node).add_edge(START, "tools").compile()


def asking(args):
    return {"messages": [AIMessage("", tool_calls=[call_with(args)])]}


def shown(message):
    return {**message.model_dump(), "id": None}, message.model_fields_set - {"id"}


async def check_same(fn, args, *, direct, **options):
    tools, paths = twins(fn, **options)
    for each in tools:
        expected = shown(await each.ainvoke(call_with(args)))
        graph = graph_of(ToolNode([each]))
        paths.clear()
        assert shown((await graph.ainvoke(asking(args)))["messages"][-1]) == expected
        assert shown(graph.invoke(asking(args))["messages"][-1]) == expected
        assert paths == [not direct] * 2


@pytest.mark.parametrize(
    "result",
    [
        *("", "é", 1, 2**70, 1.5, float("nan"), True, None, b"x", Colour.RED, Point(x=1), {1}),
        *({}, {"é": [1, None]}, {"when": datetime.date(2020, 1, 1)}, {(1, 2): 3}, {"type": "text"}),
        *([], (), [1, 2], ["a", "b"], [{"a": 1}, {"type": "text"}], [{"a": b"x"}], [{"type": "other"}]),
        [{"type": "text", "text": "Hello"}],
    ],
    ids=repr,
)
async def test_a_result_becomes_the_same_message(result):
    tools, paths = twins(lambda: result)
    for each in tools:
        through_langchain = graph_of(ToolNode([each], tags=["any"]))
        expected = shown((await through_langchain.ainvoke(asking({})))["messages"][-1])
        assert shown((await graph_of(ToolNode([each])).ainvoke(asking({})))["messages"][-1]) == expected
    assert paths == [True, False] * 2


def typed(a: int, where: Point, *, colour: Colour = Colour.RED, more: Annotated[list[int], "More"] = [1]):  # noqa: B006
    return repr((a, where, colour, more))


@pytest.mark.parametrize(
    "args",
    [
        {"a": "1", "where": {"x": 2.0}},
        {"a": 1, "where": {"x": 1, "y": 2}, "colour": "red", "more": ["3"], "unknown": 4},
    ],
)
async def test_arguments_are_checked_and_converted_alike(args):
    await check_same(typed, args, direct=True)


async def test_a_schema_with_an_alias():
    await check_same(lambda start: start, {"from": "3"}, direct=True, args_schema=Aliased)


async def test_a_message_is_passed_on():
    await check_same(lambda: ToolMessage("Mine", tool_call_id="1", artifact=3), {}, direct=True)


def with_config(a: int, settings: RunnableConfig):
    return a, "configurable" in settings


def with_callbacks(a: int, callbacks=None):
    return a, callbacks is not None


def with_any(a: int, **others: Any):
    return a, others


def failing(a: int):
    raise ToolException("No.")


@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (with_config, {}),
        (with_callbacks, {}),
        (with_any, {}),
        (failing, {"handle_tool_error": True}),
        (lambda a: ("text", a), {"response_format": "content_and_artifact"}),
        (lambda a: a, {"args_schema": {"type": "object", "properties": {"a": {"type": "integer"}}}}),
    ],
)
async def test_any_other_tool_is_left_to_langchain(fn, options):
    await check_same(fn, {"a": 1}, direct=False, **options)


async def test_errors_are_the_same():
    for each in twins(typed)[0]:
        direct, other = graph_of(ToolNode([each])), graph_of(ToolNode([each], tags=["any"]))
        refused = [(await graph.ainvoke(asking({"a": "x"})))["messages"][-1] for graph in (direct, other)]
        assert shown(refused[0]) == shown(refused[1])
        assert refused[0].status == "error"
        with pytest.raises(Exception, match="valid integer") as raised:
            await graph_of(ToolNode([each], handle_tool_errors=False)).ainvoke(asking({"a": "x"}))
        assert isinstance(raised.value.__cause__, ValidationError)
    for each in twins(failing)[0]:
        with pytest.raises(ToolException, match="No"):
            await graph_of(ToolNode([each])).ainvoke(asking({"a": 1}))


class Heard(BaseCallbackHandler):
    def __init__(self):
        self.tools = []

    def on_tool_start(self, serialized, input_str, **kwargs):
        self.tools.append(serialized["name"])


async def test_whoever_listens_hears_the_tool():
    for each in twins(lambda: 1)[0]:
        node, heard = ToolNode([each]), Heard()
        await graph_of(node).ainvoke(asking({}), {"callbacks": [heard]})
        await graph_of(node.with_config(callbacks=[heard])).ainvoke(asking({}))

        async def collecting(state, node=node):
            with collect_runs() as runs:
                update = await node.ainvoke(state)
            assert [run.name for run in runs.traced_runs] == ["work"]
            return update

        await graph_of(collecting).ainvoke(asking({}))
        each.callbacks = [heard]
        await graph_of(node).ainvoke(asking({}))
        assert heard.tools == ["work"] * 3


async def test_a_tool_or_a_method_that_is_replaced_later_is_obeyed(monkeypatch):
    @tool
    async def work():
        """Work."""
        return "old"

    async def new():
        return "new"

    async def patched(self, *args, **named):
        return ToolMessage("patched", tool_call_id="1")

    async def patched_node(*args, **named):
        return {"messages": [ToolMessage("node", tool_call_id="1")]}

    async def answer():
        return (await graph.ainvoke(asking({})))["messages"][-1].content

    graph = graph_of(node := ToolNode([work]))
    for target, name, value, expected in (
        (work, "coroutine", new, "new"),
        (BaseTool, "arun", patched, "patched"),
        (ToolNode, "ainvoke", patched_node, "node"),
        (node, "ainvoke", patched_node, "node"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(target, name, value)
            assert await answer() == expected
    assert await answer() == "old"


@pytest.mark.parametrize("mode", ["values", "messages"])
async def test_what_the_tool_calls_gets_the_same_config(mode):
    def look(_, config):
        manager = config["callbacks"]
        plain = {key: value for key, value in config.items() if key not in ("callbacks", "configurable")}
        return plain, config["configurable"].keys(), manager.tags, manager.metadata, len(manager.handlers)

    def work():
        dispatch_custom_event("progress", 1)  # It raises outside the run of a tool or a chain.
        seen.append((RunnableLambda(look).with_config(tags=["own"]).invoke(None), get_config().keys()))

    config = {"tags": ["a"], "metadata": {"team": "red"}, "configurable": {"user": "ann"}}
    tools, paths = twins(work)
    for each in tools:
        seen = []
        for node in (ToolNode([each]), ToolNode([each.model_copy(update={"handle_tool_error": True})])):
            await graph_of(node).ainvoke(asking({}), config, stream_mode=mode)
        direct, other = (re.sub(r"tools:[-\w]+", "", repr(each)) for each in seen)
        assert direct == other and "red" in direct
    assert paths == [False, True] * 2
