"""The name that async LangGraph programs use for the PostgreSQL saver."""

from __future__ import annotations

from aiograph.checkpoint.postgres import PostgresSaver

__all__ = ["AsyncPostgresSaver"]


class AsyncPostgresSaver(PostgresSaver):
    """A `PostgresSaver` whose `setup` is awaited."""

    setup = PostgresSaver.asetup  # type: ignore[assignment]
