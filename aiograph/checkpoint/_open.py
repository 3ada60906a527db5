"""A saver from a path or a URL."""

from __future__ import annotations

import os
from typing import Unpack

from aiograph.checkpoint.base import BaseCheckpointSaver, SaverOptions
from aiograph.checkpoint.sqlite import SqliteSaver


def open_saver(where: str | os.PathLike[str], **options: Unpack[SaverOptions]) -> BaseCheckpointSaver:
    """The saver for a file's path, `":memory:"`, `sqlite:///relative.db` or a `postgresql://` URL."""
    text = os.fspath(where)
    if text.startswith(("postgresql://", "postgres://")):
        from aiograph.checkpoint.postgres import PostgresSaver

        return PostgresSaver(text, **options)
    if text.startswith("sqlite:///"):
        return SqliteSaver(text.removeprefix("sqlite:///"), **options)
    if "://" in text and not text.startswith("file:"):
        scheme = text.partition("://")[0]  # The rest may hold a password.
        raise ValueError(f"There is no saver for this {scheme}:// URL. Pass a path or a postgresql:// URL.")
    return SqliteSaver(text, **options)
