"""Which of a tool's errors go back to the model, and in what words."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from langchain_core.tools import ToolException


class ToolInvocationError(ToolException):
    """The model's arguments do not fit the tool's schema."""

    def __init__(
        self,
        tool_name: str,
        source: Any,
        tool_kwargs: dict[str, Any],
        filtered_errors: Sequence[Any] | None = None,
    ) -> None:
        problems = source.errors() if filtered_errors is None else filtered_errors
        lines = "\n".join(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in problems)
        self.message = (
            f"Error invoking tool {tool_name!r} with kwargs {tool_kwargs} with error:\n {lines}\n"
            " Please fix the error and try again."
        )
        super().__init__(self.message)
        self.tool_name = tool_name
        self.source = source
        self.tool_kwargs = tool_kwargs
        self.filtered_errors = filtered_errors


def bad_arguments_only(error: ToolInvocationError) -> str:
    """The default: the model can correct its arguments, and any other error is the program's."""
    return error.message


def _describe(error: Exception) -> str:
    return f"Error: {error!r}\n Please fix your mistakes."


def _is_error(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Exception)


def error_policy(given: Any) -> tuple[tuple[type[Exception], ...], Callable[[Any], Any]]:
    """The errors that `handle_tool_errors` catches, and the function that words them."""
    if isinstance(given, bool) or given is None:
        return (Exception,) if given else (), _describe
    if isinstance(given, str):
        return (Exception,), lambda _: given
    if _is_error(given):
        return (given,), _describe
    if isinstance(given, tuple | list) and all(map(_is_error, given)):
        return tuple(given), _describe
    if not callable(given):
        raise ValueError(
            f"handle_tool_errors takes a bool, a message, exception classes or a function, not {given!r}."
        )
    hint: Any = Exception
    with suppress(TypeError, ValueError, StopIteration):  # It has no signature to read.
        hint = get_type_hints(given).get(next(iter(inspect.signature(given).parameters)), Exception)
    if hint in (Any, BaseException):
        hint = Exception
    kinds = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    if not all(map(_is_error, kinds)):
        raise ValueError(
            f"The first parameter of the handle_tool_errors function is annotated {hint!r}. "
            "Annotate it with the exception classes that it handles."
        )
    return kinds, given
