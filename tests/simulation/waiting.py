"""Time and events: what nodes wait for, and the operations that let them go on."""

from dataclasses import replace

from aiograph import atake_events, pause_for, take_events, wait_for_event
from aiograph.errors import GraphInterrupt, UnknownInterruptError
from aiograph.types import Command, interrupt
from tests.simulation.checks import check, config_of
from tests.simulation.clients import CLIENTS, Call, on_loop
from tests.simulation.model import turn_of
from tests.simulation.operations import Request, expect_unchanged, go_on, new_input, operation, take_stock
from tests.simulation.program import Sync, act, ask
from tests.simulation.world import answer_to, here, world

_HOURS = 7200
"""More than a whole life takes, unless the clock is moved."""
_TIMED = "question_with_deadline", "pause", "event_with_deadline"
WAITING_ACTS = (*_TIMED, "event", "steering", "steering_and_question")


def _ended(label, began, how):
    """A wait has ended. It may expire only at its deadline, and must then end the same way each time."""
    visit = here()
    thread = visit.thread
    if how == "expired":
        world.expect(world.now() >= began + _HOURS, "deadline", f"{label} expired before its time.")
    elif how == ["event", label]:
        world.expect(label in thread.events, "events", f"{label} got an event that nobody sent.")
    else:
        visit.got_answer(label, how)
    if visit.is_live:
        earlier = (thread.endings.setdefault if visit.is_durable else thread.endings.get)(label, how)
        world.expect(earlier == how, "deadline", f"{label} ended with {earlier}, and then with {how}.")


def _began(label):
    return world.began.setdefault(label, world.now() - 1)


def _wait(call, *args, **options):
    try:
        return call(*args, **options)
    except GraphInterrupt:  # Its step pauses, even if the wait is over already and the call goes on.
        here().may_drop_marks = True
        raise


@act
async def question_with_deadline(style, label):
    _ended(f"{label}?", _began(label), _wait(interrupt, f"{label}?", timeout=_HOURS, default="expired"))


@act
async def pause(style, label):
    began = _began(label)
    _wait(pause_for, _HOURS)
    is_over = world.now() >= began + _HOURS or None in here().thread.answered
    world.expect(is_over, "deadline", f"The pause {label} ended before its time.")


@act
async def event(style, label):
    _ended(f"{label}e", 0, _wait(wait_for_event, f"{label}e"))


@act
async def event_with_deadline(style, label):
    _ended(f"{label}e", _began(label), _wait(wait_for_event, f"{label}e", timeout=_HOURS, default="expired"))


def _has_finished(thread, label):
    """Whether the thread's state has the writes of the task in which this act ran."""
    log = thread.ahead[0].log_with(thread.view.finished)
    return label.rpartition("/")[0] in log or label.partition("/in/")[0] in log


@act
async def steering(style, label):
    """An event goes to one task, which gets it whenever it runs. Only new input passes it on to another."""
    visit = here()
    thread = visit.thread
    is_first = label not in thread.takers
    thread.takers.add(label)
    got = take_events("steer") if style is Sync else await atake_events("steer")
    if not visit.is_live:
        return
    world.expect(got == [each for each in thread.events if each in got], "events", f"{label} took {got}.")
    others = [other for other, had in thread.endings.items() if other != label and had and had[0] in got]
    others = [other for other in others if turn_of(other) == turn_of(label) or _has_finished(thread, other)]
    world.expect(not others, "events", f"{label} took {got}, and so did {others}.")
    keep = thread.endings.setdefault if got and visit.is_durable else thread.endings.get
    world.expect(keep(label, [*got]) == got, "events", f"{label} took {got}, unlike before.")
    world.steered.append((is_first, [*got]))
    got.append("changed in place")


@act
async def steering_and_question(style, label):
    await steering(style, label)
    await ask(style, f"{label}?")


@check
def deadlines_stand(life, thread, view):
    moved = {id for id, at in view.deadlines.items() if thread.view.deadlines.get(id, at) != at}
    world.expect(not moved, "deadline", f"The deadlines of {[view.questions[id] for id in moved]} moved.")


def _resume_due(call):
    config = {"configurable": {"call": call.config["configurable"]["call"]}}
    on_loop(call, lambda: call.process.graph.aresume_due(config, control=call.options.get("control")))


CLIENTS["resume_due"] = _resume_due


