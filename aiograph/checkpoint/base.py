"""What every saver can do. Each async method has a sync twin without the `a`.

A twin calls the method of this class, so a subclass's async method can call its own sync one.
"""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, Generic, Literal, Self, TypedDict

from typing_extensions import TypeVar

from aiograph._waits import in_thread, run_blocking
from aiograph.checkpoint import _tuples, _upkeep
from aiograph.checkpoint._envelope import Envelope
from aiograph.checkpoint._records import RunRecord, ThreadInfo, ThreadStatus
from aiograph.checkpoint._served import tell_of_deletion
from aiograph.checkpoint._stored import StoredThreads
from aiograph.checkpoint._tuples import CheckpointTuple
from aiograph.checkpoint.backend import Backend
from aiograph.checkpoint.codec import Cipher
from aiograph.types import RunnableConfig

__all__ = ["BaseCheckpointSaver", "CheckpointTuple", "RunRecord", "SaverOptions", "ThreadInfo"]

LEASE = 30.0
NEVER_CALLED = "put", "aput", "put_writes", "aput_writes", "get_tuple", "aget_tuple", "list", "alist"
"""LangGraph runs and reads threads through these methods of a saver. An override would be passed by."""
_Version = TypeVar("_Version", default=Any)
"""LangGraph programs annotate a saver as `BaseCheckpointSaver[str]`. Nothing here depends on the type."""
_List = list  # `list` is a method below.


class SaverOptions(TypedDict, total=False):
    """The keyword arguments of `BaseCheckpointSaver`, which every saver takes."""

    cipher: Cipher | None
    listed_keys: Sequence[str]
    busy_timeout: float
    lease: float
    read_only: bool
    in_place: Literal["store", "never", "check"]


