"""Reading a LangGraph SQLite file. LangGraph itself decodes the values, so the file must be one you trust."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any
from uuid import UUID

from aiograph._db.sqlite_connections import connect_read_only, explain, patiently
from aiograph.constants import START
from aiograph.errors import FormatVersionError
from aiograph.types import Command, Interrupt, Overwrite, Send

_FORMATS = 3, 4
DELTA_COUNTS = "counters_since_delta_snapshot"


@dataclass
class Point:
    """One of LangGraph's checkpoints, with the writes of the step after it by task id."""

    ns: str
    id: str
    parent_id: str | None
    checkpoint: dict[str, Any]
    metadata: dict[str, Any]
    writes: dict[str, list[tuple[str, Any]]]
    paths: dict[str, str]
    """What each task that wrote something was, such as `~__pregel_pull, node`, by its id."""
    called: list[str]
    """`node:task id` for each task of the following step that ran a subgraph."""

    @property
    def delta_keys(self) -> list[str]:
        """The keys with a `DeltaChannel` whose values it leaves to the writes of its ancestors."""
        return [
            key for key in self.metadata.get(DELTA_COUNTS, ()) if key not in self.checkpoint["channel_values"]
        ]

    def task_ids(self, due: Sequence[str], sends: Sequence[Send]) -> dict[str, str]:
        """LangGraph's id for each task that is due, by our key. One that left no trace gets a stand-in."""
        pushed = [index for index, send in enumerate(sends) if send.node != START]
        keys = [*due, *(f"{send.node}:{index}" for index, send in enumerate(sends))]
        ids: dict[str, str] = {}
        for id, path in self.paths.items():
            kind, _, rest = path.removeprefix("~").partition(", ")
            number = rest.partition(", ")[0]
            if kind == "__pregel_pull":
                ids[f"{START}:0" if rest == START else rest] = id
            elif kind == "__pregel_push" and number.isdigit() and int(number) < len(pushed):
                ids[keys[len(due) + pushed[int(number)]]] = id
        # Older versions note no path, and none notes one for a task that wrote nothing.
        seen = {*self.writes, *(part.partition(":")[2] for part in self.called)}
        for key in set(keys) - ids.keys():
            node, _, place = key.partition(":")
            nth = pushed.index(int(place)) if place and node != START else None
            if (id := self.derive_id(node, nth)) in seen:
                ids[key] = id
        # That misses a node with a join that nothing has reached. It may still be the only one that fits.
        for node, _, id in (part.partition(":") for part in self.called):
            free = [key for key in keys if key.partition(":")[0] == node and key not in ids]
            if len(free) == 1 and id not in ids.values():
                ids[free[0]] = id
        unknown = [
            id for id in self.writes if id not in ids.values() and id.strip("0-") and id not in self.paths
        ]
        if len(unknown) == 1 and len(free := [key for key in keys if key not in ids]) == 1:
            ids[free[0]] = unknown[0]
        return {key: ids.get(key, f"{self.id}/{key}") for key in keys}

    def derive_id(self, node: str, nth_send: int | None) -> str:
        """LangGraph hashes a task's place together with the channels that can start it."""
        if nth_send is not None:
            cause = f"__pregel_push{nth_send}"
        else:
            channels = self.checkpoint["channel_versions"]
            joins = [name for name in channels if name.startswith("join:") and name.endswith(f":{node}")]
            cause = "__pregel_pull" + (
                START if node == START else "".join([f"branch:to:{node}", *sorted(joins)])
            )
        place = f"{self.ns}|{node}" if self.ns else node
        text = f"{place}{self.metadata.get('step', 0) + 1}{node}{cause}"
        digest = import_module("xxhash").xxh3_128_hexdigest(UUID(self.id).bytes + text.encode())
        return str(UUID(digest))


def calls_by_parent(checkpoints: Iterable[tuple[str, dict[str, Any]]]) -> dict[str, dict[str, None]]:
    """From each checkpoint's namespace and metadata: the `called` of each checkpoint, by its id."""
    called: dict[str, dict[str, None]] = {}
    for ns, metadata in checkpoints:
        parents, parts = metadata.get("parents"), [part for part in ns.split("|") if ":" in part]
        if parents and parts:
            called.setdefault(parents[max(parents, key=len)], {})[parts[-1]] = None
    return called


