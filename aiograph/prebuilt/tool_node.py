"""The node that runs a model's tool calls."""

# ruff: noqa: E402

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any, Self, TypeAlias

from typing_extensions import TypedDict

from aiograph._lazy import import_extra

import_extra("langchain_core", "langchain")

from langchain_core.messages import AIMessage, ToolCall, ToolMessage, convert_to_messages
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langchain_core.tools import tool as make_tool
from langchain_core.tools.base import get_all_basemodel_annotations
from pydantic import ValidationError

from aiograph import _context, _foreign
from aiograph._engine.calls import Call, gather_calls
from aiograph._engine.perform import async_code, sync_code
from aiograph._engine.run import Task
from aiograph._engine.runnables import OwnRunnable, call_runnable
from aiograph._langchain.context import is_ambient
from aiograph._marks import FINISH, finishes_on_cancel
from aiograph._waits import in_sync_call, run_blocking, run_sync, running_loop
from aiograph.constants import TAG_NOSTREAM
from aiograph.errors import GraphBubbleUp, is_invalid_resume
from aiograph.prebuilt._injection import (
    InjectedState,
    InjectedStore,
    Injections,
    ToolRuntime,
    announce,
    hushed,
)
from aiograph.prebuilt._plain_tools import PlainTool
from aiograph.prebuilt._routing import field_of, messages_of, tools_condition
from aiograph.prebuilt._tool_errors import ToolInvocationError, bad_arguments_only, error_policy
from aiograph.prebuilt._tool_results import as_commands, check_answered, check_no_conflict, combine, normalise
from aiograph.runtime import Runtime

__all__ = [
    "AsyncToolCallWrapper",
    "InjectedState",
    "InjectedStore",
    "ToolCallRequest",
    "ToolCallWithContext",
    "ToolCallWrapper",
    "ToolInvocationError",
    "ToolNode",
    "ToolRuntime",
    "tools_condition",
]


@dataclass
class ToolCallRequest:
    """One call, as a `wrap_tool_call` function sees it. `tool` is None if the node has none of that name."""

    tool_call: ToolCall
    tool: BaseTool | None
    state: Any
    runtime: ToolRuntime

    def override(self, **overrides: Any) -> Self:
        """A copy with some fields changed."""
        return replace(self, **overrides)


ToolCallWithContext = TypedDict("ToolCallWithContext", {"tool_call": ToolCall, "__type": str, "state": Any})
ToolCallWithContext.__doc__ = (
    'A `Send` argument: one call and its state. `__type` is "tool_call_with_context".'
)

ToolCallWrapper: TypeAlias = Callable[[ToolCallRequest, Callable[[ToolCallRequest], Any]], Any]
AsyncToolCallWrapper: TypeAlias = Callable[
    [ToolCallRequest, Callable[[ToolCallRequest], Awaitable[Any]]], Awaitable[Any]
]


_LANGGRAPH_INTERNALS = (
    *("_func", "_afunc", "_run_one", "_arun_one", "_execute_tool_sync", "_execute_tool_async"),
    *("_parse_input", "_validate_tool_call", "_inject_tool_args", "_combine_tool_outputs"),
)


