"""The model side of the prebuilt agent: choosing the model, prompting it and reading its reply."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

from langchain_core.messages import AIMessage, SystemMessage
from langchain_core.runnables import Runnable, RunnableBinding, RunnableSequence

from aiograph._engine.perform import async_code, sync_code
from aiograph._engine.runnables import call_runnable
from aiograph._marks import for_both_drivers
from aiograph.graph.message import close_tool_calls
from aiograph.prebuilt._routing import field_of

_OUT_OF_STEPS = "Sorry, need more steps to process this request."


async def _call(fn: Any, *args: Any, **kwargs: Any) -> Any:
    if inspect.iscoroutinefunction(fn):
        return await async_code(lambda: fn(*args, **kwargs))
    result = await sync_code(lambda: fn(*args, **kwargs))
    return await async_code(lambda: result) if inspect.isawaitable(result) else result


def _model_step(model: Any) -> Any:
    """The model itself, out of a chain that holds one."""
    steps = model.steps if isinstance(model, RunnableSequence) else ()
    return next((step for step in steps if hasattr(step, "bind_tools")), model)


def lacks_tools(model: Any, tools: Sequence[Any]) -> bool:
    """Whether no tools are bound to the model. It raises if other tools are."""
    step = _model_step(model)
    bound = step.kwargs.get("tools") if isinstance(step, RunnableBinding) else None
    if bound is not None:
        names = {field_of(field_of(tool, "function", tool), "name") for tool in bound}
        missing = [tool.name for tool in tools if not isinstance(tool, dict) and tool.name not in names]
        if len(bound) != len(tools) or (missing and None not in names):
            raise ValueError(
                f"The model has {len(bound)} tools and the agent {len(tools)}; not bound: {missing}. "
                "Bind the same tools, or pass the model without any."
            )
    return bound is None


def _with_tools(model: Any, tools: Sequence[Any]) -> Any:
    if not lacks_tools(model, tools) or not tools:
        return model
    step = _model_step(model)
    if step is model:
        return model.bind_tools(tools)
    return RunnableSequence(*(each.bind_tools(tools) if each is step else each for each in model.steps))


class AgentModel:
    """Its methods are the agent's nodes."""

    def __init__(
        self, model: Any, tools: Sequence[Any], prompt: Any, response_format: Any, name: str | None
    ) -> None:
        if isinstance(model, str):
            try:
                from langchain.chat_models import init_chat_model
            except ModuleNotFoundError:
                raise ImportError(
                    f"model={model!r} needs langchain. Install it, or pass a chat model."
                ) from None
            model = init_chat_model(model)
        self._is_chosen_late = callable(model) and not isinstance(model, Runnable)
        self._model = model if self._is_chosen_late else _with_tools(model, tools)
        self._prompt = SystemMessage(prompt) if isinstance(prompt, str) else prompt
        if not (prompt is None or callable(prompt) or isinstance(self._prompt, SystemMessage | Runnable)):
            raise ValueError(
                f"prompt must be a string, a SystemMessage, a function or a Runnable, not {prompt!r}."
            )
        self._prompt_wants = set(inspect.signature(prompt).parameters) if callable(prompt) else set()
        self._response_format = response_format
        self._name = name
        self.direct = {tool.name for tool in tools if getattr(tool, "return_direct", False)}
        """The tools whose result ends the run."""

    async def _choose(self, state: Any, runtime: Any) -> Any:
        return await _call(self._model, state, runtime) if self._is_chosen_late else self._model

    @for_both_drivers
    async def reply(self, state: Any, config: Any, runtime: Any) -> dict[str, Any]:
        messages = field_of(state, "llm_input_messages") or field_of(state, "messages")
        if messages is None:
            raise ValueError("The agent's input has no messages. Call it with {'messages': [...]}.")
        request = await self._request(state, close_tool_calls(messages), config, runtime)
        response = await call_runnable(await self._choose(state, runtime), request)
        if id(response) in map(id, messages):  # It is part of the state.
            response = response.model_copy()
        response.name = self._name or response.name
        remaining, calls = field_of(state, "remaining_steps"), getattr(response, "tool_calls", ())
        needed = 1 if all(call["name"] in self.direct for call in calls) else 2
        if calls and remaining is not None and remaining < needed:
            response = AIMessage(_OUT_OF_STEPS, id=response.id)
        return {"messages": [response]}

    async def _request(self, state: Any, messages: list[Any], config: Any, runtime: Any) -> Any:
        prompt = self._prompt
        if prompt is None:
            return messages
        if isinstance(prompt, SystemMessage):
            return [prompt, *messages]
        if isinstance(state, Mapping):
            state = {**state, "messages": messages}
        else:
            object.__setattr__(state := copy(state), "messages", messages)
        if isinstance(prompt, Runnable):
            return await call_runnable(prompt, state)
        offered = {
            "config": config,
            "runtime": runtime,
            "store": runtime.store,
            "writer": runtime.stream_writer,
        }
        made = await _call(prompt, state, **{k: v for k, v in offered.items() if k in self._prompt_wants})
        return await call_runnable(made, state) if isinstance(made, Runnable) else made

    @for_both_drivers
    async def structure(self, state: Any, runtime: Any) -> dict[str, Any]:
        messages, schema = close_tool_calls(field_of(state, "messages")), self._response_format
        if isinstance(schema, tuple):
            instructions, schema = schema
            messages = [SystemMessage(instructions), *messages]
        model: Any = _model_step(await self._choose(state, runtime))
        model = getattr(model, "bound", model)  # Without its tools.
        return {"structured_response": await call_runnable(model.with_structured_output(schema), messages)}