def _wake(life, op, thread, ready):
    """Call `resume_due` through each fault, and then from two processes at once.

    `ready` has the ids of the waits that are over, by thread.
    """
    op, saver, failed = replace(op, via="resume_due", durability="async"), life.reader.saver, set()
    paused = {id for id in ready if ready[id] and saver.get_thread(id).status == "paused"}
    before = thread.copy(before_last_run=None)
    for fault in life.faults(op):
        if fault and fault.kind in ("leave", "fail_in_reducer"):
            continue
        processes = [op.process] if fault else [0, 1]
        calls = [Call(life, replace(op, process=each), thread, None, fault).start() for each in processes]
        results = [each for call in calls for each in (life.wait(call).result or {}).items()]
        errors = {id: result for id, result in results if isinstance(result, BaseException)}
        world.expect(calls[0].struck or not errors, "errors", f"resume_due gave {errors}.")
        world.expect(len(results) == len(dict(results)), "due", f"A thread was continued twice: {results}.")
        failed |= errors.keys() if fault and fault.kind == "fail" else set()
        for each in world.threads.values():
            take_stock(life, each, Request(None))
        if fault is None:
            break
    for id in paused - failed:
        view = world.threads[id].view
        went_on = not ready[id] & view.questions.keys() and (view.questions or not view.next)
        world.expect(went_on, "due", f"Thread {id} was due, and now shows {view}.")
    if not op.faults and thread.id in dict(results):
        thread.before_last_run = life.reader.saver.list_runs(thread.id)[0].run_id, before


@operation(3, acts=_TIMED)
def time_passes(life, op, thread):
    """An answer is then refused. Most often, the threads that are due are continued."""
    life.clock.advance(_HOURS + 1)
    for id in [*thread.view.deadlines][: op.pick % 2]:
        late = Command(resume={id: answer_to(thread.view.questions[id])})
        call = life.wait(Call(life, op, thread, late).start(), (UnknownInterruptError,))
        world.expect(call.error is not None, "deadline", "An answer was taken after its deadline.")
        expect_unchanged(life, thread, "a late answer")
    if op.pick % 5:
        _wake(life, op, thread, {each.id: {*each.view.deadlines} for each in world.threads.values()})


def _send(life, op, thread, name, value):
    """With a key, twice. Returns whether the event is new."""
    graph, key = life.process(op.process).graph, str(value) if op.keyed else None
    thread.events, thread.before_last_run = [*thread.events, name if name != "steer" else value], None
    is_new = graph.send_event(config_of(thread), name, value, key=key)
    if key is not None:
        again = life.reader.graph.send_event(config_of(thread), name, "again", key=key)
        world.expect(not again, "events", f"The key {key} counted twice.")
    return is_new


@operation(3, acts=("event", "event_with_deadline"))
def send_event(life, op, thread):
    """To a thread that waits for it, or early to one that will."""
    awaited = {id: name for id, name in thread.view.questions.items() if name and name.endswith("e")}
    coming = [
        f"{task.writes[0]}/{index}e"
        for step in thread.ahead[1:]
        for task in step.tasks
        for index, name in enumerate(task.node.acts)
        if name.startswith("event")
    ]
    names = [name for name in (*awaited.values(), *coming) if name not in thread.events][: 1 + op.pick % 3]
    for name in names:
        world.expect(_send(life, op, thread, name, ["event", name]), "events", f"{name} was refused.")
    if op.pick % 5:
        _wake(life, op, thread, {thread.id: {id for id, name in awaited.items() if name in names}})
    else:
        go_on(life, op, thread)


@operation(2, acts=("steering",))
def steer(life, op, thread):
    """The next task that looks for events gets this one."""
    _send(life, op, thread, "steer", hint := f"hint{len(world.calls)}")
    world.steered, first_call = [], len(world.calls)
    go_on(life, op, thread)
    if not any(call.struck for call in world.calls[first_call:]) and any(new for new, _ in world.steered):
        world.expect(any(hint in got for _, got in world.steered), "events", f"Nobody took {hint}.")


@operation(2, acts=("steering_and_question",))
def steer_and_start_over(life, op, thread):
    """New input replaces a task that has taken events. The next task that looks for events gets them."""
    steer(life, op, thread)
    tasks = zip(thread.ahead[0].tasks, thread.view.finished, strict=True)
    dropped = tuple(
        f"{each}/" for task, done in tasks if not done and not _remembers(task.node) for each in task.writes
    )
    hints = {
        hint
        for label, had in thread.endings.items()
        if label.startswith(dropped)
        for hint in had
        if hint.startswith("hint")
    }
    world.steered = []
    new_input(life, replace(op, faults=()), thread)
    lost = hints - {hint for _, got in world.steered for hint in got}
    world.expect(not (world.steered and lost), "events", f"{lost} went with the task that took them.")


def _remembers(node):
    return bool(node.child) and (node.child_is == "remembering" or any(map(_remembers, node.child)))
