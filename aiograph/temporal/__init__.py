"""Runs on a cluster: Temporal hands out the work, PostgreSQL holds the state. Needs the `temporal` extra."""

from aiograph._lazy import import_extra

import_extra("temporalio", "temporal")

from aiograph.temporal._client import TemporalGraph  # noqa: E402
from aiograph.temporal._errors import RemoteError, RunCancelledError  # noqa: E402
from aiograph.temporal._worker import Worker  # noqa: E402

__all__ = ["RemoteError", "RunCancelledError", "TemporalGraph", "Worker"]
