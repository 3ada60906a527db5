"""The SQLite store under its async name."""

from aiograph.store.sqlite import AsyncSqliteStore

__all__ = ["AsyncSqliteStore"]
