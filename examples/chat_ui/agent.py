"""The agent behind the page. One tool runs at once, and the other waits for approval."""

from datetime import date
from typing import Any

from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from aiograph.graph import START, MessagesState, StateGraph
from aiograph.graph.message import close_tool_calls
from aiograph.prebuilt import ToolNode, tools_condition
from aiograph.types import interrupt
from examples.model import model_name


@tool
def weekday(day: date) -> str:
    """The day of the week of a date."""
    return day.strftime("%A")


@tool
def save_note(text: str) -> str:
    """Add a line to the user's notes."""
    if interrupt(f"Add this line to notes.txt? {text}") is not True:
        return "The user declined."
    with open("notes.txt", "a", encoding="utf-8") as notes:
        print(text, file=notes)
    return "Saved."


model = ChatOpenAI(model=model_name()).bind_tools([weekday, save_note])


async def think(state: MessagesState) -> dict[str, Any]:
    # A new message may come in place of an approval. A model refuses a tool call that has no result.
    return {"messages": await model.ainvoke(close_tool_calls(state["messages"]))}


chat = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode([weekday, save_note]))
chat.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
