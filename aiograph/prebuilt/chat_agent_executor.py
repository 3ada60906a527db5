"""An agent that calls a model and its tools in turn, until the model calls none."""

from collections.abc import Sequence
from dataclasses import make_dataclass
from itertools import takewhile
from typing import Annotated, Any, Literal, NotRequired

from typing_extensions import TypedDict

from aiograph.prebuilt.tool_node import ToolNode  # isort: skip  # First: it says what to install.

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from pydantic import BaseModel, create_model

from aiograph._hints import fields_of
from aiograph._marks import inline
from aiograph.checkpoint.base import BaseCheckpointSaver
from aiograph.constants import END, START
from aiograph.graph.message import add_messages
from aiograph.graph.state import CompiledStateGraph, StateGraph
from aiograph.managed import RemainingSteps
from aiograph.prebuilt._agent_model import AgentModel
from aiograph.prebuilt._routing import field_of
from aiograph.types import Send

__all__ = [
    "AgentState",
    "AgentStatePydantic",
    "AgentStateWithStructuredResponse",
    "AgentStateWithStructuredResponsePydantic",
    "create_react_agent",
]


class AgentState(TypedDict):
    """The agent's state. Subclass it to add keys."""

    messages: Annotated[Sequence[BaseMessage], add_messages]
    remaining_steps: NotRequired[RemainingSteps]


class AgentStateWithStructuredResponse(AgentState):
    """The state of an agent with a `response_format`."""

    structured_response: Any


class AgentStatePydantic(BaseModel):
    """`AgentState` as a Pydantic model."""

    messages: Annotated[Sequence[BaseMessage], add_messages]
    remaining_steps: RemainingSteps = 25


class AgentStateWithStructuredResponsePydantic(AgentStatePydantic):
    """`AgentStateWithStructuredResponse` as a Pydantic model."""

    structured_response: Any = None


def create_react_agent(
    model: Any,
    tools: Sequence[Any] | ToolNode,
    *,
    prompt: Any = None,
    response_format: Any = None,
    pre_model_hook: Any = None,
    post_model_hook: Any = None,
    state_schema: Any = None,
    context_schema: Any = None,
    checkpointer: BaseCheckpointSaver | bool | None = None,
    store: Any = None,
    interrupt_before: Sequence[str] | None = None,
    interrupt_after: Sequence[str] | None = None,
    debug: bool = False,
    version: Literal["v1", "v2"] = "v2",
    name: str | None = None,
) -> CompiledStateGraph[Any, Any, Any, Any]:
    """A compiled graph with the nodes `agent` and `tools`. The model never sees an unanswered tool call.

    Args:
        model: A LangChain chat model, `"provider:model"`, or a function of `(state, runtime)` that returns
            a model with its tools bound.
        tools: A `ToolNode`, or tools for one. A dict is a provider's own tool, which only the model gets.
        prompt: A system message or its text; or a function or `Runnable` from the state to the model's input.
        response_format: A schema, or `(instructions, schema)`. A last model call fills `structured_response`.
        pre_model_hook: A node before each model call. It may write `llm_input_messages`, which the model
            then sees in place of `messages`.
        post_model_hook: A node after each model call. Tool calls that it answers are not run.
        state_schema: A state with the keys of `AgentState`, and any others.
        version: With "v2" each tool call is a task of the graph; with "v1" one task makes them all.
        name: The name of the graph and of its AI messages.

    The other arguments are those of `StateGraph` and `compile`.
    """
    if version not in ("v1", "v2"):
        raise ValueError(f"version must be 'v1' or 'v2', not {version!r}.")
    structured = response_format is not None
    schema: Any = state_schema or (AgentStateWithStructuredResponse if structured else AgentState)
    needed = ["messages", "remaining_steps", *(["structured_response"] if structured else [])]
    if missing := [key for key in needed if key not in (fields_of(schema) or ())]:
        raise ValueError(
            f"Missing required key(s) {missing} in state_schema. Add them, or subclass AgentState."
        )
    provided = [] if isinstance(tools, ToolNode) else [tool for tool in tools if isinstance(tool, dict)]
    tool_node = (
        tools if isinstance(tools, ToolNode) else ToolNode([t for t in tools if not isinstance(t, dict)])
    )
    agent = AgentModel(model, [*tool_node.tools_by_name.values(), *provided], prompt, response_format, name)

    first = "agent" if pre_model_hook is None else "pre_model_hook"
    decider = "agent" if post_model_hook is None else "post_model_hook"
    last = "generate_structured_response" if structured else END

    @inline
    def should_continue(state: Any) -> Any:
        messages = field_of(state, "messages")
        answers = _trailing_answers(messages)
        asker = messages[-1 - len(answers)] if len(messages) > len(answers) else None
        if answers and post_model_hook is None:
            return last  # The reply reused a message's id, and so took that one's place.
        answered = {answer.tool_call_id for answer in answers}
        calls = asker.tool_calls if isinstance(asker, AIMessage) else []
        if pending := [call for call in calls if call["id"] not in answered]:
            if version == "v1" and not answers:
                return "tools"
            return [Send("tools", [{**call, "type": "tool_call"}]) for call in pending]
        return first if answers else last

    @inline
    def after_tools(state: Any) -> str:
        messages = field_of(state, "messages")
        answers = _trailing_answers(messages)
        # A task sees only its own answer, so its siblings are known by their calls.
        calls = getattr(messages[-1 - len(answers)], "tool_calls", ()) if len(messages) > len(answers) else ()
        names = {answer.name for answer in answers} | {call["name"] for call in calls}
        return first if agent.direct.isdisjoint(names) else END

    graph: Any = StateGraph(schema, context_schema)
    graph.add_node(
        "agent", agent.reply, input_schema=schema if first == "agent" else _with_model_input(schema)
    )
    if tool_node.tools_by_name:
        graph.add_node("tools", tool_node)
        again = [] if post_model_hook is None else [first]
        graph.add_conditional_edges(decider, should_continue, ["tools", *again, last])
        if agent.direct:
            graph.add_conditional_edges("tools", after_tools, [first, END])
        else:
            graph.add_edge("tools", first)
    else:
        graph.add_edge(decider, last)
    if pre_model_hook is not None:
        graph.add_node(first, pre_model_hook).add_edge(first, "agent")
    if post_model_hook is not None:
        graph.add_node(decider, post_model_hook).add_edge("agent", decider)
    if structured:
        graph.add_node(last, agent.structure).add_edge(last, END)
    compiled: CompiledStateGraph[Any, Any, Any, Any] = graph.add_edge(START, first).compile(
        checkpointer=checkpointer,
        store=store,
        interrupt_before=interrupt_before,
        interrupt_after=interrupt_after,
        debug=debug,
        name=name,
    )
    return compiled


def _trailing_answers(messages: Sequence[Any]) -> list[Any]:
    return list(takewhile(lambda message: isinstance(message, ToolMessage), reversed(messages)))


def _with_model_input(schema: Any) -> Any:
    """`schema` with the private key through which the hook hands messages to the model."""
    if issubclass(schema, BaseModel):
        return create_model("ModelInput", __base__=schema, llm_input_messages=(Any, None))
    if issubclass(schema, dict):

        class ModelInput(schema):  # type: ignore[misc]
            llm_input_messages: Any

        return ModelInput
    return make_dataclass("ModelInput", [("llm_input_messages", Any, None)], bases=(schema,))