class ToolNode(Runnable[Any, Any], OwnRunnable):
    """Runs the tool calls of the last AI message concurrently, and writes their results in order.

    Each call is a task of its own: it has its own questions and idempotency key, and once it has finished
    it does not run again when another call pauses or fails.

    Args:
        tools: LangChain tools, or functions with a docstring and type hints.
        name: The node's name, where `add_node` is not given one.
        tags: Tags for the tools' callbacks.
        handle_tool_errors: Which errors go back to the model instead of failing the run: True for all, False
            for none, exception classes, a message for all, or a function that words the errors that its
            first parameter is annotated with. By default, only arguments that do not fit the tool.
        messages_key: The state's key for the conversation.
        wrap_tool_call: Called as `wrap(request, execute)` in place of each call.
        awrap_tool_call: Its async twin. Given both, the sync calls use the first and the async calls this.

    Example:
        def add(a: int, b: int) -> int:
            "Add two numbers."
            return a + b

        builder.add_node(ToolNode([add])).add_conditional_edges("draft", tools_condition)
    """

    name: str

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for method in _LANGGRAPH_INTERNALS:
            if hasattr(cls, method):
                raise TypeError(
                    f"{cls.__name__} overrides {method}, which aiograph's ToolNode never calls. Pass "
                    "wrap_tool_call= to act on each call, or override invoke or ainvoke."
                )

    def __init__(
        self,
        tools: Sequence[BaseTool | Callable[..., Any]],
        *,
        name: str = "tools",
        tags: list[str] | None = None,
        handle_tool_errors: Any = bad_arguments_only,
        messages_key: str = "messages",
        wrap_tool_call: ToolCallWrapper | None = None,
        awrap_tool_call: AsyncToolCallWrapper | None = None,
    ) -> None:
        self.name = name
        self.tags = tags
        converted = [each if isinstance(each, BaseTool) else make_tool(each) for each in tools]
        self.tools_by_name: dict[str, BaseTool] = {tool.name: tool for tool in converted}
        self._injections = {id(tool): (tool, Injections(tool)) for tool in converted}
        self._plain = {
            id(tool): plain
            for tool, injections in self._injections.values()
            if not injections.names and (plain := PlainTool.of(tool))
        }
        self._caught, self._word = error_policy(handle_tool_errors)
        # langgraph-supervisor reads these two to copy a node.
        self._handle_tool_errors, self._messages_key = handle_tool_errors, messages_key
        self._wrap = wrap_tool_call
        self._awrap = awrap_tool_call

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        """Run the tool calls concurrently. A graph calls this when the node is due.

        Args:
            input: A state with messages, a list of messages, or a list of tool calls.
            config: The config for the tools.
            **kwargs: Outside a graph, `runtime=` gives the tools a `Runtime`.

        Returns:
            A `ToolMessage` for each call, as `{"messages": [...]}`, or as a list for a list of messages. If a
            tool returns a `Command`, the result is a list of commands and updates.

        Raises:
            ValueError: The input has no AI message.
            Exception: A tool's own error, unless `handle_tool_errors` sends it to the model.

        Example:
            call = {"type": "tool_call", "id": "1", "name": "add", "args": {"a": 1, "b": 2}}
            update = ToolNode([add]).invoke([call])
            assert update["messages"][0].content == "3"
        """
        if self._overrides("ainvoke", but_not="invoke"):
            return run_sync(self.ainvoke(input, config, **kwargs))
        return run_blocking(self._run(input, config, True, **kwargs))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        """Run the tool calls concurrently. A graph calls this when the node is due.

        Args:
            input: A state with messages, a list of messages, or a list of tool calls.
            config: The config for the tools.
            **kwargs: Outside a graph, `runtime=` gives the tools a `Runtime`.

        Returns:
            A `ToolMessage` for each call, as `{"messages": [...]}`, or as a list for a list of messages. If a
            tool returns a `Command`, the result is a list of commands and updates.

        Raises:
            ValueError: The input has no AI message.
            Exception: A tool's own error, unless `handle_tool_errors` sends it to the model.

        Example:
            call = {"type": "tool_call", "id": "1", "name": "add", "args": {"a": 1, "b": 2}}
            update = await ToolNode([add]).ainvoke([call])
            assert update["messages"][0].content == "3"
        """
        if self._overrides("invoke", but_not="ainvoke"):
            return await sync_code(partial(self.invoke, input, config, **kwargs))
        return await self._run(input, config, in_sync_call(), **kwargs)

    def _as_node(self, input: Any, task: Task) -> Awaitable[Any]:
        if self._is_unobserved(task) and not in_sync_call():
            return self._run(input, None, False, _ends_with_its_calls(task))
        return call_runnable(self, input, task.config)

    def _is_unobserved(self, task: Task) -> bool:
        """Whether it is this task's node, with none of the program's code between the run and the tools."""
        return (
            task.node.body.source is self
            and task.run.tracer is None
            and not (self.tags or self._wrap or self._awrap)
            and _twins(type(self)) == _OWN_TWINS
            and vars(self).keys().isdisjoint(_TWINS)
            and isinstance(task.run.config.get("callbacks", []), list)
            and is_ambient()
        )

    def _overrides(self, method: str, *, but_not: str) -> bool:
        """A subclass that overrides only one of the twins is obeyed under both kinds of call."""
        cls = type(self)
        return getattr(cls, method) is not getattr(ToolNode, method) and getattr(cls, but_not) is getattr(
            ToolNode, but_not
        )

    async def _run(
        self,
        input: Any,
        config: RunnableConfig | None,
        sync: bool,
        ends: bool = False,
        /,
        *,
        runtime: Runtime[Any] | None = None,
    ) -> Any:
        """`ends` says that nothing comes between the calls and the end of its task."""
        calls, state, key = self._parse(input)
        results = await gather_calls(
            [
                Call(
                    key=call["id"] or "",
                    name=call["name"],
                    fn=partial(self._answer, call, state, config, runtime, sync),
                    content=call["args"],
                    finish_on_cancel=_must_finish(self.tools_by_name.get(call["name"])),
                    is_whole_task=ends and len(calls) == 1,
                )
                for call in calls
            ],
            partial(as_commands, self._messages_key),
        )
        check_no_conflict(calls, results)
        return combine([part for parts in results for part in parts], key)

    def _parse(self, input: Any) -> tuple[list[Any], Any, str | None]:
        """The calls, the state that they see, and the key of the update."""
        if isinstance(input, Mapping) and input.get("__type") == "tool_call_with_context":
            return [input["tool_call"]], input["state"], self._messages_key
        listed = [input] if isinstance(input, Mapping) and "args" in input else input
        if isinstance(listed, list) and listed and field_of(listed[-1], "type") == "tool_call":
            scope = _context.current.get()
            return listed, {} if scope is None else scope.read_state(), self._messages_key
        for message in reversed(messages_of(input, self._messages_key)):
            if isinstance(message, Mapping):
                [message] = convert_to_messages([dict(message)])
            if isinstance(message, AIMessage):
                return message.tool_calls, input, None if isinstance(input, list) else self._messages_key
        raise ValueError("No AIMessage found in input. Route to a ToolNode after a model has called tools.")

    async def _answer(self, call: ToolCall, state: Any, given: Any, runtime: Any, sync: bool) -> list[Any]:
        tool, scope = self.tools_by_name.get(call["name"]), _context.current.get()
        plain = self._plain.get(id(tool)) if call["id"] else None
        is_direct = isinstance(scope, Task) and scope.owner is not None and self._is_unobserved(scope.owner)
        if is_direct and tool is not None and plain is not None and plain.is_unchanged:
            assert isinstance(scope, Task)
            work = partial(plain.call, call, scope, _runs_in_thread(tool, sync))
            tags = scope.run.config.get("tags", ())
            return normalise(await self._call(tool, self._injections_of(tool), call, work, tags))
        config: Any = ensure_config(given)
        config["tags"] += self.tags or ()
        if scope is not None:  # A graph that the tool invokes belongs to this call.
            own = scope.config["configurable"]
            config["configurable"].update((k, v) for k, v in own.items() if k.startswith("__aiograph"))
        is_wrapped = self._wrap is not None or self._awrap is not None
        if tool is not None and not is_wrapped and not (injections := self._injections_of(tool)).names:
            return normalise(await self._invoke(tool, injections, call, {**call["args"]}, config, sync))
        runtime = runtime or (
            scope.runtime if scope else config["configurable"].get("__pregel_runtime") or Runtime()
        )
        tool_runtime = ToolRuntime(
            state,
            runtime.context,
            config,
            runtime.stream_writer,
            call["id"],
            runtime.store,
            list(self.tools_by_name.values()),
            runtime.execution_info,
            runtime.server_info,
        )
        request = ToolCallRequest(call, tool, state, tool_runtime)
        execute = partial(self._execute, sync=sync)
        if not is_wrapped:
            return normalise(await execute(request))
        try:
            if self._awrap is not None and not (sync and self._wrap):
                result = await async_code(partial(self._awrap, request, execute))
            else:
                result = await self._wrapped_in_thread(request, sync)
        except self._caught as error:
            result = self._report(call, error)
        return normalise(result)

    async def _wrapped_in_thread(self, request: ToolCallRequest, sync: bool) -> Any:
        loop = running_loop()
        running: list[Any] = []

        def execute(request: ToolCallRequest) -> Any:
            tool = request.tool
            if tool is None or _runs_in_thread(tool, sync) or not isinstance(loop, asyncio.AbstractEventLoop):
                return run_blocking(self._execute(request, sync))
            # On the run's loop, to which an async tool's clients may belong.
            if isinstance(task := _context.current.get(), Task):
                task.attempt.runnables = [tool]
            running.append(future := asyncio.run_coroutine_threadsafe(self._execute(request, sync), loop))
            return future.result()

        assert self._wrap is not None
        try:
            return await sync_code(self._wrap, request, execute)
        finally:
            for future in running:
                future.cancel()

    async def _execute(self, request: ToolCallRequest, sync: bool) -> Any:
        call, tool = request.tool_call, request.tool
        if tool is None:
            known = ", ".join(self.tools_by_name)
            return _failure(call, f"Error: {call['name']} is not a valid tool, try one of [{known}].")
        injections, runtime = self._injections_of(tool), request.runtime
        if request.state is not runtime.state:
            runtime = replace(runtime, state=request.state)
        args = injections.apply(call["args"], runtime)
        return await self._invoke(tool, injections, call, args, runtime.config, sync)

    def _injections_of(self, tool: BaseTool) -> Injections:
        return self._injections[id(tool)][1] if id(tool) in self._injections else Injections(tool)

    def _invoke(
        self,
        tool: BaseTool,
        injections: Injections,
        call: ToolCall,
        args: dict[str, Any],
        config: Any,
        sync: bool,
    ) -> Awaitable[Any]:
        """Call the tool through LangChain."""
        complete = {**call, "args": args, "type": "tool_call"}
        if _runs_in_thread(tool, sync):
            work = partial(sync_code, tool.invoke, complete, config)
        else:
            work = partial(async_code, partial(tool.ainvoke, complete, config), [tool])
        tags = *config.get("tags", ()), *getattr(config.get("callbacks"), "inheritable_tags", ())
        return self._call(tool, injections, call, work, tags)

    async def _call(
        self,
        tool: BaseTool,
        injections: Injections,
        call: ToolCall,
        work: Callable[[], Awaitable[Any]],
        tags: Sequence[str],
    ) -> Any:
        asked = {name: value for name, value in call["args"].items() if name not in injections.names}
        hushed.set(TAG_NOSTREAM in tags or TAG_NOSTREAM in (tool.tags or ()))
        announce("tool-started", call["id"], tool_name=tool.name, input=asked)
        try:
            try:
                result = await work()
            except ValidationError as error:
                problems = [p for p in error.errors() if not (p["loc"] and p["loc"][0] in injections.names)]
                if problems and not is_invalid_resume(error):
                    raise ToolInvocationError(tool.name, error, asked, problems) from error
                error.add_note(f"The model did not supply this value to the tool {tool.name!r}.")
                if "langgraph." in repr(get_all_basemodel_annotations(tool.get_input_schema())):
                    error.add_note(f"The tool is annotated with a class of LangGraph's. {_foreign.FIX}")
                raise
            parts = check_answered(normalise(result), call, self._messages_key)
        except GraphBubbleUp:
            raise
        except Exception as error:
            announce("tool-error", call["id"], message=str(error))
            if not isinstance(error, self._caught):
                raise
            return self._report(call, error)
        result = parts if isinstance(result, list) else parts[0]
        announce("tool-finished", call["id"], output=result)
        return result

    def _report(self, call: ToolCall, error: Exception) -> ToolMessage:
        """Word a caught error for the model. Control flow and a wrong import are not for it to correct."""
        _foreign.explain(error)
        wrong_import = any(_foreign.FIX in note for note in getattr(error, "__notes__", ()))
        if isinstance(error, GraphBubbleUp) or is_invalid_resume(error) or wrong_import:
            raise error
        return _failure(call, self._word(error))


