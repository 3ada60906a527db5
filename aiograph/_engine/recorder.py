"""Between positions and what a saver stores: checkpoints, task records, and the state that a pause shows."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from aiograph._core.position import EMPTY, Finished, Outcome, Position, Target, Write, with_due
from aiograph._core.schema import Schema, Values
from aiograph._core.step import OWN_WRITES, replayed
from aiograph._core.updates import is_pairs
from aiograph._core.wiring import Join, Wiring
from aiograph._excluded import LEFT_OUT
from aiograph.checkpoint._records import (
    UNREDUCED,
    Checkpoint,
    CheckpointEntry,
    Entry,
    Saved,
    Source,
    TaskEntry,
    TaskRecord,
    ViewEntry,
    WakeEntry,
    new_id,
)
from aiograph.constants import START
from aiograph.errors import CheckpointNotFoundError, StorageError, UnstorableValueError
from aiograph.types import Command, Interrupt, Send

if TYPE_CHECKING:
    from aiograph.checkpoint._log import ThreadLog

UNSET = "__unset__"
"""In a checkpoint's metadata: keys with a default that its graph had. Any other such key was added since."""
_SMALL = {int, float, bool, type(None)}
_EDITS = ("update", "fork")
"""The sources of checkpoints that begin a branch under their own id."""


