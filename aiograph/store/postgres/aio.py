"""The PostgreSQL store under its async name."""

from aiograph.store.postgres._store import AsyncPostgresStore

__all__ = ["AsyncPostgresStore"]
