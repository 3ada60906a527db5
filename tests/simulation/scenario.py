"""What a seed stands for, as plain data: a graph, and the operations of its life.

Any part can be left out or set to its default and the rest still makes sense. Shrinking relies on that.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Node:
    name: str
    after: tuple[str, ...] = ()
    """The nodes that lead here. If none of them exists, `START` does."""
    by: str = "edge"
    """How they lead here: "edge", "join", "router", "goto" or "send"."""
    sync: bool = False
    acts: tuple[str, ...] = ()
    """Names from `program.ACTS`."""
    trouble: str = ""
    """"flaky" fails once and is retried. "handled" always fails, and has an error handler."""
    child: tuple["Node", ...] = ()
    child_is: str = "called"
    """The child is "called", called and "remembering" its calls, the "node" itself, or an "unsaved" node."""

    @property
    def is_graph(self):
        return bool(self.child) and self.child_is in ("node", "unsaved")

    @property
    def is_handled(self):
        return self.trouble == "handled" and not self.is_graph


@dataclass(frozen=True)
class Fault:
    kind: str
    """A name from `faults.FAULTS`."""
    at: int = 0
    """How many ticks, commits, chunks or calls of the program's code go by first."""


@dataclass(frozen=True)
class Operation:
    name: str
    """A name from `operations.OPERATIONS`."""
    thread: str = "a"
    process: int = 0
    via: str = "ainvoke"
    """A name from `clients.CLIENTS`."""
    durability: str = "async"
    keyed: bool = False
    faults: tuple[Fault, ...] = ()
    """One for each call that the operation makes, as long as they last."""
    pick: int = 0
    """Decides whatever else there is to choose."""


@dataclass(frozen=True)
class Scenario:
    seed: int
    """Decides the timing."""
    nodes: tuple[Node, ...] = ()
    life: tuple[Operation, ...] = ()
    database: str = "remote"
    served: bool = False
    latency: float = 0.0
    """The most seconds on the way to the database."""
    preemption: float = 0.0
    in_place: bool = False
    """Whether the reducers change their left side."""
    large: bool = False
    """Whether the value that nodes change in place is over 64 kB."""
    promised: bool = False
    """Whether the savers have `in_place="never"`. Then no reducer or node changes the state in place."""
