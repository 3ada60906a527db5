"""Making a run's config and listeners ambient, as LangChain expects. An untraced step pays nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from contextvars import Context
from typing import Any, cast
from uuid import uuid4

from langchain_core.callbacks import AsyncCallbackManager, CallbackManager
from langchain_core.runnables.config import ensure_config, var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook

from aiograph._context import current
from aiograph._engine.options import POSITION_KEYS, merge_configs
from aiograph._engine.run import Run, Task
from aiograph._engine.stream import Stream
from aiograph._langchain.models import USAGE, TokenListener, UsageListener, listener
from aiograph._langchain.returned import ReturnedMessages
from aiograph._langchain.tracing import Trace

# Not inheritable: LangChain consults the variable again for every child that has no such listener.
register_configure_hook(listener, inheritable=False, handle_class=UsageListener)


class _LazyConfig(Mapping[str, Any]):
    """A config that is built only for code which uses LangChain."""

    def __init__(self, get: Callable[[], Mapping[str, Any]]) -> None:
        self._get = get

    def copy(self) -> dict[str, Any]:
        return dict(self._get())

    def items(self) -> Any:
        return self._get().items()

    def __getitem__(self, key: str) -> Any:
        return self._get()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._get())

    def __len__(self) -> int:
        return len(self._get())


_TASK_CONFIG: Any = _LazyConfig(lambda: {} if (task := current.get()) is None else task.config)
"""That of whichever task reads it."""


def enter_tool(task: Task, *, is_async: bool) -> None:
    """Give the calling context the config that LangChain gives the code of a tool which `task` calls."""
    built: list[Any] = []

    def get() -> Any:
        if not built:
            config: Any = Context().run(ensure_config, cast(Any, task.config))
            manager = (AsyncCallbackManager if is_async else CallbackManager)([], parent_run_id=uuid4())
            manager.set_handlers(config["callbacks"] or [])
            manager.add_tags(config["tags"])
            manager.add_metadata(config["metadata"])
            built.append({**config, "callbacks": manager})
        return built[0]

    var_child_runnable_config.set(cast(Any, _LazyConfig(get)))


def ambient() -> dict[str, Any] | None:
    """The config of the innermost runnable, which may be running outside any graph."""
    config: Any = var_child_runnable_config.get()
    if config is None or config is _TASK_CONFIG:
        return None
    found: dict[str, Any] = config.copy() if type(config) is _LazyConfig else config
    return found


def is_ambient() -> bool:
    """Whether LangChain's code would find the calling task's config by itself."""
    return var_child_runnable_config.get() is _TASK_CONFIG


class Attachment:
    """Makes a run ambient until `detach`. Make it in the run's own context, before its first task."""

    __slots__ = ("_config", "_listener")

    def __init__(self, run: Run) -> None:
        outer = var_child_runnable_config.get()
        if outer is not None and outer is not _TASK_CONFIG:
            run.given = merge_configs(_inherited(outer, run), run.given)
        self._config = var_child_runnable_config.set(_TASK_CONFIG)
        stream = run.stream
        if isinstance(stream, Stream) and stream.run is run and "messages" in stream.modes:
            run.observers = (ReturnedMessages(stream), *run.observers)
        self._listener = listener.set(USAGE)
        if _is_traced(run):
            run.tracer = Trace(run)
        if stream is not None and stream.wants("messages", run):
            _listen_for_tokens(run)

    def detach(self) -> None:
        with suppress(ValueError):  # A coroutine that is dropped unfinished is closed in another context.
            listener.reset(self._listener)
            var_child_runnable_config.reset(self._config)


def _handlers(config: Mapping[str, Any]) -> list[Any]:
    callbacks = config.get("callbacks") or []
    return (
        callbacks if isinstance(callbacks, list) else [*callbacks.inheritable_handlers, *callbacks.handlers]
    )


def _listen_for_tokens(run: Run) -> None:
    """The listener travels in the config, so a model call that is given other callbacks is not streamed."""
    config = run.config
    if not any(isinstance(handler, TokenListener) for handler in _handlers(config)):
        run.observers += (tokens := TokenListener(),)
        callbacks = merge_configs(config, {"callbacks": [tokens]})["callbacks"]
        if isinstance(callbacks, list):  # With both listeners, usage would be counted twice.
            callbacks = [handler for handler in callbacks if handler is not USAGE]
        else:
            callbacks.remove_handler(USAGE)
        config["callbacks"] = callbacks


def _inherited(outer: Mapping[str, Any], run: Run) -> dict[str, Any]:
    """What a graph takes from the runnable or the tool that calls it."""
    config = {key: outer.get(key) for key in ("callbacks", "tags", "metadata")}
    if run.caller is None:
        settings = outer.get("configurable", {}).items()
        config["configurable"] = {
            k: v for k, v in settings if k not in POSITION_KEYS and not k.startswith("__")
        }
    return config


def _is_traced(run: Run) -> bool:
    if any(not isinstance(each, UsageListener) for each in _handlers(run.given)):
        return True
    if run.caller is not None:
        return run.caller.run.tracer is not None
    # A tracer that has installed itself for the whole process joins every new manager.
    return any(handler is not USAGE for handler in CallbackManager.configure().handlers)
