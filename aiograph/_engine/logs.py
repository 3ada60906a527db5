"""What goes to the `aiograph` logger. Each record has the attributes `thread_id`, `node` and `task_id`.

All of it is below `WARNING`, so a program that has not set up logging prints nothing.
"""

from __future__ import annotations

import logging

from aiograph._engine.run import Run, Task

logger = logging.getLogger("aiograph")


def about_task(level: int, task: Task, text: str, *args: object) -> None:
    if logger.isEnabledFor(level):
        thread_id, name = _thread_of(task.run), task.node.name
        where = f"task {task.id}" if thread_id is None else f"thread {thread_id!r}, task {task.id}"
        extra = {"thread_id": thread_id, "node": name, "task_id": task.id}
        logger.log(level, f"Node %r (%s) {text}", name, where, *args, extra=extra)


def took_over(run: Run) -> None:
    """`run` has opened a thread whose last run never ended."""
    thread_id, due = _thread_of(run), [task for task in run.tasks if task.status != "done"]
    names = ", ".join(dict.fromkeys(repr(task.node.name) for task in due)) or "nothing"
    node, task_id = (due[0].node.name, due[0].id) if due else (None, None)
    extra = {"thread_id": thread_id, "node": node, "task_id": task_id}
    text = "Took over thread %r from a process that died or stalled. Going on with %s."
    logger.info(text, thread_id, names, extra=extra)


def _thread_of(run: Run) -> str | None:
    thread_id = run.config["configurable"].get("thread_id")
    return None if thread_id is None else str(thread_id)
