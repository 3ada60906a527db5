"""Accepting runs: ownership, repeated requests, and a second message on a busy thread, in one transaction."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from aiograph._db.base import Sql
from aiograph.server._ledger import runs, threads, turns
from aiograph.server._ledger.runs import ServedRun
from aiograph.server._problems import Problem, no_thread


class Application(NamedTuple):
    run: ServedRun
    new_thread: threads.ServedThread | None
    """The thread to create if there is none."""
    queue_limit: int


class Admission(NamedTuple):
    run: ServedRun
    is_new: bool
    """False if it is delayed, or is the one that an earlier request with this key started."""


class _Queued(NamedTuple):
    run_id: str
    place: int
    answers: str
    cancel: str


def admit(sql: Sql, applications: list[Application]) -> list[Admission | Exception]:
    batch = _Admissions(sql, [*{application.run.thread_id for application in applications}])
    results: list[Admission | Exception] = []
    for application in applications:
        try:
            results.append(batch.consider(application))
        except Problem as problem:
            results.append(problem)
    batch.store()
    return results


def release(sql: Sql, run_id: str, worker: str, queue_limit: int) -> ServedRun | Problem | None:
    """Put a delayed run in its thread's queue, unless it is delayed no more."""
    if (row := runs.get(sql, run_id)) is None or row.place != runs.DELAYED:
        return None
    runs.forget(sql, [run_id])
    [result] = admit(sql, [Application(row._replace(place=0, worker=worker), None, queue_limit)])
    if isinstance(result, Admission):
        return result.run if result.is_new else None
    assert isinstance(result, Problem)
    sql.for_rows("INSERT INTO aiograph_server_runs VALUES {}", [row])
    return result


def repeats(earlier: ServedRun | None, run: ServedRun) -> bool:
    """Whether `run` only asks for `earlier` again. One that failed or was cancelled is tried anew."""
    if earlier is not None and earlier.fingerprint != run.fingerprint:
        raise Problem(422, "This Idempotency-Key was used for a different request. Use a new key.")
    return earlier is not None and earlier.status in ("pending", "running", "success")


class _Admissions:
    def __init__(self, sql: Sql, thread_ids: list[str]) -> None:
        self._sql = sql
        statement = f"SELECT thread_id, owner, {turns.LATEST} FROM aiograph_server_threads t"
        found = sql.for_keys(statement + " WHERE thread_id IN {}", thread_ids)
        self._owners: dict[str, str] = {thread_id: owner for thread_id, owner, _ in found}
        self._latest: dict[str, int] = {thread_id: number for thread_id, _, number in found}
        self._queues: defaultdict[str, list[_Queued]] = defaultdict(list)
        statement = """SELECT thread_id, run_id, place, answers, cancel FROM aiograph_server_runs
            WHERE thread_id IN {} AND place > 0 ORDER BY place"""
        for thread_id, *queued in sql.for_keys(statement, [*self._owners]):
            self._queues[thread_id].append(_Queued(*queued))
        self._threads: list[threads.ServedThread] = []
        self._runs: list[ServedRun] = []
        self._keyed: dict[tuple[str, str], ServedRun] = {}
        self._cancels: list[tuple[list[str], str]] = []

    def consider(self, application: Application) -> Admission:
        run, new_thread, limit = application
        if new_thread is not None and run.thread_id not in self._owners:
            self._owners[run.thread_id] = run.owner
            self._threads.append(new_thread)
        if self._owners.get(run.thread_id) != run.owner:
            raise no_thread(run.thread_id)
        queue = self._queues[run.thread_id]
        for index, queued in enumerate(queue):
            if queued.run_id == run.run_id:  # The commit applied, but its connection broke before it said so.
                return Admission(
                    run._replace(place=queued.place, status="pending" if index else "running"), True
                )
        key = run.thread_id, run.request_key
        if run.request_key:
            earlier = self._keyed.get(key) or runs.with_key(self._sql, key[0], run.owner, key[1])
            if earlier is not None and repeats(earlier, run):
                return Admission(earlier, False)
        if run.place == runs.DELAYED:
            if runs.get(self._sql, run.run_id) is None:
                self._runs.append(run)
            self._keyed[key] = run
            return Admission(run, False)
        if queue:
            self._make_room(run, queue, limit)
        place = self._latest[run.thread_id] = self._latest.get(run.thread_id, 0) + 1
        run = run._replace(place=place, status="pending" if queue else "running")
        queue.append(_Queued(run.run_id, run.place, run.answers, ""))
        self._runs.append(run)
        self._keyed[key] = run
        return Admission(run, True)

    def _make_room(self, run: ServedRun, queue: list[_Queued], limit: int) -> None:
        if run.strategy == "reject":
            raise Problem(
                409,
                f"Thread {run.thread_id!r} is busy with run {queue[0].run_id}. Wait for it, cancel it, or "
                "choose another multitask_strategy.",
            )
        answered = {id for other in queue if not other.cancel for id in other.answers.split()}
        if not answered.isdisjoint(run.answers.split()):
            raise Problem(409, "command.resume: another run has answered this question already.")
        if len(queue) > limit:
            raise Problem(429, f"Thread {run.thread_id!r} has {limit} runs queued. Wait for one to finish.")
        if run.strategy != "enqueue":
            self._cancels.append(([other.run_id for other in queue], run.strategy))

    def store(self) -> None:
        threads.insert(self._sql, self._threads)
        self._sql.for_rows("INSERT INTO aiograph_server_runs VALUES {}", self._runs)
        turns.insert(
            self._sql,
            [turns.Turn(run.thread_id, run.place, run.run_id) for run in self._runs if run.place > 0],
        )
        for run_ids, action in self._cancels:
            runs.cancel(self._sql, run_ids, action)
