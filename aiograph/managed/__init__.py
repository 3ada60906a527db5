"""State keys that the engine fills in, and markers for a schema's annotations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

__all__ = ["Formerly", "IsLastStep", "RemainingSteps"]


@dataclass(frozen=True)
class Computed:
    """Marks a key whose value is a function of the steps that remain."""

    of_remaining: Callable[[int], Any]


class Lifetime:
    """Marks a key that is forgotten a `step` after it was written, when the `run` ends, or never."""

    lasts: Literal["step", "run", "thread"]
    guard = True
    """Whether two writes to it in one step are an error."""


class Formerly:
    """`Annotated[T, Formerly("old")]`: threads stored under the key's former name open under the new one."""

    def __init__(self, *names: str) -> None:
        self.names = names


RemainingSteps = Annotated[int, Computed(int)]
"""How many more steps `recursion_limit` allows."""

IsLastStep = Annotated[bool, Computed(lambda remaining: remaining == 1)]
"""Whether this is the last step after which the run can still end."""
