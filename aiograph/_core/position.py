"""Where a thread stands: its state, the tasks that are due, and how far each of them has got."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal

from aiograph._core.schema import Values
from aiograph._core.wiring import Due, Join, Node, Wiring
from aiograph._record import Record
from aiograph.types import Interrupt, Send

Write = tuple[str, Any]
Target = str | Send
Routed = tuple[Sequence[str], int]
TaskStatus = Literal["pending", "done", "interrupted", "failed"]
Status = Literal["paused", "failed", "done"]

EMPTY: Mapping[Any, Any] = MappingProxyType({})


class Outcome(Record, frozen=True):
    """How far one task got."""

    status: TaskStatus = "pending"
    writes: Sequence[Write] | None = None
    """`None` until its node has returned. If a router then fails, only the routers run again."""
    goto: Sequence[Target] = ()
    """Where its commands lead. In a stored outcome, this includes `routes`."""
    routes: Sequence[Target] = ()
    """Where its routers lead."""
    started_at: float = 0.0
    finished_at: float = 0.0
    notes: Mapping[str, Any] = EMPTY
    """What else is stored with a node's task:

    - `handler`: the name of the error handler that finished in its place;
    - `failure`: the error that its handler is working on;
    - `parent`: the commands that it sent to the parent graph;
    - `subgraph`: the namespace of its last subgraph;
    - `edited`: an edit has reduced its writes into the state;
    - `redone`: its calls that a rewind made again, each with a name for that rewind;
    - `requests`: the request key that brought each answer;
    - `traceback`: that of its last error, with the error's index and whether a router raised it;
    - `awaited`: the ids of the waits for events that it has paused on;
    - `early`: it began before its step;
    - `waited_for`: under overlap, the last task that it had to wait for, and for which keys;
    - `limit_wait`: the seconds for which it waited for a place under its limits.
    """
    result: Any = None
    """What a `@task` or a tool call returned, or its error once its caller has caught that and gone on."""
    questions: Sequence[Interrupt[Any]] = ()
    """What it asked when it last paused."""
    asked_at: Mapping[str, float] = EMPTY
    answers: Mapping[str, Any] = EMPTY
    """By question id. A task of the root graph holds the answers for all that runs under it."""
    errors: Sequence[str] = ()
    """The `repr` of the error of each failed attempt."""

    def noting(self, name: str, value: Any) -> Outcome:
        return self._replace(notes={**self.notes, name: value})

    def failing(self, error: BaseException) -> Outcome:
        return self._replace(status="failed", routes=(), errors=[*self.errors, repr(error)])

    def rejected(self, error: BaseException) -> Outcome:
        """Its writes cannot be applied or stored. Forget them, so that a resume runs the node again."""
        notes = {
            name: value for name, value in self.notes.items() if name in ("awaited", "redone", "requests")
        }
        return self._replace(writes=None, goto=(), notes=notes, result=None).failing(error)


NOT_STARTED = Outcome()
Finished = Sequence[tuple[Due, Outcome]]


class Position(Record, frozen=True):
    """A thread between two steps, or in a step that stopped. A checkpoint and its tasks store one."""

    values: Values
    """The state as the step begins."""
    step: int
    due: Sequence[Due] = ()
    """In the order in which their writes are reduced: that of `add_node`, then that of the `Send`s."""
    branch: str = ""
    """Names the line of steps since the last input, edit or rewind."""
    origin: str = ""
    """What the ids of the due tasks derive from. It is `<branch>.<step>`, unless an edit has carried the
    tasks over. So a step that is run again after a crash has the same ids and idempotency keys."""
    joins: Mapping[Join, frozenset[str]] = EMPTY
    """The half-done joins, each with the sources that have run."""
    deferred: Sequence[Node] = ()
    """Nodes with `defer=True`, which become due once nothing else is."""
    hidden: Mapping[str, Any] = EMPTY
    """Stored beside the state but not part of it, such as keys that the schema no longer has."""
    writers: Sequence[str] = ()
    """The nodes whose writes made this state."""
    routed: Routed | None = None
    """What a lone writer's routers chose: names, and how many of the last `Send`s. An edit asks again."""
    outcomes: Mapping[str, Outcome] = EMPTY
    """By task key. The key of a `@task` or a tool call is `<its caller's key>|name:number`."""

    def outcome_of(self, due: Due) -> Outcome:
        return self.outcomes.get(due.key, NOT_STARTED)

    def finished(self) -> Finished:
        return [(due, outcome) for due in self.due if (outcome := self.outcome_of(due)).status == "done"]

    def with_outcomes(self, outcomes: Mapping[str, Outcome]) -> Position:
        return self._replace(outcomes={**self.outcomes, **outcomes})

    def on_branch(self, branch: str) -> Position:
        """The start of a new line of steps. Due tasks that have no ids yet get theirs from it."""
        return self._replace(branch=branch, origin=self.origin or f"{branch}.{self.step}")


def status(position: Position, *, stopped_short: bool = False) -> Status:
    """A thread's status. `stopped_short` says that its last run ended with an error or was cancelled."""
    if not position.due:
        return "done"
    return "failed" if stopped_short else "paused"


def is_breakpoint(wiring: Wiring, after: Iterable[str], position: Position) -> bool:
    """Whether a run pauses at `position`, which it reached by running the nodes `after`."""
    return not wiring.pause_after.isdisjoint(after) or any(
        due.node.name in wiring.pause_before for due in position.due
    )


def with_due(wiring: Wiring, already: Sequence[Due], targets: Iterable[Target]) -> list[Due]:
    """The tasks that are `already` due, and those for `targets`, in order."""
    named = {due.node.name: due for due in already if due.send is None}
    sent = [due for due in already if due.send is not None]
    for target in targets:
        if isinstance(target, str):
            node = wiring.find(target)
            named.setdefault(node.name, Due(node, target))
        else:
            sent.append(Due(wiring.find(target.node), f"{target.node}:{len(sent)}", target, len(sent)))
    return [*sorted(named.values(), key=lambda due: due.node.order), *sent]


def needed_nodes(wiring: Wiring, position: Position) -> list[Node]:
    """The nodes without which a run cannot go on from `position`."""
    if not position.due:
        return []
    gotos = (target for due in position.due for target in position.outcome_of(due).goto)
    return [
        *(due.node for due in position.due),
        *position.deferred,
        *(join.target for join in position.joins),
        *(wiring.find(target if isinstance(target, str) else target.node) for target in gotos),
    ]
