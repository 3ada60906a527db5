"""Exceptions that pass from one process to another. As with state, nothing stored is imported or called."""

from __future__ import annotations

import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from aiograph.checkpoint._codec import classes
from aiograph.checkpoint._codec.decode import loads
from aiograph.checkpoint._codec.encode import dumps
from aiograph.errors import GraphBubbleUp, StorageError, UnstorableValueError


class RemoteError(Exception):
    """Work on another process failed with an exception that cannot be rebuilt here, or was given up."""

    __module__ = "aiograph.temporal"


class RunCancelledError(Exception):
    """Somebody else cancelled the run that this call waited for. Its finished steps are kept."""

    __module__ = "aiograph.temporal"


class _Traceback(Exception):
    """The cause of a rebuilt exception, which shows where the original was raised."""


@dataclass(frozen=True, slots=True)
class Failure:
    """Parts are encoded one by one, so that a class which one side lacks costs only that part."""

    kind: str
    text: str
    args: bytes | None
    attributes: dict[str, bytes]
    trace: str

    @staticmethod
    def of(error: BaseException) -> Failure:
        if isinstance(error, GraphBubbleUp):
            try:
                return Failure(classes.name_of(type(error)), "", dumps(error.args, "The question"), {}, "")
            except UnstorableValueError as refusal:
                error = refusal
        args = error.__reduce__()[1] if isinstance(error, OSError) else error.args  # With its file's name.
        attributes = {name: code for name, value in vars(error).items() if (code := _encode(value))}
        trace = "".join(traceback.format_exception(error))
        return Failure(classes.name_of(type(error)), str(error), _encode(args), attributes, trace)

    def rebuild(self) -> Exception:
        """The same class with the same message, or else a `RemoteError`."""
        with suppress(Exception):
            cls = classes.find(self.kind, ())
            if issubclass(cls, Exception):
                args = (self.text,) if self.args is None else loads(self.args)
                error = cls(*args) if cls.__module__ == "builtins" else cls.__new__(cls, *args)
                if not isinstance(error, OSError) or not error.args:
                    error.args = args
                if isinstance(error, GraphBubbleUp) or str(self._fill(error)) == self.text:
                    return error
        return self._fill(RemoteError(f"{self.kind.partition(':')[2]}: {self.text}"))

    def _fill(self, error: Exception) -> Exception:
        for name, code in self.attributes.items():
            with suppress(StorageError):
                vars(error)[name] = loads(code)
        error.__cause__ = _Traceback(f"On the worker:\n{self.trace.rstrip()}")
        return error


def _encode(value: Any) -> bytes | None:
    try:
        return dumps(value)
    except UnstorableValueError:
        return None


def swap(value: Any, kind: type, change: Any) -> Any:
    """A copy of plain containers in which each `kind` is changed."""
    if isinstance(value, kind):
        return change(value)
    if type(value) is dict:
        return {key: swap(item, kind, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(swap(item, kind, change) for item in value)
    return value
