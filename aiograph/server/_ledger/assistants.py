"""The assistants that callers have made: one row for each version."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from aiograph._db.base import Sql


class Version(NamedTuple):
    assistant_id: str
    version: int
    owner: str
    in_use: int
    """1 for the one version that runs get."""
    created_at: float
    body: bytes
    """Its graph, name, description, config, context and metadata."""


def _select(sql: Sql, condition: str, *parameters: object) -> list[Version]:
    statement = f"SELECT * FROM aiograph_server_assistants WHERE {condition}"
    return [Version(*row) for row in sql.all(statement, *parameters)]


def versions(sql: Sql, assistant_id: str) -> list[Version]:
    return _select(sql, "assistant_id = ? ORDER BY version DESC", assistant_id)


def in_use(sql: Sql, owner: str | None, assistant_id: str | None = None) -> list[tuple[Version, float]]:
    """Each with the time when its first version was made."""
    given = {"owner": owner, "assistant_id": assistant_id}
    given = {name: value for name, value in given.items() if value is not None}
    statement = f"""SELECT a.*, (SELECT created_at FROM aiograph_server_assistants b
        WHERE b.assistant_id = a.assistant_id AND b.version = 1) FROM aiograph_server_assistants a
        WHERE in_use = 1{"".join(f" AND {name} = ?" for name in given)}"""
    return [(Version(*row[:-1]), row[-1]) for row in sql.all(statement, *given.values())]


def create(sql: Sql, first: Version) -> bool:
    """Whether its id was free."""
    sql.for_rows("INSERT INTO aiograph_server_assistants VALUES {} ON CONFLICT DO NOTHING", [first])
    return _select(sql, "assistant_id = ? AND version = 1", first.assistant_id) == [first]


def add_version(sql: Sql, assistant_id: str, now: float, edit: Callable[[bytes], bytes]) -> None:
    """Make a new version from the one in use, and use it."""
    found = versions(sql, assistant_id)
    if not found or found[0].created_at == now:  # The commit applied, but broke off before it said so.
        return
    used = next(each for each in found if each.in_use)
    new = used._replace(version=found[0].version + 1, created_at=now, body=edit(used.body))
    sql.for_rows("INSERT INTO aiograph_server_assistants VALUES {}", [new])
    use(sql, assistant_id, new.version)


def use(sql: Sql, assistant_id: str, version: int) -> bool:
    """Whether there is such a version."""
    if not _select(sql, "assistant_id = ? AND version = ?", assistant_id, version):
        return False
    statement = "UPDATE aiograph_server_assistants SET in_use = CASE WHEN version = ? THEN 1 ELSE 0 END"
    sql.run(statement + " WHERE assistant_id = ?", version, assistant_id)
    return True


def remove(sql: Sql, assistant_id: str) -> None:
    sql.run("DELETE FROM aiograph_server_assistants WHERE assistant_id = ?", assistant_id)
