"""The agent that every engine runs. A turn is a question, a tool call, the tool's result and an answer."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool

from benchmarks.catalog import TURNS
from benchmarks.setting import Job, Setting, many

Turn = Callable[[int, list[BaseMessage]], Awaitable[Sequence[BaseMessage]]]
"""Adds messages to the conversation with this number, answers the last, and returns them all."""


@tool
async def double(number: int) -> int:
    """Double a number."""
    return 2 * number


def reply(messages: Sequence[BaseMessage]) -> AIMessage:
    text = str(messages[-1].content)
    if messages[-1].type == "tool":
        return AIMessage(text)
    return AIMessage("", tool_calls=[{"name": "double", "args": {"number": int(text)}, "id": f"call{text}"}])


class ScriptedModel(BaseChatModel):
    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Any, **_: Any) -> Any:
        return self

    def _generate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=reply(messages))])

    async def _agenerate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        return self._generate(messages)


async def _talk(turn: Turn, conversation: int, questions: range) -> tuple[int, Any]:
    for question in questions:
        messages = await turn(conversation, [HumanMessage(str(question))])
    return len(messages), messages[-1].content


def many_chats(setting: Setting, turn: Turn) -> Job:
    return lambda: many(setting.size, lambda number: _talk(turn, number, range(TURNS)))


def one_chat(setting: Setting, turn: Turn) -> Job:
    return lambda: _talk(turn, 0, range(setting.size))


async def later_turns(setting: Setting, turn: Turn) -> Job:
    """The turns that follow `size` messages. Those are given in one call, which is not measured."""
    earlier = setting.size // 4
    history: list[BaseMessage] = []
    for question in range(earlier):
        history += [asked := HumanMessage(str(question)), reply([asked])]
        history += [result := ToolMessage(str(2 * question), tool_call_id=f"call{question}"), reply([result])]
    if history:
        await turn(0, history[:-3])
    return lambda: _talk(turn, 0, range(earlier, earlier + TURNS))
