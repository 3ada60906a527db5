"""Why a step went as it did: the answers that its tasks got, the subgraphs that they ran, and its joins."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from aiograph._facade import Plan, task_keys
from aiograph._ids import task_id
from aiograph._inspection.history import History
from aiograph.checkpoint._bodies import open_row
from aiograph.checkpoint._reads import ThreadRows
from aiograph.checkpoint._records import Saved, TaskRecord
from aiograph.checkpoint.base import threads_of
from aiograph.types import Interrupt, Wait

Described = dict[str, Any]


async def add_answers(history: History, saved: Saved, tasks: Sequence[Described]) -> None:
    """Give each task of the step after `saved` its `answered`: each answer, with its question."""
    records = [record for key, record in saved.tasks.items() if "|" not in key]
    asked: dict[str, dict[str, Interrupt[Any]]] = {}
    answers = {id: answer for record in records for id, answer in (record.answers or {}).items()}
    if any(record.interrupts for record in records):
        for key, record in await _every_record(history, saved):
            asked.setdefault(key, {}).update((question.id, question) for question in record.interrupts)
        if (root_id := saved.checkpoint.metadata.get("parents", {}).get("")) is not None:
            root = await replace(history, ns="").load(root_id)  # Its tasks hold the answers for every depth.
            for record in root.tasks.values() if root else ():
                answers.update(record.answers or {})
    for task in tasks:
        questions, own = asked.get(task["key"], {}), saved.tasks.get(task["key"])
        taken = (id for id, answer in ((own and own.answers) or {}).items() if answer != [])
        task["answered"] = [
            {"question": answer, "expired": True}
            if isinstance(answer := answers[id], Wait)
            else {"question": questions.get(id), "answer": answer}
            for id in dict.fromkeys((*questions, *taken))
            if id in answers
        ]


async def _every_record(history: History, saved: Saved) -> list[tuple[str, TaskRecord]]:
    """A record has only its last questions. The earlier ones are in the records of earlier runs."""

    def job(thread: ThreadRows) -> list[tuple[str, TaskRecord]]:
        if (found := thread.find(history.ns, saved.checkpoint.id)) is None:
            return []
        stored, rows = found.open(thread.envelope), sorted(found.tasks, key=lambda row: row.run)
        stored.tasks = {
            f"{row.run}/{row.key}": open_row(thread.envelope, row)
            for row in rows
            if row.key and "|" not in row.key
        }
        return [
            (key.partition("/")[2], record)
            for key, record in thread.decode([stored], (), True)[0].tasks.items()
        ]

    return await threads_of(history.saver).read_thread(history.thread_id, job, [])


async def add_subgraphs(history: History, saved: Saved, tasks: Sequence[Described]) -> None:
    """Give each task its `subgraphs`: the namespace of every graph that it has called, in order."""
    origin = saved.checkpoint.origin or saved.checkpoint.id

    def ns_of(key: str) -> str:
        owner, _, name = key.rpartition("|")
        outer = ns_of(owner) if owner else history.ns
        return f"{outer}|{name.partition(':')[0]}:{task_id(origin, key)}".removeprefix("" if outer else "|")

    def job(thread: ThreadRows) -> dict[str, list[str]]:
        return {key: thread.namespaces(ns_of(key)) for key in callers}

    # One whose writes were rejected has no notes.
    callers = [task["key"] for task in tasks if task["subgraph"] or task["status"] == "failed"]
    under: dict[str, list[str]] = {}
    if callers:
        under = await threads_of(history.saver).read_thread(history.thread_id, job, under)
    for task in tasks:
        known = under.get(task["key"].partition("|")[0], [])
        rests = [
            ns.removeprefix(own)
            for own in [ns_of(task["key"])]
            if known
            for ns in known
            if ns.startswith(own)
        ]
        numbers = sorted(int(rest[1:] or 0) for rest in rests if not rest or rest[1:].isdigit())
        task["subgraphs"] = [ns_of(task["key"]) + (f"|{number}" if number else "") for number in numbers]
        if task["subgraph"] and task["subgraph"] not in known:
            task["subgraphs"] += await _remembering(history, task["subgraph"])


async def _remembering(history: History, last: str) -> list[str]:
    """The calls up to `last` of subgraphs that remember. Their namespaces have a number, but no task's id."""
    base, _, number = last.rpartition("|")
    if not number.isdigit():
        return [last]
    known = await threads_of(history.saver).namespaces(history.thread_id, base)
    return [ns for ns in (base, *(f"{base}|{n + 1}" for n in range(int(number)))) if ns in known]


def joins_of(plan: Plan, saved: Saved) -> Iterator[Described]:
    """The joins that wait in the step after `saved`. A source counts as soon as its task has finished."""
    stored = {(target, *sorted(sources)): {*arrived} for target, sources, arrived in saved.checkpoint.joins}
    due, unfinished = set[str](), set[str]()
    for key, node, _ in task_keys(saved.checkpoint):
        due.add(node)
        if not saved.is_head or key not in saved.tasks or saved.tasks[key].status != "done":
            unfinished.add(node)
    for join in plan.joins:
        arrived = stored.get((join.target.name, *sorted(join.sources)), set()) | (
            join.sources & due - unfinished
        )
        if arrived != join.sources and (arrived or join.sources & due):
            yield {
                "node": join.target.name,
                "arrived": sorted(arrived),
                "waiting_for": sorted(join.sources - arrived),
            }
