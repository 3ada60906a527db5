"""The name that async LangGraph programs use for the SQLite saver."""

from __future__ import annotations

from aiograph.checkpoint.sqlite import SqliteSaver

__all__ = ["AsyncSqliteSaver"]


class AsyncSqliteSaver(SqliteSaver):
    """A `SqliteSaver` whose `setup` is awaited."""

    setup = SqliteSaver.asetup  # type: ignore[assignment]
