"""The checks that every saver passes. Run them on a back end of your own, with any test runner:

@pytest.mark.parametrize("check", CHECKS)
def test_conformance(check):
    with BaseCheckpointSaver(MyBackend(an_empty_database())) as saver:
        check(saver)
"""

from __future__ import annotations

from collections.abc import Callable

from aiograph.checkpoint.base import BaseCheckpointSaver
from aiograph.checkpoint.conformance import _rows, _threads

__all__ = ["CHECKS"]

CHECKS: tuple[Callable[[BaseCheckpointSaver], None], ...] = (*_rows.CHECKS, *_threads.CHECKS)
"""Each takes a saver on an empty database, and raises `AssertionError` if it misbehaves."""
