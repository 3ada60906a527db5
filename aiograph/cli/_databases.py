"""Opening the database that a command names, finding threads and steps in it, and copying it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress

from aiograph._inspection.history import History
from aiograph._suggest import suggest
from aiograph.checkpoint._open import saver_at
from aiograph.checkpoint._records import Saved
from aiograph.checkpoint._sql import SqlBackend
from aiograph.checkpoint.base import BaseCheckpointSaver, ThreadInfo, threads_of
from aiograph.checkpoint.codec import AESCipher
from aiograph.checkpoint.memory import InMemorySaver
from aiograph.checkpoint.sqlite import SqliteSaver
from aiograph.cli._exits import KEY_VARIABLE, CommandError, Exit, need_extra
from aiograph.cli._loading import Graph
from aiograph.cli._options import DEFAULT_DB
from aiograph.errors import DamagedDataError, UnknownClassError
from aiograph.store._beside import is_foreign, store_beside
from aiograph.store._sql import copy_items


def open_db(
    db: str, graphs: Iterable[Graph] = (), *, read_only: bool = False, create: bool = False
) -> BaseCheckpointSaver:
    """With `graphs`, the saver has the cipher and the settings of theirs. Without, the environment's key."""
    try:
        with need_extra():
            like = [graph.checkpointer for graph in graphs] or [InMemorySaver(cipher=_cipher())]
            saver = saver_at(db, like, read_only=read_only)
    except ValueError as error:
        raise CommandError(str(error)) from None
    name = threads_of(saver).backend.name
    if not create and isinstance(saver, SqliteSaver) and not os.path.exists(name) and "file:" not in name:
        raise CommandError(f"There is no database {name}. Name one with --db.")
    return saver


def _cipher() -> AESCipher | None:
    if not (keys := os.environ.get(KEY_VARIABLE)):
        return None
    try:
        return AESCipher(*map(bytes.fromhex, keys.split(",")))
    except ValueError:
        raise CommandError(
            f"{KEY_VARIABLE} must be 32, 48 or 64 hexadecimal digits, as from key.hex(). Older keys follow "
            "after commas."
        ) from None


def own_saver(graph: Graph) -> BaseCheckpointSaver | None:
    """The graph's saver, if its threads outlast the process."""
    saver = graph.checkpointer
    return (
        saver if isinstance(saver, BaseCheckpointSaver) and not threads_of(saver).backend.in_memory else None
    )


def saver_for(
    graph: Graph, db: str | None, *, read_only: bool = False, create: bool = False
) -> BaseCheckpointSaver:
    if db is None and is_foreign(graph.checkpointer):
        raise CommandError(
            "The graph has a saver written for LangGraph, which commands cannot use. Name a database with "
            "--db, and copy its threads there with import_langgraph()."
        )
    own = own_saver(graph)
    if db is None and own is not None:
        return own
    saver = open_db(DEFAULT_DB if db is None else db, [graph], read_only=read_only, create=create)
    check_readable(saver)
    return saver


def check_readable(saver: BaseCheckpointSaver) -> None:
    """Open the database. One thread under another cipher than the rest would spoil every listing."""
    with suppress(DamagedDataError, UnknownClassError):  # Those concern only that thread.
        saver.list_threads(limit=1)


def equip(graph: Graph, saver: BaseCheckpointSaver) -> Graph:
    """The graph on this saver. Unless it has a store, it gets one in the same database, as when served."""
    store = store_beside(saver) if graph.store is None else graph.store
    return graph.copy({"checkpointer": saver, "store": store})


async def find_thread(saver: BaseCheckpointSaver, thread_id: str) -> ThreadInfo:
    if (info := await saver.aget_thread(check_thread_id(thread_id))) is None:
        latest = [info.thread_id for info in await saver.alist_threads(limit=200)]
        name = threads_of(saver).backend.name
        raise CommandError(f"There is no thread {thread_id!r} in {name}. {suggest(thread_id, latest)}")
    return info


def check_thread_id(thread_id: str) -> str:
    if not thread_id or re.search("[\ud800-\udfff]", thread_id):
        raise CommandError(f"A thread's id is text of at least one character, not {thread_id!r}.")
    return thread_id


async def find_checkpoint(history: History, at: str | None) -> Saved:
    """The checkpoint that `--at` names."""
    await find_thread(history.saver, history.thread_id)
    is_step = at is not None and re.fullmatch(r"-?[0-9]{1,12}", at)
    id = await history.find_step(int(at)) if at and is_step else at
    if (is_step and id is None) or (saved := await history.load(id)) is None:
        what = f"step {at} on its newest branch" if is_step else f"checkpoint {at!r}" if at else "checkpoint"
        where = f" in the subgraph {history.ns!r}" if history.ns else ""
        raise CommandError(
            f"Thread {history.thread_id!r} has no {what}{where}. `aiograph history` lists what it has."
        )
    return saved


async def position(history: History, at: str | None) -> dict[str, object]:
    """The `configurable` that names the thread, or one of its checkpoints."""
    checkpoint = (await find_checkpoint(history, at)).checkpoint
    if at is None and not history.ns:
        return {"thread_id": history.thread_id}
    return {"thread_id": history.thread_id, "checkpoint_ns": history.ns, "checkpoint_id": checkpoint.id}


def copy_all(source: BaseCheckpointSaver, target: BaseCheckpointSaver) -> tuple[list[str], dict[str, int]]:
    """The ids of the threads that were copied, and how many things of each other kind."""
    backend, counts = threads_of(source).backend, {}
    assert isinstance(backend, SqlBackend)
    if backend.database.read(lambda sql: sql.has("aiograph_server_threads")):
        with need_extra():
            from aiograph.server._copying import IdTakenError, copy_served
        try:
            thread_ids, counts["assistant"], counts["cron"] = copy_served(source, target)
        except IdTakenError as error:
            raise CommandError(str(error), Exit.FAILED) from None
    else:
        thread_ids = source.copy_threads(to=target)
    if backend.database.read(lambda sql: sql.has("aiograph_store")):
        store = store_beside(target)
        assert store is not None
        with store:
            counts["store item"] = copy_items(backend.database, store)
    return thread_ids, counts
