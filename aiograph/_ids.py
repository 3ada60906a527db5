"""The identities of tasks and questions. They are stored, so how they are derived must never change."""

from __future__ import annotations

from hashlib import blake2b


def task_id(origin: str, key: str) -> str:
    """The id of the task `key` (`node` or `node:index`) in the step after the checkpoint `origin`."""
    text = digest(f"{origin}/{key}")
    return f"{text[:8]}-{text[8:12]}-{text[12:16]}-{text[16:20]}-{text[20:]}"


def question_id(task: str, index: int) -> str:
    """The id of a task's question; its first has index 0."""
    return digest(f"{task}?{index}")


def early_key(key: str, origin: str) -> str:
    """The key under which a task that began before its step is stored beside an earlier checkpoint."""
    return f"{key}::{origin}"


def split_early_key(name: str) -> tuple[str, str] | None:
    """The task's own key and origin. Any other key ends in a name, or in a number after a colon."""
    key, _, origin = name.rpartition("::")
    return (key, origin) if key and "." in origin and ":" not in origin else None


def without_ids(ns: str) -> str:
    """The names of the nodes that a namespace runs through."""
    return "|".join(part.partition(":")[0] for part in ns.split("|") if ":" in part or not part.isdigit())


def digest(text: str) -> str:
    return blake2b(text.encode("utf-8", "surrogatepass"), digest_size=16).hexdigest()
