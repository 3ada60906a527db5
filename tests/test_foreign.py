"""Objects of the real LangGraph that reach aiograph work, or are refused with the fix."""

from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langgraph.channels import EphemeralValue

from aiograph import START, StateGraph
from aiograph.prebuilt import ToolNode
from tests.comparison.programs import chain
from tests.engines import OURS, THEIRS
from tests.support import add, line, thread

T = thread()
FIX = r"aiograph\.compat\.install\(\)"


def test_commands_sends_and_overwrites_work(saver):
    command = THEIRS.Command(update={"log": THEIRS.Overwrite(["a"])}, goto=[THEIRS.Send("ask", "sent?")])
    builder = add(
        line(("a", lambda _: command)), [("ask", lambda text: {"log": [OURS.interrupt(text)]}), "z"]
    )
    graph = builder.add_conditional_edges("ask", lambda _: THEIRS.Send("z", {})).compile(saver)
    assert graph.invoke({"log": ["gone"]}, T)["__interrupt__"][0].value == "sent?"
    assert graph.invoke(THEIRS.Command(resume="yes"), T) == {"log": ["a", "yes", "z"]}


class WithChannel(TypedDict):
    key: Annotated[int, EphemeralValue]


def injected(state: Annotated[dict, THEIRS.InjectedState]) -> str:
    """Look at the state."""
    return str(len(state["messages"]))


def with_runtime(runtime: THEIRS.ToolRuntime) -> str:
    """Look at the runtime."""
    return str(len(runtime.state["messages"]))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: line(("child", chain(THEIRS, "a").compile())),
        lambda: line(("tools", THEIRS.ToolNode([]))),
        lambda: line("a", retry_policy=THEIRS.RetryPolicy()),
        lambda: line("a", schema=WithChannel).compile(),
        lambda: line(("a", lambda _: THEIRS.interrupt("?"))).compile(OURS.InMemorySaver()).invoke({}, T),
        lambda: line(("a", lambda _: THEIRS.get_stream_writer()(1))).compile().invoke({}),
    ],
)
def test_the_rest_is_refused(mistake):
    with pytest.raises(Exception, match=FIX):
        mistake()


@pytest.mark.parametrize("tool", [injected, with_runtime])
def test_injected_arguments_are_not_dropped(tool):
    def run():
        call = AIMessage("", tool_calls=[{"name": tool.__name__, "args": {}, "id": "1"}])
        graph = StateGraph(OURS.MessagesState).add_node(ToolNode([tool])).add_edge(START, "tools").compile()
        return graph.invoke({"messages": [call]})["messages"][-1].content

    assert run() == "1"
