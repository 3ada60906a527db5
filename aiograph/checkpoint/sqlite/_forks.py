"""No SQLite connection of ours is open at a fork, and both sides open theirs again.

A child that inherits an open connection believes that it holds the parent's file locks, and even its new
connections to that file then go without.
"""

from __future__ import annotations

import os
import threading
from typing import Protocol
from weakref import WeakSet


class Holder(Protocol):
    def _halt(self) -> None:
        """Wait for every transaction to end, keep new ones out, and close the connections to the file."""

    def _resume(self) -> None:
        """In the parent: let transactions in again."""

    def _new_locks(self) -> None:
        """In the child: replace the locks that `_halt` took."""


holders: WeakSet[Holder] = WeakSet()
_halted: list[Holder] = []
_forking = threading.Lock()


def _before_fork() -> None:
    _forking.acquire()
    for holder in list(holders):
        holder._halt()
        _halted.append(holder)


def _after_fork_in_parent() -> None:
    while _halted:
        _halted.pop()._resume()
    _forking.release()


def _after_fork_in_child() -> None:
    while _halted:
        _halted.pop()._new_locks()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
    )
