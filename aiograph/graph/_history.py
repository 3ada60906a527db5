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
else:
    Snapshot = StateSnapshot


class History(HasPlan):
    def _reader(self, config: Mapping[str, Any]) -> ThreadReader:
        from aiograph._engine.snapshots import ThreadReader  # A graph without a saver loads no storage.

        return ThreadReader(self._plan.saver, config, self._plan)

    async def aget_state(self, config: Mapping[str, Any], *, subgraphs: bool = False) -> Snapshot:
        """The thread's newest snapshot, or the one that `config` names.

        Args:
            config: Names the thread, as `{"configurable": {"thread_id": "1"}}`. A snapshot's own `config`
                names that snapshot.
            subgraphs: Make the `state` of each task that runs a subgraph that subgraph's snapshot.

        Returns:
            A `StateSnapshot`. For a thread that does not exist, its `values` are empty.

        Raises:
            ValueError: The graph has no saver, or `config` has no `thread_id`.
            CheckpointNotFoundError: `config` names a snapshot that the thread does not have.

        Example:
            snapshot = await graph.aget_state(config)
            print(snapshot.values, snapshot.next, snapshot.interrupts)
        """
        return await self._reader(config).state(subgraphs=subgraphs)

    def get_state(self, config: Mapping[str, Any], *, subgraphs: bool = False) -> Snapshot:
        """The thread's newest snapshot, or the one that `config` names.

        Args:
            config: Names the thread, as `{"configurable": {"thread_id": "1"}}`. A snapshot's own `config`
                names that snapshot.
            subgraphs: Make the `state` of each task that runs a subgraph that subgraph's snapshot.

        Returns:
            A `StateSnapshot`. For a thread that does not exist, its `values` are empty.

        Raises:
            ValueError: The graph has no saver, or `config` has no `thread_id`.
            CheckpointNotFoundError: `config` names a snapshot that the thread does not have.

        Example:
            snapshot = graph.get_state(config)
            print(snapshot.values, snapshot.next, snapshot.interrupts)
        """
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

        Args:
            config: Names the thread, as `{"configurable": {"thread_id": "1"}}`.
            filter: Give only snapshots whose `metadata` has these values, such as `{"source": "update"}`.
            before: The `config` of a snapshot. Give only older ones.
            limit: The most snapshots to give.
            oldest_first: Reverse the order.

        Yields:
            Each `StateSnapshot`. Pass its `config` to a call to run again from there.

        Raises:
            ValueError: The graph has no saver, or `config` has no `thread_id`.

        Example:
            async for snapshot in graph.aget_state_history(config, limit=10):
                print(snapshot.metadata["step"], snapshot.next)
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
        """The thread's snapshots, newest first, read a page at a time.

        Args:
            config: Names the thread, as `{"configurable": {"thread_id": "1"}}`.
            filter: Give only snapshots whose `metadata` has these values, such as `{"source": "update"}`.
            before: The `config` of a snapshot. Give only older ones.
            limit: The most snapshots to give.
            oldest_first: Reverse the order.

        Yields:
            Each `StateSnapshot`. Pass its `config` to a call to run again from there.

        Raises:
            ValueError: The graph has no saver, or `config` has no `thread_id`.

        Example:
            for snapshot in graph.get_state_history(config, limit=10):
                print(snapshot.metadata["step"], snapshot.next)
        """
        pages = self._reader(config).history(
            filter=filter, before=before, limit=limit, oldest_first=oldest_first
        )
        with closing(iterate(pages)) as sync_pages:
            for page in sync_pages:
                yield from page

    async def aget_key_history(self, config: Mapping[str, Any], key: str) -> AsyncGenerator[KeyWrite, None]:
        """Each write to `key` that led to the thread's newest snapshot or the one named, newest first.

        Args:
            config: Names the thread, as `{"configurable": {"thread_id": "1"}}`.
            key: A key of the state.

        Yields:
            A `KeyWrite` for each: which node wrote what, and the value that followed.

        Raises:
            ValueError: The state has no such key, or the graph has no saver.

        Example:
            async for write in graph.aget_key_history(config, "text"):
                print(write.step, write.node, write.update)
        """
        from aiograph._engine.provenance import key_history

        async for write in key_history(self._reader(config), key):
            yield write

    def get_key_history(self, config: Mapping[str, Any], key: str) -> Generator[KeyWrite, None, None]:
        """Each write to `key` that led to the thread's newest snapshot or the one named, newest first.

        Args:
            config: Names the thread, as `{"configurable": {"thread_id": "1"}}`.
            key: A key of the state.

        Yields:
            A `KeyWrite` for each: which node wrote what, and the value that followed.

        Raises:
            ValueError: The state has no such key, or the graph has no saver.

        Example:
            for write in graph.get_key_history(config, "text"):
                print(write.step, write.node, write.update)
        """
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

        No node runs. Continue with `ainvoke(None, config)`.

        Args:
            config: Names the thread, as `{"configurable": {"thread_id": "1"}}`. With a past snapshot's
                `config`, the edit starts a new branch from there.
            values: An update, as a node would return it.
            as_node: Go on as if this node had just returned `values`. Without it, what is due stays due,
                pending questions included. If the last step ended with a router, that runs again on the
                edited state.
            task_id: The task that counts as finished, where several tasks of `as_node` are due.
            on_busy: `"wait"` or `"reject"`, if another run holds the thread. The default is that of
                `compile`.
            busy_timeout: The most seconds to wait for the thread.

        Returns:
            The config of the new snapshot.

        Raises:
            InvalidUpdateError: The values cannot be applied, or the graph has no such node.
            ThreadBusyError: Another run holds the thread, and the wait is over or was not allowed.
            ValueError: The graph has no saver, or `config` has no `thread_id`.

        Example:
            await graph.aupdate_state(config, {"text": "Corrected"}, as_node="draft")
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
        """Write `values` through the reducers as a new snapshot, and return its config.

        No node runs. Continue with `invoke(None, config)`.

        Args:
            config: Names the thread, as `{"configurable": {"thread_id": "1"}}`. With a past snapshot's
                `config`, the edit starts a new branch from there.
            values: An update, as a node would return it.
            as_node: Go on as if this node had just returned `values`. Without it, what is due stays due,
                pending questions included. If the last step ended with a router, that runs again on the
                edited state.
            task_id: The task that counts as finished, where several tasks of `as_node` are due.
            on_busy: `"wait"` or `"reject"`, if another run holds the thread. The default is that of
                `compile`.
            busy_timeout: The most seconds to wait for the thread.

        Returns:
            The config of the new snapshot.

        Raises:
            InvalidUpdateError: The values cannot be applied, or the graph has no such node.
            ThreadBusyError: Another run holds the thread, and the wait is over or was not allowed.
            ValueError: The graph has no saver, or `config` has no `thread_id`.

        Example:
            graph.update_state(config, {"text": "Corrected"}, as_node="draft")
        """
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
        """Make one snapshot for each list of updates, all or none, and return the config of the last.

        Args:
            config: Names the thread, as `{"configurable": {"thread_id": "1"}}`.
            supersteps: For each snapshot, a list of `StateUpdate`s. In a list of several, each needs an
                `as_node`.
            on_busy: `"wait"` or `"reject"`, if another run holds the thread. The default is that of
                `compile`.
            busy_timeout: The most seconds to wait for the thread.

        Returns:
            The config of the last snapshot.

        Raises:
            InvalidUpdateError: The values cannot be applied, or the graph has no such node.
            ThreadBusyError: Another run holds the thread, and the wait is over or was not allowed.
            ValueError: The graph has no saver, or `config` has no `thread_id`.

        Example:
            steps = [[StateUpdate({"text": "Hi"}, "draft")], [StateUpdate({"text": "Hi!"}, "review")]]
            await graph.abulk_update_state(config, steps)
        """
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
        """Make one snapshot for each list of updates, all or none, and return the config of the last.

        Args:
            config: Names the thread, as `{"configurable": {"thread_id": "1"}}`.
            supersteps: For each snapshot, a list of `StateUpdate`s. In a list of several, each needs an
                `as_node`.
            on_busy: `"wait"` or `"reject"`, if another run holds the thread. The default is that of
                `compile`.
            busy_timeout: The most seconds to wait for the thread.

        Returns:
            The config of the last snapshot.

        Raises:
            InvalidUpdateError: The values cannot be applied, or the graph has no such node.
            ThreadBusyError: Another run holds the thread, and the wait is over or was not allowed.
            ValueError: The graph has no saver, or `config` has no `thread_id`.

        Example:
            steps = [[StateUpdate({"text": "Hi"}, "draft")], [StateUpdate({"text": "Hi!"}, "review")]]
            graph.bulk_update_state(config, steps)
        """
        return run_blocking(
            self.abulk_update_state(config, supersteps, on_busy=on_busy, busy_timeout=busy_timeout)
        )