_TWINS = "invoke", "ainvoke"
_twins = attrgetter(*_TWINS)
_OWN_TWINS = _twins(ToolNode)


def _ends_with_its_calls(task: Task) -> bool:
    """Whether its result is stored at once, before any code of the program's could change a call's."""
    node, run = task.node, task.run
    if node.routers or node.body.has_policies or (run.stream is not None and run.stream.wants("tools", run)):
        return False
    return run.plan.schema.is_dict and not run.plan.schema.with_own_reducer


def _failure(call: ToolCall, content: Any) -> ToolMessage:
    return ToolMessage(content, name=call["name"], tool_call_id=call["id"], status="error")


def _must_finish(tool: BaseTool | None) -> bool:
    if type(tool) is StructuredTool:  # Asking a Pydantic model for a missing attribute is slow.
        return FINISH in vars(tool) or finishes_on_cancel(tool.func) or finishes_on_cancel(tool.coroutine)
    return any(map(finishes_on_cancel, (tool, getattr(tool, "func", None), getattr(tool, "coroutine", None))))


def _runs_in_thread(tool: BaseTool, sync: bool) -> bool:
    """Left to itself, LangChain would run a sync tool in the loop's small default pool."""
    if isinstance(tool, (StructuredTool, Tool)):
        return tool.func is not None and (sync or tool.coroutine is None)
    return type(tool)._arun is BaseTool._arun and type(tool).ainvoke is BaseTool.ainvoke