def check_format(checkpoint: dict[str, Any], name: str) -> None:
    if not _FORMATS[0] <= checkpoint.get("v", 0) <= _FORMATS[1]:
        raise FormatVersionError(
            f"There is a checkpoint of LangGraph's format {checkpoint.get('v')} in {name}, and only "
            f"{_FORMATS[0]} to {_FORMATS[1]} can be read. An import can leave it out with thread_ids=."
        )


class LangGraphFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.path.abspath(path)
        try:
            self._serde = import_module("langgraph.checkpoint.serde.jsonplus").JsonPlusSerializer()
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError("Importing needs LangGraph. Run: pip install langgraph") from error
        self._connection = connect_read_only(self.name)
        try:
            columns = {row[1] for row in self._all("PRAGMA table_info(writes)")}
            if "checkpoint_ns" not in columns:
                raise FormatVersionError(f"{self.name} holds no checkpoints of LangGraph. Check the path.")
            self._path = "task_path" if "task_path" in columns else "''"
            self._all("BEGIN")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._connection.close()

    def _all(self, statement: str, *parameters: Any) -> list[Any]:
        try:
            return patiently(self._connection.execute, statement, parameters).fetchall()
        except sqlite3.Error as error:
            raise explain(error, self.name) from error

    def thread_ids(self) -> list[str]:
        return [
            id for (id,) in self._all("SELECT DISTINCT thread_id FROM checkpoints WHERE checkpoint_ns = ''")
        ]

    def last_metadata(self, thread_id: str) -> dict[str, Any] | None:
        where = "thread_id = ? AND checkpoint_ns = '' ORDER BY checkpoint_id DESC LIMIT 1"
        found = self._all(f"SELECT metadata FROM checkpoints WHERE {where}", thread_id)
        return dict(json.loads(found[0][0] or "{}")) if found else None

    def points(self, thread_id: str) -> Iterator[Point]:
        """Oldest first, which puts a subgraph's after the checkpoint whose task called it."""
        listing = self._all(
            "SELECT checkpoint_ns, checkpoint_id, parent_checkpoint_id, metadata FROM checkpoints "
            "WHERE thread_id = ? ORDER BY checkpoint_id",
            thread_id,
        )
        called = calls_by_parent((ns, json.loads(metadata or "{}")) for ns, _, _, metadata in listing)
        where = "WHERE thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ?"
        for ns, id, parent_id, metadata in listing:
            checkpoint = self._load(
                *self._all(f"SELECT type, checkpoint FROM checkpoints {where}", thread_id, ns, id)[0]
            )
            check_format(checkpoint, self.name)
            point = Point(
                ns, id, parent_id, checkpoint, json.loads(metadata or "{}"), {}, {}, [*called.get(id, ())]
            )
            columns = f"task_id, {self._path}, channel, type, value"
            for task, path, channel, *value in self._all(
                f"SELECT {columns} FROM writes {where} ORDER BY 2, task_id, idx", thread_id, ns, id
            ):
                point.writes.setdefault(task, []).append((channel, self._load(*value)))
                if path:
                    point.paths[task] = path
            yield point

    def _load(self, kind: str, data: bytes) -> Any:
        if kind == "pickle" or "+" in kind:
            raise FormatVersionError(
                f"{self.name} has values of the kind {kind!r}. Pickled or encrypted ones cannot be imported."
            )
        return as_ours(self._serde.loads_typed((kind, data)))


def as_ours(value: Any) -> Any:
    """`value` with LangGraph's own types replaced by aiograph's."""
    kind = type(value)
    if kind is dict:
        return {key: as_ours(item) for key, item in value.items()}
    if kind in (list, tuple):
        return kind(map(as_ours, value))
    if kind.__module__ == "langgraph.checkpoint.serde.types":
        if kind.__name__ == "_DeltaSnapshot":
            return as_ours(value.value)
        raise FormatVersionError(
            f"The thread holds a {kind.__name__}, which only LangGraph can read. Leave the thread out with "
            "thread_ids=, and pass its state to update_state instead."
        )
    if kind.__module__ == "langgraph.types":
        match kind.__name__:
            case "Send":
                return Send(value.node, as_ours(value.arg))
            case "Interrupt":
                return Interrupt(
                    as_ours(value.value), value.id, response_schema=getattr(value, "response_schema", None)
                )
            case "Overwrite":
                return Overwrite(as_ours(value.value))
            case "Command":
                return Command(
                    graph=value.graph,
                    update=as_ours(value.update),
                    resume=value.resume,
                    goto=as_ours(value.goto),
                )
    return value
