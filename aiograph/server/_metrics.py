"""Figures for Prometheus."""

from __future__ import annotations

import os
from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

_SECONDS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 300, 1800)


class Metrics:
    """A scrape reaches any one of the workers on a port, so what a process counts carries its `pid`."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._unfinished = Gauge(
            "aiograph_runs_unfinished", "Unfinished runs of all workers.", ["status"], registry=registry
        )
        self._seconds = Histogram(
            "aiograph_run_seconds",
            "Finished runs, by the time from acceptance to end.",
            ["pid", "graph", "status"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._refused = Counter(
            "aiograph_requests_refused",
            "API responses with a 4xx or 5xx.",
            ["pid", "code"],
            registry=registry,
        )

    def run_ended(self, graph: str, status: str, seconds: float) -> None:
        self._seconds.labels(os.getpid(), graph, status).observe(seconds)

    def refused(self, code: int) -> None:
        self._refused.labels(os.getpid(), code).inc()

    def render(self, unfinished: Mapping[str, int]) -> bytes:
        for status in ("pending", "running"):
            self._unfinished.labels(status).set(unfinished.get(status, 0))
        return generate_latest(self._registry)