class Recorder:
    """Stores the positions of one graph's run. Each method stores all that it is given, or nothing."""

    __slots__ = (
        *("_input", "_is_subgraph", "_journal", "_kept_back", "_returned", "_schema", "_stored"),
        *("checkpoint", "log"),
    )

    def __init__(
        self, log: ThreadLog, ns: str, schema: Schema, base: Saved | None, metadata: dict[str, Any]
    ) -> None:
        if schema.unstorable:
            raise UnstorableValueError(
                f"The state's field {min(schema.unstorable)!r} has exclude=True, so it is not stored, and it "
                "has no default to load as. Give it a default, or pass its value in the call's context."
            )
        if unset := [key for key in schema.defaults if key not in schema.reducers]:
            metadata = {**metadata, UNSET: unset}
        self.log, self._journal = log, log.journal(ns, base, metadata or None)
        self._schema, self._is_subgraph = schema, bool(ns)
        self._input: tuple[CheckpointEntry, ...] = ()
        self._returned: Sequence[WakeEntry] = ()
        self._stored: dict[str, Outcome] = {}
        self._kept_back: tuple[tuple[str, Outcome], ...] = ()
        self.checkpoint = None if base is None else base.checkpoint
        """Where the run stands."""

    @property
    def holds_input(self) -> bool:
        return bool(self._input)

    @property
    def has_finished_work(self) -> bool:
        """Whether a node or a call of this step is stored as done, and so will not run again."""
        return any(outcome.status == "done" for outcome in self._stored.values())

    def hold_input(self, position: Position, returned: Sequence[WakeEntry]) -> None:
        """An input is stored with whatever comes next, so one that the graph refuses leaves no trace.

        With it go the events that are `returned` from the tasks that it replaces.
        """
        self._returned = returned
        self.checkpoint = self._describe(position, "input", self.checkpoint)
        self._input = (CheckpointEntry(self.checkpoint),)

    @property
    def input(self) -> object:
        """What will be stored of the input that it holds."""
        return self._input[0].checkpoint.sends[0].arg

    def large_of(
        self, writes: Iterable[Write], result: Any = None, targets: Iterable[Target] = ()
    ) -> list[object]:
        """What will be stored of these, if that is so large that it is encoded ahead."""
        if self._input:  # These are the input's, which was encoded ahead by itself.
            writes = ()
        if not self._schema.stores_all:
            writes, result = self._storable_writes(writes), self._storable_commands(result)
            targets = map(self._storable, targets)
        values = [] if result is None else [result]
        for _, value in writes:
            if type(value) not in _SMALL:
                values.append(value)
        for target in targets:
            if not isinstance(target, str):
                values.append(target.arg)
        return values if values and self.log.are_large(values) else []

    def large_in(self, position: Position) -> list[object]:
        """`large_of` for a position that an edit or a command has made."""
        sends = [due.send for due in position.due if due.send is not None]
        answers = [outcome.answers for outcome in position.outcomes.values() if outcome.answers]
        return self.large_of(
            position.values.items(), [answer for each in answers for answer in each.values()], sends
        )

    def save_input(self) -> None:
        self._append()

    def save_step(
        self,
        position: Position,
        written: Collection[str] | None,
        finished: Finished,
        begun: Mapping[str, Outcome],
        *,
        wake: bool,
    ) -> None:
        """Store the position that `finished` led to, with the work that has `begun` early.

        With `written=None`, every key may have changed.
        """
        checkpoint, stored, records = self._describe(position, "loop", self.checkpoint), self._stored, []
        for due, outcome in finished:
            if not stored or stored.get(due.key) is not outcome:
                records.append(self._record(due.key, outcome))
        if written is not None and position.hidden:
            written = [*written, *position.hidden]
        entry = CheckpointEntry(checkpoint, written, records)
        early = [TaskEntry(checkpoint.id, self._record(*pair)) for pair in begun.items()] if begun else ()
        if self._input:
            untouched = not self._is_subgraph and self._ran_only_ours(position, finished)
            self._journal.append(*self._input, entry, *early, *self._returned, wake=wake, untouched=untouched)
            self._input = ()
        else:
            self._journal.append(entry, *early, wake=wake)
        self.checkpoint, self._kept_back = checkpoint, ()
        stored.clear()
        if begun:
            stored.update(begun)

    def _ran_only_ours(self, position: Position, finished: Finished) -> bool:
        """Whether an input was taken without a router, a reducer or a class of the program's."""
        (due, outcome), schema = finished[0], self._schema
        if due.node.name != START or due.node.routers:
            return False
        for key, value in outcome.writes or ():
            is_added = schema.reducers.get(key) is operator.add
            if key in schema.with_own_reducer or (
                is_added and not type(value) is type(position.values[key]) is list
            ):
                return False
        return schema.is_dict

    def save_edits(self, edits: Sequence[tuple[Position, Source]], *also: WakeEntry) -> None:
        """Store positions that no step made, each with how far its tasks have got."""
        entries: list[CheckpointEntry | TaskEntry] = []
        checkpoint = self.checkpoint
        for position, source in edits:
            checkpoint = self._describe(position, source, checkpoint, position.branch)
            entries.append(CheckpointEntry(checkpoint))
            entries += [TaskEntry(checkpoint.id, self._record(*pair)) for pair in position.outcomes.items()]
        self._append(*entries, *also)
        self.checkpoint, self._stored = checkpoint, {**edits[-1][0].outcomes}

    def save_outcomes(self, outcomes: Mapping[str, Outcome], *also: WakeEntry) -> None:
        assert self.checkpoint is not None
        entries = []
        for key, outcome in outcomes.items():
            if self._stored.get(key) is not outcome:
                entries.append(TaskEntry(self.checkpoint.id, self._record(key, outcome)))
        if entries or also:
            self._append(*entries, *also)
            self._stored.update(outcomes)

    def keep_back(self, key: str, outcome: Outcome) -> None:
        """Store a call's outcome with whatever comes next, unless that is the end of its step."""
        self._kept_back += ((key, outcome),)

    def knows(self, outcomes: Mapping[str, Outcome]) -> None:
        """These were loaded, so they need not be stored again."""
        self._stored.update(outcomes)

    def save_view(self, position: Position, shown: Values | None) -> None:
        """Store the state that `get_state` shows for a stopped step. `None` is the checkpoint's own."""
        assert self.checkpoint is not None
        values = None if shown is None else self._values(shown, position.hidden)
        self._append(ViewEntry(self.checkpoint.id, values))

    def as_recorded(self, position: Position) -> Values:
        """The state that a resume would start from, without what the step has since changed in place."""
        assert self.checkpoint is not None
        self._append()
        values = current_values(self._schema, self._journal.recorded(), self.checkpoint.metadata)[0]
        return with_unstored(self._schema, values, position.values)

    def _append(self, *entries: Entry) -> None:
        if self._kept_back and self.checkpoint is not None:
            calls, self._kept_back = self._kept_back, ()
            with suppress(UnstorableValueError):  # Its node's writes are refused for the same reason.
                self._journal.append(*(TaskEntry(self.checkpoint.id, self._record(*pair)) for pair in calls))
        if self._input:  # Events come last, and those that are returned may be taken again at once.
            ordered = sorted((*self._returned, *entries), key=lambda entry: isinstance(entry, WakeEntry))
            self._journal.append(*self._input, *ordered)
            self._input = ()
        elif entries:
            self._journal.append(*entries)

    def _describe(
        self, position: Position, source: Source, parent: Checkpoint | None, id: str | None = None
    ) -> Checkpoint:
        names: list[str] = []
        sends: list[Send] = []
        stores_all = self._schema.stores_all
        for due in position.due:
            if (send := due.send) is None:
                names.append(due.key)
            else:
                sends.append(send if stores_all else self._storable(send))
        values = position.values
        return Checkpoint(
            id or new_id(),
            None if parent is None else parent.id,
            position.step - 1,
            source,
            values if stores_all and not position.hidden else self._values(values, position.hidden),
            names,
            sends or (),
            [(j.target.name, sorted(j.sources), sorted(arrived)) for j, arrived in position.joins.items()]
            if position.joins
            else (),
            [node.name for node in position.deferred] if position.deferred else (),
            position.writers,
            position.routed,
            position.origin if position.due or self._is_subgraph else None,
        )

    def _values(self, values: Values, hidden: Mapping[str, Any]) -> Values:
        if self._schema.stores_all:
            return {**values, **hidden}
        own = {OWN_WRITES: self._storable_writes(hidden[OWN_WRITES])} if OWN_WRITES in hidden else {}
        return {**self._storable(values), **hidden, **own}

    def _storable_writes(self, writes: Iterable[Write]) -> list[Write]:
        unstored, partly = self._schema.unstored, self._schema.partly_stored
        kept = ((k, partly[k].stored(v) if k in partly else v) for k, v in writes if k not in unstored)
        return [write for write in kept if write[1] is not LEFT_OUT]

    def _storable(self, value: Any) -> Any:
        """A state, or a `Send` or `Command` that holds one, without what is not to be stored."""
        if isinstance(value, Send):
            return Send(value.node, self._storable(value.arg), timeout=value.timeout)
        if isinstance(value, Command):
            goto = value.goto
            goto = [*map(self._storable, goto)] if isinstance(goto, list | tuple) else self._storable(goto)
            pairs = value.update if is_pairs(value.update) else None
            update = self._storable(value.update) if pairs is None else self._storable_writes(pairs)
            return replace(value, update=update, goto=goto)
        if type(value) is dict and value.get("__type") == "tool_call_with_context":
            return {**value, "state": self._storable(value["state"])}
        return dict(self._storable_writes(value.items())) if type(value) is dict else value

    def _storable_commands(self, parts: Any) -> Any:
        if type(parts) is not list:
            return parts
        return [self._storable(part) if isinstance(part, Command) else part for part in parts]

    def _record(self, key: str, outcome: Outcome) -> TaskRecord:
        writes, notes, result = outcome.writes, outcome.notes, outcome.result
        targets = [*outcome.goto, *outcome.routes] if outcome.routes else outcome.goto
        if not self._schema.stores_all:
            writes, targets = writes and self._storable_writes(writes), [*map(self._storable, targets)]
            result = self._storable_commands(result)
            if "parent" in notes:
                notes = {**notes, "parent": self._storable_commands(notes["parent"])}
        return TaskRecord(
            key,
            outcome.status,
            writes,
            targets,
            result if "|" in key else notes or None,
            outcome.questions,
            outcome.answers or None,
            outcome.asked_at or None,
            outcome.errors,
            outcome.started_at,
            outcome.finished_at,
        )


