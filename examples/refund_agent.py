"""A hand-built support agent whose refunds wait for approval.

python -m examples.refund_agent [--db support.db] [--thread NAME]
"""

from typing import Any

from langchain_core.messages import SystemMessage, ToolMessage
from langchain_openai import ChatOpenAI

from aiograph.graph import END, START, MessagesState, StateGraph
from aiograph.graph.message import close_tool_calls
from aiograph.prebuilt import ToolNode
from aiograph.types import Send, interrupt
from examples.model import model_name
from examples.refunds import PROMPT, Payments, converse, refund


def with_approval(request: Any, execute: Any) -> Any:
    call = request.tool_call
    if interrupt({"name": call["name"], "args": call["args"]}):
        return execute(request)
    return ToolMessage("The refund was declined.", tool_call_id=call["id"], status="error")


async def one_task_a_call(state: MessagesState) -> list[Send] | str:
    """A refund that was paid then stays in the conversation, even if the user abandons the others."""
    return [Send("tools", [call]) for call in state["messages"][-1].tool_calls] or END


def build(saver: Any) -> Any:
    model = ChatOpenAI(model=model_name()).bind_tools([refund])

    def think(state: MessagesState) -> dict[str, Any]:
        return {"messages": model.invoke([SystemMessage(PROMPT), *close_tool_calls(state["messages"])])}

    builder = StateGraph(MessagesState, Payments).add_node(think).add_edge(START, "think")
    builder.add_node("tools", ToolNode([refund], wrap_tool_call=with_approval)).add_edge("tools", "think")
    return builder.add_conditional_edges("think", one_task_a_call).compile(saver, name="support")


def answer(_question: Any, approved: bool) -> bool:
    return approved


if __name__ == "__main__":
    converse(build, answer)
