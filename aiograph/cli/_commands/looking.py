"""The commands that only look."""

from __future__ import annotations

import sys
from contextlib import aclosing
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal

from aiograph._facade import ThreadReader, key_history
from aiograph._inspection.changes import changes
from aiograph._inspection.history import History, describe_step, describe_thread, parent_of, values_of
from aiograph._suggest import suggest
from aiograph._waits import run_blocking
from aiograph.cli._databases import find_checkpoint, find_thread, open_db
from aiograph.cli._exits import CommandError, Exit, need_extra
from aiograph.cli._loading import load_one
from aiograph.cli._options import DEFAULT_DB, At, Compat, Db, GraphName, Json, Subgraph, Thread
from aiograph.cli._printing import brief, print_json, print_state, print_table, when, whole
from aiograph.cli._values import check_limit


def threads(
    *,
    db: Db = DEFAULT_DB,
    status: Literal["running", "paused", "failed", "done", "orphaned"] | None = None,
    limit: int | None = None,
    json: Json = False,
) -> None:
    """List threads, the last updated first.

    Parameters
    ----------
    status
        Only the threads that stand so.
    limit
        At most this many.
    """

    check_limit(limit)
    with open_db(db, read_only=True) as saver:
        found = [*map(describe_thread, saver.list_threads(status=status, limit=limit))]
    if json:
        print_json(found)
        return
    rows = (
        (
            each["thread_id"],
            each["status"],
            each["graph"] or "",
            when(each["updated_at"]),
            f"{each['usage'].get('total_tokens', 0):,.0f}",
            each["error"] or "",
        )
        for each in found
    )
    print_table(("THREAD", "STATUS", "GRAPH", "UPDATED", "TOKENS", "ERROR"), rows, cut=True)


_SOURCES = {"input": "(input)", "update": "(edit)", "fork": "(fork)"}


def history(
    thread: Thread,
    *,
    key: str | None = None,
    subgraph: Subgraph = "",
    limit: int | None = None,
    db: Db = DEFAULT_DB,
    json: Json = False,
) -> None:
    """List a thread's steps, newest first.

    Parameters
    ----------
    key
        List the writes to this key of the state instead: who wrote what, and when.
    limit
        At most this many.
    """

    check_limit(limit)
    with open_db(db, read_only=True) as saver:
        stored = History(saver, thread, subgraph)
        keys = [*run_blocking(find_checkpoint(stored, None)).checkpoint.values]
        found = run_blocking(stored.page(limit) if key is None else _writes(stored, key, keys, limit))
    if json:
        print_json(found)
    elif key is not None:
        rows = (
            (w["step"], w["node"] or _SOURCES.get(w["source"], ""), when(w["created_at"]), brief(w["update"]))
            for w in found
        )
        print_table(("STEP", "BY", "TIME", "WROTE"), rows, cut=True)
    else:
        steps = (
            (
                each["step"],
                _SOURCES.get(each["source"]) or ", ".join(each["nodes"]),
                when(each["created_at"]),
                each["checkpoint_id"],
                each["parent_id"] or "" if below and each["parent_id"] != below["checkpoint_id"] else "",
            )
            for each, below in zip_longest(found, found[1:])
        )
        print_table(("STEP", "BY", "TIME", "CHECKPOINT", "BRANCHES FROM"), steps)


async def _writes(stored: History, key: str, keys: list[str], limit: int | None) -> list[dict[str, Any]]:

    where = {"thread_id": stored.thread_id, "checkpoint_ns": stored.ns}
    found: list[dict[str, Any]] = []
    async with aclosing(key_history(ThreadReader(stored.saver, where, lenient=True), key)) as writes:
        async for write in writes:
            found.append(
                {
                    "checkpoint_id": write.config["configurable"]["checkpoint_id"],
                    "step": write.step,
                    "source": write.source,
                    "node": write.node,
                    "created_at": write.created_at,
                    "update": write.value if write.node is None else write.update,
                }
            )
            if len(found) == limit:
                break
    if not found and key not in keys:
        raise CommandError(f"Thread {stored.thread_id!r} has no key {key!r}. {suggest(key, keys)}")
    return found


def show(
    thread: Thread, *, at: At = None, subgraph: Subgraph = "", db: Db = DEFAULT_DB, json: Json = False
) -> None:
    """Show a step: the state, the tasks that made it, and what is due or waits."""

    with open_db(db, read_only=True) as saver:
        step = run_blocking(_step(History(saver, thread, subgraph), at))
    if json:
        print_json(step)
    else:
        _print_step(step)


async def _step(history: History, at: str | None) -> dict[str, Any]:

    saved = await find_checkpoint(history, at)
    thread = describe_thread(await find_thread(history.saver, history.thread_id))
    return {"thread": thread, **await describe_step(history, saved, await parent_of(history, saved))}


def _print_step(step: dict[str, Any]) -> None:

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


def diff(
    thread: Thread,
    old: str | None = None,
    new: str | None = None,
    *,
    subgraph: Subgraph = "",
    db: Db = DEFAULT_DB,
    json: Json = False,
) -> None:
    """Show how the state differs between two steps.

    Parameters
    ----------
    old
        A step's number or a checkpoint's id. The default is the step before NEW.
    new
        Likewise. The default is the newest.
    """

    with open_db(db, read_only=True) as saver:
        found = run_blocking(_changes(History(saver, thread, subgraph), old, new))
    if json:
        print_json(found)
        return
    rows = (
        (sign, _path(change["path"]), whole(change[side]))
        for change in found
        for sign, side in (("-", "before"), ("+", "after"))
        if side in change
    )
    print_table((), rows)


async def _changes(history: History, old: str | None, new: str | None) -> list[dict[str, Any]]:

    after = await find_checkpoint(history, new)
    before = await (parent_of(history, after) if old is None else find_checkpoint(history, old))
    return changes({} if before is None else values_of(before), values_of(after, so_far=after.is_head))


def _path(parts: tuple[str | int, ...]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).removeprefix(".")


_SUFFIXES = {".txt": "ascii", ".mmd": "mermaid", ".mermaid": "mermaid", ".svg": "svg", ".png": "png"}


def draw(
    graph: GraphName,
    *,
    format: Literal["ascii", "mermaid", "svg", "png"] | None = None,
    output: Path | None = None,
    depth: int | None = None,
    compat: Compat = False,
) -> None:
    """Draw a graph, with its subgraphs as boxes.

    Parameters
    ----------
    format
        The default follows the suffix of --output, and is ascii without one.
    output
        The file to write. The default is standard output.
    depth
        How many levels of subgraphs to open. The default is all.
    """

    if depth is not None and depth < 0:
        raise CommandError(f"--depth is at least 0, not {depth}.")
    kind = format or ("ascii" if output is None else _SUFFIXES.get(output.suffix.lower()))
    if kind is None:
        raise CommandError(f"Give --format, or an --output that ends in one of {', '.join(_SUFFIXES)}.")
    if kind == "png" and output is None and sys.stdout.isatty():
        raise CommandError("A terminal cannot show a PNG. Give --output.")
    drawing = load_one(graph, compat=compat).get_graph(xray=True if depth is None else depth)
    with need_extra():
        picture: str | bytes = getattr(drawing, f"draw_{kind}")()
    data = picture if isinstance(picture, bytes) else picture.rstrip("\n").encode() + b"\n"
    if output is None:
        sys.stdout.buffer.write(data)
        return
    try:
        output.write_bytes(data)
    except OSError as error:
        raise CommandError(f"Cannot write {output}: {error.strerror}.", Exit.FAILED) from None
