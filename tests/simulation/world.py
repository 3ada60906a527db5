"""What lies outside the program and survives its crashes: the services that it pays, and what people saw.

Every broken promise ends up in `World.expect`, under the name of a rule.
"""

import copy
import random
from dataclasses import dataclass, field
from typing import Any

from aiograph.config import get_config, get_idempotency_key
from aiograph.testing import Clock
from tests.simulation import model
from tests.simulation.machine import machine

_SETTLING = 0.001
"""The seconds within which the engine has taken in a result. Before that, a cancel may still drop it."""


class Violation(Exception):
    def __init__(self, rule, text):
        super().__init__(f"{rule}: {text}")
        self.rule = rule


class Boom(Exception):
    """A failure that was injected into the program's code."""


class Flaky(Exception):
    """A failure that the node's retry policy takes."""


def answer_to(question):
    return ["yes", question]


@dataclass(frozen=True)
class View:
    """What `get_state` shows."""

    checkpoint: str | None = None
    values: Any = field(default_factory=dict)
    next: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    finished: tuple[bool, ...] = ()
    questions: Any = field(default_factory=dict)
    deadlines: Any = field(default_factory=dict)
    waits: frozenset = frozenset()
    """The ids of the pauses and the awaited events among the questions."""

    @classmethod
    def of(cls, snapshot):
        return cls(
            snapshot.created_at and snapshot.config["configurable"]["checkpoint_id"],
            snapshot.values,
            snapshot.next,
            tuple(task.name for task in snapshot.tasks),
            tuple(task.result is not None for task in snapshot.tasks),
            {question.id: question.value for question in snapshot.interrupts},
            {q.id: q.deadline.timestamp() for q in snapshot.interrupts if getattr(q, "deadline", None)},
            frozenset(q.id for q in snapshot.interrupts if getattr(q, "kind", "question") != "question"),
        )

    @property
    def answerable(self):
        now = world.now()
        return {id: text for id, text in self.questions.items() if self.deadlines.get(id, now + 1) > now}

    @property
    def log(self):
        return tuple(self.values.get("log", ()))

    @property
    def marks(self):
        return {*self.values.get("rows", [()])[0]}

    def shows(self, step):
        """Whether this is `step`. After a crash, some finished tasks' writes may not be in the values."""
        names = tuple(task.node.name for task in step.tasks)
        if self.names != names:
            return False
        shown = [
            done and task.writes[0] in self.log for task, done in zip(step.tasks, self.finished, strict=True)
        ]
        return self.log == step.log_with(shown)

    def __str__(self):
        tasks = [name + "✓" * done for name, done in zip(self.names, self.finished, strict=True)]
        notes = self.values.get("notes") or ""
        return f"log={[*self.log]}{notes} tasks={tasks} questions={[*self.questions.values()]}"


@dataclass
class Thread:
    """What is known of one thread."""

    id: str
    view: View = field(default_factory=View)
    ahead: list = field(default_factory=lambda: [model.Step()])
    """The step that it stands at, and the steps that must follow."""
    steps: list = field(default_factory=list)
    """Every step that its history may hold."""
    turns: set = field(default_factory=set)
    """The inputs that were sent to it."""
    notes: list = field(default_factory=list)
    marks: set = field(default_factory=set)
    """The changes in place that it has shown."""
    new_marks: set = field(default_factory=set)
    answered: set = field(default_factory=set)
    finished: set = field(default_factory=set)
    """The labels that must not run again."""
    keys: dict = field(default_factory=dict)
    """The idempotency key of each label."""
    requests: list = field(default_factory=list)
    events: list = field(default_factory=list)
    endings: dict = field(default_factory=dict)
    """What each wait has ended with, and what each taking of events has got."""
    takers: set = field(default_factory=set)
    on_server: bool = False
    """Whether the server was asked for a run, and so may know the thread though nothing is stored."""
    before_last_run: Any = None
    """The last run's id, and this object as it was before that run."""

    def copy(self, **changes):
        return Thread(**{name: copy.copy(value) for name, value in vars(self).items()} | changes)

    def head_for(self, nodes, step):
        self.ahead = model.steps_from(nodes, step)
        self.steps += self.ahead


