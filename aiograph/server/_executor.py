"""Who executes an accepted run.

The rest of the server only puts runs in the ledger and hands them to an `Executor`. It follows, joins and
cancels a run through the ledger, and takes a short cut where the executor has that run in this process.
"""

from __future__ import annotations

from typing import Protocol

from aiograph.server._execution import Execution
from aiograph.server._ledger.runs import RunRow
from aiograph.server._orders import Order

POLL_SECONDS = 0.05
"""How soon one process notices what another has put in the ledger."""


class Executor(Protocol):
    @property
    def name(self) -> str:
        """The `worker` that the ledger records for the runs that this process accepts."""

    async def start(self) -> None:
        """Get ready, and go on with the runs that were left unfinished."""

    def check_room(self) -> None:
        """Raise a `Problem` if no run can be accepted now."""

    def take(self, row: RunRow, order: Order, *, background: bool = False) -> Execution | None:
        """See to a run that the ledger has just accepted. Return its execution, if that is here."""

    def find(self, run_id: str) -> Execution | None:
        """The execution of an unfinished run, if that is here."""

    def nudge(self) -> None:
        """This process has changed the ledger in a way that concerns a run."""

    async def drain(self) -> None:
        """Take no more, and leave the unfinished runs so that another process continues them."""
