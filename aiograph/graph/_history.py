"""Reading and editing the threads of a compiled graph."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, TypeAlias

from aiograph._engine import editing
from aiograph._engine.options import Options, check_choice
from aiograph._engine.plan import HasPlan, OnBusy
from aiograph._waits import iterate, run_blocking
from aiograph.types import KeyWrite, RunnableConfig, StateSnapshot, StateUpdate

if TYPE_CHECKING:
    from aiograph._engine.snapshots import ThreadReader
    from aiograph.types import SnapshotMetadata, StateValues

    # Without `| Any`, mypy rejects `(snapshot.metadata or {}).get("step")`.
    Snapshot: TypeAlias = StateSnapshot[StateValues | Any, SnapshotMetadata | Any]


class History(HasPlan):
    def _reader(self, config: Mapping[str, Any]) -> ThreadReader:
        from aiograph._engine.snapshots import ThreadReader  # A graph without a saver loads no storage.

        return ThreadReader(self._plan.saver, config, self._plan)

    async def aget_state(self, config: Mapping[str, Any], *, subgraphs: bool = False) -> Snapshot:
        """The thread's newest snapshot, or the one that `config` names.

        With `subgraphs=True`, the `state` of each task that runs a subgraph is that subgraph's snapshot.
        """
        return await self._reader(config).state(subgraphs=subgraphs)

    def get_state(self, config: Mapping[str, Any], *, subgraphs: bool = False) -> Snapshot:
        """`aget_state` for sync code."""
        return run_blocking(self.aget_state(config, subgraphs=subgraphs))

    async def aget_state_history(
        self,
        config: Mapping[str, Any],
        *,
        filter: Mapping[str, Any] | None = None,
        before: Mapping[str, Any] | None = None,
        limit: int | None = None,
        oldest_first: bool = False,
    ) -> AsyncGenerator[Snapshot, None]:
        """The thread's snapshots, newest first, read a page at a time.

        `filter` is matched against their metadata, and `before` is the config of a snapshot.
        """
        pages = self._reader(config).history(
            filter=filter, before=before, limit=limit, oldest_first=oldest_first
        )
        async for page in pages:
            for snapshot in page:
                yield snapshot

    def get_state_history(
        self,
        config: Mapping[str, Any],
        *,
        filter: Mapping[str, Any] | None = None,
        before: Mapping[str, Any] | None = None,
        limit: int | None = None,
        oldest_first: bool = False,
    ) -> Generator[Snapshot, None, None]:
        """`aget_state_history` for sync code."""
        pages = self._reader(config).history(
            filter=filter, before=before, limit=limit, oldest_first=oldest_first
        )
        with closing(iterate(pages)) as sync_pages:
            for page in sync_pages:
                yield from page

    async def aget_key_history(self, config: Mapping[str, Any], key: str) -> AsyncGenerator[KeyWrite, None]:
        """Each write to `key` that led to the thread's newest snapshot or the one named, newest first."""
        from aiograph._engine.provenance import key_history

        async for write in key_history(self._reader(config), key):
            yield write

    def get_key_history(self, config: Mapping[str, Any], key: str) -> Generator[KeyWrite, None, None]:
        """`aget_key_history` for sync code."""
        return iterate(self.aget_key_history(config, key))

    async def aupdate_state(
        self,
        config: Mapping[str, Any],
        values: Any,
        as_node: str | None = None,
        task_id: str | None = None,
        *,
        on_busy: OnBusy | None = None,
        busy_timeout: float | None = None,
    ) -> RunnableConfig:
        """Write `values` through the reducers as a new snapshot, and return its config.

        Without `as_node`, what is due stays due, pending questions included, but a router that has just
        chosen the next node chooses again. With it, the run goes on as if that node had just finished.
        """
        updates = [[StateUpdate(values, as_node, task_id)]]
        return await self.abulk_update_state(config, updates, on_busy=on_busy, busy_timeout=busy_timeout)

    def update_state(
        self,
        config: Mapping[str, Any],
        values: Any,
        as_node: str | None = None,
        task_id: str | None = None,
        *,
        on_busy: OnBusy | None = None,
        busy_timeout: float | None = None,
    ) -> RunnableConfig:
        """`aupdate_state` for sync code."""
        return run_blocking(
            self.aupdate_state(config, values, as_node, task_id, on_busy=on_busy, busy_timeout=busy_timeout)
        )

    async def abulk_update_state(
        self,
        config: Mapping[str, Any],
        supersteps: Sequence[Sequence[StateUpdate]],
        *,
        on_busy: OnBusy | None = None,
        busy_timeout: float | None = None,
    ) -> RunnableConfig:
        """Make one snapshot for each list of updates, and return the config of the last."""
        check_choice("on_busy", on_busy, OnBusy)
        return await editing.update(
            self._plan, config, supersteps, Options(on_busy=on_busy, busy_timeout=busy_timeout)
        )

    def bulk_update_state(
        self,
        config: Mapping[str, Any],
        supersteps: Sequence[Sequence[StateUpdate]],
        *,
        on_busy: OnBusy | None = None,
        busy_timeout: float | None = None,
    ) -> RunnableConfig:
        """`abulk_update_state` for sync code."""
        return run_blocking(
            self.abulk_update_state(config, supersteps, on_busy=on_busy, busy_timeout=busy_timeout)
        )