class World:
    def reset(self, seed, ignored=(), trace=None):
        self.random = random.Random(f"world {seed}")
        self.threads, self.calls, self.violations = {}, [], []
        self.payments = {}
        """What was paid for under each idempotency key."""
        self.failed_once = set()
        self.began, self.steered = {}, []
        self.in_reducer = lambda: None
        self._ignored, self._trace = ignored, trace

    def now(self):
        """By the clock of deadlines."""
        return Clock().now().timestamp()

    def thread(self, id):
        return self.threads.setdefault(id, Thread(id))

    def say(self, *words):
        if self._trace is not None:
            self._trace(f"{machine.now:10.6f} " + " ".join(map(str, words)))

    def expect(self, holds, rule, text):
        """Note a violation. It is not raised here, where the engine might catch it."""
        if not holds and rule not in self._ignored:
            self.say("VIOLATION", rule, text)
            self.violations.append(Violation(rule, text))

    def raise_violation(self):
        if self.violations:
            raise self.violations[0]


world = World()


class Visit:
    """What one call's nodes do on one thread."""

    def __init__(self, call, thread):
        self._call, self.thread = call, thread
        self._ended, self._unsaved, self._committed, self._marks = {}, set(), set(), set()
        self.hazard, self.may_drop_marks = call.hazard, False

    @property
    def is_live(self):
        return not self._call.is_over

    @property
    def is_durable(self):
        """Whether an answer that its nodes get has been committed."""
        return self._call.durability != "exit"

    def reads(self, state):
        entries = [*state.get("log", ()), *state.get("visits", ())]
        foreign = [entry for entry in entries if model.turn_of(entry) not in self.thread.turns]
        world.expect(not foreign, "isolation", f"Thread {self.thread.id} was shown {foreign}.")

    def begin(self, label):
        call, thread, key = self._call, self.thread, get_idempotency_key()
        if call.is_over:
            return
        world.say("   ", thread.id, label, "begins")
        again = label in thread.finished or (label in self._ended and call.shaken_at is None)
        world.expect(not again, "once", f"{label} had finished, and runs again.")
        world.expect(thread.keys.setdefault(label, key) == key, "same-key", f"{label} has a new key.")
        paid = world.payments.setdefault(key, (thread.id, label))
        world.expect(paid == (thread.id, label), "own-key", f"{thread.id} {label} has the key of {paid}.")

    def end(self, label, saved=True):
        if not self._call.is_over:
            world.say("   ", self.thread.id, label, "ends")
            self._ended[label] = machine.now
            if not saved:
                self._unsaved.add(label)

    def marked(self, label):
        self._marks.add(label)

    def returned(self, prefix):
        """A subgraph or a task has returned. Under durability="sync", its work is on disk by now."""
        if self._call.durability == "sync" and not self._call.is_over:
            self._committed.update(label for label in self._ended if label.startswith(prefix))
        self._call.on_result()

    def fail_once(self, label):
        if label not in world.failed_once:
            world.failed_once.add(label)
            raise Flaky(label)

    def got_answer(self, question, answer):
        right = answer == answer_to(question) and question in self.thread.answered
        world.expect(right, "answers", f"The question {question} got {answer}.")

    def close(self):
        """The call is over. Note what the thread must remember of it."""
        call, thread = self._call, self.thread
        if call.shaken_at is None:
            thread.finished.update(self._ended)
            thread.new_marks |= set() if self.may_drop_marks else self._marks
        elif call.loses_work:
            thread.finished |= self._committed - self._unsaved
            self._committed.clear()
        else:
            settled = {label for label, at in self._ended.items() if at < call.shaken_at - _SETTLING}
            thread.finished |= settled - self._unsaved


def here():
    """The visit that the running node, task or tool is part of. An edit runs routers without one."""
    where = get_config()["configurable"]
    return world.calls[where["call"]].visit(where["thread_id"]) if "call" in where else None