def with_unstored(schema: Schema, stored: Values, live: Values) -> Values:
    """`stored`, with what storing left out of `live`. A key that has since changed stays as it was stored."""
    values = {**stored, **{key: value for key, value in live.items() if key in schema.unstored}}
    for key in schema.partly_stored.keys() & live.keys():
        with suppress(StorageError):
            kept = schema.partly_stored[key].stored(live[key])
            if kept is LEFT_OUT or (key in stored and are_stored_alike(kept, stored[key])):
                values[key] = live[key]
    return values


def are_stored_alike(first: Any, second: Any) -> bool:
    """Whether two values differ only in what storing leaves out."""
    from aiograph.checkpoint._codec.encode import dumps

    try:
        return dumps(first) == dumps(second)
    except StorageError:
        return False


def position_of(wiring: Wiring, saved: Saved) -> Position:
    """A stored checkpoint in today's graph, whose nodes and keys may have been renamed since."""
    checkpoint = saved.checkpoint
    values, hidden = current_values(wiring.schema, checkpoint.values, checkpoint.metadata)
    origin = checkpoint.origin or checkpoint.id
    joins = {}
    for target, sources, arrived in checkpoint.joins:
        join = find_join(wiring, target, sources)
        if join is not None and (names := join.sources & {wiring.find(name).name for name in arrived}):
            joins[join] = names
    return Position(
        values,
        checkpoint.step + 1,
        with_due(wiring, (), [*checkpoint.due, *checkpoint.sends]),
        (checkpoint.source not in _EDITS and origin.rpartition(".")[0]) or checkpoint.id,
        origin,
        joins,
        [wiring.find(name) for name in checkpoint.deferred],
        hidden,
        checkpoint.nodes,
        checkpoint.routed,
        {key: _outcome(wiring.schema, record) for key, record in saved.tasks.items()},
    )


