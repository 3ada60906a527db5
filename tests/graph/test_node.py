import threading

import pytest
from langchain_core.messages import AIMessage

from aiograph import Command, InMemorySaver
from aiograph.graph import MessagesState
from aiograph.prebuilt import ToolNode
from tests.support import Counted, line, other_tasks


def test_a_node_is_called_by_itself_with_what_it_asks_for():
    def node(state, config, runtime):
        seen = (state["value"], config["configurable"]["user"], runtime.context, threading.get_ident())
        return Command(update={"value": seen}, goto="after")

    saver = InMemorySaver()
    found = line("before", ("n", node), "after").compile(saver).nodes["n"]
    result = found.invoke({"value": 1}, {"configurable": {"user": "ann"}}, context="shop")
    assert result == Command(update={"value": (1, "ann", "shop", threading.get_ident())}, goto="after")
    assert (found.action, saver.list_threads()) == (node, [])


async def test_subgraphs_tools_and_failures():
    def double(number: int) -> int:
        """Double it."""
        return 2 * number

    nodes = line(("child", line("a", "b").compile()), ("bad", Counted("bad", 1))).compile().nodes
    assert await nodes["child"].ainvoke({}) == nodes["child"].invoke({}) == {"log": ["a", "b"]}
    with pytest.raises(ConnectionError):
        await nodes["bad"].ainvoke({})
    tools = line(("tools", ToolNode([double])), schema=MessagesState).compile().nodes["tools"]
    state = {"messages": [AIMessage("", tool_calls=[{"name": "double", "args": {"number": 2}, "id": "1"}])]}
    for result in (tools.invoke(state), await tools.ainvoke(state)):
        assert result["messages"][0].content == "4"
    assert not other_tasks()
