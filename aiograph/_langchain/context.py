"""Making a run's config and listeners ambient, as LangChain expects. An untraced step pays nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from langchain_core.globals import get_debug
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import _tracing_v2_is_enabled, register_configure_hook, run_collector_var

from aiograph._context import current
from aiograph._engine.options import POSITION_KEYS, merge_configs
from aiograph._engine.run import Run
from aiograph._langchain.models import USAGE, TokenListener, listener
from aiograph._langchain.returned import ReturnedMessages
from aiograph._langchain.tracing import Trace

# Not inheritable: LangChain consults the variable again for every child.
register_configure_hook(listener, inheritable=False)


class _TaskConfig(Mapping[str, Any]):
    """The config of whichever task reads it, so that only a task which uses LangChain builds one."""

    def copy(self) -> dict[str, Any]:
        task = current.get()
        return {} if task is None else dict(task.config)

    def items(self) -> Any:
        return self.copy().items()

    def __getitem__(self, key: str) -> Any:
        return self.copy()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())


_TASK_CONFIG: Any = _TaskConfig()


class Attachment:
    """What `attach` changed for one run. `trace` is there if callbacks want to hear of it."""

    __slots__ = ("_config", "_listener", "trace")

    def __init__(self, run: Run) -> None:
        outer = var_child_runnable_config.get()
        if outer is not None and outer is not _TASK_CONFIG:
            run.given = merge_configs(_inherited(outer, run), run.given)
        self._config = var_child_runnable_config.set(_TASK_CONFIG)
        stream = run.stream
        if stream is not None and stream.run is run and "messages" in stream.modes:
            run.observers = (ReturnedMessages(stream), *run.observers)
        wants_tokens = stream is not None and stream.wants("messages", run)
        self._listener = listener.set(TokenListener() if wants_tokens else USAGE)
        self.trace = Trace(run) if _is_traced(run) else None

    def detach(self) -> None:
        with suppress(ValueError):  # A coroutine that is dropped unfinished is closed in another context.
            listener.reset(self._listener)
            var_child_runnable_config.reset(self._config)


def attach(run: Run) -> Attachment:
    """Call it in the run's own context, before its first task."""
    return Attachment(run)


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
    callbacks = run.given.get("callbacks")
    if callbacks and (isinstance(callbacks, list) or callbacks.inheritable_handlers or callbacks.handlers):
        return True
    if run.caller is not None:
        return "callbacks" in run.caller.run.config
    return bool(_tracing_v2_is_enabled() or get_debug() or run_collector_var.get())
