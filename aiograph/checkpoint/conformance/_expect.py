"""Assertions that say what differed, under any test runner and under `python -O`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise AssertionError(f"{what}: expected {wanted!r:.500}, but found {found!r:.500}")


@contextmanager
def expect_error(what: str, kind: type[BaseException]) -> Iterator[None]:
    try:
        yield
    except kind:
        return
    raise AssertionError(f"{what}: expected {kind.__name__}, but nothing was raised")
