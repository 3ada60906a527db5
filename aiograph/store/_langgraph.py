"""The table of LangGraph's own SQLite and PostgreSQL stores. It holds plain JSON, so nothing is executed."""

from __future__ import annotations

import json
import os
from contextlib import closing
from datetime import UTC, datetime

from aiograph._db.base import Database, Schema, Sql
from aiograph._db.postgres import PostgresDatabase
from aiograph._db.sqlite import SqliteDatabase
from aiograph.errors import FormatVersionError
from aiograph.store._rows import Row


def _has_store(sql: Sql) -> bool:
    return sql.has("store_migrations") and sql.has("store")


def refuse_langgraph(sql: Sql, name: str) -> None:
    """Its items would seem to be gone."""
    if _has_store(sql) and sql.all("SELECT 1 FROM store LIMIT 1"):
        raise FormatVersionError(
            f"{name} holds a store that LangGraph filled, in another format. Call import_langgraph() on this "
            "store once. That copies the items, and leaves LangGraph's table as it is."
        )


def read_items(source: str | os.PathLike[str] | Database) -> list[Row]:
    """The items at a path, a URL or a store's database, each with its value as `data`."""
    no_tables = Schema("aiograph_none", [])
    database: Database
    if isinstance(source, PostgresDatabase):
        database = PostgresDatabase(source.address, no_tables, read_only=True)
    elif isinstance(source, Database):
        database = SqliteDatabase(source.name, no_tables, read_only=True)
    elif isinstance(source, str) and source.startswith(("postgresql://", "postgres://")):
        database = PostgresDatabase(source, no_tables, read_only=True)
    else:
        database = SqliteDatabase(source, no_tables, read_only=True)
    with closing(database):
        return database.read(_items_in, database.name)


def _items_in(sql: Sql, name: str) -> list[Row]:
    if not _has_store(sql):
        raise ValueError(f"{name} holds no store of LangGraph's. Check the path or the URL.")
    rows = []
    for prefix, key, value, created, updated, *expiry in sql.each("SELECT * FROM store ORDER BY updated_at"):
        expires_at, minutes = expiry or (None, None)  # Its older versions lack these columns.
        value = json.loads(value) if isinstance(value, str | bytes) else value
        times = (
            _seconds(created),
            _seconds(updated),
            minutes and minutes * 60,
            expires_at and _seconds(expires_at),
        )
        rows.append(Row(tuple(prefix.split(".")), key, value, *times, ()))
    return rows


def _seconds(time: str | datetime) -> float:
    when = datetime.fromisoformat(time) if isinstance(time, str) else time
    return when.replace(tzinfo=when.tzinfo or UTC).timestamp()
