"""What people do with a thread. Each operation does it for real, says what must follow, and looks."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pydantic import ValidationError

from aiograph.errors import (
    CheckpointNotFoundError,
    ClaimLostError,
    StorageError,
    UnfinishedThreadError,
    UnknownInterruptError,
)
from aiograph.types import Command, StateUpdate
from tests.simulation.checks import config_of
from tests.simulation.clients import Call, Process
from tests.simulation.databases import LEASE
from tests.simulation.model import turn_of
from tests.simulation.program import writing
from tests.simulation.scenario import Fault
from tests.simulation.world import Thread, View, answer_to, world

_MOST_CALLS = 150


class Kind(NamedTuple):
    play: Callable
    weight: int
    acts: tuple[str, ...]
    """It has something to work on only if nodes do one of these."""


OPERATIONS = {}


def operation(weight, acts=()):
    def register(play):
        OPERATIONS[play.__name__] = Kind(play, weight, acts)
        return play

    return register


# Requests.


@dataclass
class Request:
    """An input, some answers, or neither: then it continues the thread."""

    key: str | None
    turn: str | None = None
    answers: Any = None
    """The questions that it answers, by their ids."""
    by_id: bool = True
    via: str = ""
    times_sent: int = 0

    def input(self, life):
        if self.turn:
            marks = [] if life.scenario.promised else {}
            rows = [marks, *(f"{number:x>700}" for number in range(100 * life.scenario.large))]
            return {**writing(f">{self.turn}"), "rows": rows}
        if self.answers:
            answers = {id: answer_to(question) for id, question in self.answers.items()}
            return Command(resume=answers if self.by_id else answers.popitem()[1])
        return None


def _request(op, thread, **what):
    request = Request(f"key{len(world.calls)}" if op.keyed else None, via=op.via, **what)
    if request.key or request.answers:
        thread.requests = [*thread.requests, request]
    return request


def _new_turn(op, thread):
    request = _request(op, thread, turn=f"t{len(world.calls)}")
    thread.turns.add(request.turn)
    return request


def _reply(op, thread, every=False):
    """Answer some of the questions that are shown."""
    shown = [*thread.view.answerable.items()]
    answers = dict(shown if every or op.pick % 2 or not shown else [shown[op.pick // 2 % len(shown)]])
    thread.answered.update(answers.values())
    by_id = len(thread.view.questions) > 1 or op.pick % 3 > 0 or bool(thread.view.waits)
    return _request(op, thread, answers=answers, by_id=by_id)


def _next_request(op, thread):
    return _reply(op, thread) if thread.view.next else _new_turn(op, thread)


def _other(thread):
    return "b" if thread.id == "a" else "a"


def _start(life, op, thread, request, fault=None, **options):
    request.times_sent += 1
    thread.on_server |= op.via == "server"
    if request.key:
        options["request_key"] = request.key
    return Call(life, op, thread, request.input(life), fault, **options).start()


def _was_applied(thread, request):
    return any(f">{request.turn}" in task.writes for step in thread.steps for task in step.tasks)


def take_stock(life, thread, request):
    """Look at the thread after a request, which may or may not have reached it."""
    view = life.read(thread)
    if request.turn and not _was_applied(thread, request) and view.checkpoint != thread.view.checkpoint:
        thread.head_for(life.nodes, thread.ahead[0].with_input(f">{request.turn}", thread.view.finished))
    thread.before_last_run = None
    return life.look(thread, view)


def _send(life, op, thread, request, fault=None, refusals=()):
    before = thread.copy(before_last_run=None)
    call = life.wait(_start(life, op, thread, request, fault), refusals)
    take_stock(life, thread, request)
    if thread.view != before.view and not call.loses_work:
        whole = thread.view.log == thread.ahead[0].log_with(thread.view.finished)
        world.expect(whole, "state", f"A finished task's writes are not in the values: {thread.view}.")
    if op.via != "server" or request.times_sent == 1:  # For a repeat, the server names the first run.
        thread.before_last_run = call.run_id, before
    return call


def _expect_success(call, request):
    """A call that returned has taken its request as far as it can go, and says where that is."""
    view = call.thread.view
    if call.error is not None or call.process.link.cut or (call.struck and call.fault.kind == "leave"):
        return
    world.expect(view.questions or not view.next, "done", f"The call returned, but the thread shows {view}.")
    world.expect(not request.turn or f">{request.turn}" in view.log, "done", f"{request} was not applied.")
    left = view.questions.items() & (request.answers or {}).items()
    world.expect(not left, "done", f"The call returned, but {left} are still open.")
    if call.result is not None:
        asked = {question.id: question.value for question in call.result.get("__interrupt__", ())}
        same = tuple(call.result["log"]) == view.log and asked == view.questions
        world.expect(same, "returned", f"The call returned {call.result['log']}, {asked}, but shows {view}.")


def _insist(life, op, thread, request):
    """Send a request. If it has a key, most clients send it again after each fault."""
    for fault in life.faults(op):
        call = _send(life, op, thread, request, fault)
        _expect_success(call, request)
        if not (request.key and call.struck and op.pick % 5 > 1):
            return


@operation(8)
def new_input(life, op, thread):
    _insist(life, op, thread, _new_turn(op, thread))


@operation(8)
def go_on(life, op, thread):
    """Answer questions, or continue after a fault."""
    _insist(life, op, thread, _next_request(op, thread))


@operation(2)
def finish(life, op, thread):
    """Go on until nothing is due, through a fault in each of the first calls."""
    faults = life.faults(op)
    for _ in range(_MOST_CALLS):
        if not thread.view.next:
            return
        request = _reply(op, thread, every=True)
        _expect_success(_send(life, op, thread, request, next(faults)), request)
    world.expect(False, "progress", f"Thread {thread.id} does not come to an end: {thread.view}.")


@operation(1)
def continue_without_answer(life, op, thread):
    if thread.view.checkpoint:
        _insist(life, op, thread, _request(op, thread))


@operation(3)
def repeat(life, op, thread):
    """An old request arrives again. Its input is applied once, and its answer reaches no other question."""
    if old := [request for request in thread.requests if request.key or request.by_id]:
        _send_again(life, op, thread, old[op.pick % len(old)])


def _send_again(life, op, thread, request):
    if "server" in (op.via, request.via):  # The server's keys are its own.
        op = replace(op, via=request.via)
    if not _was_applied(thread, request):  # Under durability="exit" it may have run, from another state.
        thread.keys = {label: key for label, key in thread.keys.items() if turn_of(label) != request.turn}
    # An answer with no id whose key was never stored is a new answer, to whichever question is open.
    if request.by_id or any(run.request_key == request.key for run in _runs(life, thread)):
        refusals = UnfinishedThreadError, UnknownInterruptError, CheckpointNotFoundError
        _send(life, op, thread, request, next(life.faults(op)), refusals)


def _runs(life, thread):
    return life.reader.saver.list_runs(thread.id)


@operation(2, acts=("two_questions",))
def answer_fails_and_comes_again(life, op, thread):
    """A keyed answer meets a fault. Somebody continues the thread, and then the first request is repeated."""
    if thread.view.answerable:
        request = _reply(replace(op, keyed=True), thread)
        _send(life, op, thread, request, next(life.faults(op)) or Fault("fail", op.pick % 3))
        continue_without_answer(life, replace(op, faults=(), keyed=False), thread)
        _send_again(life, replace(op, faults=()), thread, request)


@operation(2)
def double_click(life, op, thread):
    """Two processes get the same request at once."""
    op = replace(op, keyed=True)
    request = _next_request(op, thread)
    calls = [_start(life, replace(op, process=number), thread, request) for number in (0, op.pick % 2)]
    for call in calls:
        life.wait(call)
    take_stock(life, thread, request)
    for call in calls:
        _expect_success(call, request)


@operation(3)
def chat(life, op, thread):
    """A process takes new input for a thread that it remembers. Sometimes another has run it in between."""
    calm = replace(op, keyed=False, faults=(), durability="async")
    for process in [op.process, op.process, 1 - op.process][: 2 + op.pick % 2]:
        finish(life, replace(calm, process=process), thread)
        new_input(life, replace(calm, process=process), thread)
        finish(life, replace(calm, process=process), thread)
    new_input(life, replace(op, keyed=False), thread)


@operation(2)
def two_threads_at_once(life, op, thread):
    """They share a process, and so their commits."""
    started = []
    for each in (thread, world.thread(_other(thread))):
        request = _next_request(op, each)
        started.append((request, _start(life, op, each, request)))
    for request, call in started:
        life.wait(call)
        take_stock(life, call.thread, request)
        _expect_success(call, request)


@operation(2, acts=("question_with_schema", "tools"))
def wrong_answer(life, op, thread):
    """One answer does not fit its schema. It is refused, and the others count."""
    questions = thread.view.answerable
    if wrong := next((id for id, question in questions.items() if str(question).endswith("!?")), None):
        answers = {id: answer_to(question) for id, question in questions.items()} | {wrong: 5}
        thread.answered.update(question for id, question in questions.items() if id != wrong)
        call = life.wait(Call(life, op, thread, Command(resume=answers)).start(), (ValidationError,))
        view, thread.before_last_run = life.look(thread), None
        world.expect(call.error is not None, "schema", "An answer that fails its schema raised nothing.")
        world.expect(wrong in view.questions, "schema", f"{questions[wrong]} is not asked again: {view}.")
        tasks = life.reader.graph.get_state(config_of(thread)).tasks
        stopped = [task.name for task in tasks if task.result is None and not task.interrupts]
        world.expect(not stopped, "schema", f"The refusal of another's answer stopped {stopped}.")


# Edits and time travel.


def expect_unchanged(life, thread, what):
    before, view = thread.view, life.look(thread)
    world.expect(view == before, "unchanged", f"After {what}, {thread.id} went from {before} to {view}.")


@operation(2)
def edit(life, op, thread):
    """What is due stays due, and the questions stay open."""
    before = thread.view
    if not before.checkpoint or "__start__" in before.names:
        return
    note = f"note{len(thread.notes)}"
    life.process(op.process).graph.update_state(config_of(thread), {"notes": [note]})
    thread.notes, thread.before_last_run = [*thread.notes, note], None
    # Later steps work on the edited state, so their tasks are new, even if a crash undid a run of them.
    due = tuple(label for task in thread.ahead[0].tasks for label in task.writes)
    later = tuple(label for step in thread.ahead[1:] for task in step.tasks for label in task.writes)
    kept = (label for label in thread.keys if label.startswith(due) and not label.startswith(later))
    thread.keys = {label: thread.keys[label] for label in kept}
    thread.head_for(life.nodes, thread.ahead[0].edited(before.finished))
    view = life.look(thread)
    same = (view.names, view.questions) == (before.names, before.questions)
    world.expect(same, "edit", f"An edit took the thread from {before} to {view}.")


@operation(1)
def edit_that_cannot_be_stored(life, op, thread):
    if not thread.view.checkpoint:
        return
    process = life.process(op.process)
    status = process.saver.get_thread(thread.id).status
    try:
        updates = [[StateUpdate({"notes": [note]}, None)] for note in ("fine", object())]
        process.graph.bulk_update_state(config_of(thread), updates)
    except StorageError:
        thread.before_last_run = None
    expect_unchanged(life, thread, "a refused edit")
    after = process.saver.get_thread(thread.id).status
    world.expect(status in (after, "orphaned"), "status", f"A refused edit made a {status} thread {after}.")


def _history(life, thread):
    """Each snapshot, with the step that it shows."""
    found = []
    for snapshot in life.reader.graph.get_state_history(config_of(thread)):
        view = View.of(snapshot)
        steps = [step for step in thread.steps if view.shows(step) and view.log == step.log]
        world.expect(steps, "history", f"The history of {thread.id} has {view}.")
        found += [(view, step) for step in steps[-1:]]
    return found


@operation(3)
def fork(life, op, thread):
    """Run again from a past snapshot. Its tasks are new, and its questions are asked again."""
    past = [each for each in _history(life, thread)[1:] if each[1].tasks and "__start__" not in each[0].names]
    if not past:
        return
    view, step = past[op.pick % len(past)]
    before = thread.copy(before_last_run=None)
    thread.finished, thread.keys, thread.answered, thread.marks = set(), {}, set(), set()
    thread.endings = {}
    call = Call(life, op, thread, None, next(life.faults(op)), config={"checkpoint_id": view.checkpoint})
    now = life.wait(call.start()) and life.read(thread)
    if now.checkpoint == before.view.checkpoint and call.struck:
        world.threads[thread.id] = thread = replace(before, before_last_run=None)
    else:
        thread.notes, thread.before_last_run = view.values.get("notes", []), (call.run_id, before)
        thread.head_for(life.nodes, step)
    life.look(thread, now)
    _expect_success(call, Request(None))


# Upkeep.


def _forget(life, op, id):
    life.process(op.process).saver.delete_thread(id)
    world.threads[id] = Thread(id)
    return world.threads[id]


@operation(1)
def delete(life, op, thread):
    life.look(_forget(life, op, thread.id))


def _copy(life, op, thread):
    """The copy has all that was stored. What it pays for from now on is its own."""
    target = _forget(life, op, _other(thread)).id
    life.process(op.process).saver.copy_thread(thread.id, target)
    world.threads[target] = thread.copy(id=target, keys={}, requests=[], before_last_run=None)
    return world.threads[target]


@operation(2)
def copy(life, op, thread):
    if thread.view.checkpoint:
        view = life.look(_copy(life, op, thread))
        same = (view.values, [*view.questions.values()]) == (
            thread.view.values,
            [*thread.view.questions.values()],
        )
        world.expect(same, "copy", f"The copy of {thread.view} shows {view}.")


@operation(1)
def reuse_a_key_on_a_copy(life, op, thread):
    """The original's request keys mean nothing to its copy."""
    keys = [request.key for request in thread.requests if request.key and request.via != "server"]
    if keys and thread.view.checkpoint and op.via != "server":
        life.look(copied := _copy(life, op, thread))
        request = _new_turn(replace(op, keyed=False), copied)
        request.key = keys[op.pick % len(keys)]
        _insist(life, op, copied, request)


