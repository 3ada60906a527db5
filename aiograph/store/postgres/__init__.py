"""A store in PostgreSQL. Needs the `postgres` extra."""

from aiograph.store.postgres._store import AsyncPostgresStore, PoolConfig, PostgresStore

__all__ = ["AsyncPostgresStore", "PoolConfig", "PostgresStore"]
