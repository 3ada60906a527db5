"""What packages read from a node's config, and the helpers that they use on configs."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from aiograph import config as own
from aiograph._context import current, require
from aiograph._core.copies import apart
from aiograph._core.position import Outcome
from aiograph._core.step import Rejected, reduce
from aiograph._engine import options
from aiograph._engine.run import Task
from aiograph._engine.stream import Stream

CONF, CONFIG_KEY_CHECKPOINTER, TASKS = "configurable", "__pregel_checkpointer", "__pregel_tasks"
_RUNTIME = "__pregel_runtime"


def keys_for(task: Task) -> dict[str, Any]:
    """Added to the `configurable` of every task."""
    keys = {
        "__pregel_read": _read,
        "__pregel_send": _send,
        "__pregel_task_id": task.id,
        _RUNTIME: task.runtime,
    }
    # LangGraph's RemoteGraph sends the first two to its server, and passes chunks to the third.
    if task.outcome.questions:
        keys.update(__pregel_resuming=True, __pregel_resume_map={**task.top.outcome.answers})
    if isinstance(stream := task.run.stream, Stream) and stream.subgraphs:
        keys["__pregel_stream"] = _Relay(stream)
    return keys


class _Relay:
    def __init__(self, stream: Stream) -> None:
        self.modes = stream.modes
        self._stream = stream

    def __call__(self, chunk: tuple[tuple[str, ...], str, Any]) -> None:
        namespace, mode, data = chunk
        if mode != "tools" or not data["event"].startswith("on_"):  # A server sends each in two forms.
            self._stream.relay(namespace, mode, tuple(data) if mode == "messages" else data)


def _read(keys: str | Sequence[str], fresh: bool = False) -> Any:
    """Keys of the state. With `fresh`, they have what the calling task has sent so far."""
    task = require("__pregel_read")
    assert isinstance(task, Task)
    values, wanted = task.position.values, [keys] if isinstance(keys, str) else keys
    owners = [each for each in task.enclosing() if each.run is task.run]
    if fresh and (writes := [w for each in reversed(owners) for w in each.pushed if w[0] in wanted]):
        try:
            values = {
                **values,
                **reduce(task.run.plan.schema, values, [(task.due, Outcome(writes=writes))], apart)[0],
            }
        except Rejected as rejected:
            raise rejected.error from None
    return values.get(keys) if isinstance(keys, str) else {key: values[key] for key in keys if key in values}


def _send(writes: Sequence[tuple[str, Any]]) -> None:
    task = require("__pregel_send")
    for key, value in writes:
        task.push(key, value)


def _ambient() -> Any:
    if "langchain_core.runnables.config" not in sys.modules:
        return None
    from aiograph._langchain.context import ambient

    return ambient()


def get_config() -> Any:
    return _ambient() or own.get_config()


def get_runtime(context_schema: Any = None) -> Any:
    if current.get() is None and (runtime := (_ambient() or {}).get(CONF, {}).get(_RUNTIME)) is not None:
        return runtime
    return require("get_runtime").runtime


def get_store() -> Any:
    if current.get() is None and (config := _ambient()) and _RUNTIME not in config.get(CONF, {}):
        raise KeyError(_RUNTIME)  # Packages catch this, for a runnable outside a graph.
    return get_runtime().store


def merge_configs(*configs: Mapping[str, Any] | None) -> Any:
    return options.merge_configs(*configs)


def ensure_config(*configs: Mapping[str, Any] | None) -> Any:
    outer = _ambient() or (own.get_config() if current.get() is not None else None)
    empty: dict[str, Any] = {
        "tags": [],
        "metadata": {},
        "callbacks": None,
        "recursion_limit": options.RECURSION_LIMIT,
    }
    return {**empty, **options.merge_configs(outer, *configs)}


def patch_configurable(config: Mapping[str, Any] | None, patch: Mapping[str, Any]) -> Any:
    return {**(config or {}), CONF: {**(config or {}).get(CONF, {}), **patch}}


def patch_config(config: Mapping[str, Any] | None, *, configurable: Any = None, **changes: Any) -> Any:
    given = {key: value for key, value in changes.items() if value is not None}
    return {**patch_configurable(config, configurable or {}), **given}