@operation(1)
def copy_while_running(life, op, thread):
    """The copy shows a state that the original passed through, and is nobody's orphan."""
    if not thread.view.next or life.scenario.database == "memory":
        return
    request = _reply(op, thread)
    call = _start(life, op, thread, request)
    time.sleep(op.pick / 2000)
    copied = _copy(life, op, thread)
    life.wait(call)
    take_stock(life, thread, request)
    copied.finished, copied.new_marks, copied.endings = copied.finished - thread.finished, set(), {}
    life.look(copied)
    status = life.reader.saver.get_thread(copied.id).status
    world.expect(status != "orphaned", "copy", "The copy of a running thread is an orphan.")


@operation(2)
def resume_orphans(life, op, thread):
    """It continues the threads whose process died, and no others."""
    process = life.process(op.process)
    orphans = {info.thread_id for info in process.saver.list_threads(status="orphaned")}
    call = Call(life, replace(op, durability="async"), thread, None, process=process)
    call.finish(process.graph.resume_orphans({"configurable": {"call": call.config["configurable"]["call"]}}))
    results = call.wait().result
    fine = results.keys() == orphans and not any(isinstance(each, Exception) for each in results.values())
    world.expect(fine, "orphans", f"The orphans are {orphans}, and resuming them gave {results}.")
    for each in world.threads.values():
        if each.id not in orphans:
            expect_unchanged(life, each, "resume_orphans")
            continue
        view = take_stock(life, each, Request(None))
        world.expect(view.questions or not view.next, "orphans", f"A resumed orphan shows {view}.")


