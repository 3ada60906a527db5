"""Reading a thread: stored checkpoints as `StateSnapshot`s. No node, router or reducer is called."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from typing import Any

from aiograph._engine import claims, payloads
from aiograph._engine.discovery import mentions, plan_at, plans_in
from aiograph._engine.options import TASK_KEY, checkpoint_of, merge_configs, thread_of
from aiograph._engine.plan import Plan
from aiograph._engine.recorder import current_values, not_found, unanswered_in
from aiograph._engine.run import select, task_path
from aiograph._ids import task_id, without_ids
from aiograph._suggest import suggest
from aiograph.checkpoint._records import Checkpoint, Saved, TaskRecord
from aiograph.checkpoint.base import BaseCheckpointSaver, threads_of
from aiograph.constants import ROOT, START
from aiograph.types import PregelTask, StateSnapshot

_FIRST_PAGE, _LARGEST_PAGE = 4, 64


def task_keys(checkpoint: Checkpoint) -> list[tuple[str, str, int | None]]:
    """The key, node name and `Send` index of each task that is due."""
    return [(name, name, None) for name in checkpoint.due] + [
        (f"{send.node}:{index}", send.node, index) for index, send in enumerate(checkpoint.sends)
    ]


class ThreadReader:
    """Reads one thread. Without a plan, it shows what is stored as it is."""

    def __init__(
        self, saver: BaseCheckpointSaver, config: Any, plan: Plan | None = None, *, lenient: bool = False
    ) -> None:
        self.config = merge_configs(plan.config if plan else None, config)
        self.thread_id = thread_of(self.config)
        where = self.config["configurable"]
        in_node = TASK_KEY in where  # A node's config names its task's namespace, which is not its graph's.
        self.ns: str = "" if in_node else where.get("checkpoint_ns") or ""
        self.checkpoint_id = checkpoint_of(self.config)
        self._threads, self._plan = threads_of(saver), plan
        self._how: Any = {"types": () if plan is None else plan.schema.classes, "lenient": lenient}
        self._has_subgraph: dict[int, list[Plan]] = {}

    async def load(self, ns: str, checkpoint_id: str | None) -> Saved | None:
        saved: Saved | None = await self._threads.load(self.thread_id, ns, checkpoint_id, **self._how)
        if saved is None and checkpoint_id is not None:
            raise not_found(self.thread_id, ns, checkpoint_id)
        return saved

    def names_of(self, key: str, saved: Saved) -> list[str]:
        """The names under which a key may be stored, today's first."""
        plan = self._plan and plan_at(self._plan, self.ns, mentions(saved.checkpoint))
        if plan is None:
            return [key]
        if key not in plan.schema.keys:
            raise ValueError(f"The state has no key {key!r}. {suggest(key, plan.schema.keys)}")
        return [key, *(old for old, new in plan.schema.renamed.items() if new == key)]

    async def state(self, *, subgraphs: bool = False) -> StateSnapshot:
        await claims.see_own_writes(self._threads, self.thread_id)
        snapshot = await self._state(self.ns, self.checkpoint_id, subgraphs)
        return snapshot or StateSnapshot({}, (), self.config, None, None, None, (), ())

    async def _state(self, ns: str, checkpoint_id: str | None, subgraphs: bool) -> StateSnapshot | None:
        saved = await self.load(ns, checkpoint_id)
        if saved is None:
            return None
        snapshot = self.snapshot(ns, saved, latest=checkpoint_id is None)
        if not subgraphs:
            return snapshot
        tasks = []
        for task in snapshot.tasks:
            inner = task.state and await self._state(task.state["configurable"]["checkpoint_ns"], None, True)
            tasks.append(task._replace(state=inner))
        return snapshot._replace(tasks=tuple(tasks))

    async def history(
        self,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Any = None,
        limit: int | None = None,
        oldest_first: bool = False,
    ) -> AsyncGenerator[list[StateSnapshot], None]:
        """Pages of snapshots, each read only when it is asked for."""
        if limit is not None and limit < 0:
            raise ValueError(f"limit cannot be negative, but it is {limit}.")
        await claims.see_own_writes(self._threads, self.thread_id)
        if self.checkpoint_id is not None:
            yield [self.snapshot(self.ns, s) for s in [await self.load(self.ns, self.checkpoint_id)] if s]
            return
        async for page in self.pages(filter, before and checkpoint_of(before), limit, oldest_first):
            yield [self.snapshot(self.ns, saved) for saved in page]

    async def pages(
        self, filter: Mapping[str, Any] | None, before: str | None, limit: int | None, oldest_first: bool
    ) -> AsyncGenerator[list[Saved], None]:
        after, size = None, _FIRST_PAGE
        while limit != 0:
            size = size if limit is None else min(size, limit)
            page = await self._threads.page(
                self.thread_id,
                self.ns,
                before=before,
                after=after,
                limit=size,
                oldest_first=oldest_first,
                filter=filter,
                **self._how,
            )
            if page:
                last = page[-1].checkpoint.id
                before, after = (before, last) if oldest_first else (last, None)
                yield page
            if len(page) < size:
                return
            limit = None if limit is None else limit - len(page)
            size = min(size * 2, _LARGEST_PAGE)

    def snapshot(self, ns: str, saved: Saved, *, latest: bool = False) -> StateSnapshot:
        """The `latest` state includes the finished tasks of an unfinished step; no other does."""
        checkpoint = saved.checkpoint
        plan = self._plan and plan_at(self._plan, ns, mentions(checkpoint))
        values = saved.view if latest and saved.view is not None else checkpoint.values
        tasks, next = [], []
        for key, name, index in task_keys(checkpoint):
            record = saved.tasks.get(key)
            tasks.append(self._task(plan, ns, checkpoint, key, name, index, record, latest))
            if record is None or record.status != "done" or not (latest or "edited" in (record.result or ())):
                next.append(tasks[-1].name)
        parents = checkpoint.metadata.get("parents")
        return StateSnapshot(
            values=shown_values(plan, values, checkpoint),
            next=tuple(next or (task.name for task in tasks)),  # The barrier itself is still to come.
            config=payloads.position(self.thread_id, ns, checkpoint.id, parents),
            metadata=payloads.metadata_of(checkpoint),
            created_at=payloads.timestamp(checkpoint.created_at),
            parent_config=None
            if checkpoint.parent_id is None
            else payloads.position(self.thread_id, ns, checkpoint.parent_id, parents),
            tasks=tuple(tasks),
            interrupts=tuple(question for task in tasks for question in task.interrupts),
        )

    def _task(
        self,
        plan: Plan | None,
        ns: str,
        checkpoint: Checkpoint,
        key: str,
        name: str,
        index: int | None,
        record: TaskRecord | None,
        latest: bool,
    ) -> PregelTask:
        id = task_id(checkpoint.origin or checkpoint.id, key)
        record = record or TaskRecord(key, "pending")
        notes = record.result or {}
        inner_ns = notes.get("subgraph")
        if plan is not None:
            node = plan.find(name)
            if inner_ns is None and (inner := self._subplans(node.body.source)):
                inner_ns = f"{ns}|{name}:{id}" if ns else f"{name}:{id}"
                if inner[0].checkpointer is True:
                    inner_ns = without_ids(inner_ns)
            name, index = node.name, None if node is plan.entry else index
        keys = () if plan is None else plan.stream_keys
        failed = record.status == "failed" or "handler" in notes
        return PregelTask(
            id=id,
            name=name,
            path=task_path(name, None if name == START else index),
            error=record.errors[-1] if failed and record.errors else None,
            interrupts=tuple(unanswered_in(record) if latest else record.interrupts),
            state=inner_ns and {"configurable": {"thread_id": self.thread_id, "checkpoint_ns": inner_ns}},
            result=payloads.result_of(record.writes or (), keys) if record.status == "done" else None,
        )

    def _subplans(self, source: Any) -> list[Plan]:
        if id(source) not in self._has_subgraph:
            self._has_subgraph[id(source)] = [p for p in plans_in(source) if p.checkpointer is not False]
        return self._has_subgraph[id(source)]


def shown_values(plan: Plan | None, values: dict[str, Any], checkpoint: Checkpoint) -> Any:
    if plan is None:
        return values[ROOT] if ROOT in values else {k: v for k, v in values.items() if k != "__writes__"}
    return select(current_values(plan.schema, values, checkpoint.metadata)[0], plan.stream_keys)
