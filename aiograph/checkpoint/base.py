"""What every saver can do. Each async method has a sync twin without the `a`."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import wraps
from typing import Any, Concatenate, Generic, Literal, ParamSpec, Self, TypedDict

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
_P = ParamSpec("_P")
_T = TypeVar("_T")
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


def _blocking(
    method: Callable[Concatenate[Any, _P], Coroutine[Any, Any, _T]],
) -> Callable[Concatenate[Any, _P], _T]:
    @wraps(method)
    def twin(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return run_blocking(method(self, *args, **kwargs))

    twin.__name__ = method.__name__[1:]
    twin.__qualname__ = f"BaseCheckpointSaver.{twin.__name__}"
    return twin


class BaseCheckpointSaver(Generic[_Version]):
    """Keeps threads in a `Backend`. One saver serves any number of graphs, threads and event loops.

    `cipher` encrypts all that is stored except ids, names, statuses and a thread's times. `listed_keys`
    are the keys of `configurable` to store as metadata. A call waits `busy_timeout` seconds for a thread
    that another run holds. A process that stalls for `lease` seconds can lose its threads to another.
    `in_place="never"` promises that no value of a state or a result is changed in place, which saves
    looking for such changes. `"check"` raises where that promise would be broken.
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
        self._open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        await self.asetup()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def asetup(self) -> None:
        """Open the database and create the tables now. Otherwise the first use does."""
        await self._threads.read(lambda rows: None)

    def close(self) -> None:
        """Commit what is queued and close the saver's own connections. Exiting does the same."""
        self._threads.close()

    async def aclose(self) -> None:
        """`close`, without blocking the loop."""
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
        """The threads that match all that is given, the most recently updated first."""
        return await _upkeep.list_threads(self._threads, status, metadata, graph, limit, offset)

    async def aget_thread(self, thread_id: object) -> ThreadInfo | None:
        """Where a thread stands, or `None` if there is no such thread."""
        return (await _upkeep.get_threads(self._threads, [str(thread_id)])).get(str(thread_id))

    async def alist_runs(self, thread_id: object) -> _List[RunRecord]:
        """A thread's runs, newest first."""
        return await _upkeep.list_runs(self._threads, str(thread_id))

    async def adelete_thread(self, thread_id: object) -> None:
        """Remove a thread, if it exists. Like every change, this waits for a run that holds it."""
        await tell_of_deletion(self._threads, [str(thread_id)])
        await _upkeep.delete_thread(self._threads, str(thread_id))

    async def acopy_thread(
        self, source_thread_id: object, target_thread_id: object, *, to: BaseCheckpointSaver | None = None
    ) -> None:
        """Copy a thread with its history to a new id, in this saver or in the saver `to`."""
        target = self._threads if to is None else threads_of(to)
        await _upkeep.copy_thread(self._threads, str(source_thread_id), target, str(target_thread_id))

    async def acopy_threads(self, *, to: BaseCheckpointSaver) -> _List[str]:
        """Copy every thread that the saver `to` lacks, and return their ids. It is safe to repeat."""
        return await _upkeep.copy_threads(self._threads, threads_of(to))

    async def aprune(
        self,
        thread_ids: Sequence[object] | None = None,
        *,
        keep_last: int | None = None,
        older_than: float | timedelta | None = None,
        strategy: Literal["keep_latest", "delete"] | None = None,
    ) -> int:
        """Remove old checkpoints of these threads, or of all, and return how many.

        A checkpoint stays if it is one of the `keep_last` newest or is not `older_than` this many seconds.
        The newest always stays. `strategy="keep_latest"` is `keep_last=1`; `"delete"` removes the threads.
        """
        removed = await _upkeep.prune(self._threads, thread_ids, keep_last, older_than, strategy)
        if strategy == "delete" and thread_ids:
            await tell_of_deletion(self._threads, [*map(str, thread_ids)])
        return removed

    async def arollback_run(self, thread_id: object, run_id: object) -> None:
        """Remove all that a run stored, as if it had not happened. The thread's usage still counts it."""
        await _upkeep.rollback_run(self._threads, str(thread_id), str(run_id))

    async def abackup(self, path: str | os.PathLike[str]) -> None:
        """Write a consistent copy to a new SQLite file, while runs go on."""
        from aiograph.checkpoint._backup import backup

        self._threads.check_open()
        await in_thread(self._threads.backend.attempt, lambda: backup(self._threads, path))

    async def aimport_langgraph(
        self, path: str | os.PathLike[str] | object, *, thread_ids: Sequence[object] | None = None
    ) -> _List[str]:
        """Copy LangGraph's threads from a SQLite file, a PostgreSQL URL or a saver, and return their ids.

        The source is not changed, and threads that this saver has already are skipped. LangGraph decodes
        the values, so it must be installed, and the source must be one that you trust.
        """
        from aiograph.checkpoint._langgraph import import_threads

        return await import_threads(self._threads, path, thread_ids)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """The checkpoint that `config` names, or its thread's newest. Unknown classes are `Placeholder`s."""
        return await _tuples.get(self._threads, config)

    async def aget(self, config: RunnableConfig) -> dict[str, Any] | None:
        """The `checkpoint` of `aget_tuple`."""
        found = await self.aget_tuple(config)
        return found and found.checkpoint

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: Mapping[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        """The checkpoints of a thread, or of all, newest first within each namespace."""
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
        """The sync twin of `alist`."""
        listing = _tuples.Listing(self._threads, config, filter, before, limit)
        while page := run_blocking(listing.next_page()):
            yield from page

    _open = _blocking(asetup)
    setup = _open
    list_threads = _blocking(alist_threads)
    get_thread = _blocking(aget_thread)
    list_runs = _blocking(alist_runs)
    delete_thread = _blocking(adelete_thread)
    copy_thread = _blocking(acopy_thread)
    copy_threads = _blocking(acopy_threads)
    prune = _blocking(aprune)
    rollback_run = _blocking(arollback_run)
    backup = _blocking(abackup)
    import_langgraph = _blocking(aimport_langgraph)
    get_tuple = _blocking(aget_tuple)
    get = _blocking(aget)


def threads_of(saver: object) -> StoredThreads:
    """What the engine, the server and the command line use of a saver. It is no part of the public API."""
    if isinstance(saver, BaseCheckpointSaver):
        return saver._threads
    if not hasattr(saver, "put_writes"):
        raise TypeError(f"Pass a saver, such as open_saver(path_or_url), not a {type(saver).__name__}.")
    from aiograph.checkpoint._adapter import AdaptedThreads

    return AdaptedThreads.of(saver)