@operation(1)
def prune_and_roll_back(life, op, thread):
    go_on(life, op, thread)
    prune(life, op, thread)
    roll_back(life, op, thread)


@operation(2)
def prune(life, op, thread):
    life.process(op.process).saver.prune([thread.id], keep_last=1 + op.pick % 3)
    expect_unchanged(life, thread, "a prune")
    _history(life, thread)


@operation(2)
def roll_back(life, op, thread):
    """It is as if the last run had not happened. If a prune has made that impossible, it is refused."""
    if thread.before_last_run is None:
        return
    run_id, before = thread.before_last_run
    try:
        life.process(op.process).saver.rollback_run(thread.id, run_id)
    except ValueError:
        expect_unchanged(life, thread, "a refused rollback")
    else:
        # A copy, because a backup's model of the thread may refer to `before` too.
        world.threads[thread.id] = before = before.copy(on_server=thread.on_server)
        expect_unchanged(life, before, "a rollback")


@operation(2)
def back_up_or_restore(life, op, thread):
    """The first takes a backup. The next puts it back under the live processes."""
    if life.scenario.database == "memory":
        return
    if life.backup is None:
        life.backup = life.database.backup(), [each.copy() for each in world.threads.values()]
        return
    (tables, threads), life.backup = life.backup, None
    life.database.restore(tables)
    world.threads = {id: Thread(id) for id in world.threads} | {each.id: each for each in threads}
    if op.pick % 2:  # A read may refresh what a process remembers, so it is not always made.
        for each in world.threads.values():
            expect_unchanged(life, each, "a restore")


@operation(2)
def freeze(life, op, thread):
    """A process freezes in a node, and others take over. When it wakes, it changes nothing."""
    if life.scenario.database == "memory" or op.via == "server":
        return
    request, process = _next_request(op, thread), Process(life)
    frozen = _start(life, op, thread, request, Fault("freeze", op.pick // 2 % 3), process=process)
    frozen.wait(LEASE + 2)
    take_stock(life, thread, request)
    if not frozen.struck:
        return
    calm = replace(op, faults=())
    if op.pick % 2:
        go_on(life, calm, thread)
    else:  # A new thread may get the number that this one had.
        _forget(life, op, thread.id)
        new_input(life, calm, _forget(life, op, _other(thread)))
    process.link.awake.set()
    error = frozen.wait().error
    world.expect(isinstance(error, ClaimLostError), "fence", f"The frozen call ended with {error!r}.")
    for each in world.threads.values():
        expect_unchanged(life, each, "a frozen process woke")
