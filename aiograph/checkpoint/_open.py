"""A saver from a path or a URL."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Unpack

from aiograph.checkpoint.base import BaseCheckpointSaver, SaverOptions, threads_of
from aiograph.checkpoint.sqlite import SqliteSaver


def open_saver(db: str | os.PathLike[str], **options: Unpack[SaverOptions]) -> BaseCheckpointSaver:
    """The saver for a file's path, `":memory:"`, `sqlite:///relative.db` or a `postgresql://` URL."""
    text = os.fspath(db)
    if text.startswith(("postgresql://", "postgres://")):
        from aiograph.checkpoint.postgres import PostgresSaver

        return PostgresSaver(text, **options)
    if text.startswith("sqlite:///"):
        return SqliteSaver(text.removeprefix("sqlite:///"), **options)
    if "://" in text and not text.startswith("file:"):
        scheme = text.partition("://")[0]  # The rest may hold a password.
        raise ValueError(f"There is no saver for this {scheme}:// URL. Pass a path or a postgresql:// URL.")
    return SqliteSaver(text, **options)


def saver_at(
    db: str | os.PathLike[str], checkpointers: Iterable[object], *, read_only: bool = False
) -> BaseCheckpointSaver:
    """The saver at `db` for graphs that were compiled with `checkpointers`.

    It is one of those if it is there. Otherwise it takes their settings, so what they encrypt stays so.
    """
    if not os.fspath(db):  # As from an unset variable. SQLite would keep the threads in memory.
        raise ValueError("The database's name is empty. Give a path or a postgresql:// URL.")
    own = [saver for saver in checkpointers if isinstance(saver, BaseCheckpointSaver)]
    own.sort(key=lambda saver: threads_of(saver).envelope.cipher is None)
    options = SaverOptions(read_only=read_only)
    if own:
        like = threads_of(own[0])
        options["cipher"], options["listed_keys"] = like.envelope.cipher, like.listed_keys
        options["busy_timeout"], options["lease"] = like.busy_timeout, like.lease
        options["in_place"] = like.in_place
    opened = open_saver(db, **options)
    backend = threads_of(opened).backend
    return next(
        (s for s in own if threads_of(s).backend.name == backend.name and not backend.in_memory), opened
    )
