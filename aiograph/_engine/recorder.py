"""What one run hands to its journal and when, and how a stored checkpoint becomes a run's position again."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from aiograph._engine.plan import Join, Plan
from aiograph._engine.schema import Schema, Values
from aiograph._engine.step import Waiting
from aiograph.checkpoint._records import (
    Checkpoint,
    CheckpointEntry,
    Saved,
    Source,
    TaskEntry,
    TaskRecord,
    ViewEntry,
    new_id,
)
from aiograph.errors import StorageError
from aiograph.types import Send

if TYPE_CHECKING:
    from aiograph._engine.run import Run
    from aiograph._engine.task import Task

UNSET = "__unset__"
"""In a checkpoint's metadata: keys with a default that its graph had. Any other such key was added since."""


class Recorder:
    """Under `durability="exit"`, and for an input until it is accepted, a checkpoint is held back."""

    __slots__ = (
        "_at_exit",
        "_held",
        "_late",
        "_stored_id",
        "checkpoint",
        "from_head",
        "hidden",
        "journal",
        "run",
    )

    def __init__(self, run: Run, base: Saved | None, metadata: dict[str, Any]) -> None:
        assert run.session is not None
        schema = run.plan.schema
        if unset := [key for key in schema.defaults if key not in schema.reducers]:
            metadata[UNSET] = unset
        self.journal: Any = run.session.journal(run.ns, base, metadata or None)
        self.run = run
        self.from_head = base is None or base.is_head
        self.checkpoint: Checkpoint | None = None if base is None else base.checkpoint
        self.hidden: Values = {}
        """Stored beside the state but not part of it, such as keys that the schema no longer has."""
        self._at_exit = run.durability == "exit"
        self._stored_id = None if base is None else base.checkpoint.id
        self._held = False
        self._late: dict[str, TaskRecord] = {}

    def end(self) -> None:
        """Let go of the run, so that its state is freed at once and not by the garbage collector."""
        del self.run

    def describe(self, source: Source, step: int, values: Values, tasks: Sequence[Task]) -> Checkpoint:
        """The checkpoint that would follow the current one, with `tasks` due."""
        if self.hidden or self.run.plan.schema.unstored:
            values = self._stored(values)
        due, sends = [], []
        for task in tasks:
            if task.send is None:
                due.append(task.label or task.node.name)
            else:
                sends.append(task.send)
        parent_id = None if self.checkpoint is None else self.checkpoint.id
        checkpoint = Checkpoint(new_id(), parent_id, step, source, values, due, sends or ())
        if sends and self.run.plan.schema.unstored:
            checkpoint.sends = [Send(s.node, self._storable(s.arg), timeout=s.timeout) for s in sends]
        waiting = self.run.waiting
        if waiting.joins:
            checkpoint.joins = [
                (join.target.name, sorted(join.sources), sorted(arrived))
                for join, arrived in waiting.joins.items()
            ]
        if waiting.deferred:
            checkpoint.deferred = [node.name for node in waiting.deferred]
        return checkpoint

    def _stored(self, values: Values) -> Values:
        values = self._storable(values)
        return {**values, **self.hidden} if self.hidden else values

    def _storable(self, state: Any) -> Any:
        unstored = self.run.plan.schema.unstored
        if unstored and type(state) is dict:
            return {key: value for key, value in state.items() if key not in unstored}
        return state

    def save(
        self,
        checkpoint: Checkpoint,
        written: Collection[str] | None = None,
        finished: Sequence[Task] = (),
        *,
        hold: bool = False,
        wake: bool = True,
    ) -> None:
        """Move on to `checkpoint`, which `finished` made."""
        if self._at_exit or hold:
            self._held = True
            self._late.clear()
        else:
            if self._held:
                self.release()
            if written is not None and self.hidden:
                written = [*written, *self.hidden]
            records = [task.to_record() for task in finished if not task.recorded]
            self.journal.append(CheckpointEntry(checkpoint, written, records), wake=wake)
            self._stored_id, self.run.root.touched = checkpoint.id, True
        self.checkpoint = checkpoint

    def release(self) -> None:
        """Store what was held back."""
        if self._held and self.checkpoint is not None:
            self.checkpoint.parent_id = self._stored_id
            self.journal.append(CheckpointEntry(self.checkpoint), wake=False)
            self._stored_id, self._held, self.run.root.touched = self.checkpoint.id, False, True
            for record in self._late.values():
                self.save_record(record)
            self._late.clear()

    def save_record(self, record: TaskRecord) -> None:
        assert self.checkpoint is not None
        if self._held:
            self._late[record.key] = record
        else:
            self.journal.append(TaskEntry(self.checkpoint.id, record))
            self.run.root.touched = True

    def save_task(self, task: Task) -> None:
        """Store how far a task got. If that cannot be stored, the task has failed."""
        try:
            self.save_record(task.to_record())
        except StorageError as error:
            if task.status != "failed" and task.owner is None:
                self.run.failures = (*self.run.failures, task)
            task.interrupts = ()
            task.reject(task.error if task.status == "failed" and task.error else error)
            try:
                self.save_record(task.to_record())
            except StorageError:
                return  # The saver itself is failing, and the run is about to raise that.
        task.recorded = True

    def save_view(self, values: Values) -> None:
        assert self.checkpoint is not None
        self.journal.append(ViewEntry(self.checkpoint.id, self._stored(values)))


def current_values(schema: Schema, stored: Values, metadata: Any) -> tuple[Values, Values]:
    """Stored values under today's schema, and those that it has no key for."""
    values, hidden = {}, {}
    for key, value in stored.items():
        name = schema.renamed.get(key, key)
        if name in schema.keys and (name == key or name not in stored):
            values[name] = value
        else:
            hidden[key] = value
    if len(values) != len(schema.keys):
        unset = [schema.renamed.get(key, key) for key in metadata.get(UNSET, ())]
        for key, make in (*schema.defaults.items(), *schema.empties.items()):
            if key not in values and key not in unset:
                values[key] = make()
    return values, hidden


def current_waiting(plan: Plan, checkpoint: Checkpoint) -> Waiting:
    """The half-done joins and deferred nodes of a checkpoint, in today's graph."""
    waiting = Waiting()
    waiting.deferred = [plan.find(name) for name in checkpoint.deferred]
    for target, sources, arrived in checkpoint.joins:
        if (join := find_join(plan, target, sources)) is not None and (
            names := {plan.find(name).name for name in arrived} & join.sources
        ):
            waiting.joins[join] = names
    return waiting


def find_join(plan: Plan, target: str, sources: Sequence[str]) -> Join | None:
    """The join that a stored one has become: the one into its target that shares most sources with it."""
    node, names = plan.find(target), {plan.find(name).name for name in sources}
    joins = (join for join in plan.joins if join.target is node and join.sources & names)
    return min(joins, key=lambda join: len(join.sources ^ names), default=None)
