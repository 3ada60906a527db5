"""The PostgreSQL store under its async name."""

from aiograph.store.postgres import AsyncPostgresStore

__all__ = ["AsyncPostgresStore"]
