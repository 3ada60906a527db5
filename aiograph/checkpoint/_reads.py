"""Reading checkpoints inside one transaction."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from aiograph.checkpoint._bodies import CheckpointBody, RunBody, Stored, load_metadata, matches, parse
from aiograph.checkpoint._codec.pieces import MissingPiece, reachable
from aiograph.checkpoint._seal import Seal, salt_of
from aiograph.checkpoint.backend import CheckpointRow, Rows, RunRow, TaskRow
from aiograph.errors import CheckpointNotFoundError, DamagedDataError

LAST = 2**62
_SCAN = 256


class Found(NamedTuple):
    """The rows of one checkpoint."""

    checkpoint: CheckpointRow
    runs: list[RunRow]
    tasks: list[TaskRow]
    is_head: bool


def head(rows: Rows, thread: int, ns: str) -> CheckpointRow | None:
    found = rows.checkpoints(thread, ns, 0, LAST, 1, False)
    return found[0] if found else None


def find(rows: Rows, thread: int, ns: str, checkpoint_id: str | None) -> Found | None:
    row = newest = head(rows, thread, ns)
    if row is not None and checkpoint_id not in (None, row.id):
        row = rows.checkpoint(thread, ns, str(checkpoint_id))
    if row is None:
        return None
    return Found(row, rows.runs(thread, [row.run]), rows.tasks(thread, [row.id]), row is newest)


def open_run(seal: Seal, row: RunRow) -> RunBody:
    return parse(seal.open(row.body, row.run), RunBody)


def open_checkpoint(seal: Seal, row: CheckpointRow) -> CheckpointBody:
    return parse(seal.open(row.body, salt_of(row.id, row.seq)), CheckpointBody)


def open_tasks(seal: Seal, rows: Iterable[TaskRow]) -> dict[str, bytes]:
    """Each run keeps its own record of a task, so that rolling one back uncovers the one before."""
    latest = {row.key: row for row in sorted(rows, key=lambda row: row.run)}
    return {key: seal.open(row.body, salt_of(key, row.run)) for key, row in latest.items()}


def unseal(seal: Seal, found: Found) -> Stored:
    row = found.checkpoint
    if not found.runs:
        raise DamagedDataError(f"The run that wrote checkpoint {row.id} is missing.")
    run, tasks = open_run(seal, found.runs[0]), open_tasks(seal, found.tasks) if found.tasks else {}
    return Stored(row.id, open_checkpoint(seal, row), run, tasks, found.is_head)


def pieces(
    rows: Rows, seal: Seal, thread: int, codes: Iterable[bytes], known: Mapping[int, bytes]
) -> dict[int, bytes]:
    """All pieces that `codes` need. Those in `known` are not read again."""

    def fetch(numbers: set[int]) -> dict[int, bytes]:
        found = {number: known[number] for number in numbers if number in known} if known else {}
        if len(found) < len(numbers):
            for _, number, body in rows.pieces(thread, numbers.difference(found)):
                found[number] = seal.open(body, number)
        return found

    try:
        return reachable(codes, fetch)
    except (MissingPiece, msgspec.DecodeError, TypeError, UnicodeError, RecursionError) as error:
        raise DamagedDataError(f"A stored value cannot be read: {error}.") from None


def scan(
    rows: Rows, thread: int, ns: str, above: int = 0, below: int = LAST, step: int = _SCAN, up: bool = True
) -> Iterator[list[CheckpointRow]]:
    while found := rows.checkpoints(thread, ns, above, below, step, up):
        yield found
        if len(found) < step:
            return
        above, below = (found[-1].seq, below) if up else (above, found[-1].seq)


def page(
    rows: Rows,
    seal: Seal,
    thread: int,
    ns: str,
    before: str | None,
    after: str | None,
    limit: int,
    oldest_first: bool,
    wanted: Mapping[str, Any] | None,
    hints: Sequence[Any],
) -> list[Stored]:
    newest = head(rows, thread, ns)
    if newest is None or limit <= 0:
        return []
    above = 0 if after is None else _seq(rows, thread, ns, after)
    below = LAST if before is None else _seq(rows, thread, ns, before)
    runs: dict[int, RunBody] = {}
    chosen: list[Stored] = []
    for found in scan(rows, thread, ns, above, below, _SCAN if wanted else min(limit, LAST), oldest_first):
        numbers = {row.run for row in found} - runs.keys()
        runs.update((row.run, open_run(seal, row)) for row in rows.runs(thread, numbers))
        for row in found:
            if row.run not in runs:
                raise DamagedDataError(f"The run that wrote checkpoint {row.id} is missing.")
            stored = Stored(row.id, open_checkpoint(seal, row), runs[row.run], {}, row.seq == newest.seq)
            if not wanted or matches(_searchable(stored, hints), wanted):
                chosen.append(stored)
                if len(chosen) == limit:
                    break
        if len(chosen) == limit:
            break
    tasks: dict[str, list[TaskRow]] = {stored.id: [] for stored in chosen}
    for task in rows.tasks(thread, tasks.keys()):
        if task.checkpoint_id not in tasks:
            raise DamagedDataError("The index of tasks is out of order.")
        tasks[task.checkpoint_id].append(task)
    for stored in chosen:
        stored.tasks = open_tasks(seal, tasks[stored.id])
    return chosen


def _seq(rows: Rows, thread: int, ns: str, checkpoint_id: str) -> int:
    row = rows.checkpoint(thread, ns, checkpoint_id)
    if row is None:
        raise CheckpointNotFoundError(
            f"The thread has no checkpoint {checkpoint_id!r} to list from. It may have been pruned."
        )
    return row.seq


def _searchable(stored: Stored, hints: Sequence[Any]) -> dict[str, Any]:
    body = stored.body
    metadata = load_metadata(stored.run.metadata | body.metadata, hints)
    return metadata | {
        "step": body.step,
        "source": body.source,
        "nodes": body.nodes,
        "run_id": stored.run.run_id,
    }
