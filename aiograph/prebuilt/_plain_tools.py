"""Calling a tool's function directly, when LangChain would do nothing else that anybody could see.

On each call, LangChain inspects the tool's signature and sets up callbacks. That costs more than the rest of
an agent's step. `test_plain_tools.py` compares the two ways of calling.
"""

from __future__ import annotations

import inspect
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter, is_, itemgetter
from types import FunctionType, NoneType
from typing import Any

from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.messages.tool import ToolOutputMixin
from langchain_core.tools import BaseTool, StructuredTool
from pydantic import BaseModel

from aiograph._engine.perform import async_code, sync_code
from aiograph._engine.run import Task
from aiograph._langchain.context import enter_tool

_CALLED = ("invoke", "ainvoke", "run", "arun", "_run", "_arun")
_methods = attrgetter(*_CALLED)
_settings = itemgetter(
    *("name", "func", "coroutine", "args_schema", "response_format", "callbacks", "verbose"),
    *("handle_tool_error", "handle_validation_error"),
)
_RESERVED = {"args", "kwargs", "callbacks", "config", "run_manager", "self", "tool_call_id"}
"""LangChain gives parameters with these names a meaning of its own."""
_JSON = {int, float, bool, NoneType, dict}
_to_json = json.JSONEncoder(ensure_ascii=False).encode


class PlainTool:
    """A tool whose function takes exactly its schema's fields, and that has no options of its own."""

    def __init__(self, tool: StructuredTool) -> None:
        self._tool = tool
        self._was = *_settings(vars(tool)), *_methods(StructuredTool)
        schema: Any = tool.args_schema
        self._schema, self._names = schema, [*schema.model_fields]

    @staticmethod
    def of(tool: BaseTool) -> PlainTool | None:
        if type(tool) is not StructuredTool or not vars(tool).keys().isdisjoint(_CALLED):
            return None
        _, func, coroutine, schema, response_format, *options = _settings(vars(tool))
        functions = [each for each in (func, coroutine) if each is not None]
        is_plain = (
            response_format == "content"
            and not any(options)
            and all(map(_is_langchains_own, _methods(StructuredTool)))
            and _is_plain_schema(schema)
            and all(_parameters(each) == schema.model_fields.keys() for each in functions)
        )
        return PlainTool(tool) if is_plain and functions else None

    @property
    def is_unchanged(self) -> bool:
        """A program may change a tool at any time, and a test or a tracer may replace its methods."""
        fields = vars(self._tool)
        now = *_settings(fields), *_methods(StructuredTool)
        return all(map(is_, now, self._was)) and fields.keys().isdisjoint(_CALLED)

    def call(self, call: ToolCall, task: Task, in_thread: bool) -> Awaitable[Any]:
        """What the tool's `invoke` or `ainvoke` gives for `call`, which has an id and a `task` of its own."""
        enter_tool(task, is_async=not in_thread)
        return sync_code(self._call_sync, call) if in_thread else async_code(partial(self._call_async, call))

    def _call_sync(self, call: ToolCall) -> Any:
        assert self._tool.func is not None
        return self._answer(call, self._tool.func(**self._arguments(call)))

    async def _call_async(self, call: ToolCall) -> Any:
        assert self._tool.coroutine is not None
        return self._answer(call, await self._tool.coroutine(**self._arguments(call)))

    def _arguments(self, call: ToolCall) -> dict[str, Any]:
        if not self._names:
            return {}
        checked = self._schema.model_validate({**call["args"]})
        return {name: getattr(checked, name) for name in self._names}

    def _answer(self, call: ToolCall, result: Any) -> Any:
        name = self._tool.name
        if type(result) in _JSON or _is_table(result):
            with suppress(Exception):
                result = _to_json(result)
        if type(result) is str:
            return ToolMessage(result, artifact=None, tool_call_id=call["id"], name=name, status="success")
        if isinstance(result, ToolOutputMixin):
            return result
        # LangChain has rules for any other result. A tool that only returns it has them applied.
        echo = StructuredTool(name=name, args_schema={}, func=lambda: result)
        return echo.invoke({**call, "args": {}, "type": "tool_call"})


def _is_table(result: Any) -> bool:
    """Whether it is a list of dicts that are not content blocks."""
    return type(result) is list and bool(result) and type(result[0]) is dict and "type" not in result[0]


def _is_langchains_own(method: Callable[..., Any]) -> bool:
    is_function = type(method) is FunctionType and not hasattr(method, "__wrapped__")
    return is_function and method.__module__.startswith("langchain_core.")


def _is_plain_schema(schema: Any) -> bool:
    return (
        isinstance(schema, type)
        and issubclass(schema, BaseModel)
        and schema.model_config.get("extra") != "allow"
        and not (schema.model_computed_fields or schema.__pydantic_decorators__.model_serializers)
        and _RESERVED.isdisjoint(schema.model_fields)
        and not any(
            field.exclude or getattr(field, "exclude_if", None) for field in schema.model_fields.values()
        )
    )


def _parameters(fn: Callable[..., Any]) -> set[str] | None:
    """Their names, if each can be given by name and none asks for LangChain's config."""
    with suppress(TypeError, ValueError):
        found = inspect.signature(fn).parameters.values()
        if all(p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in found) and not any(
            "RunnableConfig" in str(p.annotation) for p in found
        ):
            return {p.name for p in found}
    return None
