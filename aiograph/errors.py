"""Every exception and warning that aiograph raises."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from aiograph.types import Command, Interrupt

__all__ = [
    "BudgetExceededError",
    "CheckpointNotFoundError",
    "ClaimLostError",
    "DamagedDataError",
    "EmptyInputError",
    "FormatVersionError",
    "GraphBubbleUp",
    "GraphDrained",
    "GraphInterrupt",
    "GraphRecursionError",
    "InvalidUpdateError",
    "MissingNodeError",
    "NodeCancelledError",
    "NodeError",
    "NodeInterrupt",
    "NodeTimeoutError",
    "ParentCommand",
    "StaleResultsWarning",
    "StorageError",
    "ThreadBusyError",
    "UnfinishedThreadError",
    "UnknownClassError",
    "UnknownInterruptError",
    "UnknownKeyWarning",
    "UnstorableValueError",
    "WaitTimeoutError",
    "is_invalid_resume",
]


class _KeepsFields(Exception):
    """Lets an error with a constructor of its own cross a process boundary."""

    def __reduce__(self) -> tuple[Any, ...]:
        return BaseException.__new__, (type(self), *self.args), self.__dict__


class GraphRecursionError(RecursionError):
    """A run used up its `recursion_limit` of steps."""


class InvalidUpdateError(Exception):
    """An update cannot be applied: it has the wrong type, or it conflicts with another."""


class EmptyInputError(Exception):
    """A call had no input, and there was no checkpoint to continue from."""


class UnknownKeyWarning(UserWarning):
    """A write to a key that the schema lacks was dropped."""


class StaleResultsWarning(UserWarning):
    """A named batch gives results that earlier code has made. `rerun_from=` makes them again.

    To refuse such results, use `warnings.simplefilter("error", StaleResultsWarning)`.
    """


class CheckpointNotFoundError(ValueError):
    """A config names a checkpoint that its thread does not have."""


class MissingNodeError(ValueError):
    """A stored thread is due to run a node that this graph does not have."""


class UnfinishedThreadError(Exception):
    """New input reached a paused or failed thread under `on_unfinished="reject"`."""


class UnknownInterruptError(_KeepsFields, RuntimeError):
    """An answer matches no pending question. The thread is unchanged."""

    def __init__(
        self, message: str, *, reason: str, interrupt_ids: Sequence[str] = (), pending_ids: Sequence[str] = ()
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.interrupt_ids = tuple(interrupt_ids)
        self.pending_ids = tuple(pending_ids)


class WaitTimeoutError(TimeoutError):
    """An `interrupt` or a `wait_for_event` passed its `timeout`, and has no `default`."""


class GraphBubbleUp(Exception):
    """Control flow that passes through nodes as an exception. Code that catches one raises it again."""


class GraphInterrupt(GraphBubbleUp):
    """Raised by `interrupt()` to pause the run. `args[0]` holds the questions."""

    def __init__(self, interrupts: Sequence[Interrupt[Any]] = ()) -> None:
        super().__init__(interrupts)


class NodeInterrupt(GraphInterrupt):
    """The early way to pause from inside a node. It takes no answer; `interrupt()` does."""

    def __init__(self, value: Any, id: str | None = None) -> None:
        from aiograph.types import Interrupt

        super().__init__([Interrupt(value) if id is None else Interrupt(value, id)])


class ParentCommand(GraphBubbleUp):
    """Carries a `Command(graph=Command.PARENT)` out of a subgraph. `args[0]` is the command."""

    def __init__(self, command: Command[Any]) -> None:
        super().__init__(command)


class GraphDrained(_KeepsFields, GraphBubbleUp):
    """A run stopped because `RunControl.request_drain()` was called. It can be resumed."""

    def __init__(self, reason: str = "shutdown") -> None:
        super().__init__(f"Graph drained: {reason}")
        self.reason = reason


class BudgetExceededError(_KeepsFields, GraphBubbleUp):
    """A call or a batch has spent its `Budget`, and work is left. What had started has finished.

    With a saver the thread is paused, and `invoke(None, config, budget=Budget(...))` goes on with it.

    Attributes:
        key: The usage key that ran out, such as `"total_tokens"`.
        spent: How much of it was spent when the work was refused.
        amount: How much the budget allows.
    """

    def __init__(self, key: str, spent: float, amount: float) -> None:
        super().__init__(
            f"The budget of {amount:,.10g} {key} is spent ({spent:,.10g}). With a checkpointer, finished "
            "work is stored: resume the thread, or run the named batch again, with a new Budget."
        )
        self.key = key
        self.spent = spent
        self.amount = amount


HALTS = (GraphDrained, BudgetExceededError)
"""The errors of a gentle stop. They fail nothing, and cancel nothing."""


class NodeCancelledError(_KeepsFields):
    """A node raised `asyncio.CancelledError` although nothing had cancelled its run."""

    def __init__(self, node: str, message: str | None = None) -> None:
        super().__init__(message or f"Node {node!r} raised CancelledError, but its run was not cancelled.")
        self.node = node


class NodeTimeoutError(_KeepsFields):
    """One attempt of a node passed its `run_timeout` or its `idle_timeout`."""

    def __init__(
        self,
        node: str,
        elapsed: float,
        *,
        kind: Literal["idle", "run"],
        idle_timeout: float | None = None,
        run_timeout: float | None = None,
    ) -> None:
        self.timeout = idle_timeout if kind == "idle" else run_timeout
        super().__init__(
            f"Node {node!r} passed its {kind} timeout of {self.timeout} s after {elapsed:.3f} s."
        )
        self.node = node
        self.elapsed = elapsed
        self.kind = kind
        self.idle_timeout = idle_timeout
        self.run_timeout = run_timeout


@dataclass(frozen=True, slots=True)
class NodeError:
    """What an `error_handler` receives through a parameter of this type: who failed, and how."""

    node: str
    error: BaseException


class ThreadBusyError(Exception):
    """Another run holds the thread, and this call could not or would not wait for it."""


class StorageError(Exception):
    """A saver, store or cache could not read or write. The message names the place and the fix."""


class ClaimLostError(StorageError):
    """A run stalled until its claim on the thread expired. Its later writes were refused."""


class DamagedDataError(StorageError):
    """Stored bytes fail their checksum or cannot be decoded."""


class FormatVersionError(StorageError):
    """The database was written by a newer aiograph, or by another program."""


class UnknownClassError(StorageError):
    """A stored value is of a class that this program has not defined or registered."""


class UnstorableValueError(StorageError, TypeError):
    """A value cannot be stored so that it would load back the same."""


def is_invalid_resume(error: BaseException) -> bool:
    """Whether `error` says that an answer failed its question's `response_schema`."""
    return getattr(error, "_aiograph_invalid_resume", False) is True
