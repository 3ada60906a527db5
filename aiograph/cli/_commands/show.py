"""`aiograph show`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from aiograph.cli._options import DEFAULT_DB, At, Db, Json, Subgraph, Thread

if TYPE_CHECKING:
    from aiograph._inspection.history import History


def show(
    thread: Thread, *, at: At = None, subgraph: Subgraph = "", db: Db = DEFAULT_DB, json: Json = False
) -> None:
    """Show a step: the state, the tasks that made it, and what is due or waits."""
    from aiograph._inspection.history import History
    from aiograph._waits import run_blocking
    from aiograph.cli._databases import open_db
    from aiograph.cli._printing import print_json

    with open_db(db, read_only=True) as saver:
        step = run_blocking(_read(History(saver, thread, subgraph), at))
    if json:
        print_json(step)
    else:
        _print(step)


async def _read(history: History, at: str | None) -> dict[str, Any]:
    from aiograph._inspection.steps import describe_step, parent_of
    from aiograph._inspection.threads import describe_thread
    from aiograph.cli._databases import find_checkpoint, find_thread

    saved = await find_checkpoint(history, at)
    thread = describe_thread(await find_thread(history.saver, history.thread_id))
    return {"thread": thread, **await describe_step(history, saved, await parent_of(history, saved))}


def _print(step: dict[str, Any]) -> None:
    from aiograph.cli._printing import brief, print_state, print_table, when, whole

    thread, tasks = step["thread"], [*step["tasks"], *step["next"]]
    facts = [
        ("Thread", f"{thread['thread_id']} ({thread['status']})"),
        ("Step", f"{step['step']}, checkpoint {step['checkpoint_id']}, {when(step['created_at'])}"),
        *([("Error", thread["error"])] if thread["error"] else []),
        *(("Question", f"{q.id}  {whole(q.value)}") for task in step["next"] for q in task["interrupts"]),
        *(("Join", f"{join['node']} waits for {', '.join(join['waiting_for'])}") for join in step["joins"]),
        *(("Deferred", node) for node in step["deferred"]),
        *(("Subgraph", task["subgraph"]) for task in tasks if task["subgraph"]),
    ]
    print_table((), facts)
    for title, listed in (("RAN", step["tasks"]), ("NEXT", step["next"])):
        rows = []
        for task in listed:
            seconds = "" if task["seconds"] is None else f"{task['seconds']:.3f}"
            rows.append(
                (task["key"], task["status"], seconds, brief(task["result"]) if task["result"] else "")
            )
            rows += (("", f"attempt {n}", "", error) for n, error in enumerate(task["errors"], 1))
        if rows:
            print()
            print_table((title, "STATUS", "SECONDS", "RESULT"), rows, cut=True)
    print()
    print_state(step["values"])
