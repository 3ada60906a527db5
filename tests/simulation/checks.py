"""What must hold whenever a thread is at rest. Each check takes the life, the thread and its new view."""

from tests.simulation.clients import Process
from tests.simulation.model import turn_of
from tests.simulation.world import View, world

CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def config_of(thread):
    return {"configurable": {"thread_id": thread.id}}


@check
def stands_on_the_undisturbed_run(life, thread, view):
    """It never goes back, skips nothing and repeats nothing. With no task left, it has the right end."""
    at = next((index for index, step in enumerate(thread.ahead) if view.shows(step)), None)
    expected = [(step.log, [task.node.name for task in step.tasks]) for step in thread.ahead]
    world.expect(at is not None, "state", f"Thread {thread.id} shows {view}, which is none of {expected}.")
    thread.ahead = thread.ahead[at:]


@check
def keeps_finished_tasks(life, thread, view):
    if view.checkpoint == thread.view.checkpoint and not life.may_redo:
        kept = all(now or not before for before, now in zip(thread.view.finished, view.finished, strict=True))
        world.expect(kept, "state", f"Thread {thread.id} went from {thread.view} back to {view}.")


@check
def other_keys_agree(life, thread, view):
    index, notes = view.values.get("index", {}).get("log", []), view.values.get("notes", [])
    world.expect(index == [*view.log], "state", f"The index is {index}, and the log {view.log}.")
    world.expect(notes == thread.notes, "state", f"The notes are {notes}, not {thread.notes}.")


@check
def keeps_changes_in_place(life, thread, view):
    """A change counts once it is shown, or its step has ended in the call that made it."""
    turn = view.log and turn_of(view.log[-1])  # Each input brings new rows.
    made = thread.marks | (thread.new_marks & {*thread.ahead[0].log})
    lost = {label for label in made - view.marks if turn_of(label) == turn}
    world.expect(not lost, "in-place", f"The changes in place of {lost} are lost.")
    thread.marks, thread.new_marks = view.marks, set()


@check
def status_follows_from_the_state(life, thread, view):
    info = life.reader.saver.get_thread(thread.id)
    status = info and info.status
    allowed = ("paused" if view.next else "done", "failed", "orphaned", None if not view.checkpoint else "")
    world.expect(status in allowed, "status", f"Thread {thread.id} is {status}, and shows {view}.")


@check
def a_fresh_process_reads_the_same(life, thread, view):
    if world.random.random() < 0.3:
        fresh = View.of(Process(life).graph.get_state(config_of(thread)))
        world.expect(fresh == view, "fresh", f"A live process reads {view}, and a fresh one {fresh}.")


@check
def the_server_agrees(life, thread, view):
    if not life.is_served or world.random.random() < 0.5:
        return
    info = life.reader.saver.get_thread(thread.id)
    status, shown = life.server.request("GET", f"/threads/{thread.id}")
    if status == 404 or info is None:
        gone = info is None and (status == 404 or (thread.on_server and not shown["values"]))
        world.expect(gone, "server", f"The saver has {info}, and the server says {status} {shown}.")
        return
    asked = {each["id"]: each["value"] for task in shown["interrupts"].values() for each in task}
    same = (shown["values"] or {}, asked) == (view.values, view.questions)
    world.expect(same, "server", f"The saver shows {view}, and the server {shown}.")
    wanted = {"done": ("idle",), "paused": ("interrupted",)}.get(info.status, ("error", "interrupted"))
    if "Cancelled" in (info.error or ""):  # The API calls a thread idle once its run is cancelled.
        wanted += ("idle",)
    world.expect(
        shown["status"] in wanted, "server", f"A {info.status} thread is served as {shown['status']}."
    )
