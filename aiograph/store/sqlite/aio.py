"""The SQLite store under its async name."""

from aiograph.store.sqlite._store import AsyncSqliteStore

__all__ = ["AsyncSqliteStore"]
