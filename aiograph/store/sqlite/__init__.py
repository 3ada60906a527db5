"""A store in a SQLite file."""

from aiograph.store.sqlite._store import AsyncSqliteStore, SqliteStore

__all__ = ["AsyncSqliteStore", "SqliteStore"]