class BaseCheckpointSaver(Generic[_Version]):
    """Keeps threads in a `Backend`. One saver serves any number of graphs, threads and event loops.

    Each async method has a sync twin without the `a`. Any of them raises `StorageError` if the database
    cannot be read or written.

    Args:
        backend: The database. `InMemorySaver`, `SqliteSaver` and `PostgresSaver` bring their own.
        cipher: Encrypts all that is stored except ids, names, statuses and a thread's times.
        listed_keys: The keys of a call's `configurable` to store as metadata.
        busy_timeout: The most seconds that a call waits for a thread that another run holds.
        lease: A process that stalls for this many seconds can lose its threads to another.
        read_only: Only read. Any change raises `StorageError`.
        in_place: `"store"` looks for values that were changed in place, and stores them. `"never"` promises
            that there are none, which saves looking. `"check"` raises where that promise would be broken.

    Example:
        def build(saver: BaseCheckpointSaver):
            return builder.compile(saver)
    """

    def __init__(
        self,
        backend: Backend,
        *,
        cipher: Cipher | None = None,
        listed_keys: Sequence[str] = (),
        busy_timeout: float = 300.0,
        lease: float = LEASE,
        read_only: bool = False,
        in_place: Literal["store", "never", "check"] = "store",
        **unknown: object,
    ) -> None:
        for name in NEVER_CALLED:
            if getattr(type(self), name, None) is not getattr(BaseCheckpointSaver, name, None):
                raise TypeError(
                    f"{type(self).__name__} defines {name}, which a graph would never call. To change how "
                    "threads are stored, pass cipher=, or a Backend from aiograph.checkpoint.backend. To "
                    'watch the checkpoints, use stream_mode="checkpoints".'
                )
        if "serde" in unknown:
            raise TypeError(
                "A saver takes no `serde`: there is one codec. For encryption pass cipher=AESCipher(key), "
                "and for a type of your own call register_type; both are in aiograph.checkpoint.codec."
            )
        if unknown:
            known = ", ".join(SaverOptions.__annotations__)
            raise TypeError(f"A saver takes no `{next(iter(unknown))}`. Its options are {known}.")
        if not isinstance(backend, Backend):
            raise TypeError(f"A saver needs an aiograph.checkpoint.backend.Backend, not {backend!r}.")
        if isinstance(listed_keys, str):
            raise TypeError(f"listed_keys takes a list of keys, such as [{listed_keys!r}].")
        if not (busy_timeout >= 0 and lease > 0):
            raise ValueError("busy_timeout must be 0 or more seconds, and lease more than 0.")
        if in_place not in ("store", "never", "check"):
            raise ValueError(f'in_place is "store", "never" or "check", not {in_place!r}.')
        self._threads = StoredThreads(
            backend, Envelope(cipher), tuple(listed_keys), busy_timeout, lease, read_only, in_place
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self._threads.backend.name}>"

    def __enter__(self) -> Self:
        BaseCheckpointSaver.setup(self)  # A subclass may have made `setup` async.
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        await self.asetup()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def asetup(self) -> None:
        """Open the database and create the tables now. Otherwise the first use does.

        Raises:
            StorageError: The database cannot be opened.

        Example:
            await saver.asetup()
        """
        await self._threads.read(lambda rows: None)

    def setup(self) -> None:
        """Open the database and create the tables now. Otherwise the first use does.

        Raises:
            StorageError: The database cannot be opened.

        Example:
            saver.setup()
        """
        run_blocking(BaseCheckpointSaver.asetup(self))

    def close(self) -> None:
        """Commit what is queued and close the saver's own connections. Leaving `with` does the same.

        Example:
            saver.close()
        """
        self._threads.close()

    async def aclose(self) -> None:
        """Commit what is queued and close the saver's own connections. Leaving `async with` does the same.

        Example:
            await saver.aclose()
        """
        await in_thread(self.close)

    async def alist_threads(
        self,
        *,
        status: ThreadStatus | Sequence[ThreadStatus] | None = None,
        metadata: Mapping[str, Any] | None = None,
        graph: str | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> _List[ThreadInfo]:
        """The threads that match all that is given, the most recently updated first.

        Args:
            status: One or more of `"running"`, `"paused"`, `"failed"`, `"done"` and `"orphaned"`, which means
                that the process died.
            metadata: Values that the metadata of the thread's calls must have.
            graph: The `name` of the graph that ran it last.
            limit: The most threads to return.
            offset: How many to skip first.

        Returns:
            A `ThreadInfo` for each.

        Raises:
            ValueError: A status is unknown, or `limit` or `offset` is negative.

        Example:
            for thread in await saver.alist_threads(status="paused"):
                print(thread.thread_id, thread.updated_at)
        """
        return await _upkeep.list_threads(self._threads, status, metadata, graph, limit, offset)

    def list_threads(
        self,
        *,
        status: ThreadStatus | Sequence[ThreadStatus] | None = None,
        metadata: Mapping[str, Any] | None = None,
        graph: str | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> _List[ThreadInfo]:
        """The threads that match all that is given, the most recently updated first.

        Args:
            status: One or more of `"running"`, `"paused"`, `"failed"`, `"done"` and `"orphaned"`, which means
                that the process died.
            metadata: Values that the metadata of the thread's calls must have.
            graph: The `name` of the graph that ran it last.
            limit: The most threads to return.
            offset: How many to skip first.

        Returns:
            A `ThreadInfo` for each.

        Raises:
            ValueError: A status is unknown, or `limit` or `offset` is negative.

        Example:
            for thread in saver.list_threads(status="paused"):
                print(thread.thread_id, thread.updated_at)
        """
        return run_blocking(
            BaseCheckpointSaver.alist_threads(
                self, status=status, metadata=metadata, graph=graph, limit=limit, offset=offset
            )
        )

    async def aget_thread(self, thread_id: object) -> ThreadInfo | None:
        """Where a thread stands.

        Args:
            thread_id: The thread's id.

        Returns:
            A `ThreadInfo` with its status, usage and error, or `None` if there is no such thread.

        Example:
            thread = await saver.aget_thread("1")
        """
        return (await _upkeep.get_threads(self._threads, [str(thread_id)])).get(str(thread_id))

    def get_thread(self, thread_id: object) -> ThreadInfo | None:
        """Where a thread stands.

        Args:
            thread_id: The thread's id.

        Returns:
            A `ThreadInfo` with its status, usage and error, or `None` if there is no such thread.

        Example:
            thread = saver.get_thread("1")
        """
        return run_blocking(BaseCheckpointSaver.aget_thread(self, thread_id))

    async def alist_runs(self, thread_id: object) -> _List[RunRecord]:
        """A thread's runs, newest first.

        Args:
            thread_id: The thread's id.

        Returns:
            A `RunRecord` for each. The list is empty if there is no such thread.

        Example:
            for run in await saver.alist_runs("1"):
                print(run.run_id, run.status)
        """
        return await _upkeep.list_runs(self._threads, str(thread_id))

    def list_runs(self, thread_id: object) -> _List[RunRecord]:
        """A thread's runs, newest first.

        Args:
            thread_id: The thread's id.

        Returns:
            A `RunRecord` for each. The list is empty if there is no such thread.

        Example:
            for run in saver.list_runs("1"):
                print(run.run_id, run.status)
        """
        return run_blocking(BaseCheckpointSaver.alist_runs(self, thread_id))

    async def adelete_thread(self, thread_id: object) -> None:
        """Remove a thread, if it exists. Like every change, this waits for a run that holds it.

        Args:
            thread_id: The thread's id.

        Raises:
            ThreadBusyError: A run held the thread for longer than `busy_timeout`.

        Example:
            await saver.adelete_thread("1")
        """
        await tell_of_deletion(self._threads, [str(thread_id)])
        await _upkeep.delete_thread(self._threads, str(thread_id))

    def delete_thread(self, thread_id: object) -> None:
        """Remove a thread, if it exists. Like every change, this waits for a run that holds it.

        Args:
            thread_id: The thread's id.

        Raises:
            ThreadBusyError: A run held the thread for longer than `busy_timeout`.

        Example:
            saver.delete_thread("1")
        """
        run_blocking(BaseCheckpointSaver.adelete_thread(self, thread_id))

    async def acopy_thread(
        self, source_thread_id: object, target_thread_id: object, *, to: BaseCheckpointSaver | None = None
    ) -> None:
        """Copy a thread with its history to a new id, in this saver or in another.

        Args:
            source_thread_id: The thread to copy.
            target_thread_id: The id of the copy.
            to: The saver for the copy. The default is this one.

        Raises:
            ValueError: The source does not exist, or the target does.

        Example:
            await saver.acopy_thread("1", "experiment")
        """
        target = self._threads if to is None else threads_of(to)
        await _upkeep.copy_thread(self._threads, str(source_thread_id), target, str(target_thread_id))

    def copy_thread(
        self, source_thread_id: object, target_thread_id: object, *, to: BaseCheckpointSaver | None = None
    ) -> None:
        """Copy a thread with its history to a new id, in this saver or in another.

        Args:
            source_thread_id: The thread to copy.
            target_thread_id: The id of the copy.
            to: The saver for the copy. The default is this one.

        Raises:
            ValueError: The source does not exist, or the target does.

        Example:
            saver.copy_thread("1", "experiment")
        """
        run_blocking(BaseCheckpointSaver.acopy_thread(self, source_thread_id, target_thread_id, to=to))

    async def acopy_threads(self, *, to: BaseCheckpointSaver) -> _List[str]:
        """Copy every thread that another saver lacks. It is safe to repeat.

        Args:
            to: The saver for the copies.

        Returns:
            The ids of the threads that were copied.

        Example:
            async with SqliteSaver("moved.db") as target:
                await saver.acopy_threads(to=target)
        """
        return await _upkeep.copy_threads(self._threads, threads_of(to))

    def copy_threads(self, *, to: BaseCheckpointSaver) -> _List[str]:
        """Copy every thread that another saver lacks. It is safe to repeat.

        Args:
            to: The saver for the copies.

        Returns:
            The ids of the threads that were copied.

        Example:
            with SqliteSaver("moved.db") as target:
                saver.copy_threads(to=target)
        """
        return run_blocking(BaseCheckpointSaver.acopy_threads(self, to=to))

    async def aprune(
        self,
        thread_ids: Sequence[object] | None = None,
        *,
        keep_last: int | None = None,
        older_than: float | timedelta | None = None,
        strategy: Literal["keep_latest", "delete"] | None = None,
    ) -> int:
        """Remove old checkpoints. A thread's newest always stays, unless the thread is deleted.

        Args:
            thread_ids: The threads to prune. The default is all that are not running.
            keep_last: Keep this many of each thread's newest checkpoints.
            older_than: Seconds, or a `timedelta`. Keep the checkpoints that are younger, besides those of
                `keep_last`.
            strategy: In place of those two. `"keep_latest"` is `keep_last=1`, and `"delete"` removes the
                threads.

        Returns:
            How many checkpoints were removed.

        Raises:
            ValueError: Nothing says what to prune, or the arguments do not fit together.
            ThreadBusyError: A run held the thread for longer than `busy_timeout`.

        Example:
            await saver.aprune(keep_last=10, older_than=timedelta(days=30))
        """
        removed = await _upkeep.prune(self._threads, thread_ids, keep_last, older_than, strategy)
        if strategy == "delete" and thread_ids:
            await tell_of_deletion(self._threads, [*map(str, thread_ids)])
        return removed

    def prune(
        self,
        thread_ids: Sequence[object] | None = None,
        *,
        keep_last: int | None = None,
        older_than: float | timedelta | None = None,
        strategy: Literal["keep_latest", "delete"] | None = None,
    ) -> int:
        """Remove old checkpoints. A thread's newest always stays, unless the thread is deleted.

        Args:
            thread_ids: The threads to prune. The default is all that are not running.
            keep_last: Keep this many of each thread's newest checkpoints.
            older_than: Seconds, or a `timedelta`. Keep the checkpoints that are younger, besides those of
                `keep_last`.
            strategy: In place of those two. `"keep_latest"` is `keep_last=1`, and `"delete"` removes the
                threads.

        Returns:
            How many checkpoints were removed.

        Raises:
            ValueError: Nothing says what to prune, or the arguments do not fit together.
            ThreadBusyError: A run held the thread for longer than `busy_timeout`.

        Example:
            saver.prune(keep_last=10, older_than=timedelta(days=30))
        """
        return run_blocking(
            BaseCheckpointSaver.aprune(
                self, thread_ids, keep_last=keep_last, older_than=older_than, strategy=strategy
            )
        )

    async def arollback_run(self, thread_id: object, run_id: object) -> None:
        """Remove all that a run stored, as if it had not happened. The thread's usage still counts it.

        Args:
            thread_id: The thread's id.
            run_id: The `run_id` of one of its runs.

        Raises:
            ValueError: There is no such run, or the state that it started from has been pruned.
            ThreadBusyError: A run held the thread for longer than `busy_timeout`.

        Example:
            runs = await saver.alist_runs("1")
            await saver.arollback_run("1", runs[0].run_id)
        """
        await _upkeep.rollback_run(self._threads, str(thread_id), str(run_id))

    def rollback_run(self, thread_id: object, run_id: object) -> None:
        """Remove all that a run stored, as if it had not happened. The thread's usage still counts it.

        Args:
            thread_id: The thread's id.
            run_id: The `run_id` of one of its runs.

        Raises:
            ValueError: There is no such run, or the state that it started from has been pruned.
            ThreadBusyError: A run held the thread for longer than `busy_timeout`.

        Example:
            runs = saver.list_runs("1")
            saver.rollback_run("1", runs[0].run_id)
        """
        run_blocking(BaseCheckpointSaver.arollback_run(self, thread_id, run_id))

    async def abackup(self, path: str | os.PathLike[str]) -> None:
        """Write a consistent copy to a new SQLite file, while runs go on.

        Args:
            path: The new file. `SqliteSaver` opens it.

        Raises:
            FileExistsError: The file exists.

        Example:
            await saver.abackup("backup.db")
        """
        from aiograph.checkpoint._backup import backup

        self._threads.check_open()
        await in_thread(self._threads.backend.attempt, lambda: backup(self._threads, path))

    def backup(self, path: str | os.PathLike[str]) -> None:
        """Write a consistent copy to a new SQLite file, while runs go on.

        Args:
            path: The new file. `SqliteSaver` opens it.

        Raises:
            FileExistsError: The file exists.

        Example:
            saver.backup("backup.db")
        """
        run_blocking(BaseCheckpointSaver.abackup(self, path))

    async def aimport_langgraph(
        self, path: str | os.PathLike[str] | object, *, thread_ids: Sequence[object] | None = None
    ) -> _List[str]:
        """Copy LangGraph's threads into this saver, and skip those that it has already.

        The source is not changed. LangGraph decodes the values, so it must be installed, and the source must
        be one that you trust.

        Args:
            path: LangGraph's SQLite file, its PostgreSQL URL, or one of its savers.
            thread_ids: The threads to copy. The default is all.

        Returns:
            The ids of the threads that were copied.

        Example:
            await saver.aimport_langgraph("langgraph.db")
        """
        from aiograph.checkpoint._langgraph import import_threads

        return await import_threads(self._threads, path, thread_ids)

    def import_langgraph(
        self, path: str | os.PathLike[str] | object, *, thread_ids: Sequence[object] | None = None
    ) -> _List[str]:
        """Copy LangGraph's threads into this saver, and skip those that it has already.

        The source is not changed. LangGraph decodes the values, so it must be installed, and the source must
        be one that you trust.

        Args:
            path: LangGraph's SQLite file, its PostgreSQL URL, or one of its savers.
            thread_ids: The threads to copy. The default is all.

        Returns:
            The ids of the threads that were copied.

        Example:
            saver.import_langgraph("langgraph.db")
        """
        return run_blocking(BaseCheckpointSaver.aimport_langgraph(self, path, thread_ids=thread_ids))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """A checkpoint in LangGraph's shape, read without a graph. Unknown classes are `Placeholder`s.

        Args:
            config: Names the thread, as `{"configurable": {"thread_id": "1"}}`. A `checkpoint_id` in it names
                a checkpoint other than the newest.

        Returns:
            A `CheckpointTuple`, or `None` if there is none.

        Raises:
            ValueError: `config` names no thread.

        Example:
            found = await saver.aget_tuple(config)
        """
        return await _tuples.get(self._threads, config)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """A checkpoint in LangGraph's shape, read without a graph. Unknown classes are `Placeholder`s.

        Args:
            config: Names the thread, as `{"configurable": {"thread_id": "1"}}`. A `checkpoint_id` in it names
                a checkpoint other than the newest.

        Returns:
            A `CheckpointTuple`, or `None` if there is none.

        Raises:
            ValueError: `config` names no thread.

        Example:
            found = saver.get_tuple(config)
        """
        return run_blocking(BaseCheckpointSaver.aget_tuple(self, config))

    async def aget(self, config: RunnableConfig) -> dict[str, Any] | None:
        """The `checkpoint` of `aget_tuple`.

        Args:
            config: Names the thread, as `{"configurable": {"thread_id": "1"}}`. A `checkpoint_id` in it names
                a checkpoint other than the newest.

        Returns:
            A dict with the state under `"channel_values"`, or `None` if there is none.

        Raises:
            ValueError: `config` names no thread.

        Example:
            checkpoint = await saver.aget(config)
        """
        found = await self.aget_tuple(config)
        return found and found.checkpoint

    def get(self, config: RunnableConfig) -> dict[str, Any] | None:
        """The `checkpoint` of `get_tuple`.

        Args:
            config: Names the thread, as `{"configurable": {"thread_id": "1"}}`. A `checkpoint_id` in it names
                a checkpoint other than the newest.

        Returns:
            A dict with the state under `"channel_values"`, or `None` if there is none.

        Raises:
            ValueError: `config` names no thread.

        Example:
            checkpoint = saver.get(config)
        """
        return run_blocking(BaseCheckpointSaver.aget(self, config))

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: Mapping[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        """The checkpoints of a thread, or of all, newest first within each namespace.

        Args:
            config: Names the thread. `None` means all threads.
            filter: Give only checkpoints whose metadata has these values.
            before: The config of a checkpoint. Give only older ones.
            limit: The most checkpoints to give.

        Yields:
            A `CheckpointTuple` for each.

        Example:
            async for found in saver.alist(config, limit=5):
                print(found.metadata["step"])
        """
        listing = _tuples.Listing(self._threads, config, filter, before, limit)
        while page := await listing.next_page():
            for found in page:
                yield found

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: Mapping[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """The checkpoints of a thread, or of all, newest first within each namespace.

        Args:
            config: Names the thread. `None` means all threads.
            filter: Give only checkpoints whose metadata has these values.
            before: The config of a checkpoint. Give only older ones.
            limit: The most checkpoints to give.

        Yields:
            A `CheckpointTuple` for each.

        Example:
            for found in saver.list(config, limit=5):
                print(found.metadata["step"])
        """
        listing = _tuples.Listing(self._threads, config, filter, before, limit)
        while page := run_blocking(listing.next_page()):
            yield from page


def threads_of(saver: object) -> StoredThreads:
    """What the engine, the server and the command line use of a saver. It is no part of the public API."""
    if isinstance(saver, BaseCheckpointSaver):
        return saver._threads
    if not hasattr(saver, "put_writes"):
        raise TypeError(f"Pass a saver, such as open_saver(path_or_url), not a {type(saver).__name__}.")
    from aiograph.checkpoint._adapter import AdaptedThreads

    return AdaptedThreads.of(saver)