def _outcome(schema: Schema, record: TaskRecord) -> Outcome:
    writes, is_call = record.writes, "|" in record.key
    if writes is not None:
        writes = [(new, v) for key, v in writes if (new := schema.renamed.get(key, key)) in schema.writable]
    return Outcome(
        record.status,
        writes,
        record.goto,
        (),
        record.started_at,
        record.finished_at,
        EMPTY if is_call else record.result or EMPTY,
        record.result if is_call else None,
        record.interrupts,
        record.asked_at or EMPTY,
        record.answers or EMPTY,
        record.errors,
    )


def unanswered_in(record: TaskRecord) -> list[Interrupt[Any]]:
    return (
        []
        if record.status == "done"
        else [q for q in record.interrupts if q.id not in (record.answers or ())]
    )


def current_values(schema: Schema, stored: Values, metadata: Mapping[str, Any]) -> tuple[Values, Values]:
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
    if UNREDUCED in hidden:
        unknown = {key: writes for key, writes in hidden.pop(UNREDUCED).items() if key not in schema.reducers}
        for key in stored[UNREDUCED].keys() - unknown.keys():
            values[key] = replayed(schema, values, key, stored[UNREDUCED][key])
        if unknown:
            hidden[UNREDUCED] = unknown
    return values, hidden


def find_join(wiring: Wiring, target: str, sources: Sequence[str]) -> Join | None:
    """The join that a stored one has become: the one into its target that shares most sources with it."""
    node, names = wiring.find(target), {wiring.find(name).name for name in sources}
    joins = (join for join in wiring.joins if join.target is node and join.sources & names)
    return min(joins, key=lambda join: len(join.sources ^ names), default=None)


def not_found(thread_id: str, ns: str, checkpoint_id: str) -> CheckpointNotFoundError:
    where = f"Thread {thread_id!r}" + (f", in the subgraph {ns!r}," if ns else "")
    return CheckpointNotFoundError(
        f"{where} has no checkpoint {checkpoint_id!r}. Take a config from get_state_history(), "
        "or leave checkpoint_id out for the newest one."
    )
